"""Says which rule, if any, fits a permission request.

Doubt never allows: an allow rule must fit every part of a request for certain, while a deny rule
that only might fit is reported too.
"""

import fnmatch
import posixpath
import re
import shlex
from collections.abc import Iterable, Iterator, Sequence
from functools import lru_cache
from itertools import pairwise
from pathlib import PurePath
from typing import TYPE_CHECKING
from urllib.parse import urlsplit

import attrs

from kandev_trio.protocol.payloads import FetchPayload, ShellPayload
from kandev_trio.protocol.rules import PATH_KINDS, Rule, parse_rule
from kandev_trio.protocol.shell import SHELLS, UNKNOWN, Command, read_line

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
    commands = _possible_commands(line) if line.strip() else [(UNKNOWN,)]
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
    # An agent can name a folder beside a command, which is as good as a `cd` before it.
    if not rules or payload.truncated or not _may_allow(asked.works_in, place):
        return None
    if isinstance(payload, ShellPayload):
        parts = [
            [rule for rule in rules if _fits_command(rule.pattern, command)]
            for command in _commands_to_allow(payload, place)
        ]
    elif payload.kind in PATH_KINDS:
        fits = _fits_file if payload.kind == "edit" else _fits_file_or_folder
        parts = [
            [rule for rule in rules if fits(rule.pattern, path)]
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
        pattern = next((f"/{path}" for path in _paths_to_allow(asked, place)), None)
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
    commands = _plain_commands(payload.command) or []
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


def _paths_to_allow(asked: "link.Asked", place: Place) -> list[str]:
    """List the paths relative to the session's folder, or none if no rule may allow them all."""
    paths = _touched(asked) or ()
    if not _may_allow(paths, place):
        return []
    return [str(PurePath(path).relative_to(place.cwd)) for path in paths]


def _touched(asked: "link.Asked") -> tuple[str, ...] | None:
    """Return the resolved paths that a file tool touches, or None if they cannot be told."""
    return asked.real_paths if asked.request.payload.kind == "edit" else asked.reads_only


def _may_allow(paths: tuple[str, ...] | None, place: Place) -> bool:
    """Whether the paths are known, and all in the session's folder but outside any `.git`."""
    return paths is not None and all(
        place.is_within(PurePath(path)) and ".git" not in path.lower().split("/") for path in paths
    )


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


# The commands behind those that run others, such as `sh -c`, `env` and `sudo`.
#
# The two readings err in opposite directions. An allow rule must cover all that a line is sure to
# run, and gets nothing if that is in doubt. A deny rule is tried on all that it might run.

# These run the command that follows their own options and assignments.
_PREFIXES = {
    "env",
    "sudo",
    "doas",
    "command",
    "builtin",
    "exec",
    "nohup",
    "time",
    "nice",
    "ionice",
    "timeout",
    "setsid",
    "stdbuf",
    "xargs",
    "busybox",
    "watch",
    "strace",
    "unshare",
}
# Any of their arguments may begin a command, or be a line of them.
_ANYWHERE = {"flock", "chroot", "su", "runuser", "script", "taskset", "trap", "alias", "parallel"}
_FIND_ACTIONS = {"-exec", "-execdir", "-ok", "-okdir"}
_OPTION_WITH_SCRIPT = re.compile(r"-[a-zA-Z]*c[a-zA-Z]*")
_OPTION_FOR_STDIN = re.compile(r"-[a-zA-Z]*s[a-zA-Z]*")
_OPTION_WITH_VALUE = re.compile(r"[-+][a-zA-Z]*[oO]|--rcfile|--init-file")
_NOT_THE_COMMAND = re.compile(r"[-+]|\.?\d|.*=", re.DOTALL)
_MAY_BE_A_LINE = re.compile(r"[\s;&|]")
# These take a variable's name. They assign to it, and run any `$(...)` in its subscript.
_TAKE_A_VARIABLE = {
    "read",
    "readarray",
    "mapfile",
    "getopts",
    "let",
    "declare",
    "typeset",
    "local",
    "export",
    "readonly",
    "unset",
}
# Only the system's own shell is seen through: `./bash` may be anything.
_USUAL_WRAPPER = re.compile(r"(?:(?:/usr)?/bin/)?(?:sh|bash|dash|zsh)(?: -l)? -l?c")
_MOST_LOOKS = 64


def _plain_commands(text: str) -> list[Command] | None:
    """The commands that allow rules must cover, or None if no rule can allow this line.

    The `bash -lc '...'` that agents put around a command is no command itself.
    """
    commands, todo = [], [text]
    for _ in range(_MOST_LOOKS):
        line = read_line(todo.pop())
        if not line.plain or not line.commands:
            return None
        for command in line.commands:
            if UNKNOWN in command[:1] or _names_a_variable(command):
                return None
            if _is_usual_wrapper(command):
                todo.append(command[-1])
            else:
                commands.append(command)
        if not todo:
            return commands
    return None


def _possible_commands(text: str) -> list[Command]:
    """List all that the line may run, for deny rules. `(UNKNOWN,)` stands for any command."""
    found: list[Command] = []
    todo = list(_commands_in(text))
    looks = 0
    while todo and looks < _MOST_LOOKS:
        found.append(command := todo.pop())
        if behind := list(_behind(command)):
            todo, looks = todo + behind, looks + 1
    return [*found, *todo, (UNKNOWN,)] if todo else found


def _names_a_variable(command: Command) -> bool:
    """Whether it is a builtin that may assign or substitute, though its line shows neither."""
    match command:
        case ("printf", first, *_):
            return first.startswith(("-v", UNKNOWN))
        case ("test" | "[", *arguments):
            return "-v" in arguments or UNKNOWN in arguments
        case ("wait", *arguments):
            return any(word.startswith(("-", UNKNOWN)) for word in arguments)
    return not _TAKE_A_VARIABLE.isdisjoint(command[:1])


def _is_usual_wrapper(command: Command) -> bool:
    *wrapper, script = command
    is_known = script != UNKNOWN and not script.startswith(("-", "+"))
    is_split = any(" " in word for word in wrapper)
    return is_known and not is_split and bool(_USUAL_WRAPPER.fullmatch(" ".join(wrapper)))


def _commands_in(text: str) -> Iterator[Command]:
    line = read_line(text)
    yield from filter(None, line.commands)
    if not line.certain:
        yield (UNKNOWN,)


def _behind(command: Command) -> Iterator[Command]:
    """Yield the commands that this one may run in its turn.

    It errs towards too many, which spares it knowing each program's options.
    """
    name, arguments = PurePath(command[0]).name, command[1:]
    if not arguments and _MAY_BE_A_LINE.search(command[0]):  # Codex may leave a script quoted.
        yield from _commands_in(command[0])
    if name == "eval":
        yield from _commands_in(" ".join(arguments).removeprefix("-- "))
    elif name in SHELLS or name in ("source", "."):
        yield from _behind_shell(arguments)
    elif name == "find":
        starts = [place + 1 for place, word in enumerate(arguments) if word in _FIND_ACTIONS]
        yield from (_with_unknown_files(arguments[start:]) for start in starts[:_MOST_LOOKS])
    elif name in _PREFIXES or name in _ANYWHERE:
        for place, word in enumerate(arguments[:_MOST_LOOKS]):
            rest = arguments[place:]
            yield _with_unknown_files(rest) if name == "xargs" else rest
            if _MAY_BE_A_LINE.search(word):  # As for `env -S`, `watch` and `su -c`.
                yield from _commands_in(re.sub(r"^-S|^[\w-]+=", "", word))
            may_be_a_value = place > 0 and arguments[place - 1].startswith("-")
            if not (name in _ANYWHERE or may_be_a_value or _NOT_THE_COMMAND.match(word)):
                return
        if len(arguments) > _MOST_LOOKS:
            yield (UNKNOWN,)


def _behind_shell(arguments: Command) -> Iterator[Command]:
    operands = [
        word
        for before, word in pairwise(("", *arguments))
        if not (word.startswith(("-", "+")) or _OPTION_WITH_VALUE.fullmatch(before))
    ]
    has_script_file = operands and not operands[0].startswith((UNKNOWN, "/dev/", "/proc/"))
    if any(map(_OPTION_WITH_SCRIPT.fullmatch, arguments)):
        for operand in operands[:_MOST_LOOKS]:
            yield from _commands_in(operand)
    elif not has_script_file or any(map(_OPTION_FOR_STDIN.fullmatch, arguments)):
        yield (UNKNOWN,)  # It reads its commands from a pipe.


def _with_unknown_files(command: Command) -> Command:
    return (*(UNKNOWN if "{}" in word else word for word in command), UNKNOWN)
