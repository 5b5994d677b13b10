"""`kandev-trio mcp`: an MCP server on stdio, through which an agent delegates to other agents.

It is built on the official package. Its tools are the public methods of `_Tools`, whose docstrings
are what the calling agent reads.
"""

import os
import secrets
import signal
from collections.abc import AsyncIterable, Iterator, Mapping
from contextlib import suppress
from contextvars import ContextVar
from functools import partial

import anyio
import attrs
import psutil
import trio
from anyio.abc import ObjectSendStream
from mcp import types
from mcp.server.context import ServerRequestContext
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server
from mcp.shared.message import SessionMessage

from kandev_trio.api.port import Port
from kandev_trio.api.schemas import Mismatch
from kandev_trio.api.tools import Tool, tools_of
from kandev_trio.api.turn import summary_of
from kandev_trio.bridges.connection import LazyConnection
from kandev_trio.protocol import codec
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.agent import TAG_VARIABLE
from kandev_trio.protocol.errors import (
    InvalidRequest,
    KandevError,
    NoSuchSession,
    RuntimeUnavailable,
    Unavailable,
)
from kandev_trio.protocol.info import RUNTIME_UNAVAILABLE, SessionInfo, TurnInfo
from kandev_trio.protocol.prompts import check_prompt
from kandev_trio.protocol.settings import SETTINGS, Settings
from kandev_trio.protocol.validation import shorten
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.support.tasks import background
from kandev_trio.version import VERSION

_CREATOR = "mcp"
_DEPTH_VARIABLE = "KANDEV_TRIO_DEPTH"
_DEPTH_LIMIT = 3
# Many clients give up on a call after 60 s.
_LONGEST_WAIT_SECONDS = 45
_CALL_SECONDS = 55
_CANCEL_SECONDS = 10
# MCP takes an unmarked tool for destructive, and Codex asks a person before each call of one.
_ONLY_READ = ("get_session", "list_sessions")

_Incoming = SessionMessage | Exception
_call_id = ContextVar[str]("call_id")


async def serve(connection: LazyConnection, new_session: r.CreateSession, most: int) -> None:
    """Serve until the caller closes stdin. Turns go on.

    The caller may create up to `most` sessions, each as `new_session` says.
    """
    depth = await trio.to_thread.run_sync(depth_of_caller)
    env = {**(new_session.env or {}), _DEPTH_VARIABLE: str(depth + 1)}
    tools = _Tools(connection, evolve(new_session, env=env, created_by=_CREATOR), most, depth)
    functions = (tools.run_agent, tools.get_session, tools.list_sessions, tools.cancel_session)
    offered = tools_of(functions)

    async def list_tools(*_: object) -> types.ListToolsResult:
        listed = [types.Tool.model_validate(tool.listed()) for tool in offered.values()]
        for tool in listed:
            tool.annotations = types.ToolAnnotations(read_only_hint=tool.name in _ONLY_READ)
        return types.ListToolsResult(tools=listed)

    server = Server(
        "kandev-trio",
        version=VERSION,
        on_list_tools=list_tools,
        on_call_tool=partial(_call, offered),
    )
    # The package reads stdin in a thread that cannot be cancelled, and we hold nothing to clean up.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        async with stdio_server() as (stdin, writing), background() as nursery:
            passing_on, reading = anyio.create_memory_object_stream[_Incoming]()
            nursery.start_soon(_note_cancels, stdin, passing_on, tools.cancelled_calls)
            await server.run(reading, writing, server.create_initialization_options())
    except* BrokenPipeError:
        pass  # The caller has gone.


async def _note_cancels(
    messages: AsyncIterable[_Incoming], server: ObjectSendStream[_Incoming], cancelled: set[str]
) -> None:
    """Note which calls the caller cancels. To a handler, its leaving would look just the same."""
    async with server:
        async for each in messages:
            match each:
                case SessionMessage(
                    message=types.JSONRPCNotification(
                        method="notifications/cancelled", params={"requestId": call_id}
                    )
                ):
                    cancelled.add(str(call_id))
            await server.send(each)


async def _call(
    tools: Mapping[str, Tool], context: ServerRequestContext, call: types.CallToolRequestParams
) -> types.CallToolResult:
    _call_id.set(str(context.request_id))
    try:
        if call.name not in tools:
            raise InvalidRequest(f"there is no tool {shorten(call.name)!r}")
        try:
            arguments = tools[call.name].arguments.build(call.arguments or {})
        except Mismatch as mistakes:
            raise InvalidRequest(f"wrong arguments: {mistakes}") from None
        with trio.move_on_after(_CALL_SECONDS):
            answer = codec.to_json(await tools[call.name].function(**arguments))
            text = types.TextContent(type="text", text=codec.encode(answer).decode())
            return types.CallToolResult(content=[text], structured_content=answer)
        raise Unavailable(
            f"the daemon has not answered in {_CALL_SECONDS} s. "
            "Before you repeat this call, see in list_sessions whether it took effect"
        )
    except KandevError as error:
        text = types.TextContent(type="text", text=str(error))
        return types.CallToolResult(content=[text], is_error=True)


@attrs.define
class _Tools:
    """The MCP tools, with one calling agent's limits. That agent reads the methods' docstrings."""

    _connection: LazyConnection
    _new_session: r.CreateSession
    _most: int
    _depth: int
    _places_taken: int = 0
    """How many of the `_most` sessions have been made, or are being made."""
    _made: set[str] = attrs.Factory(set)
    cancelled_calls: set[str] = attrs.Factory(set)

    async def run_agent(
        self,
        prompt: str,
        session: str | None = None,
        wait_seconds: float = 30,
        interrupt: bool = False,
    ) -> Json:
        """Give a task to another coding agent, and wait a while for its result.

        The result names the `session`, and `final_text` is the agent's answer. While `outcome` is
        null the agent is still at work: call get_session, and do not send the task again.

        Args:
            prompt: The whole task. The agent sees nothing of your own conversation.
            session: An earlier session to continue. Leave it out for a new conversation.
            wait_seconds: How long to wait, up to 45. With 0, several tasks can run side by side.
            interrupt: Correct the session's running task with this, in place of queuing another.
        """
        deadline = _deadline(wait_seconds)
        if self._depth >= _DEPTH_LIMIT:
            raise InvalidRequest(
                f"agents may start agents only to a depth of {_DEPTH_LIMIT}, which you have "
                "reached; do this task yourself"
            )
        check_prompt(prompt, ())
        port = await self._connection.port()
        if not port.runtime.available:
            raise RuntimeUnavailable(RUNTIME_UNAVAILABLE)
        found = await self._find(port, session) if session else await self._create(port)
        await self._check_settings(port, found)
        request = r.SendPrompt(
            session_id=found.id,
            prompt=prompt,
            env=self._new_session.env,
            interrupt=interrupt,
            request_id=secrets.token_hex(16),
        )
        try:
            queued = await port.call(request)
            return await _result(port, queued.session, queued.turn, deadline)
        except trio.Cancelled:
            if _call_id.get() in self.cancelled_calls:
                await _take_back(port, request)
            raise

    async def get_session(self, session: str, wait_seconds: float = 0) -> Json:
        """Get the result of a session's latest task. `outcome` is null while the agent is at work.

        If it stays null, list_sessions shows whether the agent waits for a person's approval.

        Args:
            session: As run_agent or list_sessions names it.
            wait_seconds: How long to wait for the task to end, up to 45.
        """
        deadline, port = _deadline(wait_seconds), await self._connection.port()
        found = await self._find(port, session)
        turn = found.held_up_by or found.last_turn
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
        listed = await self._connection.call(r.ListSessions(cwd=self._new_session.cwd))
        return {"sessions": [_row(each) for each in listed.sessions if self._is_ours(each)]}

    async def cancel_session(self, session: str) -> Json:
        """Cancel a session's running task and those queued behind it. The session stays usable.

        Args:
            session: As run_agent or list_sessions names it.
        """
        port = await self._connection.port()
        found = await self._find(port, session)
        if found.open_turns:  # Otherwise a cancel would keep a stopped turn from being resumed.
            await port.call(r.CancelTurns(session_id=found.id, keep_unfinished=True))
        return await self.get_session(found.id, _CANCEL_SECONDS)

    def _is_ours(self, session: SessionInfo) -> bool:
        place = (session.machine, session.origin or session.cwd)
        is_here = place == (self._new_session.machine, self._new_session.cwd)
        return is_here and session.created_by == _CREATOR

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
        """Refuse a session that another server in this folder has made with other limits.

        Otherwise the caller could escape this server's flags by naming such a session.
        """
        if session.id in self._made:
            return
        new = self._new_session
        wanted = Settings().changed_by(new)
        other = []
        if not new.command and session.agent != (new.agent or await _default_agent(port)):
            other.append("agent")
        if session.command != new.command:
            other.append("command")
        for name, setting in SETTINGS.items():
            if setting.limits_agent and getattr(session, name) != getattr(wanted, name):
                other.append(name)
        if new.worktree != bool(session.branch):
            other.append("worktree")
        if other:
            raise InvalidRequest(
                f"session {session.name} has other settings than this server's flags "
                f"({', '.join(other)}); leave `session` out, to make a new one"
            )


async def _take_back(port: Port, prompt: r.SendPrompt) -> None:
    """Cancel a prompt's turn. Its answer may not have come, so a repeat asks which turn that is."""
    with trio.move_on_after(_CANCEL_SECONDS, shield=True), suppress(KandevError):
        queued = await port.call(prompt)
        await port.call(r.CancelTurns(session_id=prompt.session_id, turn_id=queued.turn_id))


async def _default_agent(port: Port) -> str | None:
    agents = (await port.call(r.ListAgents())).agents
    return next((each.name for each in agents if each.default), None)


def _deadline(wait_seconds: float) -> float:
    return trio.current_time() + max(0, min(wait_seconds, _LONGEST_WAIT_SECONDS))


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
        "prompt": session.task,
        "updated_at": session.updated_at,
    }


def depth_of_caller() -> int:
    """How many `mcp` servers stand between a person and our caller. It reads the process table.

    `mcp` gives each agent its depth as a variable. Some agents, such as Codex, hand their MCP
    servers only a few variables, so it is also looked for in the processes above this one.
    """
    stated = (env.get(_DEPTH_VARIABLE, "") for env in _environments())
    return max(int(text[:9]) if text.isdecimal() else 0 for text in stated)


def _environments() -> Iterator[Mapping[str, str]]:
    """Our own environment, and those of our ancestors below the nearest agentctl."""
    yield os.environ
    for process in psutil.Process().parents():
        with suppress(psutil.Error):  # It has ended, or is another user's.
            env = process.environ()
            # Whoever happened to start the daemon has not started its every agent.
            if env.get(TAG_VARIABLE, "").endswith("/agentctl"):
                return
            yield env
