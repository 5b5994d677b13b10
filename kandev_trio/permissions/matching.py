"""Says which rule, if any, fits a permission request.

Doubt never allows: an allow rule must fit every part of a request for certain, while a deny rule
that only might fit is reported too.
"""

import fnmatch
import posixpath
import re
import shlex
from collections.abc import Iterable, Sequence
from functools import lru_cache
from pathlib import PurePath
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import attrs

from kandev_trio.permissions.wrappers import plain_commands, possible_commands
from kandev_trio.protocol.payloads import FetchPayload, ShellPayload
from kandev_trio.protocol.rules import PATH_KINDS, Rule, parse_rule
from kandev_trio.protocol.shell import UNKNOWN, Command

if TYPE_CHECKING:
    from pathspec import GitIgnoreSpec

    from kandev_trio.protocol import link

_SEPARATOR = "\0"
# Libraries disagree about anything fancier, such as a user name or a backslash before the host.
_PLAIN_URL = re.compile(r"https?://[a-z0-9._-]+(?::\d+)?(?:[/?#]\S*)?", re.IGNORECASE)
_LONGEST_SUGGESTION = 200


@attrs.frozen
class Place:
    """Where a session works."""

    cwd: PurePath
    home: PurePath
    """Our own home, which holds the token."""

    def is_within(self, path: PurePath) -> bool:
        """Whether a resolved path lies under `cwd`, and does not reach our home."""
        reaches_home = path.is_relative_to(self.home) or self.home.is_relative_to(path)
        in_worktree = self.cwd.parent.is_relative_to(self.home / "worktrees")
        return path.is_relative_to(self.cwd) and (in_worktree or not reaches_home)


@attrs.frozen
class Denial:
    """A deny rule that fits. If not `certain`, the request cannot be read well enough to tell."""

    rule: str
    certain: bool


def denial(texts: Iterable[str], asked: "link.Asked", place: Place) -> Denial | None:
    """Return the first deny rule that fits for certain, or else the first that might."""
    payload = asked.request.payload
    kinds = {payload.kind}
    if payload.kind == "search":
        kinds.add("read")
    if asked.runs_command:
        kinds.add("shell")
    rules = [rule for rule in map(parse_rule, texts) if rule.kind in kinds]
    if not rules:
        return None
    line = payload.command if isinstance(payload, ShellPayload) else ""
    commands = possible_commands(line) if line.strip() else [(UNKNOWN,)]
    doubtful = None
    for rule in rules:
        fits = _denies(rule, asked, place, commands)
        if fits:
            return Denial(rule.text, certain=True)
        if fits is None or payload.truncated:
            doubtful = doubtful or Denial(rule.text, certain=False)
    return doubtful


def allowance(texts: Iterable[str], asked: "link.Asked", place: Place) -> str | None:
    """If these rules allow every part of the request, return the first part's rule."""
    payload = asked.request.payload
    rules = [rule for rule in map(parse_rule, texts) if rule.kind == payload.kind]
    if not rules or payload.truncated or not _works_in_folder(asked, place):
        return None
    if isinstance(payload, ShellPayload):
        parts = [
            [rule for rule in rules if _fits_command(rule.pattern, command)]
            for command in _commands_to_allow(payload, place)
        ]
    elif payload.kind in PATH_KINDS:
        fits = _fits_file if payload.kind == "edit" else _fits_file_or_folder
        parts = [
            [rule for rule in rules if path and fits(rule.pattern, path)]
            for path in _paths_to_allow(asked, place)
        ]
    elif isinstance(payload, FetchPayload):
        parts = [[rule for rule in rules if _fits_host(rule.pattern, payload.url)]]
    else:
        parts = [] if asked.runs_command else [rules]
    return parts[0][0].text if parts and all(parts) else None


def suggestion(asked: "link.Asked", place: Place) -> str | None:
    """Return the narrowest rule that would allow this request, if there is a short one."""
    payload, pattern = asked.request.payload, None
    if isinstance(payload, ShellPayload) and len(payload.command) <= _LONGEST_SUGGESTION:
        commands = _commands_to_allow(payload, place)
        pattern = shlex.join(commands[0]) if commands else None
    elif payload.kind in PATH_KINDS:
        pattern = next((f"/{path}" for path in _paths_to_allow(asked, place) if path), None)
    elif isinstance(payload, FetchPayload):
        pattern = _host(payload.url)
    # In a pattern these would mean more than they do in the request.
    if not pattern or len(pattern) > _LONGEST_SUGGESTION or re.search(r"[*?\[\\]", pattern):
        return None
    rule = f"{payload.kind}({pattern})"
    try:
        return allowance([rule], asked, place) if rule.isprintable() else None
    except ValueError:
        return None


def _denies(
    rule: Rule, asked: "link.Asked", place: Place, commands: Sequence[Command]
) -> bool | None:
    """Whether a deny rule fits the request, or None if that cannot be told."""
    if rule.pattern is None:
        return True
    if rule.kind == "fetch":
        return _fits_host(rule.pattern, getattr(asked.request.payload, "url", None))
    if rule.kind in PATH_KINDS:
        return _denies_path(rule.pattern, asked, place)
    # A program is the same wherever it is called from.
    spellings = [*commands, *((PurePath(name).name, *rest) for name, *rest in commands)]
    patterns = [each for each in (rule.pattern, rule.also_denies) if each]
    if any(_fits_command(pattern, command) for pattern in patterns for command in spellings):
        return True
    return None if any(_may_fit(rule.pattern, command) for command in spellings) else False


# Commands.


def _commands_to_allow(payload: ShellPayload, place: Place) -> list[Command]:
    stays_here = (("cd", str(place.cwd)), ("cd", "."))
    commands = plain_commands(payload.command) or []
    return [command for command in commands if command not in stays_here]


def _fits_command(pattern: str | None, command: Command) -> bool:
    return pattern is None or bool(_command_regex(pattern).match(_SEPARATOR.join(command)))


def _may_fit(pattern: str, command: Command) -> bool:
    """Whether some value of the command's unknown words would make the pattern fit."""
    if UNKNOWN not in command:
        return False
    known = _SEPARATOR.join(command[: command.index(UNKNOWN)])
    start, star, _ = _SEPARATOR.join(shlex.split(pattern)).partition("*")
    return start.startswith(known) or bool(star and known.startswith(start))


@lru_cache(maxsize=1024)
def _command_regex(pattern: str) -> re.Pattern[str]:
    """Compile a command pattern. Only `*` is special: it fits any text, of any number of words."""
    glob = re.sub(r"[?\[]", r"[\g<0>]", _SEPARATOR.join(shlex.split(pattern)))
    globs = {glob, glob.removesuffix(f"{_SEPARATOR}*")}
    return re.compile("|".join(map(fnmatch.translate, sorted(globs))))


# Paths.


def _paths_to_allow(asked: "link.Asked", place: Place) -> list[str | None]:
    """List each path relative to the session's folder, with None for one that no rule may allow."""
    return [_from_folder(PurePath(path), place) for path in _touched(asked) or ()]


def _touched(asked: "link.Asked") -> tuple[str, ...] | None:
    """Return the resolved paths that a file tool touches, or None if they cannot be told."""
    return asked.real_paths if asked.request.payload.kind == "edit" else asked.reads_only


def _works_in_folder(asked: "link.Asked", place: Place) -> bool:
    """An agent can name a folder beside a command, which is as good as a `cd` before it."""
    folders = asked.works_in
    return folders is not None and all(_from_folder(PurePath(each), place) for each in folders)


def _from_folder(path: PurePath, place: Place) -> str | None:
    if not place.is_within(path) or ".git" in (part.lower() for part in path.parts):
        return None
    return str(path.relative_to(place.cwd))


def _fits_file(pattern: str | None, path: str) -> bool:
    # Unlike git, pathspec stops at a line break.
    return pattern is None or _spec(pattern).match_file(path.replace("\n", UNKNOWN))


def _fits_file_or_folder(pattern: str | None, path: str) -> bool:
    # `src/**` and `src/` fit a folder only by what is in it.
    return _fits_file(pattern, path) or _fits_file(pattern, f"{path}/{UNKNOWN}")


def _denies_path(pattern: str, asked: "link.Asked", place: Place) -> bool | None:
    """Try each path as it is named and as it resolves: a pattern may name either end of a link."""
    named = [posixpath.normpath(place.cwd / path) for path in asked.request.paths]
    resolved = _touched(asked)
    base, is_anywhere = place.cwd, "/" not in pattern.rstrip("/") or pattern.startswith("**/")
    if pattern.startswith("//"):
        base, pattern = PurePath("/"), pattern[1:]
    elif pattern.startswith("~/"):
        if asked.user_home is None:
            return None
        base, pattern = PurePath(asked.user_home), pattern[1:]
    for path in map(PurePath, (*named, *(asked.real_paths or ()), *(resolved or ()))):
        root = base if path.is_relative_to(base) or not is_anywhere else PurePath("/")
        if path.is_relative_to(root) and _fits_file_or_folder(pattern, str(path.relative_to(root))):
            return True
    return False if resolved else None


@lru_cache(maxsize=1024)
def _spec(pattern: str) -> "GitIgnoreSpec":
    from pathspec import GitIgnoreSpec

    return GitIgnoreSpec.from_lines([pattern])


# Hosts.


def _host(url: str | None) -> str | None:
    host = urlsplit(url).hostname if url and _PLAIN_URL.fullmatch(url) else None
    return host and host.rstrip(".")


def _fits_host(pattern: str | None, url: str | None) -> bool | None:
    if pattern is None:
        return True
    return fnmatch.fnmatchcase(host, pattern) if (host := _host(url)) else None
