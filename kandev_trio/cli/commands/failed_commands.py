"""Finds, for `show`, the command that failed last in a turn, or why its output is invalid."""

from kandev_trio.api.port import Port
from kandev_trio.cli.render import describe, text
from kandev_trio.cli.render.calls import Call
from kandev_trio.protocol import codec
from kandev_trio.protocol import events as e
from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.outcome import Reason

_TYPES = {
    each.type for each in (e.ToolUpdated, e.ToolOutput, e.CheckStarted, e.CheckEnded, e.AgentNotice)
}


async def last_failed_command(port: Port, turn: TurnInfo, last_seq: int) -> list[describe.Line]:
    """The command and the end of its output. One that has passed since does not count."""
    failures, after = _Failures(), turn.first_seq - 1
    feed = port.feed(turn.session_id, after)
    while after < last_seq and (page := await feed.next_page()):
        for event in page:
            if event["turn_id"] == turn.id and event["type"] in _TYPES:
                failures.see(codec.structure_event(event))
        after = page[-1]["seq"]
    return next(reversed(failures.by_command.values()), [])


class _Failures:
    def __init__(self) -> None:
        self.by_command: dict[str, list[describe.Line]] = {}
        self._calls: dict[str, Call] = {}
        self._check = ""

    def see(self, event: e.Event) -> None:
        match event:
            case e.ToolOutput() if event.tool_call_id in self._calls:
                self._calls[event.tool_call_id].add_output(event.text)
            case e.ToolUpdated():
                self._calls.setdefault(event.tool_call_id, Call()).update(event)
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

    def _finished(self, call: Call) -> None:
        command = describe.tool(call.title, call.payload)
        self.by_command.pop(command, None)
        if call.is_failed_command and (call.exit_status or call.tail):  # Otherwise it never ran.
            how = f"exit {call.exit_status}" if call.exit_status else "failed"
            self._note(command, how, call.tail)

    def _note(self, command: str, how: str, output: str) -> None:
        heading = f"{text.one_line(command, 200)} ({how})"
        self.by_command[command] = [(heading, "yellow"), *describe.output_end(output)]
