"""Makes a worktree whole, from whatever is there. It overwrites no file, and can be repeated.

So one path serves a new session, a checkout that a crash cut short, a folder that was deleted, and
a home that was moved or copied. `git worktree add` is split in two for that: `attach` is quick and
needs the repository to itself, and `fill` runs filters and hooks, which may hang.
"""

import os
import shutil
from contextlib import suppress
from functools import partial
from pathlib import Path

from kandev_trio.protocol.records import Worktree
from kandev_trio.workspace import included, links, work
from kandev_trio.workspace.git import Git, GitFailed, on_thread, shown
from kandev_trio.workspace.links import UNFINISHED, Links


async def attach(git: Git, worktree: Worktree, found: Links) -> None:
    """Give the folder an admin folder and an index of its own."""
    folder = Path(worktree.path)
    admin = found.admin or await _register(git, worktree, found)
    if not found.has_folder or found.is_unfinished:
        await on_thread((admin / UNFINISHED).touch)
    if not await on_thread((admin / "index").exists):
        await on_thread(links.delete, admin / "index.lock")
        await git.text(admin, "read-tree", "HEAD")
    source = found.named or admin
    if source != admin and await on_thread((source / "modules").is_dir):
        copy = partial(shutil.copytree, symlinks=True, dirs_exist_ok=True)
        await on_thread(copy, source / "modules", admin / "modules")
    if former := await on_thread(links.folder_of, source):
        await _attach_submodules(git, admin, former, folder)
    await on_thread(links.tie, folder, admin)
    await on_thread(links.delete, links.staging(worktree))


async def fill(git: Git, worktree: Worktree, admin: Path) -> list[str]:
    """Check out the files that are missing, and run the hook. Returns warnings for the person."""
    folder = Path(worktree.path)
    await on_thread(links.delete, admin / "index.lock")  # Left by a git that was killed here.
    is_empty = await on_thread(os.listdir, folder) == [".git"]
    if is_empty and not await git.text(folder, "diff-index", "--cached", "HEAD", "--"):
        await git.text(folder, "reset", "--hard", "--quiet", "--no-recurse-submodules")
    else:
        missing = await git.raw(folder, "ls-files", "--deleted", "-z")
        await git.raw(folder, "checkout-index", "--index", "-z", "--stdin", stdin=missing)
    # A mirror's `.gitmodules` comes from its machine, and could name any place.
    warnings = [] if worktree.synced else await _fill_submodules(git, folder)
    warnings += await included.copy(git, Path(worktree.repository), folder)
    try:
        await _run_hook(git, worktree)
    except GitFailed as error:
        warnings.append(f"the worktree is checked out, but {error}")
    await on_thread(links.delete, admin / UNFINISHED)
    return warnings


async def _register(git: Git, worktree: Worktree, found: Links) -> Path:
    """Have git make an admin folder, and the branch if there is none."""
    place = links.staging(worktree) if found.has_folder else Path(worktree.path)
    if await work.tip_of(git, found.repository, worktree.branch):
        how = [str(place), worktree.branch]
    else:
        original = worktree.copied_from
        start = original and await work.tip_of(git, found.repository, original)
        how = ["-b", worktree.branch, str(place), start or worktree.base]
    await git.text(found.repository, "worktree", "add", "--quiet", "--no-checkout", *how)
    return Path(await git.text(place, "rev-parse", "--absolute-git-dir"))


async def _attach_submodules(git: Git, admin: Path, former: Path, folder: Path) -> None:
    """Each submodule and its repository name each other too, by paths that a move breaks."""
    for repository in await on_thread(links.submodule_repositories, admin):
        setting = ("config", "--file", str(repository / "config"))
        named = await git.text("/", *setting, "--default=", "core.worktree")
        was = Path(os.path.normpath(repository / named))
        if was.is_relative_to(former):
            now = folder / was.relative_to(former)
            if await on_thread((now / ".git").is_file):
                await on_thread(links.point, now, repository)
            await git.text("/", *setting, "core.worktree", str(now))


async def _fill_submodules(git: Git, folder: Path) -> list[str]:
    """Without `--init`, git takes those that the person has checked out themselves."""
    submodules = await work.submodules(git, folder)
    if not submodules:
        return []
    try:
        await git.text(folder, "submodule", "--quiet", "update", "--checkout")
        nested = "git submodule --quiet update --init --recursive --checkout"
        await git.text(folder, "submodule", "--quiet", "foreach", nested)
    except GitFailed as error:
        return [f"a submodule could not be checked out in the worktree; {error}"]
    return [
        f"the submodule {shown(name)} is empty in the worktree, as it is not initialized"
        for name in submodules
        if not await on_thread((folder / name / ".git").exists)
    ]


async def find_hook(git: Git, worktree: Worktree, name: str) -> Path | None:
    """The person's hook of this name, if they have one."""
    hook = await git.path(Path(worktree.path), f"hooks/{name}")
    # A relative `core.hooksPath` may name an ignored folder, which only the person's checkout has.
    with suppress(GitFailed):
        hook = await git.path(Path(worktree.repository), f"hooks/{name}")
    return hook if await on_thread(os.access, hook, os.X_OK) else None


async def _run_hook(git: Git, worktree: Worktree) -> None:
    """With the arguments that `git worktree add` gives it."""
    if hook := await find_hook(git, worktree, "post-checkout"):
        head = await git.text(worktree.path, "rev-parse", "HEAD")
        await git.hook(hook, Path(worktree.path), "0" * len(head), head, "1")
