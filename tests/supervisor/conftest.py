import logging

import pytest

from tests.supervisor.rig import Rig

pytest.register_assert_rewrite("tests.supervisor.promises")


@pytest.fixture
def rig(tmp_path, caplog):
    """The backend contains its own bugs, and only logs them. So any logged error fails the test."""
    yield Rig(tmp_path / "home")
    errors = [each for each in caplog.get_records("call") if each.levelno >= logging.ERROR]
    assert not errors
