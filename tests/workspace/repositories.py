"""Writes and reads the repositories that the tests merge in."""

import os
from pathlib import Path

from tests.harness import git


def write(folder, files):
    for name, content in files.items():
        path = Path(folder, name)
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content if isinstance(content, bytes) else content.encode())


def commit(folder, files):
    write(folder, files)
    git(folder, "add", ".")
    git(folder, "commit", "-m", "Change")


def hook(checkout, name, script):
    write(checkout, {f".git/hooks/{name}": f"#!/bin/sh\n{script}\n"})
    (checkout / ".git/hooks" / name).chmod(0o755)


def files_of(folder, *, with_git=False):
    """Each file's content and whether it is executable, or a link's target."""
    return {
        str(path.relative_to(folder)): (
            path.readlink() if path.is_symlink() else (path.read_bytes(), os.access(path, os.X_OK))
        )
        for path in Path(folder).rglob("*")
        if (path.is_symlink() or path.is_file()) and (with_git or ".git" not in path.parts)
    }


def state_of(*folders):
    looks = (("ls-files", "--stage"), ("show-ref", "--head"), ("status", "--porcelain"))
    return [(files_of(each), [git(each, *look) for look in looks]) for each in folders]
