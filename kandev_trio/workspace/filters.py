"""Finds the files that a private copy has stored without a filter that the user requires.

A copy has none of the user's filters, so a secret that is written there is not encrypted by
git-crypt. The filters run only in the user's checkout: in a mirror they could be a copy's scripts.
They see a sandbox's files only in a merge's last step, which is about to check those out there.
"""

from pathlib import Path

from kandev_trio.protocol.errors import MergeRefused
from kandev_trio.protocol.merges import MergePlan, listed
from kandev_trio.workspace.git import Git, GitFailed, joined, on_thread, scratch_folder, shown

_REQUIRED = ("config", "-z", "--type=bool", "--get-regexp", r"^filter\..*\.required$")
_CHANGES = ("diff-tree", "--stdin", "-r", "-c", "--root", "--no-renames", "--no-commit-id", "-z")
_UNFILTERED = (
    "these files would be merged without the filter that your repository requires for them, such "
    "as git-crypt's encryption; undo the session's changes to them and make those in your own "
    "checkout, and merge with --squash if the session has committed them:"
)
_UNTRIED = (
    "your repository requires a filter for these files, and that runs on a sandbox's work only as "
    "it lands in a checkout; check {} out, and merge again:"
)


async def of_paths(git: Git, folder: Path, paths: list[str]) -> dict[str, str]:
    """Give each path's `filter` attribute, as the index has it: that is what would be merged."""
    if not paths:
        return {}
    asking = ("check-attr", "--cached", "-z", "--stdin", "filter")
    said = await git.raw(folder, *asking, stdin=joined(paths))
    return dict(zip(paths, said.decode(errors="replace").split("\0")[2::3], strict=True))


async def check(git: Git, mirror: Path, checkout: Path, plan: MergePlan, *, may_run: bool) -> None:
    """Raise MergeRefused if any of a plan's commits has such a file, or if no filter may tell."""
    git = git.in_git_folders()
    _, entries = await git.ask(checkout, *_REQUIRED)
    settings = dict(entry.rsplit("\n", 1) for entry in entries)
    required = {name for name, text in settings.items() if text == "true"}
    required.discard("filter.lfs.required")  # A file in place of its pointer does no harm.
    if not required:
        return
    files = await _new_files(git, mirror, plan.onto, plan.commit)
    names = await of_paths(git, mirror, [path for path, _ in files])
    found = {
        shown(path)
        for path, blob in files
        if f"filter.{names[path]}.required" in required
        if not (may_run and await _is_clean(git, checkout, names[path], path, blob))
    }
    if paths := sorted(found):
        problem = _UNFILTERED if may_run else _UNTRIED.format(plan.into)
        raise MergeRefused(problem + listed(paths), paths=paths)


async def _new_files(git: Git, folder: Path, old: str, new: str) -> set[tuple[str, str]]:
    """Give the path and the blob of each regular file that one of the commits has written."""
    commits = await git.raw(folder, "rev-list", new, "--not", old, "--")
    entries, found = await git.entries(folder, *_CHANGES, stdin=commits), set()
    for change, path in zip(entries[::2], entries[1::2], strict=True):
        # It has a colon for each parent, the parents' modes and ours, their ids and ours, a status.
        parents, fields = change.count(":"), change.split()
        if fields[parents].startswith("100") and fields[-2] not in fields[:-2]:
            found.add((path, fields[-2]))
    return found


async def _is_clean(git: Git, checkout: Path, name: str, path: str, blob: str) -> bool:
    """Whether checking the blob out and adding it again would give the same blob."""
    async with scratch_folder() as scratch:
        # The attribute may be one of the session's changes, which the checkout does not have yet.
        await on_thread((scratch / "attributes").write_text, f"* filter={name}\n")
        settings = {"core.attributesFile": str(scratch / "attributes"), "core.safecrlf": "false"}
        git, file, as_path = git.with_settings(settings), scratch / "file", f"--path={path}"
        try:
            await git.into_file(file, checkout, "cat-file", "--filters", as_path, blob, stdin=b"")
            return await git.text(checkout, "hash-object", as_path, str(file)) == blob
        except GitFailed:
            return False
