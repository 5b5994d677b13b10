"""What the backend asks of a machine's agentctl, beside running agents.

Each errand can be repeated, so one that a broken link has cut short is simply asked again. Files
cross as *parcels*, piece by piece and outside the spools. A parcel's name is `RUNTIME/NAME`. A
*copy* is a session's repository on the machine.
"""

from collections.abc import Mapping
from typing import Any, Generic, TypeVar, get_args

import attrs

from kandev_trio.model.agents import Agent
from kandev_trio.model.limits import KIB
from kandev_trio.model.losses import Loss
from kandev_trio.model.records import Snapshot, Whereabouts
from kandev_trio.model.values import value

R = TypeVar("R")

ERRANDS: dict[str, type["Errand[Any]"]] = {}
PIECE_BYTES = 256 * KIB
LEFTOVERS = "leftovers"
"""The parcel in which an agentctl leaves what it could not deliver."""


class Errand(Generic[R]):
    """One whose result is an `R`."""

    __slots__ = ()

    def __init_subclass__(cls) -> None:
        ERRANDS[cls.__name__] = cls

    @classmethod
    def result_type(cls) -> type[R]:
        result: type[R] = get_args(cls.__orig_bases__[-1])[0]  # type: ignore[attr-defined]
        return result


@value
class Done:
    pass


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
class Stock:
    has_copy: bool
    commits: tuple[str, ...]
    """Those that the store has, with all their history."""


@value
class Packed:
    snapshot: Snapshot
    only_there: tuple[Loss, ...]
    has_copy: bool = True


@value
class Describe(Errand[Description]):
    agents: tuple[Agent, ...] = attrs.field(repr=False)
    env: Mapping[str, str] = attrs.field(repr=False)


@value
class FindFolder(Errand[Whereabouts]):
    path: str
    copy: str | None = None
    """If given, `path` is inside this copy."""


@value
class Sweep(Errand[Done]):
    tag: str


@value
class PutPiece(Errand[Done]):
    parcel: str
    offset: int
    data: str = attrs.field(repr=False)


@value
class GetPiece(Errand[Piece]):
    parcel: str
    offset: int


@value
class Discard(Errand[Done]):
    """Delete a parcel or, given only `RUNTIME`, all of that runtime's."""

    parcel: str


@value
class TakeStock(Errand[Stock]):
    copy: str
    store: str
    """Names the objects that all copies of one repository share."""


@value
class Blueprint:
    """What a copy needs of the person's repository, beside its objects."""

    branch: str
    object_format: str
    shallow: str
    exclude: str
    identity: Mapping[str, str]


@value
class MakeCopy(Errand[Done]):
    copy: str
    store: str
    blueprint: Blueprint
    snapshot: Snapshot
    pack: str
    included: str
    """A parcel with a tar file."""


@value
class UpdateCopy(Errand[Done]):
    copy: str
    old: Snapshot
    new: Snapshot
    pack: str


@value
class PackCopy(Errand[Packed]):
    """Put what it has beyond `since` into the parcel `pack`, unless that is nothing."""

    copy: str
    since: Snapshot
    pack: str


@value
class RemoveCopy(Errand[Done]):
    copy: str
