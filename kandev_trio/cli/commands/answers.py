"""`approve` and `deny`."""

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.render import describe, text
from kandev_trio.cli.render.screen import Screen, report
from kandev_trio.permissions import policy
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.events import PermissionOption, PermissionRequested
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.payloads import PlanPayload


async def answer(
    port: Port,
    screen: Screen,
    output_format: str,
    name: str,
    permission_id: str | None,
    *,
    allow: bool,
    always: bool,
    option_id: str | None = None,
    message: str | None = None,
) -> int:
    if always and option_id is not None:
        raise InvalidRequest("--always and --option cannot be used together")
    session = await port.call(r.GetSession(session_id=name))
    request = _pick_request(session, permission_id)
    option = _pick_option(request, option_id, allow=allow, always=always)
    chosen = option.option_id if option else None
    response = r.Respond(
        session_id=session.id,
        permission_id=request.permission_id,
        option_id=chosen,
        message=message,
    )
    await port.call(response)
    what = text.one_line(describe.tool(request.title, request.payload), 200)
    done = f"{'Approved' if policy.allows(request, chosen) else 'Denied'}: {what}"
    if policy.is_question(request) and policy.allows(request, chosen):
        done = f"Answered: {what}"
    if option and (always or option_id is not None):
        done += f"\nYou chose {describe.option(option)}."
    if message:
        done += "\nThe agent is interrupted, and gets your message."
    report(screen, output_format, response, done)
    return exits.DONE


def _pick_option(
    request: PermissionRequested, option_id: str | None, *, allow: bool, always: bool
) -> PermissionOption | None:
    offered = "".join(f"\n  {line}" for line, _ in describe.options(request))
    if allow and option_id is None and policy.is_question(request):
        question = text.one_line(describe.tool(request.title, request.payload), 200)
        raise InvalidRequest(
            f"the agent asks a question, so pick a choice with --option ID: {question}{offered}"
        )
    kind = f"{'allow' if allow else 'reject'}_{'always' if always else 'once'}"
    ways = sum(each.kind == kind for each in request.options)
    if always and ways > 1 and isinstance(request.payload, PlanPayload):
        raise InvalidRequest(f"the plan has several such answers; pick one with --option:{offered}")
    wanted = request.option(kind) if option_id is None else option_id
    option = next((each for each in request.options if each.option_id == wanted), None)
    if option is None and (allow or always):  # A plain denial can always be sent as a cancel.
        missing = kind if option_id is None else f"option {option_id!r}"
        raise InvalidRequest(f"the agent offers no {missing} for this request, only:{offered}")
    return option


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
