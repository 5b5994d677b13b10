"""The settings of `config.toml`."""

import math
import re
from collections.abc import Callable, Mapping
from functools import cached_property
from typing import Any

import attrs
from attrs.validators import optional

from kandev_trio.protocol import codec
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.rules import Rules, check_allow_rules, check_deny_rules, sift_allow_rules
from kandev_trio.protocol.validation import parse_duration
from kandev_trio.protocol.values import fields, value

_MACHINE_KINDS = ("ssh", "slurm", "command")
FIRST_UNPRIVILEGED_PORT = 1024
"""Nothing inside a sandbox can listen below it."""
_MOST_PORTS = 200  # One message carries all their sockets, and Linux lets it have 253.
# By default Slurm gives a node up 300 s after its last answer to a ping. Pings can be 200 s apart,
# and the verdict comes one round of 100 s late, so that may be only 200 s after a cut.
_SLURM_KEEP_TURNS_SECONDS = 180
SLURM_VARIABLES = (
    *("SLURM_CONF", "SLURM_CONF_SERVER", "SLURM_SACK_SOCKET"),
    *("SBATCH_ACCOUNT", "SBATCH_WCKEY", "SBATCH_QOS", "SBATCH_TIMELIMIT"),
    *("SBATCH_PARTITION", "SBATCH_RESERVATION", "SBATCH_CONSTRAINT"),
)
"""Those that Slurm's programs get: where the controller is, who pays, and where a job may run."""


def _not_negative(_: object, field: "attrs.Attribute[Any]", number: float) -> None:
    if not 0 <= number < math.inf:
        raise ValueError(f"{field.name} must be 0 or more, not {number:g}")


def _positive(_: object, field: "attrs.Attribute[Any]", number: float) -> None:
    if not 0 < number < math.inf:
        raise ValueError(f"{field.name} must be above 0, not {number:g}")


def _percentage(_: object, field: "attrs.Attribute[Any]", number: float) -> None:
    if not 0 <= number <= 100:
        raise ValueError(f"{field.name} must be from 0 to 100, not {number:g}")


def _duration(default: float, validator: Callable[..., None]) -> Any:
    """Declare a field of seconds, which the file may also give with units, as in "15m"."""
    return attrs.field(default=default, validator=validator, metadata={"duration": True})


@value
class AgentConfig:
    """One `[agents.NAME]` table."""

    command: tuple[str, ...] | None = None
    env: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    unset_env: tuple[str, ...] = ()
    auth_method: str | None = None


@value
class MachineConfig:
    """One `[machines.NAME]` table. Exactly one of its first three keys is set."""

    ssh: str | None = None
    slurm: tuple[str, ...] | None = None
    command: tuple[str, ...] | None = None
    program: tuple[str, ...] = ("kandev-trio",)
    folder: str | None = None
    pass_env: tuple[str, ...] = ()
    max_running_turns: int | None = attrs.field(default=None, validator=optional(_not_negative))
    keep_turns: float = _duration(600.0, _not_negative)
    forward_agent: bool = False

    @property
    def kind(self) -> str:
        """`ssh`, `slurm` or `command`."""
        return next(kind for kind in _MACHINE_KINDS if getattr(self, kind) is not None)

    @property
    def slots(self) -> int:
        """How many turns run there at once. 0 is no cap."""
        if self.max_running_turns is None:
            return 0 if self.kind == "slurm" else 8
        return self.max_running_turns


@value
class SandboxConfig:
    """The `[sandbox]` table: what every sandbox gets beyond the defaults."""

    read: tuple[str, ...] = ()
    write: tuple[str, ...] = ()
    pass_env: tuple[str, ...] = ()
    ports: tuple[int, ...] = ()

    def __attrs_post_init__(self) -> None:
        for path in (*self.read, *self.write):
            if "\0" in path or not (path == "~" or path.startswith(("/", "~/"))):
                raise ValueError(f"paths must begin with / or ~/, and {path!r} does not")
        for name in self.pass_env:
            if "=" in name:
                raise ValueError(f"pass_env takes names without values, not {name.split('=')[0]}=")
        if not all(FIRST_UNPRIVILEGED_PORT <= port < 2**16 for port in self.ports):
            raise ValueError(f"ports must be from {FIRST_UNPRIVILEGED_PORT} to 65535")
        if len(self.ports) > _MOST_PORTS:
            raise ValueError(f"ports may have at most {_MOST_PORTS} entries")


@value
class Config:
    """The whole file. docs/configuration.md explains each key."""

    default_agent: str = "claude"
    autostart: bool = True
    max_running_turns: int = attrs.field(default=8, validator=_positive)
    start_timeout: float = _duration(60.0, _positive)
    stall_notice: float = _duration(300.0, _not_negative)
    stall_timeout: float = _duration(900.0, _not_negative)
    idle_agent_timeout: float = _duration(600.0, _not_negative)
    permission_timeout: float = _duration(0.0, _not_negative)
    max_turn_bytes: int = attrs.field(default=2**30, validator=_not_negative)
    retry_for: float = _duration(0.0, _not_negative)
    fallback: str = ""
    max_cost: float = attrs.field(default=0.0, validator=_not_negative)
    max_tokens: int = attrs.field(default=0, validator=_not_negative)
    max_plan: float = attrs.field(default=0.0, validator=_percentage)
    check_timeout: float = _duration(1800.0, _positive)
    allow: tuple[str, ...] = ()
    deny: tuple[str, ...] = ()
    notify_command: tuple[str, ...] = ()
    agents: Mapping[str, AgentConfig] = attrs.field(factory=dict)
    machines: Mapping[str, MachineConfig] = attrs.field(factory=dict)
    sandbox: SandboxConfig = SandboxConfig()

    @cached_property
    def rules(self) -> Rules:
        return Rules.compile(sift_allow_rules(self.allow).usable, self.deny)


def parse_config(text: str, source: str) -> Config:
    """Read the text of a `config.toml`, or raise InvalidRequest naming `source` and the mistake."""
    import tomllib  # Every command imports this module, and few read the file.

    try:
        table = tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        raise InvalidRequest(f"{source} is not valid TOML: {error}") from None
    _to_seconds(table, Config, f"{source}: ")
    machines = table.get("machines")
    for name, machine in machines.items() if isinstance(machines, dict) else ():
        if isinstance(machine, dict):
            _to_seconds(machine, MachineConfig, f"{source}: machines.{name}.")
            if isinstance(machine.get("program"), str):
                machine["program"] = [machine["program"]]
            if "slurm" in machine:
                machine.setdefault("keep_turns", _SLURM_KEEP_TURNS_SECONDS)
    config = codec.validate(table, Config, source)
    check_allow_rules(config.allow, f"{source}: allow")
    check_deny_rules(config.deny, f"{source}: deny")
    for name, machine in config.machines.items():
        if problem := _problem_with(name, machine):
            raise InvalidRequest(f"{source}: machines.{name}{problem}")
    return config


def _to_seconds(table: dict[str, Any], cls: type, where: str) -> None:
    """Replace, in place, each of the table's durations that is written with units."""
    for field in fields(cls):
        if field.metadata.get("duration") and isinstance(table.get(field.name), str):
            try:
                table[field.name] = parse_duration(table[field.name])
            except ValueError as error:
                raise InvalidRequest(f"{where}{field.name}: {error}") from None


def _is_refused_for_sbatch(word: str) -> bool:
    """Whether sbatch, given this word, would not give us one job on this cluster, at once.

    It also takes the start of a long option, and short ones that are run together.
    """
    if word.startswith("--"):
        refused = ("--array", "--wrap", "--wait", "--clusters", "--test-only")
        return any(option.startswith(word.partition("=")[0]) for option in refused)
    return word == ":" or bool(re.match(r"-[HOQsv]*[aWM]", word))


def _problem_with(name: str, machine: MachineConfig) -> str | None:
    """What is wrong with a machine's table, worded to follow `machines.NAME`, or None."""
    words = [machine.ssh or "", machine.folder or ""]
    for arguments in (machine.slurm, machine.command, machine.program):
        words += arguments or ()
    if not (name and name.isprintable()):
        return " needs a name of printable characters"
    if sum(getattr(machine, kind) is not None for kind in _MACHINE_KINDS) != 1:
        return " needs exactly one of ssh, slurm and command"
    if machine.ssh is not None and not re.fullmatch(r"[^\s-]\S*", machine.ssh):
        return '.ssh must be one destination, such as "me@host"; options go in ~/.ssh/config'
    if machine.forward_agent and not machine.ssh:
        return ".forward_agent is only for ssh"
    if any("\0" in word for word in words):
        return " has a NUL character in it"
    for key in ("command", "program"):
        if (command := getattr(machine, key)) is not None and not (command and command[0]):
            return f".{key} is empty"
    if refused := next(filter(_is_refused_for_sbatch, machine.slurm or ()), None):
        return f".slurm cannot have {refused}: each agent is one job, on this cluster"
    return None
