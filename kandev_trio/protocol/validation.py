"""Checks of plain values that users give. Each raises InvalidRequest, naming `what` it checks."""

import math
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress

from kandev_trio.protocol import limits
from kandev_trio.protocol.agent import umask_of
from kandev_trio.protocol.errors import InvalidRequest

_SHOWN_CHARACTERS = 80


def shorten(text: str) -> str:
    """As much of a user's text as an error message should repeat."""
    return text if len(text) <= _SHOWN_CHARACTERS else text[:_SHOWN_CHARACTERS] + "..."


def utf8_size(text: str, what: str) -> int:
    try:
        return len(text.encode())
    except UnicodeEncodeError as error:
        raise InvalidRequest(f"{what} is not valid UTF-8 (at character {error.start})") from None


def check_size(size: int, what: str, most: int) -> None:
    if size > most:
        raise InvalidRequest(f"{what} has {size:,} bytes; the limit is {most // limits.MIB} MiB")


def check_length(text: str, what: str, most: int = limits.FIELD_CHARACTERS) -> None:
    if len(text) > most:
        raise InvalidRequest(f"{what} has {len(text):,} characters; the limit is {most:,}")


def check_no_nul(text: str, what: str) -> None:
    """Refuse a NUL, which no path, argument or environment variable can hold."""
    if "\0" in text:
        raise InvalidRequest(f"{what} must not contain a NUL character")


def check_text(text: str, what: str, most: int = limits.FIELD_CHARACTERS) -> None:
    check_length(text, what, most)
    check_no_nul(text, what)


def check_command(words: Sequence[str], what: str) -> None:
    if words:
        check_length(words[0], f"{what}.0")
    for index, word in enumerate(words):
        check_no_nul(word, f"{what}.{index}")
    check_size(utf8_size(" ".join(words), what), what, limits.COMMAND_BYTES)


def check_environment(env: Mapping[str, str], what: str) -> None:
    """Names need not suit a shell: bash itself exports functions as `BASH_FUNC_name%%`."""
    size = 0
    for name, text in env.items():
        if not name or "=" in name or "\0" in name:
            raise InvalidRequest(f"{what}: {shorten(name)!r} cannot name a variable")
        check_no_nul(text, f"{what}.{shorten(name)}")
        size += utf8_size(f"{name}={text}", what)
    check_size(size, what, limits.ENVIRONMENT_BYTES)
    try:
        umask_of(env)
    except ValueError as error:
        raise InvalidRequest(f"{what}: {error}") from None


def check_seconds(seconds: float, what: str) -> None:
    if not 0 < seconds < math.inf:
        raise InvalidRequest(f"{what} must be a number of seconds above 0, not {seconds:g}")


def check_seq(seq: int, what: str) -> None:
    if not 0 <= seq <= limits.LAST_SEQ:
        raise InvalidRequest(f"{what} must be 0 or more, and below 2**63")


def check_choice(text: str, what: str, choices: Sequence[str]) -> None:
    if text not in choices:
        raise InvalidRequest(f"{what} must be one of {', '.join(choices)}, not {shorten(text)!r}")


def check_options(options: Mapping[str, str], what: str) -> None:
    if len(options) > limits.AGENT_OPTIONS:
        raise InvalidRequest(f"{what} has {len(options):,}; the limit is {limits.AGENT_OPTIONS}")
    for name, text in options.items():
        check_text(name, what)
        check_text(text, f"{what}.{shorten(name)}")


def check_amount(amount: float | str, what: str) -> None:
    """Check a duration or a cap. The only text that gets here is "", which means the default."""
    if not isinstance(amount, str) and not 0 <= amount <= limits.LARGEST_AMOUNT:
        raise InvalidRequest(
            f"{what} must be a number from 0 to 10**15, not {shorten(str(amount))}"
        )


def check_percentage(share: float | str, what: str) -> None:
    """As `check_amount`, for a share."""
    if not isinstance(share, str) and not 0 <= share <= 100:
        raise InvalidRequest(f"{what} must be a number from 0 to 100, not {shorten(str(share))}")


def check_count(count: int, what: str) -> None:
    if not 1 <= count <= limits.LARGEST_AMOUNT:
        raise InvalidRequest(f"{what} must be 1 or more, not {shorten(str(count))}")


def check_shell_command(command: str, what: str) -> None:
    if not command.strip():
        raise InvalidRequest(f"{what} is empty")
    check_no_nul(command, what)
    if utf8_size(command, what) > limits.SHELL_COMMAND_BYTES:
        raise InvalidRequest(f"{what} is too long; the limit is 100 KiB")


def check_hosts(hosts: Sequence[str], what: str) -> None:
    if not all(re.fullmatch(r"[a-z0-9_.:\[\]-]{1,300}", host) for host in hosts):
        raise InvalidRequest(f"{what} must be a list of host names")


def check_patterns(patterns: Sequence[str], what: str) -> None:
    check_size(sum(map(len, patterns)), what, limits.FIELD_CHARACTERS)
    for pattern in patterns:
        check_text(pattern, what)
        if not pattern.strip("/ ") or "\n" in pattern or pattern.startswith(("./", "../")):
            raise InvalidRequest(
                f"{what}: {shorten(pattern)!r} can match no file; give a gitignore pattern from "
                "the top of the repository, such as 'tests/**'"
            )


def check_message(text: str, what: str) -> None:
    if not text.strip():
        raise InvalidRequest(f"{what} is empty")
    check_size(utf8_size(text, what), what, limits.PROMPT_BYTES)


def check_instructions(text: str, what: str) -> None:
    check_size(utf8_size(text, what), what, limits.MIB)


_UNITS = {"d": 86400, "h": 3600, "m": 60, "s": 1}
_WITH_UNITS = "".join(rf"(?:(\d+(?:\.\d+)?){unit} *)?" for unit in _UNITS)


def parse_duration(text: str) -> float:
    """The seconds that `text` stands for. Raises ValueError, which quotes it."""
    seconds, found = math.nan, re.fullmatch(_WITH_UNITS, text.strip())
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
