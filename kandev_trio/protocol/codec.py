"""Values to and from JSON, for every wire, store and configuration boundary."""

import dataclasses
from collections.abc import Callable, Mapping
from enum import StrEnum
from functools import cache, partial
from pathlib import PurePath
from types import GenericAlias
from typing import Any, Literal, TypeVar, get_args, get_origin

import attrs
import cattrs
import orjson
from cattrs.fns import identity
from cattrs.gen import make_dict_unstructure_fn, override

from kandev_trio.protocol import limits
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.events import ENVELOPE, EVENT_TYPES, AgentUpdate, Event
from kandev_trio.protocol.payloads import PAYLOAD_KINDS, MiscPayload, Payload
from kandev_trio.protocol.validation import shorten
from kandev_trio.protocol.values import FrozenMap, Json, scalar_types

T = TypeVar("T")

_EXPECTED = {str: "text", int: "a whole number", float: "a number", bool: "true or false"}
_MISTAKES_SHOWN = 10


class _Mismatch(ValueError):
    """Its message completes a sentence that begins with the field's name."""


def _structure_scalar(item: Any, expected: type) -> Any:
    # cattrs would coerce, and turn a list into "['a']" or "no" into True.
    if type(item) is expected:
        return item
    if expected is float and type(item) is int:
        return float(item)
    if expected is str and isinstance(item, str):
        return str(item)
    raise _Mismatch(f"must be {_EXPECTED[expected]}")


def _structure_setting(number: type, item: Any, _: object) -> Any:
    return item if item is None or item == "" else _structure_scalar(item, number)


def _structure_enum(item: Any, expected: type[StrEnum]) -> StrEnum:
    try:
        return expected(item)
    except ValueError:
        raise _Mismatch(f"must be one of {', '.join(each.value for each in expected)}") from None


def _expecting(
    shapes: tuple[type, ...], name: str, hook: Callable[[Any, Any], Any]
) -> Callable[[Any, Any], Any]:
    def structure(item: Any, expected: Any) -> Any:
        if not isinstance(item, shapes):
            raise _Mismatch(f"must be {name}")
        return hook(item, expected)

    return structure


def _class_hook(
    cls: type, converter: cattrs.Converter, forbid_extra_keys: bool
) -> Callable[[Any, Any], Any]:
    """cattrs would compile one, and one for each class within: a fifth of a command's time."""
    wanted = [(field.name, field, scalar_types(field.type)) for field in attrs.fields(cls)]
    names = {name for name, _, _ in wanted}

    def structure(item: Mapping[str, Any], _: type) -> Any:
        given: dict[str, Any] = {}
        errors: list[Exception] = []
        for name, field, as_they_are in wanted:
            try:
                if name in item or field.default is attrs.NOTHING:
                    given[name] = part = item[name]
                    if type(part) not in as_they_are:
                        given[name] = converter.structure(part, field.type)
            except Exception as error:
                error.add_note(cattrs.AttributeValidationNote(name, name, field.type))
                errors.append(error)
        if forbid_extra_keys and (unknown := item.keys() - names):
            errors.append(cattrs.ForbiddenExtraKeysError("", cls, unknown))
        if not errors:
            try:
                return cls(**given)
            except Exception as error:
                errors.append(error)
        raise cattrs.ClassValidationError(f"not a {cls.__name__}", errors, cls)

    return structure


def _make_converter(*, forbid_extra_keys: bool) -> cattrs.Converter:
    converter = cattrs.Converter()
    objects = (dict, Mapping)

    def structure_class(cls: type) -> Callable[[Any, Any], Any]:
        return _expecting(objects, "an object", _class_hook(cls, converter, forbid_extra_keys))

    def check_count(items: Any) -> None:
        # Before the items are read, because each wrong one costs an exception.
        if forbid_extra_keys and len(items) > limits.ITEMS:
            raise _Mismatch(f"has {len(items):,} items; the limit is {limits.ITEMS:,}")

    def structure_tuple(items: Any, expected: Any) -> Any:
        check_count(items)
        return converter.structure(items, _generic(list, get_args(expected)[0]))

    def structure_mapping(items: Any, expected: Any) -> Any:
        check_count(items)
        return converter.structure(items, _generic(dict, *get_args(expected)))

    def structure_payload(item: Json, _: type) -> Payload:
        cls = PAYLOAD_KINDS.get(item["kind"])
        return converter.structure(item, cls) if cls else MiscPayload(details=item)

    for scalar in _EXPECTED:
        converter.register_structure_hook(scalar, _structure_scalar)
    for number in (int, float):
        converter.register_structure_hook_func(
            _equals(number | Literal[""] | None), partial(_structure_setting, number)
        )
    converter.register_structure_hook(StrEnum, _structure_enum)
    converter.register_structure_hook_func(
        _originates_in(tuple), _expecting((list, tuple), "a list", structure_tuple)
    )
    converter.register_structure_hook_func(
        _originates_in(Mapping), _expecting(objects, "an object", structure_mapping)
    )
    converter.register_structure_hook_factory(attrs.has, structure_class)
    converter.register_structure_hook_func(_is(Payload), structure_payload)
    return converter


def _generic(origin: type, *arguments: Any) -> Any:
    return GenericAlias(origin, arguments)


def _originates_in(wanted: Any) -> Callable[[Any], bool]:
    return lambda cls: get_origin(cls) is wanted


def _equals(wanted: Any) -> Callable[[Any], bool]:
    return lambda cls: bool(cls == wanted)


def _is(wanted: Any) -> Callable[[Any], bool]:
    return lambda cls: cls is wanted


_converter = _make_converter(forbid_extra_keys=False)
_strict_converter = _make_converter(forbid_extra_keys=True)


def _by_content(item: Any) -> Json:
    """A program's own output. cattrs would keep its sets, and stop at a `list["Node"]`."""
    if attrs.has(type(item)):
        item = attrs.asdict(item, recurse=False)
    elif dataclasses.is_dataclass(item):
        item = {field.name: getattr(item, field.name) for field in dataclasses.fields(item)}
    if isinstance(item, Mapping):
        return {key: _by_content(child) for key, child in item.items()}
    if isinstance(item, (list, tuple, set, frozenset)):
        return [_by_content(child) for child in item]
    return str(item) if isinstance(item, PurePath) else item


@cache
def _fields_hook(cls: type, without: tuple[str, ...] = ()) -> Callable[[Any], dict[str, Any]]:
    """It goes one level deep. orjson walks the rest, and comes to `_plain` for what is not JSON."""
    overrides: dict[str, Any] = {
        field.name: override(
            omit=field.name in without,
            omit_if_default="omit_if_default" in field.metadata,
            unstruct_hook=_by_content if "as_given" in field.metadata else identity,
        )
        for field in attrs.fields(cls)
    }
    return make_dict_unstructure_fn(cls, _converter, **overrides)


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


def structure(item: Json, cls: type[T]) -> T:
    """Build a value from JSON that we wrote. Fields of a later version are passed over."""
    return _converter.structure(item, cls)


def decode(data: bytes, cls: type[T]) -> T:
    return structure(orjson.loads(data), cls)


def structure_event(item: Json) -> Event:
    if cls := EVENT_TYPES.get(item["type"]):
        return _converter.structure(item, cls)
    return AgentUpdate(raw=item, **{name: item[name] for name in ENVELOPE})


def validate(item: Json, cls: type[T], where: str, *, allow_extra_keys: bool = False) -> T:
    """Build a value from what a user wrote, or raise InvalidRequest naming each mistake."""
    try:
        return (_converter if allow_extra_keys else _strict_converter).structure(item, cls)
    except (cattrs.BaseValidationError, _Mismatch) as error:
        raise InvalidRequest(f"{where}: {_first_few(_mistakes(error, ()), '; ')}") from None


def _first_few(items: list[str], separator: str) -> str:
    more = len(items) - _MISTAKES_SHOWN
    return separator.join(items[:_MISTAKES_SHOWN] + [f"and {more:,} more"] * (more > 0))


def _mistakes(error: BaseException, path: tuple[str, ...]) -> list[str]:
    if isinstance(error, BaseExceptionGroup):
        return [
            mistake
            for inner in error.exceptions
            for mistake in _mistakes(inner, (*path, *_step(inner)))
        ]
    if isinstance(error, cattrs.ForbiddenExtraKeysError):
        known = ", ".join(field.name for field in attrs.fields(error.cl)) or "none"
        keys = sorted(shorten(str(key)) for key in error.extra_fields)
        unknown = _first_few([repr(".".join((*path, key))) for key in keys], ", ")
        return [f"unknown key {unknown} (known: {known})"]
    problem = "is missing" if isinstance(error, KeyError) else str(error)
    return [f"{'.'.join(path)} {problem}".strip()]


def _step(error: BaseException) -> tuple[str, ...]:
    """The key or index at which cattrs met this error."""
    for note in getattr(error, "__notes__", ()):
        if isinstance(note, cattrs.AttributeValidationNote):
            return (note.name,)
        if isinstance(note, cattrs.IterableValidationNote):
            return (shorten(str(note.index)),)
    return ()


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
