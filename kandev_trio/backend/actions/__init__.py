"""The one way in for a request, from the library and from the gateway alike."""

import inspect
import logging
from collections.abc import Callable, Mapping
from typing import Any, TypeVar, cast

import trio
from trio.lowlevel import enable_ki_protection

from kandev_trio.backend.actions import entering, probes, report, sessions, turns, work
from kandev_trio.backend.boot import Boot
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import KandevError, Unsupported

log = logging.getLogger(__name__)

R = TypeVar("R")

# Each returns the request's answer, or something to await for it.
_ACTIONS: Mapping[type, Callable[[Boot, Any], Any]] = {
    r.CreateSession: sessions.create,
    r.UpdateSession: sessions.update,
    r.GetSession: sessions.get,
    r.ListSessions: sessions.list_all,
    r.ReportSession: report.report,
    r.EnterSession: entering.enter,
    r.LeaveSession: entering.leave,
    r.SendPrompt: turns.prompt,
    r.ResumeSession: turns.resume,
    r.CancelTurns: turns.cancel,
    r.StopAgent: turns.stop_agent,
    r.WithdrawTurn: turns.withdraw,
    r.Respond: turns.respond,
    r.WaitForSession: turns.wait_for_session,
    r.GetResult: turns.latest_result,
    r.WaitForTurn: turns.wait_for_turn,
    r.DiffSession: work.diff,
    r.MergeSession: work.merge,
    r.StartMerge: work.start_merge,
    r.ListLosses: work.list_losses,
    r.RemoveSession: work.remove,
    r.ArchiveSession: work.remove,
    r.ListAgents: probes.list_agents,
    r.CheckAgent: probes.check_agent,
    r.ListMachines: probes.list_machines,
    r.CheckMachine: probes.check_machine,
    r.GetStatus: probes.status,
}


@enable_ki_protection
async def perform(boot: Boot, request: r.Request[R], in_effect: trio.Event | None = None) -> R:
    """Raises only KandevError: a bug in one request is that request's failure.

    `in_effect` is set once a request that `SYNCS` has only its answer left to wait for.
    """
    boot.last_request_at = trio.current_time()
    action = _ACTIONS.get(type(request))
    if action is None:
        raise Unsupported(f"{request.action} is not available here: it needs a daemon")
    try:
        if r.Nature.WRITES_NOTHING not in request.nature:
            # A change begins from all that is stored, and a lock piles up no more of them.
            await boot.store.committed()
            await boot.trash.make_room()
        outcome = action(boot, request)
        outcome = await outcome if inspect.isawaitable(outcome) else outcome
        if isinstance(outcome, turns.Accepted):
            if in_effect is not None:
                in_effect.set()
            await boot.store.synced()
            outcome = await outcome.answer()
    except KandevError:
        raise
    except Exception as bug:
        log.exception("internal error in %s", request.action)
        raise KandevError(f"internal error: {bug!r}") from bug
    return cast(R, outcome)
