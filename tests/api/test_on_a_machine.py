"""`create_session(machine=...)`."""

import pytest

import kandev_trio
from tests.backend.machines import Far


async def test_a_session_runs_in_a_folder_of_its_machine(world):
    far = Far(world)
    (far.user / "project").mkdir()
    async with kandev_trio.open_supervisor(home=world.home) as supervisor:
        with pytest.raises(kandev_trio.InvalidRequest, match="near"):
            await supervisor.create_session(agent="demo", machine="near")
        session = await supervisor.create_session(
            command=far.agent.command, machine="far", cwd="~/project"
        )
        result = await (await session.prompt("/env PWD")).wait()
        assert result.text.strip() == f"PWD={far.user}/project"
        assert session.info.machine == "far"
