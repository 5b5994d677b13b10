"""Turns a program's types into JSON Schemas, and JSON that fits one back into its type."""

import dataclasses
import inspect
from collections import abc
from datetime import date, datetime
from decimal import Decimal
from enum import Enum
from functools import cache
from pathlib import PurePath
from types import NoneType, UnionType
from typing import Annotated, Any, Literal, Union, get_args, get_origin, get_type_hints

import attrs
import cattrs
from cattrs.preconf.json import make_converter
from typing_extensions import is_typeddict

from kandev_trio.protocol import outputs
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.values import Json

_SIMPLE: dict[Any, Json] = {
    Any: {},
    object: {},
    NoneType: {"type": "null"},
    str: {"type": "string"},
    bool: {"type": "boolean"},
    int: {"type": "integer"},
    float: {"type": "number"},
    date: {"type": "string", "format": "date"},
    datetime: {"type": "string", "format": "date-time"},
}
_ARRAYS = (list, tuple, set, frozenset, abc.Sequence)
_MAPPINGS = (dict, abc.Mapping)

Fields = abc.Mapping[str, tuple[Any, bool]]
"""Each field's type, and whether it is required."""


def schema_of(kind: Any, what: str) -> Json:
    """The schema of a type. Raises InvalidRequest, naming `what`, if JSON cannot hold it."""
    schemas = _Schemas(what)
    return schemas.with_definitions(schemas.of(kind, ""))


def schema_of_fields(fields: Fields, what: str) -> Json:
    """As `schema_of`, for an object with exactly these fields, such as a tool's arguments."""
    schemas = _Schemas(what)
    return schemas.with_definitions(schemas.object(fields, ""))


def structure(item: Json, kind: Any) -> Any:
    """Build a `kind` from JSON that fits its schema. Its own validators may raise anything."""
    return _converter().structure(item, kind)


def unstructure(item: object) -> Json:
    """Turn a program's object, such as a tool's result, into plain dicts and lists."""
    return _converter().unstructure(item)


def hints_of(owner: Any, what: str) -> dict[str, Any]:
    """The resolved annotations of a class or function. Raises InvalidRequest, naming `what`."""
    try:
        return get_type_hints(owner, include_extras=True)
    except (NameError, TypeError) as error:
        raise InvalidRequest(f"{what}: cannot read its annotations: {error}") from None


@cache
def _converter() -> cattrs.Converter:
    converter = make_converter(use_alias=False)
    converter.register_structure_hook_func(lambda kind: kind is object, lambda item, _: item)
    converter.register_structure_hook_factory(_is_a_choice, _first_that_fits)
    converter.register_structure_hook_func(_has_fields, _instance)
    converter.register_unstructure_hook(bytes, lambda item: item)  # To be refused, not encoded.
    converter.register_unstructure_hook(Decimal, str)
    return converter


def _has_fields(kind: Any) -> bool:
    return inspect.isclass(kind) and (attrs.has(kind) or dataclasses.is_dataclass(kind))


def _instance(item: Json, cls: Any) -> Any:
    """Build a class by the hints of its schema. cattrs cannot resolve a `list["Node"]`."""
    hints = hints_of(cls, cls.__name__)
    aliases = {each.name: each.alias for each in attrs.fields(cls)} if attrs.has(cls) else {}
    return cls(**{aliases.get(k, k): structure(it, hints.get(k, Any)) for k, it in item.items()})


def _is_a_choice(kind: Any) -> bool:
    return (
        get_origin(kind) in (Union, UnionType)
        and sum(it is not NoneType for it in get_args(kind)) > 1
    )


def _first_that_fits(union: Any) -> abc.Callable[[Json, Any], Any]:
    """Make a hook that picks a union's member by its schema. cattrs can tell only some apart."""
    members = [(each, schema_of(each, "a union")) for each in get_args(union)]

    def choose(item: Json, _: Any) -> Any:
        if type(item) in get_args(union):
            return item
        fitting = [kind for kind, schema in members if not outputs.mistakes_in(item, schema)]
        return structure(item, fitting[0])

    return choose


@attrs.define
class _Schemas:
    """Builds one schema. A class is written out in place; one that holds itself is in `$defs`."""

    _what: str
    _open: list[type] = attrs.Factory(list)
    """The classes whose fields are being written out, outermost first."""
    _recursive: dict[type, Json] = attrs.Factory(dict)

    def with_definitions(self, schema: Json) -> Json:
        definitions = {cls.__name__: each for cls, each in self._recursive.items()}
        return schema | {"$defs": definitions} if definitions else schema

    def of(self, kind: Any, path: str) -> Json:
        origin, arguments = get_origin(kind) or kind, get_args(kind)
        if origin is Annotated:
            notes = [each for each in arguments[1:] if isinstance(each, str)]
            return self.of(arguments[0], path) | ({"description": notes[0]} if notes else {})
        if origin is Literal:
            return {"enum": [each.value if isinstance(each, Enum) else each for each in arguments]}
        if origin in (Union, UnionType):
            return {"anyOf": [self.of(each, path) for each in arguments]}
        if origin is tuple and arguments and arguments[-1] is not ...:
            items, count = [self.of(each, path) for each in arguments], len(arguments)
            return {"type": "array", "prefixItems": items, "minItems": count, "maxItems": count}
        if origin in _ARRAYS:
            return {"type": "array", "items": self.of(arguments[0] if arguments else Any, path)}
        if origin in _MAPPINGS and arguments[:1] in ((), (str,)):
            values = self.of(arguments[1] if arguments else Any, path)
            return {"type": "object", "additionalProperties": values}
        if inspect.isclass(kind) or kind is Any:
            return self._of_class(kind, path)
        raise self._refusal(kind, path)

    def object(self, fields: Fields, path: str) -> Json:
        return {
            "type": "object",
            "properties": {name: self.of(it, f"{path}.{name}") for name, (it, _) in fields.items()},
            "required": [name for name, (_, is_required) in fields.items() if is_required],
            "additionalProperties": False,
        }

    def _of_class(self, cls: type, path: str) -> Json:
        if cls in _SIMPLE:
            return dict(_SIMPLE[cls])
        if issubclass(cls, Enum):
            return {"enum": [member.value for member in cls]}
        if issubclass(cls, PurePath):
            return dict(_SIMPLE[str])
        if cls in self._open:
            self._recursive[cls] = None
            return {"$ref": f"#/$defs/{cls.__name__}"}
        self._open.append(cls)
        schema = self.object(self._fields_of(cls, path), path)
        self._open.pop()
        # A dataclass with no docstring gets its signature as one.
        if (said := vars(cls).get("__doc__")) and not said.startswith(f"{cls.__name__}("):
            schema["description"] = inspect.cleandoc(said)
        if cls in self._recursive:
            self._recursive[cls] = schema
        return schema

    def _fields_of(self, cls: Any, path: str) -> Fields:
        if attrs.has(cls):
            hints = hints_of(cls, self._what)
            own = (each for each in attrs.fields(cls) if each.init)
            return {it.name: (hints.get(it.name, Any), it.default is attrs.NOTHING) for it in own}
        if dataclasses.is_dataclass(cls):
            hints, missing = hints_of(cls, self._what), dataclasses.MISSING
            return {
                each.name: (hints[each.name], each.default is each.default_factory is missing)
                for each in dataclasses.fields(cls)
                if each.init
            }
        if is_typeddict(cls):
            hints = get_type_hints(cls)
            return {name: (hint, name in cls.__required_keys__) for name, hint in hints.items()}
        raise self._refusal(cls, path)

    def _refusal(self, kind: Any, path: str) -> InvalidRequest:
        return InvalidRequest(
            f"{self._what}{path}: {kind!r} has no JSON form; use attrs classes, dataclasses, "
            "enums, literals, lists, dicts and plain values"
        )
