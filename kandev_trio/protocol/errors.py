"""The few exceptions that cross our boundaries. Each has a `code`, which names it on the wire."""

from collections.abc import Iterable, Mapping
from typing import Any, ClassVar, Self


class KandevError(Exception):
    """The base of every error that kandev-trio raises.

    A turn that fails raises nothing: its result has a `Failure`.

    Attributes:
        code: The name of this kind of error in the HTTP and WebSocket API.
        reason: Tells apart the errors of one `code` that a program may want to handle, or is None.
    """

    code: ClassVar[str] = "error"
    reason: str | None = None


class InvalidRequest(KandevError):
    """An argument or setting is bad, or the request does not fit the session's state.

    The message names the cause. Nothing was changed.
    """

    code = "invalid_request"
    fields: tuple[str, ...] = ()

    def about(self, *fields: str) -> Self:
        """Note the request's fields that the message names, so that a form can use its labels."""
        self.fields = fields
        return self


class NoSuchSession(KandevError):
    """No session has that id or name. It may have been removed."""

    code = "no_such_session"


class Unavailable(KandevError):
    """The supervisor cannot take the request.

    It is shutting down, its agent runtime is down, no daemon runs, or the connection was lost.
    In the last case, a request that was under way may still have been carried out.
    """

    code = "unavailable"


class Unsupported(KandevError):
    """This supervisor was not started in a way that allows the request."""

    code = "unsupported"


class HomeLocked(KandevError):
    """Another supervisor holds the home. Stop it, `connect` to it, or use another home."""

    code = "home_locked"


class StoreError(KandevError):
    """The home's database, `state.db`, cannot be opened, read or written.

    The message names the cause, such as a full disk or a corrupt file.
    """

    code = "store_error"


class WouldLoseWork(InvalidRequest):
    """A removal was refused only for what it would destroy, so force can override that."""

    reason = "would_lose_work"


class TooLate(InvalidRequest):
    """The permission request or the queued turn no longer waits."""

    reason = "too_late"


class SandboxUnavailable(InvalidRequest):
    """Nothing has run, because it could not be confined. The message has the fix."""

    reason = "sandbox_unavailable"


class MergeRefused(InvalidRequest):
    """A merge did not happen, and its target has not moved.

    Attributes:
        reason: `conflict`, `hook`, `check_failed`, `protected`, `changed` (the result is not the
            tree that was expected), `checkout_busy`, `running` or `other`.
        paths: The files that conflict, are protected, or are in the way.
    """

    def __init__(self, message: str, reason: str = "other", paths: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.reason = str(reason)
        self.paths = tuple(paths)


class RuntimeUnavailable(Unavailable):
    """agentctl has died, and no agent can run until the supervisor restarts."""

    reason = "runtime_unavailable"


# Listed, not collected from subclasses: a user's subclass must not change what is raised.
_KINDS = (InvalidRequest, NoSuchSession, Unavailable, Unsupported, HomeLocked, StoreError)
_BY_CODE: Mapping[str, type[KandevError]] = {error.code: error for error in _KINDS}


def error_to_wire(error: KandevError) -> dict[str, Any]:
    """An error as the API sends it."""
    fields: dict[str, Any] = {"code": error.code, "message": str(error)}
    if isinstance(error, MergeRefused):
        fields["paths"] = list(error.paths)
    if isinstance(error, InvalidRequest) and error.fields:
        fields["fields"] = list(error.fields)
    return fields | {"reason": error.reason} if error.reason else fields


def error_from_wire(fields: Mapping[str, Any]) -> KandevError:
    """Rebuild an error that a daemon sent. An unknown code gives a plain `KandevError`."""
    if "paths" in fields:
        return MergeRefused(fields["message"], fields["reason"], fields["paths"])
    error = _BY_CODE.get(fields["code"], KandevError)(fields["message"])
    error.reason = fields.get("reason")
    return error


def as_documented(error: KandevError) -> KandevError:
    """The same error as a client of a daemon gets it: of a public class, with its `reason`."""
    return error_from_wire(error_to_wire(error))
