"""Finds the commands of a shell line, also behind those that run others, such as `sh -c` and `env`.

Its two readings err in opposite directions. An allow rule must cover all that a line is sure to
run, and gets nothing if that is in doubt. A deny rule is tried on all that it might run.
"""

import posixpath
import re
from collections.abc import Iterator
from itertools import pairwise

from kandev_trio.protocol import limits
from kandev_trio.protocol.link import Invocation, Script
from kandev_trio.protocol.rules import TAKE_A_VARIABLE
from kandev_trio.protocol.shell import (
    SHELLS,
    UNKNOWN,
    Budget,
    Command,
    OneWord,
    ShellLine,
    Unreadable,
    read_line,
    without_timeout,
)

# These run the command that follows their own options and assignments.
_PREFIXES = {
    *("env", "sudo", "doas", "command", "builtin", "exec", "nohup", "time", "nice", "ionice"),
    *("timeout", "setsid", "stdbuf", "xargs", "busybox", "watch", "strace", "unshare"),
    *("noglob", "nocorrect", "repeat"),
}
# Any of their arguments may begin a command, or be a line of them.
_ANYWHERE = {"flock", "chroot", "su", "runuser", "script", "taskset", "trap", "alias", "parallel"}
_RUN_A_SCRIPT = SHELLS | {"source", "."}
_FIND_ACTIONS = {"-exec", "-execdir", "-ok", "-okdir"}
_GIT_OPTIONS_WITH_VALUE = {
    *("-C", "-c", "--git-dir", "--work-tree", "--namespace", "--config-env", "--super-prefix"),
    *("--attr-source", "--shallow-file"),
}
_GIT_ALIAS = re.compile(r"(?:--config-env=)?(?:alias\.|help\.autocorrect)", re.IGNORECASE)
_SHORT_OPTIONS = re.compile(r"-[a-zA-Z]+")
_OPTION_WITH_VALUE = re.compile(r"[-+][a-zA-Z]*[oO]|--rcfile|--init-file")
_NOT_THE_COMMAND = re.compile(r"[-+]|\.?\d|inf|.*=", re.DOTALL)
_MAY_BE_INPUT = re.compile(rf"{UNKNOWN}|^/[./]*+(?:dev|proc)/|\.\./(?:dev|proc)/")
_MAY_BE_A_LINE = re.compile(r"[\s;&|]")
# Only the system's own shell is seen through: `./bash` may be anything.
_USUAL_WRAPPER = re.compile(r"(?:(?:/usr)?/bin/)?(?:sh|bash|dash|zsh)(?: -l)? -l?c")
_TEXT_FORMAT = re.compile(r"%[-0-9.]*+[%sbqc]")
_NUMBER = re.compile(r"-?[0-9.]+")
_MOST_WRAPPERS = 20
_MOST_FOLDERS = 32

_Folders = tuple[str, ...] | None
"""Every folder in which the shell may be, or None if it may be anywhere."""


def read_script(text: str, starts_in: tuple[str, ...]) -> Script:
    """Read a command line in bounded time. The folders in the result are not resolved yet."""
    reading = _Reading()
    try:
        sure = tuple(reading.sure(text, starts_in))
    except Unreadable:
        sure = ()
    reading.look_at(text)
    return Script(
        sure=sure,
        possible=tuple(reading.possible),
        assignments=tuple(reading.assignments),
        is_complete=reading.is_complete and bool(text.strip()),
    )


class _Reading:
    """One request's lines. Each is parsed once, and all of them share one budget."""

    def __init__(self) -> None:
        self.possible: dict[Command, None] = {}
        self.assignments: dict[str, None] = {}
        self.is_complete = True
        self._lines: dict[str, ShellLine] = {}
        self._budget = Budget()
        self._todo: list[tuple[Command, str]] = []
        """Commands that may run others, each with its input."""

    def _line(self, text: str) -> ShellLine:
        if text not in self._lines:
            self._lines[text] = read_line(text, self._budget)
        return self._lines[text]

    # For allow rules.

    def sure(
        self, text: str, here: _Folders, depth: int = 0, *, is_fed: bool = False
    ) -> Iterator[Invocation]:
        """Yield what allow rules must cover, or raise Unreadable if no rule can allow this line.

        The `bash -lc '...'` that agents put around a command is no command itself.
        """
        line, visited = self._line(text), here
        if not (line.plain and line.commands) or depth > _MOST_WRAPPERS:
            raise Unreadable
        is_fed |= any(fed != UNKNOWN for each in line.commands for fed in each.inputs)
        for command in line.commands:
            words, assignments = tuple(command.words), tuple(command.assignments)
            if not words:
                continue  # Only harmless redirections, as after a `)`.
            inner = without_timeout(words)
            if inner[0] == UNKNOWN or _names_a_variable(words) or (is_fed and _runs_input(inner)):
                raise Unreadable
            # An earlier `cd` may have failed, or been in a subshell.
            here = here if command.is_chained else visited
            if _is_usual_wrapper(inner) and not assignments:
                yield from self.sure(inner[-1], here, depth + 1, is_fed=is_fed)
            elif words[0] in ("cd", "pushd", "popd"):
                here = None if assignments else _after_cd(words, here)
                visited = here and visited and tuple(dict.fromkeys(visited + here))
                yield Invocation(words=words, assignments=assignments, leads_to=here)
            else:
                yield Invocation(words=words, assignments=assignments)

    # For deny rules.

    def look_at(self, text: str) -> None:
        """Collect all that the line may run."""
        try:
            self._add_line(text)
            while self._todo:
                self._look_behind(*self._todo.pop())
        except Unreadable:
            self.is_complete = False

    def _add_line(self, text: str) -> None:
        line = self._line(text)
        self.is_complete &= line.certain
        for command in (*line.commands, *line.quoting):
            self.assignments |= dict.fromkeys(command.assignments)
            if words := tuple(command.words):
                self.possible[words] = None
                self._todo.append((words, command.stdin))

    def _add(self, words: Command, stdin: str) -> None:
        self._budget.spend(commands=1, words=len(words), characters=sum(map(len, words)))
        if words:
            self.possible[words] = None
            self._todo.append((words, stdin))

    def _add_text(self, text: str) -> None:
        """Add a line that a command hands on. It counts each time, or they could multiply."""
        if text in self._lines:
            self._budget.spend(commands=len(self._lines[text].commands), characters=len(text))
        self._add_line(text)

    def _look_behind(self, command: Command, stdin: str) -> None:
        """Add what this command may run in its turn.

        It errs towards too much, which spares it knowing each program's options.
        """
        name, arguments = command[0], command[1:]
        if not arguments and _MAY_BE_A_LINE.search(name):  # Codex may leave a script quoted.
            self._add_text(name)
        if "/" in name:  # A program is the same wherever it is called from.
            self._add((posixpath.basename(name), *arguments), stdin)
        elif name == "eval":
            self._add_text(" ".join(arguments).removeprefix("-- "))
        elif name == "git" and (verb := _git_verb(arguments)) != arguments:
            self._add((name, *verb), stdin)
        elif name in _RUN_A_SCRIPT:
            self._look_behind_shell(arguments, stdin)
        elif name == "find":
            for place, word in enumerate(arguments, 1):
                if word in _FIND_ACTIONS:
                    self._add(_with_unknown_files(arguments[place:]), stdin)
        elif name in _PREFIXES or name in _ANYWHERE:
            self._look_behind_prefix(name, arguments, stdin)

    def _look_behind_prefix(self, name: str, arguments: Command, stdin: str) -> None:
        if stdin != UNKNOWN and _opens_a_shell(name, arguments):
            self._add_input(stdin)
        for place, word in enumerate(arguments):
            rest = arguments[place:]
            self._add(_with_unknown_files(rest) if name == "xargs" else rest, stdin)
            if _MAY_BE_A_LINE.search(word):  # As for `env -S`, `watch` and `su -c`.
                self._add_text(re.sub(r"^-[iv]*S|^[\w-]++=", "", word))
            may_be_a_value = place > 0 and arguments[place - 1].startswith("-")
            if not (name in _ANYWHERE or may_be_a_value or _NOT_THE_COMMAND.match(word)):
                return

    def _look_behind_shell(self, arguments: Command, stdin: str) -> None:
        operands = _operands(arguments)
        if _has_option(arguments, "c"):
            after_options = arguments[arguments.index("--") + 1 :] if "--" in arguments else ()
            for operand in dict.fromkeys((*operands, *after_options)):
                self._add_text(operand)
        elif _has_option(arguments, "s") or operands[:1] in ([], ["/dev/stdin"]):
            self.is_complete &= UNKNOWN not in arguments
            self._add_input(stdin)
        elif _MAY_BE_INPUT.search(operands[0]):
            self.is_complete = False

    def _add_input(self, script: str) -> None:
        """Add the script that a shell is fed. A `read` in it would eat a part of that very text."""
        self._add_text(script)
        commands = self._line(script).commands
        readers = {"read", "readarray", "mapfile"}
        self.is_complete &= all(readers.isdisjoint(each.words[:1]) for each in commands)


def _after_cd(words: Command, here: _Folders) -> _Folders:
    """Where the shell is once this `cd` has succeeded."""
    match words:
        case ("cd", folder) if folder.startswith("/"):
            return (folder,)
        case ("cd", folder) if folder and not folder.startswith(("-", "+", UNKNOWN)):
            if here and len(here) <= _MOST_FOLDERS:
                after = tuple(posixpath.join(each, folder) for each in here)
                return after if sum(map(len, after)) <= limits.FIELD_CHARACTERS else None
    return None


def _git_verb(arguments: Command) -> Command:
    """What follows git's own options. It is unknown if they may hide the verb, or redefine it."""
    at = 0
    while at < len(arguments) and arguments[at].startswith("-"):
        option = arguments[at]
        at += 2 if option in _GIT_OPTIONS_WITH_VALUE else 1
        last = arguments[min(at, len(arguments)) - 1]
        is_setting = option.startswith(("-c", "--config-env"))
        may_hide = last == UNKNOWN and (is_setting or not isinstance(last, OneWord))
        if may_hide or (is_setting and _GIT_ALIAS.match(last)):
            return (UNKNOWN,)
    return arguments[at:]


def _names_a_variable(command: Command) -> bool:
    """Whether it is a builtin that may assign or substitute, though its line shows neither.

    Where zsh wants a number it takes arithmetic, which can do both.
    """
    match command:
        case ("printf", first, *rest):
            form, *values = rest if first == "--" and rest else (first, *rest)
            is_sum = "%" in _TEXT_FORMAT.sub("", form) and not all(map(_NUMBER.fullmatch, values))
            return is_sum or form.startswith(("-v", UNKNOWN))
        case ("test" | "[", *arguments):
            is_sum = any(a == "-t" and not _NUMBER.fullmatch(b) for a, b in pairwise(arguments))
            return is_sum or "-v" in arguments or UNKNOWN in arguments
        case ("exit" | "return" | "shift" | "break" | "continue", *arguments):
            return not all(map(_NUMBER.fullmatch, arguments))
        case ("wait", *arguments):
            return any(word.startswith(("-", UNKNOWN)) for word in arguments)
    return command[0] in TAKE_A_VARIABLE


def _is_usual_wrapper(command: Command) -> bool:
    *wrapper, script = command
    is_known = script != UNKNOWN and not script.startswith(("-", "+"))
    is_split = any(" " in word for word in wrapper)
    return is_known and not is_split and bool(_USUAL_WRAPPER.fullmatch(" ".join(wrapper)))


def _runs_input(command: Command) -> bool:
    """Whether it is a shell that may take its commands from a here-document."""
    name, arguments = posixpath.basename(command[0]), command[1:]
    if name not in _RUN_A_SCRIPT or _has_option(arguments, "c"):
        return False
    script = next(iter(_operands(arguments)), UNKNOWN)
    return _has_option(arguments, "s") or bool(_MAY_BE_INPUT.search(script))


def _opens_a_shell(name: str, arguments: Command) -> bool:
    if name in ("sudo", "doas"):
        return all(word.startswith("-") for word in arguments[-1:])
    return name in ("su", "runuser") and not _has_option(arguments, "c")


def _operands(arguments: Command) -> list[str]:
    return [
        word
        for before, word in pairwise(("", *arguments))
        if not (word.startswith(("-", "+")) or _OPTION_WITH_VALUE.fullmatch(before))
    ]


def _has_option(arguments: Command, letter: str) -> bool:
    return any(letter in word and _SHORT_OPTIONS.fullmatch(word) for word in arguments)


def _with_unknown_files(command: Command) -> Command:
    return (*(UNKNOWN if "{}" in word else word for word in command), UNKNOWN)
