"""The mirror: the local worktree of a session whose agent works in a copy on a machine.

`diff`, `merge` and `rm` read it as they read any worktree, also while the machine is off. What
comes from the machine is untrusted: git checks each object, and only the session's branch moves.
"""

import hashlib
import os
import re
import tarfile
from collections.abc import Iterable
from pathlib import Path

from kandev_trio.protocol.operations import RepositoryConfig
from kandev_trio.protocol.records import Snapshot, Worktree
from kandev_trio.workspace import checkout, snapshot, work
from kandev_trio.workspace.git import Git, GitFailed, on_thread

_NO_SUBMODULES = "submodules are not sent to a machine, so their folders are empty there"


class Mirror:
    """Packs a worktree for its copy, and takes the copy's work in. Its methods raise GitFailed."""

    def __init__(self, git: Git, worktree: Worktree) -> None:
        self._git = git
        self._worktree = worktree
        self._folder = Path(worktree.path)
        self._synced = worktree.last_synced

    async def store_name(self) -> str:
        """Name the object store that this copy shares with others on its machine.

        The name is the same for all sessions of one repository, until a shallow one is deepened.
        """
        identity = f"{os.uname().nodename} {self._worktree.git_dir} {await self._read('shallow')}"
        return hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]

    async def take_snapshot(self) -> Snapshot:
        """Take a snapshot of the mirror, with whatever the user has done in it."""
        if not await snapshot.existing(self._git, self._folder, [self._synced.tree]):
            # Git has pruned that tree. If the files are unchanged, this writes it again.
            await snapshot.take(self._git, self._folder)
        return await snapshot.take(self._git, self._folder, self._synced.tree)

    async def pack(self, wanted: Snapshot, known: Iterable[str], file: Path) -> None:
        await snapshot.pack(self._git, self._folder, wanted, known, file)

    async def pack_included(self, file: Path) -> list[str]:
        """Write a tar file of what `.worktreeinclude` names, and return the names."""
        source = Path(self._worktree.repository)
        names = await checkout.included_files(self._git, source, self._folder)
        await on_thread(_write_tar, file, self._folder, names)
        return names

    async def repository_config(self, ignored: Iterable[str]) -> RepositoryConfig:
        """Gather what a copy needs of the repository, beside its objects.

        The files in `ignored` are excluded by name, because the user's global list of ignored files
        is not on the machine.
        """
        git, folder = self._git, self._folder
        patterns = ("/" + re.sub(r"([^\w./-])", r"\\\1", _as_text(name)) for name in ignored)
        identity = {
            key: await git.text(folder, "config", "--default=", key)
            for key in ("user.name", "user.email")
        }
        return RepositoryConfig(
            branch=self._worktree.branch,
            object_format="sha1" if len(self._worktree.base) == 40 else "sha256",
            shallow=await self._read("shallow"),
            exclude="\n".join([await self._read("info/exclude"), *patterns, ""]),
            identity={key: text for key, text in identity.items() if text},
        )

    async def warnings(self) -> list[str]:
        """Tell the user what the copy will lack."""
        return [_NO_SUBMODULES] if await work.submodules(self._git, self._folder) else []

    async def import_work(self, theirs: Snapshot, pack: Path) -> None:
        """Bring the copy's work in. This is refused if it would undo what the user did here."""
        git, folder, branch = self._git, self._folder, f"refs/heads/{self._worktree.branch}"
        if not all(map(snapshot.OBJECT_ID.fullmatch, (theirs.tip, theirs.tree))):
            raise GitFailed("the machine has named no commit")
        if await git.text(folder, "rev-parse", "--symbolic-full-name", "HEAD") != branch:
            raise GitFailed(f"{folder} must have {self._worktree.branch} checked out")
        ours = await self.take_snapshot()
        await snapshot.unpack(git, folder, pack, "--strict")
        # This fails unless the pack has brought every object that the snapshot needs.
        whole = (f"{theirs.tip}^{{commit}}", f"{theirs.tree}^{{tree}}", "--not", self._synced.tip)
        await git.raw(folder, "rev-list", "--quiet", "--objects", *whole, "--")
        moves = theirs.tip not in (self._synced.tip, ours.tip)
        if moves and await work.has_unmerged(git, self._worktree, ours.tip, self._synced.tip):
            raise GitFailed(
                f"there are new commits both there and in {folder}; drop or merge these"
            )
        await snapshot.change_files(git, folder, self._synced.tree, theirs.tree)
        if moves:
            await snapshot.move_branch(git, folder, branch, ours.tip, theirs.tip)

    async def _read(self, name: str) -> str:
        file = await self._git.path(self._folder, name)
        return await on_thread(lambda: file.read_text(errors="replace") if file.exists() else "")


def _as_text(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _write_tar(file: Path, folder: Path, names: Iterable[str]) -> None:
    with tarfile.open(file, "w") as archive:
        for name in names:
            archive.add(folder / name, name, recursive=False)
