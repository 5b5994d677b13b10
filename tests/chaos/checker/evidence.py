"""Reads a round's folder: the journal, the driver's notes, the agents' notes and the logs.

All times are this machine's wall clock. The rules compare them only to tell cause from effect: a
request is noted before it is sent (`at`) and again when it is known to have arrived (`answered`,
`landed`), so no rule depends on how fast anything ran.
"""

import json
import re
import sqlite3
from contextlib import closing, suppress
from dataclasses import dataclass, field
from datetime import datetime
from math import inf

SHUTDOWNS = ("SIGTERM", "SIGINT", "SIGHUP", "restart", "cancel", "raise", "leave")


def when(event):
    return datetime.fromisoformat(event["at"]).timestamp()


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def having(notes, **fields):
    return [note for note in notes if all(note.get(key) == fields[key] for key in fields)]


@dataclass
class Turn:
    session: str
    id: str
    events: list = field(default_factory=list)
    pid: int | None = None  # Of the agent that the session had when the turn started or ended.
    number: int | None = None  # Which of that agent's prompts it is, if it started.

    def __str__(self):
        return f"{self.session} turn {self.token} ({self.id}, {self.outcome}/{self.reason})"

    @property
    def prompt(self):
        return self.events[0].get("prompt", "")

    @property
    def token(self):
        return "".join(re.findall(r"<\d+>", self.prompt))

    @property
    def end(self):
        return next(iter(of_type(self.events, "turn.ended")), {"seq": inf})

    @property
    def outcome(self):
        return self.end.get("outcome")

    @property
    def reason(self):
        return self.end.get("reason")

    @property
    def queued_at(self):
        return when(self.events[0])

    @property
    def started_at(self):
        return next(map(when, of_type(self.events, "turn.started")), None)

    @property
    def ended_at(self):
        return when(self.end) if self.outcome else inf

    @property
    def replaced_conversation(self):
        return bool(having(of_type(self.events, "agent.notice"), code="new_conversation"))

    @property
    def prompt_sent(self):
        """A new conversation has nothing to continue, so it gets the prompt that is quoted."""
        quoted = self.prompt.rpartition("The request was:\n\n")[2]
        return quoted if self.replaced_conversation else self.prompt

    @property
    def broke_off(self):
        return self.outcome in ("failed", "stopped")


class Evidence:
    def __init__(self, folder):
        self.notes = _read_lines(folder / "notes.jsonl")
        self.deeds = _read_lines(folder / "agents.jsonl")
        self.logs = {
            note["run"]: (folder / f"run{note['run']}.log").read_text()
            for note in self.noted("spawn")
        }
        (self.plan,) = self.noted("plan")
        self.journals = {name: [] for name in self.plan["sessions"]}
        sql = "SELECT name, body FROM events JOIN sessions ON session = key ORDER BY seq"
        if self.noted("ready"):
            with closing(sqlite3.connect(folder / "home" / "state.db")) as database:
                for name, body in database.execute(sql):
                    if name in self.journals:
                        self.journals[name].append(json.loads(body))
        self.turns = [turn for item in self.journals.items() for turn in _turns(*item)]
        self._skip_voided_prompts()

    def _skip_voided_prompts(self):
        """A cancel voids a prompt that a gap has held up, so the agent does not count that one."""
        for turn in self.turns:
            may_be_void = turn.number and turn.outcome == "cancelled" and self.gaps_in(turn)
            if may_be_void and not self.done("prompt", pid=turn.pid, text=turn.prompt_sent):
                for later in self.turns:
                    if later.pid == turn.pid and (later.number or 0) > turn.number:
                        later.number -= 1
                turn.number = -1

    def noted(self, what, **fields):
        return having(self.notes, what=what, **fields)

    def done(self, what, **fields):
        return having(self.deeds, what=what, **fields)

    def done_in(self, turn, what):
        return self.done(what, pid=turn.pid, number=turn.number) if turn.number else []

    def requests(self, action, session):
        return self.noted("request", action=action, session=session)

    def timeout_of(self, turn):
        prompts = self.requests("session.prompt", turn.session)
        return next((p["timeout"] for p in prompts if turn.token in p["prompt"]), None) or inf

    def gaps_in(self, turn, **fields):
        gaps = self.noted("gap", **fields)
        return [g for g in gaps if turn.queued_at < g.get("back", inf) and g["at"] < turn.ended_at]

    def safe_until(self, gap):
        """Until when the agents were surely left alone. Half the lease is for a slow machine."""
        if gap["then"] == "lease":
            return gap["at"] + gap["lease"] / 2
        return gap["idle_until"]

    def run_at(self, moment):
        """Which run was the latest then: a supervisor's process, and those that it hands on to."""
        return max(note["run"] for note in self.noted("spawn") if note["at"] <= moment)

    def was_killed(self, run):
        return bool(self.noted("exit", run=run, status=-9))

    def blows(self, target, hows, since, until):
        """The blows, dealt before `until`, that can bear on the boot that ran at `since`."""
        boots = [note["at"] for note in self.noted("ready")]
        return [
            blow
            for blow in self.noted("blow", target=target, run=self.run_at(since))
            if blow["how"] in hows
            and blow["at"] <= until
            and not any(blow["at"] < boot < since for boot in boots)
        ]

    def shutdown_certain(self, since):
        """From when on the boot that ran at `since` must have had its shutdown flag set."""
        run = self.run_at(since)
        is_host = bool(self.noted("spawn", run=run, kind="host"))
        # A host's other stops set the flag only when its body is left.
        at_once = ("SIGTERM",) if is_host else SHUTDOWNS
        notes = self.noted("leaving", run=run) + [
            blow
            for blow in self.blows("backend", at_once, since, inf)
            if blow["how"] != "restart" or blow["at"] > since
        ]
        return min((note.get("landed", inf) for note in notes), default=inf)

    def runs_of_turns(self, session):
        """A turn that is queued while none is open begins a new run."""
        runs = []
        for turn in (turn for turn in self.turns if turn.session == session):
            if not runs or all(each.end["seq"] < turn.events[0]["seq"] for each in runs[-1]):
                runs.append([])
            runs[-1].append(turn)
        return runs


def _turns(session, events):
    turns, pid, prompts = {}, None, 0
    for event in events:
        kind = event["type"]
        if kind in ("agent.started", "agent.stopped"):
            pid, prompts = event.get("pid"), 0
        if event["turn_id"]:
            turn = turns.setdefault(event["turn_id"], Turn(session, event["turn_id"]))
            turn.events.append(event)
            if kind == "turn.started":
                prompts += 1
                turn.pid, turn.number = pid, prompts
            elif kind == "turn.ended" and not turn.number:
                turn.pid = pid
    return turns.values()


def _read_lines(path):
    notes = []
    for line in path.read_text().split("\n") if path.exists() else ():
        with suppress(ValueError):  # An agent was killed as it wrote.
            notes.append(json.loads(line))
    return notes
