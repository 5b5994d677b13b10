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
from collections.abc import Callable, Iterable, Mapping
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
from kandev_trio.protocol import outputs
from kandev_trio.protocol.errors import InvalidRequest, Unavailable
from kandev_trio.protocol.mcp import HOST_SERVER, McpServer
from kandev_trio.protocol.values import Json
from kandev_trio.support.acceptor import Acceptor
from kandev_trio.support.tasks import Outbox, background
from kandev_trio.version import VERSION

if TYPE_CHECKING:  # `mcp` needs only `Tool`, and must not load the backend.
    from kandev_trio.api.local import LocalPort

log = logging.getLogger(__name__)

_VERSIONS = ("2025-11-25", "2025-06-18", "2025-03-26", "2024-11-05")
_PROGRESS_SECONDS = 10
_NAME = re.compile(r"[A-Za-z0-9_-]{1,48}")
_ARGUMENTS = re.compile(r"^(?:Args|Arguments):\n((?:[ \t].*\n?|\n)*)", re.MULTILINE)
_ARGUMENT = re.compile(r"^([ \t]+)(\w+)(?: \(.*\))?:(.*(?:\n\1[ \t].*)*)", re.MULTILINE)


class Tool:
    """One function as an MCP tool. Raises InvalidRequest if an agent could not call it."""

    def __init__(self, function: Callable[..., Any]) -> None:
        self.name = getattr(function, "__name__", "")
        if not (callable(function) and _NAME.fullmatch(self.name)):
            raise InvalidRequest(f"tools: {function!r} must be a function with a plain name")
        self.function = function
        what = f"the tool {self.name}"
        self._types = schemas.hints_of(function, what)
        fields = {}
        for name, each in inspect.signature(function).parameters.items():
            if each.kind not in (each.POSITIONAL_OR_KEYWORD, each.KEYWORD_ONLY):
                raise InvalidRequest(f"{what}: {name} cannot be passed by name")
            if name not in self._types:
                raise InvalidRequest(f"{what}: {name} needs a type annotation")
            fields[name] = (self._types[name], each.default is each.empty)
        self.schema = schemas.schema_of_fields(fields, what)
        self._description = inspect.getdoc(function) or ""
        for section in _ARGUMENTS.findall(self._description):
            for _, name, said in _ARGUMENT.findall(section):
                self.schema["properties"].get(name, {})["description"] = " ".join(said.split())

    def listed(self) -> Json:
        """The tool's entry in the answer to `tools/list`."""
        return {"name": self.name, "description": self._description, "inputSchema": self.schema}

    async def call(self, arguments: Json) -> Json:
        """Answer a `tools/call`. Whatever goes wrong is told to the agent, and goes no further."""
        try:
            check = partial(outputs.mistakes_in, arguments, self.schema)
            if mistakes := await in_worker_thread(check):
                return _result(f"Wrong arguments: {'; '.join(mistakes)}", failed=True)
            given = await in_worker_thread(partial(self._typed, arguments))
            with only_exceptions():
                answer = await call_without_blocking(partial(self.function, **given))
                return _result(_as_text(await answer if inspect.isawaitable(answer) else answer))
        except Exception as error:
            log.warning("the tool %s has failed", self.name, exc_info=True)
            return _result(f"{type(error).__name__}: {error}", failed=True)

    def _typed(self, arguments: Json) -> dict[str, Any]:
        """Build the annotated types. That runs their validators, which may be slow."""
        return {name: schemas.structure(it, self._types[name]) for name, it in arguments.items()}


def tools_of(functions: Iterable[Callable[..., Any]]) -> dict[str, Tool]:
    """Make a tool of each function, keyed by its name. Raises InvalidRequest."""
    if not isinstance(functions, Iterable):
        raise InvalidRequest("tools must be a list of functions")
    tools: dict[str, Tool] = {}
    for tool in map(Tool, functions):
        if tools.setdefault(tool.name, tool) is not tool:
            raise InvalidRequest(f"tools: two are named {tool.name}")
    return tools


def _as_text(answer: object) -> str:
    if isinstance(answer, str):
        return answer
    return orjson.dumps(schemas.unstructure(answer), option=orjson.OPT_NON_STR_KEYS).decode()


def _result(text: str, *, failed: bool = False) -> Json:
    text = text.encode(errors="replace").decode()
    return {"content": [{"type": "text", "text": text}], "isError": failed}


class ToolServer:
    """One socket for all the sessions of a supervisor.

    It runs as a task of the supervisor. A shutdown cancels that, and with it every call.
    """

    def __init__(self, port: "LocalPort") -> None:
        self._port = port
        self._tokens: dict[str, str] = {}
        self._tools: dict[bytes, Mapping[str, Tool]] = {}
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
        self._tools[token.encode()] = tools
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
        del self._tools[self._tokens.pop(session_id).encode()]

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
                    elif (token := line.strip()) in self._tools:
                        admit()
                        connection = _Connection(self._tools[token], nursery)
                        nursery.start_soon(connection.write, stream)
                    else:
                        nursery.cancel_scope.cancel()
                        return


class _Connection:
    """The MCP conversation with one agent. Each call is a task, which the agent may cancel."""

    def __init__(self, tools: Mapping[str, Tool], nursery: trio.Nursery) -> None:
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
        match method:
            case "initialize":
                wanted = text_at(params, "protocolVersion")
                hello = {
                    "protocolVersion": wanted if wanted in _VERSIONS else _VERSIONS[0],
                    "capabilities": {"tools": {}},
                    "serverInfo": {"name": "kandev-trio", "version": VERSION},
                }
                self.rpc.respond(request_id, hello)
            case "ping":
                self.rpc.respond(request_id, {})
            case "tools/list":
                listed = [tool.listed() for tool in self._tools.values()]
                self.rpc.respond(request_id, {"tools": listed})
            case "tools/call" if tool := self._tools.get(text_at(params, "name") or ""):
                self._calls[repr(request_id)] = trio.CancelScope()
                self._nursery.start_soon(self._call, request_id, tool, params)
            case "tools/call":
                self.rpc.refuse(request_id, INVALID_PARAMS, "there is no such tool")
            case _:
                self.rpc.refuse(request_id, METHOD_NOT_FOUND, "Method not found")

    async def _call(self, request_id: Json, tool: Tool, params: Json) -> None:
        with self._calls[repr(request_id)]:
            async with background() as nursery:
                if type(token := at(params, "_meta", "progressToken")) in (str, int):
                    nursery.start_soon(self._report_progress, token)
                result = await tool.call(at(params, "arguments") or {})
            self.rpc.respond(request_id, result)
        self._calls.pop(repr(request_id), None)

    async def _report_progress(self, token: str | int) -> None:
        """Show that a call is alive. OpenCode gives up on one that is silent for a minute."""
        for count in itertools.count(1):
            await trio.sleep(_PROGRESS_SECONDS)
            self.rpc.notify("notifications/progress", {"progressToken": token, "progress": count})
