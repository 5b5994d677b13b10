"""Runs git, and its hooks, with the environment of a session's client.

Each command is a `run_command`, so no hook or filter that it starts outlives it, even after a
cancel.
"""

import copy
import os
import secrets
import shutil
from collections.abc import Callable, Mapping, Sequence
from pathlib import Path
from typing import TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

import trio

from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.support.home import StrPath
from kandev_trio.support.processes import Finished, Spawn, run_command

T = TypeVar("T")
Ts = TypeVarTuple("Ts")

# Inherited from a git hook, say, these would point git at another repository.
_LOCATING_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
# These outrank a command's own options, or change what its paths mean.
_OVERRIDING_VARIABLES = (
    "GIT_DIFF_OPTS",
    "GIT_LITERAL_PATHSPECS",
    "GIT_GLOB_PATHSPECS",
    "GIT_NOGLOB_PATHSPECS",
    "GIT_ICASE_PATHSPECS",
)
NO_HOOKS = ("-c", "core.hooksPath=/dev/null")
_SECONDS = 600
_TERMINATE_SECONDS = 0.25


class GitFailed(InvalidRequest):
    """Git, a hook, or a change to git's files has failed. The message says how."""


class Git:
    """Runs commands with `env`, or else with our own environment. Each raises GitFailed."""

    def __init__(
        self, tag: str, env: Mapping[str, str] | None, spawn: Spawn = trio.lowlevel.open_process
    ) -> None:
        given = os.environ if env is None else env
        self._spawn = spawn
        self._tag = tag
        self._program = ""
        # Or a mere `status` could take the index's lock from under the agent's own git.
        self._options: tuple[str, ...] = ("--no-optional-locks",)
        dropped = (*_LOCATING_VARIABLES, *_OVERRIDING_VARIABLES)
        self._env = {name: text for name, text in given.items() if name not in dropped}
        self._env["GIT_TERMINAL_PROMPT"] = "0"

    def with_variables(self, **variables: str) -> "Git":
        """Return a copy whose commands get these environment variables as well."""
        other = copy.copy(self)
        other._env = self._env | variables
        return other

    def without_hooks(self) -> "Git":
        """Return a copy that runs no hooks, and finds none."""
        other = copy.copy(self)
        other._options += NO_HOOKS
        return other

    async def path(self, folder: Path, name: str) -> Path:
        """Return where git keeps the file `name` for the checkout in `folder`."""
        found = await self.raw(folder, "rev-parse", "--git-path", name)
        return folder / os.fsdecode(found).removesuffix("\n")

    async def text(self, folder: StrPath, *arguments: str) -> str:
        """Run a command, and return its output without the last newline."""
        return (await self.raw(folder, *arguments)).decode(errors="replace").removesuffix("\n")

    async def lines(self, folder: StrPath, *arguments: str) -> list[str]:
        return list(filter(None, (await self.text(folder, *arguments)).split("\n")))

    async def entries(self, folder: StrPath, *arguments: str, stdin: bytes = b"") -> list[str]:
        """Run a command with `-z`, and split its output. Use `shown` to display an entry."""
        return _split(await self.raw(folder, *arguments, stdin=stdin))

    async def raw(self, folder: StrPath, *arguments: str, stdin: bytes = b"") -> bytes:
        return (await self._run("git", await self._words(folder, arguments), stdin=stdin)).stdout

    async def ask(
        self, folder: StrPath, *arguments: str, stdin: bytes = b""
    ) -> tuple[bool, list[str]]:
        """Run a command that says no by exiting 1. Return its answer and its `-z` entries."""
        words = await self._words(folder, arguments)
        finished = await self._run("git", words, stdin=stdin, statuses=(0, 1))
        return finished.status == 0, _split(finished.stdout)

    async def into_file(self, file: Path, folder: StrPath, *arguments: str, stdin: bytes) -> None:
        """Run a command whose output may be too large for memory, and write it to `file`."""
        words = ["/bin/sh", "-c", 'exec "$@" >"$0"', str(file)]
        await self._run("git", words + await self._words(folder, arguments), stdin=stdin)

    async def from_file(self, file: Path, folder: StrPath, *arguments: str) -> None:
        """Run a command with `file` as its input."""
        words = ["/bin/sh", "-c", 'exec "$@" <"$0"', str(file)]
        await self._run("git", words + await self._words(folder, arguments))

    async def hook(self, program: Path, folder: Path, *arguments: str) -> None:
        """Run a hook as git does: one with no `#!` line is a shell script."""
        words = ["/bin/sh", "-c", '"$0" "$@"', str(program), *arguments]
        await self._run(f"the {program.name} hook", words, cwd=folder)

    async def _words(self, folder: StrPath, arguments: Sequence[str]) -> list[str]:
        self._program = self._program or await on_thread(self._find_program)
        return [self._program, *self._options, "-C", str(folder), *arguments]

    def _find_program(self) -> str:
        """An environment that was made narrow for the agent may have no git on its PATH."""
        return shutil.which("git", path=self._env.get("PATH")) or shutil.which("git") or "git"

    async def _run(
        self,
        what: str,
        words: Sequence[str],
        cwd: Path | None = None,
        stdin: bytes = b"",
        statuses: Sequence[int] = (0,),
    ) -> Finished:
        try:
            finished = await run_command(
                words,
                # A tag of its own, so that its sweep ends no other git that runs meanwhile.
                tag=f"{self._tag}/{secrets.token_hex(4)}",
                env=self._env,
                seconds=_SECONDS,
                cwd=cwd,
                stdin=stdin,
                patience=_TERMINATE_SECONDS,
                spawn=self._spawn,
            )
        except OSError as error:
            raise GitFailed(f"cannot run {what}: {error.strerror}") from None
        if finished.status is None:
            raise GitFailed(f"{what} was stopped after {_SECONDS} s")
        if finished.status not in statuses:
            said = (finished.stderr or finished.stdout).decode(errors="replace").strip()[-1000:]
            raise GitFailed(f"{what} failed: {said or f'exit status {finished.status}'}")
        return finished


class PathLocks:
    """A lock for each path. One that nobody holds or waits for is forgotten."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Path, trio.Lock] = WeakValueDictionary()

    def __getitem__(self, path: Path) -> trio.Lock:
        return self._locks.setdefault(path, trio.Lock())


def _split(output: bytes) -> list[str]:
    return [os.fsdecode(entry) for entry in output.split(b"\0") if entry]


def shown(path: str) -> str:
    """Return a file's name as JSON can carry it. Bytes that are not UTF-8 are escaped."""
    return os.fsencode(path).decode(errors="backslashreplace")


async def on_thread(function: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """Work on a repository's files, which may be many or on a mount that hangs.

    A cancel abandons the thread, so whatever `function` does must be safe to repeat or to leave
    half done. An OSError becomes GitFailed.
    """
    try:
        return await trio.to_thread.run_sync(function, *arguments, abandon_on_cancel=True)
    except OSError as error:
        raise GitFailed(str(error)) from None
