"""The line that `--format result` prints for a session."""

from contextlib import suppress

from kandev_trio.api.port import Port
from kandev_trio.protocol.errors import KandevError, Unavailable
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.requests import Ended, WaitForTurn
from kandev_trio.protocol.values import Json
from kandev_trio.support.tasks import Changes

_FIELDS = ("turn_id", "outcome", "reason", "error", "text", "final_text", "output", "usage")


class Summary:
    def __init__(self, port: Port) -> None:
        self._port = port
        self._asked: str | None = None
        self._ended: Ended | None = None
        self._answers = Changes()

    async def keep_up(self, session_id: str) -> None:
        """Ask for each turn's text as it runs: a daemon that shuts down takes no later question."""
        port = self._port
        with suppress(KandevError):  # Whoever waits for the session meets the error too.
            while not port.is_closed and (session := port.latest(session_id)):
                heard = self._ended and self._ended.turn.id
                if not (turn_id := next((it for it in session.open_turns if it != heard), None)):
                    await port.session_changed(session_id)
                    continue
                self._asked = turn_id
                try:
                    self._ended = await port.call(
                        WaitForTurn(session_id=session_id, turn_id=turn_id)
                    )
                finally:
                    self._asked = None
                    self._answers.notify()

    async def line(self, session: SessionInfo, turn: TurnInfo | None) -> Json:
        """Its texts are null if the daemon left before it could give them."""
        from kandev_trio.api.results import summary, summary_of

        await self._answers.until(lambda: not (turn and turn.outcome and turn.id == self._asked))
        if turn and self._ended and self._ended.turn.id == turn.id:
            return summary(session, turn, self._ended)
        try:
            return await summary_of(self._port, session, turn)
        except Unavailable:
            unknown = {"text": None, "final_text": None} if turn and turn.started_at else {}
            return summary(session, turn, None) | unknown


def refusal_line(name: str, error: Json) -> Json:
    """For one of several sessions, if the verb could not act on it."""
    return {"session": name, **dict.fromkeys(_FIELDS), "error": error}
