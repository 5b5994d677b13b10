"""Runs git with the environment of a session's client.

No hook or filter outlives the command that started it, even after a cancel. But the sweep that
sees to that reads every process on the machine, which takes far longer than most commands. So git
is asked for a trace (its "trace2" events), and is swept only if that shows another program.
"""

import copy
import os
import re
import secrets
import shutil
import tempfile
from collections.abc import AsyncIterator, Callable, Collection, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from functools import partial
from pathlib import Path
from typing import IO, TypeVar, TypeVarTuple
from weakref import WeakValueDictionary

import orjson
import trio

from kandev_trio.protocol import limits
from kandev_trio.protocol.agent import umask_of
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.support.home import StrPath
from kandev_trio.support.processes import Finished, Spawn, run_command

T = TypeVar("T")
Ts = TypeVarTuple("Ts")
Settings = Mapping[str, str]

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
OBJECT_ID = re.compile(r"[0-9a-f]{40}|[0-9a-f]{64}")
_OPTIONS = (
    "--no-optional-locks",  # Or a mere `status` could take the index's lock from under the agent.
    "--no-replace-objects",  # What is shown, checked and merged is the objects themselves.
    "-c",
    "maintenance.auto=false",  # It would go on in the background, and be swept half-way.
)
_NO_HOOKS = {"core.hooksPath": os.devnull, "core.fsmonitor": "false"}
_NAMING_PROGRAMS = (
    r"^(hook\..*\.event|filter\..*\.(clean|smudge|process)|merge\..*\.driver|gpg\..*program)$"
)
_SECONDS = 600
_DELETE_SECONDS = 1
_HOOK_OUTPUT_CHARACTERS = 8000
_MOST_PATHSPECS = 64
_TERMINATE_SECONDS = 0.25


class GitFailed(InvalidRequest):
    """Git, a hook, or a change to git's files has failed. The message says how."""


class HookFailed(GitFailed):
    """A command has failed because one of the user's hooks did. The message has its output."""

    def __init__(self, hook: str, output: str) -> None:
        super().__init__(f"the {hook} hook failed: {output}")
        self.hook = hook
        self.output = output


class Git:
    """Runs commands with `env`, or else with our own environment. Each raises GitFailed."""

    def __init__(
        self, tag: str, env: Mapping[str, str] | None, spawn: Spawn = trio.lowlevel.open_process
    ) -> None:
        given = os.environ if env is None else env
        self.umask = umask_of(given)
        self._spawn = spawn
        self._tag = tag
        self._program = ""
        self._options: tuple[str, ...] = _OPTIONS
        self._has_hooks = True
        self._replacements: dict[Path, Callable[[Settings], Settings]] = {}
        self._named_programs: dict[Path, Settings] = {}
        """What each folder's config says, read once for this git and its copies."""
        dropped = (*_LOCATING_VARIABLES, *_OVERRIDING_VARIABLES)
        self._env = {name: text for name, text in given.items() if name not in dropped}
        self._env["GIT_TERMINAL_PROMPT"] = "0"

    def with_variables(self, **variables: str) -> "Git":
        """Return a copy whose commands get these environment variables as well."""
        other = copy.copy(self)
        other._env = self._env | variables
        return other

    def with_settings(self, settings: Settings) -> "Git":
        """Return a copy whose commands take these in place of what git's config says."""
        other = copy.copy(self)
        other._options += _as_options(settings)
        return other

    def without_hooks(self) -> "Git":
        """Return a copy that runs no hook: none from a folder or from the config, no fsmonitor."""
        other = self.with_settings(_NO_HOOKS)
        other._has_hooks = False
        return other

    def replacing_programs(self, folder: Path, replace: Callable[[Settings], Settings]) -> "Git":
        """Return a copy that has other filters and merge drivers in `folder`.

        `replace` gets the settings that name those, and returns what is to override them.
        """
        other = self.with_safe_path()
        other._replacements = self._replacements | {folder: replace}
        return other

    def with_safe_path(self) -> "Git":
        """A relative entry, such as `./bin`, would find programs among a checkout's files."""
        git = self.with_variables(PATH=_only_absolute(f"{self._env.get('PATH', '')}:{os.defpath}"))
        if libraries := self._env.get("LD_LIBRARY_PATH"):
            git._env["LD_LIBRARY_PATH"] = _only_absolute(libraries)
        return git

    def in_git_folders(self) -> "Git":
        """Return a copy that may be run in a repository's git folder, as if that were named.

        `safe.bareRepository` guards against one that a project holds among its files.
        """
        return self.with_settings({"safe.bareRepository": "all"})

    async def version(self) -> tuple[int, ...]:
        return tuple(map(int, re.findall(r"\d+", await self.text("/", "version"))[:2]))

    async def settings(self, folder: Path, pattern: str) -> dict[str, str]:
        """Read those of git's settings whose names match a regular expression."""
        _, entries = await self.ask(folder, "config", "-z", "--get-regexp", pattern)
        return {name: text for name, _, text in (entry.partition("\n") for entry in entries)}

    async def ids(self, folder: StrPath, *names: str) -> list[str | None]:
        """Return the id of each named object, or None where there is no such object."""
        said = await self._cat_file(folder, "--batch-check=%(objectname)", names)
        lines = os.fsdecode(said).split("\n")[:-1]
        return [line if OBJECT_ID.fullmatch(line) else None for line in lines]

    async def sizes(self, folder: Path, ids: Collection[str]) -> dict[str, int]:
        """Return the size of each object, by its id."""
        said = await self._cat_file(folder, "--batch-check=%(objectsize)", ids)
        return dict(zip(ids, map(int, said.split()), strict=True))

    async def blobs(self, folder: Path, ids: Collection[str]) -> dict[str, bytes]:
        """Return the content of each object, by its id."""
        said = await self._cat_file(folder, "--batch=%(objectsize)", ids)
        contents, start = {}, 0
        for each in ids:
            body = said.index(b"\n", start) + 1
            end = body + int(said[start:body])
            contents[each], start = said[body:end], end + 1
        return contents

    async def ignored(self, folder: Path, paths: Iterable[str]) -> list[str]:
        """Return those of the paths that the folder's rules ignore, tracked or not."""
        asked = joined(f"./{path}" for path in paths)  # A leading ":" would be magic.
        checking = ("check-ignore", "--no-index", "-z", "--stdin")
        _, found = await self.ask(folder, *checking, stdin=asked)
        return [entry.removeprefix("./") for entry in found]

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
        return (await self._run(await self._words(folder, arguments), stdin=stdin)).stdout

    async def ask(
        self, folder: StrPath, *arguments: str, stdin: bytes = b""
    ) -> tuple[bool, list[str]]:
        """Run a command that says no by exiting 1. Return its answer and its `-z` entries."""
        words = await self._words(folder, arguments)
        finished = await self._run(words, stdin=stdin, statuses=(0, 1))
        return finished.status == 0, _split(finished.stdout)

    async def into_file(self, file: Path, folder: StrPath, *arguments: str, stdin: bytes) -> None:
        """Run a command whose output may be too large for memory, and write it to `file`."""
        words = ["/bin/sh", "-c", 'exec "$@" >"$0"', str(file)]
        await self._run(words + await self._words(folder, arguments), stdin=stdin)

    async def from_file(self, file: Path, folder: StrPath, *arguments: str) -> None:
        """Run a command with `file` as its input."""
        words = ["/bin/sh", "-c", 'exec "$@" <"$0"', str(file)]
        await self._run(words + await self._words(folder, arguments))

    async def hook(self, folder: Path, name: str, *arguments: str) -> None:
        """Run the user's hooks for an event, wherever they are defined. Raises HookFailed."""
        await self.raw(folder, "hook", "run", "--ignore-missing", name, "--", *arguments)

    async def _cat_file(self, folder: StrPath, how: str, names: Collection[str]) -> bytes:
        return await self.raw(folder, "cat-file", how, stdin=as_lines(names)) if names else b""

    async def _words(self, folder: StrPath, arguments: Sequence[str]) -> list[str]:
        self._program = self._program or await on_thread(self._find_program)
        overrides = _as_options(await self._overrides(Path(folder)))
        return [self._program, *self._options, *overrides, "-C", str(folder), *arguments]

    async def _overrides(self, folder: Path) -> Settings:
        """Git has no switch for all the hooks or filters in its config, so each must be named."""
        replace = self._replacements.get(folder)
        if self._has_hooks and not replace:
            return {}
        if folder not in self._named_programs:
            plain = copy.copy(self)
            plain._has_hooks, plain._replacements = True, {}
            self._named_programs[folder] = await plain.settings(folder, _NAMING_PROGRAMS)
        named = self._named_programs[folder]
        hooks = [] if self._has_hooks else [name for name in named if name.startswith("hook.")]
        disabled = {name.removesuffix("event") + "enabled": "false" for name in hooks}
        return {**disabled, **(replace(named) if replace else {})}

    def _find_program(self) -> str:
        """An environment that was made narrow for the agent may have no git on its PATH."""
        search_path = f"{self._env.get('PATH', '')}:{os.environ.get('PATH', os.defpath)}"
        return shutil.which("git", path=_only_absolute(search_path)) or "git"

    async def _run(
        self, words: Sequence[str], stdin: bytes = b"", statuses: Sequence[int] = (0,)
    ) -> Finished:
        try:
            with tempfile.NamedTemporaryFile(prefix="kandev-trio-trace-") as trace:
                finished = await run_command(
                    words,
                    # A tag of its own, so that its sweep ends no other git that runs meanwhile.
                    tag=f"{self._tag}/{secrets.token_hex(4)}",
                    env=self._env | {"GIT_TRACE2_EVENT": trace.name},
                    seconds=_SECONDS,
                    stdin=stdin,
                    patience=_TERMINATE_SECONDS,
                    spawn=self._spawn,
                    was_alone=partial(_was_alone, trace),
                )
                if finished.status in statuses:
                    return finished
                hook = await on_thread(_failed_hook, Path(trace.name))
        except OSError as error:
            raise GitFailed(f"cannot run git: {error.strerror}") from None
        if finished.status is None:
            raise GitFailed(f"git was stopped after {_SECONDS} s")
        said = (finished.stderr or finished.stdout).decode(errors="replace").strip()
        said = said or f"exit status {finished.status}"
        if hook:
            raise HookFailed(hook, said[-_HOOK_OUTPUT_CHARACTERS:])
        raise GitFailed(f"git failed: {said[-1000:]}")


def _only_absolute(search_path: str) -> str:
    return ":".join(filter(os.path.isabs, dict.fromkeys(search_path.split(":"))))


def _as_options(settings: Settings) -> tuple[str, ...]:
    return tuple(word for name, text in settings.items() for word in ("-c", f"{name}={text}"))


def _was_alone(trace: IO[bytes]) -> bool:
    """Whether the trace is whole, and shows that git has started no other program."""
    events = trace.read(limits.MIB)
    is_whole = len(events) < limits.MIB and b'"event":"atexit"' in events
    return is_whole and b'"event":"child_start"' not in events


def _failed_hook(trace: Path) -> str | None:
    """Name the hook that has failed, if one has. Any git that it ran is in the trace as well."""
    ours, hooks = None, {}
    with trace.open("rb") as lines:
        for line in lines:
            with suppress(ValueError):  # Cut short, or with a path that is not UTF-8.
                event = orjson.loads(line.decode(errors="replace"))
                ours = ours or event["sid"]
                if event["sid"] == ours and event["event"] == "child_start":
                    hooks[event["child_id"]] = event.get("hook_name")
                elif event["sid"] == ours and event["event"] == "child_exit":
                    hook = hooks.get(event["child_id"])
                    if hook and event["code"]:
                        return str(hook)
    return None


class PathLocks:
    """A lock for each path. One that nobody holds or waits for is forgotten."""

    def __init__(self) -> None:
        self._locks: WeakValueDictionary[Path, trio.Lock] = WeakValueDictionary()

    def __getitem__(self, path: Path) -> trio.Lock:
        return self._locks.setdefault(path, trio.Lock())


def _split(output: bytes) -> list[str]:
    return [os.fsdecode(entry) for entry in output.split(b"\0") if entry]


def joined(paths: Iterable[str]) -> bytes:
    """Make the input for a command's `-z --stdin`."""
    return b"".join(os.fsencode(path) + b"\0" for path in paths)


def as_lines(names: Iterable[str]) -> bytes:
    """Make the input for a command that reads a name from each line."""
    return os.fsencode("".join(f"{name}\n" for name in names))


def narrowed_to(paths: Collection[str]) -> list[str]:
    """Make pathspecs that spare a command from reading other paths. It may still list those.

    Git tries each pathspec on each path, so with many it is quicker to give none.
    """
    return [f":(literal){path}" for path in paths] if len(paths) <= _MOST_PATHSPECS else []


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


async def to_the_end(function: Callable[[*Ts], T], *arguments: *Ts) -> T:
    """As `on_thread`, but a cancel waits. This is for a brief change that clean-up will undo.

    If its thread were abandoned, the change could come after the undo.
    """
    try:
        return await trio.to_thread.run_sync(function, *arguments)
    except OSError as error:
        raise GitFailed(str(error)) from None


@asynccontextmanager
async def scratch_folder() -> AsyncIterator[Path]:
    """Make a private folder, and delete it when the block ends."""
    try:
        folder = tempfile.mkdtemp(prefix="kandev-trio-")
    except OSError as error:
        raise GitFailed(f"cannot make a temporary folder: {error}") from None
    try:
        yield Path(folder)
    finally:
        with trio.move_on_after(_DELETE_SECONDS, shield=True):  # The thread goes on after that.
            await on_thread(partial(shutil.rmtree, folder, ignore_errors=True))
