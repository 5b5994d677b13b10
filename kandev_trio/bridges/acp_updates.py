"""Translates a session's events, tool calls and permission requests into the shapes of ACP."""

import re
from collections.abc import Iterator
from typing import Any

from kandev_trio.acp.untrusted import objects_at, text_at
from kandev_trio.protocol import codec
from kandev_trio.protocol import events as e
from kandev_trio.protocol import payloads as p
from kandev_trio.protocol.values import Json, evolve

_CONTENT_TYPES = ("image", "audio", "resource", "resource_link")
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


def chunk(kind: str, text: str, message_id: str | None = None, content: Json = None) -> Json:
    """A piece of a `user_message`, an `agent_message` or an `agent_thought`."""
    block = content and codec.to_json(content)
    if text_at(block, "type") not in _CONTENT_TYPES:
        block = {"type": "text", "text": text}
    update = {"sessionUpdate": f"{kind}_chunk", "content": block}
    return update | {"messageId": message_id} if message_id else update


def note(text: str) -> Json:
    """A word of our own. As a thought it is shown, and yet is no part of the agent's answer."""
    return chunk("agent_thought", f"\n\nkandev-trio: {text}\n\n")


class Updates:
    """Translates one session's events, in order."""

    def __init__(self) -> None:
        self.typed_here: set[str] = set()
        """The turns whose prompts the editor shows already."""
        self._queued: dict[str | None, e.TurnQueued] = {}
        self._payloads: dict[str, p.Payload | None] = {}
        self._check: tuple[str, p.ShellPayload] | None = None

    def of(self, event: e.Event, following: e.Event | None) -> Iterator[Json]:
        """The updates for one event. `following` is the next event, if that is at hand."""
        # A prompt is shown once its turn comes, not in the middle of the answer before it.
        if event.turn_id in self._queued and not isinstance(event, e.RetryScheduled):
            queued = self._queued.pop(event.turn_id)
            text = "\n".join((queued.prompt, *queued.attachments))
            yield chunk("user_message", text, event.turn_id)
        match event:
            case e.MessageChunk():
                yield chunk("agent_message", event.text, event.message_id, event.content)
            case e.ThoughtChunk():
                yield chunk("agent_thought", event.text, None, event.content)
            case e.ToolUpdated():
                yield self._call(event.tool_call_id, event.title, event.status, event.payload)
            case e.ToolOutput():
                yield from self._output(event, following)
            case e.PlanUpdated():
                yield {"sessionUpdate": "plan", "entries": list(map(_step, event.entries))}
            case e.UsageUpdated():
                yield from _usage(event)
            case e.SessionUpdated():
                yield from _about_session(event)
            case e.TurnQueued() if event.turn_id not in self.typed_here:
                self._queued[event.turn_id] = event
            case e.TurnEnded():
                self.typed_here.discard(event.turn_id or "")
                self._payloads.clear()
            case e.CheckStarted() | e.CheckEnded():
                yield from self._as_call(event)
            case e.RetryScheduled():
                yield note(f"trying again at {event.retry_at} ({event.code}).")
            case e.TurnStalled():
                yield note(f"the agent has been silent for {event.seconds:.0f} s.")
            case e.AgentNotice():
                yield note(event.message)

    def _call(self, call_id: str, title: str, status: str, payload: p.Payload | None) -> Json:
        kind = "tool_call_update" if call_id in self._payloads else "tool_call"
        self._payloads[call_id] = payload or self._payloads.get(call_id)
        return {
            "sessionUpdate": kind,
            "toolCallId": call_id,
            "title": title,
            "status": _status(status),
            **(_details(payload) if payload else {}),
        }

    def _output(self, event: e.ToolOutput, following: e.Event | None) -> Iterator[Json]:
        call_id = event.tool_call_id
        payload: Any = self._payloads.get(call_id)
        if not hasattr(payload, "output") or not isinstance(payload.output, str | None):
            return
        output = (payload.output or "") + event.text
        payload = self._payloads[call_id] = evolve(payload, output=output)
        # ACP can only replace the output, so pieces that come together are sent once.
        if not (isinstance(following, e.ToolOutput) and following.tool_call_id == call_id):
            content = _content(payload)
            yield {"sessionUpdate": "tool_call_update", "toolCallId": call_id, "content": content}

    def _as_call(self, event: e.CheckStarted | e.CheckEnded) -> Iterator[Json]:
        """ACP knows no checks, so one is shown as a shell call."""
        if isinstance(event, e.CheckStarted):
            self._check = f"check-{event.seq}", p.ShellPayload(command=event.command)
        if self._check:
            (call_id, payload), status = self._check, "in_progress"
            if isinstance(event, e.CheckEnded):
                payload = evolve(payload, output=event.output, exit_status=event.exit_status)
                status = "completed" if event.exit_status == 0 else "failed"
            yield self._call(call_id, f"Check: {payload.command}", status, payload)


def _step(entry: e.PlanEntry) -> Json:
    return {
        "content": entry.content,
        "status": entry.status if entry.status in ("in_progress", "completed") else "pending",
        "priority": entry.priority if entry.priority in ("high", "low") else "medium",
    }


def _usage(event: e.UsageUpdated) -> Iterator[Json]:
    used, size = event.context_used, event.context_size
    if used is not None and size is not None and min(used, size) >= 0:
        update: Json = {"sessionUpdate": "usage_update", "used": used, "size": size}
        if event.cost is not None and event.currency:
            update["cost"] = {"amount": event.cost, "currency": event.currency}
        yield update


def _about_session(event: e.SessionUpdated) -> Iterator[Json]:
    if event.title is not None:
        yield {"sessionUpdate": "session_info_update", "title": event.title}
    if event.commands is not None:
        listed = objects_at({"commands": codec.to_json(event.commands)}, "commands")
        commands = [_command(each) for each in listed if text_at(each, "name")]
        yield {"sessionUpdate": "available_commands_update", "availableCommands": commands}


def _command(given: Json) -> Json:
    command = {"name": given["name"], "description": text_at(given, "description") or ""}
    hint = text_at(given, "input", "hint")
    return command if hint is None else command | {"input": {"hint": hint}}


def _status(ours: str) -> str:
    """ACP has no status for a call that was cancelled."""
    if ours in ("pending", "completed", "failed"):
        return ours
    return "failed" if ours == "cancelled" else "in_progress"


def _details(payload: p.Payload) -> dict[str, Json]:
    """The fields of a tool call that follow from its payload."""
    fields = codec.to_json(payload)
    raw = fields["details"] if isinstance(fields.get("details"), dict) else fields
    call: dict[str, Json] = {
        "kind": _KINDS.get(payload.kind, "other"),
        "content": _content(payload),
    }
    if given := raw.get("input") or {key: fields[key] for key in _INPUTS if fields.get(key)}:
        call["rawInput"] = given
    if fields.get("exit_status") is not None:
        call["rawOutput"] = {"exit_status": fields["exit_status"]}
    elif raw.get("output") and not isinstance(raw["output"], str):
        call["rawOutput"] = raw["output"]
    if fields.get("path"):
        call["locations"] = [{"path": fields["path"]}]
    return call


def _content(payload: p.Payload) -> list[Json]:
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


def question(request: e.PermissionRequested) -> dict[str, Json]:
    """The params of `session/request_permission`."""
    call = _details(request.payload)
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
