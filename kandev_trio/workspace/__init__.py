"""All that touches a session's folder: git and path checks.

`worktrees` is the way in. Below it, `checkout` makes a worktree whole, `work` reads what is in it,
`links` knows the files that tie it to its repository, and `git` runs the commands. `included`
copies ignored files in. `patch` and `merging` take the work out, both from a `snapshot`, and only
`landing` changes the person's checkout. `relocation` is for a home that has been moved or copied.
A session on another machine has one of the `copies` there, and a `mirror` here.

It may import `support` and `model`.
"""
