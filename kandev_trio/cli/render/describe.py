"""Words for sessions, turns, tool calls and plans. A line is a text and its style."""

import difflib
from collections.abc import Iterable

from kandev_trio.cli import exits
from kandev_trio.cli.render import advice, text
from kandev_trio.protocol import codec
from kandev_trio.protocol.events import (
    AgentNotice,
    CheckEnded,
    PermissionOption,
    PermissionRequested,
    PlanEntry,
    RetryScheduled,
)
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.outcome import (
    FAILED_CHECKS,
    Outcome,
    Reason,
)
from kandev_trio.protocol.payloads import (
    Diff,
    EditPayload,
    FetchPayload,
    GenericPayload,
    Payload,
    PlanPayload,
    QuestionPayload,
    ReadPayload,
    SearchPayload,
    ShellPayload,
    SubagentPayload,
)
from kandev_trio.protocol.prompts import (
    CHECK_AGAIN,
    CHECK_HAS_FAILED,
    CONTINUATION,
    OUTPUT_IS_INVALID,
)
from kandev_trio.session.attention import all_denied, passed_its_checks
from kandev_trio.session.attention import attention as judge_attention

Line = tuple[str, str | None]

# Only a failure is red.
STYLES = {"completed": "green", "failed": "red", "running": "green", "stopped": "cyan"}
_REASONS = {
    "backend_shutdown": "the supervisor was shut down",
    "backend_crash": "the supervisor died",
    "lease_expired": "no daemon came back in time",
    "machine_shutdown": "its machine, job or runtime was shut down",
    "machine_unreachable": "its machine could not be reached",
    "machine_lost": "its machine was lost",
    "agentctl_exited": "the agent runtime stopped",
    "earlier_turn_failed": "an earlier turn failed",
    "check_failed": "the check failed",
    "invalid_output": "the output is invalid",
    "budget": "a cap was reached",
    "feedback": "denied with a message",
    "retry_expired": "too late to retry",
    "timeout": "timed out",
    "agent": "by the agent",
    "user": None,
    "end_turn": None,
}
_NEEDS = {"approval": "needs approval", "denied": "permission denied", "budget": "cap reached"}
# By how the prompt begins, since a retry or a resume of one has another `cause`.
_ABOUT_A_CHECK = {
    CHECK_HAS_FAILED: "the agent is given the failed check",
    CHECK_AGAIN: "the check is run again",
    OUTPUT_IS_INVALID: "the agent is told what is wrong with its output",
}
_OUTPUT_LINES = 10
_PLAN_MARKS = {"completed": ("[x]", "dim"), "in_progress": ("[>]", "bold")}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def state(session: SessionInfo) -> Line:
    if session.archived:
        return "archived", "dim"
    if session.waiting or session.retry_at:
        return "waiting", "dim"
    return session.state, STYLES.get(session.state)


def attention(session: SessionInfo) -> Line:
    """What, if anything, the session needs from a person."""
    error, missed = session.last_agent_error, session.missed_permissions
    # A daemon of an earlier release does not send the field.
    match session.attention or judge_attention(session):
        case None | "stalled" | "missed_approval" if session.link_down:
            return "machine unreachable", "yellow"
        case None if session.retry_at:
            return f"retry at {text.clock_time(session.retry_at)}", "dim"
        case None:
            queued = len(session.open_turns[1:])
            reason = session.waiting_reason
            cause = f"job: {text.one_line(reason, 200)}" if reason else "for a slot"
            notes = [cause] * session.waiting + [f"{queued} queued"] * bool(queued)
            return ", ".join(notes), "dim"
        case "failed" if error:
            return error.code, "red"
        case "check_failed" if session.failed_check == Reason.INVALID_OUTPUT:
            return "invalid output", "yellow"
        case "stopped":
            return "can be resumed", None
        case "missed_approval":
            return f"{missed} approval{'s' * (missed > 1)} missed", "yellow"
        case "ended_early" if session.last_turn:
            return f"ended: {session.last_turn.reason}", "yellow"
        case code:
            return _NEEDS.get(code, code.replace("_", " ")), "yellow"


def place(session: SessionInfo) -> str:
    """Its folder, and the machine that this is on."""
    return session.cwd + f" on the machine {session.machine}" * bool(session.machine)


def waiting_job(session: SessionInfo) -> str:
    reason = text.one_line(session.waiting_reason or "", 200)
    return f"Waiting for its job on {session.machine} to start ({reason})."


def outcome(turn: TurnInfo) -> str:
    reason = _REASONS.get(turn.reason or "", turn.reason)
    if turn.check_passed:
        reason = "the check passed"
    elif passed_its_checks(turn):
        reason = "the output fits"
    elif turn.empty_answer and turn.reason not in FAILED_CHECKS:
        reason = "empty answer"
    if exits.for_turn(turn) == exits.ENDED_EARLY and all_denied(turn):
        reason = "every permission was denied"
    if (
        turn.outcome is Outcome.COMPLETED
        and turn.permissions_timed_out
        and turn.reason not in FAILED_CHECKS
        and not passed_its_checks(turn)
    ):
        reason = "a permission request timed out"
    return f"{turn.outcome} ({reason})" if reason else str(turn.outcome)


def took(turn: TurnInfo) -> str | None:
    if turn.started_at is None:
        return None
    return text.duration(text.seconds_between(turn.started_at, turn.ended_at))


def _our_words(words: str, cause: str) -> str | None:
    """What a follow-up does, if its prompt has none of the user's words or only repeats them."""
    if cause == "prompt":
        return None
    request = words.removeprefix(CONTINUATION)
    about = next(
        (what for start, what in _ABOUT_A_CHECK.items() if request.startswith(start)), None
    )
    return "the agent is asked to try again" if cause == "retry" else about


def prompt(turn: TurnInfo, columns: int) -> str:
    """A turn's prompt on one line. A follow-up or a continuation is marked, and so is a cut."""
    words = turn.prompt + "…" * turn.prompt_truncated
    if ours := _our_words(words, turn.cause):
        words = f"↻ {turn.cause}: {ours}"
    elif turn.cause == "feedback":
        words = f"↻ feedback: {words}"
    elif words.startswith(CONTINUATION):  # Old journals have no `continuation` to go by.
        words = "↻ " + words.removeprefix(CONTINUATION)
    return text.one_line(words, columns)


def whole_prompt(words: str, cause: str) -> list[Line]:
    """A prompt as a transcript shows it. Only what the user wrote is quoted."""
    if ours := _our_words(words, cause):
        return [(f"↻ {cause.capitalize()}: {ours}", "dim")]
    quoted = "> " + words.removeprefix(CONTINUATION).rstrip().replace("\n", "\n> ")
    if words.startswith(CONTINUATION):
        return [("↻ Resumed: the agent is asked to continue this request", "dim"), (quoted, "dim")]
    heading: list[Line] = [("↻ Feedback: the agent is told why it was denied", "dim")]
    return [*heading * (cause == "feedback"), (quoted, "bold")]


def retry(event: RetryScheduled) -> str:
    wait = text.duration(text.seconds_between(event.at, event.retry_at))
    until = text.clock_time(event.retry_at)
    return f"Retry {event.attempt} ({event.code}) waits until {until}, for {wait}."


def behind_retry(retry_at: str) -> str:
    return f"Queued behind a retry, which waits until {text.clock_time(retry_at)}."


def waiting_retry(retry_at: str) -> str:
    return f"A retry waits until {text.clock_time(retry_at)}."


def notice(event: AgentNotice) -> str:
    if event.code == Reason.INVALID_OUTPUT:
        return f"The output is invalid: {event.message.removeprefix('the last message: ')}"
    return f"Note: {event.message}"


def check_end(check: CheckEnded) -> str:
    return "timed out or interrupted" if check.exit_status is None else f"exit {check.exit_status}"


def output_end(output: str) -> list[Line]:
    """The last lines of a command's output, set off from the text around them."""
    lines = text.unstyled(output).rstrip().splitlines()
    shown = ["…"] * (len(lines) > _OUTPUT_LINES) + lines[-_OUTPUT_LINES:]
    return [(f"| {line if len(line) <= 400 else '…' + line[-400:]}", "dim") for line in shown]


def session_end(session: SessionInfo) -> list[Line]:
    """How a session at rest ended, and what to do next."""
    turn, error = session.last_turn, session.last_agent_error
    if turn is None:
        return []
    if turn.reason == Reason.EARLIER_TURN_FAILED and session.attention in (
        Reason.CHECK_FAILED,
        Reason.BUDGET,
    ):
        if session.attention == Reason.BUDGET:
            step = advice.at_cap(session)
        elif session.failed_check == Reason.INVALID_OUTPUT:
            step = advice.after_invalid_output(session.name)
        else:
            step = advice.after_last_check(session.name)
        return [*turn_end(turn, session, advise=False), (step, "bold")]
    lines = turn_end(turn, session, unsent=bool(session.unsent))
    if error and not turn.error:
        lines.append((f"{error.message}\n{advice.hint(error, session)}", None))
    return lines


def turn_end(
    turn: TurnInfo, session: SessionInfo, *, advise: bool = True, unsent: bool = False
) -> list[Line]:
    """One line of outcome, time, tokens and cost; then the error, and what to do next.

    `unsent` says that the session has other prompts which never reached the agent.
    """
    facts = [outcome(turn), took(turn), text.tokens(turn.usage), text.cost(turn.usage)]
    lines: list[Line] = [(" · ".join(filter(None, facts)), STYLES.get(turn.outcome or ""))]
    if turn.reason in FAILED_CHECKS:
        lines[0] = lines[0][0], "yellow"
    if turn.error:
        lines.append((turn.error.message, None))
    if turn.followed_by or not advise:
        return lines
    if turn.error:
        lines.append((advice.hint(turn.error, session), "bold"))
    elif turn.reason == Reason.CHECK_FAILED:
        lines.append((advice.after_last_check(session.name), "bold"))
    elif turn.reason == Reason.INVALID_OUTPUT:
        lines.append((advice.after_invalid_output(session.name), "bold"))
    elif turn.reason == Reason.BUDGET:
        lines.append((advice.at_cap(session), "bold"))
    elif turn.outcome is Outcome.STOPPED:
        resume = advice.command("resume", session.name)
        if unsent or turn.started_at is None:
            kept = "Unsent prompts are kept, but a new prompt would drop them."
        elif turn.reason == Reason.BACKEND_CRASH:
            kept = "The agent's last output may be missing."
        else:
            kept = "Nothing is lost."
        lines.append((f"{kept} To continue: {resume}", None))
    return lines


def tool(title: str, payload: Payload | None) -> str:
    match payload:
        case ShellPayload() if payload.command:
            return f"$ {payload.command}"
        case ReadPayload() if payload.path:
            return f"read {payload.path}"
        case EditPayload() if payload.path and payload.diffs:
            return f"edit {payload.path}"
        case SearchPayload() if payload.query:
            return f"search {payload.query}"
        case FetchPayload() if payload.url or payload.query:
            return f"fetch {payload.url or payload.query}"
        case SubagentPayload() if payload.description:
            return f"subagent: {payload.description}"
        case QuestionPayload() if payload.question:
            return payload.question
    return title or "tool call"


def diffs(changes: Iterable[Diff]) -> list[Line]:
    lines: list[Line] = []
    for change in changes:
        old, new = (change.old_text or "").splitlines(), change.new_text.splitlines()
        source = "/dev/null" if change.old_text is None else change.path
        for number, line in enumerate(
            difflib.unified_diff(old, new, source, change.path, lineterm="")
        ):
            lines.append((line, "bold" if number < 2 else _DIFF_STYLES.get(line[:1])))
    return lines


def permission_heading(request: PermissionRequested) -> str:
    """What kind of request it is."""
    match request.payload:
        case QuestionPayload():
            return "The agent asks a question:"
        case PlanPayload():
            return "The agent asks you to approve its plan:"
    return "The agent asks for permission:"


def permission_details(request: PermissionRequested) -> list[Line]:
    """All that a person needs to judge a request: a command or a diff is never shortened."""
    title, payload = request.title, request.payload
    if isinstance(payload, ShellPayload) and payload.command:
        details: list[Line] = [(line, "bold") for line in f"$ {payload.command}".split("\n")]
    elif isinstance(payload, EditPayload) and payload.diffs:
        details = diffs(payload.diffs)
    elif isinstance(payload, PlanPayload):
        details = [(title, "bold"), (payload.plan.rstrip(), None)]
    elif isinstance(payload, GenericPayload) and payload.input:
        details = [(title, "bold"), (codec.encode(payload.input).decode(), None)]
    else:
        details = [(tool(title, payload), "bold")]
    shown = "\n".join(line for line, _ in details)
    details += [(more, None) for more in (title, *request.paths) if more not in shown]
    if payload.truncated:
        details.append(("(cut: it is too long to show whole)", "yellow"))
    return details


def option(chosen: PermissionOption) -> str:
    """In the agent's own words, since only it knows how far an "always" reaches."""
    lasting = ", which the agent remembers" * chosen.kind.endswith("_always")
    return f'"{chosen.name}"{lasting}'


def options(request: PermissionRequested) -> list[Line]:
    """Each answer on offer, with the id that `approve --option` takes."""
    if isinstance(request.payload, QuestionPayload):
        return [(f'{each.option_id}: "{each.name}"', None) for each in request.options]
    return [(f'{each.option_id}: "{each.name}" ({each.kind})', "dim") for each in request.options]


def plan(entries: Iterable[PlanEntry]) -> list[Line]:
    lines: list[Line] = []
    for entry in entries:
        mark, style = _PLAN_MARKS.get(entry.status, ("[ ]", None))
        lines.append((f"{mark} {text.one_line(entry.content, 200)}", style))
    return [("Plan:", "bold"), *indented(lines)] if lines else []


def indented(lines: Iterable[Line]) -> list[Line]:
    return [("  " + line.replace("\n", "\n  "), style) for line, style in lines]
