"""Answers that programs can use: the last message as JSON that fits a schema.

`jsonschema` is slow to import, and a schema can be slow to apply, so keep both off Trio's thread.
"""

import re
from collections.abc import Iterator, Mapping
from contextlib import suppress
from datetime import date, datetime
from functools import partial
from itertools import islice
from typing import TYPE_CHECKING

import orjson

from kandev_trio.protocol import codec, limits
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.validation import check_size
from kandev_trio.protocol.values import Json

if TYPE_CHECKING:
    from jsonschema.protocols import Validator

_MISTAKES_TOLD = 10
_MISTAKE_CHARACTERS = 300


def request_for(schema: Json) -> str:
    """The text that asks for such an answer. It is added to the prompt: ACP has no field for it."""
    return (
        "\n\n<output-format>\nWhen you are done, your last message must be one JSON value and "
        f"nothing else. It must fit this JSON Schema:\n{codec.encode(schema).decode()}\n"
        "</output-format>"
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


def mistakes_in(item: Json, schema: Json) -> list[str]:
    """The first few ways in which `item` breaks the schema, each with its JSON path."""
    try:
        errors = list(islice(_validator(schema).iter_errors(item), _MISTAKES_TOLD))
    except RecursionError:
        return ["it is nested too deeply, or the schema refers to itself without end"]
    return [f"at {each.json_path}, {each.message[-_MISTAKE_CHARACTERS:]}" for each in errors]


def check_shape(schema: Json, what: str) -> None:
    """The part of `check_schema` that is quick enough for Trio's thread."""
    if not isinstance(schema, Mapping):
        raise InvalidRequest(f"{what} must be a JSON Schema, which is an object")
    try:
        check_size(len(codec.encode(schema)), what, limits.MIB)
    except TypeError as error:
        raise InvalidRequest(f"{what} is not JSON: {error}") from None


def check_schema(schema: Json, what: str = "output_schema") -> None:
    """Raise InvalidRequest unless it is a JSON Schema whose references are all its own."""
    from jsonschema import SchemaError
    from referencing import Registry, Resource
    from referencing.exceptions import Unresolvable
    from referencing.jsonschema import DRAFT202012

    check_shape(schema, what)
    plain = codec.to_json(schema)
    try:
        _validator_class(plain).check_schema(plain)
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
    """A warning if the schema demands nothing, as when it is really a sample answer or a wrapper.

    JSON Schema ignores unknown keywords, so those are valid schemas, which any answer fits.
    """
    from jsonschema import Draft202012Validator

    if schema and schema.keys().isdisjoint(Draft202012Validator.VALIDATORS):
        keywords = 'no keyword such as "type" or "properties"'
        return f"{what} has {keywords} at its top, so any JSON may fit it."
    return None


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
    from jsonschema import FormatChecker
    from referencing import Registry

    formats = FormatChecker(())
    formats.checks("date", ValueError)(partial(_reads_as, date))
    formats.checks("date-time", ValueError)(partial(_reads_as, datetime))
    plain = codec.to_json(schema)
    registry = Registry[Json]()  # The default one would fetch.
    return _validator_class(plain)(plain, registry=registry, format_checker=formats)


def _reads_as(kind: type[date], item: object) -> bool:
    """Raise ValueError unless text is a `kind`. A program gets these formats as objects."""
    return not isinstance(item, str) or bool(kind.fromisoformat(item))
