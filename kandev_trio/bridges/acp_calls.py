"""Tool calls and permission requests, in the shapes of ACP."""

import re

from kandev_trio.protocol import codec
from kandev_trio.protocol import payloads as p
from kandev_trio.protocol.events import PermissionRequested
from kandev_trio.protocol.values import Json

_KINDS = {
    "read": "read",
    "edit": "edit",
    "shell": "execute",
    "search": "search",
    "fetch": "fetch",
    "subagent": "think",
    "plan": "switch_mode",
}
_OPTION_KINDS = ("allow_once", "allow_always", "reject_once", "reject_always")
_INPUTS = ("command", "path", "query", "url", "description", "prompt")
_CUT = "This is cut short: it was too large to keep."


def status(ours: str) -> str:
    """ACP has no status for a call that was cancelled."""
    if ours in ("pending", "completed", "failed"):
        return ours
    return "failed" if ours == "cancelled" else "in_progress"


def details(payload: p.Payload) -> dict[str, Json]:
    """The fields of a tool call that follow from its payload."""
    fields = codec.to_json(payload)
    raw = fields["details"] if isinstance(fields.get("details"), dict) else fields
    call: dict[str, Json] = {"kind": _KINDS.get(payload.kind, "other"), "content": content(payload)}
    if given := raw.get("input") or {key: fields[key] for key in _INPUTS if fields.get(key)}:
        call["rawInput"] = given
    if fields.get("exit_status") is not None:
        call["rawOutput"] = {"exit_status": fields["exit_status"]}
    elif raw.get("output") and not isinstance(raw["output"], str):
        call["rawOutput"] = raw["output"]
    if fields.get("path"):
        call["locations"] = [{"path": fields["path"]}]
    return call


def content(payload: p.Payload) -> list[Json]:
    """What an editor shows under the call's title."""
    shown: list[Json] = []
    match payload:
        case p.EditPayload():
            shown += (
                {"type": "diff", "path": it.path, "oldText": it.old_text, "newText": it.new_text}
                for it in payload.diffs
            )
        case p.PlanPayload():
            shown.append(_markdown(payload.plan))
        case p.QuestionPayload():
            shown.append(_markdown(payload.question))
    if (output := getattr(payload, "output", None)) and isinstance(output, str):
        shown.append(_verbatim(output))
    if payload.truncated:
        shown.append(_markdown(_CUT))
    return shown


def question(request: PermissionRequested) -> dict[str, Json]:
    """The params of `session/request_permission`."""
    call = details(request.payload)
    if isinstance(request.payload, p.ShellPayload) and request.payload.command:
        call["content"].insert(0, _verbatim(request.payload.command))  # The title may be cut.
    if request.paths:
        call["locations"] = [{"path": path} for path in request.paths]
    call_id = request.tool_call_id or request.permission_id
    return {
        "sessionId": request.session_id,
        "toolCall": {"toolCallId": call_id, "title": request.title, **call},
        "options": [
            {"optionId": option.option_id, "name": option.name, "kind": option.kind}
            for option in request.options
            if option.kind in _OPTION_KINDS
        ],
    }


def _markdown(text: str) -> Json:
    return {"type": "content", "content": {"type": "text", "text": text}}


def _verbatim(text: str) -> Json:
    """Editors render Markdown, so the fence must be longer than any in the text."""
    fence = "`" * (max(map(len, re.findall("```+", text)), default=2) + 1)
    body = text.removesuffix("\n")
    return _markdown(f"{fence}\n{body}\n{fence}")
