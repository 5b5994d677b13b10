"""Caps on what a session may spend: cost, tokens, and the share of its plan's week.

These rules only read. `metering` counts what the agent reports, and `turns.enforce_caps` acts.
"""

from datetime import datetime
from math import inf
from pathlib import PurePath
from typing import NamedTuple

from kandev_trio.agents.presets import PRESETS, recognise
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.events import AgentNotice, PlanWindow
from kandev_trio.protocol.info import Cap
from kandev_trio.protocol.records import SessionRecord

SECONDS_TO_ANSWER = 2.0
"""Agents mostly report their usage just before they answer, so a turn at its cap gets this long."""
REPORTS_TO_ANSWER = 1
"""And this many more reports of spending, because Claude may send two for one request."""

_WEEKLY = "seven_day"  # Also `seven_day_opus` and its like.
_SCRIPTED = "scripted"


class Limits(NamedTuple):
    """The caps that hold for a session. 0 is off."""

    max_cost: float
    max_tokens: float
    max_plan: float


def limits(session: SessionRecord, config: Config) -> Limits:
    """Its own, or else those of `config.toml`."""
    own = {name: getattr(session.settings, name) for name in Limits._fields}
    return Limits(*(getattr(config, name) if it is None else it for name, it in own.items()))


def reached(session: SessionRecord, config: Config, now: float) -> tuple[Cap, ...]:
    """The caps for which no turn may start. `now` is in seconds since the epoch."""
    most, usage, meter = limits(session, config), session.usage, session.conversation.meter
    if not any(most):
        return ()
    week = max(_weeks(session, now), key=lambda window: window.used, default=PlanWindow(used=0))
    tokens = (usage.input_tokens or 0) + (usage.output_tokens or 0) + session.estimated_tokens
    caps = (
        Cap(name="max_cost", limit=most.max_cost, used=_cost(session)),
        Cap(name="max_tokens", limit=most.max_tokens, used=tokens),
        Cap(name="max_plan", limit=most.max_plan, used=week.used, resets_at=week.resets_at),
    )
    blind = blind_caps(session, config) if meter.has_worked_uncounted else ()
    return tuple(
        Cap(name=cap.name, limit=cap.limit, used=None) if cap.name in blind else cap
        for cap in caps
        if cap.name in blind or 0 < cap.limit <= (cap.used or 0)
    )


def cost_left(session: SessionRecord, config: Config) -> float | None:
    """What a new agent process may spend. None if there is no cap on cost."""
    most = limits(session, config).max_cost
    return round(most - _cost(session), 10) if most else None


# Caps that have nothing to count.


def blind_caps(session: SessionRecord, config: Config) -> tuple[str, ...]:
    """The caps on cost and tokens that are on, if the agent has reported nothing for any."""
    most, meter = limits(session, config), session.conversation.meter
    if (most.max_cost and meter.has_cost) or (most.max_tokens and meter.has_tokens):
        return ()
    if session.conversation.known_as == _SCRIPTED:  # It spends nothing unless its script says so.
        return ()
    return tuple(name for name in ("max_cost", "max_tokens") if getattr(most, name))


def unenforced(session: SessionRecord, config: Config) -> AgentNotice | None:
    """A warning if, after a turn, the agent has reported nothing that a cap could count."""
    most, meter = limits(session, config), session.conversation.meter
    if blind := blind_caps(session, config):
        names, so = " or ".join(blind), "no further turn starts; 0 turns a cap off"
    else:
        # Where it is known beforehand that there is no plan, the prompt's sender has been told.
        has_plan = meter.plan or not recognise(session.conversation.known_as).may_report_plan
        counted = {"max_cost": meter.has_cost, "max_tokens": meter.has_tokens, "max_plan": has_plan}
        names = " or ".join(name for name in counted if getattr(most, name) and not counted[name])
        so = "that cap has no effect"
    message = f"the agent reports nothing that {names} could count, so {so}"
    return AgentNotice(code="cap_unenforced", message=message) if names else None


def check_can_count(session: SessionRecord, config: Config, agent: Agent, role: str) -> None:
    """Raise InvalidRequest if the only cap on spending is one that this agent cannot meet."""
    most = limits(session, config)
    if most.max_cost and not most.max_tokens and not _as_preset(agent).may_report_cost:
        origin = " from config.toml" if session.settings.max_cost is None else ""
        raise InvalidRequest(
            f"the {role} {agent.name} reports no cost, so max_cost{origin} would not stop it: "
            "add --max-tokens N, or turn the cap off with --max-cost 0"
        ).about("max_cost", "max_tokens")


def plan_warning(session: SessionRecord, config: Config, agent: Agent) -> str | None:
    """What to tell whoever prompts it, if `max_plan` is known not to bind this agent."""
    conversation = session.conversation
    kinds = (_as_preset(agent), recognise(conversation.known_as))
    may_bind = conversation.meter.plan or all(each.may_report_plan for each in kinds)
    if may_bind or not limits(session, config).max_plan:
        return None
    return f"--max-plan has no effect on {agent.name}, which reports no plan"


def _as_preset(agent: Agent) -> Agent:
    """A preset's own program is that agent, under whatever name it is run."""
    program = PurePath(agent.command[0]).name
    return next((each for each in PRESETS if each.command[0] == program), agent)


def _cost(session: SessionRecord) -> float:
    return max(session.usage.cost or 0, session.least_cost)


def _weeks(session: SessionRecord, now: float) -> list[PlanWindow]:
    """The weekly windows of its plan that have not been reset since they were reported."""
    plan = session.conversation.meter.plan
    return [each for name, each in plan.items() if name.startswith(_WEEKLY) and now < _end(each)]


def _end(window: PlanWindow) -> float:
    return datetime.fromisoformat(window.resets_at).timestamp() if window.resets_at else inf
