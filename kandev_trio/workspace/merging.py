"""One merge, in the steps between which its caller runs the check.

    prepare -> [before_check -> undo_writes] -> land -> settle -> forget

`prepare` leaves the result in the session's folder, where its dependencies are installed.

Before a step changes anything, it stores an `Intent` beside the folder. However the merge ends, by
a refusal, a cancel or a crash, `settle` reads that and does the same: it keeps all if the target
has moved, and otherwise puts everything back.
"""

import os
import shutil
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path

from kandev_trio.protocol import codec
from kandev_trio.protocol.errors import MergeRefused
from kandev_trio.protocol.merges import CommitOrder, MergeOrder, MergePlan, Refusal, listed
from kandev_trio.protocol.records import CopyState, Worktree
from kandev_trio.protocol.values import evolve, value
from kandev_trio.support.files import replace_privately
from kandev_trio.workspace import (
    checkout,
    committing,
    diffs,
    filters,
    hooks,
    landing,
    links,
    preview,
    protected,
    snapshot,
    strays,
    swap,
    targets,
    trash,
    work,
)
from kandev_trio.workspace.committing import Committer
from kandev_trio.workspace.diffs import ABSENT, LINK, SUBMODULE, Changes
from kandev_trio.workspace.git import (
    Git,
    joined,
    narrowed_to,
    on_thread,
    scratch_folder,
    shown,
    to_the_end,
)
from kandev_trio.workspace.preview import Preview
from kandev_trio.workspace.snapshot import QUIETLY, Staged
from kandev_trio.workspace.targets import HEADS, Head

SUFFIX = ".merge"
"""A worktree's path with this added is the folder of its `Intent`."""

InSandbox = Callable[[hooks.Hooks, CommitOrder], Awaitable[None]]
"""Commits with these hooks in a sandbox's copy what its mirror has staged, and brings that back."""

_NO_POST_MERGE = "the post-merge hook was not run, since it would run outside the sandbox"
# Each `--no` overrides a setting of the user's.
_OPEN = ("merge", "--no-commit", "--no-ff", "--no-squash", "--no-autostash")


@value
class Intent:
    """What a merge has begun to change, and how the session's folder stood before."""

    branch: str
    commit: str
    merging: str | None
    files: str
    """The tree of its files."""
    merged: str
    """The tree that they are being changed to."""
    onto: str
    left_out: tuple[str, ...] = ()
    plan: MergePlan | None = None
    is_being_checked: bool = False
    is_landing: bool = False
    checkout: str | None = None
    """The checkout that has the target, as it lands."""


class Merge:
    """A session's merge. It holds no state of its own, so another boot can go on with a new one.

    Its methods raise MergeRefused, GitFailed or Overtaken, after which `settle` is due.
    """

    def __init__(self, git: Git, worktree: Worktree, inside: InSandbox | None = None) -> None:
        self._with_hooks = git
        self._git = git.without_hooks() if worktree.is_sandboxed else git
        self._inside = inside
        self._quiet = git.without_hooks()
        self._worktree = worktree
        self._folder = Path(worktree.path)
        self._place = Path(worktree.path + SUFFIX)

    async def prepare(self, into: str, order: MergeOrder, subject: str) -> MergePlan:
        """Bring the target in, and make its next commit. `subject` is the default message."""
        git, folder, message = self._git, self._folder, order.message or subject
        users = await targets.users_checkout(git, self._worktree)
        head = tip = await self._read_head(into)
        async with scratch_folder() as scratch:
            staged, seen = await self._preview(head, into, scratch)
            _check(seen, into, order)
            changes, size = await diffs.measure(git, folder, seen.onto, seen.tree)
            await self._check_submodules_are_declared(seen.tree, changes)
            measured = seen.tree
            has_commits = seen.base != head.commit or head.merging is not None
            keeps_commits = has_commits and not order.squash
            has_work = bool(changes) or keeps_commits
            # So that no hook and no check runs for a merge that could not land anyway.
            if there := await targets.checkout_with(git, users, into) if has_work else None:
                await landing.check_way_is_clear(git, there, into, seen.onto, changes)
            intent = await self._begin(head, staged, seen)

        # 1. Where the session's commits are kept, what is uncommitted becomes the last of them.
        committer = await self._committer(users)
        if keeps_commits and (head.merging or staged.tree != head.tree):
            tip = await committer.commit(CommitOrder(message=message))
            seen = await preview.of_files(git, folder, self._worktree, tip, tip.tree, seen.onto)
            intent = await self._store(evolve(intent, files=tip.tree, merged=seen.tree))
            _check(seen, into, order)

        # 2. The folder gets the merged files, and the target's next commit is made of them.
        warnings = await self._change_files(seen)
        commit, tree = seen.onto, seen.tree
        if has_work:
            is_reworded = bool(order.message) and tip is head
            if keeps_commits and _could_follow(tip, seen.onto) and not is_reworded:
                made = await committer.commit_again(tip)
            else:
                made = await committer.commit_on(
                    seen.onto, tip, message, keeps_commits=keeps_commits
                )
            commit, tree = made.commit, made.tree
            _check_expected(tree, order)
        if tree != measured:  # A hook has changed what lands.
            changes, size = await diffs.measure(git, folder, seen.onto, tree)

        # 3. Until a squash has landed, the session keeps its commits. Any other branch always does.
        own, is_own_branch = commit, head.branch == self._worktree.branch
        if has_commits and order.squash and (has_work or not is_own_branch):
            parents = (head.commit, seen.to_bring_in if is_own_branch else commit)
            own = await preview.commit_tree(git, folder, tree, *parents, message=message)
        if own != commit or not has_work:
            await committing.move_head(git, folder, head.git_dir, own)

        warnings += await self._warn_of_strays(staged.left_out, changes)
        if there and await self._skips_post_merge(there):
            warnings.append(_NO_POST_MERGE)
        plan = MergePlan(
            into=into,
            onto=seen.onto,
            commit=commit,
            tree=tree,
            head=own,
            size=size,
            warnings=tuple(warnings),
        )
        await self._store(evolve(intent, merged=tree, plan=plan))
        return plan

    async def breaches(self, patterns: Sequence[str], plan: MergePlan) -> list[str]:
        """List the protected files that the plan changes, or that its check would see changed."""
        return await protected.breaches(self._git, self._folder, patterns, plan.onto, plan.tree)

    async def overlooked(self) -> list[str]:
        """List the edited files that no commit would hold, here or in the private copy."""
        here = await protected.overlooked(self._git, self._folder)
        return [*here, *self._worktree.copy_state.overlooked]

    async def is_outdated(self, plan: MergePlan) -> bool:
        return await work.tip_of(self._git, self._folder, plan.into) != plan.onto

    async def before_check(self) -> None:
        """Make the files exactly the planned tree, whatever a hook has left lying about."""
        intent = await self._intent()
        await self._restore(intent, None)
        # What is still untracked is the session's own, even if the check touches it.
        untracked = await self._quiet.entries(self._folder, *snapshot.UNTRACKED)
        left_out = (*intent.left_out, *map(shown, strays.without(intent.left_out, untracked)))
        await self._store(evolve(intent, left_out=left_out, is_being_checked=True))

    async def undo_writes(self) -> None:
        """Undo what the check has written, outside the ignored paths."""
        intent = await self._intent()
        if intent.is_being_checked:
            await self._restore(intent, None)
            await self._store(evolve(intent, is_being_checked=False))

    async def land(self) -> Path | None:
        """Move the target, and return the checkout that has it."""
        intent = await self._intent()
        plan = intent.plan
        assert plan is not None
        users = await targets.users_checkout(self._git, self._worktree)
        there = await targets.checkout_with(self._git, users, plan.into)
        if self._worktree.synced:
            may_run = there is not None or not self._worktree.is_sandboxed
            await filters.check(self._quiet, self._folder, there or users, plan, may_run=may_run)
        await self._store(evolve(intent, is_landing=True, checkout=str(there) if there else None))
        also = ""
        if plan.head != plan.commit and intent.branch == self._worktree.branch:
            also = f"update {HEADS}{intent.branch} {plan.commit} {plan.head}\n"
        if plan.commit != plan.onto:
            await landing.land(self._git, users, there, plan, also)
        return there

    async def after_landing(self, there: Path) -> None:
        # A hook, or the filter that a refresh runs, could now be a script that an agent wrote.
        if not self._worktree.is_sandboxed:
            await landing.after_landing(self._git, there)

    async def settle(self, trash_folder: Path | None = None) -> Intent | None:
        """Return the intent if the target has moved, or else undo all that the merge has done.

        Give `trash_folder` if a person may have worked in the folder since. What cannot be told
        from the check's writes then goes there.
        """
        intent = await on_thread(self._read_intent)
        if intent and intent.plan and intent.is_landing:
            there = Path(intent.checkout) if intent.checkout else None
            repository = Path(self._worktree.git_dir)
            if await landing.settle(self._git.in_git_folders(), repository, there, intent.plan):
                return intent
        has_folder = await on_thread((self._folder / ".git").exists)
        if intent and has_folder:
            head = await targets.read_head(self._git, self._folder)
            await on_thread(links.delete, head.git_dir / "index.lock")  # Of a git that we killed.
            if trash_folder is None or _is_as_left(head, intent):
                if intent.is_being_checked:
                    await self._restore(intent, trash_folder)
                    await self._store(evolve(intent, is_being_checked=False))
                await self._rewind(head.git_dir, intent)
        await self.forget()
        return None

    async def forget(self) -> None:
        """Keep the folder as it is now."""
        await on_thread(self._delete_intent)

    async def is_unsettled(self) -> bool:
        return await on_thread(self._place.exists)

    # For an agent that is to fix the work.

    async def open(self, into: str, message: str) -> None:
        """Commit the work, and begin a `git merge` of the target that the agent can finish."""
        head = await self._read_head(into)
        async with scratch_folder() as scratch:
            staged, seen = await self._preview(head, into, scratch)
            if seen.has_unresolved or seen.base == seen.to_bring_in:
                return
            await self._begin(head, staged, seen)
        committer = await self._committer(await targets.users_checkout(self._git, self._worktree))
        git = committer.git
        if head.merging or staged.tree != head.tree:
            await committer.commit(CommitOrder(message=message))
        theirs = HEADS + into if seen.to_bring_in == seen.onto else seen.to_bring_in
        carefully = ("--no-verify-signatures", "--no-overwrite-ignore")
        await git.ask(self._folder, *_OPEN, *carefully, theirs)
        await self._follow_submodules(await diffs.changes(git, self._folder, seen.files, seen.tree))
        await self.forget()

    async def abort(self) -> None:
        """Abort an open merge, also if the agent has edited its files and staged nothing."""
        git, folder = self._quiet, self._folder
        if (await targets.read_head(git, folder)).merging:
            touched = await git.raw(folder, "diff-index", "--cached", "--name-only", "-z", "HEAD")
            staging = ("update-index", "--add", "--remove", "-z", "--stdin")
            await git.raw(folder, *QUIETLY, *staging, stdin=touched)
            await git.raw(folder, "merge", "--abort")
            if not self._worktree.synced:
                await checkout.fill_submodules(git, folder)

    # The parts of `prepare`.

    async def _read_head(self, into: str) -> Head:
        head = await targets.read_head(self._git, self._folder)
        head.state.check_can_merge(str(self._folder), self._worktree.branch, into)
        return head

    async def _preview(self, head: Head, into: str, scratch: Path) -> tuple[Staged, Preview]:
        git, folder = self._git, self._folder
        if not (onto := await work.tip_of(git, folder, into)):
            raise MergeRefused(f"there is no branch {into}; name another with --into")
        staged = await snapshot.stage(git, folder, scratch)
        nested = CopyState(nested=tuple(map(shown, staged.nested)))
        nested.check_can_merge(str(folder), self._worktree.branch, into)
        return staged, await preview.of_files(git, folder, self._worktree, head, staged.tree, onto)

    async def _check_submodules_are_declared(self, tree: str, changes: Changes) -> None:
        """Of a nested repository, `git add` takes only the id of a commit, which no clone finds."""
        new = {path for path, it in changes.items() if it.new_mode == SUBMODULE != it.old_mode}
        if new:
            reading = ("config", "-z", f"--blob={tree}:.gitmodules", "--get-regexp", r"\.path$")
            _, declared = await self._git.ask(self._folder, *reading)
            new -= {entry.partition("\n")[2] for entry in declared}
        if paths := sorted(map(shown, new)):
            raise MergeRefused(
                "these folders are repositories of their own, and not in .gitmodules, so their "
                "files would be left out; run `git rm --cached` on each and delete its .git, or "
                f"add it as a submodule:{listed(paths)}",
                paths=paths,
            )

    async def _begin(self, head: Head, staged: Staged, seen: Preview) -> Intent:
        """Store the way back, and then stage all of the work."""
        assert head.branch is not None
        await to_the_end(_copy_whole, head.git_dir / "index", self._place / "index")
        intent = Intent(
            branch=head.branch,
            commit=head.commit,
            merging=head.merging,
            files=seen.files,
            merged=seen.files,
            onto=seen.onto,
            left_out=tuple(map(shown, staged.left_out)),
        )
        changes = await diffs.changes(self._git, self._folder, seen.files, seen.tree)
        if taken := await on_thread(swap.untracked_in_the_way, self._folder, changes):
            paths = [shown(path) for path in taken]
            problem = f"the target would overwrite these ignored files in {self._folder}"
            raise MergeRefused(f"{problem}; move them first:{listed(paths)}", paths=paths)
        intent = await self._store(evolve(intent, merged=seen.tree))
        await to_the_end(_copy_whole, staged.index, head.git_dir / "index")
        return intent

    async def _change_files(self, seen: Preview) -> list[str]:
        """Bring the target's changes into the folder, and return warnings for the user."""
        if seen.files == seen.tree:
            return []
        merge = ("read-tree", "-m", "-u", "--no-recurse-submodules", seen.files, seen.tree)
        await self._quiet.raw(self._folder, *merge)
        if not await on_thread((self._folder / ".gitmodules").exists):
            return []
        changes = await diffs.changes(self._git, self._folder, seen.files, seen.tree)
        return await self._follow_submodules(changes)

    async def _follow_submodules(self, changes: Changes) -> list[str]:
        """A submodule that stayed behind would pass for a change of the session's."""
        has_moved = any(it.old_mode == it.new_mode == SUBMODULE for it in changes.values())
        if self._worktree.synced or not has_moved:
            return []
        return await checkout.fill_submodules(self._quiet, self._folder)

    async def _committer(self, users: Path) -> Committer:
        git, folder = await committing.with_identity(self._git, self._folder), self._folder
        if not self._worktree.is_sandboxed:
            return Committer(await checkout.with_users_hooks(git, self._worktree, users), folder)
        assert self._inside is not None
        found = await hooks.find(self._with_hooks, users)
        has_hooks = found.has_any(*hooks.OF_A_COMMIT)
        return Committer(git, folder, partial(self._inside, found) if has_hooks else None)

    async def _skips_post_merge(self, checkout: Path) -> bool:
        if not self._worktree.is_sandboxed:
            return False
        return (await hooks.find(self._with_hooks, checkout)).has_any("post-merge")

    async def _warn_of_strays(self, left_out: Sequence[str], changes: Changes) -> list[str]:
        added = {path: change for path, change in changes.items() if change.old_mode == ABSENT}
        doubtful = {it for it in strays.folders_of(added) if Path(it).name in strays.CACHE_NAMES}
        doubtful.update(path for path in added if Path(path).name in (".env", "pyvenv.cfg"))
        if pointers := {path: it.new_id for path, it in changes.items() if it.new_mode == LINK}:
            blobs = await self._git.blobs(self._folder, set(pointers.values()))
            leads_to = {path: os.fsdecode(blobs[blob]) for path, blob in pointers.items()}
            doubtful.update(path for path in pointers if strays.leads_outside(path, leads_to[path]))
        found = {
            "left out, as caches or links that point outside the repository; `git add` keeps one": (
                left_out
            ),
            "merged, but perhaps not meant for the repository": strays.outermost(doubtful),
        }
        return [f"{what}:{listed([*map(shown, paths)])}" for what, paths in found.items() if paths]

    # Putting things back.

    async def _restore(self, intent: Intent, trash_folder: Path | None) -> None:
        """Make the folder the planned commit again.

        `reset --hard` and `clean` would also take edits that git is told to overlook, and files
        that were there before.
        """
        assert intent.plan is not None
        git, folder = self._quiet, self._folder
        await git.raw(folder, "symbolic-ref", "HEAD", HEADS + intent.branch)
        await git.raw(folder, "reset", "--quiet", intent.plan.head, "--")
        if edited := await git.entries(folder, "ls-files", "--modified", "-z"):
            if trash_folder:
                files = await on_thread(lambda: [it for it in edited if swap.stamp(folder, it)])
                await on_thread(trash.put, trash_folder, folder, files)
            await self._check_out(git, edited)
        untracked = strays.without(intent.left_out, await git.entries(folder, *snapshot.UNTRACKED))
        await on_thread(self._delete_new, untracked, trash_folder)

    def _delete_new(self, untracked: Sequence[str], trash_folder: Path | None) -> None:
        """A file that is older than the merge has only ceased to be ignored."""
        began, folder = (self._place / "index").stat().st_ctime_ns, self._folder
        paths = (path.removesuffix("/") for path in untracked)
        new = [path for path in paths if (folder / path).lstat().st_ctime_ns >= began]
        if trash_folder:
            trash.put(trash_folder, folder, new)
        for path in new:
            links.delete(folder / path)
            swap.prune(folder, path)

    async def _rewind(self, git_dir: Path, intent: Intent) -> None:
        """Take the target's changes out again. A file that a hook or a person has edited stays."""
        git, folder = self._quiet, self._folder
        changes = await diffs.changes(git, folder, intent.files, intent.merged)
        if changes:
            await to_the_end(_copy_whole, self._place / "index", git_dir / "index")
            await git.raw(folder, "read-tree", "--reset", "-i", intent.merged)
            unlike = await git.entries(folder, "ls-files", "-mz", "--", *narrowed_to(changes))
            edited = await on_thread(lambda: {path for path in unlike if swap.stamp(folder, path)})
            ours = [path for path in changes if path not in edited]
            new = [path for path in ours if changes[path].old_mode == ABSENT]
            await on_thread(swap.delete_files, folder, new)
            await git.raw(folder, "read-tree", "--reset", "-i", intent.files)
            await self._check_out(git, await on_thread(_restorable, folder, changes, ours))
            await self._follow_submodules(changes)
        await git.raw(folder, "symbolic-ref", "HEAD", HEADS + intent.branch)
        await committing.move_head(git, folder, git_dir, intent.commit, intent.merging)
        await to_the_end(_copy_whole, self._place / "index", git_dir / "index")

    async def _check_out(self, git: Git, paths: Sequence[str]) -> None:
        writing = ("checkout-index", "--force", "--index", "-z", "--stdin")
        await git.raw(self._folder, *writing, stdin=joined(paths))

    # The intent.

    async def _store(self, intent: Intent) -> Intent:
        await to_the_end(replace_privately, self._place / "intent", [codec.encode(intent)])
        return intent

    async def _intent(self) -> Intent:
        if (intent := await on_thread(self._read_intent)) is None:
            raise landing.Overtaken  # It has been settled meanwhile, as by another boot.
        return intent

    def _read_intent(self) -> Intent | None:
        with suppress(FileNotFoundError):
            return codec.decode((self._place / "intent").read_bytes(), Intent)
        return None

    def _delete_intent(self) -> None:
        links.delete(self._place / "intent")
        links.delete(self._place)


def _check(seen: Preview, into: str, order: MergeOrder) -> None:
    if paths := [shown(path) for path in seen.conflicts]:
        problem = f"the work would conflict with {into}"
        if seen.has_unresolved:
            problem = f"the work has an unresolved conflict with {into}"
        raise MergeRefused(f"{problem}:{listed(paths)}", Refusal.CONFLICT, paths)
    _check_expected(seen.tree, order)


def _check_expected(tree: str, order: MergeOrder) -> None:
    if order.expect not in (None, tree):
        problem = "the merge would now give other files than were shown; look at its diff again"
        raise MergeRefused(problem, Refusal.CHANGED)


def _could_follow(tip: Head, onto: str) -> bool:
    """Whether the session's last commit could itself be the target's next."""
    return tip.parents[:1] == (onto,) and len(tip.parents) < 3


def _is_as_left(head: Head, intent: Intent) -> bool:
    """Whether nobody has switched branches or committed in the folder since the merge broke off."""
    ours = {intent.commit, intent.onto}
    if intent.plan:
        return head.branch == intent.branch and head.commit in {*ours, intent.plan.head}
    return head.branch == intent.branch and not ours.isdisjoint((head.commit, *head.parents[:1]))


def _restorable(folder: Path, changes: Changes, unedited: Sequence[str]) -> list[str]:
    """List the old files whose place is empty, or holds the version that the merge wrote."""
    return [
        path
        for path in unedited
        if changes[path].old_mode != ABSENT
        if swap.is_free(folder, path)
        or (changes[path].new_mode != ABSENT and swap.stamp(folder, path))
    ]


def _copy_whole(source: Path, destination: Path) -> None:
    """Copy an index with its time, so that it appears whole or not at all."""
    destination.parent.mkdir(exist_ok=True)
    draft = destination.with_name("index.kandev-trio")
    shutil.copy2(source, draft)
    draft.replace(destination)
