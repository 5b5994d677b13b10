"""A Trio supervisor for coding agents that speak the Agent Client Protocol.

`open_supervisor` runs agents for the length of an `async with` block, and `connect` reaches a
daemon that runs them. Both give the same sessions, turns and events:

    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(agent="demo")
        turn = await session.prompt("Hello")
        print((await turn.wait()).text)

A turn that fails is a result, not an exception. Errors derive from `KandevError`.
`kandev_trio.sync` and `kandev_trio.aio` are the same for plain and asyncio programs, and
`kandev_trio.testing` has a scripted agent for your tests.
"""

from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from kandev_trio.version import VERSION as _VERSION

if TYPE_CHECKING:
    from kandev_trio import aio as aio
    from kandev_trio import sync as sync
    from kandev_trio.api.client import Client, connect
    from kandev_trio.api.session import Session
    from kandev_trio.api.supervisor import Supervisor, open_supervisor
    from kandev_trio.api.turn import Turn
    from kandev_trio.protocol.codec import to_json
    from kandev_trio.protocol.errors import (
        HomeLocked,
        InvalidRequest,
        KandevError,
        MergeRefused,
        NoSuchSession,
        StoreError,
        Unavailable,
        Unsupported,
    )
    from kandev_trio.protocol.events import (
        AgentAttached,
        AgentDetached,
        AgentFailed,
        AgentNotice,
        AgentStarted,
        AgentStopped,
        AgentUpdate,
        BlockedHost,
        CheckEnded,
        CheckStarted,
        Event,
        Failure,
        MessageChunk,
        PermissionOption,
        PermissionRequested,
        PermissionResolved,
        PlanEntry,
        PlanUpdated,
        PlanWindow,
        RetryScheduled,
        SessionUpdated,
        ThoughtChunk,
        ToolOutput,
        ToolUpdated,
        TurnEnded,
        TurnQueued,
        TurnStalled,
        TurnStarted,
        Usage,
        UsageUpdated,
    )
    from kandev_trio.protocol.info import Cap, Runtime, SessionInfo, TurnInfo, TurnResult
    from kandev_trio.protocol.merges import Work
    from kandev_trio.protocol.outcome import Outcome, SessionState
    from kandev_trio.protocol.payloads import (
        Diff,
        EditPayload,
        FetchPayload,
        GenericPayload,
        MiscPayload,
        Payload,
        PlanPayload,
        QuestionPayload,
        ReadPayload,
        SearchPayload,
        ShellPayload,
        SubagentPayload,
    )
    from kandev_trio.protocol.requests import (
        AgentInfo,
        AgentReport,
        MachineInfo,
        MachineReport,
        Removed,
        Report,
        Status,
    )
    from kandev_trio.protocol.settings import Policy
    from kandev_trio.protocol.work import ChangedFile, MergeResult, SessionDiff

__version__ = _VERSION
__all__ = [
    "AgentAttached",
    "AgentDetached",
    "AgentFailed",
    "AgentInfo",
    "AgentNotice",
    "AgentReport",
    "AgentStarted",
    "AgentStopped",
    "AgentUpdate",
    "BlockedHost",
    "Cap",
    "ChangedFile",
    "CheckEnded",
    "CheckStarted",
    "Client",
    "Diff",
    "EditPayload",
    "Event",
    "Failure",
    "FetchPayload",
    "GenericPayload",
    "HomeLocked",
    "InvalidRequest",
    "KandevError",
    "MachineInfo",
    "MachineReport",
    "MergeRefused",
    "MergeResult",
    "MessageChunk",
    "MiscPayload",
    "NoSuchSession",
    "Outcome",
    "Payload",
    "PermissionOption",
    "PermissionRequested",
    "PermissionResolved",
    "PlanEntry",
    "PlanPayload",
    "PlanUpdated",
    "PlanWindow",
    "Policy",
    "QuestionPayload",
    "ReadPayload",
    "Removed",
    "Report",
    "RetryScheduled",
    "Runtime",
    "SearchPayload",
    "Session",
    "SessionDiff",
    "SessionInfo",
    "SessionState",
    "SessionUpdated",
    "ShellPayload",
    "Status",
    "StoreError",
    "SubagentPayload",
    "Supervisor",
    "ThoughtChunk",
    "ToolOutput",
    "ToolUpdated",
    "Turn",
    "TurnEnded",
    "TurnInfo",
    "TurnQueued",
    "TurnResult",
    "TurnStalled",
    "TurnStarted",
    "Unavailable",
    "Unsupported",
    "Usage",
    "UsageUpdated",
    "Work",
    "connect",
    "open_supervisor",
    "to_json",
]

# Searched in order, on first use: agentctl and the commands import this package too, and
# start-up time is felt.
_MODULES = (
    "protocol.errors",
    "protocol.outcome",
    "protocol.payloads",
    "protocol.events",
    "protocol.settings",
    "protocol.info",
    "protocol.work",
    "protocol.codec",
    "protocol.requests",
    "api.turn",
    "api.session",
    "api.client",
    "api.supervisor",
)

if not TYPE_CHECKING:  # A type checker should still see a misspelt name.

    def __getattr__(name: str) -> object:
        if name in ("sync", "aio"):
            return _import_module(f"{__name__}.{name}")
        for module in _MODULES if name in __all__ else ():
            if found := getattr(_import_module(f"{__name__}.{module}"), name, None):
                globals()[name] = found
                return found
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")

    def __dir__() -> list[str]:
        return [*__all__, "__version__"]
