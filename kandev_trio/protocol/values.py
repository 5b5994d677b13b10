"""The one ownership rule: a value takes a deep, immutable snapshot of whatever it is given."""

from collections.abc import Iterator, Mapping
from types import UnionType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast, dataclass_transform, get_args

import attrs

from kandev_trio.protocol import deferred, limits

Json: TypeAlias = Any
"""Arbitrary JSON. Inside a value, objects are read-only mappings and arrays are tuples."""

__all__ = ["TOO_DEEP", "FrozenMap", "Json", "evolve", "fields", "freeze", "scalar_types", "value"]

T = TypeVar("T")

TOO_DEEP = "[cut: nested too deeply]"
_SCALARS: frozenset[type] = frozenset({str, int, float, bool, type(None)})


class FrozenMap(Mapping[str, Json]):
    """A JSON object that cannot change. Unlike a mapping proxy, it can be hashed and pickled."""

    __slots__ = ("_items",)

    def __init__(self, items: dict[str, Json]) -> None:
        self._items = items

    def __getitem__(self, key: str) -> Json:
        return self._items[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._items)

    def __len__(self) -> int:
        return len(self._items)

    def __eq__(self, other: object) -> bool:
        return self._items == (other._items if isinstance(other, FrozenMap) else other)

    def __hash__(self) -> int:
        return hash(frozenset(self._items.items()))

    def __repr__(self) -> str:
        return repr(self._items)

    def copy(self) -> dict[str, Json]:
        return self._items.copy()


_frozen_types = {*_SCALARS, FrozenMap}
"""These need no copy. `value` adds its classes."""


def freeze(item: Json, depth: int = 0) -> Json:
    """Copy JSON into tuples and `FrozenMap`s. What is nested too deeply becomes `TOO_DEEP`."""
    if type(item) in _frozen_types:
        return item
    if depth >= limits.JSON_DEPTH:
        return TOO_DEEP
    if type(item) is dict and _SCALARS.issuperset(map(type, item.values())):
        return FrozenMap(item.copy())
    if isinstance(item, (list, tuple)):
        return tuple([freeze(child, depth + 1) for child in item])
    if isinstance(item, (dict, Mapping)):
        return FrozenMap({key: freeze(child, depth + 1) for key, child in item.items()})
    return item


def _alternatives(annotation: Any) -> tuple[Any, ...]:
    return get_args(annotation) if isinstance(annotation, UnionType) else (annotation,)


def scalar_types(annotation: Any) -> frozenset[type]:
    """Which of JSON's scalars a field may hold."""
    return _SCALARS if annotation is Any else _SCALARS.intersection(_alternatives(annotation))


def _freeze_fields(_: type, found: list[Any]) -> list[Any]:
    def stays(field: Any) -> bool:
        return _SCALARS.issuperset(_alternatives(field.type)) or "as_given" in field.metadata

    # A session's JSON begins with its id and name, not with the settings that it inherits.
    found = sorted(found, key=lambda field: "setting" in field.metadata)
    return [field if stays(field) else field.evolve(converter=freeze) for field in found]


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(attrs.field,))
def value(cls: type[T]) -> type[T]:
    """Make `cls` a frozen attrs class whose containers, at any depth, are frozen too."""
    cls = deferred.frozen(cls, kw_only=True, field_transformer=_freeze_fields)
    _frozen_types.add(cls)
    return cls


# Type checkers know `value` classes as dataclasses, so they refuse them to attrs' own functions.


if TYPE_CHECKING:
    from dataclasses import replace as evolve
else:
    from attrs import evolve


def fields(cls: type) -> tuple["attrs.Attribute[Any]", ...]:
    """The fields of a value class."""
    return cast("tuple[attrs.Attribute[Any], ...]", attrs.fields(cls))
