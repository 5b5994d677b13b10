"""What a tool call does, in the same shape whichever agent made it."""

from collections.abc import Mapping
from typing import ClassVar

from kandev_trio.model.values import Json, value


@value
class Payload:
    """The base of the payload kinds. `truncated` says that a field was cut at its limit."""

    kind: ClassVar[str]
    truncated: bool = False


@value
class Diff:
    """One change to a file. `old_text` is None for a new file."""

    path: str
    old_text: str | None = None
    new_text: str = ""


@value
class ReadPayload(Payload):
    kind = "read"
    path: str | None = None
    output: str = ""


@value
class EditPayload(Payload):
    kind = "edit"
    path: str | None = None
    diffs: tuple[Diff, ...] = ()
    output: str = ""


@value
class ShellPayload(Payload):
    kind = "shell"
    command: str = ""
    output: str = ""
    exit_status: int | None = None


@value
class SearchPayload(Payload):
    kind = "search"
    query: str | None = None
    path: str | None = None
    output: str = ""


@value
class FetchPayload(Payload):
    kind = "fetch"
    url: str | None = None
    query: str | None = None
    output: str = ""


@value
class SubagentPayload(Payload):
    kind = "subagent"
    description: str | None = None
    prompt: str | None = None
    output: str = ""


@value
class GenericPayload(Payload):
    """A tool that has no kind of its own: its input and output as the agent sent them."""

    kind = "generic"
    input: Json = None
    output: Json = None


@value
class MiscPayload(Payload):
    """A step that is no tool in the usual sense, such as thinking or switching mode."""

    kind = "misc"
    details: Json = None


# Listed, not collected from subclasses: a user's subclass must not change what is decoded.
PAYLOAD_KINDS: Mapping[str, type[Payload]] = {
    cls.kind: cls
    for cls in (
        ReadPayload,
        EditPayload,
        ShellPayload,
        SearchPayload,
        FetchPayload,
        SubagentPayload,
        GenericPayload,
        MiscPayload,
    )
}
