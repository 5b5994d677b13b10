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

from functools import cache as _cache
from importlib import import_module as _import_module
from typing import TYPE_CHECKING

from kandev_trio.version import VERSION as _VERSION

# This is the only list of the public names. Type checkers read it as it stands, and `X as X` tells
# them that a name is exported. At run time each name is imported on its first use, because agentctl
# and the commands import this package too, and start-up time is felt.
if TYPE_CHECKING:
    # isort: off
    from kandev_trio import aio as aio
    from kandev_trio import sync as sync
    from kandev_trio.api.client import Client as Client, connect as connect
    from kandev_trio.api.session import Session as Session
    from kandev_trio.api.supervisor import (
        Supervisor as Supervisor,
        open_supervisor as open_supervisor,
    )
    from kandev_trio.api.turn import Turn as Turn
    from kandev_trio.protocol.codec import to_json as to_json
    from kandev_trio.protocol.errors import (
        HomeLocked as HomeLocked,
        InvalidRequest as InvalidRequest,
        KandevError as KandevError,
        NoSuchSession as NoSuchSession,
        StoreError as StoreError,
        Unavailable as Unavailable,
        Unsupported as Unsupported,
    )
    from kandev_trio.protocol.events import (
        AgentAttached as AgentAttached,
        AgentDetached as AgentDetached,
        AgentFailed as AgentFailed,
        AgentNotice as AgentNotice,
        AgentStarted as AgentStarted,
        AgentStopped as AgentStopped,
        AgentUpdate as AgentUpdate,
        CheckEnded as CheckEnded,
        CheckStarted as CheckStarted,
        Event as Event,
        Failure as Failure,
        MessageChunk as MessageChunk,
        PermissionOption as PermissionOption,
        PermissionRequested as PermissionRequested,
        PermissionResolved as PermissionResolved,
        PlanEntry as PlanEntry,
        PlanUpdated as PlanUpdated,
        RetryScheduled as RetryScheduled,
        SessionUpdated as SessionUpdated,
        ThoughtChunk as ThoughtChunk,
        ToolOutput as ToolOutput,
        ToolUpdated as ToolUpdated,
        TurnEnded as TurnEnded,
        TurnQueued as TurnQueued,
        TurnStalled as TurnStalled,
        TurnStarted as TurnStarted,
        Usage as Usage,
        UsageUpdated as UsageUpdated,
    )
    from kandev_trio.protocol.info import (
        Runtime as Runtime,
        SessionInfo as SessionInfo,
        TurnInfo as TurnInfo,
        TurnResult as TurnResult,
    )
    from kandev_trio.protocol.outcome import Outcome as Outcome, SessionState as SessionState
    from kandev_trio.protocol.payloads import (
        Diff as Diff,
        EditPayload as EditPayload,
        FetchPayload as FetchPayload,
        GenericPayload as GenericPayload,
        MiscPayload as MiscPayload,
        Payload as Payload,
        PlanPayload as PlanPayload,
        QuestionPayload as QuestionPayload,
        ReadPayload as ReadPayload,
        SearchPayload as SearchPayload,
        ShellPayload as ShellPayload,
        SubagentPayload as SubagentPayload,
    )
    from kandev_trio.protocol.requests import (
        AgentInfo as AgentInfo,
        AgentReport as AgentReport,
        MachineInfo as MachineInfo,
        MachineReport as MachineReport,
        Removed as Removed,
        Report as Report,
        Status as Status,
    )
    from kandev_trio.protocol.settings import Policy as Policy
    from kandev_trio.protocol.work import (
        ChangedFile as ChangedFile,
        MergeResult as MergeResult,
        SessionDiff as SessionDiff,
    )
    # isort: on

__version__ = _VERSION


@_cache
def _public_names() -> dict[str, str]:
    """Read the list above from this file's source: each public name, with its module."""
    import ast

    tree = ast.parse(__loader__.get_source(__name__))  # type: ignore[name-defined]
    return {
        alias.name: node.module
        for node in ast.walk(tree)
        if isinstance(node, ast.ImportFrom) and node.module and node.module != __name__
        for alias in node.names
        if alias.asname == alias.name
    }


if not TYPE_CHECKING:  # A type checker should still see a misspelt name.

    def __getattr__(name: str) -> object:
        if name in ("sync", "aio"):
            return _import_module(f"{__name__}.{name}")
        if name == "__all__":
            return sorted(_public_names())
        if name not in _public_names():
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        globals()[name] = getattr(_import_module(_public_names()[name]), name)
        return globals()[name]

    def __dir__() -> list[str]:
        return [*_public_names(), "__version__"]
