"""The console's static files: all that is served without the token, besides `/health`."""

import hashlib
from pathlib import Path

from starlette.requests import Request
from starlette.responses import Response
from starlette.routing import Route

_FOLDER = Path(__file__).with_name("console")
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
_HEADERS = {
    "content-security-policy": _POLICY,
    "x-frame-options": "DENY",
    "x-content-type-options": "nosniff",
    "referrer-policy": "no-referrer",
    "cross-origin-resource-policy": "same-origin",
    "cache-control": "no-cache",
}


def asset_routes() -> list[Route]:
    """One exact route a file, read now: no request ever names a path on the disk."""
    files = [file for file in _FOLDER.rglob("*") if file.suffix in _MEDIA_TYPES]
    return [_route(file) for file in files]


def _route(file: Path) -> Route:
    body = file.read_bytes()
    headers = _HEADERS | {"etag": f'"{hashlib.sha256(body).hexdigest()[:16]}"'}

    async def serve(request: Request) -> Response:
        if request.headers.get("if-none-match") == headers["etag"]:
            return Response(status_code=304, headers=headers)
        return Response(body, headers=headers, media_type=_MEDIA_TYPES[file.suffix])

    name = file.relative_to(_FOLDER).as_posix()
    return Route("/" if name == "index.html" else f"/console/{name}", serve)
