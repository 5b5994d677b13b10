"""How interrupted turns are taken up again."""

import pytest

from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.prompts import CONTINUATION
from kandev_trio.protocol.records import PromptRecord, TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session import resuming
from tests.session.machine import RECORD

FIRST = PromptRecord(text="fix it", timeout=9)
AGAIN = PromptRecord(text=CONTINUATION + "fix it", timeout=9, continues="fix it")


def turn(**fields):
    info = TurnInfo(id="t1", session_id="s_1", prompt="", first_seq=1, queued_at="0", **fields)
    return TurnRecord(number=1, run=3, info=info)


@pytest.mark.parametrize(
    ("started_at", "prompt", "resumed"),
    [(None, FIRST, FIRST), ("1", FIRST, AGAIN), (None, AGAIN, AGAIN), ("1", AGAIN, AGAIN)],
)
def test_a_prompt_that_was_sent_is_only_quoted_and_only_once(started_at, prompt, resumed):
    interrupted = turn(started_at=started_at)
    assert resuming.unasked(interrupted, prompt, 2).prompt == evolve(resumed, crashes=2)


@pytest.mark.parametrize(
    ("reason", "cancelled_run", "resumes"),
    [
        ("backend_shutdown", 0, True),
        ("backend_crash", 2, True),
        ("agentctl_exited", 0, True),
        ("backend_shutdown", 3, False),
        ("agent_exited", 0, False),
        ("earlier_turn_failed", 0, False),
    ],
)
def test_only_what_the_supervisor_interrupted_resumes_unasked(reason, cancelled_run, resumes):
    session = evolve(RECORD, cancelled_run=cancelled_run)
    assert resuming.resumes_unasked(session, turn(reason=reason)) is resumes


@pytest.mark.parametrize(
    ("reason", "crashes"), [("backend_shutdown", 2), ("backend_crash", 3), ("agentctl_exited", 3)]
)
def test_a_shutdown_does_not_count_as_a_crash(reason, crashes):
    assert resuming.crashes_so_far(turn(reason=reason), evolve(FIRST, crashes=2)) == crashes
