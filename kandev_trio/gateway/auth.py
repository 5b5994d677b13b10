"""Whoever gets past this can run commands as this user."""

import hmac
from collections.abc import Collection
from contextlib import suppress
from functools import partial
from urllib.parse import urlsplit

import trio
from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from kandev_trio.gateway import peers
from kandev_trio.gateway.api import Caller
from kandev_trio.gateway.endpoint import SAME_USER, is_loopback
from kandev_trio.support.websocket import bears_token

TICKET_PATH = "/api/v1/console/credential"
# A browser cannot set a WebSocket's headers. It offers this, which we answer, and `bearer.TOKEN`.
SUBPROTOCOL = "kandev-trio"


def guarded(app: ASGIApp, open_paths: Collection[str]) -> ASGIApp:
    """Let through only callers with the token or a ticket, and those who ask for `open_paths`."""

    async def serve(scope: Scope, receive: Receive, send: Send) -> None:
        answer = await _refusal(scope, scope["state"]["caller"], open_paths) or app
        await answer(scope, receive, send)

    return serve


async def _refusal(scope: Scope, caller: Caller, open_paths: Collection[str]) -> Response | None:
    headers, endpoint = Headers(scope=scope), caller.endpoint
    host = headers.get("host", "").lower()
    # A page on another site can point its own name at 127.0.0.1, but cannot change Host.
    if not (endpoint.any_host or _names_loopback(host)):
        return _forbidden("the Host header does not name this machine's loopback")
    ours = (f"http://{host}", f"https://{host}")
    if any(origin.lower() not in ours for origin in headers.getlist("origin")):
        return _forbidden("the Origin header names another site")
    if bears_token(scope["headers"], endpoint.token) or _offers_token(scope, endpoint.token):
        caller.admit()
        return None
    if scope["type"] == "http" and scope["path"] in open_paths:
        return None
    if (scope.get("method"), scope["path"]) == ("POST", TICKET_PATH):
        ticket = headers.get("authorization", "").removeprefix("Bearer ")
        if ticket.startswith(SAME_USER) and not await is_own_user(scope):
            return _forbidden(
                "that link works only for its own user, on this machine, with no proxy"
            )
        if endpoint.tickets.redeem(ticket):
            return None
        return _unauthorized("the ticket is used up or has expired; run `kandev-trio open`")
    return _unauthorized("send the token from daemon.json as a Bearer token")


async def is_own_user(scope: Scope) -> bool:
    """Whether this user sent the request. A proxy of theirs may have sent it for anybody."""
    if {"forwarded", "x-forwarded-for"} & set(Headers(scope=scope)):
        return False
    look_up = partial(peers.is_own_user, scope["client"], scope["server"])
    limiter = scope["state"]["caller"].endpoint.look_ups
    return await trio.to_thread.run_sync(look_up, limiter=limiter, abandon_on_cancel=True)


def _offers_token(scope: Scope, token: str) -> bool:
    wanted = f"bearer.{token}".encode()
    offered = scope.get("subprotocols", ())
    return any(hmac.compare_digest(each.encode(), wanted) for each in offered)


def _names_loopback(host: str) -> bool:
    """Any port will do, so that SSH tunnels work."""
    with suppress(ValueError):
        parts = urlsplit(f"//{host}")
        _ = parts.port  # Raises unless what follows the colon is a port.
        return parts.netloc == host and "@" not in host and is_loopback(parts.hostname or "")
    return False


def _forbidden(message: str) -> Response:
    return JSONResponse({"code": "forbidden", "message": message}, 403)


def _unauthorized(message: str) -> Response:
    body = {"code": "unauthorized", "message": message}
    return JSONResponse(body, 401, {"www-authenticate": "Bearer"})
