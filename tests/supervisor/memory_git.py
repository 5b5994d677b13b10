"""The worktrees' twin: each step takes a moment, and every merge is clean. It runs no git."""

from itertools import count

import trio

from kandev_trio.protocol.merges import Measurement, MergePlan, Size
from kandev_trio.workspace.merging import Intent
from kandev_trio.workspace.worktrees import Prepared, Source, Worktrees

_STEP_SECONDS = 1 / 16


async def _step(*args):
    await trio.sleep(_STEP_SECONDS)


class MemoryWorktrees(Worktrees):
    """One repository with one target. It outlasts a boot, as files do."""

    def __init__(self, home):
        super().__init__(home)
        self.tip = "c0"
        self.commits = (f"c{number}" for number in count(1))
        self.plans = {}
        """The merges that are unsettled, by their worktrees' paths."""

    interrupt = remove = move_unkept_to_trash = end_earlier_gits = _step

    async def inspect_source(self, cwd, base, into, env):
        return Source(cwd, cwd, "", cwd, self.tip, frozenset(), None, "main")

    async def prepare(self, worktree, cwd, env):
        await _step()
        return Prepared(was_missing=False, was_filled=False, warnings=())

    async def measure(self, worktree, env):
        await _step()
        return Measurement(tree=worktree.path, size=Size(files=1))

    async def losses(self, worktree, env):
        await _step()
        return ()

    async def choose_target(self, worktree, env, into):
        await _step()
        return worktree.target

    def merge(self, worktree, env):
        return MemoryMerge(self, worktree.path)

    def unsettled(self):
        return list(self.plans)


class MemoryMerge:
    def __init__(self, repository, path):
        self._repository = repository
        self._path = path

    overlooked = before_check = undo_writes = _step

    async def prepare(self, into, order, subject):
        onto, new = self._repository.tip, next(self._repository.commits)
        plan = MergePlan(into=into, onto=onto, commit=new, tree=new, head=new)
        self._repository.plans[self._path] = plan
        await _step()
        return plan

    async def is_outdated(self, plan):
        return plan.onto != self._repository.tip

    async def land(self):
        self._repository.tip = self._repository.plans[self._path].commit
        await _step()

    async def is_unsettled(self):
        return self._path in self._repository.plans

    async def settle(self, trash_folder):
        plan = self._repository.plans.get(self._path)
        await _step()
        if plan and plan.commit == self._repository.tip:
            return Intent(
                branch="", commit="", merging=None, files="", merged="", onto="", plan=plan
            )
        return await self.forget()

    async def forget(self):
        self._repository.plans.pop(self._path, None)
