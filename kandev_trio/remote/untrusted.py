"""What a machine sends is untrusted. Only what an agentctl may say gets into a journal."""

import cattrs
import orjson

from kandev_trio.protocol import codec, link
from kandev_trio.protocol import events as e
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.outcome import HALTS

_AGENTS_EVENTS: dict[bytes, type[e.Event]] = {
    each.type.encode(): each
    for each in (
        *(e.MessageChunk, e.ThoughtChunk, e.ToolUpdated, e.ToolOutput, e.PlanUpdated),
        *(e.SessionUpdated, e.AgentNotice, e.AgentUpdate),
    )
}
_CHUNKS = (e.MessageChunk.type.encode(), e.ThoughtChunk.type.encode())
_CHUNK_FIELDS = {"text", "message_id"}
_OUR_PHASES = (Stage.RUNTIME, Stage.UNREACHABLE, Stage.MISCONFIGURED, Stage.LOST)


def read_frame(lines: bytes) -> list[link.Message | link.Encoded]:
    """As `link.read_frame`. Raises Refused if anything in it is amiss."""
    try:
        return [_vetted(item) for item in link.read_frame(lines)]
    except (ValueError, TypeError, KeyError, cattrs.BaseValidationError) as error:
        raise Refused(type(error).__name__) from None


class Refused(Exception):
    """A machine has sent what no agentctl would."""

    @property
    def fault(self) -> Fault:
        message = f"the machine sent what kandev-trio never would ({self})"
        return Fault(stage=Stage.PROTOCOL, message=message)


def _vetted(item: link.Message | link.Encoded) -> link.Message | link.Encoded:
    if isinstance(item, tuple):
        kind, fields = item[0], orjson.loads(item[1])
        if kind in _CHUNKS and _is_plain_chunk(fields):  # Floods are made of these.
            return kind, orjson.dumps(fields)
        return link.encoded(codec.structure(fields, _AGENTS_EVENTS[kind]))
    fault = item.fault if isinstance(item, link.Answered | link.Gone) else None
    if fault and (fault.stopped_by not in (None, *HALTS) or fault.stage in _OUR_PHASES):
        raise ValueError
    return item


def _is_plain_chunk(fields: object) -> bool:
    return (
        type(fields) is dict
        and fields.keys() <= _CHUNK_FIELDS
        and type(fields["text"]) is str
        and isinstance(fields.get("message_id"), str | None)
    )
