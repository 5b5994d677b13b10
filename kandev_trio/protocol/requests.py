"""Everything that can be asked of a supervisor, in process or over the API, and the answers.

The answers come first. Each request then declares its `action`, which names it on the wire, its
`Nature`, and the type of its answer. A request checks its fields as it is made, so that the
backend, the API and the command line all refuse the same things in the same words.
"""

from collections.abc import Mapping
from enum import Flag, auto
from functools import partial
from typing import Any, ClassVar, Generic, Self, TypeVar, get_args

import attrs

from kandev_trio.protocol import outputs, validation
from kandev_trio.protocol.agent import Abilities
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.events import BlockedHost, Failure
from kandev_trio.protocol.info import Runtime, SessionInfo, TurnInfo
from kandev_trio.protocol.outcome import By
from kandev_trio.protocol.prompts import Attachment, check_prompt
from kandev_trio.protocol.sandbox import Sandbox
from kandev_trio.protocol.settings import (
    SETTINGS,
    Policy,
    SettingChanges,
    Settings,
    Validator,
    check_setting,
)
from kandev_trio.protocol.values import Json, evolve, fields, value
from kandev_trio.protocol.work import Loss, MergeResult, SessionDiff

R = TypeVar("R")

ACTIONS: dict[str, type["Request[Any]"]] = {}

# A field means the same in every request that has it. Any other text gets `check_text`.
_CHECKS: dict[str, Validator] = {
    **{name: partial(check_setting, name) for name in SETTINGS},
    "after": validation.check_seq,
    "blocked": validation.check_hosts,
    "by": partial(validation.check_choice, choices=(By.USER, By.NOBODY)),
    "check": lambda it, what: (
        None if isinstance(it, bool) else validation.check_shell_command(it, what)
    ),
    "command": validation.check_command,
    "env": validation.check_environment,
    "keep_turns": validation.check_amount,
    "max_attempts": validation.check_count,
    "message": validation.check_message,
    "since": validation.check_amount,
    "setup": validation.check_shell_command,
    "until": validation.check_shell_command,
    "option_id": lambda text, what: None,  # Whatever the agent offered must be answerable.
    "output_schema": outputs.check_shape,
    "prompt": lambda text, what: None,  # `SendPrompt` checks it together with its attachments.
    "timeout": validation.check_seconds,
}


class Nature(Flag):
    """What those who carry or perform a request must know about it."""

    NONE = 0
    WAITS = auto()
    """It may wait for more than the store, so later requests on its connection go ahead."""
    REPEATABLE = auto()
    """Twice does no more than once, so a client sends it again if its answer was lost."""
    WRITES_NOTHING = auto()
    """It is answered even while the store is locked."""
    SYNCS = auto()
    """It takes effect in its turn. Its answer then waits for the disk, and holds nothing up."""
    READS = WRITES_NOTHING | REPEATABLE


@value
class Request(Generic[R]):
    """A request whose answer is an `R`. Making one with a bad field raises InvalidRequest.

    Only a subclass that adds fields needs `@value`, which costs every command some start-up time.
    """

    action: ClassVar[str]
    nature: ClassVar[Nature] = Nature.NONE

    def __init_subclass__(cls) -> None:
        if "action" in vars(cls):
            ACTIONS[cls.action] = cls

    def __attrs_post_init__(self) -> None:
        for field in fields(type(self)):
            given = getattr(self, field.name)
            try:
                if given is not None and field.name in _CHECKS:
                    _CHECKS[field.name](given, field.name)
                elif isinstance(given, str):
                    validation.check_text(given, field.name)
            except InvalidRequest as error:
                raise error.about(field.name) from None

    @property
    def may_wait(self) -> bool:
        """Whether to perform it in a task of its own, so that it holds up no other request."""
        return Nature.WAITS in self.nature

    @classmethod
    def response_type(cls) -> type[R]:
        """The `R` in the class's last base, which is `Request[R]` or `SessionRequest[R]`."""
        response: type[R] = get_args(cls.__orig_bases__[-1])[0]  # type: ignore[attr-defined]
        return response


@value
class SessionRequest(Request[R]):
    """A request about one session."""

    session_id: str


@value
class Done:
    """The answer to a request that only has to succeed."""


@value
class SessionList:
    sessions: tuple[SessionInfo, ...]


@value
class Queued:
    turn_id: str
    turn: TurnInfo
    session: SessionInfo
    unsent: tuple[TurnInfo, ...]
    """The earlier prompts that never reached the agent, and still wait for a resume."""
    resumed_as: TurnInfo | None = None
    """For a repeat: the turn by which its chain was last resumed, if it was."""
    warning: str | None = None
    """That a cap is known not to bind the session's agent."""


@value
class Resumed:
    turns: tuple[TurnInfo, ...]
    session: SessionInfo


@value
class Ended:
    turn: TurnInfo
    session: SessionInfo
    text: str
    final_text: str = ""
    output: Json = None
    answered: TurnInfo | None = None
    """If `turn` is a merge or its fix: the prompt's turn, from which the texts are."""


@value
class LatestResult:
    ended: Ended | None
    """None before the first prompt, and while the latest is open."""


@value
class Report:
    """What a session has done, for whoever comes back to it."""

    session: SessionInfo
    turns: tuple[TurnInfo, ...]
    """The latest 50 of `turn_count`, in the order in which they ran."""
    turn_count: int
    files_changed: tuple[str, ...]
    last_answer: str
    next_command: str
    next_step: str = ""
    """What `next_command` does, as a code from which each face can make its own advice."""
    take_over_command: str | None = None
    """Opens the conversation in the agent's own tool."""
    agent_may_work_until: str | None = None
    """Its agent could not be told to stop. The machine's lease ends it by this time."""
    denied: int = 0
    """How many of its permission requests have been denied."""
    last_denied: str | None = None
    """The command, path or title of the latest of those."""
    blocked_hosts: tuple[BlockedHost, ...] = ()
    """The hosts that its sandbox has refused, and that no rule has allowed since."""


@value
class Losses:
    losses: tuple[Loss, ...]
    refusal: str | None
    """Why the session cannot be removed, even by force."""


@value
class Removed:
    """How a removal went. `losses` is the work that was given up."""

    losses: tuple[Loss, ...] = ()
    left: str | None = None
    """What could not be deleted on the session's machine, and why."""
    trash: str | None = None
    """The folder that keeps its ignored files for seven days, if it had any."""


@value
class AgentInfo:
    """An agent that can be named, and whether it is installed."""

    name: str
    command: tuple[str, ...]
    path: str | None
    """Where the program is, or None if it is not installed."""
    default: bool
    install: str | None = None
    login: str | None = None


@value
class AgentList:
    agents: tuple[AgentInfo, ...]


@value
class AgentReport:
    """What an agent said of itself as it came up, or the `error` that kept it from that."""

    agent: AgentInfo
    abilities: Abilities | None
    error: Failure | None


@value
class MachineInfo:
    """A machine of `config.toml`. It is `connected` while a link to it is up."""

    name: str
    kind: str
    """`ssh`, `slurm` or `command`."""
    target: tuple[str, ...]
    """The destination, the options for sbatch, or the command."""
    max_running_turns: int
    keep_turns: float
    connected: bool
    running_sessions: int
    """Not those that wait for a slot, a job or a retry."""
    link_down: bool = False
    """A link to some of its agents is broken."""


@value
class MachineList:
    machines: tuple[MachineInfo, ...]


@value
class MachineReport:
    """What a machine has said of itself. With an `error`, the fields after it are empty."""

    machine: MachineInfo
    error: Failure | None = None
    host: str | None = None
    version: str | None = None
    folder: str | None = None
    agents: tuple[AgentInfo, ...] = ()
    outlives_logout: bool | None = None
    """False if the host kills our processes as the connection ends. None under Slurm."""


@value
class Status:
    """How a supervisor stands. Each restart and reload gives it a new `boot_id`."""

    version: str
    boot_id: str
    started_at: str
    pid: int
    runtime: Runtime
    running_sessions: int
    shutting_down: bool
    home: str | None = None
    """What a command needs as `--home` to reach this supervisor. None for the default home."""
    disk_full: bool = False
    coming_back: bool = False
    """It is leaving to restart, to hand over, or because it was idle: a client should try again."""
    can_restart: bool = True
    on_demand: bool = False
    """A command started it, so any command may start the next. Otherwise its owner will."""
    keep_turns: float = 0
    """For how many seconds agents work on after this daemon's crash or SIGTERM."""
    python: str | None = None
    """The interpreter that runs it, which says where it is installed."""


@value
class Restarting:
    replaces: str
    """The restart or reload is done when `boot_id` is no longer this one."""


@value
class ConsoleLink:
    url: str
    """Carries a ticket, which works once and not for long."""


@value
class CreateSession(SettingChanges, Request[SessionInfo]):
    action = "session.create"
    nature = Nature.REPEATABLE  # The daemon knows a repeat by its `request_id`.
    cwd: str
    """With a `machine` and no `worktree`, it is a folder there."""
    machine: str | None = None
    sandbox: bool = False
    """It implies `worktree`, and makes `allow` the default of `permissions`."""
    agent: str | None = None
    command: tuple[str, ...] | None = None
    name: str | None = None
    env: Mapping[str, str] | None = attrs.field(default=None, repr=False)
    worktree: bool = False
    base: str | None = None
    """The branch, tag or commit that the worktree starts from, in place of `HEAD`."""
    into: str | None = None
    """Its target, and by default its base. If there is no such branch, it is made."""
    setup: str | None = None
    """A shell command to run in the new worktree, before the agent."""
    request_id: str | None = None
    """A repeat of a request with this id gets the first one's session, and makes no other."""
    created_by: str | None = None

    def __attrs_post_init__(self) -> None:
        Request.__attrs_post_init__(self)
        if self.sandbox:
            if self.machine is not None:
                raise InvalidRequest("a sandbox is on this machine, so it does not go with machine")
            object.__setattr__(self, "worktree", True)
            object.__setattr__(self, "permissions", self.permissions or Policy.ALLOW)
        for name in ("base", "into", "setup"):
            if getattr(self, name) is not None and not self.worktree:
                raise InvalidRequest(f"{name} needs worktree, which is not given")

    @property
    def may_wait(self) -> bool:
        return self.worktree  # For git, and the person's hooks.


@value
class UpdateSession(SettingChanges, Request[SessionInfo]):
    """Change settings: the agent's own from the next turn, and the others at once."""

    action = "session.update"
    nature = Nature.REPEATABLE
    session_id: str
    env: Mapping[str, str] | None = attrs.field(default=None, repr=False)
    edited_from: Mapping[str, tuple[str, ...]] | None = None
    """For some of its lists, what the client began with. Only the difference is then applied."""

    def rebased(self, latest: Settings) -> Self:
        """This request, with what others have added to those lists or taken from them since."""
        lists: dict[str, Any] = {}
        for name, base in (self.edited_from or {}).items():
            if name not in SETTINGS or not isinstance(edited := getattr(self, name, None), tuple):
                shown = validation.shorten(name)
                raise InvalidRequest(f"edited_from: {shown!r} is not a list in this request")
            was, now = set(base), getattr(latest, name)
            removed = was.difference(now) | was.difference(edited)
            lists[name] = tuple(each for each in dict.fromkeys(edited + now) if each not in removed)
        return evolve(self, **lists)


class GetSession(SessionRequest[SessionInfo]):
    action = "session.get"
    nature = Nature.READS


class ReportSession(SessionRequest[Report]):
    action = "session.report"
    nature = Nature.READS | Nature.WAITS


@value
class Entrance:
    """Where a command of the person's runs. The sandbox holds no variable of anybody's."""

    cwd: str
    sandbox: Sandbox | None


class EnterSession(SessionRequest[Entrance]):
    """Make a local session's folder ready for a command that the client runs there."""

    action = "session.enter"
    nature = Nature.WAITS | Nature.REPEATABLE


@value
class LeaveSession(SessionRequest[Done]):
    """That command has ended. What it has changed is the session's work."""

    action = "session.leave"
    nature = Nature.WAITS | Nature.REPEATABLE
    blocked: tuple[str, ...] = ()
    """The hosts that its sandbox has refused."""


class ListLosses(SessionRequest[Losses]):
    """All that removing the session would lose."""

    action = "session.losses"
    nature = Nature.READS | Nature.WAITS


@value
class RemoveSession(SessionRequest[Removed]):
    action = "session.remove"
    nature = Nature.WAITS
    force: bool = False
    expect: tuple[Loss, ...] | None = None
    """The losses that the person has accepted. Any other refuses the request, even with `force`."""


@value
class ArchiveSession(SessionRequest[Removed]):
    """Remove a session's worktree as `RemoveSession` does, but keep its record and events."""

    action = "session.archive"
    nature = Nature.WAITS
    force: bool = False
    expect: tuple[Loss, ...] | None = None


@value
class DiffSession(SessionRequest[SessionDiff]):
    action = "session.diff"
    nature = Nature.READS | Nature.WAITS
    patch: bool = True
    """False if only the list of files is wanted."""
    merged: bool = False
    """Show what its last merge has changed, and not what the next one would."""


@value
class MergeFields:
    """What both of the requests for a merge take. `Session.merge` explains each."""

    session_id: str
    into: str | None = None
    squash: bool = False
    message: str | None = None
    check: str | bool | None = None
    fix: bool = False
    max_attempts: int | None = None
    expect: str | None = None
    env: Mapping[str, str] | None = attrs.field(default=None, repr=False)
    """For this merge's git, hooks and check. The default is the session's environment."""
    request_id: str | None = None
    """A repeat of a request with this id gets the first one's merge, and makes no other."""


@value
class MergeSession(MergeFields, Request[MergeResult]):
    """Merge, and answer when that has happened or been refused."""

    action = "session.merge"
    nature = Nature.WAITS


@value
class StartMerge(MergeFields, Request[Queued]):
    """Queue a merge, and answer with its turn, which can be followed and cancelled as any other."""

    action = "session.start_merge"
    nature = Nature.WAITS | Nature.REPEATABLE


@value
class ListSessions(Request[SessionList]):
    """List the sessions, most recently active first. With `cwd`, only those of that folder."""

    action = "session.list"
    nature = Nature.READS
    cwd: str | None = None
    all: bool = False
    """Whether to list archived sessions too."""
    since: float | None = None
    """Only those that were active in the last so many seconds, archived or not."""


@value
class SendPrompt(SessionRequest[Queued]):
    action = "session.prompt"
    nature = Nature.SYNCS | Nature.REPEATABLE  # The daemon knows a repeat by its `request_id`.
    prompt: str
    timeout: float | None = None
    attachments: tuple[Attachment, ...] = ()
    env: Mapping[str, str] | None = attrs.field(default=None, repr=False)
    request_id: str | None = None
    """A repeat of a request with this id gets the first one's turn, and makes no other."""
    until: str | None = None
    max_attempts: int | None = None
    output_schema: Json = attrs.field(default=None, repr=False)
    interrupt: bool = False
    """End the running turn, if there is one, and send this as its follow-up."""

    def __attrs_post_init__(self) -> None:
        Request.__attrs_post_init__(self)
        check_prompt(self.prompt, self.attachments)
        if self.max_attempts is not None and self.until is None and self.output_schema is None:
            raise InvalidRequest(
                "max_attempts needs until or an output schema, to count its checks"
            )


@value
class ResumeSession(SessionRequest[Resumed]):
    action = "session.resume"
    nature = Nature.SYNCS
    fresh: bool = False
    setup: str | None = None
    """Takes the place of a setup command that has failed."""
    env: Mapping[str, str] | None = attrs.field(default=None, repr=False)


@value
class CancelTurns(SessionRequest[Done]):
    """Cancel the running turn and the queued ones, and give up the unfinished prompts.

    `turn_id` names a chain. If that chain's open turn has not started, it is cancelled alone.
    With `turn_id` or `keep_unfinished`, nothing is given up.
    """

    action = "session.cancel"
    nature = Nature.REPEATABLE
    turn_id: str | None = None
    keep_unfinished: bool = False


class StopAgent(SessionRequest[Done]):
    """Cancel every open turn, and answer when the agent's process is gone."""

    action = "session.stop_agent"
    nature = Nature.REPEATABLE | Nature.WAITS


@value
class WithdrawTurn(SessionRequest[Done]):
    """Cancel one turn, but only if it has not started."""

    action = "turn.withdraw"
    turn_id: str


class WaitForSession(SessionRequest[SessionInfo]):
    action = "session.wait"
    nature = Nature.READS | Nature.WAITS


@value
class WaitForTurn(SessionRequest[Ended]):
    action = "turn.wait"
    nature = Nature.READS | Nature.WAITS
    turn_id: str
    text: bool = True
    chain: bool = False
    """Wait for its follow-ups too, and answer for the last of them."""


class GetResult(SessionRequest[LatestResult]):
    """How the latest prompt has ended, after all its follow-ups and resumes."""

    action = "session.result"
    nature = Nature.READS | Nature.WAITS


@value
class Respond(SessionRequest[Done]):
    action = "permission.respond"
    permission_id: str
    option_id: str | None
    by: str = By.USER
    """`nobody` for a denial that a client makes because it has no person to ask."""
    message: str | None = None
    """With a denial: interrupt the turn, and tell the agent this."""
    rule: str | None = None
    """A rule to keep for the session: to allow if this approves, and otherwise to deny."""
    request_id: str | None = None
    """Names the `message`. A repeat succeeds, and does nothing, if that has arrived."""


@value
class ListAgents(Request[AgentList]):
    action = "agent.list"
    nature = Nature.READS
    env: Mapping[str, str] | None = attrs.field(default=None, repr=False)


@value
class CheckAgent(Request[AgentReport]):
    action = "agent.check"
    nature = Nature.READS | Nature.WAITS
    agent: str
    cwd: str
    env: Mapping[str, str] | None = attrs.field(default=None, repr=False)
    sandbox: bool = False


class ListMachines(Request[MachineList]):
    action = "machine.list"
    nature = Nature.READS


@value
class CheckMachine(Request[MachineReport]):
    action = "machine.check"
    nature = Nature.READS | Nature.WAITS
    machine: str
    env: Mapping[str, str] | None = attrs.field(default=None, repr=False)


class GetStatus(Request[Status]):
    action = "system.status"
    nature = Nature.READS


@value
class Restart(Request[Restarting]):
    action = "system.restart"
    boot_id: str | None = None
    """The boot that is meant. If another has replaced it already, nothing is done."""


@value
class Reload(Request[Restarting]):
    """Answered when nothing can refuse it any more. Any later connection reaches the new boot."""

    action = "system.reload"
    nature = Nature.WAITS
    python: str | None = None
    """The interpreter whose installation to load. By default, or if there is none, its own."""


@value
class ShutDown(Request[Done]):
    """With `hand_over`, only a daemon that was started on demand does it, and stops no turn."""

    action = "system.shutdown"
    hand_over: bool = False
    keep_turns: float = 0
    link_version: int | None = None
    """This and `keep_turns` describe the next daemon. If it could not take over the running turns,
    the request is refused while there are any."""

    def __attrs_post_init__(self) -> None:
        Request.__attrs_post_init__(self)
        if self.keep_turns and not self.hand_over:
            raise InvalidRequest("keep_turns needs hand_over, which is not given")


@value
class OpenConsole(Request[ConsoleLink]):
    action = "console.open"
    nature = Nature.READS
    same_user: bool = False
    """Only the daemon's own user, on its machine, may redeem the link. So others may see it."""


class SubscribeUser(Request[Done]):
    action = "user.subscribe"


@value
class Subscribe(SessionRequest[Done]):
    """`subscription_id` tells apart several readers of one session on one connection."""

    action = "session.subscribe"
    after: int = 0
    subscription_id: str | None = None


@value
class Unsubscribe(SessionRequest[Done]):
    action = "session.unsubscribe"
    subscription_id: str | None = None


EVENTS = "session.events"
STATE_CHANGED = "session.state_changed"
REMOVED = "session.removed"
RUNTIME_CHANGED = "system.agent_runtime.status_changed"


def sendable_environment(env: Mapping[str, str]) -> dict[str, str]:
    """JSON cannot carry a variable that is not valid UTF-8, and one with no name is refused."""
    return {name: text for name, text in env.items() if name and _is_utf8(name + text)}


def _is_utf8(text: str) -> bool:
    return text.encode(errors="replace").decode() == text
