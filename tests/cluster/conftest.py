import shutil
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
import trio

from tests.cluster import lab
from tests.cluster.lab import BOX1, BOXES, LAB, SHARED, Remote


@pytest.fixture
def tmp_path():
    """On head's own disk, so that nothing can rely on shared files. The lab is as new after it."""
    if not lab.is_inside():
        pytest.fail("these tests need the lab: run `make test-cluster`")
    yield Path(tempfile.mkdtemp(dir=LAB / "disk"))
    lab.run("scancel", "--me")
    for box in BOXES:
        box.mend()
        trio.run(box.boot)
        for process in box.processes():
            with suppress(psutil.Error):
                if process.name() != "slurmstepd":  # It has its job's end to report.
                    process.kill()
    trio.run(lab.patiently, lambda: not lab.jobs() and lab.idle_nodes() == len(BOXES))
    for home in (SHARED / "home", *(box.home for box in BOXES)):
        shutil.rmtree(home)
        home.mkdir()


@pytest.fixture
def ssh(world):
    return Remote(world, {"ssh": "box1"}, BOX1.home)


@pytest.fixture
def slurm(world):
    return Remote(world, {"slurm": ["--partition=agents"]}, SHARED / "home")
