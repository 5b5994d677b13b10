"""What the backend asks of a machine's agentctl, beside running agents.

Each operation can be repeated, so one that a broken link has cut short is simply asked again. Files
cross as *parcels*, piece by piece and outside the spools. A parcel's name is `RUNTIME/NAME`. A
*copy* is a session's repository on the machine.
"""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar, get_args

import attrs

from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.limits import KIB
from kandev_trio.protocol.records import RemotePaths, Snapshot
from kandev_trio.protocol.values import value
from kandev_trio.protocol.work import Loss

R = TypeVar("R")

OPERATIONS: dict[str, type["Operation[Any]"]] = {}
PIECE_BYTES = 256 * KIB
LEFTOVERS = "leftovers"
"""The parcel in which an agentctl leaves what it could not deliver."""


class Operation(Generic[R]):
    """One whose result is an `R`."""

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
    """Where each agent's program is, of those that are installed."""


@value
class Piece:
    data: str = attrs.field(repr=False)
    """Base64. It is the last if it is short, and a parcel that does not exist is empty."""


@value
class CopyStatus:
    has_copy: bool
    commits: tuple[str, ...]
    """Those that the store has, with all their history."""


@value
class Packed:
    snapshot: Snapshot
    only_there: tuple[Loss, ...]
    has_copy: bool = True


@value
class Describe(Operation[Description]):
    agents: tuple[Agent, ...] = attrs.field(repr=False)
    env: Mapping[str, str] = attrs.field(repr=False)


@value
class FindFolder(Operation[RemotePaths]):
    path: str
    copy: str | None = None
    """If given, `path` is inside this copy."""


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
    tag: str


@value
class WritePiece(Operation[NoResult]):
    file: str
    offset: int
    data: str = attrs.field(repr=False)


@value
class ReadPiece(Operation[Piece]):
    file: str
    offset: int


@value
class DeleteFile(Operation[NoResult]):
    """Delete a parcel or, given only `RUNTIME`, all of that runtime's."""

    file: str


@value
class InspectCopy(Operation[CopyStatus]):
    copy: str
    store: str
    """Names the objects that all copies of one repository share."""


@value
class RepositoryConfig:
    """What a copy needs of the person's repository, beside its objects."""

    branch: str
    object_format: str
    shallow: str
    exclude: str
    identity: Mapping[str, str]


@value
class MakeCopy(Operation[NoResult]):
    copy: str
    store: str
    repository_config: RepositoryConfig
    snapshot: Snapshot
    pack: str
    included: str
    """A parcel with a tar file."""


@value
class UpdateCopy(Operation[NoResult]):
    copy: str
    old: Snapshot
    new: Snapshot
    pack: str


@value
class PackCopy(Operation[Packed]):
    """Put what it has beyond `since` into the parcel `pack`, unless that is nothing."""

    copy: str
    since: Snapshot
    pack: str


@value
class RemoveCopy(Operation[NoResult]):
    copy: str
