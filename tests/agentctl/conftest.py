from contextlib import asynccontextmanager

import pytest

import kandev_trio
from tests.harness import assert_well_formed


@pytest.fixture
def session_with(world):
    """Opens a supervisor with one session of this scripted agent or command."""

    @asynccontextmanager
    async def open_one(agent, **options):
        async with kandev_trio.open_supervisor(world.home) as supervisor:
            command = getattr(agent, "command", agent)
            session = await supervisor.create_session(command=command, cwd=world.work, **options)
            yield session
        assert_well_formed(world.stored(session.id))

    return open_one
