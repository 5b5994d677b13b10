"""What was left open by a boot that died, and how to take up what broke off."""

import logging

from kandev_trio.backend.storage.repository import Ledger
from kandev_trio.model.events import PermissionRequested, PermissionResolved, TurnEnded
from kandev_trio.model.outcome import (
    AGENTCTL_EXITED,
    BACKEND_CRASH,
    BACKEND_SHUTDOWN,
    Facts,
    decide,
)
from kandev_trio.model.prompts import CONTINUATION
from kandev_trio.model.records import PromptRecord, TurnRecord
from kandev_trio.model.values import evolve

log = logging.getLogger(__name__)

MOST_RESUMES_AFTER_CRASHES = 5

LEFT_OPEN = """
    SELECT id FROM sessions WHERE key IN (
        SELECT session FROM turns WHERE outcome IS NULL
        UNION ALL SELECT key FROM sessions WHERE execution_id IS NOT NULL
    )
"""

BROKEN_OFF = """
    SELECT sessions.id FROM turns AS broken JOIN sessions ON key = session
    WHERE outcome IN ('failed', 'stopped') AND run = (
        SELECT run FROM turns WHERE session = broken.session ORDER BY number DESC LIMIT 1
    )
    GROUP BY session ORDER BY min(number)
"""


def close_what_was_left_open(ledger: Ledger) -> list[TurnEnded]:
    turns, ends = ledger.open_turns(), []
    _close_permissions(ledger, {turn.info.id: turn for turn in turns})
    for turn in turns:
        outcome, reason = decide(Facts(cancel=turn.cancel, found_open_at_boot=True))
        assert reason is not None
        if turn.info.started_at:
            ledger.close_tool_calls(turn)
        ends.append(ledger.end_turn(turn, outcome, reason))
    ledger.stop_agent(BACKEND_CRASH)
    return ends


def _close_permissions(ledger: Ledger, turns: dict[str, TurnRecord]) -> None:
    if ledger.record.execution_id is None:
        return
    since = ledger.record.execution_seq
    answered = {event["permission_id"] for event in ledger.journal.find(PermissionResolved, since)}
    for asked in ledger.journal.find(PermissionRequested, since):
        if asked["permission_id"] not in answered:
            resolved = PermissionResolved(
                permission_id=asked["permission_id"], option_id=None, by=BACKEND_CRASH
            )
            ledger.emit(resolved, turns.get(asked["turn_id"]))


def prompts_to_resume(ledger: Ledger) -> list[PromptRecord]:
    """A prompt that never reached the agent goes word for word. One that did is only quoted."""
    prompts = []
    for turn in ledger.broken:
        prompt = evolve(ledger.prompt_of(turn), crashes=0)
        if turn.info.started_at:
            original = prompt.continues or prompt.text
            prompt = evolve(prompt, text=CONTINUATION + original, continues=original)
        prompts.append(prompt)
    return prompts


def prompts_to_resume_unasked(ledger: Ledger) -> list[PromptRecord]:
    """For `--resume-stopped`: only what the supervisor's own end broke off, and not for ever."""
    first, record = ledger.broken[0], ledger.record
    ours = first.info.reason in (BACKEND_SHUTDOWN, BACKEND_CRASH, AGENTCTL_EXITED)
    if not ours or first.run == record.cancelled_run:
        return []
    crashes = ledger.prompt_of(first).crashes + (first.info.reason != BACKEND_SHUTDOWN)
    if crashes > MOST_RESUMES_AFTER_CRASHES:
        log.warning(
            "not resuming %r by itself: its turn has been through %d crashes",
            *(record.name, crashes),
            extra={"session_id": record.id, "turn_id": first.info.id},
        )
        return []
    head, *rest = prompts_to_resume(ledger)
    return [evolve(head, crashes=crashes), *rest]
