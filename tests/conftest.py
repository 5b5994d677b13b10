import os

import pytest
from hypothesis import HealthCheck, settings

pytest.register_assert_rewrite(
    "tests.harness", "tests.cli.keeping", "tests.backend.machines", "tests.cluster.lab"
)

from tests.harness import World  # noqa: E402

settings.register_profile(
    "seeded",
    derandomize=True,
    database=None,
    deadline=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


@pytest.fixture
def world(tmp_path, monkeypatch):
    """A scratch user with a home and a work folder. The test fails if it leaves a process."""
    world = World(tmp_path)
    for name in list(os.environ):
        if name.startswith(("XDG_", "KANDEV_TRIO_", "GIT_")):
            monkeypatch.delenv(name)
    monkeypatch.setenv("HOME", str(world.user))
    monkeypatch.setenv("KANDEV_TRIO_HOME", str(world.home))
    yield world
    world.close()
