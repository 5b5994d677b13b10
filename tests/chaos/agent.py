"""The chaos rounds' ACP agent: `python -I -S agent.py FOLDER SESSION TRAIT...`.

It acts out the steps in each prompt, and notes in `agents.jsonl` all that it hears and does. A
deed is noted before it is done, so whatever the supervisor has observed is in the notes; only
`said`, `sent` and `answered` are noted afterwards, so whatever they count is in the pipe.
"""

# Importing pathlib would add much to what each start costs.
# ruff: noqa: PTH103, PTH110, PTH116, PTH123

import fcntl
import json
import os
import select
import signal
import sys
import time

FOLDER, SESSION, *TRAITS = sys.argv[1:]
PID = os.getpid()
NOTES = os.open(f"{FOLDER}/agents.jsonl", os.O_WRONLY | os.O_APPEND | os.O_CREAT)
OPTIONS = [
    {"optionId": "yes", "name": "Yes", "kind": "allow_once"},
    {"optionId": "no", "name": "No", "kind": "reject_once"},
]


class Interrupted(Exception):
    pass


def note(what, **fields):
    fields |= {"what": what, "at": time.time(), "pid": PID, "session": SESSION}
    # The newline goes first, to end any line that a SIGKILL has cut short.
    os.write(NOTES, b"\n" + json.dumps(fields).encode())


def leave(status, *, provoked):
    note("exit", provoked=provoked)
    os._exit(status)


def lose_supervisor():
    while "deaf" in TRAITS:
        signal.pause()
    leave(0, provoked=True)


def write(*messages):
    data = memoryview(
        "".join(json.dumps({"jsonrpc": "2.0", **m}) + "\n" for m in messages).encode()
    )
    try:
        while data:
            data = data[os.write(1, data) :]
    except BrokenPipeError:
        lose_supervisor()


def spawn(kind):
    """Its folder tells the checker what a process is, even if no note of it was ever written."""
    folder = f"{FOLDER}/children/{kind}/{PID}"
    os.makedirs(folder, exist_ok=True)
    if child := os.fork():
        if "orphan" in kind:
            os.waitpid(child, 0)
        return
    signal.signal(signal.SIGTERM, signal.SIG_IGN if "stubborn" in kind else signal.SIG_DFL)
    os.chdir(folder)
    os.closerange(0 if "quiet" in kind else 3, 64)
    if "setsid" in kind:
        os.setsid()
    if "orphan" in kind and os.fork():
        os._exit(0)
    os.execvpe("sleep", ["sleep", "600"], {} if "scrubbed" in kind else os.environ)


class Agent:
    def __init__(self):
        self.unread = b""
        self.conversation = None
        self.number = 0  # of the prompt, within this process
        self.chunks = 0
        self.in_turn = False
        self.answers = set()

    def hear(self, seconds):
        """Handle one message, if one comes in time."""
        while b"\n" not in self.unread:
            if not select.select([0], [], [], seconds)[0]:
                return
            if not (data := os.read(0, 1 << 16)):
                lose_supervisor()
            self.unread += data
        line, self.unread = self.unread.split(b"\n", 1)
        message = json.loads(line)
        match message.get("method"):
            case None:
                option = message["result"]["outcome"].get("optionId")
                note("permitted", title=message["id"], option=option)
                self.answers.add(message["id"])
            case "session/cancel":
                if self.in_turn and "ignores-cancel" not in TRAITS:
                    raise Interrupted
            case "session/prompt":
                write({"id": message["id"], **self.turn(message["params"])})
                note("answered", **self.last_answer)
            case method:
                write({"id": message["id"], **self.answer(method, message["params"])})

    def answer(self, method, params):
        if method == "initialize":
            extras = {name: {} for name in ("resume", "close") if name in TRAITS}
            abilities = {"loadSession": True, "sessionCapabilities": extras}
            return {"result": {"protocolVersion": 1, "agentCapabilities": abilities}}
        if method == "session/new":
            self.conversation = f"{SESSION}-{PID}"
            note("new", conversation=self.conversation)
            return {"result": {"sessionId": self.conversation}}
        if method in ("session/load", "session/resume"):
            self.conversation = params["sessionId"]
            # As most real agents do, it keeps only a conversation that has had a prompt.
            known = os.path.exists(f"{FOLDER}/{self.conversation}.kept")
            refused = "forgets" in TRAITS or not known
            note("load", conversation=self.conversation, refused=refused)
            if refused:
                return {"error": {"code": -32002, "message": "Resource not found"}}
            if method == "session/load":
                write(self.chunk("replayed history"))
        return {"result": {}}

    def turn(self, params):
        text = params["prompt"][0]["text"]
        self.number, self.chunks = self.number + 1, 0
        note("prompt", number=self.number, text=text, conversation=params["sessionId"])
        if self.in_turn:
            note("overlap")
        os.close(os.open(f"{FOLDER}/{self.conversation}.kept", os.O_CREAT))
        self.in_turn, provoked = True, False
        try:
            ending = self.perform(steps_in(text))
        except Interrupted:
            provoked = True
            ending = next((t[10:] for t in TRAITS if t.startswith("on-cancel:")), "cancelled")
            self.say(2)
        self.in_turn = False
        if ending == "exit":
            leave(3, provoked=provoked)
        self.last_answer = {"number": self.number, "ending": ending, "provoked": provoked}
        note("answer", **self.last_answer)
        if ending == "error":
            return {"error": {"code": -32603, "message": "peer disconnected before response"}}
        return {"result": {"stopReason": ending}}

    def perform(self, steps):
        for index, (verb, argument) in enumerate(steps):
            name = f"{PID}.{self.number}.{index}"
            call = {"toolCallId": name, "title": name, "kind": "other"}
            match verb:
                case "say":
                    self.say(argument)
                case "drip":
                    for _ in range(argument):
                        self.say(1)
                        self.hear(0.01)
                case "nap":  # Until the daemon has gone, or for so many hundredths of a second.
                    gaps = os.stat(f"{FOLDER}/gaps").st_size
                    for _ in range(argument):
                        if os.stat(f"{FOLDER}/gaps").st_size == gaps:
                            self.hear(0.01)
                case "spawn":
                    spawn(argument)
                case "tool":
                    write(self.update(sessionUpdate="tool_call", status=argument, **call))
                    self.sent("tool.updated", tool_call_id=name, status=argument)
                case "ask":
                    call["title"] = name = f"{argument} {name}"
                    params = {"sessionId": self.conversation, "toolCall": call, "options": OPTIONS}
                    write({"id": name, "method": "session/request_permission", "params": params})
                    self.sent("permission.requested", title=name)
                    while name not in self.answers:
                        self.hear(None)
                case "hang":
                    while True:
                        self.hear(None)
                case "end":
                    return argument
        return "end_turn"

    def say(self, count):
        first, self.chunks = self.chunks, self.chunks + count
        write(*(self.chunk(f"{PID}.{self.number}:{n}") for n in range(first, self.chunks)))
        note("said", number=self.number, chunks=self.chunks)

    def sent(self, kind, **fields):
        note("sent", number=self.number, type=kind, fields=fields)

    def chunk(self, text):
        content = {"type": "text", "text": text}
        return self.update(sessionUpdate="agent_message_chunk", content=content)

    def update(self, **update):
        params = {"sessionId": self.conversation, "update": update}
        return {"method": "session/update", "params": params}


def steps_in(text):
    """A prompt is `TOKEN ACT STEPS`. One that is quoted, or left from an earlier act, is easy."""
    _, act, steps = text.split(" ", 2)
    with open(f"{FOLDER}/act") as current:
        return json.loads(steps) if act == current.read() else [("say", 3)]


def main():
    signal.signal(signal.SIGTERM, signal.SIG_IGN if "deaf" in TRAITS else signal.SIG_DFL)
    lock = os.open(f"{FOLDER}/{SESSION}.lock", os.O_WRONLY | os.O_CREAT)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, no fork inherits it.
    except OSError:
        note("overlap")
    if "fails-first-start" in TRAITS and not os.path.exists(f"{FOLDER}/{SESSION}.tried"):
        os.close(os.open(f"{FOLDER}/{SESSION}.tried", os.O_CREAT))
        leave(1, provoked=False)
    if "slow-start" in TRAITS:
        time.sleep(0.15)
    agent = Agent()
    while True:
        agent.hear(None)


main()
