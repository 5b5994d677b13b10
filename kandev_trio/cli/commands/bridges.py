"""`acp` and `mcp`."""

from contextlib import AbstractAsyncContextManager
from functools import partial

from kandev_trio.api.connect import reach
from kandev_trio.bridges.daemon import Daemon, open_daemon
from kandev_trio.cli.daemon.autostart import start_daemon
from kandev_trio.cli.render import advice
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.events import TurnEnded
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.outcome import Outcome, Reason
from kandev_trio.protocol.requests import CreateSession
from kandev_trio.support.home import Home


async def serve_acp(home: Home, new_session: CreateSession, *, cwd_is_fixed: bool) -> None:
    from kandev_trio.bridges import acp_server

    async with _daemon_of(home) as daemon:
        await acp_server.serve(daemon, new_session, _explain, cwd_is_fixed=cwd_is_fixed)


async def serve_mcp(home: Home, new_session: CreateSession, max_sessions: int) -> None:
    try:
        from kandev_trio.bridges import mcp_server, mcp_tools
    except ImportError as error:
        raise InvalidRequest(
            f"this needs the package mcp ({error}). Install kandev-trio with its extra, "
            "as in: pip install 'kandev-trio[mcp]'"
        ) from None

    async with _daemon_of(home) as daemon:
        await mcp_server.serve(mcp_tools.Delegation(daemon, new_session, max_sessions))


def _daemon_of(home: Home) -> AbstractAsyncContextManager[Daemon]:
    return open_daemon(partial(reach, home, start_daemon, lambda _: None))


def _explain(end: TurnEnded, session: SessionInfo) -> str:
    """Why a turn has not simply completed, and what to do next."""
    verb = {Outcome.FAILED: "failed", Outcome.COMPLETED: "ended"}.get(end.outcome)
    what = f"The turn {verb or f'was {end.outcome}'} ({end.reason})"
    what += f": {end.error.message}" if end.error else "."
    if end.followed_by:
        return what
    if end.error:
        return f"{what}\n{advice.hint(end.error, session)}"
    if end.reason == Reason.BUDGET:
        return f"{what} {advice.at_cap(session)}"
    if end.outcome is Outcome.STOPPED:
        return f"{what} To continue: {advice.command('resume', session.name)}"
    return what
