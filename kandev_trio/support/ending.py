"""The end of a turn, as something to wait for. The backend and its clients both make these."""

import attrs
import trio

from kandev_trio.protocol.answer import Said
from kandev_trio.protocol.errors import KandevError
from kandev_trio.protocol.info import TurnInfo


@attrs.define(eq=False)
class Ending:
    """Once `done` is set, it has the ended turn or the error that prevented that."""

    done: trio.Event = attrs.field(factory=trio.Event)
    turn: TurnInfo | None = None
    error: KandevError | None = None
    text: str = ""
    final_text: str = ""
    answered: TurnInfo | None = None
    """The turn from which the texts are, which is an earlier one if `turn` is a merge or a fix."""
    said: Said = attrs.field(factory=Said)
    text_after: int | None = None
    """If set, `said` collects what the agent says after the event with this `seq`."""

    def finish(self, turn: TurnInfo) -> None:
        """End it with the turn as it was stored, and with what `said` has collected."""
        self.turn = turn
        self.text = self.said.text
        self.final_text = self.said.last_message
        self.done.set()

    def fail(self, error: KandevError) -> None:
        self.error = error
        self.done.set()

    async def wait(self) -> TurnInfo:
        """Return the ended turn, or raise the error."""
        await self.done.wait()
        return self.outcome()

    def outcome(self) -> TurnInfo:
        """As `wait`, once it has ended."""
        if self.error:
            # A copy, or the tracebacks of all the waiters would pile up on one exception.
            raise type(self.error)(*self.error.args)
        assert self.turn is not None
        return self.turn
