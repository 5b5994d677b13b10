"""The HTTP routes."""

from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import orjson
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp
from starlette.websockets import WebSocket
from trio.lowlevel import enable_ki_protection

from kandev_trio.gateway.api import Caller, parse_request
from kandev_trio.gateway.assets import asset_routes
from kandev_trio.gateway.auth import SUBPROTOCOL, TICKET_PATH, Auth
from kandev_trio.gateway.connection import Connection
from kandev_trio.protocol import codec, limits
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import (
    InvalidRequest,
    KandevError,
    NoSuchSession,
    Unavailable,
    Unsupported,
    error_to_wire,
)
from kandev_trio.support.tasks import background
from kandev_trio.version import VERSION

T = TypeVar("T")

_STATUSES = {
    InvalidRequest.code: 400,
    NoSuchSession.code: 404,
    Unsupported.code: 501,
    Unavailable.code: 503,
}


def _json(body: Any, status: int = 200) -> Response:
    data = body if isinstance(body, bytes) else codec.encode(body)
    return Response(data, status, {"cache-control": "no-store"}, "application/json")


def _caller(request: Request) -> Caller:
    caller: Caller = request.state.caller
    return caller


async def health(request: Request) -> Response:
    return _json({"status": "ok"})


async def app_state(request: Request) -> Response:
    caller = _caller(request)
    listed = await caller.perform(r.ListSessions())
    status = await caller.perform(r.GetStatus())
    state = {"agentRuntime": status.runtime, "sessions": listed.sessions}
    return _json({"boot_id": status.boot_id, "initialState": state})


async def system_info(request: Request) -> Response:
    status = await _caller(request).perform(r.GetStatus())
    return _json({"version": VERSION, "boot_id": status.boot_id, "started_at": status.started_at})


async def restart_capability(request: Request) -> Response:
    reason = _caller(request).endpoint.control.restart_unsupported
    return _json({"supported": False, "reason": reason} if reason else {"supported": True})


async def restart(request: Request) -> Response:
    return _json(await _caller(request).perform(r.Restart()), 202)


async def credential(request: Request) -> Response:
    """`Auth` has redeemed the caller's ticket."""
    return _json({"token": _caller(request).endpoint.token})


async def action(request: Request) -> Response:
    body = bytearray()
    async for data in request.stream():
        # The excess is read and dropped: a client that is still sending would never see the answer.
        if len(body) <= limits.FRAME_BYTES:
            body += data
    if len(body) > limits.FRAME_BYTES:
        return _json(error_to_wire(InvalidRequest("the body exceeds the limit of 32 MiB")), 413)
    try:
        payload = orjson.loads(body.strip() or b"{}")
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    parsed = parse_request(request.path_params["action"], payload)
    if isinstance(parsed, (r.Subscribe, r.Unsubscribe, r.SubscribeUser)):
        raise InvalidRequest(f"{parsed.action} needs the WebSocket at /ws")
    return _json(await _while_connected(request, partial(_caller(request).perform, parsed)))


async def events(request: Request) -> Response:
    after = request.query_params.get("after", "0")
    if not (after.isdecimal() and len(after) < 19):
        raise InvalidRequest(f"after must be a seq, 0 or more, not {after!r}")
    page = _caller(request).boot.subscriptions.page(request.path_params["session"], int(after))
    return _json(b'{"events":[%s]}' % b",".join(page))


async def serve_websocket(socket: WebSocket) -> None:
    await socket.accept(SUBPROTOCOL if SUBPROTOCOL in socket.scope["subprotocols"] else None)
    await Connection(socket, socket.state.caller).run()


@enable_ki_protection
async def _while_connected(request: Request, work: Callable[[], Awaitable[T]]) -> T:
    """Return what `work` returns, or cancel it and raise ClientDisconnect if the client goes.

    Call it once the body has been read. Hypercorn cancels nothing itself: it queues a message,
    and keeps the socket until the application returns. `work` starts before that message is
    looked for, so what needs no wait is done even for a client that sent it and left.
    """
    async with background() as nursery:
        with trio.CancelScope() as scope:
            nursery.start_soon(_cancel_on_disconnect, request, scope)
            return await work()
    raise ClientDisconnect


@enable_ki_protection
async def _cancel_on_disconnect(request: Request, scope: trio.CancelScope) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def _on_error(request: Request, error: Exception) -> Response:
    assert isinstance(error, KandevError)
    return _json(error_to_wire(error), _STATUSES.get(error.code, 500))


async def _on_bad_route(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    problem = InvalidRequest(f"{request.method} {request.scope['path']}: {error.detail.lower()}")
    response = _json(error_to_wire(problem), error.status_code)
    response.headers.update(error.headers or {})
    return response


async def _on_disconnect(request: Request, error: Exception) -> Response:
    return Response(status_code=400)


def make_app() -> ASGIApp:
    open_routes = [Route("/health", health), *asset_routes()]
    routes = [
        Route(TICKET_PATH, credential, methods=["POST"]),
        Route("/api/v1/app-state", app_state),
        Route("/api/v1/system/info", system_info),
        Route("/api/v1/system/restart-capability", restart_capability),
        Route("/api/v1/system/restart", restart, methods=["POST"]),
        Route("/api/v1/actions/{action}", action, methods=["POST"]),
        Route("/api/v1/sessions/{session:path}/events", events),
        WebSocketRoute("/ws", serve_websocket),
    ]
    handlers = {
        KandevError: _on_error,
        HTTPException: _on_bad_route,
        ClientDisconnect: _on_disconnect,
    }
    app = Starlette(routes=[*routes, *open_routes], exception_handlers=handlers)
    return Auth(app, open_paths=[route.path for route in open_routes])
