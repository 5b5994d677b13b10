"""Finds the user's hooks, and copies them for a sandbox, which cannot see their checkout."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path

import attrs

from kandev_trio.workspace import links
from kandev_trio.workspace.git import Git, on_thread

OF_A_COMMIT = ("pre-merge-commit", "pre-commit", "prepare-commit-msg", "commit-msg", "post-commit")


@attrs.frozen
class Hooks:
    """The hooks that git would run in `checkout`: those in `folder`, and those in its config."""

    checkout: Path
    folder: Path
    files: tuple[Path, ...]
    settings: tuple[str, ...]
    """Each is a name, a newline and a value. A name may come more than once."""

    def has_any(self, *events: str) -> bool:
        settings = (each.partition("\n") for each in self.settings)
        configured = {text for name, _, text in settings if name.endswith(".event")}
        return not configured.union(file.name for file in self.files).isdisjoint(events)

    def copy_to(self, root: Path, work: Path) -> tuple[str, ...]:
        """Copy them below `root`, and return the settings by which git runs those. It blocks.

        Hooks often find the project's scripts from their own path. So `root` is laid out as the
        checkout is, and its other entries are links into the sandbox's folder, `work`.
        """
        # husky's hooks are in `_`, and run the user's own from the folder above.
        top = self.folder.parent if self.folder.name == "_" else self.folder
        way = top.relative_to(self.checkout) if top.is_relative_to(self.checkout) else "hooks"
        folder = root / way / self.folder.relative_to(top)
        links.delete(root)
        folder.mkdir(parents=True)
        if self.files and not self.checkout.is_relative_to(top):
            shutil.copytree(top, root / way, symlinks=True, dirs_exist_ok=True)
        for file in self.files:  # Git would silently skip a link that leads nowhere inside.
            (folder / file.name).unlink(missing_ok=True)
            shutil.copy(file, folder)
        for entry in work.iterdir():
            if not os.path.lexists(root / entry.name):
                (root / entry.name).symlink_to(entry)
        return (*self.settings, f"core.hooksPath\n{folder}")


async def find(git: Git, checkout: Path) -> Hooks:
    """Read which hooks there are. `git` must be one that would run them."""
    git = git.in_git_folders()
    _, settings = await git.ask(checkout, "config", "-z", "--get-regexp", r"^hook\.")
    named = await git.path(checkout, "hooks")

    def read() -> Hooks:
        folder = Path(os.path.realpath(named))
        files = (each for each in folder.glob("*") if each.is_file() and os.access(each, os.X_OK))
        return Hooks(checkout.resolve(), folder, tuple(files), tuple(settings))

    return await on_thread(read)


def running(git: Git, settings: Iterable[str]) -> Git:
    """Return a git that runs the hooks which `Hooks.copy_to` has copied."""
    for name, has_value, text in (each.partition("\n") for each in settings):
        git = git.with_settings({name: text if has_value else "true"})
    return git
