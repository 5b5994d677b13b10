"""A bug of ours costs one turn, or begins an orderly shutdown. It never falsifies an outcome."""

from unittest.mock import patch

import pytest
from trio.testing import wait_all_tasks_blocked

from kandev_trio.backend import recovery
from kandev_trio.backend.folders import Folder
from kandev_trio.protocol import events as e
from tests.supervisor.rig import on_mock_clock


async def bug(*args):
    raise ZeroDivisionError


@pytest.mark.parametrize("step", ["prepare", "judge"])
@on_mock_clock
async def test_a_bug_beside_an_idle_agent_fails_that_turn_and_no_later_one(rig, caplog, step):
    async with rig.booted():
        await rig.prompt()
        rig.process().answer()
        await wait_all_tasks_blocked()
        if step == "prepare":
            with patch.object(Folder, "prepare", bug):
                turn = await rig.prompt()
        else:
            rig.judge = bug
            turn = await rig.prompt(output_schema={"type": "object"})
            rig.process().answer("{}")
        await turn.done.wait()
        later = await rig.prompt()
        rig.process().answer()
        await later.done.wait()

    assert (turn.turn.reason, later.turn.reason) == ("internal_error", "end_turn")
    assert caplog.text.count("internal error in a session") == 1
    caplog.clear()


@on_mock_clock
async def test_a_bug_at_the_end_of_a_boot_stops_the_kept_turns_in_order(rig, caplog):
    async with rig.booted() as boot:
        await rig.prompt()
        boot.shutdown.begin(keep_turns=True)

    with (
        patch.object(recovery, "open_for_requests", side_effect=ZeroDivisionError),
        pytest.raises(ZeroDivisionError),
    ):
        async with rig.booted():
            pass

    assert [end.reason for end in rig.events(e.TurnEnded)] == ["backend_shutdown"]
    caplog.clear()
