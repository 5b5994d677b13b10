"""The end of a turn, as something to wait for. The backend and its clients both make these."""

import attrs
import trio

from kandev_trio.model.errors import KandevError
from kandev_trio.model.info import TurnInfo


@attrs.define(eq=False)
class Ending:
    """Once `done` is set, it has the ended turn or the error that prevented that."""

    done: trio.Event = attrs.field(factory=trio.Event)
    turn: TurnInfo | None = None
    error: KandevError | None = None
    text: str = ""
    text_after: int | None = None
    """If set, `text` is what the agent said after the event with this `seq`."""
    _pieces: list[str] = attrs.field(factory=list)

    def add_text(self, piece: str) -> None:
        self._pieces.append(piece)

    def finish(self, turn: TurnInfo) -> None:
        self.turn, self.text = turn, self.text + "".join(self._pieces)
        self._pieces.clear()
        self.done.set()

    def fail(self, error: KandevError) -> None:
        self.error = error
        self.done.set()

    async def wait(self) -> TurnInfo:
        """Return the ended turn, or raise the error."""
        await self.done.wait()
        if self.error:
            raise type(self.error)(*self.error.args)
        assert self.turn is not None
        return self.turn
