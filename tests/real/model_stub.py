"""A scripted stand-in for model providers, so that real agents run offline.

The newest marker in the user's messages picks the reply. A marker is a whole line:

    SAY:<text>      answer with <text>
    HTTP:<status>   fail with that status on every attempt
    LIMIT:<epoch>   say that the plan is used up until then
    ERROR:<status> <code> <text>   fail with the provider's own code and text
    RECALL          answer "recall=<the earlier markers in the request>"
    LOOP:<count>    run that many commands, one for each request, in a context that grows
    <VERB>:<words>  call the agent's own tool for a verb of tool_calls.py, then quote its result

A request that offers no tools is the agent's own housekeeping, such as a title.
"""

import json
import re
import threading
import time
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

from tests.real.dialects import DIALECTS, Refusal, Tokens, chat, error_body, history, used_up
from tests.real.tool_calls import VERBS, calls_for

MARKER = re.compile(rf"^(?:(?:SAY|HTTP|LIMIT|ERROR|LOOP|{'|'.join(VERBS)}):.+|RECALL)$", re.M)
LOOP_STEP = Tokens(input=900, output=100)
"""What each request of a loop adds. All that came before is read from the cache."""
LOOP_SECONDS = 0.5
"""How long the model takes over one. Real ones take several times as long."""


def tool_names(body):
    return [
        member.get("name", "")
        for tool in body.get("tools") or []
        for member in tool.get("functionDeclarations") or [tool.get("function", tool)]
    ]


def decide(path, body):
    """Return text in pieces, a tool call, or a refusal."""
    markers, results = [], []
    for role, text in history(body):
        if role == "tool":
            results.append(text)
        elif found := MARKER.findall(text):
            markers += found
            results = []
    tools = tool_names(body)
    if not tools or not markers:
        return ["stub reply"]
    verb, _, argument = markers[-1].partition(":")
    if verb == "SAY":
        return re.findall(r"\S+\s*", argument)
    if verb == "HTTP":
        return Refusal(int(argument), error_body(path, int(argument)))
    if verb == "LIMIT":
        return used_up(path, int(argument))
    if verb == "ERROR":
        status, code, text = argument.split(maxsplit=2)
        return Refusal(int(status), error_body(path, int(status), code, text))
    if verb == "RECALL":
        return [f"recall={json.dumps(markers[:-1])}"]
    if verb == "LOOP":
        (call,) = calls_for("SHELL", f"echo {len(results)}", tools, body)
        return call if len(results) < int(argument) else ["the loop is done"]
    calls = calls_for(verb, argument, tools, body)
    if len(results) < len(calls):
        return calls[len(results)]
    return [f"tool said: {results[-1][-300:]}"]


def tokens_for(body):
    texts = list(history(body))
    if not (tool_names(body) and any("LOOP:" in text for role, text in texts if role == "user")):
        return Tokens()
    time.sleep(LOOP_SECONDS)
    return LOOP_STEP._replace(cache_read=LOOP_STEP.total * sum(role == "tool" for role, _ in texts))


class Handler(BaseHTTPRequestHandler):
    """Speaks HTTP/1.0: closing the connection ends a stream, so no chunking is needed."""

    def handle(self):
        with suppress(ConnectionError):  # A cancelled or killed agent hangs up.
            super().handle()

    def do_GET(self):
        self.send_json(404, error_body(self.path, 404))

    def do_POST(self):
        path = self.path.partition("?")[0]
        body = json.loads(self.rfile.read(int(self.headers.get("Content-Length", 0))) or "{}")
        dialect = next((d for suffix, d in DIALECTS.items() if path.endswith(suffix)), None)
        if path.endswith(("/count_tokens", ":countTokens")):
            self.send_json(200, {"input_tokens": 10, "totalTokens": 10})
        elif path.endswith(":generateContent"):  # Gemini's side requests.
            content = {"role": "model", "parts": [{"text": "{}"}]}
            self.send_json(200, {"candidates": [{"content": content, "finishReason": "STOP"}]})
        elif dialect is None:
            self.send_json(404, error_body(path, 404))
        else:
            # Gemini names its model in the path.
            body.setdefault("model", path.rpartition("/")[2].partition(":")[0])
            if tool_names(body):
                self.server.requests.append(body)
            reply = decide(path, body)
            if status := self.server.refuses_with:
                reply = Refusal(status, error_body(path, status))
            if isinstance(reply, Refusal):
                self.send_json(*reply)
            else:
                events = dialect(reply, body["model"], tokens_for(body))
                self.send_events(events, done=dialect is chat)

    def send_json(self, status, body, headers=()):
        data = json.dumps(body).encode()
        self.send_response(status)
        self.send_header("Content-Type", "application/json")
        self.send_header("Content-Length", str(len(data)))
        self.send_header("Retry-After-Ms", "1")  # OpenCode has no setting for its retries.
        for header in headers:
            self.send_header(*header)
        self.end_headers()
        self.wfile.write(data)

    def send_events(self, events, *, done):
        self.send_response(200)
        self.send_header("Content-Type", "text/event-stream")
        for header in self.server.more_headers():
            self.send_header(*header)
        self.end_headers()
        for event in events:
            name = f"event: {event['type']}\n" if "type" in event else ""
            self.wfile.write(f"{name}data: {json.dumps(event)}\n\n".encode())
        if done:
            self.wfile.write(b"data: [DONE]\n\n")

    def log_message(self, *_):
        pass


@contextmanager
def open_model_stub(address="127.0.0.1"):
    """Gives the server: `url`, and `requests`, the bodies of all but housekeeping requests.

    While its `refuses_with` is an HTTP status, every request gets that. Each other reply has the
    headers that `more_headers` returns.
    """
    with ThreadingHTTPServer((address, 0), Handler) as server:
        server.url, server.requests = f"http://127.0.0.1:{server.server_port}", []
        server.refuses_with, server.more_headers = None, list
        threading.Thread(target=server.serve_forever, args=(0.02,), daemon=True).start()
        try:
            yield server
        finally:
            server.shutdown()
