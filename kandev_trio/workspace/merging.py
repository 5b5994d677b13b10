"""Merges a worktree's work into the person's branch.

All that can refuse comes first: `plan` makes the commits where no branch points at them, and
changes neither checkout. `land` then only has to move the two branches forward.
"""

import re
from collections.abc import Callable
from contextlib import AbstractContextManager, suppress
from pathlib import Path

import attrs

from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.records import Squash, Worktree
from kandev_trio.workspace import checkout, landing, snapshot, work
from kandev_trio.workspace.git import NO_HOOKS, Git, GitFailed, on_thread
from kandev_trio.workspace.landing import Head

_FALLBACK_IDENTITY = {"name": "kandev-trio", "email": "kandev-trio@localhost"}


@attrs.frozen
class Plan:
    """Where the session's branch and the person's are, and where each is to go."""

    source: Head
    saved: str
    """The session's last commit, once all its files are committed."""
    target: Head
    commit: str | None
    """The person's new commit, or None if their branch has all the work."""
    squash: Squash | None


class Merge:
    """One merge. Its methods raise InvalidRequest, and have then changed nothing."""

    def __init__(self, git: Git, worktree: Worktree, *, squash: bool) -> None:
        self._git = git
        self._worktree = worktree
        self._folder = Path(worktree.path)
        self._squash = squash

    async def plan(self, into: Path, subject: str, message: str | None) -> Plan:
        """`subject` describes the work, for commits that the person gave no `message` for."""
        await self._check_version()
        target = await landing.head_of(self._git, into)
        source = await landing.head_of(self._git, self._folder)
        await self._find_identity(into)
        ours = await self._with_squashed_history(target)
        with snapshot.scratch_folder() as scratch:
            staged = await snapshot.stage_all(self._git, self._folder, scratch)
            await self._check_none_nested(staged)
            saved = await self._draft(staged, source)
            tree = await self._combine(target, ours, saved)  # Before any hook can touch a file.
            if has_unsaved := saved != source.commit:
                await self._hook(staged, "pre-commit")
                files = await snapshot.write_tree(staged, self._folder)
                saved = await self._commit(
                    staged, scratch, files, message or subject, source.commit
                )
                tree = await self._combine(target, ours, saved)

            commit: str | None
            if await work.contains(self._git, into, ours, saved):
                return Plan(source, saved, target, None, None)
            if self._squash and tree == await self._tree_of(target.commit):
                commit = None
            elif self._squash:
                commit = await self._commit(
                    staged, scratch, tree, message or subject, target.commit
                )
            elif (has_unsaved or not message) and await work.contains(self._git, into, saved, ours):
                commit = saved
            else:
                await self._hook(staged, "pre-merge-commit")
                text = message or f"Merge branch '{source.branch}'"
                commit = await self._commit(staged, scratch, tree, text, target.commit, saved)
        squash = Squash(tip=saved, commit=commit or target.commit) if self._squash else None
        return Plan(source, saved, target, commit, squash)

    async def land(self, plan: Plan, shield: Callable[[], AbstractContextManager[object]]) -> None:
        """Move both branches. `shield` protects the clean-up, for as long as it may take."""
        git, target = self._git, plan.target
        for head in (target, plan.source):
            if await landing.head_of(git, head.folder) != head:
                raise InvalidRequest(f"HEAD has moved in {head.folder} meanwhile; merge again")
        if plan.commit is None:
            with shield():
                await self._save(plan)
            return
        await landing.check_way_is_clear(git, target, plan.commit)
        failure, has_landed = GitFailed("git did not move the branch"), False
        try:
            await landing.go_forward(git, target, plan.commit)
        except GitFailed as error:  # A hook may also fail once the branch has moved.
            failure = error
        finally:
            with shield():
                if has_landed := await landing.settle(git, target, plan.commit):
                    await self._save(plan)
        if not has_landed:
            raise failure

    async def _save(self, plan: Plan) -> None:
        if plan.saved != plan.source.commit:
            move = ("update-ref", "-m", "commit: for a merge", "HEAD", plan.saved)
            # The work is merged. At worst it stays uncommitted here as well, which loses nothing.
            with suppress(GitFailed):
                await self._git.raw(self._folder, *NO_HOOKS, *move, plan.source.commit)
                await self._git.raw(self._folder, *NO_HOOKS, "reset", "--quiet")

    async def _combine(self, target: Head, ours: str, theirs: str) -> str:
        """The merged tree."""
        merge = ("merge-tree", "--write-tree", "--name-only", "--no-messages", "-z", ours, theirs)
        is_clean, entries = await self._git.ask(target.folder, *merge)
        if not is_clean:
            raise InvalidRequest(
                f"the work would conflict with {target.branch}; merge {target.branch} into "
                f"{self._folder} and resolve that there, or have the agent do it:"
                + landing.listed(entries[1:])
            )
        await landing.check_way_is_clear(self._git, target, entries[0])
        return entries[0]

    async def _with_squashed_history(self, target: Head) -> str:
        """A stand-in for the person's commit that descends from what was squashed into it.

        Without it, work that goes on after a squash would conflict with its own earlier half.
        """
        tips = await work.squashed(self._git, target.folder, self._worktree, target.commit)
        if not tips:
            return target.commit
        return await self._stand_in(await self._tree_of(target.commit), target.commit, *tips)

    async def _draft(self, staged: Git, source: Head) -> str:
        tree = await snapshot.write_tree(staged, self._folder)
        is_saved = tree == await self._tree_of(source.commit)
        return source.commit if is_saved else await self._stand_in(tree, source.commit)

    async def _stand_in(self, tree: str, *parents: str) -> str:
        return await self._git.text(self._folder, *_commit_tree(tree, parents), "-m", "Stand-in")

    async def _commit(self, staged: Git, scratch: Path, tree: str, text: str, *parents: str) -> str:
        file = scratch / "message"
        await on_thread(file.write_bytes, text.strip().encode() + b"\n")
        await self._hook(staged, "commit-msg", str(file))
        setting = ("config", "--type=bool", "--default=false", "commit.gpgSign")
        sign = ["-S"] if await self._git.text(self._folder, *setting) == "true" else []
        make = (*_commit_tree(tree, parents), *sign, "-F", str(file))
        return await self._git.text(self._folder, *make)

    async def _hook(self, staged: Git, name: str, *arguments: str) -> None:
        if hook := await checkout.find_hook(self._git, self._worktree, name):
            await staged.hook(hook, self._folder, *arguments)

    async def _tree_of(self, commit: str) -> str:
        return await self._git.text(self._folder, "rev-parse", f"{commit}^{{tree}}")

    async def _check_none_nested(self, staged: Git) -> None:
        """Git would commit just a pointer to a repository that goes with the worktree."""
        known = await work.submodules(self._git, self._folder)
        if nested := [n for n in await work.submodules(staged, self._folder) if n not in known]:
            raise InvalidRequest(
                f"these folders in {self._folder} are repositories of their own, so their files "
                "would be left out; delete their .git, or ignore them:" + landing.listed(nested)
            )

    async def _check_version(self) -> None:
        version = await self._git.text("/", "version")
        if tuple(map(int, re.findall(r"\d+", version)[:2])) < (2, 38):
            raise InvalidRequest(f"merge needs git 2.38 or newer, and this is {version}")

    async def _find_identity(self, into: Path) -> None:
        """Where git knows of nobody, as on a fresh server, the commits are in our name."""
        for role in ("AUTHOR", "COMMITTER"):
            try:
                await self._git.text(self._folder, "var", f"GIT_{role}_IDENT")
            except GitFailed:
                for part, fallback in _FALLBACK_IDENTITY.items():
                    known = await self._git.text(into, "config", "--default=", f"user.{part}")
                    variable = {f"GIT_{role}_{part.upper()}": known or fallback}
                    self._git = self._git.with_variables(**variable)


def _commit_tree(tree: str, parents: tuple[str, ...]) -> list[str]:
    links = (word for parent in parents for word in ("-p", parent))
    return ["-c", "i18n.commitEncoding=UTF-8", "commit-tree", tree, *links]
