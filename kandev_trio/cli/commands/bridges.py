"""`acp` and `mcp`: their flags, and how they reach the daemon. `bridges` has the servers."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Unpack

import click
import trio

from kandev_trio.bridges.connection import LazyConnection, open_lazy_connection
from kandev_trio.cli.commands import session_flags
from kandev_trio.cli.render import describe
from kandev_trio.cli.runner import reach_same_version, start_daemon, verb
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.support.home import Home


@verb
@session_flags.session_options
def acp(home: Home, **options: Unpack[session_flags.SessionOptions]) -> None:
    new_session, _, cwd_is_fixed = session_flags.read_session_flags(options)
    from kandev_trio.bridges import acp_server

    serve = partial(
        acp_server.serve,
        new_session=new_session,
        explain=describe.turn_end_for_editor,
        cwd_is_fixed=cwd_is_fixed,
    )
    trio.run(_serve, home, serve)


@verb
@session_flags.session_options
@click.option(
    "--max-sessions",
    type=click.IntRange(0),
    default=10,
    show_default=True,
    metavar="N",
    help="How many sessions the calling agent may create.",
)
def mcp(home: Home, max_sessions: int, **options: Unpack[session_flags.SessionOptions]) -> None:
    new_session = session_flags.read_session_flags(options).create
    try:
        from kandev_trio.bridges import mcp_server
    except ImportError as error:
        raise InvalidRequest(
            f"this needs the package mcp ({error}). To install it, run this in a clone of "
            "kandev-trio: pip install '.[mcp]'"
        ) from None
    trio.run(_serve, home, partial(mcp_server.serve, new_session=new_session, most=max_sessions))


async def _serve(home: Home, server: Callable[[LazyConnection], Awaitable[None]]) -> None:
    connect = partial(reach_same_version, home, start_daemon, on_gap=lambda _: None)
    async with open_lazy_connection(connect) as connection:
        await server(connection)
