"""Durations as people write them: `90`, `90s`, `15m`, `8h`, `1h30m`, `2d`."""

import math
import re
from contextlib import suppress

from kandev_trio.model.checks import shorten

_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_WITH_UNITS = re.compile("".join(rf"(?:(\d+(?:\.\d+)?){unit} *)?" for unit in _UNITS))


def parse_duration(text: str) -> float:
    """The seconds that `text` stands for. Raises ValueError, which quotes it."""
    seconds, found = math.nan, _WITH_UNITS.fullmatch(text.strip())
    if found and any(found.groups()):
        counts = zip(found.groups("0"), _UNITS.values(), strict=True)
        seconds = sum(float(count) * length for count, length in counts)
    with suppress(ValueError):
        seconds = float(text)
    if not 0 <= seconds < math.inf:
        raise ValueError(
            f"{shorten(text)!r} is not a duration, such as 90, 90s, 15m, 8h, 1h30m or 2d"
        )
    return seconds


def spell_duration(seconds: float) -> str:
    """`seconds` in the largest units that fit, as `parse_duration` reads them."""
    parts = []
    for unit, length in _UNITS.items():
        count, seconds = (seconds, 0) if unit == "s" else divmod(seconds, length)
        if count:
            parts.append(f"{count:f}".rstrip("0").removesuffix(".") + unit)
    return "".join(parts) or "0s"
