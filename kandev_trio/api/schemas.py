"""Turns a program's types into JSON Schemas, and JSON back into those types, through pydantic.

pydantic is slow to import, so import this module only when a type is given, and off Trio's thread.

pydantic knows neither attrs classes nor a description written as `Annotated[int, "The amount"]`.
So it is not shown a plain class, but a *stand-in*: a `TypedDict` of the class's fields, from which
the class is then built. A tool's arguments are such a `TypedDict` too.
"""

import dataclasses
import inspect
from collections.abc import Iterable, Iterator, Mapping
from types import UnionType
from typing import Annotated, Any, Literal, NotRequired, Required, Union, get_args, get_origin

import attrs
import orjson
from pydantic import AfterValidator, ConfigDict, Field, PydanticUserError, TypeAdapter
from pydantic.dataclasses import is_pydantic_dataclass
from pydantic.fields import FieldInfo
from pydantic.json_schema import GenerateJsonSchema
from pydantic_core import ValidationError, to_jsonable_python
from typing_extensions import TypedDict, get_type_hints, is_typeddict

from kandev_trio.protocol import codec, outputs
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.values import Json

_STRICT_OBJECT = ConfigDict(extra="forbid", allow_inf_nan=False)


class Mismatch(Exception):
    """JSON that is not of the type. The message says where and why, in words for an agent."""


class JsonType:
    """A type as an agent sees it: `schema` describes its JSON, and `build` reads that.

    Raises InvalidRequest, naming `what`, if JSON cannot hold the type.
    """

    def __init__(self, kind: Any, what: str) -> None:
        try:
            self._adapter = TypeAdapter[Any](_for_pydantic(kind, {}))
            self.schema: Json = self._adapter.json_schema(schema_generator=_WithoutTitles)
        except (PydanticUserError, NameError, TypeError, SyntaxError) as error:
            why = str(error).partition("\n")[0].partition(". ")[0]
            raise InvalidRequest(f"{what} has no JSON form: {why}") from None

    def build(self, item: Json) -> Any:
        """Raises Mismatch. It runs the type's own validators, which may raise anything else."""
        try:
            # As JSON text, in which even a strict model takes a string for a date.
            return self._adapter.validate_json(codec.encode(item))
        except ValidationError as error:
            mistakes = error.errors()[: outputs.MISTAKES_TOLD]
            told = (f"at {_path(each['loc'])}, {each['msg']}" for each in mistakes)
            raise Mismatch("; ".join(told)) from error

    def convert(self, item: Json) -> Any:
        """`build` for JSON that has not been checked. It refuses what has no single reading."""
        if mistakes := outputs.mistakes_in(item, self.schema, only_ambiguous=True):
            raise Mismatch("; ".join(mistakes))
        return self.build(item)


def arguments_type(function: Any, parameters: Iterable[inspect.Parameter], what: str) -> JsonType:
    """The type of a dict of these arguments of `function`. Raises InvalidRequest, naming `what`."""
    try:
        hints = get_type_hints(function, include_extras=True)
    except (NameError, TypeError) as error:
        raise InvalidRequest(f"{what}: cannot read its annotations: {error}") from None
    fields = {}
    for each in parameters:
        if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
            raise InvalidRequest(f"{what}: {each.name} cannot be passed by name")
        if each.name not in hints:
            raise InvalidRequest(f"{what}: {each.name} needs a type annotation")
        fields[each.name] = _field(hints[each.name], each.default)
    return JsonType(_typed_dict("Arguments", fields), what)


def encode(item: object) -> str:
    """A program's object, such as a tool's result, as JSON. Raises TypeError."""
    options = orjson.OPT_NON_STR_KEYS | orjson.OPT_PASSTHROUGH_DATACLASS
    return orjson.dumps(item, default=_plainer, option=options).decode()


def _plainer(item: Any) -> Any:
    if attrs.has(type(item)):
        return attrs.asdict(item, recurse=False)
    if dataclasses.is_dataclass(type(item)):  # orjson would write its `__dict__`, not its fields.
        return {each.name: getattr(item, each.name) for each in dataclasses.fields(item)}
    if isinstance(item, Mapping):
        return dict(item)
    if isinstance(item, bytes | Iterator):  # pydantic would guess an encoding, or never finish.
        raise TypeError
    return to_jsonable_python(item, fallback=_plainer)


def _for_pydantic(kind: Any, stand_ins: dict[type, Any]) -> Any:
    """The same type, with a stand-in for each plain class and a `Field` for each description."""
    origin, arguments = get_origin(kind), get_args(kind)
    if origin is Annotated:
        inner, *notes = arguments
        notes = [Field(description=each) if isinstance(each, str) else each for each in notes]
        return Annotated[_for_pydantic(inner, stand_ins), *notes]
    if origin is Literal and not all(isinstance(each, str | int | None) for each in arguments):
        # pydantic would compare JSON with an enum's members, not with their values.
        members = {getattr(each, "value", each): each for each in arguments}
        return Annotated[Literal[*members], AfterValidator(lambda value: members[value])]
    if origin:
        inside = tuple(_for_pydantic(each, stand_ins) for each in arguments)
        if inside == arguments:
            return kind
        generic: Any = Union if origin is UnionType else origin
        return generic[inside if len(inside) > 1 else inside[0]]
    if _is_plain_class(kind):
        return stand_ins.get(kind) or _stand_in(kind, stand_ins)
    return kind


def _is_plain_class(kind: Any) -> bool:
    if not inspect.isclass(kind) or is_pydantic_dataclass(kind):
        return False
    return attrs.has(kind) or dataclasses.is_dataclass(kind) or is_typeddict(kind)


def _stand_in(cls: Any, stand_ins: dict[type, Any]) -> Any:
    form = _typed_dict(cls.__name__, {})
    form.__pydantic_config__ = getattr(cls, "__pydantic_config__", _STRICT_OBJECT)
    # A dataclass with no docstring gets its signature as one.
    if (said := vars(cls).get("__doc__")) and not said.startswith(f"{cls.__name__}("):
        form.__doc__ = said
    keywords = {each.name: each.alias for each in attrs.fields(cls)} if attrs.has(cls) else {}

    def build(given: dict[str, Any]) -> Any:
        return cls(**{keywords.get(name, name): item for name, item in given.items()})

    # It is known before its fields are looked at, because one of them may hold the class itself.
    stand_ins[cls] = Annotated[form, AfterValidator(build)]
    form.__annotations__ = {name: _for_pydantic(it, stand_ins) for name, it in _fields_of(cls)}
    return stand_ins[cls]


def _fields_of(cls: Any) -> Iterator[tuple[str, Any]]:
    """The name and the `_field` of each value that the class is built from."""
    hints = get_type_hints(cls, include_extras=True)
    if is_typeddict(cls):
        for name, hint in hints.items():
            # With postponed annotations, the class itself has not seen a `NotRequired`.
            mark: object = get_origin(hint)
            is_required = name in cls.__required_keys__ and mark is not NotRequired
            yield name, Required[hint] if is_required else hint
        return
    names = {each.alias: each.name for each in attrs.fields(cls)} if attrs.has(cls) else {}
    for keyword, parameter in inspect.signature(cls).parameters.items():
        name = names.get(keyword, keyword)
        hint = hints.get(name, Any)
        is_init_only = isinstance(hint, dataclasses.InitVar)
        yield name, _field(hint.type if is_init_only else hint, parameter.default)


def _field(hint: Any, default: Any) -> Any:
    """A parameter as a `TypedDict`'s field. If it is left out, its own default applies."""
    if isinstance(default, FieldInfo):  # pydantic then sees to its default, if it has one.
        return Required[Annotated[hint, default]]
    return Required[hint] if default is inspect.Parameter.empty else NotRequired[hint]


def _typed_dict(name: str, fields: dict[str, Any]) -> Any:
    """A field is optional unless it is marked `Required`."""
    return TypedDict(name, fields, total=False)  # type: ignore[operator]


def _path(steps: tuple[int | str, ...]) -> str:
    return "$" + "".join(f"[{each}]" if isinstance(each, int) else f".{each}" for each in steps)


class _WithoutTitles(GenerateJsonSchema):
    """A field's title would only repeat its name, at a cost in tokens."""

    def field_title_should_be_set(self, schema: object) -> bool:
        return False
