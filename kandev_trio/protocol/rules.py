"""The syntax of a permission rule: `KIND` or `KIND(PATTERN)`. `permissions` does the matching."""

import re
import shlex
from collections.abc import Iterable
from functools import lru_cache
from typing import NamedTuple

from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.payloads import PAYLOAD_KINDS
from kandev_trio.protocol.validation import check_text, shorten

PATH_KINDS = ("read", "edit", "search")

_CLAUDES_NAMES = {"bash": "shell", "webfetch": "fetch", "write": "edit"}


class Rule(NamedTuple):
    """`text` is the rule as it was written. With no `pattern`, it fits all of its kind."""

    text: str
    kind: str
    pattern: str | None = None
    also_denies: str | None = None
    """Another reading of the pattern: `deploy:*` may well mean `deploy:prod` too."""


def check_allow_rules(texts: Iterable[str], what: str = "allow") -> None:
    """Raise InvalidRequest, naming the rule, if one does not parse or could never allow."""
    for text in texts:
        rule = _parse_or_refuse(text, what)
        if rule.kind == "question":
            raise InvalidRequest(f"{what}: {text!r}: only a person answers a question")
        if rule.kind in PATH_KINDS and (rule.pattern or "").startswith(("~/", "//")):
            raise InvalidRequest(
                f"{what}: {shorten(text)!r}: an allow rule's path is within the session's folder"
            )


def check_deny_rules(texts: Iterable[str], what: str = "deny") -> None:
    """Raise InvalidRequest, naming the rule, if one does not parse."""
    for text in texts:
        _parse_or_refuse(text, what)


@lru_cache(maxsize=1024)
def parse_rule(text: str) -> Rule:
    """Read a rule, or raise a ValueError that says what is wrong with it."""
    found = re.fullmatch(r"(\w+)\s*(?:\((.*)\))?", text.strip(), re.DOTALL)
    if not found:
        raise ValueError("write KIND or KIND(PATTERN), such as shell(git commit *)")
    kind = _CLAUDES_NAMES.get(found[1].lower(), found[1].lower())
    if kind not in PAYLOAD_KINDS:
        raise ValueError(f"the kind must be one of {', '.join(PAYLOAD_KINDS)}")
    if found[2] is None:
        return Rule(text, kind)
    if not (pattern := found[2].strip()):
        raise ValueError(f"the pattern is empty; for all of a kind, write just {found[1]}")
    if kind == "shell":
        command = _command_pattern(pattern)
        as_written = command.removesuffix(" *") + ":*" if pattern.endswith(":*") else None
        return Rule(text, kind, command, as_written)
    if kind == "fetch":
        return Rule(text, kind, _host_pattern(pattern))
    if kind in PATH_KINDS:
        return Rule(text, kind, _path_pattern(pattern))
    raise ValueError(f"{kind} takes no pattern")


def _parse_or_refuse(text: str, what: str) -> Rule:
    check_text(text, what)
    try:
        return parse_rule(text)
    except ValueError as error:
        raise InvalidRequest(f"{what}: {shorten(text)!r} is not a valid rule: {error}") from None


def _command_pattern(pattern: str) -> str:
    from kandev_trio.protocol.shell import read_line  # Every command imports this module.

    pattern = re.sub(r"\s*:\*$", " *", pattern)
    line = read_line(pattern)
    is_one = line.plain and len(line.commands) == 1
    if not is_one or len(shlex.split(pattern)) != len(line.commands[0]):
        raise ValueError(
            "the pattern must be one command, with no operator, redirection, assignment or "
            "substitution; give each command a rule of its own"
        )
    return pattern


def _host_pattern(pattern: str) -> str:
    host = pattern.lower().removeprefix("domain:").strip().removesuffix(".")
    if not re.fullmatch(r"[a-z0-9*_-]+(?:\.[a-z0-9*_-]+)*", host):
        raise ValueError("the pattern must be a host name, such as *.python.org")
    return host


def _path_pattern(pattern: str) -> str:
    from pathspec import GitIgnoreSpec

    if pattern.startswith(("!", "#")) or ".." in pattern.split("/") or "\n" in pattern:
        raise ValueError("the pattern cannot start with ! or #, or have .. or a line break in it")
    pattern = pattern.removeprefix(".") if pattern.startswith("./") else pattern
    if not any(each.include for each in GitIgnoreSpec.from_lines([pattern]).patterns):
        raise ValueError("the pattern is not one that .gitignore takes, or names no file")
    return pattern
