"""What becomes of a request whose answer was lost with its connection. None takes effect twice."""

from contextlib import suppress
from typing import Any

from kandev_trio.api.port import Port
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, NoSuchSession, Unavailable
from kandev_trio.protocol.events import PermissionResolved
from kandev_trio.protocol.info import SessionInfo


class Unanswered(Unavailable):
    """For a request that is not `REPEATABLE`. `in_order` is as for `RemotePort.detach`."""

    def __init__(self, *, in_order: bool) -> None:
        super().__init__()
        self.in_order = in_order


async def settle(
    port: Port, request: r.Request[Any], before: SessionInfo | None, *, in_order: bool
) -> Any:
    """Give the request's answer: find out whether it took effect, and send it again only if not.

    `before` is its session as it was known when the request was first sent.
    """
    match request:
        case r.Respond() if before:
            try:
                return await port.call(request)  # Only one answer to a question is ever taken.
            except InvalidRequest:
                if await _was_answered(port, request, before):
                    return r.Done()
                raise
        case r.ResumeSession() if before:
            return await _resumed_since(port, before) or await port.call(request)
        case r.RemoveSession() if before:
            with suppress(NoSuchSession):
                return await port.call(request)
            return r.Removed()
        case r.ArchiveSession():
            session = await port.call(r.GetSession(session_id=request.session_id))
            return r.Removed() if session.archived else await port.call(request)
    if in_order:
        return await port.call(request)
    raise Unavailable(
        f"the daemon went away before it answered {request.action}, which may or may not have been "
        "carried out. It was not sent again: look, and repeat it if need be"
    )


async def _was_answered(port: Port, answer: r.Respond, before: SessionInfo) -> bool:
    session = await port.call(r.GetSession(session_id=before.id))
    feed, seq = port.feed(before.id, before.last_seq), before.last_seq
    wanted = (PermissionResolved.type, answer.permission_id, answer.option_id, answer.by)
    while seq < session.last_seq and (page := await feed.next_page()):
        for event in page:
            if tuple(map(event.get, ("type", "permission_id", "option_id", "by"))) == wanted:
                return True
        seq = page[-1]["seq"]
    return False


async def _resumed_since(port: Port, before: SessionInfo) -> r.Resumed | None:
    report = await port.call(r.ReportSession(session_id=before.id))
    if before.retry_at and report.session.retry_at != before.retry_at:  # Its wait is over.
        turns = [turn for turn in report.turns if turn.id in before.open_turns]
    else:
        new = [turn for turn in report.turns if turn.first_seq > before.last_seq]
        turns = [turn for turn in new if turn.cause == "resume"]
    return r.Resumed(turns=tuple(turns), session=report.session) if turns else None
