"""What a machine sends is untrusted. Only what an agentctl may say gets into a journal."""

import cattrs
import orjson

from kandev_trio.protocol import codec, link
from kandev_trio.protocol import events as e
from kandev_trio.protocol.link import Stage
from kandev_trio.protocol.outcome import HALTS
from kandev_trio.protocol.values import evolve

_AGENTS_EVENTS: dict[bytes, type[e.Event]] = {
    each.type.encode(): each
    for each in (
        e.MessageChunk,
        e.ThoughtChunk,
        e.ToolUpdated,
        e.ToolOutput,
        e.PlanUpdated,
        e.SessionUpdated,
        e.AgentNotice,
        e.AgentUpdate,
    )
}
_CHUNKS = (e.MessageChunk.type.encode(), e.ThoughtChunk.type.encode())
_CHUNK_FIELDS = {"text", "message_id"}
_OUR_STAGES = (Stage.RUNTIME, Stage.UNREACHABLE, Stage.MISCONFIGURED, Stage.LOST)


def read_frame(lines: bytes, machine: str) -> list[link.Message | link.Encoded]:
    """As `link.read_frame`. Raises FaultError if anything in it is amiss."""
    try:
        return [_checked(item, machine) for item in link.read_frame(lines)]
    except (ValueError, TypeError, KeyError, cattrs.BaseValidationError) as error:
        raise link.FaultError(link.untrusted_fault(type(error).__name__)) from None


def _checked(item: link.Message | link.Encoded, machine: str) -> link.Message | link.Encoded:
    """An event is encoded anew, so that it cannot bring an envelope of its own."""
    if isinstance(item, tuple):
        kind, fields = item[0], orjson.loads(item[1])
        if kind in _CHUNKS and _is_plain_chunk(fields):  # Floods are made of these.
            return kind, orjson.dumps(fields)
        return link.encoded(codec.structure(fields, _AGENTS_EVENTS[kind]))
    if isinstance(item, link.Answered | link.Gone) and (fault := item.fault):
        if fault.stopped_by not in (None, *HALTS) or fault.stage in _OUR_STAGES:
            raise ValueError
        return evolve(item, fault=evolve(fault, machine=machine))
    return item


def _is_plain_chunk(fields: object) -> bool:
    return (
        type(fields) is dict
        and fields.keys() <= _CHUNK_FIELDS
        and type(fields["text"]) is str
        and isinstance(fields.get("message_id"), str | None)
    )
