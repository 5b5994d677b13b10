"""Values to and from JSON, for every wire, store and configuration boundary.

cattrs compiles a function for each class, when it is first needed. The hooks here only make it
stricter: by default it would coerce, and read `["a"]` as the text "['a']", or "no" as True.
"""

import dataclasses
from collections.abc import Callable, Iterator, Mapping
from enum import StrEnum
from functools import cache
from pathlib import PurePath
from types import GenericAlias, NoneType, UnionType
from typing import Any, Literal, TypeVar, Union, get_args, get_origin

import attrs
import cattrs
import orjson
from cattrs.fns import identity
from cattrs.gen import make_dict_structure_fn, make_dict_unstructure_fn, override

from kandev_trio.protocol import limits
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.events import ENVELOPE, EVENT_TYPES, AgentUpdate, Event
from kandev_trio.protocol.payloads import PAYLOAD_KINDS, MiscPayload, Payload
from kandev_trio.protocol.validation import shorten
from kandev_trio.protocol.values import FrozenMap, Json

T = TypeVar("T")
_Hook = Callable[[Json, Any], Any]

_SCALARS = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_EMPTY_TEXT = Literal[""]
"""In a request, this sets a numeric setting back to its default."""
_OBJECTS = (dict, Mapping)  # `isinstance` is much quicker with the first.
_MISTAKES_SHOWN = 10


class _Mismatch(ValueError):
    """JSON of the wrong shape. The message completes a sentence that begins with its path."""


def _members(kind: Any) -> tuple[Any, ...]:
    return get_args(kind) if get_origin(kind) in (Union, UnionType) else (kind,)


def _is_scalar(kind: Any) -> bool:
    """Whether it is one of JSON's scalars, or text that may be a flag; perhaps also None or ""."""
    others = set(_members(kind)) - {NoneType, _EMPTY_TEXT}
    return others == {str, bool} or (len(others) == 1 and others.pop() in _SCALARS)


def _is_generic(origin: object) -> Callable[[Any], bool]:
    return lambda kind: get_origin(kind) is origin


def _scalar_hook(kind: Any) -> _Hook:
    members = frozenset(_members(kind))
    (expected,) = {str} if str in members else members & _SCALARS.keys()

    def structure_scalar(item: Json, _: Any) -> Any:
        if type(item) in members:
            return item
        if expected is float and type(item) is int:
            return float(item)
        if isinstance(item, str) and (expected is str or (not item and _EMPTY_TEXT in members)):
            return str(item)
        raise _Mismatch(f"must be {_SCALARS[expected]}")

    return structure_scalar


def _structure_enum(item: Json, expected: type[StrEnum]) -> StrEnum:
    try:
        return expected(item)
    except ValueError:
        raise _Mismatch(f"must be one of {', '.join(each.value for each in expected)}") from None


def _only_for(shapes: Any, name: str, hook: _Hook, *, counted: bool) -> _Hook:
    """Guard one of cattrs' hooks, which would take any iterable for a list, text included."""

    def structure_guarded(item: Json, kind: Any) -> Any:
        if not isinstance(item, shapes):
            raise _Mismatch(f"must be {name}")
        # Counted before they are read, because each wrong item costs an exception.
        if counted and len(item) > limits.ITEMS:
            raise _Mismatch(f"has {len(item):,} items; the limit is {limits.ITEMS:,}")
        return hook(item, kind)

    return structure_guarded


@cache
def _compiled(cls: Any, converter: cattrs.Converter) -> _Hook:
    overrides: dict[str, Any] = {
        field.name: override(rename=field.metadata.get("json_name")) for field in attrs.fields(cls)
    }
    return make_dict_structure_fn(cls, converter, **overrides)


@cache
def _converter(*, strict: bool = False, detailed: bool = False) -> cattrs.Converter:
    """`strict` refuses unknown keys and long lists. `detailed` finds every mistake, with its path.

    A detailed converter's functions take three times as long to compile.
    """
    converter = cattrs.Converter(forbid_extra_keys=strict, detailed_validation=detailed)

    def structure_class(item: Json, cls: Any) -> Any:
        # Compiled here, because cattrs would also compile each class within, once for each field.
        if not isinstance(item, _OBJECTS):
            raise _Mismatch("must be an object")
        return _compiled(cls, converter)(item, cls)

    # These two give a list and a dict, which the value that gets them freezes.
    def tuple_hook(kind: Any) -> _Hook:
        hook = converter.get_structure_hook(GenericAlias(list, get_args(kind)[0]))
        return _only_for((list, tuple), "a list", hook, counted=strict)

    def mapping_hook(kind: Any) -> _Hook:
        hook = converter.get_structure_hook(GenericAlias(dict, get_args(kind)))
        return _only_for(_OBJECTS, "an object", hook, counted=strict)

    def structure_payload(item: Json, _: type) -> Payload:
        cls = PAYLOAD_KINDS.get(item["kind"])
        return converter.structure(item, cls) if cls else MiscPayload(details=item)

    for scalar in _SCALARS:  # By class as well, because cattrs' own outrank any predicate.
        converter.register_structure_hook(scalar, _scalar_hook(scalar))
    converter.register_structure_hook(StrEnum, _structure_enum)
    converter.register_structure_hook_factory(_is_scalar, _scalar_hook)
    converter.register_structure_hook_factory(_is_generic(tuple), tuple_hook)
    converter.register_structure_hook_factory(_is_generic(Mapping), mapping_hook)
    converter.register_structure_hook_func(attrs.has, structure_class)
    converter.register_structure_hook_func(lambda it: it is Payload, structure_payload)
    return converter


_quick = _converter()


def structure(item: Json, cls: type[T]) -> T:
    """Build a value from JSON that we wrote. Fields of a later version are passed over.

    Raises:
        cattrs.BaseValidationError: A field is missing or wrong.
        ValueError: `item` itself has the wrong shape.
    """
    try:
        return _quick.structure(item, cls)
    except Exception:  # It may be of any kind, and does not say where. Do it again, slowly.
        return _converter(detailed=True).structure(item, cls)


def decode(data: bytes, cls: type[T]) -> T:
    """As `structure`, from encoded JSON."""
    return structure(orjson.loads(data), cls)


def structure_event(item: Json) -> Event:
    """Build the event that `type` names. One of an unknown type is kept, as an `AgentUpdate`."""
    cls: Any = EVENT_TYPES.get(item["type"])
    if cls:
        event: Event = _compiled(cls, _quick)(item, cls)  # The hot path, so with no dispatch.
        return event
    return AgentUpdate(raw=item, **{name: item[name] for name in ENVELOPE})


def validate(item: Json, cls: type[T], where: str, *, allow_extra_keys: bool = False) -> T:
    """Build a value from what a user wrote, or raise InvalidRequest naming each mistake."""
    try:
        return _converter(strict=not allow_extra_keys, detailed=True).structure(item, cls)
    except (cattrs.BaseValidationError, _Mismatch) as error:
        match getattr(error, "exceptions", ()):
            case [InvalidRequest(fields=[_, *_]) as refusal]:  # It says where already.
                raise refusal from None
        mistakes = list(_mistakes(error, ()))
        raise InvalidRequest(f"{where}: {_first_few(mistakes, '; ')}") from None


def _mistakes(error: Exception, path: tuple[str, ...]) -> Iterator[str]:
    """As `cattrs.transform_error`, but the path comes first, and a huge key is not repeated."""
    if isinstance(error, (cattrs.ClassValidationError, cattrs.IterableValidationError)):
        in_parts, in_the_whole = error.group_exceptions()
        for inner, note in in_parts:
            key = note.name if isinstance(note, cattrs.AttributeValidationNote) else note.index
            yield from _mistakes(inner, (*path, shorten(str(key))))
        for inner in in_the_whole:
            yield from _mistakes(inner, path)
    elif isinstance(error, cattrs.ForbiddenExtraKeysError):
        known = ", ".join(field.name for field in attrs.fields(error.cl)) or "none"
        keys = sorted(shorten(str(key)) for key in error.extra_fields)
        unknown = _first_few([repr(".".join((*path, key))) for key in keys], ", ")
        yield f"unknown key {unknown} (known: {known})"
    else:
        problem = "is missing" if isinstance(error, KeyError) else str(error)
        yield f"{'.'.join(path)} {problem}".strip()


def _first_few(items: list[str], separator: str) -> str:
    shown = items[:_MISTAKES_SHOWN]
    if len(items) > len(shown):
        shown.append(f"and {len(items) - len(shown):,} more")
    return separator.join(shown)


def _by_content(item: Any) -> Json:
    """Turn a user's own object, a typed answer, into JSON by what it holds, not by its hints.

    cattrs would keep its sets, and stop at a `list["Node"]`.
    """
    if attrs.has(type(item)):
        item = attrs.asdict(item, recurse=False)
    elif dataclasses.is_dataclass(item):
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    elif hasattr(item, "model_dump"):  # A pydantic model.
        return item.model_dump(mode="json", by_alias=True)
    if isinstance(item, Mapping):
        return {key: _by_content(child) for key, child in item.items()}
    if isinstance(item, (list, tuple, set, frozenset)):
        return [_by_content(child) for child in item]
    return str(item) if isinstance(item, PurePath) else item


@cache
def _fields_hook(cls: type, without: tuple[str, ...] = ()) -> Callable[[Any], dict[str, Any]]:
    """Make a function that gives a value's fields as a dict, only one level deep.

    orjson walks the rest much faster than we could, and calls `_plain` for what is not JSON.
    """
    overrides: dict[str, Any] = {
        field.name: override(
            rename=field.metadata.get("json_name"),
            omit=field.name in without,
            omit_if_default="omit_if_default" in field.metadata,
            unstruct_hook=_by_content if "as_given" in field.metadata else identity,
        )
        for field in attrs.fields(cls)
    }
    return make_dict_unstructure_fn(cls, _quick, **overrides)


@cache
def _plain_hook(cls: type) -> Callable[[Any], Json]:
    if not attrs.has(cls):
        raise TypeError(f"{cls.__name__} is not JSON")
    its_fields = _fields_hook(cls)
    if issubclass(cls, Payload):
        return lambda item: {"kind": item.kind, **its_fields(item)}
    if issubclass(cls, Event):
        return lambda item: {"type": item.type, **its_fields(item)}
    return its_fields


def _plain(item: Any) -> Json:
    cls: type = type(item)
    return item.copy() if cls is FrozenMap else _plain_hook(cls)(item)


def encode(item: Any) -> bytes:
    """Encode a value, or plain JSON that may hold values."""
    try:
        return orjson.dumps(item, _plain)
    except TypeError as error:  # orjson wraps whatever its hook raises, a Ctrl-C too.
        if isinstance(error.__cause__, KeyboardInterrupt):
            raise error.__cause__ from None
        raise


def encode_fields(event: Event) -> bytes:
    """Encode what an event has besides its type and envelope, which the journal adds as bytes."""
    cls: type = type(event)
    return encode(_fields_hook(cls, ENVELOPE)(event))


def to_json(item: Any) -> Json:
    """Return an event, payload, result or other value as plain dicts and lists of your own.

    The result has the shape that `--format json` and the API give, and `json.dumps` takes it.

    Raises:
        TypeError: If `item` holds something that is neither one of our values nor JSON.
    """
    return orjson.loads(encode(item))


def encode_request(request: Any) -> bytes:
    """Encode what a user passed in, or raise InvalidRequest naming the field that cannot be."""
    try:
        return encode(request)
    except TypeError:
        for field in attrs.fields(type(request)):
            try:
                encode(getattr(request, field.name))
            except TypeError as error:
                raise InvalidRequest(f"{field.name} cannot be sent: {error}") from None
        raise
