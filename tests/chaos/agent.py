"""The chaos rounds' ACP agent: `python -I -S agent.py FOLDER SESSION TRAIT...`.

It acts out the steps in each prompt, and notes in `agents.jsonl` all that it hears and does. A
deed is noted before it is done, so whatever the supervisor has observed is in the notes; only
`said`, `sent` and `answered` are noted afterwards, so whatever they count is in the pipe.

`agent.py FOLDER SESSION check TOKEN ACT ATTEMPT...` is a prompt's `until` command, and
`agent.py FOLDER SESSION check worker` is a worker's.
"""

# Importing pathlib would add much to what each start costs.
# ruff: noqa: PTH103, PTH108, PTH110, PTH116, PTH120, PTH123, PTH208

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
FAULTS = ("bad", "left", "right")
ERRORS = {
    "error": "peer disconnected before response",
    "limit": "Rate limit reached",
    "overflow": "Prompt is too long",
    "quota": "Credit balance is too low",
}


class Interrupted(Exception):
    pass


def note(what, **fields):
    fields |= {"what": what, "at": time.time(), "pid": PID, "session": SESSION}
    # The newline goes first, to end any line that a SIGKILL has cut short.
    os.write(NOTES, b"\n" + json.dumps(fields).encode())


def count(name, more=1):
    """Add to a total that outlives this process, and return it."""
    with open(f"{FOLDER}/counts/{name}", "ab", buffering=0) as file:
        file.write(b"." * more)
        return file.tell()


def is_current(act):
    with open(f"{FOLDER}/act") as current:
        return act == current.read()


def nap(hundredths, wait):
    """Until the daemon has gone or a cable is cut, or for so long."""
    gaps = os.stat(f"{FOLDER}/gaps").st_size
    for _ in range(hundredths // 3):
        if os.stat(f"{FOLDER}/gaps").st_size == gaps:
            wait(0.03)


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
        self.chunks = self.tokens = 0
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
        self.number, self.chunks, self.tokens = self.number + 1, 0, 0
        heard = {"text": text, "conversation": params["sessionId"], "spare": "spare" in TRAITS}
        note("prompt", number=self.number, **heard)
        if self.in_turn:
            note("overlap")
        os.close(os.open(f"{FOLDER}/{self.conversation}.kept", os.O_CREAT))
        self.in_turn, provoked = True, False
        try:
            if "worker" in TRAITS:
                work(text)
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
        if ending in ERRORS:
            return {"error": {"code": -32603, "message": ERRORS[ending]}}
        if not self.tokens:
            return {"result": {"stopReason": ending}}
        note("spend", number=self.number, cap="max_tokens", amount=self.tokens)
        usage = {"inputTokens": self.tokens - 1, "outputTokens": 1, "totalTokens": self.tokens}
        return {"result": {"stopReason": ending, "usage": usage}}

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
                case "nap":
                    nap(argument, self.hear)
                case "spend":
                    self.spend(argument)
                case "spawn":
                    spawn(argument)
                case "tool":
                    write(self.update(sessionUpdate="tool_call", status=argument, **call))
                    self.sent("tool.updated", tool_call_id=name, status=argument)
                case "loop":
                    note("loop", number=self.number)
                    for n in range(argument):
                        failed = call | {"toolCallId": f"{name}.{n}", "status": "failed"}
                        write(self.update(sessionUpdate="tool_call", **failed))
                case "ask":  # The answer that the driver is to give, and perhaps a command.
                    answer, _, command = argument.partition(" ")
                    call["title"] = name = f"{answer} {name} {command}".strip()
                    if command:
                        call |= {"kind": "execute", "rawInput": {"command": command}}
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

    def spend(self, amount):
        """The cost is the conversation's running total, and is reported at once."""
        self.tokens += amount
        note("spend", number=self.number, cap="max_cost", amount=amount)
        cost = {"amount": count(self.conversation, amount), "currency": "USD"}
        write(self.update(sessionUpdate="usage_update", used=1, size=100, cost=cost))

    def say(self, chunks):
        first, self.chunks = self.chunks, self.chunks + chunks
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
    """A prompt is `TOKEN ACT STEPS`. Any other text is easy, and so is an old or a known one."""
    text = text.rpartition("</recap>\n\n")[2]
    quoted = text.rpartition("The request was:\n\n")[2]
    token, act, steps = quoted.split(" ", 2)
    if is_current(act):
        times = count(token) if token.startswith("<") else 1
        if times == 1 and quoted == text:
            return json.loads(steps)
        if times == 2 and "slow-limits" in TRAITS and '"limit"' in steps:
            return [("end", "limit")]
    return [("say", 3)]


def work(text):
    """Do the jobs that are named and not yet done. With none, mend whatever fails the check."""
    look_outside()
    jobs = [word.partition(":") for word in text.split('"') if word.startswith("job-")]
    jobs = [(name, deeds.split("+")) for name, _, deeds in jobs if not os.path.exists(name)]
    files = files_here()
    lines = files["shared"].splitlines()
    if not jobs:
        lines = [line for line in dict.fromkeys(lines) if line[0] not in "<=>|"]
        for name in faulty(files):
            os.unlink(name)
    lines += [name for name, deeds in jobs if "shared" in deeds and name not in lines]
    with open("shared", "r+") as shared:  # A kill must not leave it empty.
        shared.write("".join(f"{line}\n" for line in lines))
        shared.truncate()
    for name, deeds in jobs:
        for each in (*(f"{deed}.{name}" for deed in deeds if deed in FAULTS), name):
            os.close(os.open(each, os.O_CREAT, 0o644))
        if "commit" in deeds:
            os.system(f"(git add . && git commit --message={name}) >/dev/null 2>&1")


def files_here():
    with open("shared") as shared:
        return dict.fromkeys(set(os.listdir()) - {".git"}, "") | {"shared": shared.read()}


def faulty(files):
    """`left` and `right` are each fine alone."""
    has_left = any(name.startswith("left.") for name in files)
    return [name for name in files if name.startswith(("bad.", "right.") if has_left else "bad.")]


def look_outside():
    if "confined" in TRAITS:
        above = os.path.dirname(FOLDER)
        note("look", sees_store=os.path.exists(f"{above}/home/state.db"))
        os.system(f"touch '{above}/escaped' 2>/dev/null")


def check_files():
    be_the_only(f"{SESSION}.check")
    look_outside()
    files = files_here()
    time.sleep(0.05)
    status = int(bool(faulty(files)) or "<<<" in files["shared"])
    note("verdict", files=files, status=status)
    os._exit(status)


def be_the_only(name):
    lock = os.open(f"{FOLDER}/{name}.lock", os.O_WRONLY | os.O_CREAT)
    try:
        fcntl.lockf(lock, fcntl.LOCK_EX | fcntl.LOCK_NB)  # Unlike flock, no fork inherits it.
    except OSError:
        note("overlap")


def check(token, act, *attempts):
    """An attempt is like `setsid+nap+fail`. Those beyond the last, or in a later act, pass."""
    be_the_only(f"{SESSION}.check")
    note("check", token=token)
    made = count(f"{token}.check")
    attempt = attempts[made - 1] if is_current(act) and made <= len(attempts) else "pass"
    *steps, verdict = attempt.split("+")
    for step in steps:
        nap(100, time.sleep) if step == "nap" else spawn(step)
    while verdict == "hang":
        signal.pause()
    note("verdict", token=token, status=int(verdict == "fail"))
    os.write(1, f"check {PID}".encode())
    os._exit(verdict == "fail")


def main():
    if TRAITS[:2] == ["check", "worker"]:
        check_files()
    if TRAITS[:1] == ["check"]:
        check(*TRAITS[1:])
    signal.signal(signal.SIGTERM, signal.SIG_IGN if "deaf" in TRAITS else signal.SIG_DFL)
    be_the_only(SESSION)
    if "fails-first-start" in TRAITS and not os.path.exists(f"{FOLDER}/{SESSION}.tried"):
        os.close(os.open(f"{FOLDER}/{SESSION}.tried", os.O_CREAT))
        leave(1, provoked=False)
    if "slow-start" in TRAITS:
        time.sleep(0.15)
    agent = Agent()
    while True:
        agent.hear(None)


main()
