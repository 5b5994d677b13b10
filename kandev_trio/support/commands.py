"""Runs a command, such as git, a hook or a check, so that it leaves nothing behind."""

from collections.abc import Awaitable, Callable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path
from subprocess import PIPE, STDOUT

import attrs
import psutil
import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.support.sweep import TAG_VARIABLE, sweep
from kandev_trio.support.tasks import plain_nursery

_DRAIN_SECONDS = 0.25
_EXIT_SECONDS = 0.1

Spawn = Callable[..., Awaitable[trio.Process]]


@attrs.frozen
class Finished:
    """`status` is None if the command ran out of time."""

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
) -> Finished:
    """Run it for at most `seconds`, then sweep all that bears `tag`, also if we are cancelled.

    What is left gets SIGTERM and `patience` before SIGKILL. With `kept_bytes`, only so much of the
    end of each output is kept. Raises OSError or ValueError if it cannot be started.
    """
    process = await spawn(
        words,
        stdin=PIPE,
        stdout=PIPE,
        stderr=STDOUT if merge_stderr else PIPE,
        cwd=cwd,
        env={**env, TAG_VARIABLE: tag},
        start_new_session=True,
    )
    stdout, stderr, status = bytearray(), bytearray(), None
    leader = None
    with suppress(psutil.Error, OSError):  # By it the sweep finds those that drop the tag.
        leader = psutil.Process(process.pid)
    async with plain_nursery() as pipes:
        pipes.start_soon(_feed, process.stdin, stdin)
        pipes.start_soon(_collect, process.stdout, stdout, kept_bytes)
        if not merge_stderr:
            pipes.start_soon(_collect, process.stderr, stderr, kept_bytes)
        try:
            with trio.move_on_after(seconds):
                status = await process.wait()
        finally:
            await sweep(tag, leader=leader, patience=patience)
            process.kill()  # In case it has dropped the tag.
            with trio.move_on_after(_EXIT_SECONDS, shield=True):
                await process.wait()
        # Whatever escaped the sweep may hold a pipe open for ever.
        pipes.cancel_scope.relative_deadline = _DRAIN_SECONDS
    return Finished(status, bytes(stdout), bytes(stderr))


def close_pipes(process: trio.Process) -> None:
    """Close all three, without a checkpoint."""
    for pipe in (process.stdin, process.stdout, process.stderr):
        assert isinstance(pipe, trio.lowlevel.FdStream)
        pipe.close()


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
