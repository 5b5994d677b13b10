"""The program that does one operation on a sandbox's copy, inside that sandbox.

An agent can make any file in its copy a link, at any moment, and can have git there run any
program. So not only git runs inside, but all of our code that touches the copy. Whatever that is
led to do, the agent could have done itself. The backend trusts its answer no more than a machine's.
"""

import os
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path

import psutil
import trio

from kandev_trio.protocol import codec
from kandev_trio.protocol import operations as ops
from kandev_trio.protocol.agent import TAG_VARIABLE
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.support.tasks import background
from kandev_trio.workspace import committing, hooks, snapshot, trash, work
from kandev_trio.workspace.copies import Copies
from kandev_trio.workspace.git import Git, HookFailed, on_thread

_STALLED_SECONDS = 5
_IDLE_CPU_SECONDS = 0.05


def transfer_path(own: Path, name: str) -> Path:
    """Where a sandbox keeps a transfer file. It is in no subfolder, which could be made a link."""
    return own / "transfer" / Path(name).name


async def _perform(own: Path, operation: object) -> object:
    git = Git(os.environ[TAG_VARIABLE], None)
    copies = Copies(own, partial(transfer_path, own), lists_ignored=False)
    match operation:
        case ops.CommitInCopy():
            folder, quiet = copies.path(operation.copy), git.without_hooks()
            await snapshot.unpack(quiet, folder, transfer_path(own, operation.pack))
            await quiet.raw(folder, "read-tree", "--reset", "-i", operation.staged)
            git = await committing.with_identity(hooks.running(git, operation.hooks), folder)
            await committing.commit(git, folder, operation.order)
            return ops.NoResult()
        case ops.PostCheckout(head=head):
            git, folder = hooks.running(git, operation.hooks), copies.path(operation.copy)
            await git.hook(folder, "post-checkout", "0" * len(head), head, "1")
            return ops.NoResult()
        case ops.GatherUnkept():
            folder = copies.path(operation.copy)
            paths = await work.unkept_files(git.without_hooks(), folder)
            place = await on_thread(trash.put, folder, folder, paths)
            return ops.Gathered(name=place.name if place else None)
    assert isinstance(operation, ops.CopyOperation)
    return await copies.perform(git, operation)


async def _cancel_when_stalled(scope: trio.CancelScope) -> None:
    """Git opens a FIFO as it would a file, and waits for ever. A slow git is at least busy."""
    us, used = psutil.Process(), 0.0
    while True:
        await trio.sleep(_STALLED_SECONDS)
        with suppress(psutil.NoSuchProcess):
            children = us.children(recursive=True)
            before, used = used, sum(sum(each.cpu_times()[:4]) for each in (us, *children))
            are_asleep = all(each.status() == psutil.STATUS_SLEEPING for each in children)
            if are_asleep and used - before < _IDLE_CPU_SECONDS:
                return scope.cancel()


async def _answer(own: str, name: str) -> ops.InsideReply:
    operation = codec.decode(sys.stdin.buffer.read(), ops.OPERATIONS[name])
    runs_hooks = isinstance(operation, ops.CommitInCopy | ops.PostCheckout)
    try:
        async with background() as nursery:
            with trio.CancelScope() as scope:
                if not runs_hooks:  # Those may rightly wait.
                    nursery.start_soon(_cancel_when_stalled, scope)
                return ops.InsideReply(result=codec.to_json(await _perform(Path(own), operation)))
    except InvalidRequest as error:
        hook, text = (error.hook, error.output) if isinstance(error, HookFailed) else (None, error)
        return ops.InsideReply(problem=str(text).encode(errors="replace").decode(), hook=hook)
    return ops.InsideReply(problem="git has stalled in the sandbox, perhaps at a FIFO there")


if __name__ == "__main__":
    sys.stdout.buffer.write(codec.encode(trio.run(_answer, sys.argv[1], sys.argv[2])))
