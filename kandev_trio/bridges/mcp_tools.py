"""The tools of `kandev-trio mcp`. Their docstrings are what the calling agent reads."""

from contextlib import suppress

import trio

from kandev_trio.api.port import Port
from kandev_trio.api.results import summary_of
from kandev_trio.bridges import depth
from kandev_trio.bridges.daemon import Daemon
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import (
    InvalidRequest,
    KandevError,
    NoSuchSession,
    RuntimeUnavailable,
)
from kandev_trio.protocol.info import RUNTIME_UNAVAILABLE, SessionInfo, TurnInfo
from kandev_trio.protocol.prompts import check_prompt
from kandev_trio.protocol.validation import shorten
from kandev_trio.protocol.values import Json, evolve

CREATOR = "mcp"
LONGEST_WAIT_SECONDS = 45
_CANCEL_SECONDS = 10
_FIXED = (
    "command",
    "permissions",
    "mode",
    "agent_options",
    "allow",
    "deny",
    "max_cost",
    "max_tokens",
)


class Delegation:
    """What one caller may do. Its sessions are made as `new_session` says, at most `most`."""

    def __init__(self, daemon: Daemon, new_session: r.CreateSession, most: int) -> None:
        self._daemon = daemon
        self._depth = depth.of_caller()
        self._env = {**(new_session.env or {}), depth.VARIABLE: str(self._depth + 1)}
        self._new_session = evolve(new_session, env=self._env, created_by=CREATOR)
        self._most = most
        self._places_taken = 0
        self._made: set[str] = set()

    async def run_agent(
        self, prompt: str, session: str | None = None, wait_seconds: float = 30
    ) -> Json:
        """Give a task to another coding agent, and wait a while for its result.

        The result names the `session`, and `final_text` is the agent's answer. While `outcome` is
        null the agent is still at work: call get_session, and do not send the task again.

        Args:
            prompt: The whole task. The agent sees nothing of your own conversation.
            session: An earlier session to continue. Leave it out for a new conversation.
            wait_seconds: How long to wait, up to 45. With 0, several tasks can run side by side.
        """
        deadline = _deadline(wait_seconds)
        if self._depth >= depth.LIMIT:
            raise InvalidRequest(
                f"agents may start agents only to a depth of {depth.LIMIT}, which you have "
                "reached; do this task yourself"
            )
        check_prompt(prompt, ())
        port = await self._daemon.port()
        if not port.runtime.available:
            raise RuntimeUnavailable(RUNTIME_UNAVAILABLE)
        found = await self._find(port, session) if session else await self._create(port)
        await self._check_settings(port, found)
        queued = await port.call(r.SendPrompt(session_id=found.id, prompt=prompt, env=self._env))
        return await _result(port, queued.session, queued.turn, deadline)

    async def get_session(self, session: str, wait_seconds: float = 0) -> Json:
        """Get the result of a session's latest task. `outcome` is null while the agent is at work.

        If it stays null, list_sessions shows whether the agent waits for a person's approval.

        Args:
            session: As run_agent or list_sessions names it.
            wait_seconds: How long to wait for the task to end, up to 45.
        """
        deadline, port = _deadline(wait_seconds), await self._daemon.port()
        found = await self._find(port, session)
        turn = found.last_turn
        if turn and turn.outcome and found.open_turns:  # The last prompt was withdrawn.
            turn = TurnInfo(
                id=found.open_turns[-1], session_id=found.id, prompt="", first_seq=0, queued_at=""
            )
        return await _result(port, found, turn, deadline)

    async def list_sessions(self) -> Json:
        """List the sessions that run_agent has made in this folder, most recently active first.

        An `attention` of "approval" means that the agent waits for a person's permission, which
        you cannot give.
        """
        port = await self._daemon.port()
        listed = await port.call(r.ListSessions(cwd=self._new_session.cwd))
        return {"sessions": [_row(each) for each in listed.sessions if self._is_ours(each)]}

    async def cancel_session(self, session: str) -> Json:
        """Cancel a session's running task and those queued behind it. The session stays usable.

        Args:
            session: As run_agent or list_sessions names it.
        """
        port = await self._daemon.port()
        found = await self._find(port, session)
        if found.open_turns:  # Otherwise a cancel would keep a stopped turn from being resumed.
            await port.call(r.CancelTurns(session_id=found.id))
        return await self.get_session(found.id, _CANCEL_SECONDS)

    def _is_ours(self, session: SessionInfo) -> bool:
        place = (session.machine, session.origin or session.cwd)
        is_here = place == (self._new_session.machine, self._new_session.cwd)
        return is_here and session.created_by == CREATOR

    async def _find(self, port: Port, name: str) -> SessionInfo:
        with suppress(NoSuchSession):
            if self._is_ours(session := await port.call(r.GetSession(session_id=name))):
                return session
        raise NoSuchSession(f"no such session: {shorten(name)!r}; list_sessions names yours")

    async def _create(self, port: Port) -> SessionInfo:
        if self._places_taken >= self._most:
            raise InvalidRequest(
                f"no more sessions can be made (--max-sessions is {self._most}); "
                "to continue an earlier one, give its name as `session`"
            )
        self._places_taken += 1  # Before the wait, because calls come side by side.
        try:
            session = await port.call(self._new_session)
        except KandevError:
            self._places_taken -= 1
            raise
        self._made.add(session.id)
        return session

    async def _check_settings(self, port: Port, session: SessionInfo) -> None:
        """Another server in this folder may have laxer flags. Its sessions are no way round."""
        if session.id in self._made:
            return
        new = self._new_session
        other = [name for name in _FIXED if _setting(session, name) != _setting(new, name)]
        if not new.command and session.agent != (new.agent or await _default_agent(port)):
            other.insert(0, "agent")
        if new.worktree != bool(session.branch):
            other.append("worktree")
        if other:
            raise InvalidRequest(
                f"session {session.name} has other settings than this server's flags "
                f"({', '.join(other)}); leave `session` out, to make a new one"
            )


def _setting(holder: SessionInfo | r.CreateSession, name: str) -> object:
    found = getattr(holder, name)
    return None if found in ("", (), {}) else found


async def _default_agent(port: Port) -> str | None:
    agents = (await port.call(r.ListAgents())).agents
    return next((each.name for each in agents if each.default), None)


def _deadline(wait_seconds: float) -> float:
    return trio.current_time() + max(0, min(wait_seconds, LONGEST_WAIT_SECONDS))


async def _result(port: Port, session: SessionInfo, turn: TurnInfo | None, deadline: float) -> Json:
    if turn and not turn.outcome:
        waiting = r.WaitForTurn(session_id=session.id, turn_id=turn.id, text=False, chain=True)
        with trio.move_on_at(deadline):
            turn = (await port.call(waiting)).turn
    return await summary_of(port, session, turn)


def _row(session: SessionInfo) -> Json:
    return {
        "session": session.name,
        "state": session.state,
        "attention": session.attention,
        "prompt": session.last_turn and session.last_turn.prompt,
        "updated_at": session.updated_at,
    }
