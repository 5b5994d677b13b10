"""Makes a worktree whole, from whatever is there. It overwrites no file, and can be repeated.

So one path serves a new session, a checkout that a crash cut short, a folder that was deleted, and
a home that was moved or copied. `git worktree add` is split in two for that: `attach` is quick and
needs the repository to itself, and `fill` runs filters and hooks, which may hang.
"""

import os
import re
import shutil
from collections.abc import Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path

from kandev_trio.protocol.records import Worktree
from kandev_trio.workspace import links, strays, work
from kandev_trio.workspace.git import Git, GitFailed, on_thread, shown
from kandev_trio.workspace.links import UNFINISHED, Links

_INCLUDE_FILE = ".worktreeinclude"
_MOST_WARNINGS = 10
_RUNS_OTHER_CODE = (
    "would run the code in your checkout, not the session's. Make a virtual environment with "
    "--setup, such as `uv sync` or `python3 -m venv .venv && .venv/bin/pip install -e .`"
)
# In UTF-16, or with CR alone between its lines, that file would silently match nothing.
_UNREADABLE = re.compile(rb"\0|\r[^\r\n]")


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
    await on_thread(_share_git_crypt_keys, Path(worktree.repository), found.repository, admin)
    await on_thread(links.tie, folder, admin)
    await on_thread(links.delete, links.staging(worktree))


async def fill(git: Git, worktree: Worktree, admin: Path) -> list[str]:
    """Check out the files that are missing, and run the hook. Returns warnings for the user."""
    folder = Path(worktree.path)
    await on_thread(links.delete, admin / "index.lock")  # Left by a git that was killed here.
    is_empty = await on_thread(os.listdir, folder) == [".git"]
    if is_empty and not await git.text(folder, "diff-index", "--cached", "HEAD", "--"):
        await git.text(folder, "reset", "--hard", "--quiet", "--no-recurse-submodules")
    else:
        missing = await git.raw(folder, "ls-files", "--deleted", "-z")
        await git.raw(folder, "checkout-index", "--index", "-z", "--stdin", stdin=missing)
    # A mirror's `.gitmodules` comes from its machine, and could name any place.
    warnings = [] if worktree.synced else await fill_submodules(git, folder)
    warnings += await _copy_included(git, Path(worktree.repository), folder)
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


def _share_git_crypt_keys(checkout: Path, common: Path, admin: Path) -> None:
    """git-crypt looks in each checkout's own git folder. Through a link, its `lock` covers ours."""
    folders = (links.git_dir_of(checkout), common)
    keys = next((it / "git-crypt" for it in folders if (it / "git-crypt").is_dir()), None)
    if keys and not os.path.lexists(admin / "git-crypt"):
        (admin / "git-crypt").symlink_to(os.path.relpath(keys.resolve(), admin.resolve()))


async def _attach_submodules(git: Git, admin: Path, former: Path, folder: Path) -> None:
    """Each submodule and its repository name each other too, by paths that a move breaks."""
    for repository in await on_thread(links.repositories_in, admin / "modules"):
        setting = ("config", "--file", str(repository / "config"))
        named = await git.text("/", *setting, "--default=", "core.worktree")
        was = Path(os.path.normpath(repository / named))
        if was.is_relative_to(former):
            now = folder / was.relative_to(former)
            if await on_thread((now / ".git").is_file):
                await on_thread(links.point, now, repository)
            await git.text("/", *setting, "core.worktree", str(now))


async def fill_submodules(git: Git, folder: Path) -> list[str]:
    """Check out the submodules that the user has initialized, and warn of the others."""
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


async def with_users_hooks(git: Git, worktree: Worktree, checkout: Path) -> Git:
    """Return a git that runs, in the worktree, the hooks that it would run in the user's checkout.

    A relative `core.hooksPath` may name an ignored folder, as husky's does, which a worktree lacks.
    And if it names a tracked one, the agent's edits there are not to be run.
    """
    asking = ("config", "-z", "--type=path", "--get", "core.hooksPath")
    _, setting = await git.in_git_folders().ask(checkout, *asking)
    is_mirror = worktree.synced is not None
    if len(setting) == 1 and (is_mirror or await on_thread((checkout / setting[0]).exists)):
        return git.with_settings({"core.hooksPath": str(checkout / setting[0])})
    return git


async def _run_hook(git: Git, worktree: Worktree) -> None:
    """Run `post-checkout`, with the arguments that `git worktree add` would give it."""
    if worktree.synced:  # A machine has written a mirror's files.
        return
    folder = Path(worktree.path)
    with suppress(GitFailed):  # The checkout that it was made from may be gone.
        git = await with_users_hooks(git, worktree, Path(worktree.repository))
    head = await git.text(folder, "rev-parse", "HEAD")
    if await git.version() >= (2, 36):
        await git.hook(folder, "post-checkout", "0" * len(head), head, "1")
    else:  # It has no `git hook`. This changes nothing, and runs the hook with HEAD as both ends.
        await git.raw(folder, "checkout", "--quiet", "HEAD")


# The ignored files, such as `.env`, that the user's `.worktreeinclude` names.


async def _copy_included(git: Git, source: Path, folder: Path) -> list[str]:
    """Copy the included files that `folder` lacks, and return warnings for the user."""
    try:
        left_out = await _try_to_copy(git, source, folder)
    except GitFailed as error:
        return [f"the files that {_INCLUDE_FILE} names were not copied; {error}"]
    said = [
        f"{shown(name)}, which {_INCLUDE_FILE} names, was not copied: {why}"
        for name, why in left_out[:_MOST_WARNINGS]
    ]
    if more := left_out[_MOST_WARNINGS:]:
        said.append(f"{len(more)} more of those files were not copied")
    return said


async def included_files(git: Git, source: Path, folder: Path) -> list[str]:
    """List the ignored files in `folder` that the `.worktreeinclude` in `source` names."""
    patterns = source / _INCLUDE_FILE
    if not await on_thread(patterns.is_file):
        return []
    matching = ("ls-files", "-z", "--others", "--ignored", f"--exclude-from={patterns}")
    return await git.ignored(folder, await git.entries(folder, *matching))


async def _try_to_copy(git: Git, source: Path, folder: Path) -> list[tuple[str, str]]:
    """Copy what can be copied, and return the name of each other file with the reason."""
    if not await on_thread((source / _INCLUDE_FILE).is_file):
        return []
    if _UNREADABLE.search(await on_thread((source / _INCLUDE_FILE).read_bytes)):
        raise GitFailed("git cannot read it, so save it as UTF-8 with LF or CRLF line ends")
    names = await included_files(git, source, source)
    environments = await on_thread(_python_environments, source, names)
    names = strays.without(environments, names)
    obstacles = await on_thread(lambda: {name: _obstacle(source, folder, name) for name in names})
    clear = [name for name in names if not obstacles[name]]
    # The worktree's `.gitignore` may be older, and a secret must not become part of the work.
    ignored = set(await git.ignored(folder, clear))
    obstacles |= {name: "the worktree does not ignore it" for name in clear if name not in ignored}
    obstacles |= await on_thread(_copy_files, source, folder, sorted(ignored))
    left_out = dict.fromkeys(environments, f"it {_RUNS_OTHER_CODE}") | obstacles
    return [(name, why) for name, why in left_out.items() if why]


def environment_warnings(source: Path, env: Mapping[str, str]) -> tuple[str, ...]:
    """Warn if the active environment has `source` installed in place, by `pip install -e`."""
    if active := env.get("VIRTUAL_ENV") or env.get("CONDA_PREFIX"):
        for record in Path(active).glob("lib/python*/site-packages/*/direct_url.json"):
            with suppress(OSError):  # That is no reason to refuse a session.
                text = record.read_text(errors="replace")
                if '"editable"' in text and re.search(re.escape(source.as_uri()) + '["/]', text):
                    return (f"the active environment {active} {_RUNS_OTHER_CODE}",)
    return ()


def _python_environments(source: Path, names: list[str]) -> list[str]:
    folders = strays.folders_of(names)
    return strays.outermost(it for it in folders if strays.is_environment(source / it))


def _obstacle(source: Path, folder: Path, name: str) -> str | None:
    """Say why a file must not be copied, or return None. No link may lead out of the worktree."""
    original = source / name
    if any((folder / parent).is_symlink() for parent in Path(name).parents[:-1]):
        return "its folder is a link in the worktree"
    if original.is_symlink():
        is_inside = Path(os.path.realpath(original)).is_relative_to(source.resolve())
        if strays.leads_outside(name, str(original.readlink())) or not is_inside:
            return "it is a link that would lead out of the worktree"
    elif not original.is_file():
        return "it is a repository of its own"
    return None


def _copy_files(source: Path, folder: Path, names: list[str]) -> dict[str, str]:
    """Copy files, each whole or not at all. Return the reason for each one that failed."""
    failed = {}
    draft = folder.with_name(folder.name + ".copying")
    for name in names:
        if not os.path.lexists(folder / name):
            try:
                (folder / name).parent.mkdir(parents=True, exist_ok=True)
                draft.unlink(missing_ok=True)
                shutil.copy2(source / name, draft, follow_symlinks=False)
                draft.rename(folder / name)
            except OSError as error:
                failed[name] = error.strerror or str(error)
    draft.unlink(missing_ok=True)
    return failed
