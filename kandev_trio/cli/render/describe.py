"""Words for sessions, turns, tool calls and plans. A line is a text and its style."""

import difflib
from collections.abc import Iterable

from kandev_trio.cli import exits
from kandev_trio.cli.render import advice, text
from kandev_trio.model import codec
from kandev_trio.model.attention import all_denied
from kandev_trio.model.attention import attention as judge_attention
from kandev_trio.model.events import PermissionOption, PermissionRequested, PlanEntry
from kandev_trio.model.info import SessionInfo, TurnInfo
from kandev_trio.model.outcome import BACKEND_CRASH, Outcome
from kandev_trio.model.payloads import (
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
from kandev_trio.model.prompts import CONTINUATION

Line = tuple[str, str | None]

# Only a failure is red.
STYLES = {"completed": "green", "failed": "red", "running": "green", "stopped": "cyan"}
_REASONS = {
    "backend_shutdown": "the supervisor was shut down",
    "backend_crash": "the supervisor died",
    "agentctl_exited": "the agent runtime stopped",
    "earlier_turn_failed": "an earlier turn failed",
    "timeout": "timed out",
    "agent": "by the agent",
    "user": None,
    "end_turn": None,
}
_NEEDS = {"approval": "needs approval", "denied": "permission denied"}
_PLAN_MARKS = {"completed": ("[x]", "dim"), "in_progress": ("[>]", "bold")}
_DIFF_STYLES = {"+": "green", "-": "red", "@": "cyan"}


def state(session: SessionInfo) -> Line:
    return ("waiting", "dim") if session.waiting else (session.state, STYLES.get(session.state))


def attention(session: SessionInfo) -> Line:
    """What, if anything, the session needs from a person."""
    error, missed = session.last_agent_error, session.missed_permissions
    # A daemon of an earlier release does not send the field.
    match session.attention or judge_attention(session):
        case None:
            queued = len(session.open_turns[1:])
            return f"{queued} queued" * bool(queued), "dim"
        case "failed" if error:
            return error.code, "red"
        case "stopped":
            return "can be resumed", None
        case "missed_approval":
            return f"{missed} approval{'s' * (missed > 1)} missed", "yellow"
        case "ended_early" if session.last_turn:
            return f"ended: {session.last_turn.reason}", "yellow"
        case code:
            return _NEEDS.get(code, code.replace("_", " ")), "yellow"


def outcome(turn: TurnInfo) -> str:
    reason = _REASONS.get(turn.reason or "", turn.reason)
    if turn.empty_answer:
        reason = "empty answer"
    if exits.for_turn(turn) == exits.ENDED_EARLY and all_denied(turn):
        reason = "every permission was denied"
    if turn.outcome is Outcome.COMPLETED and turn.permissions_timed_out:
        reason = "a permission request timed out"
    return f"{turn.outcome} ({reason})" if reason else str(turn.outcome)


def took(turn: TurnInfo) -> str | None:
    if turn.started_at is None:
        return None
    return text.duration(text.seconds_between(turn.started_at, turn.ended_at))


def prompt(turn: TurnInfo, columns: int) -> str:
    """A turn's prompt on one line. A continuation is marked, and so is a cut."""
    words = turn.prompt
    if words.startswith(CONTINUATION):  # Old journals have no `continuation` to go by.
        words = "↻ " + words.removeprefix(CONTINUATION)
    return text.one_line(words + "…" * turn.prompt_truncated, columns)


def whole_prompt(words: str) -> list[Line]:
    """A prompt as a transcript quotes it. Of a continuation, the user wrote only the request."""
    quoted = "> " + words.removeprefix(CONTINUATION).rstrip().replace("\n", "\n> ")
    if words.startswith(CONTINUATION):
        return [("↻ Resumed: the agent is asked to continue this request", "dim"), (quoted, "dim")]
    return [(quoted, "bold")]


def turn_end(
    turn: TurnInfo, session_name: str, *, advise: bool = True, unsent: bool = False
) -> list[Line]:
    """One line of outcome, time, tokens and cost; then the error, and what to do next.

    `unsent` says that the session has other prompts which never reached the agent.
    """
    facts = [outcome(turn), took(turn), text.tokens(turn.usage), text.cost(turn.usage)]
    lines: list[Line] = [(" · ".join(filter(None, facts)), STYLES.get(turn.outcome or ""))]
    if turn.error:
        lines.append((turn.error.message, None))
    if advise and turn.error:
        lines.append((advice.hint(turn.error, session_name), "bold"))
    elif advise and turn.outcome is Outcome.STOPPED:
        resume = advice.command("resume", session_name)
        if unsent or turn.started_at is None:
            kept = "Unsent prompts are kept, but a new prompt would drop them."
        elif turn.reason == BACKEND_CRASH:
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
    return [("Plan:", "bold"), *indented(lines)]


def indented(lines: Iterable[Line]) -> list[Line]:
    return [("  " + line.replace("\n", "\n  "), style) for line, style in lines]
