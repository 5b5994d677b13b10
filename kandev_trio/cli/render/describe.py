"""Words for sessions, turns, tool calls, permission requests and plans."""

import shlex
from collections.abc import Iterable

from kandev_trio.cli import exits
from kandev_trio.cli.render import advice, text
from kandev_trio.cli.render.text import Line
from kandev_trio.protocol import codec
from kandev_trio.protocol import events as e
from kandev_trio.protocol import payloads as p
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.merges import MergeReport, Refusal, WorkStatus
from kandev_trio.protocol.outcome import FAILED_CHECKS, Cause, Code, Outcome, Reason
from kandev_trio.session.attention import (
    Attention,
    all_denied,
    in_words,
    passed_its_checks,
    was_given_up,
)

# Only a failure is red.
STYLES = {"completed": "green", "failed": "red", "running": "green", "stopped": "cyan"}
_REASONS: dict[str | None, str | None] = {
    Reason.BACKEND_SHUTDOWN: "kandev-trio was shut down",
    Reason.BACKEND_CRASH: "kandev-trio died",
    Reason.LEASE_EXPIRED: "no daemon came back in time",
    Reason.MACHINE_SHUTDOWN: "its machine, job or runtime was shut down",
    Code.MACHINE_UNREACHABLE: "its machine could not be reached",
    Code.MACHINE_LOST: "its machine was lost",
    Reason.AGENTCTL_EXITED: "the agent runtime stopped",
    Reason.EARLIER_TURN_FAILED: "an earlier turn failed",
    Reason.CHECK_FAILED: "the check failed",
    Reason.INVALID_OUTPUT: "the output is invalid",
    Reason.MERGE_FAILED: "not merged",
    Reason.BUDGET: "a cap was reached",
    Reason.FEEDBACK: "interrupted with a message",
    Reason.RETRY_EXPIRED: "too late to retry",
    Reason.TIMEOUT: "timed out",
    Reason.AGENT: "by the agent",
    Reason.USER: None,
    Reason.END_TURN: None,
}
_WORK_STYLES: dict[str, str] = {
    WorkStatus.PASSED: "green",
    WorkStatus.FAILED: "yellow",
    WorkStatus.CONFLICT: "yellow",
    WorkStatus.MERGED: "dim",
}
_OUTPUT_LINES = 10
_PLAN_MARKS = {"completed": ("[x]", "dim"), "in_progress": ("[>]", "bold")}
DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def state(session: SessionInfo) -> Line:
    if session.archived:
        return "archived", "dim"
    if session.waiting or session.retry_at:
        return "waiting", "dim"
    return session.state, STYLES.get(session.state)


def attention(session: SessionInfo) -> Line:
    """What, if anything, the session needs from a person."""
    error, missed = session.last_agent_error, session.missed_permissions
    match session.attention:
        case None | Attention.STALLED | Attention.MISSED_APPROVAL if session.link_down:
            return "machine unreachable", "yellow"
        case None:
            return _progress(session), "dim"
        case Attention.FAILED if error:
            return error.code, "red"
        case Attention.CHECK_FAILED if session.failed_check == Reason.INVALID_OUTPUT:
            return "invalid output", "yellow"
        case Attention.STOPPED:
            return "can be resumed", None
        case Attention.UNFINISHED:
            return f"{len(session.unfinished)} unfinished", "yellow"
        case Attention.MISSED_APPROVAL:
            return f"{text.counted(missed, 'approval')} missed", "yellow"
        case Attention.ENDED_EARLY if last := session.before_merge or session.last_turn:
            return f"ended: {last.reason}", "yellow"
        case code:
            return in_words(code), "yellow"


def _progress(session: SessionInfo) -> str:
    """What a session that needs nobody is waiting for, and how many turns it has queued."""
    if session.retry_at:
        return f"retry at {text.clock_time(session.retry_at)}"
    notes = []
    if session.waiting:
        reason = session.waiting_reason
        notes.append(f"job: {text.one_line(reason, 200)}" if reason else "for a slot")
    if queued := session.open_turns[1:]:
        notes.append(f"{len(queued)} queued")
    return ", ".join(notes)


def work(session: SessionInfo) -> Line:
    """How a worktree session's work stands, and how large it is."""
    if (found := session.work) is None:
        return "-", None
    size = f" +{found.added} -{found.removed}" if found.files else ""
    return found.status + size, _WORK_STYLES.get(found.status)


def place(session: SessionInfo) -> str:
    """The session's folder, with its machine if that is another."""
    return f"{session.cwd} on the machine {session.machine}" if session.machine else session.cwd


def waiting_job(session: SessionInfo) -> str | None:
    """Why the session's Slurm job has not started, if it is waiting for one."""
    if not session.waiting_reason:
        return None
    reason = text.one_line(session.waiting_reason, 200)
    return f"Waiting for its job on {session.machine} to start ({reason})."


def waiting_retry(session: SessionInfo) -> str | None:
    """When the session's retry starts, if it is waiting for one."""
    return session.retry_at and f"A retry waits until {text.clock_time(session.retry_at)}."


def outcome(turn: TurnInfo) -> str:
    """How a turn ended, with the one fact about it that matters most."""
    reason = _REASONS.get(turn.reason, turn.reason)
    if turn.merge and turn.merge.has_landed:
        reason = "merged" if turn.merge.commit else "nothing to merge"
    elif turn.check_passed:
        reason = "the check passed"
    elif passed_its_checks(turn):
        reason = "the output fits"
    elif turn.empty_answer and turn.reason not in FAILED_CHECKS:
        reason = "empty answer"
    if exits.for_turn(turn) == exits.ENDED_EARLY and all_denied(turn):
        reason = "every permission was denied"
    was_checked = turn.reason in FAILED_CHECKS or passed_its_checks(turn)
    if turn.outcome is Outcome.COMPLETED and turn.permissions_timed_out and not was_checked:
        reason = "a permission request timed out"
    return f"{turn.outcome} ({reason})" if reason else str(turn.outcome)


def took(turn: TurnInfo) -> str | None:
    if turn.started_at is None:
        return None
    return text.duration(text.seconds_between(turn.started_at, turn.ended_at))


def prompt(turn: TurnInfo, columns: int) -> str:
    """A turn's prompt on one line. A follow-up or a continuation is marked, and so is a cut."""
    words = f"{turn.prompt}…" if turn.prompt_truncated else turn.prompt
    if turn.purpose:
        words = f"↻ {turn.cause}: {turn.purpose}"
    elif turn.cause == Cause.FEEDBACK:
        words = f"↻ feedback: {words}"
    return text.one_line(words, columns)


def task(turn: TurnInfo, columns: int) -> str:
    """What the person asked for, even if this turn is only a follow-up of that."""
    return text.one_line(turn.task, columns) if turn.task else prompt(turn, columns)


def whole_prompt(queued: e.TurnQueued) -> list[Line]:
    """A prompt as a transcript shows it. Only what the user wrote is quoted."""
    words = queued.task if queued.purpose and queued.task else queued.prompt
    quoted = "> " + words.rstrip().replace("\n", "\n> ")
    if queued.purpose and queued.task and queued.cause == Cause.RESUME:  # It may be from long ago.
        return [(f"↻ Resumed: {queued.purpose}", "dim"), (quoted, "dim")]
    if queued.purpose:
        return [(f"↻ {queued.cause.capitalize()}: {queued.purpose}", "dim")]
    if queued.cause == Cause.FEEDBACK:
        return [("↻ Feedback: the agent is interrupted, and told this", "dim"), (quoted, "bold")]
    return [(quoted, "bold")]


def retry(event: e.RetryScheduled) -> str:
    wait = text.duration(text.seconds_between(event.at, event.retry_at))
    until = text.clock_time(event.retry_at)
    return f"Retry {event.attempt} ({event.code}) waits until {until}, for {wait}."


def behind_retry(retry_at: str) -> str:
    return f"Queued behind a retry, which waits until {text.clock_time(retry_at)}."


def notice(event: e.AgentNotice) -> str:
    if event.code == Reason.INVALID_OUTPUT:
        return f"The output is invalid: {event.detail or event.message}"
    return f"Note: {event.message}"


def check_end(check: e.CheckEnded) -> str:
    return "timed out or interrupted" if check.exit_status is None else f"exit {check.exit_status}"


def output_end(output: str) -> list[Line]:
    """The last lines of a command's output, set off from the text around them."""
    lines = text.unstyled(output).rstrip().splitlines()
    shown = ["…", *lines[-_OUTPUT_LINES:]] if len(lines) > _OUTPUT_LINES else lines
    return [(f"| {line if len(line) <= 400 else '…' + line[-400:]}", "dim") for line in shown]


def session_end(session: SessionInfo) -> list[Line]:
    """How a session at rest ended, and what to do next."""
    turn, error = session.last_turn, session.last_agent_error
    if turn is None:
        return []
    if turn.reason == Reason.USER:
        turn = session.held_up_by or turn
    if was_given_up(session):
        return turn_end(turn, session, advise=False) + unfinished(session)
    if turn.reason == Reason.EARLIER_TURN_FAILED:  # Advise on the turn that was at fault.
        is_check = session.attention == Attention.CHECK_FAILED
        reason = session.failed_check if is_check else session.attention
        if step := advice.at_limit(reason, session):
            return [*turn_end(session.held_up_by or turn, session, advise=False), (step, "bold")]
        if culprit := session.held_up_by:
            lines = turn_end(culprit, session, advise=False)
            held = f"Its check has not passed, so {text.counted(len(session.unsent), 'prompt')}"
            step = advice.hint(error, session) if error else advice.to_continue(session)
            return [*lines, (f"{held} behind it did not start. {step}", "bold")]
    lines = turn_end(turn, session, advise=bool(turn.error or not error))
    if session.attention == Attention.BUDGET and turn.reason != Reason.BUDGET:
        lines.append((advice.at_cap(session), "bold"))
    if session.auto_merge and not turn.merge and session.attention != Attention.UNFINISHED:
        lines += not_merged(session)
    if session.attention == Attention.UNFINISHED:
        lines += unfinished(session)
    if error and not turn.error:
        lines.append((f"{error.message}\n{advice.hint(error, session)}", None))
    return lines


def unfinished(session: SessionInfo) -> list[Line]:
    """The prompts that still wait for a person, and the two things that can be done with them."""
    if not session.unfinished:
        return []
    lines: list[Line] = [(f"Unfinished: {task(it, 66)}", "yellow") for it in session.unfinished]
    resume, cancel = (advice.command(verb, session.name) for verb in ("resume", "cancel"))
    return [*lines, (f"To finish: {resume}   To give up: {cancel}", None)]


def turn_end(turn: TurnInfo, session: SessionInfo, *, advise: bool = True) -> list[Line]:
    """One line of outcome, time, tokens and cost; then the error, and what to do next."""
    if turn.merge and turn.outcome is Outcome.COMPLETED:
        return _merge_end(turn, turn.merge, session, advise=advise and not turn.followed_by)
    facts = [outcome(turn), took(turn), text.tokens(turn.usage), text.cost(turn.usage)]
    style = "yellow" if turn.reason in FAILED_CHECKS else STYLES.get(turn.outcome or "")
    lines: list[Line] = [(" · ".join(filter(None, facts)), style)]
    if turn.error:
        lines.append((turn.error.message, None))
    if turn.followed_by or not advise:
        return lines
    step = advice.hint(turn.error, session) if turn.error else advice.at_limit(turn.reason, session)
    if step is not None:
        lines.append((step, "bold"))
    elif turn.outcome is Outcome.STOPPED:
        if turn.reason == Reason.BACKEND_CRASH and turn.started_at:
            kept = "The agent's last output may be missing."
        else:
            kept = "Nothing is lost."
        lines.append((f"{kept} {advice.to_continue(session)}", None))
    return lines


def _merge_end(
    turn: TurnInfo, merge: MergeReport, session: SessionInfo, *, advise: bool
) -> list[Line]:
    name, where = (
        session.name,
        f"{merge.into} in {merge.checkout}" if merge.checkout else merge.into,
    )
    if merge.refusal:
        lines: list[Line] = [(f"{name} is not merged: {merge.message}", "yellow")]
        if advise and merge.can_fix:
            fix = advice.command("merge", name, "--fix")
            step = "To have the agent fix that"
            if turn.follows and turn.cause == Cause.MERGE:
                step = "The agent has used up its attempts to fix that. To give it more"
            lines.append((f"{step}: {fix}", "bold"))
        if advise and merge.refusal == Refusal.PROTECTED:
            unchecked = advice.command("merge", name, "--no-check")
            lines.append((f"If that change is wanted, merge with no check: {unchecked}", None))
        if advise and merge.refusal == Refusal.CONFLICT and session.target and not session.machine:
            by_hand = f"git add -A; git commit -m Work; git merge {shlex.quote(session.target)}"
            if session.sandbox:  # Outside, git would run hooks that the agent has written.
                by_hand = advice.command("exec", name, "--", "sh", "-c", by_hand)
            else:
                by_hand = f"cd {shlex.quote(session.cwd)} && {{ {by_hand}; }}"
            lines.append((f"Or resolve it yourself: {by_hand}", None))
        return lines
    said = f"Nothing to merge: {where} has all the work of {name}."
    if merge.commit:
        said = f"Merged {name} into {where}, which is now at {merge.commit[:12]}."
    return (
        [(said, None), (f"Warning: {merge.warning}", "yellow")] if merge.warning else [(said, None)]
    )


def not_merged(session: SessionInfo) -> list[Line]:
    """Why no automatic merge has followed, where nothing else says so."""
    if exits.for_work(session):
        return [("Nothing is merged, since the session has changed no file.", "yellow")]
    if session.unfinished:
        return [("This session is not merged while a prompt is unfinished.", "yellow")]
    return []


def turn_end_for_editor(end: e.TurnEnded, session: SessionInfo) -> str:
    """Why a turn has not simply completed, and what to do next, as one message."""
    verb = {Outcome.FAILED: "failed", Outcome.COMPLETED: "ended"}.get(end.outcome)
    what = f"The turn {verb or f'was {end.outcome}'} ({end.reason})"
    what += f": {end.error.message}" if end.error else "."
    if end.followed_by:
        return what
    if end.error:
        return f"{what}\n{advice.hint(end.error, session)}"
    if end.reason == Reason.BUDGET:
        return f"{what} {advice.at_cap(session)}"
    if end.outcome is Outcome.STOPPED:
        return f"{what} {advice.to_continue(session)}"
    return what


def tool(title: str, payload: p.Payload | None) -> str:
    match payload:
        case p.ShellPayload() if payload.command:
            return f"$ {payload.command}"
        case p.ReadPayload() if payload.path:
            return f"read {payload.path}"
        case p.EditPayload() if payload.path and (payload.diffs or payload.action):
            return f"{payload.action or 'edit'} {payload.path}"
        case p.SearchPayload() if payload.query:
            return f"search {payload.query}"
        case p.FetchPayload() if payload.url or payload.query:
            return f"fetch {payload.url or payload.query}"
        case p.SubagentPayload() if payload.description:
            return f"subagent: {payload.description}"
        case p.QuestionPayload() if payload.question:
            return payload.question
    return title or "tool call"


def diffs(changes: Iterable[p.Diff]) -> list[Line]:
    from kandev_trio.cli.render.patch import hunks  # Slow to import, and seldom needed.

    lines: list[Line] = []
    for change in changes:
        old, new = (change.old_text or "").splitlines(), change.new_text.splitlines()
        source = "/dev/null" if change.old_text is None else change.path
        if old != new:
            lines += [(f"--- {source}", "bold"), (f"+++ {change.path}", "bold")]
            lines += [(line, DIFF_STYLES.get(line[:1])) for line in hunks(old, new)]
    return lines


def permission_heading(request: e.PermissionRequested) -> str:
    match request.payload:
        case p.QuestionPayload():
            return "The agent asks a question:"
        case p.PlanPayload():
            return "The agent asks you to approve its plan:"
    return "The agent asks for permission:"


def permission_details(request: e.PermissionRequested) -> list[Line]:
    """All that a person needs to judge a request: a command or a diff is never shortened."""
    title, payload = request.title, request.payload
    if isinstance(payload, p.ShellPayload) and payload.command:
        details: list[Line] = [(line, "bold") for line in f"$ {payload.command}".split("\n")]
    elif isinstance(payload, p.EditPayload) and payload.diffs:
        details = diffs(payload.diffs)
    elif isinstance(payload, p.PlanPayload):
        details = [(title, "bold"), (payload.plan.rstrip(), None)]
    elif isinstance(payload, p.GenericPayload) and payload.input:
        details = [(title, "bold"), (codec.encode(payload.input).decode(), None)]
    else:
        details = [(tool(title, payload), "bold")]
    shown = "\n".join(line for line, _ in details)
    details += [(more, None) for more in (title, *request.paths) if more not in shown]
    if payload.truncated:
        details.append(("(cut: it is too long to show whole)", "yellow"))
    return details


def asked(request: e.PermissionRequested, columns: int = 200) -> str:
    """What a permission request is for, on one line."""
    return text.one_line(tool(request.title, request.payload), columns)


def option(chosen: e.PermissionOption) -> str:
    """An answer in the agent's own words, since only it knows how far an "always" reaches."""
    if chosen.kind.endswith("_always"):
        return f'"{chosen.name}", which the agent remembers'
    return f'"{chosen.name}"'


def options(request: e.PermissionRequested) -> list[Line]:
    """Each answer on offer, with the id that `approve --option` takes."""
    if isinstance(request.payload, p.QuestionPayload):
        return [(f'{each.option_id}: "{each.name}"', None) for each in request.options]
    return [(f'{each.option_id}: "{each.name}" ({each.kind})', "dim") for each in request.options]


def plan(entries: Iterable[e.PlanEntry]) -> list[Line]:
    lines: list[Line] = []
    for entry in entries:
        mark, style = _PLAN_MARKS.get(entry.status, ("[ ]", None))
        lines.append((f"{mark} {text.one_line(entry.content, 200)}", style))
    return [("Plan:", "bold"), *indented(lines)] if lines else []


def indented(lines: Iterable[Line]) -> list[Line]:
    return [("  " + line.replace("\n", "\n  "), style) for line, style in lines]
