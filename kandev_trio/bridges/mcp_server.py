"""`kandev-trio mcp`: an MCP server on stdio, on the official package."""

import signal
from collections.abc import Awaitable, Callable
from functools import partial

import trio
from mcp import types
from mcp.server.lowlevel import Server
from mcp.server.stdio import stdio_server

from kandev_trio.api.tools import Tool
from kandev_trio.bridges.mcp_tools import LONGEST_WAIT_SECONDS, Delegation
from kandev_trio.protocol import codec, outputs
from kandev_trio.protocol.errors import InvalidRequest, KandevError, Unavailable
from kandev_trio.protocol.validation import shorten
from kandev_trio.protocol.values import Json
from kandev_trio.version import VERSION

Functions = dict[str, Callable[..., Awaitable[Json]]]

# Many clients give up on a call after 60 s.
_CALL_SECONDS = LONGEST_WAIT_SECONDS + 10


async def serve(tools: Delegation) -> None:
    """Serve until the caller closes stdin. Turns go on."""
    offered = (tools.run_agent, tools.get_session, tools.list_sessions, tools.cancel_session)
    functions: Functions = {each.__name__: each for each in offered}
    listed = {name: Tool(each).listed() for name, each in functions.items()}

    async def list_tools(*_: object) -> types.ListToolsResult:
        return types.ListToolsResult(tools=list(map(types.Tool.model_validate, listed.values())))

    server = Server(
        "kandev-trio",
        version=VERSION,
        on_list_tools=list_tools,
        on_call_tool=partial(_call, functions, listed),
    )
    # The package reads stdin in a thread that cannot be cancelled, and we hold nothing to clean up.
    if signal.getsignal(signal.SIGINT) != signal.SIG_IGN:
        signal.signal(signal.SIGINT, signal.SIG_DFL)
    try:
        async with stdio_server() as (reading, writing):
            await server.run(reading, writing, server.create_initialization_options())
    except* BrokenPipeError:
        pass  # The caller has gone.


async def _call(
    functions: Functions, listed: dict[str, Json], _: object, call: types.CallToolRequestParams
) -> types.CallToolResult:
    arguments = call.arguments or {}
    try:
        if call.name not in functions:
            raise InvalidRequest(f"there is no tool {shorten(call.name)!r}")
        if mistakes := outputs.mistakes_in(arguments, listed[call.name]["inputSchema"]):
            raise InvalidRequest(f"wrong arguments: {'; '.join(mistakes)}")
        with trio.move_on_after(_CALL_SECONDS):
            answer = codec.to_json(await functions[call.name](**arguments))
            text = types.TextContent(type="text", text=codec.encode(answer).decode())
            return types.CallToolResult(content=[text], structured_content=answer)
        raise Unavailable(
            f"the daemon has not answered in {_CALL_SECONDS} s. "
            "Before you repeat this call, see in list_sessions whether it took effect"
        )
    except KandevError as error:
        text = types.TextContent(type="text", text=str(error))
        return types.CallToolResult(content=[text], is_error=True)
