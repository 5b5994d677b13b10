"""What a session has done, for the person who comes back to it."""

from kandev_trio.backend import sandboxes
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.digest import read_digest
from kandev_trio.protocol.events import timestamp
from kandev_trio.protocol.records import TurnRecord
from kandev_trio.protocol.requests import Report, ReportSession
from kandev_trio.protocol.values import evolve
from kandev_trio.session import advice
from kandev_trio.session.advice import Suggestion

_TURNS_LISTED = 50


async def report(boot: Boot, request: ReportSession) -> Report:
    session = boot.sessions.find(request.session_id)
    repository, digest = session.repository, await read_digest(boot, session)
    work, history, step = digest.work, digest.history, Suggestion.PROMPT
    if work and (work.has_unsaved_files or work.to_merge):
        step = Suggestion.MERGE
    info = evolve(session.info, branch=work.branch) if work and work.branch else session.info
    if urgent := info.next_step:
        step = Suggestion(urgent) if info.archived or not boot.here.is_lost else Suggestion.RESTART
    now = session.state.record
    lease_ends = now.left_working and boot.location_of(now).may_work_until(now.last_runtime)
    latest = repository.latest_turns(_TURNS_LISTED)
    return Report(
        session=info,
        turns=tuple(turn.info for turn in sorted(latest, key=_order_of_running)),
        turn_count=repository.count_turns(),
        files_changed=history.files_changed,
        last_answer=history.last_answer,
        denied=digest.denied,
        last_denied=digest.last_denied,
        blocked_hosts=sandboxes.still_blocked(boot, now),
        next_step=step.value,
        take_over_command=advice.take_over_command(session.committed.record, boot.spell),
        next_command=advice.step_command(step, info),
        agent_may_work_until=timestamp(lease_ends) if lease_ends else None,
    )


def _order_of_running(turn: TurnRecord) -> tuple[bool, str, int]:
    """One that never started stands where it ended, and those that still wait come last."""
    when = turn.info.started_at or turn.info.ended_at
    return when is None, when or "", turn.place
