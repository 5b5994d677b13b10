"""All that touches a session's folder: git worktrees, their private copies, and paths.

`worktrees` is the way in. It holds the locks, and follows a home that has moved. Below it:

- `checkout` makes a worktree whole, and `links` reads the files that tie it to its repository.
- `work` sums up what a session has done, and what a removal would lose; `trash` keeps the rest.
- `preview` works out what a merge would do to the branch that `targets` finds. `diffs` shows that.
- `merging` does it in the session's folder, with `committing`. `protected` guards some files.
- `landing` then moves the target, with a `swap` of files. Nothing else changes the user's checkout.
- `copies` keeps a session's private copy, and `mirror` the worktree that follows it.
  `lfs` and `submodules` carry what no pack of that repository holds.
  `filters` finds what a copy has stored without the user's filters.
- `inside` runs `copies` in a sandbox, which is lent a `history` and the user's `hooks`.
- `snapshot` turns files into git trees and back, without the `strays`. `git` runs the commands.

`paths` resolves paths that clients and agents name.
"""
