"""An editor that speaks line by line, and holds every line that it gets to ACP's schema."""

import itertools
import json
import subprocess
from contextlib import asynccontextmanager

import trio
from acp import schema

from tests.harness import COMMAND, PATIENCE_SECONDS

MODELS = {
    "initialize": schema.InitializeResponse,
    "session/new": schema.NewSessionResponse,
    "session/load": schema.LoadSessionResponse,
    "session/list": schema.ListSessionsResponse,
    "session/prompt": schema.PromptResponse,
    "session/update": schema.SessionNotification,
    "session/request_permission": schema.RequestPermissionRequest,
    "$/cancel_request": schema.CancelRequestNotification,
}


def _check(method, item):
    """The package drops or mends what does not fit, so it must also come back the same."""
    parsed = MODELS[method].model_validate(item)
    assert parsed.model_dump(mode="json", by_alias=True, exclude_unset=True) == item


class Editor:
    def __init__(self, process, cwd):
        self.process, self.cwd = process, str(cwd)
        self.seen = []
        self._methods = {}
        self._ids = itertools.count(1)
        self._unread = b""

    async def send(self, *messages):
        lines = (json.dumps({"jsonrpc": "2.0", **each}) + "\n" for each in messages)
        await self.process.stdin.send_all("".join(lines).encode())

    def request(self, method, **params):
        self._methods[number := next(self._ids)] = method
        return {"id": number, "method": method, "params": params}

    def prompting(self, session, text):
        blocks = [{"type": "text", "text": text}] if isinstance(text, str) else text
        return self.request("session/prompt", sessionId=session, prompt=blocks)

    async def next(self, wanted):
        with trio.fail_after(PATIENCE_SECONDS):
            while True:
                while b"\n" not in self._unread:
                    data = await self.process.stdout.receive_some()
                    assert data, "the bridge has exited"
                    self._unread += data
                line, self._unread = self._unread.split(b"\n", 1)
                self.seen.append(message := json.loads(line))
                if "method" in message:
                    _check(message["method"], message["params"])
                elif "result" in message:
                    _check(self._methods[message["id"]], message["result"])
                if wanted(message):
                    return message

    async def answer_to(self, request):
        answer = await self.next(lambda it: "method" not in it and it["id"] == request["id"])
        return answer.get("result", answer.get("error"))

    async def exchange(self, request):
        await self.send(request)
        return await self.answer_to(request)

    async def call(self, method, **params):
        return await self.exchange(self.request(method, **params))

    async def new(self, servers=()):
        return (await self.call("session/new", cwd=self.cwd, mcpServers=servers))["sessionId"]

    async def load(self, session, servers=()):
        return await self.call("session/load", sessionId=session, cwd=self.cwd, mcpServers=servers)

    async def prompt(self, session, text):
        return await self.exchange(self.prompting(session, text))

    async def begin(self, session, text):
        await self.send(request := self.prompting(session, text))
        return request

    async def gets(self, method):
        return await self.next(lambda it: it.get("method") == method)

    async def hears(self, text):
        await self.next(lambda _: text in self.said())

    def updates(self, *kinds):
        found = (it["params"]["update"] for it in self.seen if it.get("method") == "session/update")
        return [each for each in found if each["sessionUpdate"] in kinds]

    def said(self, kind="agent_message"):
        return "".join(each["content"]["text"] for each in self.updates(f"{kind}_chunk"))


def choice(question, option):
    outcome = {"outcome": "selected", "optionId": option}
    return {"id": question["id"], "result": {"outcome": outcome}}


@asynccontextmanager
async def open_editor(world, *flags):
    """Leaving the block closes the bridge's stdin. It must then exit, with nothing on stderr."""
    pipes = dict.fromkeys(("stdin", "stdout", "stderr"), subprocess.PIPE)
    process = await trio.lowlevel.open_process(
        [COMMAND, "acp", *flags], cwd=world.user, start_new_session=True, **pipes
    )
    async with process.stdin, process.stdout, process.stderr:
        try:
            editor = Editor(process, world.work)
            await editor.call("initialize", protocolVersion=1)
            yield editor
            await process.stdin.aclose()
            with trio.fail_after(PATIENCE_SECONDS):
                assert await process.stderr.receive_some() == b""
                assert await process.wait() == 0
        finally:
            process.kill()
