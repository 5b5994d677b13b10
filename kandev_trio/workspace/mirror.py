"""The mirror: the local worktree of a session whose agent works in a private copy.

`diff`, `merge` and `rm` read it as they read any worktree, also while the machine is off. What
comes from the copy is untrusted: git checks each object, only the session's branch moves, and
`distrusting` keeps its files from choosing a program to run here.
"""

import hashlib
import os
import re
import shlex
import tarfile
from collections.abc import Collection, Iterable, Sequence
from functools import partial
from pathlib import Path

from kandev_trio.protocol.errors import MergeRefused
from kandev_trio.protocol.merges import MergePlan, listed
from kandev_trio.protocol.operations import Branch, Packed, Part, RepositoryConfig
from kandev_trio.protocol.records import Snapshot, Worktree
from kandev_trio.workspace import checkout, lfs, snapshot, submodules, targets, work
from kandev_trio.workspace.git import OBJECT_ID, Git, GitFailed, Settings, on_thread, shown

_NO_SUBMODULES = "these submodules are empty in the copy, as they or their commits are not here:"
_NO_CONTENTS = "these LFS files are only pointers in the copy, as their contents are not here:"
_GIT_LFS = re.compile(r"(/\S*/)?git[- ]lfs ")  # A relative path could name a copy's script.
_TEXT_MERGE = "git merge-file --marker-size=%L -L ours -L base -L theirs %A %O %B || exit 1"
# What has come from the copy is a blob already. Anything else is the user's own edit, and must not
# be committed unfiltered: it may be a secret that git-crypt is to encrypt.
_CLEAN_EDITS_ONLY = """
given=$(mktemp) && trap 'rm "$given"' EXIT && cat >"$given" || exit
if git cat-file -e "$(git hash-object --no-filters "$given")"; then cat "$given"; exit; fi
cd {checkout} && ({command}
) <"$given"
"""


def distrusting(git: Git, worktree: Worktree) -> Git:
    """Return a git that runs no filter, merge driver or fsmonitor on what a copy has sent.

    Any of them may be a script in the work tree. So a mirror has its files as git stores them.
    Only a merge uses this with hooks. For a worktree that is no mirror, it is just `git`.
    """
    if not worktree.synced:
        return git
    if worktree.is_sandboxed:  # A preview is made in the repository if the mirror is gone.
        unfiltered = partial(_without_filters, worktree.repository)
        for folder in (worktree.path, worktree.git_dir):
            git = git.replacing_programs(Path(folder), unfiltered)
        return git
    harmless = partial(_harmless_programs, worktree.repository)
    return git.replacing_programs(Path(worktree.path), harmless)


def _without_filters(users_checkout: str, programs: Settings) -> Settings:
    """Nobody edits a sandbox's mirror, since its copy is at hand. So it needs no filter at all."""
    filters = [name for name in programs if name.startswith("filter.")]
    optional = {f"{name.rpartition('.')[0]}.required": "false" for name in filters}
    harmless = _harmless_programs(users_checkout, programs)
    return {**harmless, **dict.fromkeys(filters, ""), **optional}


def _harmless_programs(users_checkout: str, programs: Settings) -> Settings:
    """Replace each program in git's config with one that cannot be a copy's script."""
    instead = {"core.fsmonitor": "false", "submodule.recurse": "false"}
    for name, command in programs.items():
        driver, _, role = name.rpartition(".")
        if role == "event" or command in ("", "true"):
            continue
        if role == "driver":
            instead[name] = _TEXT_MERGE
        elif role == "program":  # It signs the merge, and a relative path would be the agent's.
            is_relative = "/" in command and not command.startswith("~")
            instead[name] = str(Path(users_checkout, command)) if is_relative else command
        elif _GIT_LFS.match(command):  # With this, it asks no server that `.lfsconfig` names.
            instead[name] = f"export GIT_LFS_SKIP_SMUDGE=1; {command}"
        elif role == "process":
            instead |= {name: "", f"{driver}.required": "false"}
        elif role == "smudge":
            instead[name] = "cat"
        else:
            folder = shlex.quote(users_checkout).replace("%", "%%")
            instead[name] = _CLEAN_EDITS_ONLY.format(checkout=folder, command=command)
    return instead


class Mirror:
    """Packs a worktree for its copy, and takes the copy's work in. Its methods raise GitFailed."""

    def __init__(self, git: Git, worktree: Worktree) -> None:
        self._git = git
        self._worktree = worktree
        self._folder = Path(worktree.path)
        self._synced = worktree.last_synced

    async def store_name(self) -> str:
        """Name the object store that this copy shares with others on its machine.

        The name is the same for all sessions of one repository, until a shallow one is deepened,
        or a partial one is made whole.
        """
        shallow = await self._read_git_file("shallow")
        identity = f"{os.uname().nodename} {self._worktree.git_dir} {shallow}"
        identity += " partial" if await self.is_partial_clone() else ""
        return hashlib.sha256(os.fsencode(identity)).hexdigest()[:16]

    async def take_snapshot(self) -> Snapshot:
        """Take a snapshot of the mirror, with whatever the user has done in it."""
        await self._restore_synced_tree()
        return await snapshot.take(self._git, self._folder, self._synced.tree)

    async def target(self) -> Branch | None:
        """Return the session's target, which its agent may want to compare with or to merge."""
        git, folder, name = self._git, self._folder, self._worktree.target
        if name and (commit := await work.tip_of(git, folder, name)):
            are_related, _ = await git.ask(folder, "merge-base", commit, "HEAD")
            return Branch(name=name, commit=commit) if are_related else None
        return None

    async def pack(
        self, wanted: Snapshot, target: Branch | None, known: Sequence[str], file: Path
    ) -> None:
        """Pack for a copy that has `known`. A partial clone sends only the history that it has."""
        git, folder = self._git, self._folder
        needed = (*wanted.objects, target.commit if target else wanted.tip)
        if not await self.is_partial_clone():
            return await snapshot.pack(git, folder, needed, known, file)
        # The copy may have a commit without its files, so those to check out are listed apart.
        # It has checked out the first two of `known`.
        trees, whole = await self._trees(wanted.objects), await self._trees(known[:2])
        objects = await snapshot.list_objects(git, folder, trees, whole, only_present=False)
        objects += await snapshot.list_objects(git, folder, needed, known, only_present=True)
        await snapshot.pack_listed(git, folder, objects, file)

    async def pack_parts(
        self, old: Snapshot | None, new: Snapshot, pack: Path
    ) -> tuple[tuple[Part, ...], list[str]]:
        """Write beside `pack` the LFS contents and submodules that a copy at `old` lacks.

        Also return warnings of those that cannot be sent.
        """
        git, folder, users = self._git, self._folder, await self._users_checkout()
        trees, known = await self._trees(new.objects), await self._trees(old.objects if old else ())
        own, may_download = Path(Part().lfs_in(pack)), self._may_download
        pointers = await lfs.pack_for_copy(git, folder, users, trees, known, own, may_download)
        parts, empty = [Part(has_lfs=await on_thread(own.exists))], []
        sources = await submodules.checked_out(git, users)
        since = old.tree if old else None
        moved = await submodules.moved(git, folder, since, new.tree, sources, may_download)
        for path, commit in moved.items():
            if commit is None:
                empty.append(path)
                continue
            source, part = sources[path], Part(path=path)
            objects = await git.raw(source, "rev-list", "--objects", "--no-walk", commit, "--")
            await snapshot.pack_listed(git, source, objects, Path(part.objects_in(pack)))
            tree, archive = [f"{commit}^{{tree}}"], Path(part.lfs_in(pack))
            lacking = await lfs.pack_for_copy(git, source, source, tree, (), archive, may_download)
            pointers += (f"{path}/{name}" for name in lacking)
            parts.append(Part(path=path, commit=commit, has_lfs=await on_thread(archive.exists)))
        found = {_NO_SUBMODULES: empty, _NO_CONTENTS: pointers}
        return tuple(parts), [what + listed([*map(shown, it)]) for what, it in found.items() if it]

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
        settings = await git.settings(folder, r"^user\.(name|email)$")
        settings["lfs.skipdownloaderrors"] = "true"  # A file that was not sent stays a pointer.
        if await self.is_partial_clone():
            settings |= {"gc.auto": "0", "maintenance.auto": "false"}  # They need all of history.
        return RepositoryConfig(
            branch=self._worktree.branch,
            shallow=await self._read_git_file("shallow"),
            exclude="\n".join([await self._read_git_file("info/exclude"), *patterns, ""]),
            settings={name: _as_text(text) for name, text in settings.items() if text},
        )

    async def repositories_for(self, parts: Sequence[Part]) -> dict[Part, Path]:
        """Say which repository here takes each of a copy's parts. Others are left out."""
        homes = {"": self._folder}
        if any(part.path for part in parts):
            homes |= await submodules.checked_out(self._git, await self._users_checkout())
        by_path = {part.path: part for part in parts if part.path in homes}
        return {part: homes[path] for path, part in by_path.items()}

    async def check_has_contents(self, plan: MergePlan) -> None:
        """Raise MergeRefused if a merge would add a pointer to nothing here."""
        if paths := await lfs.without_contents(self._git, self._folder, plan.onto, plan.tree):
            problem = "these LFS files have damaged pointers, or contents that have not come back"
            raise MergeRefused(f"{problem}:{listed(paths)}", paths=paths)

    async def import_work(self, packed: Packed, pack: Path) -> None:
        """Bring the copy's work in. This is refused if it would undo what the user did here."""
        if packed.snapshot != self._synced:
            for part, home in (await self.repositories_for(packed.parts)).items():
                if part.commit:
                    await submodules.take_in(self._git, home, part, pack)
                if part.has_lfs:
                    await lfs.unpack_from_copy(self._git, home, Path(part.lfs_in(pack)))
            await self._import(packed.snapshot, pack)
        await snapshot.track(self._git, self._folder, packed.snapshot, packed.added)

    async def added(self) -> str:
        return await snapshot.added(self._git, self._folder)

    async def _import(self, theirs: Snapshot, pack: Path) -> None:
        git, folder, branch = self._git, self._folder, targets.HEADS + self._worktree.branch
        commits = (theirs.tip, theirs.merging or theirs.tip)
        if not all(map(OBJECT_ID.fullmatch, (*commits, theirs.tree))):
            raise GitFailed("the machine has named no commit")
        said = await git.text(folder, "rev-parse", "HEAD", "--symbolic-full-name", "HEAD")
        ours, _, checked_out = said.partition("\n")
        if checked_out != branch:
            raise GitFailed(f"{folder} must have {self._worktree.branch} checked out")
        await self._restore_synced_tree()
        await snapshot.unpack(git, folder, pack, "--strict")
        # This fails unless the pack has brought every object that the snapshot needs.
        whole = (*(f"{each}^{{commit}}" for each in commits), f"{theirs.tree}^{{tree}}")
        await git.raw(
            folder, "rev-list", "--quiet", "--objects", *whole, "--not", self._synced.tip, "--"
        )
        moves = theirs.tip not in (self._synced.tip, ours)
        if moves and await work.has_unmerged(git, self._worktree, ours, self._synced.tip):
            raise GitFailed(
                f"there are new commits both there and in {folder}; drop or merge these"
            )
        await snapshot.change(git, folder, self._synced, theirs, ours if moves else None)

    async def _restore_synced_tree(self) -> None:
        """Git may have pruned that tree. If the files are unchanged, this writes it again."""
        if not await snapshot.existing(self._git, self._folder, [self._synced.tree]):
            await snapshot.take(self._git, self._folder)

    async def is_partial_clone(self) -> bool:
        marks = r"^(extensions\.partialclone|remote\..*\.promisor)$"
        return any(it != "false" for it in (await self._git.settings(self._folder, marks)).values())

    async def _may_download(self, ids: Collection[str]) -> Collection[str]:
        """Keep the pointers and submodule commits for which the user's remotes may be asked.

        A sandbox must not have them asked for what it has named itself.
        """
        git, folder, worktree = self._git, self._folder, self._worktree
        if not (worktree.is_sandboxed and ids):
            return ids
        users = [target.commit] if (target := await self.target()) else []
        if await work.is_users(git, folder, worktree.base):
            users.append(worktree.base)
        listings = [await git.entries(folder, "ls-tree", "-r", "-z", each) for each in users]
        return {entry.split()[2] for listing in listings for entry in listing}.intersection(ids)

    async def _trees(self, ids: Iterable[str]) -> list[str]:
        names = (f"{each}^{{tree}}" for each in ids if OBJECT_ID.fullmatch(each))
        return list(filter(None, await self._git.ids(self._folder, *names)))

    async def _users_checkout(self) -> Path:
        return await targets.users_checkout(self._git.in_git_folders(), self._worktree)

    async def _read_git_file(self, name: str) -> str:
        file = await self._git.path(self._folder, name)
        return await on_thread(lambda: file.read_text(errors="replace") if file.exists() else "")


def _as_text(name: str) -> str:
    return os.fsencode(name).decode(errors="replace")


def _write_tar(file: Path, folder: Path, names: Iterable[str]) -> None:
    with tarfile.open(file, "w") as archive:
        for name in names:
            archive.add(folder / name, name, recursive=False)
