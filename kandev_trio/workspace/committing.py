"""Makes a merge's commits as the user would: in their name, and with their hooks.

The target's next commit is made by a real `git commit` on top of the target. So hooks run as git
runs them, on the merged files, and see as staged all that would land, whoever committed it and how.
"""

from collections.abc import Awaitable, Callable
from pathlib import Path

import attrs

from kandev_trio.protocol.merges import CommitOrder
from kandev_trio.protocol.values import evolve
from kandev_trio.workspace import preview, snapshot, targets
from kandev_trio.workspace.git import Git, GitFailed, to_the_end
from kandev_trio.workspace.targets import Head

_COMMIT = ("-c", "i18n.commitEncoding=UTF-8", "commit", "--quiet", "--allow-empty")


@attrs.frozen
class Committer:
    """Commits what is staged in `folder`. Its methods raise GitFailed, or HookFailed."""

    git: Git
    _folder: Path
    _inside: Callable[[CommitOrder], Awaitable[None]] | None = None
    """Runs the hooks instead, by committing in a sandbox's copy. It brings that commit back."""

    async def commit(self, order: CommitOrder) -> Head:
        git, folder = self.git, self._folder
        if self._inside:
            before = await targets.read_head(git, folder)
            await self._inside(order)
            # A sandbox decides only the files and the message. The parents are ours to name, and
            # the key that signs is out here.
            made = await git.text(folder, "rev-parse", "HEAD")
            await move_head(git, folder, before.git_dir, before.commit, before.merging)
            order = evolve(order, like=made)
        await commit(git, folder, order)
        return await targets.read_head(git, folder)

    async def commit_on(self, onto: str, tip: Head, message: str, *, keeps_commits: bool) -> Head:
        """Commit as a child of `onto`, and with `keeps_commits` of the session's `tip` as well."""
        await move_head(
            self.git, self._folder, tip.git_dir, onto, tip.commit if keeps_commits else None
        )
        is_merge = keeps_commits or onto not in (tip.commit, *tip.parents[:1])
        return await self.commit(CommitOrder(message=message, is_merge=is_merge))

    async def commit_again(self, tip: Head) -> Head:
        """Put a commit before the hooks. It keeps its id unless they change something."""
        git, folder, (first, *others) = self.git, self._folder, tip.parents
        await move_head(git, folder, tip.git_dir, first, *others)
        made = await self.commit(CommitOrder(like=tip.commit, is_merge=bool(others)))
        contents = ("log", "--no-walk=unsorted", "--no-show-signature", "-z", "--format=%T%B")
        if len(set(await git.entries(folder, *contents, made.commit, tip.commit))) > 1:
            return made
        await move_head(git, folder, tip.git_dir, tip.commit)
        return tip


async def commit(git: Git, folder: Path, order: CommitOrder) -> None:
    """Commit what is staged, with whatever hooks `git` has."""
    if order.is_merge:
        try:
            await git.hook(folder, "pre-merge-commit")
        except GitFailed:
            await preview.check_version(git)
            raise
    how = ["--cleanup=whitespace", "--file=-"]
    if order.like:
        how = ["--cleanup=verbatim", f"--reuse-message={order.like}"]
        if order.message:
            how.append("--reset-author")
    await git.raw(folder, *_COMMIT, *how, stdin=order.message.encode())


async def move_head(
    git: Git, folder: Path, git_dir: Path, commit: str, merging: str | None = None
) -> None:
    """Move the branch that is checked out, and no file."""
    await git.without_hooks().raw(folder, "update-ref", "-m", "reset: to merge", "HEAD", commit)
    await to_the_end(snapshot.set_merge_head, git_dir, merging)


async def with_identity(git: Git, folder: Path) -> Git:
    """Return a git that commits in our name, if it knows of nobody else."""
    known = await git.settings(folder, r"^user\.(name|email)$")
    for role in ("AUTHOR", "COMMITTER") if len(known) < 2 else ():
        try:
            await git.raw(folder, "var", f"GIT_{role}_IDENT")
        except GitFailed:
            for part, ours in preview.OUR_IDENTITY.items():
                theirs = known.get(f"user.{part.lower()}")
                git = git.with_variables(**{f"GIT_{role}_{part}": theirs or ours})
    return git
