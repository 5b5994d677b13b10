"""Finds the commands behind those that run others, such as `sh -c`, `env` and `sudo`.

The two readings err in opposite directions. An allow rule must cover all that a line is sure to
run, and gets nothing if that is in doubt. A deny rule is tried on all that it might run.
"""

import re
from collections.abc import Iterator
from itertools import pairwise
from pathlib import PurePath

from kandev_trio.protocol.shell import SHELLS, UNKNOWN, Command, read_line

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


def plain_commands(text: str) -> list[Command] | None:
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


def possible_commands(text: str) -> list[Command]:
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
