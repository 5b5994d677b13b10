"""A worktree session's work, as its readers see it: its changes, and their merge."""

from collections.abc import Iterable, Sequence
from typing import Protocol

from kandev_trio.protocol.errors import MergeRefused, Unavailable, WouldLoseWork
from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.outcome import Outcome, Reason
from kandev_trio.protocol.values import value


@value
class ChangedFile:
    """One file that a merge changes.

    `path` is relative to the worktree's top, and `status` is `added`, `modified` or `deleted`.
    `added` and `removed` count lines, and are None for a binary file.
    """

    path: str
    status: str
    added: int | None
    removed: int | None


@value
class SessionDiff:
    """What merging the session would change in its target, the branch `into`.

    `git apply` takes `patch`, encoded as UTF-8 and with its line ends untouched. If `truncated`,
    it leaves out whole files that were too large for it. `files` always lists them all.
    """

    patch: str
    files: tuple[ChangedFile, ...]
    truncated: bool
    into: str | None = None
    tree: str | None = None
    """The id of the merged tree, which `merge` takes as `expect`. None if there are conflicts."""
    commits: tuple[str, ...] = ()
    """The subjects of the session's commits that the target lacks, oldest first."""
    conflicts: tuple[str, ...] = ()
    """If there are any, the patch has the session's own changes since the merge base."""
    warning: str | None = None
    """Why work may be missing: it is still on the session's machine, or in a nested repository."""


@value
class MergeResult:
    """The session's work is now in the branch `into`.

    `commit` is that branch's new tip, or None if it had all of the work already. `checkout` is
    where the branch is checked out, or None if it is nowhere.
    """

    into: str
    checkout: str | None
    commit: str | None
    warning: str | None = None
    """The session needed attention, files were left out, or work on its machine may be missing."""


def result_of_merge(last: TurnInfo) -> MergeResult:
    """Read the last turn of a merge's chain. Raises MergeRefused, or Unavailable for a stop."""
    report = last.merge
    if report and report.has_landed and report.into:
        return MergeResult(
            into=report.into, checkout=report.checkout, commit=report.commit, warning=report.warning
        )
    if report and report.refusal:
        raise MergeRefused(report.message, report.refusal, report.paths)
    what = "the merge" if report else "the agent's fix for the merge"
    ended = f"{what} has ended {last.outcome} ({last.reason})"
    if last.outcome is Outcome.STOPPED and last.reason != Reason.BUDGET:
        raise Unavailable(f"{ended}; a resume goes on with it")
    raise MergeRefused(f"{ended}: {last.error.message}" if last.error else ended)


_LISTED_OF_A_KIND = 20
_DETAIL_CHARACTERS = 200
_HEADINGS = {
    "turn": "{count} open turn{s} (it is running)",
    "file": "unsaved changes in {count} file{s}",
    "commit": "{count} unmerged commit{s}",
    "submodule": "{count} unpushed submodule commit{s}",
    "unfetched": "any work that has not come back from its machine or sandbox",
    "unknown": "any work that git could not list",
}


@value
class Loss:
    """One thing that a removal destroys. Its `kind` and `name` tell it from any other."""

    kind: str
    """`turn`, `file`, `commit`, `submodule`, `unfetched`, or `unknown` where git cannot read."""
    name: str
    detail: str = ""


class _OpenTurn(Protocol):
    @property
    def info(self) -> TurnInfo: ...

    @property
    def cancel(self) -> str | None: ...


def of_turns(queue: Iterable[_OpenTurn]) -> tuple[Loss, ...]:
    """A loss for each open turn that has not been cancelled already."""
    return tuple(
        Loss(kind="turn", name=turn.info.id, detail=turn.info.prompt[:_DETAIL_CHARACTERS])
        for turn in queue
        if not turn.cancel
    )


def occupied(folder: str, others: Sequence[str]) -> str | None:
    """Why a worktree cannot go even by force, given the other sessions that work in it."""
    if not others:
        return None
    return (
        f"{folder} is also the folder of {', '.join(sorted(others))}, which must be removed first"
    )


def check(name: str, losses: Sequence[Loss], *, force: bool, expect: Sequence[Loss] | None) -> None:
    """Raise WouldLoseWork unless all of `losses` have been given up.

    `expect` gives up exactly what it lists, whatever `force` says. Without it, `force` gives up
    everything.
    """
    if force and expect is None:
        return
    given_up = {(loss.kind, loss.name) for loss in expect or ()}
    if more := [loss for loss in losses if (loss.kind, loss.name) not in given_up]:
        than = "" if expect is None else " more than was shown"
        raise WouldLoseWork(f"removing {name} would lose{than}:\n{describe(more)}")


def describe(losses: Sequence[Loss]) -> str:
    """An indented list for a person. Every loss is counted, and the first of each kind named."""
    lines = []
    for kind, heading in _HEADINGS.items():
        if found := [loss for loss in losses if loss.kind == kind]:
            plural = "s" if len(found) > 1 else ""
            lines.append("  " + heading.format(count=len(found), s=plural))
            for loss in found[:_LISTED_OF_A_KIND]:
                lines.append("    " + " ".join(f"{loss.name}: {loss.detail}".split()))
            if len(found) > _LISTED_OF_A_KIND:
                lines.append(f"    and {len(found) - _LISTED_OF_A_KIND} more")
    return "\n".join(lines)
