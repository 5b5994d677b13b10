"""Tells whether two folders are of one git repository."""

import os
from contextlib import suppress
from subprocess import DEVNULL, CalledProcessError

import trio

from kandev_trio.protocol.errors import InvalidRequest

_PATIENCE_SECONDS = 10
# Git sets these for its hooks, and they would give every folder the same answer.
_OVERRIDES = ("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE")


async def repository_of(folder: str) -> trio.Path | None:
    """What all subfolders and worktrees of a repository share. None if git knows of none."""
    command = ("git", "-C", folder, "rev-parse", "--git-common-dir")
    env = {name: text for name, text in os.environ.items() if name not in _OVERRIDES}
    with trio.move_on_after(_PATIENCE_SECONDS) as waiting, suppress(OSError, CalledProcessError):
        found = await trio.run_process(command, capture_stdout=True, stderr=DEVNULL, env=env)
        return await trio.Path(folder, os.fsdecode(found.stdout.removesuffix(b"\n"))).resolve()
    if waiting.cancelled_caught:
        raise InvalidRequest(f"git has not answered about {folder} in {_PATIENCE_SECONDS} s")
    return None
