"""What counts as an agent's answer: its messages, less broken attempts and providers' errors."""

import io
import re
from collections.abc import Iterable
from itertools import groupby

from kandev_trio.protocol.events import (
    AgentNotice,
    MessageChunk,
    PlanUpdated,
    ThoughtChunk,
    ToolUpdated,
    TurnEnded,
    TurnStarted,
)
from kandev_trio.protocol.outcome import Outcome
from kandev_trio.protocol.values import Json

_ENOUGH_TO_TELL = 24
# Gemini says this as a thought, between a broken attempt and its retry. It is not the model's.
_RETRY_AHEAD = re.compile(r"\[Retry \d+/\d+\]")
# An error goes on after its code only where agentctl added the agent's last words as the reason.
_LOGIN_EXPLAINED = " (error -32000): "


def repeats_error(words: str, message: str, *, explains_login: bool) -> bool:
    """Whether these words are an error's. Claude and Codex send it as text, then fail the turn."""
    words = words.strip()
    # Claude words a refused log-in in two ways, and an error's message may be cut or masked.
    return (
        explains_login
        or words.startswith("API Error")
        or words == _bare(message)
        or (len(words) >= _ENOUGH_TO_TELL and words[:_ENOUGH_TO_TELL] in message)
    )


def _bare(message: str) -> str:
    """An error's message without what JSON-RPC has put around it."""
    return re.sub(r"^Internal error: | \(error -?\d+\)$", "", message).strip()


class Said:
    """What an agent has said in one turn, message by message."""

    def __init__(self) -> None:
        self._messages: list[tuple[str | None, list[str]]] = []

    @property
    def text(self) -> str:
        """All the messages, with nothing between them."""
        return "".join([piece for _, pieces in self._messages for piece in pieces])

    @property
    def last_message(self) -> str:
        """The last message that is not blank, or ""."""
        texts = ("".join(pieces).strip() for _, pieces in reversed(self._messages))
        return next(filter(None, texts), "")

    def hear(self, chunks: Iterable[Json]) -> None:
        """Take the next `message.chunk` events."""
        for message_id, run in groupby(chunks, lambda chunk: chunk.get("message_id")):
            self._add(message_id, "".join([chunk["text"] for chunk in run]))

    def extend(self, later: "Said") -> None:
        """Append what was said later. A message that spans the two stays one."""
        for message_id, pieces in later._messages:
            self._add(message_id, "".join(pieces))

    def _add(self, message_id: str | None, text: str) -> None:
        if not self._messages or self._messages[-1][0] != message_id:
            self._messages.append((message_id, []))
        self._messages[-1][1].append(text)


class LastAnswer:
    """Folds a journal's events into the last answer.

    That is what the agent said in the last turn that completed, even if it said nothing, or in a
    later one in which it said more than an error.
    """

    def __init__(self) -> None:
        self._earlier = ""
        self._merge_id: str | None = None
        self._begin_turn()

    def _begin_turn(self) -> None:
        self._turn_id: str | None = None
        self._messages: list[str] = []
        self._open = io.StringIO()  # Millions of small strings would cost far more.
        self._id: str | None = None
        self._last_chunk = ""
        self._retried = False
        """The provider was asked again in the open message, which has not gone on since."""

    @property
    def text(self) -> str:
        """The messages, with a blank line between them."""
        messages = (each.strip("\n") for each in (*self._messages, self._open.getvalue()))
        return "\n\n".join(filter(str.strip, messages)).strip() or self._earlier

    def see(self, event: Json) -> None:
        """Take the journal's next event."""
        if event.get("for_merge"):
            self._merge_id = event["turn_id"]
        if self._merge_id and event["turn_id"] == self._merge_id:
            return
        match event["type"]:
            case MessageChunk.type:
                if (message_id := event.get("message_id")) != self._id:
                    self._end_message()
                self._id, self._last_chunk, self._retried = message_id, event["text"], False
                self._open.write(event["text"])
            # A turn's end cancels its open calls, which is no sign that the agent went on.
            case ToolUpdated.type if event["status"] != "cancelled":
                self._last_chunk = ""
                if self._id is None or self._retried:  # Format 1 gave chunks no message id.
                    self._end_message()
            case ThoughtChunk.type if _RETRY_AHEAD.match(event["text"]):
                pass
            case ThoughtChunk.type | PlanUpdated.type:  # The text before it was not cut off.
                self._last_chunk = ""
            case AgentNotice.type if event["code"] == "provider_retry":
                self._retried |= bool(self._id and self._last_chunk)
            case TurnStarted.type if not event.get("only_checks"):
                self._earlier = self.text
                self._begin_turn()
                self._turn_id = event["turn_id"]
            case TurnEnded.type if event["turn_id"] == self._turn_id:
                if event["outcome"] == Outcome.COMPLETED:
                    self._earlier = ""
                elif event.get("error") and self._last_chunk:
                    self._drop_error(event["error"])

    def _end_message(self) -> None:
        """Keep the open message, unless it was an attempt that the provider broke off."""
        if self._open.tell() and not self._retried:
            self._messages.append(self._open.getvalue())
        self._open, self._retried = io.StringIO(), False

    def _drop_error(self, error: Json) -> None:
        """Cut the turn's error from the end of the open message, if the agent also said it."""
        said, message = self._open.getvalue().rstrip(), _bare(error["message"])
        explains_login = _LOGIN_EXPLAINED in message
        if message and said.endswith(message):
            said = said.removesuffix(message)
        elif repeats_error(self._last_chunk, message, explains_login=explains_login):
            said = said.removesuffix(self._last_chunk.strip())
        self._open = io.StringIO()
        self._open.write(said)
