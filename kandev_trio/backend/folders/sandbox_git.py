"""Performs the operations on a sandbox's copy, as a machine's agentctl does on its own.

In the session's folder in our home, `worktrees/NAME` is the copy, and `repositories` has the
objects that it borrows, read-only. Only `workspace.inside` can also write in `transfer`. The copy
is made out here, under another name. From then on nothing out here opens a file in it.
"""

import os
import secrets
import sys
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any, TypeVar

import cattrs

from kandev_trio.backend import sandboxes
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.folders.git_sync import copy_name
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol import codec, limits
from kandev_trio.protocol import operations as ops
from kandev_trio.protocol.agent import UMASK_VARIABLE
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.merges import CommitOrder
from kandev_trio.protocol.records import Worktree
from kandev_trio.protocol.values import evolve
from kandev_trio.session import folder
from kandev_trio.support.processes import run_command
from kandev_trio.workspace import copies, hooks, inside, links, snapshot, targets, work
from kandev_trio.workspace.git import Git, GitFailed, HookFailed, on_thread
from kandev_trio.workspace.history import HistoryCache
from kandev_trio.workspace.mirror import Mirror

R = TypeVar("R")

_SECONDS = 1800
_MOST_ANSWER_BYTES = 32 * limits.MIB
_TERMINATE_SECONDS = 1
# Imports come from our own search path, never from a `HOME` or a folder that an agent can write.
# The program is brief, so collecting garbage, during its imports or at its exit, only slows it.
_RUN_INSIDE = f"""
import gc, runpy, sys
sys.path = sys.argv.pop().split(":")
gc.disable()
runpy.run_module({inside.__name__!r}, run_name="__main__")
gc.freeze()
"""
_LIBRARIES = ":".join([*filter(os.path.isabs, sys.path), str(Path(inside.__file__).parents[2])])


class SandboxGit:
    """A `Performer` for one request or step. Its methods raise InvalidRequest."""

    id = "sandbox"

    def __init__(self, boot: Boot, session: LiveSession, env: Mapping[str, str] | None) -> None:
        record, home = session.state.record, boot.options.home
        self._boot = boot
        self._session = session
        self._env = env
        self._own = sandboxes.folder_for(boot, record)
        self._copies = copies.Copies(self._own, self._transfer_path)
        self.copy = self._copies.path(copy_name(record))
        self._tag = f"{home.tag}/git"
        self._umask = {name: env[name] for name in [UMASK_VARIABLE] if env and name in env}
        self._git = boot.worktrees.git_for(self._worktree, env)
        self._history = HistoryCache(home.histories, Path(self._worktree.git_dir))
        self._history_lock = boot.lock(f"history {self._worktree.git_dir}")
        self._to_lend: str | None = None

    async def call(self, operation: ops.Operation[R]) -> R:
        result: Any = ops.NoResult()
        match operation:
            case ops.WritePiece(file=name):
                await on_thread(copies.write_piece, self._transfer_path(name), operation)
            case ops.ReadPiece(file=name):
                result = await on_thread(copies.read_piece, self._transfer_path(name), operation)
            case ops.DeleteFile(file=name):
                await on_thread(links.delete, self._transfer_path(name))
            case ops.InspectCopy():
                result = await self._inspect()
            case ops.MakeCopy():
                result = await self._make(operation)
            case ops.PackCopy() if not await self.has_copy():
                result = ops.Packed(snapshot=operation.since, only_there=(), has_copy=False)
            case _:
                result = await self._call_inside(operation)
        if isinstance(operation, ops.MakeCopy | ops.UpdateCopy) and operation.target:
            await on_thread((self._own / "target").write_text, operation.target.commit)
        answer: R = result
        return answer

    async def has_copy(self) -> bool:
        """An empty folder is none, and is deleted. Opening a sandbox with no copy makes one."""
        return await on_thread(_exists_unless_empty, self.copy)

    async def is_up_to_date(self) -> bool:
        """Whether an existing copy plainly needs nothing. A full comparison would delay a turn."""
        worktree = self._worktree
        git, mirror, synced = self._git, Path(worktree.path), worktree.last_synced
        if worktree.unfetched or worktree.is_lent or synced.merging:
            return False
        target = targets.HEADS + (worktree.target or "")
        found = await git.ids(mirror, "HEAD", "HEAD^{tree}", "MERGE_HEAD", target)
        if found != [synced.tip, synced.tree, None, await on_thread(self._target_there)]:
            return False
        return not await git.raw(mirror, "status", "--porcelain", "--untracked-files=normal")

    async def make_folder(self, path: Path) -> None:
        """Make the subfolder in which the agent works, which may be untracked or deleted."""
        if not await on_thread(os.path.isdir, path):
            await self._run(["/bin/mkdir", "-p", str(path)])

    async def run_post_checkout(self) -> None:
        git = Git(self._tag, self._env)
        found = await hooks.find(git, await targets.users_checkout(git, self._worktree))
        if found.has_any("post-checkout"):
            self._session.apply(folder.copy_may_change)
            head = self._worktree.last_synced.tip
            settings = await on_thread(found.copy_to, self._own / "hooks", self.copy)
            await self._call_inside(
                ops.PostCheckout(copy=self.copy.name, hooks=settings, head=head)
            )

    async def commit(self, found: hooks.Hooks, order: CommitOrder) -> None:
        """Commit what the mirror has staged. The copy must have its files and its `HEAD`."""
        mirror, name = Path(self._worktree.path), "staged.pack"
        staged = await self._git.text(mirror, "write-tree")
        known = self._worktree.last_synced.objects
        self._session.apply(folder.copy_may_change)
        await snapshot.pack(
            self._git, mirror, (staged, order.like or staged), known, self._own / name
        )
        await on_thread((self._own / name).replace, self._transfer_path(name))
        settings = await on_thread(found.copy_to, self._own / "hooks", self.copy)
        await self._call_inside(
            ops.CommitInCopy(
                copy=self.copy.name, hooks=settings, order=order, staged=staged, pack=name
            )
        )

    async def move_unkept_to_trash(self) -> Path | None:
        trash, place = self._boot.options.home.trash, self.copy
        try:
            if not (name := (await self._call_inside(ops.GatherUnkept(copy=self.copy.name))).name):
                return None
            if name.startswith(self.copy.name) and name.isprintable() and "/" not in name:
                place = self.copy / name  # So no link lies on the way to it.
        except InvalidRequest:  # Nothing tells which files are worth keeping, so all of them are.
            pass
        kept = trash / (place.name if place != self.copy else self._own.name)
        await on_thread(partial(trash.mkdir, 0o700, exist_ok=True))
        await on_thread(place.rename, kept)
        await on_thread(partial(os.utime, kept, follow_symlinks=False))  # Its week begins now.
        return kept

    async def remove(self) -> None:
        """Delete all that the session's sandbox has kept."""
        await on_thread(links.delete, self._own)
        async with self._history_lock:
            await on_thread(self._history.drop_unused)

    async def _inspect(self) -> ops.CopyStatus:
        """Answer from our own note of the copy's target, so that nothing is started inside."""
        if await self.has_copy():
            target = await on_thread(self._target_there)
            return ops.CopyStatus(has_copy=True, commits=(), target=target)
        worktree, tip = self._worktree, None
        if await Mirror(self._git, worktree).is_partial_clone():  # It has no whole history to lend.
            return ops.CopyStatus(has_copy=False, commits=())
        if worktree.target:
            tip = await work.tip_of(self._git, Path(worktree.path), worktree.target)
        self._to_lend = tip or worktree.base
        return ops.CopyStatus(has_copy=False, commits=(self._to_lend,))

    async def _make(self, operation: ops.MakeCopy) -> object:
        """The files may be an agent's, so git gets no filter but LFS, and LFS gets no server."""
        path = (os.environ if self._env is None else self._env).get("PATH", "")
        git = Git(self._tag, {"PATH": path, "GIT_CONFIG_NOSYSTEM": "1", **self._umask})
        git = git.with_safe_path().with_settings({"lfs.url": "file:///dev/null"})
        store = await self._copies.make_object_store(git, operation)
        if self._to_lend:
            async with self._history_lock:
                await self._history.lend(self._git, self._to_lend, store / "objects")
        return await self._copies.perform(git, operation)

    async def _call_inside(self, operation: ops.Operation[R]) -> R:
        name = type(operation).__name__
        words = [sys.executable, "-ISc", _RUN_INSIDE, str(self._own), name, _LIBRARIES]
        said = await self._run(words, codec.encode(operation))
        try:
            answer = codec.decode(said, ops.InsideReply)
            if answer.problem is None:
                return codec.structure(answer.result, operation.result_type())
        except (ValueError, cattrs.BaseValidationError):
            raise GitFailed("the sandbox has given an answer that cannot be read") from None
        raise HookFailed(answer.hook, answer.problem) if answer.hook else GitFailed(answer.problem)

    async def _run(self, words: Sequence[str], stdin: bytes = b"") -> bytes:
        if not await self.has_copy():
            raise GitFailed(f"{self.copy} is gone")
        box = sandboxes.sandbox_of(self._boot, self._session, self._env)
        readable = (*box.readable, str(self._own / "hooks"))
        box = evolve(box, readable=readable, shared=(str(self._own / "transfer"),))
        try:
            async with sandboxes.open_for(self._boot, self._session, box) as sandbox:
                finished = await run_command(
                    words,
                    tag=f"{self._tag}/{secrets.token_hex(4)}",
                    env=self._umask,
                    seconds=_SECONDS,
                    stdin=stdin,
                    patience=_TERMINATE_SECONDS,
                    kept_bytes=_MOST_ANSWER_BYTES,
                    spawn=sandbox.spawn,
                    was_alone=lambda: True,  # The kernel ends all that it has started.
                )
        except OSError as error:
            raise GitFailed(f"cannot run {words[0]} in the sandbox: {error.strerror}") from None
        if finished.status is None:
            raise GitFailed(f"git was stopped in the sandbox after {_SECONDS} s")
        if finished.status:
            said = finished.stderr[-1000:].decode(errors="replace").strip()
            raise GitFailed(f"in the sandbox: {said or f'exit status {finished.status}'}")
        return finished.stdout

    def _target_there(self) -> str | None:
        note = self._own / "target"
        return note.read_text() if note.exists() else None

    def _transfer_path(self, name: str) -> Path:
        return inside.transfer_path(self._own, name)

    @property
    def _worktree(self) -> Worktree:
        return folder.worktree_of(self._session.state.record)


def _exists_unless_empty(folder: Path) -> bool:
    with suppress(OSError):
        folder.rmdir()
    return folder.exists()
