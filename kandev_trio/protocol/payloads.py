"""What a tool call does, in the same shape whichever agent made it."""

from collections.abc import Mapping
from typing import ClassVar

from kandev_trio.protocol.values import Json, left_out_if, value


@value
class Payload:
    """What a tool call does, in the same shape whichever agent made it.

    This is the base of the payloads of `ToolUpdated` and `PermissionRequested`. Tell them apart
    with `isinstance` or by `kind`. A field is None or empty until the agent reports it.

    Attributes:
        kind: The payload's name in JSON, such as `shell`.
        truncated: Whether a field was cut at its limit of 256 KiB.
    """

    kind: ClassVar[str]
    truncated: bool = False


@value
class Diff:
    """One change to a file, in an `EditPayload`.

    Attributes:
        path: The file.
        old_text: The text that is replaced, which may be the whole file or a part of it. None
            for a new file, or if the agent does not say.
        new_text: The text that takes its place.
    """

    path: str
    old_text: str | None = None
    new_text: str = ""


@value
class ReadPayload(Payload):
    """A tool call that reads a file.

    Attributes:
        path: The file, or the first if the call names several.
        output: What was read, as the agent reports it.
    """

    kind = "read"
    path: str | None = None
    output: str = ""


@value
class EditPayload(Payload):
    """A tool call that creates, changes, moves or deletes files.

    Attributes:
        path: The file, or the first if the call names several.
        diffs: The changes, as far as the agent reports them.
        output: What the tool said.
        action: `delete` or `move`, if the agent says that it is one of those.
    """

    kind = "edit"
    path: str | None = None
    diffs: tuple[Diff, ...] = ()
    output: str = ""
    action: str | None = left_out_if(None)


@value
class ShellPayload(Payload):
    """A tool call that runs a command.

    Attributes:
        command: The command line.
        output: What it has printed so far.
        exit_status: None while it runs, or if the agent does not report one.
    """

    kind = "shell"
    command: str = ""
    output: str = ""
    exit_status: int | None = None


@value
class SearchPayload(Payload):
    """A tool call that searches for files, or in them.

    Attributes:
        query: The text or pattern that is searched for.
        path: The file or folder that is searched.
        output: What was found.
    """

    kind = "search"
    query: str | None = None
    path: str | None = None
    output: str = ""


@value
class FetchPayload(Payload):
    """A tool call that fetches a page or searches the web.

    Attributes:
        url: The address that is fetched.
        query: The search terms, if it is a search.
        output: What came back.
    """

    kind = "fetch"
    url: str | None = None
    query: str | None = None
    output: str = ""


@value
class SubagentPayload(Payload):
    """A tool call that hands a task to another agent.

    Attributes:
        description: A short name for the task.
        prompt: What the other agent was told.
        output: What it answered.
    """

    kind = "subagent"
    description: str | None = None
    prompt: str | None = None
    output: str = ""


@value
class QuestionPayload(Payload):
    """A permission request that is really a choice among its options. Only a person picks one.

    Attributes:
        question: What the agent wants to know.
    """

    kind = "question"
    question: str = ""


@value
class PlanPayload(Payload):
    """A plan that the agent wants approved before it starts on it.

    Attributes:
        plan: Its text, usually Markdown.
    """

    kind = "plan"
    plan: str = ""


@value
class GenericPayload(Payload):
    """A tool call that has no kind of its own, such as most calls to MCP servers.

    Attributes:
        input: Its arguments, as the agent sent them: any JSON, frozen.
        output: Its result, likewise.
    """

    kind = "generic"
    input: Json = None
    output: Json = None


@value
class MiscPayload(Payload):
    """A step that is no tool in the usual sense, such as thinking or switching mode.

    Attributes:
        details: A frozen mapping of ACP's `tool_kind`, the `input` and the `output`. For a
            payload of a kind that this version does not know, it is that whole payload.
    """

    kind = "misc"
    details: Json = None


# Listed, not collected from subclasses: a user's subclass must not change what is decoded.
_PAYLOADS = (
    ReadPayload,
    EditPayload,
    ShellPayload,
    SearchPayload,
    FetchPayload,
    SubagentPayload,
    QuestionPayload,
    PlanPayload,
    GenericPayload,
    MiscPayload,
)
PAYLOAD_KINDS: Mapping[str, type[Payload]] = {cls.kind: cls for cls in _PAYLOADS}
