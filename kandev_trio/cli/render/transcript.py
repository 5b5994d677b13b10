"""Prints a session's events: as text for people, as JSON lines, or as the agent's words alone."""

import shutil
from collections.abc import Iterable, Sequence

import attrs

from kandev_trio.cli.render import describe, text
from kandev_trio.cli.render.screen import STDOUT, Screen
from kandev_trio.permissions import answers
from kandev_trio.protocol import codec
from kandev_trio.protocol import events as e
from kandev_trio.protocol.outcome import By, Cause, Reason
from kandev_trio.protocol.payloads import EditPayload, Payload, PlanPayload, ShellPayload
from kandev_trio.protocol.values import Json

_TOOL_MARKS = {"completed": ("✓", "green"), "failed": ("✗", "yellow"), "cancelled": ("-", "dim")}
_ANNOUNCED = (Cause.FIX, Cause.CHECK, Cause.FEEDBACK, Cause.FALLBACK)
_DIFF_LINES_SHOWN = 60
_KEPT_CHARACTERS = 4000
_TOLD_IN_SPITE_OF_QUIET = (
    "mcp_config",
    "cap_unenforced",
    "tools_lost",
    "host_blocked",
    Reason.INVALID_OUTPUT,
)


@attrs.define
class SeenCall:
    """A tool call, as its events have told it so far."""

    title: str = ""
    payload: Payload | None = None
    status: str = ""
    last_output: str = ""
    """The last line that it has printed."""
    tail: str = ""
    """The end of a shell command's output."""

    def update(self, event: e.ToolUpdated) -> None:
        self.title, self.status = event.title, event.status
        self.payload = event.payload or self.payload
        if isinstance(event.payload, ShellPayload):
            self.tail = event.payload.output[-_KEPT_CHARACTERS:]

    def add_output(self, output: str) -> None:
        self.last_output = output.strip().rpartition("\n")[2][-200:]
        self.tail = (self.tail + output)[-_KEPT_CHARACTERS:]

    @property
    def exit_status(self) -> int | None:
        return self.payload.exit_status if isinstance(self.payload, ShellPayload) else None

    @property
    def is_failed_command(self) -> bool:
        failed = self.status == "failed" or bool(self.exit_status)
        return failed and isinstance(self.payload, ShellPayload)


class Transcript:
    """Takes one session's events in order.

    With `history`, as for `logs`, prompts, questions and ends are part of the text on stdout.
    Otherwise they are side messages, or are left to the verb.
    """

    def __init__(self, screen: Screen, machine: str | None, *, history: bool = False) -> None:
        self._screen = screen
        self._machine = machine
        self._link_is_down = False
        self._history = history
        self._calls: dict[str, SeenCall] = {}
        self._denied: set[str] = set()
        self._failed: set[str] = set()
        """The calls of this turn whose denial or failure has been printed, so it is not again."""
        self._questions: dict[str, e.PermissionRequested] = {}
        self._queued: dict[str | None, e.TurnQueued] = {}
        self._thinking = False
        self._message_id: str | None = None
        self._ending = ""
        """The last two characters of the agent's text in this turn."""
        self._shows_thoughts = text.is_terminal(STDOUT)
        self._columns = shutil.get_terminal_size().columns if self._shows_thoughts else 200
        self._waiting_for = "waiting to start"

    @property
    def activity(self) -> str:
        """What the spinner says."""
        for call in reversed(self._calls.values()):
            doing = describe.tool(call.title, call.payload)
            return f"{text.one_line(doing, 40)} · {call.last_output}" if call.last_output else doing
        return self._waiting_for

    def show(self, page: Iterable[Json]) -> None:
        if self._screen.format == "json":
            self._screen.write("".join(map(text.json_line, page)))
        elif self._screen.format in ("quiet", "result"):
            self._show_words(page)
        else:
            for event in page:
                self._show(codec.structure_event(event))

    def finish(self) -> None:
        """Print what is still open or queued, for history that ends in mid-turn."""
        if self._screen.format == "text":
            for call_id, call in self._calls.items():
                if call_id not in self._denied:
                    self._lines([(f"… {self._summary(call)}", "dim")])
            for queued in self._queued.values():
                lines = describe.whole_prompt(queued)
                lines[-1] = f"{lines[-1][0]} (queued)", None
                self._lines([(line, "dim") for line, _ in lines])
        self._screen.end_line()

    def _show_words(self, page: Iterable[Json]) -> None:
        for event in page:
            if event["type"] == e.MessageChunk.type and self._screen.format == "quiet":
                words = text.safe(event["text"])
                self._screen.write(self._gap(words, event.get("message_id")) + words)
            elif event["type"] == e.ToolUpdated.type:
                self._end_message_without_id()
            elif event["type"] == e.AgentNotice.type and event["code"] in _TOLD_IN_SPITE_OF_QUIET:
                self._screen.tell(describe.notice(codec.structure(event, e.AgentNotice)), "yellow")
            elif event["type"] == e.RetryScheduled.type:  # It may be hours of silence.
                self._screen.tell(describe.retry(codec.structure(event, e.RetryScheduled)))
            elif event["type"] == e.TurnEnded.type:
                self._screen.end_line()
                self._ending = ""

    def _gap(self, words: str, message_id: str | None) -> str:
        """What makes a blank line before these words, if they begin another message."""
        if not words:
            return ""
        gap = ""
        if message_id != self._message_id and self._ending:
            breaks = len(self._ending) - len(self._ending.rstrip("\n"))
            gap = "\n" * (2 - breaks - (len(words) - len(words.lstrip("\n"))))
        self._message_id = message_id
        self._ending = (self._ending + gap + words[-2:])[-2:]
        return gap

    def _end_message_without_id(self) -> None:
        """Where chunks have no id, as in a journal of format 1, a tool call ends a message."""
        if self._message_id is None:
            self._message_id = ""  # No chunk has this id, so the next begins another message.

    def _line_ended(self) -> None:
        """Something else has been printed, and has ended the line that the text was on."""
        if self._ending and not self._ending.endswith("\n"):
            self._ending = self._ending[-1] + "\n"

    def _show(self, event: e.Event) -> None:
        match event:
            case e.MessageChunk():
                placeholder = f"[{event.content.get('type', 'content')}]" if event.content else ""
                words = event.text or placeholder
                self._words(self._gap(words, event.message_id) + words, thinking=False)
            case e.ThoughtChunk() if self._shows_thoughts:
                self._words(event.text, thinking=True)
                self._line_ended()
            case e.ToolUpdated():
                self._end_message_without_id()
                self._tool(event)
            case e.ToolOutput() if event.tool_call_id in self._calls:
                self._calls[event.tool_call_id].add_output(event.text)
            case e.PlanUpdated():
                self._lines(describe.plan(event.entries))
            case e.PermissionRequested():
                self._questions[event.permission_id] = event
                if self._history:
                    self._proposal(event)
            case e.PermissionResolved() if event.permission_id in self._questions:
                self._resolved(self._questions.pop(event.permission_id), event)
            case e.TurnQueued() if self._history or event.cause in _ANNOUNCED:
                self._queued[event.turn_id] = event
            case e.TurnStarted():
                self._waiting_for = ""
                self._denied, self._failed = set(), set()
                self._prompt(event.turn_id)
            case e.RetryScheduled():
                self._waiting_for = f"retry at {text.clock_time(event.retry_at)}"
                self._aside(describe.retry(event))
            case e.CheckStarted():
                self._waiting_for = "checking"
                command = text.one_line(event.command, 200)
                self._lines([(f"Check {event.attempt}: $ {command}", "dim")])
            case e.CheckEnded(exit_status=0):
                self._lines([("✓ The check passed", "green")])
            case e.CheckEnded(interrupted=True):
                self._lines([("- The check was interrupted", "dim")])
            case e.CheckEnded():
                self._lines([(f"✗ The check failed ({describe.check_end(event)})", "yellow")])
                self._lines(describe.indented(describe.output_end(event.output)))
            case e.TurnStalled():
                busy = f" (in: {text.one_line(event.title, 80)})" if event.title else ""
                self._aside(f"The agent has been silent for {text.duration(event.seconds)}{busy}.")
            case e.AgentNotice() if event.code == Reason.INVALID_OUTPUT:
                self._lines([(f"✗ {describe.notice(event)}", "yellow")])
            case e.AgentNotice(code="merge") if not self._history:
                pass  # Whoever follows the turn tells its end.
            case e.AgentNotice():
                self._aside(describe.notice(event))
            case e.AgentStarted() if event.host:
                job = f", as job {event.job_id}" if event.job_id else ""
                self._aside(text.one_line(f"The agent runs on {event.host}{job}.", 200), "dim")
            case e.AgentDetached(link_down=True):
                self._link_is_down = True
                self._aside(f"The link to {self._machine} is down. The agent may still work.")
            case e.AgentAttached() if self._link_is_down:
                self._link_is_down = False
                self._aside(f"The link to {self._machine} is back.", "dim")
            case e.AgentFailed() if event.turn_id is None:
                self._aside(f"After its turn, {event.error.message}")
            case e.TurnEnded():
                self._ended(event)

    def _words(self, words: str, *, thinking: bool) -> None:
        if thinking != self._thinking:
            self._thinking = thinking
            self._screen.end_line()
        self._screen.write(self._screen.paint_out(text.safe(words), "dim" if thinking else None))

    def _lines(self, lines: Sequence[text.Line]) -> None:
        if lines:
            self._line_ended()
            self._screen.lines(lines)

    def _aside(self, message: str, style: str = "yellow") -> None:
        """Print words of our own: on stderr, unless they are part of a history."""
        if self._history:
            self._lines([(message, style)])
        else:
            if self._screen.shared:
                self._line_ended()
            self._screen.tell(message, style)

    def _summary(self, call: SeenCall) -> str:
        return text.one_line(describe.tool(call.title, call.payload), max(20, self._columns - 14))

    def _tool(self, event: e.ToolUpdated) -> None:
        """Print one line for a call, once it has finished. Until then the spinner names it."""
        finished = event.status in _TOOL_MARKS
        if finished and event.tool_call_id not in self._calls and not event.payload:
            return
        call = self._calls.setdefault(event.tool_call_id, SeenCall())
        call.update(event)
        if not finished:
            self._failed.discard(event.tool_call_id)
            return
        del self._calls[event.tool_call_id]
        ending = ""
        if event.status != "completed":
            told_already = event.tool_call_id in self._denied or event.tool_call_id in self._failed
            self._failed.add(event.tool_call_id)
            if told_already:
                return
            reason = _reason(call) if event.status == "failed" else ""
            ending = f" ({event.status}: {reason})" if reason else f" ({event.status})"
        mark, style = _TOOL_MARKS[event.status]
        if call.exit_status:
            mark, style = _TOOL_MARKS["failed"]
            ending = f" (exit {call.exit_status})"
        paint = self._screen.paint_out
        self._line_ended()
        self._screen.line(f"{paint(mark, style)} {self._summary(call)}{paint(ending, 'dim')}")
        if self._history and call.is_failed_command and call.tail.strip() not in ending:
            self._lines(describe.indented(describe.output_end(call.tail)))
        if isinstance(call.payload, EditPayload) and event.status == "completed":
            lines = describe.diffs(call.payload.diffs)
            if (more := len(lines) - _DIFF_LINES_SHOWN) > 0 and not self._history:
                lines[_DIFF_LINES_SHOWN:] = [(f"… {more} more lines", "dim")]
            self._lines(describe.indented(lines))

    def _proposal(self, asked: e.PermissionRequested) -> None:
        """Print a plan, or a question with its choices, which no tool call's line would show."""
        choices = describe.options(asked) if answers.is_question(asked) else []
        if choices or isinstance(asked.payload, PlanPayload):
            details = describe.indented(describe.permission_details(asked) + choices)
            self._lines([(describe.permission_heading(asked), "yellow"), *details])

    def _resolved(self, asked: e.PermissionRequested, answer: e.PermissionResolved) -> None:
        allowed = answers.allows(asked, answer.option_id)
        denied = answers.denies(asked, answer.option_id, answer.by)
        unasked = answer.by in (By.POLICY, By.RULE)
        if unasked and isinstance(asked.payload, PlanPayload) and not self._history:
            self._aside(f"Plan:\n{asked.payload.plan.rstrip()}", "dim")  # Nobody was shown it.
        if allowed and answers.is_question(asked):
            chosen = next(each for each in asked.options if each.option_id == answer.option_id)
            self._aside(f"Answered ({answer.by}): {chosen.name}", "dim")
        elif denied or (allowed and (self._history or answer.rule)):
            what = self._summary(SeenCall(asked.title, asked.payload))
            by = f"rule {answer.rule}" if answer.rule else answer.by
            self._aside(f"{'Allowed' if allowed else 'Denied'} ({by}): {what}", "dim")
            if not allowed and asked.tool_call_id is not None:
                self._denied.add(asked.tool_call_id)

    def _prompt(self, turn_id: str | None) -> None:
        if queued := self._queued.pop(turn_id, None):
            self._lines(describe.whole_prompt(queued))

    def _ended(self, event: e.TurnEnded) -> None:
        self._waiting_for = "waiting to start"
        self._screen.end_line()
        self._ending = ""
        if self._history:
            self._prompt(event.turn_id)
            lines = [(f"[{event.outcome}: {event.reason}]", describe.STYLES.get(event.outcome))]
            if event.error:
                lines.append((event.error.message, None))
            self._lines([*lines, ("", None)])


def _reason(call: SeenCall) -> str:
    """Why a call failed, such as that a hook blocked it. Claude wraps that in a code fence."""
    output = getattr(call.payload, "output", "") or call.last_output
    if not isinstance(output, str):
        return ""
    return text.one_line(output.replace("```", ""), 160)
