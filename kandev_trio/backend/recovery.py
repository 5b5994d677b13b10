"""What was left open by a boot that died, and how to take up what broke off."""

from kandev_trio.backend.ledger import Ledger
from kandev_trio.backend.stored import PromptRecord, TurnRecord
from kandev_trio.model.events import PermissionRequested, PermissionResolved
from kandev_trio.model.outcome import BACKEND_CRASH, Facts, decide
from kandev_trio.model.values import evolve

LEFT_OPEN = """
    SELECT id FROM sessions WHERE key IN (
        SELECT session FROM turns WHERE outcome IS NULL
        UNION ALL SELECT key FROM sessions WHERE execution_id IS NOT NULL
    )
"""

_CONTINUE = (
    "Your work on the request below was interrupted. Check what has been done already, "
    "then continue from there.\n\nThe request was:\n\n{}"
)


def close_what_was_left_open(ledger: Ledger) -> None:
    turns = ledger.open_turns()
    _close_permissions(ledger, {turn.info.id: turn for turn in turns})
    for turn in turns:
        outcome, reason = decide(Facts(cancel=turn.cancel, found_open_at_boot=True))
        assert reason is not None
        if turn.info.started_at:
            ledger.close_tool_calls(turn)
        ledger.end_turn(turn, outcome, reason)
    ledger.stop_agent(BACKEND_CRASH)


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


def prompts_to_resume(ledger: Ledger, *, fresh: bool) -> list[PromptRecord]:
    """A prompt that never reached the agent goes word for word. One that did is only quoted."""
    prompts = []
    for turn in ledger.broken:
        prompt = ledger.prompt_of(turn)
        if turn.info.started_at:
            original = prompt.continues or prompt.text
            prompt = evolve(
                prompt,
                text=_CONTINUE.format(original),
                continues=original,
                attachments=prompt.attachments if fresh else (),
            )
        prompts.append(prompt)
    return prompts
