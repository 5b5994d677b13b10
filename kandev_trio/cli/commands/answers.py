"""`approve` and `deny`."""

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.render import describe, text
from kandev_trio.cli.render.screen import Screen, report
from kandev_trio.model import requests as r
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.events import PermissionRequested
from kandev_trio.model.info import SessionInfo


async def answer(
    port: Port,
    screen: Screen,
    output_format: str,
    name: str,
    permission_id: str | None,
    *,
    allow: bool,
    always: bool,
) -> int:
    session = await port.call(r.GetSession(session_id=name))
    request = _pick_request(session, permission_id)
    kind = f"{'allow' if allow else 'reject'}_{'always' if always else 'once'}"
    option_id = request.option(kind)
    if option_id is None and (allow or always):  # A plain denial can always be sent as a cancel.
        offered = ", ".join(option.kind for option in request.options)
        raise InvalidRequest(f"the agent offers no {kind} for this request, only {offered}")
    response = r.Respond(
        session_id=session.id, permission_id=request.permission_id, option_id=option_id
    )
    await port.call(response)
    what = text.one_line(describe.tool(request.title, request.payload), 200)
    report(screen, output_format, response, f"{'Approved' if allow else 'Denied'}: {what}")
    return exits.DONE


def _pick_request(session: SessionInfo, permission_id: str | None) -> PermissionRequested:
    waiting = session.pending_permissions
    matching = [each for each in waiting if permission_id in (None, each.permission_id)]
    if len(matching) == 1:
        return matching[0]
    if not waiting:
        raise InvalidRequest(f"{session.name} has no permission request waiting")
    listed = "".join(
        f"\n  {each.permission_id}  {text.one_line(describe.tool(each.title, each.payload), 64)}"
        for each in waiting
    )
    problem = "several requests wait" if matching else f"no request {permission_id!r} waits"
    raise InvalidRequest(f"{problem}; name one of these:{listed}")
