"""How interrupted turns are taken up again."""

import pytest

from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.prompts import CONTINUATION
from kandev_trio.protocol.records import Attempts, Chain, Goal, PromptRecord, TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.session import chains
from tests.session.machine import RECORD

FIRST = PromptRecord(text="fix it")
AGAIN = PromptRecord(text=CONTINUATION + "fix it", continues="fix it")


def turn(crashes=0, **fields):
    info = TurnInfo(id="t1", session_id="s_1", prompt="", first_seq=1, queued_at="0", **fields)
    chain = Chain(goal=Goal(timeout=9), attempts=Attempts(crashes=crashes))
    return TurnRecord(number=1, run=3, info=info, chain=chain)


@pytest.mark.parametrize(
    ("started_at", "prompt", "resumed"),
    [(None, FIRST, FIRST), ("1", FIRST, AGAIN), (None, AGAIN, AGAIN), ("1", AGAIN, AGAIN)],
)
def test_a_prompt_that_was_sent_is_only_quoted_and_only_once(started_at, prompt, resumed):
    interrupted = turn(started_at=started_at)
    again = chains.resume_unasked(interrupted, prompt, 2)
    assert again.prompt == resumed
    assert again.chain.attempts.crashes == 2
    assert again.chain.goal.timeout == 9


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
    assert chains.is_due_at_boot(session, turn(reason=reason)) is resumes


@pytest.mark.parametrize(
    ("reason", "crashes"), [("backend_shutdown", 2), ("backend_crash", 3), ("agentctl_exited", 3)]
)
def test_a_shutdown_does_not_count_as_a_crash(reason, crashes):
    assert chains.crashes_so_far(turn(crashes=2, reason=reason)) == crashes
