"""The measures of kept turns: floods through reloads, and through a time with no daemon."""

import time
from collections import Counter
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, suppress
from statistics import median

import orjson

from tests.bench.contender import AGENT, resident_mib, wait_for
from tests.bench.ours import COMMAND
from tests.bench.wire import PATIENCE_SECONDS, WebSocket

AGENTS = 50
RELOADS = 20
QUIET_RELOADS = 5
# Each agent writes a block every 50 ms. With no limit, a minute's flood would fill gigabytes.
FLOOD_BLOCK = 25
GAP_AGENTS = 5
GAP_CHUNKS = 200_000
GAP_SECONDS = 20


class Follower:
    """One client of many sessions. After a close it connects again, with no second try."""

    def __init__(self, ours, sessions):
        self.ours = ours
        self.cursors = dict.fromkeys(sessions, 0)
        self.counts = dict.fromkeys(sessions, 0)
        self.misplaced = 0
        self.outcomes = {}
        self.heard = {}  # When each session's last chunk came, and on which connection.
        self.connections = 0
        self.pauses = {}  # For each connection, the longest wait for a session's first chunk.

    def run(self):
        while len(self.outcomes) < len(self.cursors):
            self.connections += 1
            socket = WebSocket(self.ours.port, "/ws", self.ours.token, PATIENCE_SECONDS)
            with closing(socket), suppress(ConnectionError):
                for session, after in self.cursors.items():
                    fields = {"session_id": session, "subscription_id": session, "after": after}
                    socket.send("session.subscribe", **fields)
                while len(self.outcomes) < len(self.cursors) and (data := socket.read()):
                    if (frame := orjson.loads(data))["action"] == "session.events":
                        self.take(frame["payload"]["subscription_id"], frame["payload"]["events"])

    def take(self, session, events):
        self.cursors[session], before = events[-1]["seq"], self.counts[session]
        for event in events:
            if event["type"] == "message.chunk":
                self.misplaced += int(event["text"][2:10]) != self.counts[session]
                self.counts[session] += 1
            elif event["type"] == "turn.ended":
                self.outcomes[session] = event["outcome"]
        if self.counts[session] > before:
            now, this = time.perf_counter(), self.connections
            then, connection = self.heard.get(session, (now, this))
            if connection != this:
                self.pauses[this] = max(self.pauses.get(this, 0), now - then)
            self.heard[session] = now, this

    def is_hearing_all(self, connection):
        return sum(on >= connection for _, on in [*self.heard.values()]) == len(self.cursors)

    def faults(self, sent):
        """Chunks that are missing, doubled or out of order, here or in the journal."""
        stored = Counter()
        wrong = self.misplaced + sum(outcome != "completed" for outcome in self.outcomes.values())
        for event in map(orjson.loads, self.ours.stored("message.chunk")):
            if (session := event["session_id"]) in self.counts:
                wrong += int(event["text"][2:10]) != stored[session]
                stored[session] += 1
        mine = sum(stored.values()), sum(self.counts.values())
        return wrong + sum(abs(sent - count) for count in mine)


def _prompt_new_sessions(ours, count, prompt):
    sessions = []
    for _ in range(count):
        sessions.append(ours.act("session.create", command=AGENT, cwd=str(ours.work))["id"])
        ours.act("session.prompt", session_id=sessions[-1], prompt=prompt)
    return sessions


def _through_reloads(ours, block, reloads):
    """Return each reload's pause, how many chunks the agents sent, and the faults among them."""
    ours.start()
    follower = Follower(ours, _prompt_new_sessions(ours, AGENTS, f"stream {block}"))

    def await_output(connection):
        wait_for(lambda: reading.done() or follower.is_hearing_all(connection), "every agent")

    with ThreadPoolExecutor(1) as reader:
        reading = reader.submit(follower.run)
        try:
            await_output(1)
            for _ in range(reloads):
                connection = follower.connections
                ours.output_of(COMMAND, "reload")
                await_output(connection + 1)
            if follower.outcomes:
                raise RuntimeError(f"turns ended before the reloads did: {follower.outcomes}")
        finally:
            (ours.work / "enough").touch()
        reading.result()
    sent = sum(int(path.read_text()) for path in ours.work.glob("*.sent"))
    return list(follower.pauses.values()), sent, follower.faults(sent)


def reload(ours):
    with type(ours)() as quiet:
        pauses, _, faults = _through_reloads(quiet, 1, QUIET_RELOADS)
    flooded, sent, lost = _through_reloads(ours, FLOOD_BLOCK, RELOADS)
    return {
        "reload pause": median(pauses),
        "reload worst pause": max(pauses),
        "reload pause lost": faults,
        "reload flood pause": median(flooded),
        "reload flood worst pause": max(flooded),
        "reload flood pause lost": lost,
        "reload chunks": sent,
        "reload faults": lost,
    }


def spool(ours):
    """Each agent has several spools' worth to say, and no daemon hears it."""
    ours.start("--keep-turns", "10m")
    sessions = _prompt_new_sessions(ours, GAP_AGENTS, f"late {GAP_CHUNKS}")
    wait_for(lambda: len(list(ours.work.glob("*.waiting"))) == GAP_AGENTS, "the agents")
    ours.daemon.kill()
    ours.daemon.wait()
    (agentctl,) = ours.own_processes()
    before, samples = resident_mib([agentctl]), []
    (ours.work / "enough").touch()
    for _ in range(10 * GAP_SECONDS):
        time.sleep(0.1)
        samples.append(agentctl.memory_info().rss / 2**20 - before)
    if list(ours.work.glob("*.sent")):
        raise RuntimeError("an agent was not made to wait")
    ours.start()
    follower = Follower(ours, sessions)
    follower.run()
    return {
        "spool": max(samples) / GAP_AGENTS,
        "spool late growth": max(samples) - max(samples[: len(samples) // 2]),
        "spool lost": follower.faults(GAP_AGENTS * GAP_CHUNKS),
    }
