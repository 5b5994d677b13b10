"""A turn as its clients get it: its events, and its result.

A program gets the result as a `TurnResult`, with a typed answer if it asked for one. The command
line and `mcp` get it as the JSON of `summary`.
"""

import logging
from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import Any, Generic

import trio

from kandev_trio.api.port import Feed, Port
from kandev_trio.protocol import codec, outputs
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import Unavailable
from kandev_trio.protocol.events import Event, TurnEnded
from kandev_trio.protocol.info import Output, SessionInfo, TurnInfo, TurnResult
from kandev_trio.protocol.values import Json

log = logging.getLogger(__name__)


class EventStream:
    """The events of a feed, or with `turn_id` those of one turn.

    An iterator, not a generator, so that it is safe to `break` out of or to cancel.
    """

    def __init__(self, feed: Feed, turn_id: str | None = None) -> None:
        self._feed = feed
        self._turn_id = turn_id
        self._page: deque[Json] = deque()
        self._finished = False

    def __aiter__(self) -> "EventStream":
        return self

    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._page:
            if self._finished:
                raise StopAsyncIteration
            page = await self._feed.next_page()
            if not page and self._turn_id:
                raise Unavailable("the supervisor stopped before the turn's end could be read")
            self._finished = not page
            self._page.extend(each for each in page if self._turn_id in (None, each["turn_id"]))
        event = codec.structure_event(self._page.popleft())
        if self._turn_id and isinstance(event, TurnEnded):
            self._finished = True
        return event

    async def next_batch(self) -> list[Event]:
        """The next event, with those that were read with it. Empty at the end."""
        batch = []
        async for event in self:
            batch.append(event)
            if not self._page:
                break
        return batch


class Turn(Generic[Output]):
    """One prompt and the agent's work on it.

    `Session.prompt` and `Session.resume` give you turns; do not construct one. A turn runs
    whether or not you wait for it, and ends exactly once.
    """

    def __init__(
        self, port: Port, info: TurnInfo, unsent: tuple[TurnInfo, ...] = (), output: Any = None
    ) -> None:
        self._output = output
        self._earlier_answer = ""
        self._result: TurnResult[Output] | None = None
        self._port = port
        self._unsent = unsent
        self._info = info
        self._ending = port.follow(info, text=True)

    @property
    def id(self) -> str:
        """The turn's id, which its events have as `turn_id`."""
        return self._info.id

    @property
    def session_id(self) -> str:
        """The id of the session that the turn belongs to."""
        return self._info.session_id

    @property
    def unsent(self) -> tuple[TurnInfo, ...]:
        """The earlier prompts that had yet to reach the agent when this one was queued.

        They were queued when the session was stopped or failed, and `Session.resume` sends them.
        The whole text of each is in its `TurnQueued` event, at `first_seq`.
        """
        return self._unsent

    @property
    def done(self) -> trio.Event:
        """A `trio.Event` that is set once `wait` would return or raise at once.

        It is set at the latest when the `open_supervisor` or `connect` block has been left.
        """
        return self._ending.done

    @property
    def result(self) -> TurnResult[Output] | None:
        """How the turn ended, without waiting.

        None until the turn has ended, and also if its end could not be stored or received.
        """
        ending = self._ending
        if ending.turn and not self._result:
            answer = self._earlier_answer if ending.turn.only_checked else ending.final_text
            self._result = result_of(ending.turn, ending.text, answer, self._output)
        return self._result

    async def wait(self) -> TurnResult[Output]:
        """Wait for the turn to end, and return its outcome, text and usage.

        A turn that failed, was cancelled or was stopped is a result, not an exception. Any number
        of tasks may wait. Cancelling this call leaves the turn running; see `Session.cancel`.

        Raises:
            Unavailable: The connection to the daemon ended first.
            StoreError: The turn's end could not be stored.
        """
        await self._ending.wait()
        assert self.result is not None
        return self.result

    async def withdraw(self) -> None:
        """Cancel this turn alone, if it has not started. The prompts behind it stay queued.

        Raises:
            InvalidRequest: It has started or ended. Nothing has changed.
        """
        await self._port.call(r.WithdrawTurn(session_id=self.session_id, turn_id=self.id))

    def events(self) -> AsyncIterator[Event]:
        """Iterate over this turn's events, from `TurnQueued` to `TurnEnded`.

        Each call starts from the first event, so nothing is missed by calling late. The iterator
        needs no closing: it is safe to `break` out of or to cancel.

        Raises:
            NoSuchSession: The session has been removed.
            Unavailable: The supervisor or the connection ended before the last event was read.
            StoreError: The events cannot be read.
        """
        return EventStream(self._port.feed(self.session_id, self._info.first_seq - 1), self.id)

    def __repr__(self) -> str:
        return f"<Turn {self.id}>"


async def resumed_turns(port: Port, infos: tuple[TurnInfo, ...]) -> list[Turn]:
    """Make handles for the turns that a `resume` has queued.

    One may only run a check, and prompt no agent. Its answer is then that of the turn that it
    follows, which is fetched now because `Turn.result` cannot wait.
    """
    turns = [Turn(port, info) for info in infos]
    for turn, info in zip(turns, infos, strict=True):
        if info.follows:
            earlier = r.WaitForTurn(session_id=info.session_id, turn_id=info.follows)
            turn._earlier_answer = (await port.call(earlier)).final_text
    return turns


def schema_for(output: Any) -> Json:
    """The JSON Schema for a prompt's `output=`, or None. Raises InvalidRequest."""
    if isinstance(output, Mapping) and (warning := outputs.warning_about(output, "output")):
        log.warning("%s", warning)
    if output is None or isinstance(output, Mapping):
        return output
    from kandev_trio.api import schemas

    return schemas.JsonType(output, "output").schema


def result_of(
    turn: TurnInfo, text: str, final_text: str, output: Any = None, answered: TurnInfo | None = None
) -> TurnResult:
    """The result of a turn that has ended. `output` is as the prompt was given it.

    If `turn` is a merge, `answered` is the turn from which the texts are.
    """
    answered = answered or turn
    assert turn.outcome is not None and turn.reason is not None, "the turn is still open"
    return TurnResult(
        outcome=turn.outcome,
        reason=turn.reason,
        error=turn.error,
        text=text,
        usage=answered.usage,
        final_text=final_text,
        check_passed=turn.check_passed,
        output=_as_asked(outputs.of(answered, final_text), output)
        if answered.output_fits
        else None,
    )


def _as_asked(item: Json, output: Any) -> Any:
    """Build the class that `output=` named from the agent's JSON. None if the class refuses it."""
    if output is None or isinstance(output, Mapping):
        return item
    from kandev_trio.api import schemas

    try:
        return schemas.JsonType(output, "output").build(item)
    except Exception:  # A validator of the class knows more than its schema says.
        log.exception("the output fits its schema, but %r refuses it", output)
        return None


def summary(session: SessionInfo, turn: TurnInfo | None, ended: r.Ended | None) -> Json:
    """One line of `--format result`. `ended` is the answer to `turn.wait`, if the turn is over."""
    return codec.to_json(
        {
            "session": session.name,
            "turn_id": turn and turn.id,
            "outcome": turn and turn.outcome,
            "reason": turn and turn.reason,
            "error": turn and turn.error,
            "text": ended.text if ended else "",
            "final_text": ended.final_text if ended else "",
            "output": ended and ended.output,
            "usage": ((ended and ended.answered) or turn).usage if turn else session.usage,
        }
    )


async def summary_of(port: Port, session: SessionInfo, turn: TurnInfo | None) -> Json:
    """Fetch what `summary` needs. The `outcome` of a turn that is still open is null."""
    ended = None
    if turn and turn.outcome:
        ended = await port.call(r.WaitForTurn(session_id=session.id, turn_id=turn.id))
    return summary(session, turn, ended)
