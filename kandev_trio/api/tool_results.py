"""Tells MCP's own form of a tool's result from a program's data that only resembles it."""

from base64 import b64decode
from typing import Annotated, Any, Literal, NotRequired

from pydantic import AfterValidator, ConfigDict, TypeAdapter, ValidationError, with_config
from typing_extensions import TypedDict

from kandev_trio.protocol.values import Json

_Base64 = Annotated[str, AfterValidator(lambda text: b64decode(text, validate=True))]


@with_config(ConfigDict(strict=True, extra="forbid"))
class _Exact(TypedDict):
    _meta: NotRequired[dict[str, Any]]


class _Block(_Exact):
    annotations: NotRequired[dict[str, Any]]


class _Text(_Block):
    type: Literal["text"]
    text: str


class _Media(_Block):
    type: Literal["image", "audio"]
    data: _Base64
    mimeType: str


class _Resource(_Exact):
    uri: str
    mimeType: NotRequired[str]


class _TextResource(_Resource):
    text: str


class _BlobResource(_Resource):
    blob: _Base64


class _Embedded(_Block):
    type: Literal["resource"]
    resource: _TextResource | _BlobResource


class _Link(_Block, _Resource):
    type: Literal["resource_link"]
    name: str
    title: NotRequired[str]
    description: NotRequired[str]
    size: NotRequired[int]
    icons: NotRequired[list[dict[str, Any]]]


class _Result(_Exact):
    content: list[_Text | _Media | _Embedded | _Link]
    isError: NotRequired[bool]
    structuredContent: NotRequired[dict[str, Any]]


_RESULT = TypeAdapter(_Result)


def is_result(item: Json) -> bool:
    """Whether it has only valid blocks, and no key that an agent would drop."""
    try:
        _RESULT.validate_python(item)
    except ValidationError:
        return False
    return True
