"""The few exceptions that cross our boundaries. Each has a `code`, which names it on the wire."""

from typing import ClassVar


class KandevError(Exception):
    """The base of every error that kandev-trio raises."""

    code: ClassVar[str] = "error"


class InvalidRequest(KandevError):
    """Bad usage or input. Nothing was changed."""

    code = "invalid_request"


class NoSuchSession(KandevError):
    """No session has that id or name."""

    code = "no_such_session"


class Unavailable(KandevError):
    """The daemon or its agent runtime is down or shutting down, or the connection was lost."""

    code = "unavailable"


class Unsupported(KandevError):
    """This supervisor was not started in a way that allows the request."""

    code = "unsupported"


class HomeLocked(KandevError):
    """Another supervisor holds the home."""

    code = "home_locked"


class StoreError(KandevError):
    """`state.db` cannot be read or written."""

    code = "store_error"


# Listed, not collected from subclasses: a user's subclass must not change what is raised.
_BY_CODE = {
    error.code: error
    for error in (InvalidRequest, NoSuchSession, Unavailable, Unsupported, HomeLocked, StoreError)
}


def error_from_wire(code: str, message: str) -> KandevError:
    """Rebuild an error that a daemon sent. An unknown code gives a plain `KandevError`."""
    return _BY_CODE.get(code, KandevError)(message)
