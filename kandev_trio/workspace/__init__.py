"""All that touches a session's folder: git worktrees, their copies on machines, and paths.

`worktrees` is the way in. It holds the locks, and follows a home that has moved. Below it:

- `checkout` makes a worktree whole, and `links` reads the files that tie it to its repository.
- `work` reads what a session has done: its diff, its summary, and what a removal would lose.
- `merging` takes that work into the user's branch. Nothing else changes the user's checkout.
- `copies` keeps a session's repository on a machine, and the local worktree that mirrors it.
- `snapshot` turns files into git trees and back, and `git` runs the commands.

`paths` resolves paths that clients and agents name.
"""
