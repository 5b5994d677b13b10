"""A turn's end as a program gets it: with its output as the class that was asked for."""

import logging
from collections.abc import Mapping
from typing import Any

from kandev_trio.api.port import Port
from kandev_trio.protocol import codec, outputs
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.info import SessionInfo, TurnInfo, TurnResult
from kandev_trio.protocol.values import Json

log = logging.getLogger(__name__)


def schema_for(output: Any) -> Json:
    """What `output=` stands for. Raises InvalidRequest."""
    if isinstance(output, Mapping) and (warning := outputs.warning_about(output, "output")):
        log.warning("%s", warning)
    if output is None or isinstance(output, Mapping):
        return output
    from kandev_trio.api import schemas

    return schemas.schema_of(output, "output")


def result_of(turn: TurnInfo, text: str, final_text: str, output: Any = None) -> TurnResult:
    """The result of a turn that has ended. `output` is as the prompt was given it."""
    assert turn.outcome is not None and turn.reason is not None, "the turn is still open"
    return TurnResult(
        outcome=turn.outcome,
        reason=turn.reason,
        error=turn.error,
        text=text,
        usage=turn.usage,
        final_text=final_text,
        output=_as_asked(outputs.of(turn, final_text), output) if turn.output_fits else None,
    )


async def summary_of(port: Port, session: SessionInfo, turn: TurnInfo | None) -> Json:
    """One line of `--format result`. The `outcome` of a turn that is still open is null."""
    ended = None
    if turn and turn.outcome:
        ended = await port.call(r.WaitForTurn(session_id=session.id, turn_id=turn.id))
    return summary(session, turn, ended)


def summary(session: SessionInfo, turn: TurnInfo | None, ended: r.Ended | None) -> Json:
    """The same, for whoever has waited for the turn already."""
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


def _as_asked(item: Json, output: Any) -> Any:
    if output is None or isinstance(output, Mapping):
        return item
    from kandev_trio.api import schemas

    try:
        return schemas.structure(item, output)
    except Exception:  # A validator of the class knows more than its schema says.
        log.exception("the output fits its schema, but %r refuses it", output)
        return None
