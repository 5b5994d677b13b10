"""Whoever gets past this can run commands as this user."""

from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers
from starlette.responses import JSONResponse, Response
from starlette.types import ASGIApp, Receive, Scope, Send

from kandev_trio.gateway.api import Caller
from kandev_trio.gateway.endpoint import is_loopback
from kandev_trio.wire import bears_token

_OPEN_PATHS = ("/health",)


class Door:
    def __init__(self, app: ASGIApp) -> None:
        self._app = app

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        app = _refusal(scope, scope["state"]["caller"]) or self._app
        await app(scope, receive, send)


def _refusal(scope: Scope, caller: Caller) -> Response | None:
    headers = Headers(scope=scope)
    host = headers.get("host", "")
    # A page on another site can point its own name at 127.0.0.1, but cannot change Host.
    if not (caller.endpoint.any_host or _names_loopback(host)):
        return _error(403, "forbidden", "the Host header does not name this machine's loopback")
    if any(
        origin.partition("://")[2].lower() != host.lower() for origin in headers.getlist("origin")
    ):
        return _error(403, "forbidden", "the Origin header names another site")
    if bears_token(scope["headers"], caller.endpoint.token):
        caller.admit()
    elif scope["type"] != "http" or scope["path"] not in _OPEN_PATHS:
        refusal = _error(401, "unauthorized", "send the token from daemon.json as a Bearer token")
        refusal.headers["www-authenticate"] = "Bearer"
        return refusal
    return None


def _names_loopback(host: str) -> bool:
    """Any port will do, so that SSH tunnels work."""
    with suppress(ValueError):
        parts = urlsplit(f"//{host}")
        return parts.netloc == host and "@" not in host and is_loopback(parts.hostname or "")
    return False


def _error(status: int, code: str, message: str) -> Response:
    return JSONResponse({"code": code, "message": message}, status)
