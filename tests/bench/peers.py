"""The peers, each driven through its own public interface."""

import itertools
import json
import os
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing

from tests.bench.contender import AGENT, AGENT_LINE, HERE, Contender, wait_for
from tests.bench.wire import SILENCE_SECONDS, Recording, WebSocket, connect, request

ROOT = HERE.parent.parent
TOOLS = ROOT / ".tools"
MODULES = TOOLS / "peers" / "node_modules"
SANDBOX_AGENT = MODULES / "@sandbox-agent/cli-linux-x64/bin/sandbox-agent"
SDK_VERSION = "1.1.0"
SDK = TOOLS / "peers" / f"sdk-{SDK_VERSION}"


def install():
    subprocess.run([ROOT / "tests/real/install.sh", HERE, "peers"], check=True)
    SANDBOX_AGENT.chmod(0o755)  # Its package ships it without the bit.
    if not SDK.exists():
        pip = [sys.executable, "-m", "pip", "install", "--quiet", "--target", SDK]
        subprocess.run([*pip, f"agent-client-protocol=={SDK_VERSION}"], check=True)


def _free_port():
    with socket.create_server(("127.0.0.1", 0)) as server:
        return server.getsockname()[1]


class SandboxAgent(Contender):
    name = "sandbox-agent"

    def start(self):
        launcher = self.folder / ".local/share/sandbox-agent/bin/agent_processes/mock-acp"
        launcher.parent.mkdir(parents=True)
        launcher.write_text(f"#!/bin/sh\nexec {AGENT_LINE}\n")
        launcher.chmod(0o755)
        self.env["SANDBOX_AGENT_REQUIRE_PREINSTALL"] = "1"
        self.port, self.ids = _free_port(), itertools.count(1)
        self.posts = self.closing.enter_context(ThreadPoolExecutor(1))
        self.spawn(SANDBOX_AGENT, "server", "--no-telemetry", "--no-token", "--port", self.port)
        wait_for(lambda: request(self.port, "/v1/health"), self.name)

    def call(self, path, method, **params):
        message = {"jsonrpc": "2.0", "id": next(self.ids), "method": method, "params": params}
        return request(self.port, f"{path}?agent=mock", message)["result"]

    def session(self):
        path = f"/v1/acp/s{next(self.ids)}"
        self.call(path, "initialize", protocolVersion=1, clientCapabilities={})
        created = self.call(path, "session/new", cwd=str(self.work), mcpServers=[])
        link = self.closing.enter_context(closing(connect(self.port)))
        link.request("GET", path, headers={"Accept": "text/event-stream"})
        link.sock.settimeout(SILENCE_SECONDS)
        return path, created["sessionId"], link.getresponse()

    def turn(self, session, prompt, stall=0):
        path, session_id, events = session
        recording, blocks = Recording(), [{"type": "text", "text": prompt}]
        answer = self.posts.submit(
            self.call, path, "session/prompt", sessionId=session_id, prompt=blocks
        )
        recording.fill(lambda: _read_chunk(events.fp), b'"stopReason"', stall)
        answer.result()
        return recording


def _read_chunk(file):
    """One piece of a chunked HTTP body. http.client's own reader would be the bottleneck."""
    size = int(file.readline() or b"0", 16)
    return file.read(size + 2)[:-2]


class KandevAgentctl(Contender):
    name = "Kandev agentctl"

    def start(self):
        self.port, self.ids = _free_port(), itertools.count(1)
        self.env |= {
            "AGENTCTL_LISTEN_HOST": "127.0.0.1",
            "AGENTCTL_PORT": str(self.port),
            "AGENTCTL_BOOTSTRAP_NONCE": "made-up",
        }
        self.server = self.spawn(MODULES / "@kdlbs/runtime-linux-x64/bin/agentctl")
        hello = {"nonce": "made-up"}
        answer = wait_for(lambda: request(self.port, "/auth/handshake", hello), self.name)
        self.token = answer["token"]

    def own_processes(self):
        """Without the shell that it opens for each session, which no other contender offers."""
        return [process for process in self.processes() if process.pid == self.server.pid]

    def session(self):
        instance = {"id": f"s{next(self.ids)}", "workspace_path": str(self.work), "protocol": "acp"}
        port = request(self.port, "/api/v1/instances", instance, self.token)["port"]
        request(port, "/api/v1/agent/configure", {"command": AGENT_LINE}, self.token)
        request(port, "/api/v1/start", {}, self.token)
        stream = WebSocket(port, "/api/v1/agent/stream", self.token)
        self.closing.callback(stream.close)
        stream.ask("agent.initialize")
        stream.ask("agent.session.new", cwd=str(self.work))
        return stream

    def turn(self, session, prompt, stall=0):
        recording = Recording()
        session.send("agent.prompt", text=prompt)
        return recording.fill(session.read, b'"type":"complete"', stall)


class Acpx(Contender):
    name = "acpx"
    _COMMAND = ("node", MODULES / "acpx/dist/cli.js", "--agent", AGENT_LINE, "--format", "json")

    def start(self):
        pass  # Each session's first prompt starts the process that owns it.

    def session(self):
        self.output_of(*self._COMMAND, "sessions", "new", "--name", "bench")
        return "bench"

    def turn(self, session, prompt, stall=0):
        child = self.spawn(*self._COMMAND, "prompt", "-s", session, prompt, piped=True)
        child.stdin.close()
        recording = Recording()
        recording.fill(lambda: os.read(child.stdout.fileno(), 1 << 18), b'"stopReason"', stall)
        child.stdout.read()
        child.wait()
        if b"session/prompt" not in recording.data:
            raise RuntimeError(f"acpx did not send the prompt: {recording.data[-500:]!r}")
        # It echoes the prompt as it sends it. Node's start-up is no part of a turn.
        recording.began = next(at for at, data in recording.pieces if b"session/prompt" in data)
        return recording

    def command(self, prompt):
        return self.output_of(*self._COMMAND, "prompt", "-s", "bench", prompt)

    def first_answer(self):
        self.session()
        return self.command("chunks 1")


class PythonSdk(Contender):
    """It has no server: its events are timed where they reach the callback, in its own process."""

    name = "Python SDK"

    def start(self):
        self.env["PYTHONPATH"] = str(SDK)

    def session(self):
        return self.spawn(sys.executable, "-P", "-S", HERE / "sdk_client.py", *AGENT, piped=True)

    def turn(self, session, prompt, stall=0):
        session.stdin.write(f"{stall} {prompt}\n".encode())
        session.stdin.flush()
        recording = Recording(began=int(session.stdout.readline()))
        while line := session.stdout.readline().strip():
            at, text = json.loads(line)
            recording.pieces.append((at, text.encode()))
        return recording


PEERS = (SandboxAgent, KandevAgentctl, Acpx, PythonSdk)
