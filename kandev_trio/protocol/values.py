"""Values: frozen classes that take a deep, immutable copy of whatever they are given.

So a value can be handed to any task, or to a user, and nobody needs to ask who owns it.
"""

import threading
from collections.abc import Callable, Iterator, Mapping
from enum import EnumType
from functools import cache, partial
from operator import attrgetter
from types import UnionType
from typing import TYPE_CHECKING, Any, TypeAlias, TypeVar, cast, dataclass_transform, get_args

import attrs

from kandev_trio.protocol import limits

Json: TypeAlias = Any
"""Arbitrary JSON. Inside a value, objects are read-only mappings and arrays are tuples."""

__all__ = ["TOO_DEEP", "FrozenMap", "Json", "evolve", "fields", "freeze", "left_out_if", "value"]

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


_FREEZE = attrs.Converter(freeze)


def _with_freeze(field: Any) -> Any:
    """Give a field `freeze`, unless it cannot hold a container, or holds a user's own object.

    An inherited field has been through here already.
    """
    kinds = get_args(field.type) if isinstance(field.type, UnionType) else (field.type,)
    is_frozen = all(kind in _frozen_types or isinstance(kind, EnumType) for kind in kinds)
    if is_frozen or field.inherited or "as_given" in field.metadata:
        return field
    # attrs inspects a bare function anew for each field. But cattrs applies a `Converter` to the
    # default each time that it asks whether to leave a field out.
    return field.evolve(converter=freeze if "omit_if_default" in field.metadata else _FREEZE)


def _freeze_fields(_: type, found: list[Any]) -> list[Any]:
    # A session's JSON begins with its id and name, not with the settings that it inherits.
    found = sorted(found, key=lambda field: "setting" in field.metadata)
    return [_with_freeze(field) for field in found]


@cache
def _contents_getter(cls: type) -> Callable[[object], object]:
    return attrgetter("__class__", *[field.name for field in fields(cls) if field.eq])


def _equals(self: Any, other: Any) -> Any:
    if other.__class__ is not self.__class__:
        return NotImplemented
    contents = _contents_getter(self.__class__)
    return contents(self) == contents(other)


def _hash(self: object) -> int:
    hashed = [field for field in fields(type(self)) if field.eq and field.hash is not False]
    return hash(tuple([getattr(self, field.name) for field in hashed]))


def _repr(self: object) -> str:
    shown = [f"{it.name}={getattr(self, it.name)!r}" for it in fields(type(self)) if it.repr]
    return f"{type(self).__name__}({', '.join(shown)})"


_build = partial(
    attrs.frozen,
    slots=False,
    kw_only=True,
    eq=False,
    repr=False,
    auto_detect=False,
    field_transformer=_freeze_fields,
)
_building = threading.RLock()


class _Unbuilt:
    """Stands in for an attribute that attrs will add to a class, and has it built on first use.

    A command imports a hundred classes and uses a dozen. Building all took an eighth of its time.
    """

    def __init__(self, cls: type, name: str) -> None:
        self._cls, self._name = cls, name

    def __get__(self, instance: object, owner: type) -> Any:
        with _building:
            if vars(self._cls)[self._name] is self:
                # With no slots, attrs changes the class in place, and so replaces the stand-ins.
                _build(self._cls)
        built = getattr(self._cls, self._name)
        return built if instance is None or not callable(built) else built.__get__(instance)


@dataclass_transform(frozen_default=True, kw_only_default=True, field_specifiers=(attrs.field,))
def value(cls: type[T]) -> type[T]:
    """Make `cls` a frozen attrs class whose containers, at any depth, are frozen too."""
    # attrs would compile these three for each class.
    for name, method in (("__eq__", _equals), ("__hash__", _hash), ("__repr__", _repr)):
        if name not in vars(cls):
            setattr(cls, name, method)
    for name in ("__attrs_attrs__", "__init__", "__setattr__", "__delattr__"):
        setattr(cls, name, _Unbuilt(cls, name))
    _frozen_types.add(cls)
    return cls


def left_out_if(default: Any) -> Any:
    """Declare a field with this default, which JSON leaves out while it has that value."""
    return attrs.field(default=default, metadata={"omit_if_default": True})


# Type checkers know `value` classes as dataclasses, so they refuse them to attrs' own functions.


if TYPE_CHECKING:
    from dataclasses import replace as evolve
else:
    from attrs import evolve


def fields(cls: type) -> tuple["attrs.Attribute[Any]", ...]:
    """The fields of a value class."""
    return cast("tuple[attrs.Attribute[Any], ...]", attrs.fields(cls))
