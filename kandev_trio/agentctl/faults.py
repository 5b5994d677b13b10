"""Turns an agent's errors into `Fault`s: the evidence from which the backend names a failure.

When a limit lifts is worked out here too, because an agent gives that time in its own zone, which
only its own machine knows.
"""

import io
import math
import struct
import zoneinfo
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, datetime, tzinfo
from pathlib import Path

from kandev_trio.acp.untrusted import at, count_at, first_text, text_at
from kandev_trio.agentctl import quirks
from kandev_trio.agents import reset_times
from kandev_trio.agents.presets import ERROR_KINDS
from kandev_trio.protocol import codec
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.values import Json, evolve, freeze

_AUTH_REQUIRED = -32000
_CHARACTERS_SEARCHED = 4000
# A zone file (RFC 8536) with no history. Its last line, a POSIX rule, then holds for all time.
_EMPTY_ZONE_FILE = 2 * struct.pack(">5s15x6l6x4s", b"TZif2", 0, 0, 0, 0, 1, 4, b"UTC")


class StartFailed(Exception):
    """A process could not be started, or an agent not made ready for a prompt. `fault` says why."""

    def __init__(self, fault: Fault) -> None:
        self.fault = fault

    @classmethod
    def at(cls, stage: Stage, message: str) -> "StartFailed":
        return cls(Fault(stage=stage, message=message))


def fault_from_error(error: Json, stage: Stage, auth_methods: tuple[str, ...]) -> Fault:
    """Collect the message, and what is known of the provider's error, from an error object."""
    message = text_at(error, "message") or codec.encode(freeze(error)).decode()
    details = text_at(error, "data") or first_text(at(error, "data"), "details", "message")
    if details and details not in message:
        message = f"{message}: {details}"
    code = count_at(error, "code")
    from_provider, status, kind = quirks.provider_error(error)
    return Fault(
        stage=stage,
        message=message if code is None else f"{message} (error {code})",
        auth_required=code == _AUTH_REQUIRED,
        auth_methods=auth_methods,
        from_provider=from_provider,
        provider_status=status,
        provider_kind=kind,
    )


def with_reset_time(fault: Fault, zone: tzinfo, error: Json = None, limit: Json = None) -> Fault:
    """Add when the limit lifts: from the fields of `error` and `limit`, else from the text.

    `zone` is the agent's, and `limit` the turn's last `quirks.rejected_limit`.
    """
    now = datetime.now(UTC)
    if ERROR_KINDS.get(fault.provider_kind or "") == "server":
        # The turn got past that limit, perhaps on another model. An outage will be over sooner.
        limit = None
    epoch = quirks.reset_epoch(error, limit)
    lifts = reset_times.from_epoch(epoch, now) if epoch else None
    lifts = lifts or reset_times.in_text(fault.message[:_CHARACTERS_SEARCHED], now, zone)
    fault = evolve(fault, plan_used_up=limit is not None)
    if lifts is None:
        return fault
    whole_second = datetime.fromtimestamp(math.ceil(lifts.timestamp()), UTC)
    retry_at = whole_second.strftime("%Y-%m-%dT%H:%M:%SZ")
    return evolve(fault, retry_at=retry_at, retry_after=(lifts - now).total_seconds())


def local_zone(env: Mapping[str, str]) -> tzinfo:
    """Return the time zone of a process with this environment, as tzset(3) would. This blocks.

    `TZ` is a zone's name, a file, or a rule such as `IST-5:30`. Anything else means UTC.
    """
    setting = env.get("TZ", "/etc/localtime").removeprefix(":")
    with suppress(OSError, ValueError, struct.error):
        files = (Path(folder, setting) for folder in zoneinfo.TZPATH)
        if file := next(filter(Path.is_file, files), None):
            with file.open("rb") as opened:
                return zoneinfo.ZoneInfo.from_file(opened)
        rule = f"\n{setting}\n".encode()
        return zoneinfo.ZoneInfo.from_file(io.BytesIO(_EMPTY_ZONE_FILE + rule))
    return UTC
