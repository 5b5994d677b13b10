"""Turns an agent's JSON-RPC error into evidence that the backend can classify."""

import math
from datetime import UTC, datetime, tzinfo

from kandev_trio.acp.untrusted import at, count_at, first_text, text_at
from kandev_trio.agentctl import quirks
from kandev_trio.agents import reset_times
from kandev_trio.agents.presets import ERROR_KINDS
from kandev_trio.protocol import codec
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.values import Json, evolve, freeze

_AUTH_REQUIRED = -32000
_CHARACTERS_SEARCHED = 4000


class StartFailed(Exception):
    """The agent could not be made ready for a prompt. `fault` says why."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault


def fault_from_error(error: Json, phase: Stage, auth_methods: tuple[str, ...]) -> Fault:
    """Collect the message, and what is known of the provider's error, from an error object."""
    message = text_at(error, "message") or codec.encode(freeze(error)).decode()
    details = text_at(error, "data") or first_text(at(error, "data"), "details", "message")
    if details and details not in message:
        message = f"{message}: {details}"
    code = count_at(error, "code")
    status = quirks.provider_status(error)
    kind = quirks.provider_kind(error) or quirks.provider_error_name(error)
    return Fault(
        stage=phase,
        message=message if code is None else f"{message} (error {code})",
        auth_required=code == _AUTH_REQUIRED,
        auth_methods=auth_methods,
        from_provider=bool(status or kind) or quirks.is_provider_error(error),
        provider_status=status,
        provider_kind=kind,
    )


def with_reset_time(fault: Fault, zone: tzinfo, error: Json = None, limit: Json = None) -> Fault:
    """Add when the limit lifts: from the fields of `error` and `limit`, else from the text.

    `zone` is the agent's, and `limit` the turn's last `quirks.rejected_limit`.
    """
    now = datetime.now(UTC)
    if ERROR_KINDS.get(fault.provider_kind or "") == "server":
        limit = None  # The turn got past it, as on another model. An outage does not last as long.
    epoch = quirks.reset_epoch(error, limit)
    lifts = reset_times.from_epoch(epoch, now) if epoch else None
    lifts = lifts or reset_times.in_text(fault.message[:_CHARACTERS_SEARCHED], now, zone)
    fault = evolve(fault, plan_used_up=limit is not None)
    if lifts is None:
        return fault
    whole_second = datetime.fromtimestamp(math.ceil(lifts.timestamp()), UTC)
    return evolve(
        fault,
        retry_at=whole_second.strftime("%Y-%m-%dT%H:%M:%SZ"),
        retry_after=(lifts - now).total_seconds(),
    )
