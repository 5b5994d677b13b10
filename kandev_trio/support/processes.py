"""The one way to own a child process: a block that ends it, and all that it has started."""

import os
import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from contextlib import asynccontextmanager, suppress
from pathlib import Path
from subprocess import PIPE, STDOUT, Popen
from typing import Any, NamedTuple

import psutil
import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.protocol.agent import TAG_VARIABLE, UMASK_VARIABLE, umask_of
from kandev_trio.support import system
from kandev_trio.support.sweep import sweep
from kandev_trio.support.tasks import plain_nursery

_DRAIN_SECONDS = 0.25
_EXIT_SECONDS = 0.1

Spawn = Callable[..., Awaitable[trio.Process]]


async def open_process(
    words: Sequence[str], *, from_this_thread: bool = False, **options: Any
) -> trio.Process:
    """Trio's `open_process`, with one more option, for a child that asks to die with its parent.

    To Linux, that parent is the thread that started it, and Trio's workers end after ten idle
    seconds. Trio's own thread lasts. Give no `cwd` that could hang.
    """
    if not from_this_thread:
        return await trio.lowlevel.open_process(words, **options)
    await trio.lowlevel.checkpoint_if_cancelled()
    popen = Popen(words, **options)
    streams: list[Any] = []
    for pipe in (popen.stdin, popen.stdout, popen.stderr):
        streams.append(pipe and trio.lowlevel.FdStream(os.dup(pipe.fileno())))
        if pipe:
            pipe.close()
    return trio.Process._create(popen, *streams)  # Trio has no public way to adopt a child.


class Child:
    """A process that leads a process session of its own, and bears a tag. See `open_child`."""

    def __init__(self, process: trio.Process, tag: str) -> None:
        self.process = process
        self.identity: psutil.Process | None = None
        """Lets the sweep find descendants that drop the tag. None if it could not be read."""
        self.tag = tag
        self._is_owned = True
        with suppress(psutil.Error, OSError):
            self.identity = psutil.Process(process.pid)

    def release(self) -> None:
        """Let the child outlive the block. Whoever finds it later must end it by its tag."""
        self._is_owned = False

    def signal_group(self, how: signal.Signals) -> None:
        if self.process.poll() is None:  # Not reaped, so the pid is still ours.
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self.process.pid, how)

    async def end(self, patience: float = 0, known: Iterable[psutil.Process] = ()) -> None:
        """End the child and all that it has started, once. This is shielded, and bounded.

        With `patience`, they first get SIGTERM and that many seconds. `known` are descendants that
        were seen earlier, and may no longer be traceable to it.
        """
        if self._is_owned:
            await sweep(self.tag, known, self.identity, patience)
            self.signal_group(signal.SIGKILL)  # In case the sweep could not read the process table.
            self._is_owned = False
            with trio.move_on_after(_EXIT_SECONDS, shield=True):
                await self.process.wait()

    def close_pipes(self) -> None:
        for pipe in (self.process.stdin, self.process.stdout, self.process.stderr):
            if isinstance(pipe, trio.lowlevel.FdStream):
                pipe.close()


@asynccontextmanager
async def open_child(
    words: Sequence[str],
    *,
    tag: str,
    env: Mapping[str, str],
    cwd: Path | str | None = None,
    stdin: int = PIPE,
    stderr: int = PIPE,
    patience: float = 0,
    spawn: Spawn = trio.lowlevel.open_process,
) -> AsyncIterator[Child]:
    """Start a program. However the block is left, `Child.end` is called, with this `patience`.

    It gets the umask that `env` carries. Raises OSError or ValueError if it cannot be started.
    """
    system.keep_exit_statuses()  # A host program may ignore SIGCHLD at any time.
    umask = umask_of(env)
    env = {name: text for name, text in env.items() if name != UMASK_VARIABLE}
    process = await spawn(
        words,
        stdin=stdin,
        stdout=PIPE,
        stderr=stderr,
        cwd=cwd,
        env={**env, TAG_VARIABLE: tag},
        umask=-1 if umask is None else umask,
        # So it has no terminal: it cannot ask for a password, and a Ctrl-C reaches us alone.
        start_new_session=True,
    )
    child = Child(process, tag)
    try:
        yield child
    finally:
        await child.end(patience)
        child.close_pipes()


class Finished(NamedTuple):
    """What `run_command` gives. `status` is None if the command ran out of time."""

    status: int | None
    stdout: bytes
    stderr: bytes


async def run_command(
    words: Sequence[str],
    *,
    tag: str,
    env: Mapping[str, str],
    seconds: float,
    cwd: Path | None = None,
    stdin: bytes = b"",
    patience: float = 0,
    kept_bytes: int | None = None,
    merge_stderr: bool = False,
    spawn: Spawn = trio.lowlevel.open_process,
    was_alone: Callable[[], bool] | None = None,
) -> Finished:
    """Run a child for at most `seconds`, and collect its output. It raises as `open_child` does.

    With `kept_bytes`, only so much of the end of each output is kept. `was_alone` is asked once
    it has exited, and spares it the sweep by saying that it has never started another process.
    """
    stdout, stderr, status = bytearray(), bytearray(), None
    errors_to = STDOUT if merge_stderr else PIPE
    opening = open_child(words, tag=tag, env=env, cwd=cwd, stderr=errors_to, spawn=spawn)
    async with opening as child, plain_nursery() as pipes:
        process = child.process
        pipes.start_soon(_feed, process.stdin, stdin)
        pipes.start_soon(_collect, process.stdout, stdout, kept_bytes)
        if not merge_stderr:
            pipes.start_soon(_collect, process.stderr, stderr, kept_bytes)
        try:
            with trio.move_on_after(seconds):
                status = await process.wait()
                if was_alone and was_alone():
                    child.release()
        finally:
            await child.end(patience)  # While the pipes are read, so that last words are kept.
        # Whatever escaped the sweep may hold a pipe open for ever.
        pipes.cancel_scope.relative_deadline = _DRAIN_SECONDS
    return Finished(status, bytes(stdout), bytes(stderr))


@enable_ki_protection
async def _feed(pipe: trio.abc.SendStream | None, data: bytes) -> None:
    assert pipe is not None
    async with pipe:
        with suppress(trio.BrokenResourceError):  # It need not read its input.
            await pipe.send_all(data)


@enable_ki_protection
async def _collect(pipe: trio.abc.ReceiveStream | None, into: bytearray, most: int | None) -> None:
    assert pipe is not None
    async with pipe:
        async for data in pipe:
            into += data
            if most is not None:
                del into[:-most]
