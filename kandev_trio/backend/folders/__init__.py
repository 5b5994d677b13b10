"""Where a session's files are. `folder_of` gives the right kind of `Folder`:

    Folder                  a plain folder on this machine      `plain`
    |- RemoteFolder         a plain folder on another
    `- WorktreeFolder       a git worktree                      `worktree`
       `- PrivateCopy       a copy, which the worktree mirrors  `private_copy`, with `git_sync`
          |- MachineCopy    on another machine
          `- SandboxedCopy  in a sandbox                        with `sandbox_git`

A turn or a request asks only three things of them: to be prepared, to have work brought back to
where `diff` and `merge` read it, and to be released. Every method can simply be called again.
"""

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.folders.plain import Folder, RemoteFolder
from kandev_trio.backend.folders.private_copy import MachineCopy, SandboxedCopy
from kandev_trio.backend.folders.worktree import WorktreeFolder
from kandev_trio.backend.live_session import LiveSession

__all__ = ["Folder", "SandboxedCopy", "WorktreeFolder", "folder_of"]


def folder_of(boot: Boot, session: LiveSession) -> Folder:
    record = session.state.record
    if record.settings.machine:
        return MachineCopy(boot, session) if record.worktree else RemoteFolder(boot, session)
    if record.settings.sandbox and record.worktree:
        return SandboxedCopy(boot, session)
    return WorktreeFolder(boot, session) if record.worktree else Folder(boot, session)
