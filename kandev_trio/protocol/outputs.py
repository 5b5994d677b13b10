"""Answers that programs can use: the last message as JSON that fits a schema.

`jsonschema` is slow to import, and a schema can be slow to apply, so keep both off Trio's thread.
"""

import re
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime
from functools import lru_cache, partial
from itertools import islice
from typing import TYPE_CHECKING

import orjson

from kandev_trio.protocol import codec, limits
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.validation import check_size, shorten
from kandev_trio.protocol.values import TOO_DEEP, Json, freeze

if TYPE_CHECKING:
    from jsonschema import ValidationError
    from jsonschema.protocols import Validator

MISTAKES_TOLD = 10
_MISTAKE_CHARACTERS = 300


def request_for(schema: Json) -> str:
    """The text that asks for such an answer. It is added to the prompt: ACP has no field for it."""
    text = codec.encode(_unwrapped(schema)).decode()
    return (
        "\n\n<output-format>\nWhen you are done, your last message must be one JSON value and "
        f"nothing else. It must fit this JSON Schema:\n{text}\n</output-format>"
    )


def read(message: str) -> Json:
    """The JSON that a message is, or that its one fenced block holds. Raises ValueError."""
    with suppress(ValueError):
        return orjson.loads(message)
    if len(blocks := list(_fenced_blocks(message))) > 1:
        raise ValueError(f"it has {len(blocks)} fenced blocks, and must have just one")
    try:
        return orjson.loads(blocks[0] if blocks else message)
    except ValueError as error:
        raise ValueError(f"it is not JSON ({error})" if message else "there was none") from None


def of(turn: TurnInfo, final_text: str) -> Json:
    """The turn's output, or None unless it was asked for and fits."""
    return read(final_text) if turn.output_fits and final_text else None


def problem_with(message: str, schema: Json) -> str | None:
    """Why a last message is no answer, in words for the agent. None if it is one."""
    try:
        return "; ".join(mistakes_in(read(message), schema)) or None
    except ValueError as error:
        return str(error)


def mistakes_in(item: Json, schema: Json, *, only_ambiguous: bool = False) -> list[str]:
    """The first few ways in which `item` breaks the schema, each with its JSON path.

    With `only_ambiguous`, just those where a conversion would be a guess.
    """
    try:
        found = _validator(schema).iter_errors(item)
        kept = filter(_is_ambiguous, found) if only_ambiguous else found
        errors = list(islice(kept, MISTAKES_TOLD))
    except RecursionError:
        return ["it is nested too deeply, or the schema refers to itself without end"]
    return [f"at {each.json_path}, {each.message[-_MISTAKE_CHARACTERS:]}" for each in errors]


def check_shape(schema: Json, what: str) -> None:
    """The part of `check_schema` that is quick enough for Trio's thread."""
    if not isinstance(schema, Mapping):
        raise InvalidRequest(f"{what} must be a JSON Schema, which is an object")
    try:
        encoded = codec.encode(freeze(schema))  # As a request carries it.
    except TypeError as error:
        raise InvalidRequest(f"{what} is not JSON: {error}") from None
    check_size(len(encoded), what, limits.MIB)
    if codec.encode(TOO_DEEP) in encoded:
        raise InvalidRequest(f"{what} is nested too deeply: over {limits.JSON_DEPTH} levels")


def check_schema(schema: Json, what: str = "output_schema") -> None:
    """Raise InvalidRequest unless it is a JSON Schema whose references are all its own."""
    from jsonschema import SchemaError
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    check_shape(schema, what)
    plain = _unwrapped(schema)
    try:
        # With no formats, because that of a pattern would be Python's. Patterns are checked below.
        _validator_class(plain).check_schema(plain, format_checker=None)  # type: ignore[call-arg]
    except SchemaError as error:
        problem = f"at {error.json_path}, {error.message[:_MISTAKE_CHARACTERS]}"
        raise InvalidRequest(f"{what} is not a valid JSON Schema: {problem}") from None
    except RecursionError:
        raise InvalidRequest(f"{what} is nested too deeply") from None

    root = Resource.from_contents(plain, default_specification=DRAFT202012)
    todo = [(root, Registry().resolver_with_root(root))]
    while todo:
        resource, resolver = todo.pop()
        todo += [(each, resolver.in_subresource(each)) for each in resource.subresources()]
        contents = resource.contents if isinstance(resource.contents, dict) else {}
        _check_patterns(contents, what)
        for reference in (contents.get("$ref"), contents.get("$dynamicRef")):
            try:
                if isinstance(reference, str):
                    resolver.lookup(reference)
            except (Unresolvable, ValueError):
                raise InvalidRequest(
                    f"{what} refers to {reference!r}, which is not in it. Nothing is fetched: "
                    "put that schema under $defs"
                ) from None


def warning_about(schema: Json, what: str) -> str | None:
    """A warning if the schema demands nothing, as when it is really a sample answer.

    JSON Schema ignores unknown keywords, so those are valid schemas, which any answer fits.
    """
    from jsonschema import Draft202012Validator

    if schema and _unwrapped(schema).keys().isdisjoint(Draft202012Validator.VALIDATORS):
        keywords = 'no keyword such as "type" or "properties"'
        return f"{what} has {keywords} at its top, so any JSON may fit it."
    return None


def _is_ambiguous(error: "ValidationError") -> bool:
    """pydantic would read `true` as 1, and the year 2024 as a moment in 1970."""
    wanted = error.schema.get("format") if isinstance(error.schema, dict) else None
    is_guess = isinstance(error.instance, bool) or wanted in ("date", "date-time")
    return is_guess or any(map(_is_ambiguous, error.context or ()))


def _unwrapped(schema: Json) -> Json:
    """The schema as plain JSON, and without OpenAI's wrapper, which any answer would fit."""
    match plain := codec.to_json(schema):
        case {"type": "json_schema", "json_schema": {"schema": dict(inner)}}:
            return inner
        case {"schema": dict(inner), **rest} if rest.get("type", "json_schema") == "json_schema":
            return inner if rest.keys() <= {"type", "name", "description", "strict"} else plain
    return plain


def _check_patterns(schema: Json, what: str) -> None:
    """Raise InvalidRequest unless we can apply the patterns at the top of this schema."""
    try:
        if isinstance(pattern := schema.get("pattern"), str):
            _matcher(pattern)
        for pattern in schema.get("patternProperties", ()):
            re.compile(pattern)
    except (re.error, OverflowError) as error:
        raise InvalidRequest(
            f"{what} has the pattern {shorten(pattern)!r}, which Python cannot read: {error}"
        ) from None


@lru_cache
def _matcher(pattern: str) -> Callable[[str], object]:
    r"""A function that says whether a text has a match. Raises `re.error`.

    A schema's patterns are JavaScript's. Python lacks its `\p{L}` and `(?<name>...)`, which
    pydantic's engine has. That one lacks look-around, so it is only the second choice.
    """
    try:
        return re.compile(pattern).search
    except re.error:
        from pydantic_core import SchemaError, SchemaValidator, core_schema

        with suppress(SchemaError):
            return SchemaValidator(core_schema.str_schema(pattern=pattern)).isinstance_python
        raise


def _pattern_keyword(
    _: object, pattern: str, item: Json, schema: Json
) -> "Iterator[ValidationError]":
    from jsonschema import ValidationError

    if isinstance(item, str) and not _matcher(pattern)(item):
        yield ValidationError(f"{item!r} does not match {pattern!r}")


def _fenced_blocks(message: str) -> Iterator[str]:
    """The text of each Markdown code block. A closing fence may also end the block's last line."""
    fence, block = "", list[str]()
    for line in map(str.rstrip, message.split("\n")):
        if not fence:
            if opening := re.match(r"[ \t]*(```+|~~~+)", line):
                fence, block = opening[1], []
        elif line.endswith(fence):
            yield "\n".join([*block, line.rstrip(fence[0])])
            fence = ""
        else:
            block.append(line)


def _validator_class(plain: Json) -> "type[Validator]":
    from jsonschema import Draft202012Validator, validators

    is_named = isinstance(plain.get("$schema"), str)
    return validators.validator_for(plain if is_named else {}, default=Draft202012Validator)


def _validator(schema: Json) -> "Validator":
    from jsonschema import FormatChecker, validators
    from referencing import Registry

    formats = FormatChecker(["uuid"])
    formats.checks("date", ValueError)(partial(_reads_as, date))
    formats.checks("date-time", ValueError)(partial(_reads_as, datetime))
    plain = _unwrapped(schema)
    extend: Callable[..., type[Validator]] = validators.extend
    cls = extend(_validator_class(plain), {"pattern": _pattern_keyword})
    plain.pop("$schema", None)  # Or a `$ref` to the root would go back to the plain class.
    registry = Registry[Json]()  # The default one would fetch.
    return cls(plain, registry=registry, format_checker=formats)


def _reads_as(kind: type[date], item: object) -> bool:
    """Raise ValueError unless text is a `kind`. A program gets these formats as objects."""
    if not isinstance(item, str):
        return True
    # Python also reads 20240101, which pydantic takes for seconds since 1970.
    return bool(kind.fromisoformat(item) and re.match(r"\d{4}-\d\d-\d\d", item))
