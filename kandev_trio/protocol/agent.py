"""How an agent is started, and what it says that it can do."""

import re
from collections.abc import Mapping
from typing import Literal

import attrs

from kandev_trio.protocol.values import value

TAG_VARIABLE = "KANDEV_TRIO_EXECUTION"
"""Marks every process that a home starts, as `home/runtime/session/execution` for an agent."""
UMASK_VARIABLE = "KANDEV_TRIO_UMASK"
"""Carries a client's umask in its environment. A child gets the umask, and not the variable."""


def umask_of(env: Mapping[str, str]) -> int | None:
    """The umask that an environment carries, if any. Raises ValueError."""
    if (text := env.get(UMASK_VARIABLE)) is None:
        return None
    if not re.fullmatch(r"0?[0-7]{1,3}", text):
        raise ValueError(f"{UMASK_VARIABLE} must be an octal number such as 022, not {text!r:.40}")
    return int(text, 8)


@value
class Abilities:
    """What an agent said of itself as it came up."""

    name: str | None = None
    version: str | None = None
    capabilities: tuple[str, ...] = ()
    modes: tuple[str, ...] = ()
    models: tuple[str, ...] = ()
    agent_options: Mapping[str, tuple[str, ...]] = attrs.field(factory=dict)
    """The values of each of its other options, with its default model."""
    auth_methods: tuple[str, ...] = ()
    account: str | None = None
    logged_in: bool | None = None

    @property
    def can_continue(self) -> bool:
        return "load" in self.capabilities or "resume" in self.capabilities


# Claude Code refuses to start if it inherits this from another Claude Code.
_NEVER_INHERITED = ("CLAUDECODE",)


@value
class Agent:
    """How to start an agent, and what is known about it."""

    name: str
    command: tuple[str, ...]
    env: Mapping[str, str] = attrs.field(factory=dict)
    default_env: Mapping[str, str] = attrs.field(factory=dict)
    """Used where the user's own environment does not say otherwise."""
    unset_env: tuple[str, ...] = ()
    auth_method: str | None = None
    """The id to `authenticate` with at each start, if it needs that call."""
    known_as: str | None = None
    """The name that it gives in `initialize`, by which it is known under any command."""
    asking_mode: str | None = None
    """Set after every new or load, or the agent would approve its own commands."""
    asking_variables: tuple[str, ...] = ()
    """For an agent with no `asking_mode`: it asks only if one of these holds an "ask" rule."""
    names_mode_in_text: bool = False
    """Once a plan is approved, it reports its new mode as a chunk of its answer."""
    drops_images_beside_resources: bool = False
    """It drops a prompt's images, without a word, if that also has an embedded resource."""
    keeps_first_folder: bool = False
    """It ignores the folder of a load, and goes on where the conversation began."""
    clearing_prompts: tuple[str, ...] = ()
    """Prompts that begin a new conversation under the same id, though a load gives the old one."""
    take_over: tuple[str, ...] = ()
    """With a conversation's id appended, this opens it in the agent's own tool."""
    error_kinds: Mapping[str, str] = attrs.field(factory=dict)
    """Its own names for errors, each with the classifier's name for that kind."""
    used_up_phrases: tuple[str, ...] = ()
    """Patterns for how it says that a plan is used up, where other agents do not say the same."""
    explains_auth_in_text: bool = False
    """Why a log-in was refused is in its last message, and not in its error."""
    saves_cost: Literal["always", "at_exit"] | None = None
    """When it stores the running total of cost that a load carries on from, if we know."""
    may_report_cost: bool = True
    may_report_plan: bool = True
    takes_budget: bool = False
    """It reports cost only as a turn ends, but stops itself at a sum that it gets as it starts."""
    input_includes_cache: bool = False
    output_includes_thought: bool = False
    counts_last_request_only: bool = False
    """The tokens that it reports for a turn are those of the turn's last request."""
    is_builtin: bool = False
    """It comes with kandev-trio, so each machine has its own command for it."""
    install: str | None = None
    login: str | None = None

    def environment(self, inherited: Mapping[str, str]) -> dict[str, str]:
        """The environment to start it with, given the client's or our own."""
        dropped = (*_NEVER_INHERITED, *self.unset_env)
        merged = {**self.default_env, **inherited}
        return {name: text for name, text in merged.items() if name not in dropped} | dict(self.env)
