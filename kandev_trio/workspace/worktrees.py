"""A session's own git worktree and branch, through the git command."""

import os
import re
import secrets
import shutil
from contextlib import suppress
from pathlib import Path

import trio

from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.losses import Loss
from kandev_trio.model.records import Worktree
from kandev_trio.support.commands import run_command
from kandev_trio.support.home import Home

_BRANCH_PREFIX = "kandev-trio/"
# Inherited from a git hook, say, these would point git at another repository.
_LOCATING_VARIABLES = ("GIT_DIR", "GIT_WORK_TREE", "GIT_INDEX_FILE", "GIT_COMMON_DIR")
_GIT_SECONDS = 600
_TERMINATE_SECONDS = 0.25


class GitFailed(InvalidRequest):
    pass


class Worktrees:
    def __init__(self, home: Home) -> None:
        self._folder = home.path / "worktrees"
        self._tag = f"{home.tag}/git"
        self.lock = trio.Lock()
        """Held while one is added or removed: git trips over another that is half made."""

    async def plan(self, cwd: str, session_name: str) -> tuple[Worktree, str]:
        """The worktree to make for a session in `cwd`, and that folder's counterpart in it."""
        try:
            repository = await self._git(cwd, "rev-parse", "--show-toplevel")
        except GitFailed as error:
            raise InvalidRequest(f"a worktree needs a git repository at {cwd}: {error}") from None
        try:
            base = await self._git(cwd, "rev-parse", "--verify", "HEAD^{commit}")
        except GitFailed:
            raise InvalidRequest(f"{repository} has no commit yet; a worktree needs one") from None
        leaf = re.sub(r"[^\w-]+", "-", session_name).strip("-")[:48] or "session"
        taken = await self._git(cwd, "branch", "--list", _BRANCH_PREFIX + leaf)
        if taken or os.path.lexists(self._folder / leaf):
            leaf += f"-{secrets.token_hex(3)}"
        worktree = Worktree(
            path=str(self._folder / leaf),
            branch=_BRANCH_PREFIX + leaf,
            repository=repository,
            origin=cwd,
            base=base,
        )
        inside = await self._git(cwd, "rev-parse", "--show-prefix")
        return worktree, str(self._folder / leaf / inside)

    async def add(self, worktree: Worktree, cwd: str) -> None:
        branch, path, base = worktree.branch, worktree.path, worktree.base
        await self._git(worktree.repository, "worktree", "add", "-q", "-b", branch, path, base)
        try:
            Path(cwd).mkdir(parents=True, exist_ok=True)  # It may hold no tracked file.
        except OSError as error:
            raise InvalidRequest(
                f"{worktree.origin} is no folder at HEAD: {error.strerror}"
            ) from None

    async def remove(self, worktree: Worktree) -> None:
        """Remove whatever is left of it, saved or not."""
        repository = worktree.repository
        with suppress(GitFailed):
            await self._git(repository, "worktree", "remove", "--force", "--force", worktree.path)
        if os.path.lexists(worktree.path):  # Its repository has gone, or disowns it.
            try:
                await trio.to_thread.run_sync(shutil.rmtree, worktree.path, abandon_on_cancel=True)
            except OSError as error:
                raise InvalidRequest(f"cannot remove {worktree.path}: {error}") from None
        with suppress(GitFailed):  # Deleted already, or checked out elsewhere and so still wanted.
            await self._git(repository, "branch", "-D", worktree.branch)

    async def losses(self, worktree: Worktree) -> tuple[Loss, ...]:
        """The work that exists only in this worktree or on its branch."""
        path, tips, found = worktree.path, [f"refs/heads/{worktree.branch}"], []
        try:
            if os.path.lexists(path):
                tips.append(await self._git(path, "rev-parse", "HEAD"))
                status = ("status", "--porcelain", "-z", "-uall", "--no-renames")
                listed = await self._git(path, *status, "--ignore-submodules=none")
                for entry in filter(None, listed.split("\0")):
                    detail = "new" if entry[0] in "?A" else "changed"
                    found.append(Loss(kind="file", name=entry[3:], detail=detail))
                unpushed = 'git log --format="%h $displaypath" HEAD --branches --not --remotes'
                each = ("submodule", "--quiet", "foreach", "--recursive")
                for line in (await self._git(path, *each, unpushed)).splitlines():
                    found.append(Loss(kind="submodule", name=line, detail="not pushed"))
            others = (worktree.base, f"--exclude={_BRANCH_PREFIX}*", "--branches")
            log = ("log", "--format=%H %s", "--ignore-missing", *tips, "--not", *others, "--")
            for line in (await self._git(worktree.repository, *log)).splitlines():
                found.append(Loss(kind="commit", name=line[:12], detail=line.partition(" ")[2]))
        except GitFailed as error:
            found.append(Loss(kind="unknown", name=path, detail=str(error)))
        return tuple(found)

    async def changed_files(self, worktree: Worktree) -> list[str]:
        """What differs from the commit that it began at, whether committed or not."""
        path = worktree.path
        tracked = await self._git(path, "diff", "--name-only", "--no-renames", "-z", worktree.base)
        new = await self._git(path, "ls-files", "--others", "--exclude-standard", "-z")
        return sorted(set(filter(None, (tracked + new).split("\0"))))

    async def _git(self, folder: str, *arguments: str) -> str:
        env = {name: text for name, text in os.environ.items() if name not in _LOCATING_VARIABLES}
        try:
            git = await run_command(
                ["git", "--no-optional-locks", "-C", folder, *arguments],
                tag=f"{self._tag}/{secrets.token_hex(4)}",
                env=env,
                seconds=_GIT_SECONDS,
                patience=_TERMINATE_SECONDS,
            )
        except OSError as error:
            raise GitFailed(f"cannot run git: {error.strerror}") from None
        if git.status != 0:
            problem = git.stderr.decode(errors="replace").strip()[-1000:]
            raise GitFailed(f"git says: {problem or 'it failed or took too long'}")
        return git.stdout.decode(errors="replace").removesuffix("\n")
