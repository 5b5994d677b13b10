"""The scripted agent's process, which is also the `demo` agent. Usage: agent.py FOLDER

It is run by path and uses the standard library alone, so that it starts in a few milliseconds.
"""

import itertools
import json
import os
import queue
import signal
import sys
import threading
import time
from collections.abc import Callable, Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

Json = Any

CAPABILITIES = {
    "loadSession": True,
    "promptCapabilities": {"image": True, "embeddedContext": True},
    "sessionCapabilities": {"close": {}},
}
OPTIONS = [
    {"optionId": "always", "name": "Always allow", "kind": "allow_always"},
    {"optionId": "allow", "name": "Allow", "kind": "allow_once"},
    {"optionId": "reject", "name": "Reject", "kind": "reject_once"},
]
INFO = {"name": "scripted", "version": "1"}
MODES = ("default", "plan")
MODELS = ("small", "large")


class Interrupted(Exception):
    """`session/cancel` has arrived."""


class ScriptPlayer:
    """Answers ACP on stdin and stdout by running scripts. With no `script.json` it is the demo."""

    def __init__(self, folder: Path) -> None:
        folder.mkdir(parents=True, exist_ok=True)
        script_file = folder / "script.json"
        self.folder = folder
        self.is_demo = not script_file.exists()
        self.script: Json = {} if self.is_demo else json.loads(script_file.read_text())
        self.inbox: queue.Queue[Json] = queue.Queue()
        self.numbers = itertools.count()
        self.session_id = ""
        self.cwd = Path.cwd()
        self.unanswered: Json = None
        self.prompt_request: Json = None
        self.earlier: list[str] = []
        self.servers: list[Json] = []
        self.answers: dict[Json, Json] = {}

    def run(self) -> None:
        threading.Thread(target=self.read_stdin, daemon=True).start()
        while True:
            with suppress(Interrupted):
                self.dispatch(self.inbox.get())

    def read_stdin(self) -> None:
        record = None
        if not self.is_demo:
            record = os.open(self.folder / "received.jsonl", os.O_WRONLY | os.O_CREAT | os.O_APPEND)
        for line in open(0, "rb", closefd=False):  # noqa: SIM115
            if record:
                os.write(record, line)
            self.inbox.put(json.loads(line))
        self.inbox.put({"method": "eof"})

    def dispatch(self, message: Json) -> None:
        method = message.get("method")
        if method is None:
            self.answers[message["id"]] = message
        elif method == "session/cancel":
            if self.prompt_request:
                self.unanswered = self.prompt_request
                self.play(self.script.get("on", {}).get(method, "/end cancelled"))
                raise Interrupted
        elif method == "eof":
            self.play(self.script.get("on", {}).get(method, "/exit 0"))
        else:
            self.serve(method, message)

    def serve(self, method: str, request: Json) -> None:
        params, self.unanswered = request.get("params") or {}, request
        self.session_id = params.get("sessionId", self.session_id)
        self.cwd = Path(params.get("cwd", self.cwd))
        self.servers = params.get("mcpServers", self.servers)
        if method == "session/new":
            self.session_id = f"scripted-{os.urandom(6).hex()}"
        elif method == "session/prompt":
            self.prompt_request = request
            prompt = params["prompt"][0]["text"]
            self.earlier = self.history()
            with self.history_file.open("a") as history:
                history.write(json.dumps(prompt) + "\n")
        self.play(self.script.get("on", {}).get(method, ""))
        if method == "session/prompt" and self.unanswered:
            cause = params.get("_meta", {}).get("kandev-trio", {}).get("cause")
            self.play(self.script_for(prompt, cause))
        self.answer(**self.usual_answer(method))

    def usual_answer(self, method: str) -> dict[str, Json]:
        """The result or error for a request that its script left unanswered."""
        settings = {
            "modes": {
                "currentModeId": MODES[0],
                "availableModes": [{"id": mode, "name": mode} for mode in MODES],
            },
            "configOptions": [
                {"id": "model", "name": "Model", "category": "model", "type": "select"}
                | {"currentValue": MODELS[0], "options": [{"value": m, "name": m} for m in MODELS]}
            ],
        }
        if method == "initialize":
            offered = self.script.get("capabilities")
            if offered is None:
                offered = CAPABILITIES
            hello = {"protocolVersion": 1, "agentInfo": INFO, "agentCapabilities": offered}
            return {"result": hello}
        if method == "session/new":
            return {"result": {"sessionId": self.session_id, **settings}}
        if method in ("session/load", "session/resume"):
            if not self.history_file.exists():
                return {"error": {"code": -32002, "message": "Resource not found"}}
            if method == "session/load" and self.unanswered:
                for prompt in self.history():
                    self.chunk("user_message_chunk", prompt)
                    self.chunk("agent_message_chunk", "(replayed)")
            return {"result": settings}
        if method == "session/prompt":
            return {"result": {"stopReason": "end_turn"}}
        if method in ("session/close", "session/set_mode", "session/set_config_option"):
            return {"result": {}}
        return {"error": {"code": -32601, "message": "Method not found"}}

    @property
    def history_file(self) -> Path:
        return self.folder / f"{self.session_id}.jsonl"

    def history(self) -> list[str]:
        lines = self.history_file.read_text().split("\n")[:-1] if self.history_file.exists() else []
        return [json.loads(line) for line in lines]

    def script_for(self, prompt: str, cause: str | None) -> str:
        if cause in self.script.get("follow_ups", {}):
            return str(self.script["follow_ups"][cause])
        replies: dict[str, str] = self.script.get("replies", {})
        for key, script in replies.items():
            if key in prompt:
                return script
        # What the supervisor puts around a prompt is no part of its script.
        prompt = prompt.rpartition("</instructions>\n\n")[2].rpartition("</recap>\n\n")[2]
        prompt = prompt.partition("\n\n<output-format>")[0]
        return prompt if prompt.startswith("/") else "/introduce"

    def play(self, script: str) -> None:
        """Run a script's steps. A mistake in one ends the script with an error answer."""
        for line in filter(None, map(str.lstrip, script.split("\n"))):
            name, _, argument = line.partition(" ")
            known = STEPS if not self.is_demo else DEMO_STEPS
            try:
                if name not in known:
                    raise ValueError(f"unknown step; known: {' '.join(known)}")
                known[name](self, argument)
            except BrokenPipeError:
                raise
            except (ValueError, TypeError, KeyError, OSError) as error:
                self.answer(error={"code": -32602, "message": f"{line[:80]}: {error}"})
                return

    def wait(self, seconds: float | None, until: Callable[[], object] = lambda: False) -> None:
        """Let time pass, and handle what arrives meanwhile."""
        deadline = None if seconds is None else time.monotonic() + seconds
        while not until():
            try:
                timeout = None if deadline is None else max(0, deadline - time.monotonic())
                message = self.inbox.get(timeout=timeout)
            except queue.Empty:
                return
            unanswered = self.unanswered
            self.dispatch(message)
            self.unanswered = unanswered

    def await_file(self, path: str) -> None:
        while not Path(path).exists():
            self.wait(0.01)

    def write(self, data: bytes, fd: int = 1) -> None:
        view = memoryview(data)
        while view:
            view = view[os.write(fd, view) :]

    def send(self, **message: Json) -> None:
        self.write(json.dumps({"jsonrpc": "2.0", **message}).encode() + b"\n")

    def answer(self, **outcome: Json) -> None:
        """Answer the current request with `result=` or `error=`, unless that has been done."""
        request, self.unanswered = self.unanswered, None
        if request is self.prompt_request:
            self.prompt_request = None
        if request and "id" in request:
            self.send(id=request["id"], **outcome)

    def update(self, **update: Json) -> None:
        self.send(method="session/update", params={"sessionId": self.session_id, "update": update})

    def new_id(self) -> str:
        return f"call-{os.getpid()}-{next(self.numbers)}"

    def chunk(self, kind: str, text: str, **more: Json) -> None:
        self.update(sessionUpdate=kind, content={"type": "text", "text": text}, **more)

    def say(self, text: str) -> None:
        self.chunk("agent_message_chunk", text)

    def request(self, message: Json) -> Json:
        """Send a request to the client, and wait for its response."""
        self.send(**message)
        self.wait(None, lambda: message["id"] in self.answers)
        return self.answers.pop(message["id"])

    def introduce(self, _: str) -> None:
        words = "I am a scripted demo agent: I speak real ACP, but there is no model behind me. "
        words += f"This is prompt {len(self.earlier) + 1} of our conversation."
        if self.earlier:
            words += f" Before it, you said {self.earlier[-1][:60]!r}."
        else:
            words += " Try /count 100, /ask make test, or /hang."
        for word in words.split(" "):
            self.say(word + " ")
            self.wait(0.01 if self.is_demo else 0)

    def count(self, argument: str) -> None:
        """`/count N [SECONDS]`"""
        last, _, pause = argument.partition(" ")
        for number in range(1, int(last) + 1):
            self.say(f"{number} ")
            self.wait(float(pause or 0.1))

    def ask(self, argument: str) -> None:
        """`/ask COMMAND`, or `/ask {toolCall}`, which may hold other `options`. Nothing is run."""
        call: Json = {"toolCallId": self.new_id(), "title": argument}
        shell = {"kind": "execute", "rawInput": {"command": argument}}
        call |= json.loads(argument) if argument.startswith("{") else shell
        options = call.pop("options", OPTIONS)
        self.update(**{"sessionUpdate": "tool_call", "status": "pending", **call})
        params = {"sessionId": self.session_id, "toolCall": call, "options": options}
        response = self.request(
            {"id": next(self.numbers), "method": "session/request_permission", "params": params}
        )
        chosen = response["result"]["outcome"].get("optionId", "cancelled")
        status = "completed" if chosen in ("allow", "always") else "failed"
        self.update(sessionUpdate="tool_call_update", toolCallId=call["toolCallId"], status=status)
        if chosen == "cancelled":
            self.wait(None)
        self.chunk("agent_message_chunk", f"permission: {chosen}\n", messageId=call["toolCallId"])

    def edit(self, argument: str) -> None:
        """`/write PATH TEXT`: replaces a file in the session's folder, and asks nothing."""
        name, _, text = argument.partition(" ")
        folder, text = self.cwd.resolve(), text.replace("\\n", "\n")
        path = (folder / name).resolve()
        if folder not in path.parents or ".git" in path.relative_to(folder).parts:
            raise ValueError("it writes only inside the session's folder, and not in .git")
        before = path.read_text(errors="replace") if path.exists() else None
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(text.encode())
        self.update(
            sessionUpdate="tool_call",
            toolCallId=self.new_id(),
            title=f"Write {name}",
            kind="edit",
            status="completed",
            locations=[{"path": str(path)}],
            content=[{"type": "diff", "path": str(path), "oldText": before, "newText": text}],
        )

    def error(self, argument: str) -> None:
        """`/error CODE MESSAGE`, or `/error {error}`"""
        code, _, message = argument.partition(" ")
        is_json = argument.startswith("{")
        error = json.loads(argument) if is_json else {"code": int(code), "message": message}
        self.answer(error=error)

    def spawn(self, how: str) -> None:
        """`/spawn [setsid] [scrub] [orphan]`: a child that ignores SIGTERM. Says its pid."""
        import subprocess

        sleeper = "trap '' TERM HUP; exec sleep 600"
        if "orphan" in how:
            sleeper = f"({sleeper}) >/dev/null & echo $!"
        child = subprocess.Popen(
            ["/bin/sh", "-c", sleeper],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE if "orphan" in how else None,
            start_new_session="setsid" in how,
            env={"PATH": os.defpath} if "scrub" in how else None,
        )
        self.say(f"pid={int(child.communicate()[0]) if 'orphan' in how else child.pid}\n")

    def call(self, argument: str) -> None:
        """`/call TOOL [JSON]`: calls a tool of the session's last MCP server. Says its answer."""
        import subprocess

        name, _, arguments = argument.partition(" ")
        tool = {"name": name, "arguments": json.loads(arguments or "{}")}
        hello = {"protocolVersion": "2025-06-18", "capabilities": {}}
        messages = (
            {"id": 1, "method": "initialize", "params": hello | {"clientInfo": INFO}},
            {"method": "notifications/initialized"},
            {"id": 2, "method": "tools/call", "params": tool},
        )
        if not (self.servers and "command" in (server := self.servers[-1])):
            raise ValueError("the session has no MCP server on stdio")
        call: Json = {"toolCallId": self.new_id(), "title": name}
        self.update(sessionUpdate="tool_call", status="in_progress", rawInput=tool, **call)
        env = os.environ | {each["name"]: each["value"] for each in server["env"]}
        command, pipe = [server["command"], *server["args"]], subprocess.PIPE
        key = call["toolCallId"]

        def pass_answer_on(lines: Iterable[str]) -> None:
            answers = (each for each in map(json.loads, lines) if each.get("id") == 2)
            answer = next(answers, {"error": {"message": "the server has exited"}})
            self.inbox.put(answer | {"id": key})

        with subprocess.Popen(command, stdin=pipe, stdout=pipe, env=env, text=True) as process:
            assert process.stdin and process.stdout
            lines = (json.dumps({"jsonrpc": "2.0", **each}) for each in messages)
            print(*lines, sep="\n", file=process.stdin, flush=True)
            reader = threading.Thread(target=pass_answer_on, args=(process.stdout,), daemon=True)
            reader.start()
            try:
                self.wait(None, lambda: key in self.answers)
            finally:  # Also after a cancel, which hangs up on the server.
                process.stdin.close()
                reader.join()
        answer = self.answers.pop(key)
        result = answer.get("result") or {"content": [{"text": answer["error"]["message"]}]}
        failed = "error" in answer or result.get("isError")
        status = "failed" if failed else "completed"
        self.update(sessionUpdate="tool_call_update", status=status, **call)
        text = "".join(block.get("text", "") for block in result["content"])
        # A message of its own, so that what the script says next can be a typed answer.
        said = f"{'error' if failed else name}: {text}\n"
        self.chunk("agent_message_chunk", said, messageId=call["toolCallId"])

    def repeat(self, argument: str) -> None:
        """`/repeat N STEP`, where `{n}` in the step is the round."""
        times, _, step = argument.partition(" ")
        for number in range(int(times)):
            self.play(step.replace("{n}", str(number)))


def unescaped(text: str) -> bytes:
    """The bytes that `text` stands for, with Python's backslash escapes."""
    return text.encode().decode("unicode_escape").encode("latin-1")


Step = Callable[[ScriptPlayer, str], object]
DEMO_STEPS: dict[str, Step] = {
    "/introduce": ScriptPlayer.introduce,
    "/say": lambda agent, text: agent.say(text.replace("\\n", "\n")),
    "/think": lambda agent, text: agent.chunk("agent_thought_chunk", text),
    "/recall": lambda agent, _: agent.say(json.dumps(agent.earlier)),
    "/count": ScriptPlayer.count,
    "/ask": ScriptPlayer.ask,
    "/write": ScriptPlayer.edit,
    "/sleep": lambda agent, seconds: agent.wait(float(seconds)),
    "/hang": lambda agent, _: agent.wait(None),
    "/update": lambda agent, update: agent.update(**json.loads(update)),
    "/end": lambda agent, reason: agent.answer(result={"stopReason": reason or "end_turn"}),
    "/error": ScriptPlayer.error,
    "/exit": lambda agent, status: os._exit(int(status or 0)),
    "/repeat": ScriptPlayer.repeat,
}
STEPS: dict[str, Step] = DEMO_STEPS | {
    "/result": lambda agent, result: agent.answer(result=json.loads(result)),
    "/request": lambda agent, message: agent.say(json.dumps(agent.request(json.loads(message)))),
    "/env": lambda agent, name: agent.say(f"{name}={os.environ.get(name)}\n"),
    "/stdout": lambda agent, text: agent.write(unescaped(text)),
    "/stderr": lambda agent, text: agent.write(unescaped(text), 2),
    "/spawn": ScriptPlayer.spawn,
    "/call": ScriptPlayer.call,
    "/ignore-sigterm": lambda agent, _: signal.signal(signal.SIGTERM, signal.SIG_IGN),
    "/await": ScriptPlayer.await_file,
    "/touch": lambda agent, path: Path(path).touch(),
    "/freeze": lambda agent, _: time.sleep(600),
}

if __name__ == "__main__":
    try:
        ScriptPlayer(Path(sys.argv[1])).run()
    except BrokenPipeError:
        os._exit(0)
