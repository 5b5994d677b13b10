"""What the backend and agentctl say about one execution. `packets` has the rest of the link.

A frame holds lines, each `TYPE {fields}`. An event's line goes into the journal as it is,
undecoded; the messages below are the only ones that the backend reads.
"""

from collections.abc import Iterator, Mapping
from enum import StrEnum
from typing import ClassVar

import attrs
import orjson

from kandev_trio.protocol import codec
from kandev_trio.protocol.agent import Abilities as Abilities
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.events import (
    BlockedHost,
    Event,
    PermissionRequested,
    PlanWindow,
    TurnStalled,
)
from kandev_trio.protocol.mcp import McpServer
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.prompts import Attachment
from kandev_trio.protocol.sandbox import Sandbox
from kandev_trio.protocol.values import Json, value

VERSION = 2
"""Within a version, only optional fields are added. The two ends may be of different releases."""
PATH = "/link"
MESSAGE_TYPES: dict[bytes, type["Message"]] = {}

Encoded = tuple[bytes, bytes]
"""An event's type, and the JSON object of its own fields."""


class Stage(StrEnum):
    """What we were doing, or what broke, when a fault arose."""

    SPAWN = "spawn"
    START = "start"
    LOAD = "load"
    SETTINGS = "settings"
    PROMPT = "prompt"
    EXIT = "exit"
    PROTOCOL = "protocol"
    FOLDER = "folder"
    """The session's folder is not on its machine."""
    RUNTIME = "runtime"
    SETUP = "setup"
    SANDBOX = "sandbox"
    OUTPUT = "output"
    INTERNAL = "internal"
    HALTED = "halted"
    UNREACHABLE = "unreachable"
    MISCONFIGURED = "misconfigured"
    """As UNREACHABLE, for a cause that does not pass by itself."""
    LOST = "lost"
    SILENT = "silent"
    """The agent has said nothing for too long, with no tool call open."""
    HUNG = "hung"
    """The same, in a tool call."""
    LOOP = "loop"


@value
class Fault:
    """The evidence about an error, for the classifier. Secrets are masked already."""

    stage: Stage = attrs.field(metadata={"json_name": "phase"})
    """Leftovers files hold faults, and later releases read those, so its JSON name is fixed."""
    message: str
    stderr: str = ""
    auth_required: bool = False
    auth_methods: tuple[str, ...] = ()
    from_provider: bool = False
    """A structured field says that `message` is the model provider's error."""
    provider_status: int | None = None
    provider_kind: str | None = None
    plan_used_up: bool = False
    """A structured field says so."""
    retry_at: str | None = None
    """When the error says that a limit lifts."""
    retry_after: float | None = None
    """The same, in seconds from when the error came."""
    machine: str | None = None
    """The machine that reported it, if that is not this one."""
    stopped_by: Reason | None = None
    """It is no error after all: the execution was halted, and its turn stops for this reason."""
    for_good: bool = False
    """It was halted by a person, as with `scancel`, so it is not retried."""


class FaultError(Exception):
    """Raised by a step of a turn that cannot be done. The turn ends with its `fault`."""

    def __init__(self, fault: Fault) -> None:
        super().__init__(fault.message)
        self.fault = fault


def halted(reason: str) -> Fault:
    """For an execution that was ended from outside, as by the end of its lease."""
    return Fault(stage=Stage.HALTED, message=reason, stopped_by=Reason(reason))


def unreachable(machine: str | None, problem: object, *, lasts: bool = False) -> Fault:
    """For a turn that could not begin on its machine. If the cause `lasts`, it is not retried."""
    stage = Stage.MISCONFIGURED if lasts else Stage.UNREACHABLE
    return Fault(stage=stage, message=f"cannot reach the machine {machine}: {problem}")


def untrusted_fault(what: str) -> Fault:
    """For a machine that has sent what no agentctl would."""
    message = f"the machine sent what kandev-trio never would ({what})"
    return Fault(stage=Stage.PROTOCOL, message=message)


def internal_fault(bug: BaseException) -> Fault:
    """For a bug of ours. Only the log gets its text, which may hold anything."""
    while isinstance(bug, BaseExceptionGroup):
        bug = bug.exceptions[0]
    return Fault(stage=Stage.INTERNAL, message=f"internal error: {type(bug).__name__}")


class Message:
    __slots__ = ()
    type: ClassVar[bytes]

    def __init_subclass__(cls) -> None:
        cls.type = b"link." + cls.__name__.encode()
        MESSAGE_TYPES[cls.type] = cls


# From the backend.


@value
class Start(Message):
    command: tuple[str, ...]
    cwd: str
    env: Mapping[str, str] = attrs.field(repr=False)
    tag: str
    timeout: float
    conversation_id: str | None = None
    model: str | None = None
    mode: str | None = None
    auth_method: str | None = None
    asking_mode: str | None = None
    """The mode in which the agent asks before it acts. An explicit `mode` outranks it."""
    mcp_servers: Mapping[str, McpServer] = attrs.field(factory=dict)
    skips_unusable_servers: bool = False
    """An editor gives every agent all its servers, so one that this agent lacks is no error."""
    agent_options: Mapping[str, str] = attrs.field(factory=dict)
    instructions: str | None = None
    cost_left: float | None = None
    """For an agent that can stop itself at a cost."""
    awaits_login: bool = False
    """`Ready` waits for the agent's report of its log-in, which a turn can do without."""
    agent: Agent | None = attrs.field(default=None, repr=False)
    """An agentctl on another machine makes the environment from its own, and only adds `env`."""
    landmarks: tuple[str, ...] = ()
    """The paths that rules name. Each request about files says where they lead just then."""
    sandbox: Sandbox | None = None
    """With one, `env` stays outside, to fill in MCP servers and to mask secrets."""


@value
class Run(Message):
    """In place of `Start`: run a shell command of the user's, supervised like an agent."""

    command: str
    cwd: str
    env: Mapping[str, str] = attrs.field(repr=False)
    tag: str
    timeout: float
    agent: Agent | None = attrs.field(default=None, repr=False)
    sandbox: Sandbox | None = None


@value
class Prompt(Message):
    text: str
    attachments: tuple[Attachment, ...]
    stall_notice: float
    cause: str | None = None
    """Why it is sent, unless it is a person's own prompt."""


@value
class Skip(Message):
    """In place of a prompt that was cancelled before it arrived. It is answered `cancelled`."""


@value
class Cancel(Message):
    await_commands: bool
    """Hold the answer back while a shell command of the turn still runs."""


@value
class Permit(Message):
    permission_id: str
    option_id: str | None


@value
class Landmarks(Message):
    """The rules have changed. These replace `Start.landmarks`."""

    paths: tuple[str, ...]


@value
class Stop(Message):
    patience: float
    """Seconds for all the polite steps together."""


# From agentctl.


@value
class Ready(Message):
    pid: int
    conversation_id: str
    abilities: Abilities


@value
class Answered(Message):
    """The prompt's answer: a stop reason or a fault."""

    stop_reason: str | None = None
    fault: Fault | None = None
    empty: bool = False
    """The agent said and did nothing at all, except perhaps to repeat the fault."""
    is_over_budget: bool = False
    """In place of either: it has stopped itself at `Start.cost_left`."""


@value
class Invocation:
    """A command that a line runs, with its quotes removed."""

    words: tuple[str, ...]
    assignments: tuple[str, ...] = ()
    leads_to: tuple[str, ...] | None = None
    """For a `cd`: every folder in which it may end, if that can be told."""


@value
class Script:
    """A shell line as `permissions.commands` reads it. By default, nothing is known of it."""

    sure: tuple[Invocation, ...] = ()
    """All that it does, for allow rules. It is empty if no rule can allow the line."""
    possible: tuple[tuple[str, ...], ...] = ()
    """All that it is seen to run, or to hand to a program that runs it, for deny rules."""
    assignments: tuple[str, ...] = ()
    is_complete: bool = False
    """It can run nothing but `possible`."""


@value
class Asked(Message):
    """A permission request, with what the policy and the rules need to judge it.

    Paths travel absolute and with their symlinks resolved, which only agentctl's machine can do.
    They are None if that cannot be done.
    """

    request: PermissionRequested
    reads_only: tuple[str, ...] | None = None
    """If the tool only reads or searches files: all in its input that may be a path."""
    real_paths: tuple[str, ...] | None = None
    """The request's `paths`."""
    works_in: tuple[str, ...] | None = ()
    """The folder that a command is to run in, if the agent names one other than the session's."""
    user_home: str | None = None
    """What `~` means to the agent."""
    landmarks: Mapping[str, str] = attrs.field(factory=dict)
    """Where each of `Start.landmarks` leads."""
    script: Script | None = None
    """The payload's command. It is read once, and there, so that no session waits for another's."""
    runs_command: bool = False
    """The tool runs a command, even if its payload does not show which."""
    mcp_server: str | None = None
    """The server that the tool belongs to, if it is one that the agent was started with."""


@value
class Withdrawn(Message):
    permission_id: str


@value
class Stalled(Message):
    event: TurnStalled


@value
class Looping(Message):
    """The agent keeps failing at the tool call with this title. With None, it has got past that."""

    title: str | None


@value
class Titled(Message):
    title: str


@value
class Configured(Message):
    """The agent has changed these settings by itself, and not because we set them."""

    model: str | None = None
    mode: str | None = None
    agent_options: Mapping[str, str] = attrs.field(factory=dict)


@value
class Metered(Message):
    """Tokens are one turn's. `cost` is the agent's own running total."""

    input_tokens: int | None = None
    output_tokens: int | None = None
    cost: float | None = None
    currency: str | None = None
    context_used: int | None = None
    context_size: int | None = None
    plan: Mapping[str, PlanWindow] = attrs.field(factory=dict)

    @property
    def has_tokens(self) -> bool:
        return self.input_tokens is not None or self.output_tokens is not None


@value
class Ran(Message):
    """How a `Run` went. `exit_status` is None if it ran out of time."""

    exit_status: int | None
    output: str
    blocked: tuple[BlockedHost, ...] = ()


@value
class Blocked(Message):
    """The agent's sandbox has refused a host."""

    what: BlockedHost


@value
class Gone(Message):
    """Ends the last frame: the agent and all that it started have ended. No fault if we asked."""

    fault: Fault | None = None
    exited_cleanly: bool = False
    """It was asked to stop and exited with status 0, so it has had time to save its state."""


def encoded(event: Event) -> Encoded:
    """An event as the link carries it and the journal takes it."""
    return event.type.encode(), codec.encode_fields(event)


def to_line(item: Event | Message) -> bytes:
    """One line of a frame."""
    if isinstance(item, Event):
        return b"%s %s" % (item.type.encode(), codec.encode_fields(item))
    return b"%s %s" % (item.type, codec.encode(item))


def read_frame(frame: bytes) -> Iterator[Message | Encoded]:
    """Yield each message, and each event undecoded."""
    for line in frame.split(b"\n"):
        kind, _, fields = line.partition(b" ")
        cls = MESSAGE_TYPES.get(kind)
        yield codec.decode(fields, cls) if cls else (kind, fields)


def without_payload(tool_updated: bytes) -> Json:
    """Decode a `tool.updated` as far as its payload, which comes last and may be large."""
    end = tool_updated.find(b',"payload":')  # Inside a string, these quotes would be escaped.
    return orjson.loads(tool_updated if end < 0 else tool_updated[:end] + b"}")
