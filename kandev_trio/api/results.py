"""A turn's end as one JSON object, which `--format result` and the MCP bridge give."""

from kandev_trio.api.port import Port
from kandev_trio.protocol import codec
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.values import Json


async def summary_of(port: Port, session: SessionInfo, turn: TurnInfo | None) -> Json:
    """Fetch what `summary` needs. The `outcome` of a turn that is still open is null."""
    ended = None
    if turn and turn.outcome:
        ended = await port.call(r.WaitForTurn(session_id=session.id, turn_id=turn.id))
    return summary(session, turn, ended)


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
            "usage": turn.usage if turn else session.usage,
        }
    )
