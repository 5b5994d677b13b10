"""The verbs that review one session's work: `show`, `logs` and `diff`."""

import os

import click

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.options import session_argument
from kandev_trio.cli.render import advice, describe, obstacles, text
from kandev_trio.cli.render.screen import STDOUT, Screen
from kandev_trio.cli.render.text import Line
from kandev_trio.cli.render.transcript import SeenCall, Transcript
from kandev_trio.cli.runner import client_verb
from kandev_trio.permissions import answers
from kandev_trio.protocol import codec
from kandev_trio.protocol import events as e
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.info import Cap, SessionInfo, TurnInfo
from kandev_trio.protocol.merges import listed
from kandev_trio.protocol.outcome import Outcome, Reason
from kandev_trio.protocol.validation import spell_duration
from kandev_trio.protocol.values import evolve
from kandev_trio.protocol.work import ChangedFile

_FILES_LISTED = 30
_ANSWER_LINES = 20
_ANSWER_CHARACTERS = 2000
_NOT_ANSWERING = "the machine is not answering; its agent may work on until the lease ends"
_LEFT_WORKING = "its agent may work on until the lease ends, at {}: the machine was unreachable"
_SANDBOXED = "yes; fetch rules open hosts, and [sandbox] in config.toml opens the rest"
_PATCH_STYLES = describe.DIFF_STYLES | {"d": "bold"}  # A file begins with `diff --git`.
_ABOUT_COMMANDS = {
    each.type for each in (e.ToolUpdated, e.ToolOutput, e.CheckStarted, e.CheckEnded, e.AgentNotice)
}


@client_verb
@session_argument
async def show(port: Port, screen: Screen, session: str) -> None:
    report = await port.call(r.ReportSession(session_id=session))
    if screen.format == "json":
        screen.json(evolve(report, next_command=advice.next_command(report)))
    elif screen.format == "quiet":
        screen.line(text.safe(report.last_answer))
    else:
        screen.facts(_facts(report))
        _show_turns(report, screen)
        for heading, lines in _sections(report, await _last_failure(port, report)).items():
            if lines:
                screen.lines([("", None), (heading, "bold"), *describe.indented(lines)])


def _facts(report: r.Report) -> list[tuple[str, str, str | None]]:
    session, until = report.session, report.agent_may_work_until
    more = f"about {count:,} tokens unreported" if (count := session.estimated_tokens) else None
    usage = " · ".join(filter(None, [text.tokens(session.usage), text.cost(session.usage), more]))
    looping = session.looping or (session.last_turn and session.last_turn.looping)
    latest = text.one_line(report.last_denied or "", 200)
    denied = report.denied and f"{text.counted(report.denied, 'request')}; the latest: {latest}"
    options = (f"{name}={chosen}" for name, chosen in session.agent_options.items())
    agent = " · ".join(filter(None, [session.agent, session.model, session.mode, *options]))
    facts = [
        ("session", f"{session.name} ({session.id})", "bold"),
        ("title", session.title and text.one_line(session.title, 68), None),
        ("task", session.task and text.one_line(session.task, 68), None),
        ("state", *describe.state(session)),
        ("attention", *describe.attention(session)),
        ("repeats", looping and text.one_line(looping, 200), "yellow"),
        ("retry after", _cause_of_retry(report), None),
        ("agent", f"{agent} · permissions: {session.permissions}", None),
        ("settings", _settings(session), None),
        ("instructions", session.instructions and text.one_line(session.instructions, 200), None),
    ]
    facts += [("allow", rule, None) for rule in session.allow]
    facts += [("deny", rule, None) for rule in session.deny]
    facts += [
        ("denied", denied or None, "yellow"),
        ("machine", session.machine, None),
        ("sandbox", _SANDBOXED if session.sandbox else None, None),
        ("warning", _NOT_ANSWERING if session.link_down else None, "yellow"),
        ("warning", until and _LEFT_WORKING.format(text.clock_time(until)), "yellow"),
        ("folder", session.cwd, None),
        ("branch", session.branch, None),
        (
            "target",
            session.target and session.target + (" (--merge)" if session.auto_merge else ""),
            None,
        ),
        ("work", describe.work(session)[0] if session.work else None, describe.work(session)[1]),
        ("check", session.check and text.one_line(session.check, 200), None),
        ("protect", ", ".join(session.protect), None),
        ("created by", session.created_by, None),
        ("conversation", session.conversation_id, None),
        ("usage", usage or "not reported", None),
    ]
    facts += [("plan", _plan_window(*each), None) for each in (session.plan or {}).items()]
    facts += [("at cap", _why_at_cap(cap), "yellow") for cap in session.caps_reached]
    return [(label, fact, style) for label, fact, style in facts if fact]


def _plan_window(name: str, window: e.PlanWindow) -> str:
    resets = f", resets at {text.clock_time(window.resets_at)}" if window.resets_at else ""
    return f"{text.one_line(name, 40)}: {window.used:g}% used{resets}"


def _why_at_cap(cap: Cap) -> str:
    flag = f"--{cap.name.replace('_', '-')}"
    if cap.used is None:
        return f"the agent reports nothing that {flag} could count; {flag} 0 turns the cap off"
    unit = "%" if cap.name == "max_plan" else ""
    return f"{cap.used:,.10g}{unit} used of {flag} {cap.limit:,.10g}"


def _cause_of_retry(report: r.Report) -> str | None:
    waiting = report.session.open_turns[:1] if report.session.retry_at else ()
    for turn in report.turns:
        if turn.followed_by in waiting:
            return text.one_line(turn.error.message if turn.error else describe.outcome(turn), 300)
    return None


def _settings(session: SessionInfo) -> str:
    """The retry time and the caps, except those that the session leaves to `config.toml`."""
    settings = (
        ("retry for", session.retry_for, spell_duration(session.retry_for or 0)),
        ("fallback", session.fallback, session.fallback),
        ("max cost", session.max_cost, f"{session.max_cost or 0:,.15g}"),
        ("max tokens", session.max_tokens, f"{session.max_tokens or 0:,}"),
        ("max plan", session.max_plan, f"{session.max_plan or 0:g}%"),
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
        screen.lines([("", None), ("Turns", "bold")])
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


def _sections(report: r.Report, failed: dict[str, list[Line]]) -> dict[str, list[Line]]:
    session, files = report.session, report.files_changed
    shown: list[Line] = [(path, None) for path in files[:_FILES_LISTED]]
    if (more := len(files) - _FILES_LISTED) > 0:
        shown.append((f"… and {more} more", "dim"))
    sections = {"Files changed": shown}
    if answer := report.last_answer:
        tail = "\n".join(answer[-_ANSWER_CHARACTERS:].split("\n")[-_ANSWER_LINES:])
        sections["Last answer"] = [(tail if tail == answer else f"…\n{tail}", None)]
    elif session.last_turn and session.last_turn.empty_answer:
        sections["Last answer"] = [("(empty; the agent's stderr is in the log)", "yellow")]
    sections |= failed
    if (merge := session.last_turn and session.last_turn.merge) and merge.refusal:
        sections["Not merged"] = [(merge.message, "yellow")]
    if error := session.last_agent_error:
        sections["Error"] = [(error.message, None), (advice.hint(error, session), None)]
    sections["Blocked by the sandbox"] = obstacles.blocked_hosts(report)
    if session.sandbox:
        output = [line for lines in failed.values() for line, _ in lines]
        output += error.message.split("\n") if error else ()
        heading = "If the sandbox was in the way, add under [sandbox] in config.toml"
        sections[heading] = obstacles.config_lines(output, advice.own_home().path)
    for request in session.pending_permissions:
        wanted = "an answer" if answers.is_question(request) else "approval"
        heading = f"Waiting for {wanted}: {request.permission_id}"
        sections[heading] = describe.permission_details(request) + describe.options(request)
    sections["Unsent (resuming sends these)"] = [
        (describe.task(turn, 200), None) for turn in session.unsent
    ]
    sections["Unfinished: no check has passed (resuming goes on with these)"] = [
        (describe.task(turn, 200), None) for turn in session.unfinished if turn.started_at
    ]
    if report.take_over_command:
        steps: list[Line] = [(advice.command("cancel", session.name, "--stop-agent"), None)]
        if session.machine:
            steps.append((f"# Then, on the machine {session.machine}:", "dim"))
        steps.append((report.take_over_command, None))
        sections["To take over in the agent's own tool"] = steps
    sections["Next"] = [(advice.next_command(report) or advice.runtime_unavailable(), None)]
    return sections


async def _last_failure(port: Port, report: r.Report) -> dict[str, list[Line]]:
    """The section on the latest turn's last failed command or check, if it has one."""
    started = [turn for turn in report.turns if turn.started_at]
    if not started:
        return {}
    turn = max(started, key=lambda turn: turn.started_at or "")
    failures, after = _Failures(), turn.first_seq - 1
    feed = port.feed(turn.session_id, after)
    while after < report.session.last_seq and (page := await feed.next_page()):
        for event in page:
            if event["turn_id"] == turn.id and event["type"] in _ABOUT_COMMANDS:
                failures.see(codec.structure_event(event))
        after = page[-1]["seq"]
    what = "check" if turn.reason == Reason.INVALID_OUTPUT else "command"
    return {f"Last failed {what}": next(reversed(failures.by_command.values()), [])}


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
            case e.CheckEnded(interrupted=False):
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


@client_verb
@session_argument
@click.option("-f", "--follow", is_flag=True, help="Keep printing new events.")
@click.option(
    "--after",
    type=click.IntRange(0, 2**62),
    default=0,
    metavar="SEQ",
    help="Start after this event.",
)
async def logs(port: Port, screen: Screen, session: str, follow: bool, after: int) -> None:
    found = await port.call(r.GetSession(session_id=session))
    transcript = Transcript(screen, found.machine, history=True)
    feed = port.feed(found.id, after)
    while (follow or after < found.last_seq) and (page := await feed.next_page()):
        transcript.show(page)
        after = page[-1]["seq"]
        await screen.drained()
    transcript.finish()


@client_verb
@session_argument
@click.option("--stat", is_flag=True, help="List only the files, with their line counts.")
@click.option("--merged", is_flag=True, help="Show what its last merge has changed.")
async def diff(port: Port, screen: Screen, session: str, stat: bool, merged: bool) -> int:
    found = await port.call(r.DiffSession(session_id=session, patch=not stat, merged=merged))
    if found.conflicts:
        own = "These are the session's own changes"
        screen.tell(
            f"{own}. They conflict with {found.into} in:{listed(found.conflicts)}", "yellow"
        )
    elif found.into:
        screen.tell(f"{'Merged' if merged else 'To be merged'} into {found.into}:", "dim")
    else:
        screen.tell("It has no target, so this is all that differs from its base:", "dim")
    if screen.format == "json":
        screen.json(found)
    elif not found.files:
        screen.report(found, "Nothing has changed." if merged else "Nothing would change.")
    elif stat:
        _show_stat(found.files, screen)
    elif os.isatty(STDOUT):
        lines = found.patch.removesuffix("\n").split("\n")
        screen.lines((line, _PATCH_STYLES.get(line[:1])) for line in lines)
    else:
        screen.write(found.patch)
    if found.warning:
        screen.warn(found.warning)
    if found.truncated:
        screen.tell("The patch leaves out files that are too large for it; --stat lists them all.")
    return exits.FAILED if found.truncated else exits.DONE


def _show_stat(files: tuple[ChangedFile, ...], screen: Screen) -> None:
    rows = [
        [
            (file.status, None),
            ("binary", "dim") if file.added is None else (f"+{file.added}", "green"),
            ("" if file.removed is None else f"-{file.removed}", "red"),
            (text.safe(file.path).replace("\n", "\\n"), None),
        ]
        for file in files
    ]
    added, removed = sum(f.added or 0 for f in files), sum(f.removed or 0 for f in files)
    screen.table(rows)
    screen.line(f"{text.counted(len(files), 'file')} changed, +{added} -{removed}")
