"""Short ways to script an agent, and a conversation that needs no process."""

import json
from datetime import UTC

import kandev_trio
from kandev_trio.agentctl.conversation import Conversation
from kandev_trio.protocol import link


async def finish(session, prompt, **options):
    return await (await session.prompt(prompt, **options)).wait()


async def events_of(session, prompt):
    return [kandev_trio.to_json(event) async for event in (await session.prompt(prompt)).events()]


def update(kind, /, **fields):
    """The step that sends this update."""
    return f"/update {json.dumps({'sessionUpdate': kind, **fields})}"


def stdout(data):
    """The step that writes exactly these bytes."""
    return "/stdout " + "".join(f"\\x{byte:02x}" for byte in data)


def text_content(text):
    return [{"type": "content", "content": {"type": "text", "text": text}}]


def notification(**fields):
    return {"jsonrpc": "2.0", "method": "session/update", "params": {"update": fields}}


class Wire:
    """agentctl's side of one turn. `emitted` and `lines` hold each report and its bytes."""

    def __init__(self, **abilities):
        self.emitted, self.lines, self.written = [], [], []
        start = link.Start(command=("agent",), cwd="/", env={}, tag="", timeout=1)
        self.conversation = Conversation(start, UTC, self.written.append, self._emit)
        self.conversation.handshake.abilities = link.Abilities(**abilities)
        self.conversation.prompt(link.Prompt(text="go", attachments=(), stall_notice=0))

    def _emit(self, item):
        self.emitted.append(item)
        self.lines.append(link.to_line(item))

    def send(self, message):
        assert self.conversation.receive(json.dumps(message).encode())

    def tool(self, **fields):
        self.send(notification(sessionUpdate="tool_call_update", toolCallId="t", **fields))

    def ask(self, **call):
        options = [{"optionId": "yes", "name": "Yes", "kind": "allow_once"}]
        params = {"toolCall": {"toolCallId": "t", **call}, "options": options}
        self.send({"id": 0, "method": "session/request_permission", "params": params})
        return self.emitted[-1]

    @property
    def payloads(self):
        return [item.payload for item in self.emitted if getattr(item, "payload", None)]
