"""`show`: one screen on what a session did, what went wrong, and what to type next."""

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.options import format_option, session_argument
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import STDOUT, Screen
from kandev_trio.cli.render.text import Line
from kandev_trio.cli.render.transcript import SeenCall
from kandev_trio.cli.runner import client_verb
from kandev_trio.permissions import policy
from kandev_trio.protocol import codec
from kandev_trio.protocol import events as e
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.outcome import Outcome, Reason
from kandev_trio.protocol.validation import spell_duration
from kandev_trio.protocol.values import evolve

_FILES_LISTED = 30
_ANSWER_LINES = 20
_ANSWER_CHARACTERS = 2000
_NOT_ANSWERING = "the machine is not answering; its agent may work on until the lease ends"
_ABOUT_COMMANDS = {
    each.type for each in (e.ToolUpdated, e.ToolOutput, e.CheckStarted, e.CheckEnded, e.AgentNotice)
}


@client_verb
@session_argument
@format_option
async def show(port: Port, screen: Screen, session: str) -> int:
    report = await port.call(r.ReportSession(session_id=session))
    if screen.format == "json":
        screen.json(evolve(report, next_command=advice.next_command(report)))
    elif screen.format == "quiet":
        screen.line(text.safe(report.last_answer))
    else:
        screen.table([[(label, "dim"), line] for label, line in _facts(report)])
        _show_turns(report, screen)
        started = [turn for turn in report.turns if turn.started_at]
        latest = max(started, key=lambda turn: turn.started_at or "", default=None)
        failed = await _last_failed_command(port, latest, report.session.last_seq) if latest else []
        what = "check" if latest and latest.reason == Reason.INVALID_OUTPUT else "command"
        for line, style in _sections(report, {f"Last failed {what}": failed}):
            screen.line(screen.paint_out(text.safe(line), style))
    return exits.DONE


def _facts(report: r.Report) -> list[tuple[str, Line]]:
    session = report.session
    usage = " · ".join(filter(None, [text.tokens(session.usage), text.cost(session.usage)]))
    options = (f"{name}={chosen}" for name, chosen in session.agent_options.items())
    agent = " · ".join(filter(None, [session.agent, session.model, session.mode, *options]))
    facts = [
        ("session", f"{session.name} ({session.id})", "bold"),
        ("title", session.title and text.one_line(session.title, 68), None),
        ("state", *describe.state(session)),
        ("attention", *describe.attention(session)),
        ("retry after", _cause_of_retry(report), None),
        ("agent", f"{agent} · permissions: {session.permissions}", None),
        ("settings", _settings(session), None),
        ("instructions", session.instructions and text.one_line(session.instructions, 200), None),
    ]
    facts += [("allow", rule, None) for rule in session.allow]
    facts += [("deny", rule, None) for rule in session.deny]
    facts += [
        ("machine", session.machine, None),
        ("warning", _NOT_ANSWERING if session.link_down else None, "yellow"),
        ("warning", _left_working(report), "yellow"),
        ("folder", session.cwd, None),
        ("branch", session.branch, None),
        ("created by", session.created_by, None),
        ("conversation", session.conversation_id, None),
        ("usage", usage or "not reported", None),
    ]
    return [(label, (text.safe(fact), style)) for label, fact, style in facts if fact]


def _cause_of_retry(report: r.Report) -> str | None:
    waiting = report.session.open_turns[:1] if report.session.retry_at else ()
    turn = next((each for each in report.turns if each.followed_by in waiting), None)
    if turn is None:
        return None
    return text.one_line(turn.error.message if turn.error else describe.outcome(turn), 300)


def _left_working(report: r.Report) -> str | None:
    if not report.agent_may_work_until:
        return None
    until = text.clock_time(report.agent_may_work_until)
    return f"its agent may work on until the lease ends, at {until}: the machine was unreachable"


def _settings(session: SessionInfo) -> str:
    """The retry time and the caps, except those that the session leaves to `config.toml`."""
    settings = (
        ("retry for", session.retry_for, spell_duration(session.retry_for or 0)),
        ("max cost", session.max_cost, f"{session.max_cost or 0:,.15g}"),
        ("max tokens", session.max_tokens, f"{session.max_tokens or 0:,}"),
    )
    return " · ".join(
        f"{name}: {words if amount else 'off'}"
        for name, amount, words in settings
        if amount is not None
    )


def _show_turns(report: r.Report, screen: Screen) -> None:
    if report.turns:
        first = report.turn_count - len(report.turns) + 1
        rows = [
            _turn_row(number, turn, report.session)
            for number, turn in enumerate(report.turns, first)
            if not _was_queued_again(turn, report.turns[number - first + 1 :])
        ]
        screen.line("\n" + screen.paint_out("Turns", "bold"))
        screen.table(rows)


def _was_queued_again(turn: TurnInfo, later: tuple[TurnInfo, ...]) -> bool:
    unsent = turn.outcome is Outcome.STOPPED and turn.started_at is None
    return unsent and any(each.prompt == turn.prompt for each in later)


def _turn_row(number: int, turn: TurnInfo, session: SessionInfo) -> list[Line]:
    if turn.outcome:
        outcome = describe.outcome(turn), describe.STYLES.get(turn.outcome)
    elif turn.id in session.open_turns[:1]:
        outcome = describe.state(session)
    else:
        outcome = "queued", "dim"
    return [
        (f"  {number}", "dim"),
        (text.one_line(outcome[0], 40), outcome[1]),
        (describe.took(turn) or "-", None),
        (describe.prompt(turn, 24 if text.is_terminal(STDOUT) else 200), None),
    ]


def _sections(report: r.Report, failed: dict[str, list[Line]]) -> list[Line]:
    session, files = report.session, report.files_changed
    sections: dict[str, list[Line]] = {
        "Files changed": [(path, None) for path in files[:_FILES_LISTED]]
    }
    if (more := len(files) - _FILES_LISTED) > 0:
        sections["Files changed"].append((f"… and {more} more", "dim"))
    if answer := report.last_answer:
        tail = "\n".join(answer[-_ANSWER_CHARACTERS:].split("\n")[-_ANSWER_LINES:])
        sections["Last answer"] = [(tail if tail == answer else f"…\n{tail}", None)]
    elif session.last_turn and session.last_turn.empty_answer:
        sections["Last answer"] = [("(empty; the agent's stderr is in the log)", "yellow")]
    sections |= failed
    if error := session.last_agent_error:
        sections["Error"] = [(error.message, None), (advice.hint(error, session), None)]
    for request in session.pending_permissions:
        wanted = "an answer" if policy.is_question(request) else "approval"
        heading = f"Waiting for {wanted}: {request.permission_id}"
        sections[heading] = describe.permission_details(request) + describe.options(request)
    sections["Unsent (resuming sends these; a new prompt drops them)"] = [
        (describe.prompt(turn, 200), None) for turn in session.unsent
    ]
    if report.take_over_command:
        steps: list[Line] = [(advice.command("cancel", session.name, "--stop-agent"), None)]
        if session.machine:
            steps.append((f"# Then, on the machine {session.machine}:", "dim"))
        sections["To take over in the agent's own tool"] = [
            *steps,
            (report.take_over_command, None),
        ]
    sections["Next"] = [(advice.next_command(report) or advice.runtime_unavailable(), None)]
    return [
        line
        for heading, lines in sections.items()
        if lines
        for line in [("", None), (heading, "bold"), *describe.indented(lines)]
    ]


async def _last_failed_command(port: Port, turn: TurnInfo, last_seq: int) -> list[Line]:
    """The turn's last failed command or check, with the end of its output."""
    failures, after = _Failures(), turn.first_seq - 1
    feed = port.feed(turn.session_id, after)
    while after < last_seq and (page := await feed.next_page()):
        for event in page:
            if event["turn_id"] == turn.id and event["type"] in _ABOUT_COMMANDS:
                failures.see(codec.structure_event(event))
        after = page[-1]["seq"]
    return next(reversed(failures.by_command.values()), [])


class _Failures:
    """The commands that have failed and not passed since, in the order of their last failure."""

    def __init__(self) -> None:
        self.by_command: dict[str, list[Line]] = {}
        self._calls: dict[str, SeenCall] = {}
        self._check = ""

    def see(self, event: e.Event) -> None:
        match event:
            case e.ToolOutput() if event.tool_call_id in self._calls:
                self._calls[event.tool_call_id].add_output(event.text)
            case e.ToolUpdated():
                self._calls.setdefault(event.tool_call_id, SeenCall()).update(event)
                if event.status in e.FINAL_TOOL_STATUSES:
                    self._finished(self._calls.pop(event.tool_call_id))
            case e.AgentNotice() if event.code == Reason.INVALID_OUTPUT:
                self.by_command = {"": [(describe.notice(event), "yellow")]}
            case e.CheckStarted():
                self._check = f"$ {event.command}"
            case e.CheckEnded():
                self.by_command.clear()  # The check has the last word on the work.
                if event.exit_status != 0:
                    self._note(self._check, f"check: {describe.check_end(event)}", event.output)

    def _finished(self, call: SeenCall) -> None:
        command = describe.tool(call.title, call.payload)
        self.by_command.pop(command, None)
        if call.is_failed_command and (call.exit_status or call.tail):  # Otherwise it never ran.
            how = f"exit {call.exit_status}" if call.exit_status else "failed"
            self._note(command, how, call.tail)

    def _note(self, command: str, how: str, output: str) -> None:
        heading = f"{text.one_line(command, 200)} ({how})"
        self.by_command[command] = [(heading, "yellow"), *describe.output_end(output)]
