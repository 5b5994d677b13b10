"""A host program's functions as MCP tools, and the server through which its agents call them.

An agent starts `tool_pipe` as an MCP server on stdio, which joins it to the `ToolServer`'s socket.
The pipe's first line is a token, which selects one session's tools.
"""

import inspect
import itertools
import logging
import re
import secrets
import shutil
import sys
import tempfile
from collections.abc import Awaitable, Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import orjson
import trio

from kandev_trio.acp.rpc import INVALID_PARAMS, METHOD_NOT_FOUND, LineSplitter, Rpc
from kandev_trio.acp.untrusted import at, text_at
from kandev_trio.api import schemas, tool_pipe
from kandev_trio.api.callbacks import call_without_blocking, in_worker_thread, only_exceptions
from kandev_trio.api.tool_results import is_result
from kandev_trio.protocol.errors import InvalidRequest, Unavailable
from kandev_trio.protocol.mcp import HOST_SERVER, McpServer
from kandev_trio.protocol.outcome import Outcome
from kandev_trio.protocol.values import Json
from kandev_trio.support.acceptor import Acceptor
from kandev_trio.support.tasks import Outbox, background
from kandev_trio.version import VERSION

if TYPE_CHECKING:  # `mcp` needs only `Tool`, and must not load the backend.
    from kandev_trio.api.local import LocalPort

log = logging.getLogger(__name__)

# Since 2026 there is no handshake: each request names its version.
_STATELESS_VERSION = "2026-07-28"
_HANDSHAKE_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
_UNSUPPORTED_VERSION = -32022
_SERVER_INFO = {"name": "kandev-trio", "version": VERSION}
_NOT_CACHED = {"cacheScope": "private", "ttlMs": 0}
_PROGRESS_SECONDS = 10
_NAME = re.compile(r"[A-Za-z0-9_-]{1,48}")
_ARGUMENTS = re.compile(r"^(?:Args|Arguments):\n((?:[ \t].*\n?|\n)*)", re.MULTILINE)
_ARGUMENT = re.compile(r"^([ \t]+)(\w+)(?: \(.*\))?:(.*(?:\n\1[ \t].*)*)", re.MULTILINE)


class Tool:
    """One function as an MCP tool. Raises InvalidRequest if an agent could not call it.

    It is slow to make the first one, which imports pydantic.
    """

    def __init__(self, function: Callable[..., Any]) -> None:
        if not callable(function):
            raise InvalidRequest(f"tools: {function!r} must be a function with a plain name")
        bound = partial(function)
        while isinstance(inner := bound.func, partial):  # Python joins only some by itself.
            bound = partial(inner.func, *inner.args, *bound.args, **inner.keywords | bound.keywords)
        named = function if hasattr(function, "__name__") else bound.func
        self.name: str = getattr(named, "__name__", "")
        if not _NAME.fullmatch(self.name):
            raise InvalidRequest(f"tools: {function!r} must be a function with a plain name")
        self.function = function
        # What a `partial` has bound is the program's choice, which no agent may see or override.
        signature = inspect.signature(partial(bound.func, *bound.args))
        free = [each for each in signature.parameters.values() if each.name not in bound.keywords]
        self.arguments = schemas.arguments_type(bound.func, free, f"the tool {self.name}")
        has_own_words = not isinstance(function, partial) or "__doc__" in vars(function)
        self._description = inspect.getdoc(function if has_own_words else bound.func) or ""
        properties = self.arguments.schema["properties"]
        for section in _ARGUMENTS.findall(self._description):
            for _, name, said in _ARGUMENT.findall(section):
                properties.get(name, {})["description"] = " ".join(said.split())

    def listed(self) -> Json:
        """The tool's entry in the answer to `tools/list`."""
        schema = self.arguments.schema
        return {"name": self.name, "description": self._description, "inputSchema": schema}

    async def call(self, arguments: Json) -> Json:
        """Answer a `tools/call`. Whatever goes wrong is told to the agent, and goes no further."""
        try:
            given = await in_worker_thread(partial(self.arguments.convert, arguments))
            with only_exceptions():
                answer = await call_without_blocking(partial(self.function, **given))
                return _result_of(await answer if inspect.isawaitable(answer) else answer)
        except schemas.Mismatch as mistakes:
            return _text_result(f"Wrong arguments: {mistakes}", failed=True)
        except Exception as error:
            log.warning("the tool %s has failed", self.name, exc_info=True)
            return _text_result(f"{type(error).__name__}: {error}", failed=True)


def tools_of(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool]:
    """Make a tool of each function, keyed by its name. Raises InvalidRequest."""
    if not isinstance(functions, Iterable):
        raise InvalidRequest("tools must be a list of functions")
    tools: dict[str, Tool] = {}
    for tool in map(Tool, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidRequest(f"tools: two are named {tool.name}")
    return tools


def _result_of(answer: object) -> Json:
    """What a function has returned, as MCP's result. One that is that already is passed on."""
    if isinstance(answer, str):
        return _text_result(answer)
    text = schemas.encode(answer)
    if isinstance(answer, dict) and "content" in answer and is_result(plain := orjson.loads(text)):
        return plain
    return _text_result(text)


def _text_result(text: str, *, failed: bool = False) -> Json:
    text = text.encode(errors="replace").decode()
    return {"content": [{"type": "text", "text": text}], "isError": failed}


class ToolServer:
    """One socket for all the sessions of a supervisor.

    It runs as a task of the supervisor. A shutdown cancels that, and with it every call.
    """

    def __init__(self, port: "LocalPort") -> None:
        self._port = port
        self._tokens: dict[str, str] = {}
        self._offers: dict[bytes, tuple[str, Mapping[str, Tool]]] = {}
        """For each token, the id of its session and that session's tools."""
        self._listening = trio.Event()
        # Not in the home, because a socket's path must be short. Not a `TemporaryDirectory`,
        # because a forked child would delete that as it exits.
        self._path = Path(tempfile.mkdtemp(prefix="kandev-trio-", dir="/tmp"), "tools")
        try:
            port.start_soon(self._run)
        except Unavailable:
            self._path.parent.rmdir()
            raise

    async def give(self, tools: Mapping[str, Tool], session_id: str) -> None:
        """Register a session's tools, and give it the MCP server by which its agent reaches them.

        A session keeps its token, so new tools serve from its agent's next connection.
        """
        await self._listening.wait()
        # Nothing is awaited from here on, so the token is there before its watch can end.
        if session_id not in self._tokens:
            self._port.start_soon(partial(self._forget_when_gone, session_id))
        token = self._tokens.setdefault(session_id, secrets.token_urlsafe(32))
        self._offers[token.encode()] = (session_id, tools)
        server = McpServer(
            command=sys.executable,
            args=("-IS", tool_pipe.__file__, str(self._path)),
            env={tool_pipe.TOKEN_VARIABLE: token},
        )
        self._port.offer_tools(session_id, {HOST_SERVER: server})

    async def _forget_when_gone(self, session_id: str) -> None:
        """Drop the session's tools and token once it is removed or archived."""
        while (session := self._port.latest(session_id)) and not session.archived:
            await self._port.session_changed(session_id)
        del self._offers[self._tokens.pop(session_id).encode()]

    async def _until_turn_ends(self, session_id: str) -> None:
        """Wait for the end of the turn to which a call that arrives now belongs.

        An agent may work on after its answer. Such a call has no turn, and so no such end. But one
        that comes after a turn was cut short was sent before the agent knew, and is too late.
        """
        session = self._port.latest(session_id)
        if session and session.open_turns:
            turn_id = session.open_turns[0]
            while (session := self._port.latest(session_id)) and turn_id in session.open_turns:
                await self._port.session_changed(session_id)
        elif session and session.last_turn and session.last_turn.outcome is Outcome.COMPLETED:
            await trio.sleep_forever()

    async def _run(self) -> None:
        try:
            with trio.socket.socket(trio.socket.AF_UNIX) as socket:
                await socket.bind(str(self._path))
                socket.listen()
                self._listening.set()
                async with trio.open_nursery() as nursery:
                    await Acceptor(trio.SocketListener(socket), self._serve).accept_into(nursery)
        finally:
            self._listening.set()  # Or a `give` that races a shutdown would wait for ever.
            shutil.rmtree(self._path.parent, ignore_errors=True)

    async def _serve(self, stream: trio.SocketStream, admit: Callable[[], None]) -> None:
        """Serve one pipe. Its first line must be a session's token, and the rest is MCP."""
        splitter, connection = LineSplitter(), None
        async with background() as nursery:
            async for data in stream:
                for line in splitter.feed(bytes(data)):
                    if connection:
                        connection.rpc.receive(line)
                    elif offer := self._offers.get(line.strip()):
                        admit()
                        session_id, tools = offer
                        turn_ends = partial(self._until_turn_ends, session_id)
                        connection = _Connection(tools, turn_ends, nursery)
                        nursery.start_soon(connection.write, stream)
                    else:
                        nursery.cancel_scope.cancel()
                        return


class _Connection:
    """The MCP conversation with one agent. Each call is a task.

    The agent may cancel a call. So does the end of its turn, because Codex drops one in silence.
    """

    def __init__(
        self,
        tools: Mapping[str, Tool],
        until_turn_ends: Callable[[], Awaitable[None]],
        nursery: trio.Nursery,
    ) -> None:
        self._until_turn_ends = until_turn_ends
        self._lines = Outbox[bytes]()
        self.rpc = Rpc(self._lines.put, self._on_notification, self._on_request)
        self._tools = tools
        self._nursery = nursery
        self._calls: dict[str, trio.CancelScope] = {}

    async def write(self, stream: trio.SocketStream) -> None:
        with suppress(trio.BrokenResourceError):
            async for lines in self._lines:
                await stream.send_all(b"".join(lines))

    def _on_notification(self, method: str, params: Json) -> None:
        call = self._calls.get(repr(at(params, "requestId")))
        if call and method == "notifications/cancelled":
            call.cancel()

    def _on_request(self, request_id: Json, method: str, params: Json) -> None:
        version = text_at(params, "_meta", "io.modelcontextprotocol/protocolVersion")
        respond = partial(self._respond, request_id, is_stateless=version is not None)
        match method:
            case _ if version not in (None, _STATELESS_VERSION):
                data = {"requested": version, "supported": [_STATELESS_VERSION]}
                self.rpc.refuse(request_id, _UNSUPPORTED_VERSION, "Unsupported version", data)
            case "server/discover":
                offer = {"supportedVersions": [_STATELESS_VERSION], "capabilities": {"tools": {}}}
                respond(offer | _NOT_CACHED)
            case "initialize":
                wanted = text_at(params, "protocolVersion")
                agreed = wanted if wanted in _HANDSHAKE_VERSIONS else _HANDSHAKE_VERSIONS[0]
                hello = {"capabilities": {"tools": {}}, "serverInfo": _SERVER_INFO}
                respond({"protocolVersion": agreed, **hello})
            case "ping":
                respond({})
            case "tools/list":
                listed = {"tools": [tool.listed() for tool in self._tools.values()]}
                respond(listed | _NOT_CACHED if version else listed)
            case "tools/call" if tool := self._tools.get(text_at(params, "name") or ""):
                key = repr(request_id)
                scope = self._calls[key] = trio.CancelScope()
                self._nursery.start_soon(self._call, key, scope, tool, params, respond)
            case "tools/call":
                self.rpc.refuse(request_id, INVALID_PARAMS, "there is no such tool")
            case _:
                self.rpc.refuse(request_id, METHOD_NOT_FOUND, "Method not found")

    def _respond(self, request_id: Json, result: Json, *, is_stateless: bool) -> None:
        if is_stateless:
            meta = {**result.get("_meta", {}), "io.modelcontextprotocol/serverInfo": _SERVER_INFO}
            result = result | {"resultType": "complete", "_meta": meta}
        self.rpc.respond(request_id, result)

    async def _call(
        self,
        key: str,
        scope: trio.CancelScope,
        tool: Tool,
        params: Json,
        respond: Callable[[Json], None],
    ) -> None:
        result = _text_result("The call was cancelled, because its turn has ended.", failed=True)
        with scope:  # A call that the agent itself cancels gets no answer.
            async with background() as nursery:
                nursery.start_soon(self._cancel_with_turn, nursery.cancel_scope)
                if type(token := at(params, "_meta", "progressToken")) in (str, int):
                    nursery.start_soon(self._report_progress, token)
                result = await tool.call(at(params, "arguments") or {})
            respond(result)
        self._calls.pop(key, None)

    async def _cancel_with_turn(self, scope: trio.CancelScope) -> None:
        await self._until_turn_ends()
        scope.cancel()

    async def _report_progress(self, token: str | int) -> None:
        """Show that a call is alive. OpenCode gives up on one that is silent for a minute."""
        for count in itertools.count(1):
            await trio.sleep(_PROGRESS_SECONDS)
            self.rpc.notify("notifications/progress", {"progressToken": token, "progress": count})
