"""`show`: one screen on what a session did."""

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands.failed_commands import last_failed_command
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import STDOUT, Screen
from kandev_trio.permissions.policy import is_question
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.outcome import Outcome, Reason
from kandev_trio.protocol.requests import Report, ReportSession
from kandev_trio.protocol.validation import spell_duration
from kandev_trio.protocol.values import evolve

_FILES_LISTED = 30
_ANSWER_LINES = 20
_ANSWER_CHARACTERS = 2000
_NOT_ANSWERING = "the machine is not answering; its agent may work on until the lease ends"


async def show(port: Port, screen: Screen, output_format: str, name: str) -> int:
    report = await port.call(ReportSession(session_id=name))
    if output_format == "json":
        screen.write(text.json_line(evolve(report, next_command=advice.next_command(report))))
    elif output_format == "quiet":
        screen.line(text.safe(report.last_answer))
    else:
        facts = [[(label, "dim"), line] for label, line in _facts(report)]
        screen.write(text.table(facts, screen.paint_out))
        _show_turns(report, screen)
        started = [turn for turn in report.turns if turn.started_at]
        latest = max(started, key=lambda turn: turn.started_at or "", default=None)
        failed = await last_failed_command(port, latest, report.session.last_seq) if latest else []
        what = "check" if latest and latest.reason == Reason.INVALID_OUTPUT else "command"
        for line, style in _sections(report, {f"Last failed {what}": failed}):
            screen.line(screen.paint_out(text.safe(line), style))
    return exits.DONE


def _facts(report: Report) -> list[tuple[str, describe.Line]]:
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
        *(("allow", rule, None) for rule in session.allow),
        *(("deny", rule, None) for rule in session.deny),
        ("machine", session.machine, None),
        ("warning", _NOT_ANSWERING * session.link_down, "yellow"),
        ("warning", _left_working(report), "yellow"),
        ("folder", session.cwd, None),
        ("branch", session.branch, None),
        ("created by", session.created_by, None),
        ("conversation", session.conversation_id, None),
        ("usage", usage or "not reported", None),
    ]
    return [(label, (text.safe(fact), style)) for label, fact, style in facts if fact]


def _cause_of_retry(report: Report) -> str | None:
    waiting = report.session.open_turns[:1] if report.session.retry_at else ()
    turn = next((each for each in report.turns if each.followed_by in waiting), None)
    if turn is None:
        return None
    return text.one_line(turn.error.message if turn.error else describe.outcome(turn), 300)


def _left_working(report: Report) -> str | None:
    if not report.agent_may_work_until:
        return None
    until = text.clock_time(report.agent_may_work_until)
    return f"its agent may work on until the lease ends, at {until}: the machine was unreachable"


def _settings(session: SessionInfo) -> str:
    """Those that the session does not leave to `config.toml`."""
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


def _show_turns(report: Report, screen: Screen) -> None:
    if report.turns:
        first = report.turn_count - len(report.turns) + 1
        rows = [
            _turn_row(number, turn, report.session)
            for number, turn in enumerate(report.turns, first)
            if not _was_queued_again(turn, report.turns[number - first + 1 :])
        ]
        screen.line("\n" + screen.paint_out("Turns", "bold"))
        screen.write(text.table(rows, screen.paint_out))


def _was_queued_again(turn: TurnInfo, later: tuple[TurnInfo, ...]) -> bool:
    unsent = turn.outcome is Outcome.STOPPED and turn.started_at is None
    return unsent and any(each.prompt == turn.prompt for each in later)


def _turn_row(number: int, turn: TurnInfo, session: SessionInfo) -> list[describe.Line]:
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


def _sections(report: Report, failed: dict[str, list[describe.Line]]) -> list[describe.Line]:
    session, files = report.session, report.files_changed
    sections: dict[str, list[describe.Line]] = {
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
        wanted = "an answer" if is_question(request) else "approval"
        heading = f"Waiting for {wanted}: {request.permission_id}"
        sections[heading] = describe.permission_details(request) + describe.options(request)
    sections["Unsent (resuming sends these; a new prompt drops them)"] = [
        (describe.prompt(turn, 200), None) for turn in session.unsent
    ]
    if report.take_over_command:
        sections["To take over in the agent's own tool"] = [
            (advice.command("cancel", session.name, "--stop-agent"), None),
            *[(f"# Then, on the machine {session.machine}:", "dim")] * bool(session.machine),
            (report.take_over_command, None),
        ]
    sections["Next"] = [(advice.next_command(report) or advice.runtime_unavailable(), None)]
    return [
        line
        for heading, lines in sections.items()
        if lines
        for line in [("", None), (heading, "bold"), *describe.indented(lines)]
    ]
