"""The HTTP routes, and the console's static files, which like `/health` need no token."""

import hashlib
from contextlib import aclosing
from pathlib import Path
from typing import Any

import orjson
import trio
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Route, WebSocketRoute
from starlette.types import ASGIApp, Receive, Scope, Send
from starlette.websockets import WebSocket
from trio.lowlevel import enable_ki_protection

from kandev_trio.gateway.api import Caller, parse_request, refusal
from kandev_trio.gateway.auth import SUBPROTOCOL, TICKET_PATH, guarded, is_own_user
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

_STATUSES = {
    InvalidRequest.code: 400,
    NoSuchSession.code: 404,
    Unsupported.code: 501,
    Unavailable.code: 503,
}
_CONSOLE = Path(__file__).with_name("console")
_MEDIA_TYPES = {
    ".html": "text/html",
    ".css": "text/css",
    ".js": "text/javascript",
    ".svg": "image/svg+xml",
}
# Trusted Types with no policy: the browser refuses to turn any string into markup.
_POLICY = (
    "default-src 'none'; script-src 'self'; style-src 'self'; img-src 'self'; connect-src 'self'; "
    "base-uri 'none'; form-action 'none'; frame-ancestors 'none'; "
    "require-trusted-types-for 'script'; trusted-types 'none'"
)
_CONSOLE_HEADERS = {
    "content-security-policy": _POLICY,
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",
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
    meant = r.Restart(boot_id=request.query_params.get("boot_id"))
    return _json(await _caller(request).perform(meant), 202)


async def credential(request: Request) -> Response:
    """Give the console the API's token, for the one-time ticket that `guarded` has checked."""
    return _json({"token": _caller(request).endpoint.token})


async def home(request: Request) -> Response:
    """The `--home` that a browser must be told to sign in with. Other users learn nothing."""
    if not await is_own_user(request.scope):
        return _json({})
    return _json({"home": (await _caller(request).perform(r.GetStatus())).home or ""})


async def _refuse_body(scope: Scope, receive: Receive, send: Send) -> None:
    """Answer at once, but end only with the body: a reset would cost the client that answer."""
    answer = _json(error_to_wire(InvalidRequest("the body exceeds the limit of 32 MiB")), 413)
    await send({"type": "http.response.start", "status": 413, "headers": answer.raw_headers})
    await send({"type": "http.response.body", "body": answer.body, "more_body": True})
    while (await receive()).get("more_body"):
        pass
    await send({"type": "http.response.body"})


async def action(request: Request) -> ASGIApp:
    if int(request.headers.get("content-length", 0)) > limits.FRAME_BYTES:
        return _refuse_body
    body = bytearray()
    async with aclosing(request.stream()) as pieces:
        async for data in pieces:
            body += data
            if len(body) > limits.FRAME_BYTES:
                return _refuse_body
    try:
        payload = orjson.loads(body.strip() or b"{}")
    except orjson.JSONDecodeError as error:
        raise InvalidRequest(f"the body is not JSON: {error}") from None
    parsed = parse_request(request.path_params["action"], payload)
    if isinstance(parsed, (r.Subscribe, r.Unsubscribe, r.SubscribeUser)):
        raise InvalidRequest(f"{parsed.action} needs the WebSocket at /ws")
    return _json(await _perform_while_connected(request, parsed))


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
async def _perform_while_connected(request: Request, work: r.Request[Any]) -> Any:
    """Return the answer to `work`, or cancel it and raise ClientDisconnect if the client goes.

    Call it once the body has been read. Hypercorn cancels nothing itself: it queues a message,
    and keeps the socket until the application returns. `work` starts before that message is
    looked for, so what needs no wait is done even for a client that sent it and left.
    """
    async with background() as nursery:
        nursery.start_soon(_cancel_on_disconnect, request, nursery.cancel_scope)
        return await _caller(request).perform(work)
    raise ClientDisconnect


@enable_ki_protection
async def _cancel_on_disconnect(request: Request, scope: trio.CancelScope) -> None:
    while (await request.receive())["type"] != "http.disconnect":
        pass
    scope.cancel()


async def _on_error(request: Request, error: KandevError) -> Response:
    return _json(refusal(error), _STATUSES.get(error.code, 500))


async def _on_bad_route(request: Request, error: HTTPException) -> Response:
    problem = InvalidRequest(f"{request.method} {request.scope['path']}: {error.detail.lower()}")
    response = _json(error_to_wire(problem), error.status_code)
    response.headers.update(error.headers or {})
    return response


async def _on_disconnect(request: Request, error: Exception) -> Response:
    return Response(status_code=400)


def _read_console() -> dict[str, Response]:
    """The answer for each of its paths. So no request ever names a path on the disk."""
    answers = {}
    for file in _CONSOLE.rglob("*"):
        if media_type := _MEDIA_TYPES.get(file.suffix):
            name, body = file.relative_to(_CONSOLE).as_posix(), file.read_bytes()
            headers = _CONSOLE_HEADERS | {"etag": f'"{hashlib.sha256(body).hexdigest()[:16]}"'}
            path = "/" if name == "index.html" else f"/console/{name}"
            answers[path] = Response(body, headers=headers, media_type=media_type)
    return answers


def make_app() -> ASGIApp:
    files = _read_console()

    async def console(request: Request) -> Response:
        if (file := files.get(request.scope["path"])) is None:
            raise HTTPException(404)
        if request.headers.get("if-none-match") == (etag := file.headers["etag"]):
            return Response(status_code=304, headers=_CONSOLE_HEADERS | {"etag": etag})
        return file

    open_routes = [Route("/health", health), Route("/api/v1/console/home", home)]
    routes = [
        Route(TICKET_PATH, credential, methods=["POST"]),
        Route("/api/v1/app-state", app_state),
        Route("/api/v1/system/info", system_info),
        Route("/api/v1/system/restart-capability", restart_capability),
        Route("/api/v1/system/restart", restart, methods=["POST"]),
        Route("/api/v1/actions/{action}", action, methods=["POST"]),
        Route("/api/v1/sessions/{session:path}/events", events),
        WebSocketRoute("/ws", serve_websocket),
        Route("/", console),
        Route("/console/{name:path}", console),
    ]
    handlers: dict[type[Exception], Any] = {
        KandevError: _on_error,
        HTTPException: _on_bad_route,
        ClientDisconnect: _on_disconnect,
    }
    app = Starlette(routes=[*routes, *open_routes], exception_handlers=handlers)
    return guarded(app, open_paths={*files, *(route.path for route in open_routes)})
