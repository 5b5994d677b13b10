"""The operations that the backend asks of a machine's agentctl, beside running agents.

Each can be repeated, so one that a broken link has cut short is simply asked again.

A *transfer file* is named `RUNTIME/NAME`, and crosses the link in pieces, outside the spools. A
*copy* is a session's repository on the machine. Its `store` is the object store that all copies of
one repository share.
"""

import hashlib
from collections.abc import Mapping
from pathlib import PurePath
from typing import Any, Generic, TypeVar, get_args

import attrs

from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.limits import KIB
from kandev_trio.protocol.merges import CommitOrder
from kandev_trio.protocol.records import CopyState, RemotePaths, Snapshot
from kandev_trio.protocol.values import Json, value
from kandev_trio.protocol.work import Loss

R = TypeVar("R")

OPERATIONS: dict[str, type["Operation[Any]"]] = {}
PIECE_BYTES = 256 * KIB
LEFTOVERS = "leftovers"
"""The transfer file in which an agentctl leaves what it could not deliver."""


class Operation(Generic[R]):
    """A request whose result is an `R`. On the link it goes by the name of its class."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        OPERATIONS[cls.__name__] = cls

    @classmethod
    def result_type(cls) -> type[R]:
        result: type[R] = get_args(cls.__orig_bases__[-1])[0]  # type: ignore[attr-defined]
        return result


@value
class NoResult:
    """The result of an operation that only has to succeed."""


@value
class Description:
    release: str
    folder: str
    paths: Mapping[str, str]
    """The path of each installed agent's program, by the agent's name."""


@value
class Piece:
    data: str = attrs.field(repr=False)
    """Base64. A piece under `PIECE_BYTES` is the last. A missing file reads as empty."""


@value
class CopyStatus:
    has_copy: bool
    commits: tuple[str, ...]
    """Commits that the object store has, with all their history. They need not be sent."""
    target: str | None = None
    """The commit that the copy was last given as the target's."""


@value
class Part:
    """What travels beside a pack for one repository of a copy: the copy itself, or a submodule."""

    path: str = ""
    commit: str | None = None
    """A submodule's, whose objects have a pack of their own."""
    has_lfs: bool = False

    def objects_in(self, pack: str | PurePath) -> str:
        """Name its own pack's file. A path from a machine is never part of a name here."""
        return f"{pack}.{hashlib.sha256(self.path.encode()).hexdigest()[:16]}"

    def lfs_in(self, pack: str | PurePath) -> str:
        return f"{self.objects_in(pack)}.lfs"

    @property
    def suffixes(self) -> list[str]:
        """What is added to the pack's name, for each of its files."""
        return [self.objects_in("")] * bool(self.commit) + [self.lfs_in("")] * self.has_lfs


@value
class Made:
    lacks_lfs: bool = False
    """LFS files were sent, but the machine has no git-lfs to check them out."""


@value
class Packed:
    snapshot: Snapshot
    only_there: tuple[Loss, ...]
    has_copy: bool = True
    state: CopyState = CopyState()
    parts: tuple[Part, ...] = ()
    added: str = ""
    """The new files in its index, as git lists them with `-z`, read as Latin-1."""


@value
class Describe(Operation[Description]):
    """Ask for the machine's release and folder, and which of these agents it has."""

    agents: tuple[Agent, ...] = attrs.field(repr=False)
    env: Mapping[str, str] = attrs.field(repr=False)


@value
class Located:
    """The answer to `LocateFolder`. Exactly one field is set."""

    paths: RemotePaths | None = None
    problem: str | None = None
    """Set if the folder does not exist, and worded for the user: "no such folder: ..."."""


@value
class LocateFolder(Operation[Located]):
    """Resolve a session's folder. A missing one is an answer; any other trouble is an error."""

    path: str
    copy: str | None = None
    """If given, `path` is inside this copy."""


@value
class Sweep(Operation[NoResult]):
    """End the processes with this tag."""

    tag: str
    patience: float | None = None
    """Seconds from SIGTERM to SIGKILL, if they need more than a moment."""


@value
class WritePiece(Operation[NoResult]):
    """Cut a transfer file at `offset`, and append this base64."""

    file: str
    offset: int
    data: str = attrs.field(repr=False)


@value
class ReadPiece(Operation[Piece]):
    file: str
    offset: int


@value
class DeleteFile(Operation[NoResult]):
    """Delete a transfer file or, given only `RUNTIME`, all of that runtime's."""

    file: str


@value
class InspectCopy(Operation[CopyStatus]):
    """Ask whether a copy exists and, if not, which commits the machine has already."""

    copy: str
    store: str


@value
class RepositoryConfig:
    """What a copy needs of the user's repository, beside its objects."""

    branch: str
    shallow: str
    exclude: str
    settings: Mapping[str, str]


@value
class Branch:
    name: str
    commit: str


@value
class MakeCopy(Operation[Made]):
    """Make a copy at `snapshot` from the transfer file `pack`, unless it exists."""

    copy: str
    store: str
    repository_config: RepositoryConfig
    snapshot: Snapshot
    target: Branch | None
    pack: str
    parts: tuple[Part, ...]
    included: str
    """The transfer file with a tar archive of what `.worktreeinclude` names."""


@value
class UpdateCopy(Operation[NoResult]):
    """Make in a copy the changes from `old` to `new`, whose objects are in `pack`."""

    copy: str
    old: Snapshot
    new: Snapshot
    target: Branch | None
    pack: str
    parts: tuple[Part, ...]
    added: str = ""
    """As in `Packed`. An ignored file that was left unstaged would drop out of the work."""


@value
class RestoreCopy(Operation[NoResult]):
    """Undo all that has changed in a copy since `snapshot`, outside the ignored paths."""

    copy: str
    snapshot: Snapshot
    branch: str


@value
class PackCopy(Operation[Packed]):
    """Take a snapshot of a copy. If it differs from `since`, write the new objects to `pack`."""

    copy: str
    since: Snapshot
    pack: str


@value
class Breaches:
    paths: tuple[str, ...]


@value
class FindBreaches(Operation[Breaches]):
    """List the protected files in a copy that differ from the commit `base`."""

    copy: str
    patterns: tuple[str, ...]
    base: str


@value
class RemoveCopy(Operation[NoResult]):
    copy: str


CopyOperation = (
    InspectCopy | MakeCopy | UpdateCopy | RestoreCopy | PackCopy | FindBreaches | RemoveCopy
)


# Only for a sandbox's copy. `hooks` are the settings by which git runs the user's hooks there.


@value
class PostCheckout(Operation[NoResult]):
    copy: str
    hooks: tuple[str, ...]
    head: str


@value
class CommitInCopy(Operation[NoResult]):
    """Commit the tree `staged`, whose objects are in `pack`."""

    copy: str
    hooks: tuple[str, ...]
    order: CommitOrder
    staged: str
    pack: str


@value
class Gathered:
    name: str | None


@value
class GatherUnkept(Operation[Gathered]):
    """Move the files that no commit holds, if there are any, into a new folder in the copy."""

    copy: str


@value
class InsideReply:
    """An operation's result, or its problem. With `hook`, that is the output of one that failed."""

    result: Json = None
    problem: str | None = None
    hook: str | None = None
