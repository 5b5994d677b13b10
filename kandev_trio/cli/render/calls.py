"""A tool call, as its events have told it so far."""

import attrs

from kandev_trio.protocol.events import ToolUpdated
from kandev_trio.protocol.payloads import Payload, ShellPayload

_KEPT_CHARACTERS = 4000


@attrs.define
class Call:
    title: str = ""
    payload: Payload | None = None
    status: str = ""
    last_output: str = ""
    """The last line that it has printed."""
    tail: str = ""
    """The end of a shell command's output."""

    def update(self, event: ToolUpdated) -> None:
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
