"""The time zone in which an agent tells the time, which need not be ours."""

import io
import struct
import zoneinfo
from collections.abc import Mapping
from contextlib import suppress
from datetime import UTC, tzinfo
from pathlib import Path

# A zone file (RFC 8536) with no history. Its last line, a POSIX rule, then holds for all time.
_EMPTY_ZONE_FILE = 2 * struct.pack(">5s15x6l6x4s", b"TZif2", 0, 0, 0, 0, 1, 4, b"UTC")


def local_zone(env: Mapping[str, str]) -> tzinfo:
    """The zone of a process with this environment, by the rules of tzset(3).

    `TZ` is a zone's name, a file, or a rule such as `IST-5:30`. Anything else means UTC. It blocks.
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
