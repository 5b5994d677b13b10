"""A turn as its clients get it: its events, and its result.

A program gets the result as a `TurnResult`, with a typed answer if it asked for one. The command
line and `mcp` get it as the JSON of `summary`.
"""

import logging
from collections import deque
from collections.abc import AsyncIterator, Mapping
from typing import TYPE_CHECKING, Any, Generic

import trio

from kandev_trio.api.callbacks import in_worker_thread
from kandev_trio.api.port import Feed, Port
from kandev_trio.protocol import codec, outputs
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import Unavailable
from kandev_trio.protocol.events import Event, TurnEnded, TurnQueued
from kandev_trio.protocol.info import Output, SessionInfo, TurnInfo, TurnResult
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.values import Json
from kandev_trio.support.ending import Ending

if TYPE_CHECKING:
    from kandev_trio.api.schemas import JsonType

log = logging.getLogger(__name__)


class EventStream:
    """The events of a feed. Not a generator, so that it is safe to `break` out of or to cancel."""

    def __init__(self, feed: Feed) -> None:
        self._feed = feed
        self._page: deque[Json] = deque()

    def __aiter__(self) -> "EventStream":
        return self

    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint_if_cancelled()
        if not self._page:
            self._page.extend(await self._feed.next_page())
        if not self._page:
            raise StopAsyncIteration
        return codec.structure_event(self._page.popleft())

    async def next_batch(self) -> list[Event]:
        """The next event, with those that were read with it. Empty at the end."""
        batch = []
        async for event in self:
            batch.append(event)
            if not self._page:
                break
        return batch


class HistoryFeed:
    """A `Feed` that ends with the events that were stored when it was first read."""

    def __init__(self, port: Port, session_id: str, after: int) -> None:
        self._port = port
        self._session_id = session_id
        self._feed = port.feed(session_id, after)
        self._seq = after
        self._last_seq: int | None = None

    async def next_page(self) -> list[Json]:
        if self._last_seq is None:
            session = await self._port.call(r.GetSession(session_id=self._session_id))
            self._last_seq = session.last_seq
        if self._seq >= self._last_seq:
            return []
        page = (await self._feed.next_page())[: self._last_seq - self._seq]
        self._seq += len(page)
        return page


class _ChainFeed:
    """A `Feed` of one chain's events, among which the session's other turns may have theirs."""

    def __init__(self, port: Port, first: TurnInfo, latest: TurnInfo, ending: Ending) -> None:
        self._feed = port.feed(first.session_id, first.first_seq - 1)
        self._turn_id = first.id
        self._latest_seq = latest.first_seq
        self._ending = ending
        self._is_over = False

    async def next_page(self) -> list[Json]:
        while not self._is_over:
            if not (page := await self._feed.next_page()):
                raise Unavailable("kandev-trio stopped before the turn's end could be read")
            if ours := [event for event in page if self._take(event)]:
                return ours
        await self._ending.done.wait()  # Over a connection, the result may be a moment later.
        return []

    def _take(self, event: Json) -> bool:
        """Whether the event is the chain's. It moves on to each follow-up as that is queued."""
        if event["type"] == TurnQueued.type and event.get("follows") == self._turn_id:
            self._turn_id = event["turn_id"]
        if self._is_over or event["turn_id"] != self._turn_id:
            return False
        if event["type"] == TurnEnded.type and not event.get("followed_by"):
            self._is_over = event["seq"] > self._latest_seq  # Or else it has been resumed.
        return True


class Turn(Generic[Output]):
    """One prompt and all the work on it: its chain of retries, corrections and an automatic merge.

    `Session.prompt` and `Session.resume` give you turns; do not construct one. A turn runs
    whether or not you wait for it, and ends exactly once. Cancelling a wait does not end it.
    """

    def __init__(
        self,
        port: Port,
        first: TurnInfo,
        latest: TurnInfo,
        ending: Ending,
        output_type: "JsonType | None",
        unsent: tuple[TurnInfo, ...] = (),
    ) -> None:
        """`latest` is `first`, or the turn by which its chain was last resumed."""
        self._port = port
        self._info = first
        self._latest = latest
        self._ending = ending
        self._output_type = output_type
        self._unsent = unsent
        self._result: TurnResult[Output] | None = None

    @property
    def id(self) -> str:
        """The id of the chain's first turn. A follow-up's events have another `turn_id`."""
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
            self._result = result_of(ending, self._output_type)
        return self._result

    async def wait(self) -> TurnResult[Output]:
        """Wait for the chain to end, and return its outcome and the agent's last answer.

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
        await self._port.call(r.WithdrawTurn(session_id=self.session_id, turn_id=self._latest.id))

    def events(self) -> AsyncIterator[Event]:
        """Iterate over the chain's events, from its first `TurnQueued` to its last `TurnEnded`.

        Each call starts from the first event, so nothing is missed by calling late. The iterator
        needs no closing: it is safe to `break` out of or to cancel.

        Raises:
            NoSuchSession: The session has been removed.
            Unavailable: The supervisor or the connection ended before the last event was read.
            StoreError: The events cannot be read.
        """
        return EventStream(_ChainFeed(self._port, self._info, self._latest, self._ending))

    def __repr__(self) -> str:
        return f"<Turn {self.id}>"


async def type_of(output: Any) -> "JsonType | None":
    """What builds the class that `output=` names, if it names one. Raises InvalidRequest."""

    def make() -> "JsonType":
        from kandev_trio.api.schemas import JsonType  # It imports pydantic, which is slow.

        return JsonType(output, "output")

    return None if output is None or isinstance(output, Mapping) else await in_worker_thread(make)


def result_of(ended: Ending | r.Ended, output_type: "JsonType | None") -> TurnResult:
    """A chain's result: the end of its last turn, and the answer to its prompt."""
    turn = ended.turn
    assert turn and turn.outcome and turn.reason, "the turn is still open"
    answered, reason, output = ended.answered or turn, turn.reason, None
    if answered.output_fits:
        item = outputs.of(answered, ended.final_text)
        try:
            output = output_type.build(item) if output_type else item
        except Exception:  # A validator of the class knows more than its schema says.
            log.exception("the output fits its schema, but its class refuses it")
            reason = Reason.INVALID_OUTPUT.value if reason == Reason.END_TURN else reason
    return TurnResult(
        outcome=turn.outcome,
        reason=reason,
        error=turn.error,
        text=ended.text,
        usage=answered.usage,
        final_text=ended.final_text,
        check_passed=turn.check_passed,
        output=output,
    )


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
