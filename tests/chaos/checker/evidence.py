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
FOLLOW_UPS = ("retry", "check", "feedback", "fallback")
STUCK = ("stalled", "looping")
NEED_NEW_CONVERSATION = ("context_overflow", "resume_failed")
RECAP_END = "</recap>\n\n"
_RECAP_BYTES = 16 * 1024
_TAKE_UP = ("resume", "retry", "fallback")
_ADVICE = re.compile(r"\n\n(Your last process was ended|You were interrupted), because .*")
_QUOTE = "The request was:\n\n"
_REMINDER = "\n\nThe work began with this request:\n\n"


def when(event):
    return datetime.fromisoformat(event["at"]).timestamp()


def of_type(events, kind):
    return [event for event in events if event["type"] == kind]


def having(notes, **fields):
    return [note for note in notes if all(note.get(key) == fields[key] for key in fields)]


@dataclass(eq=False)
class Turn:
    session: str
    id: str
    events: list = field(default_factory=list)
    pid: int | None = None  # Of the agent that the session had when the turn started or ended.
    number: int | None = None  # Which of that agent's prompts it is, if it started.
    opens_conversation: bool = False
    follows: "Turn | None" = None
    has_check: bool = False

    def __str__(self):
        return f"{self.session} turn {self.token} ({self.id}, {self.outcome}/{self.reason})"

    @property
    def prompt(self):
        return self.events[0].get("prompt", "")

    @property
    def words(self):
        """Its prompt, without a request to continue or advice on how."""
        return _ADVICE.sub("", self.prompt.rpartition(_QUOTE)[2])

    @property
    def first_seq(self):
        return self.events[0]["seq"]

    @property
    def takes_up(self):
        """Whether it goes on with the words of the turn before it."""
        return bool(self.follows) and self.cause in _TAKE_UP

    @property
    def answers_a_denial(self):
        """Feedback that is no person's."""
        return bool(self.cause == "feedback" and self.follows and self.follows.reason != "feedback")

    @property
    def cause(self):
        return self.events[0].get("cause")

    @property
    def chain(self):
        """From the prompt or resume that began its chain, up to itself."""
        return [*self.follows.chain, self] if self.follows and self.cause in FOLLOW_UPS else [self]

    @property
    def lineage(self):
        """From its prompt's turn up to itself, also through resumes."""
        return [*self.follows.lineage, self] if self.follows else [self]

    @property
    def origin(self):
        return self.lineage[0]

    @property
    def token(self):
        return "".join(re.findall(r"<\d+>", self.origin.prompt))

    @property
    def only_checks(self):
        return self.prompt.startswith("Run the check again: ")

    @property
    def takes_late_answer(self):
        """Whether it began with what the agent had answered in a cut, and prompted no agent."""
        return bool(having(of_type(self.events, "turn.started"), only_checks=True)) and (
            not self.only_checks
        )

    @property
    def last_sent(self):
        """The latest turn up to itself whose prompt went to an agent, or else itself."""
        return next((turn for turn in reversed(self.lineage) if turn.number), self)

    @property
    def check_started_at(self):
        return next(map(when, of_type(self.events, "check.started")), None)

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
    def due_since(self):
        """A follow-up that never starts may share the fate of the turn before it."""
        is_heir = len(self.chain) > 1 and not self.started_at
        return self.follows.queued_at if is_heir else self.queued_at

    @property
    def started_at(self):
        return next(map(when, of_type(self.events, "turn.started")), None)

    @property
    def ended_at(self):
        return when(self.end) if self.outcome else inf

    @property
    def conversation_replaced_at(self):
        notices = having(of_type(self.events, "agent.notice"), code="new_conversation")
        return next(map(when, notices), None)

    def may_be_sent_as(self, text):
        """A new conversation has nothing to continue, and knows nothing of the work."""
        if text.startswith("<recap>"):
            recap, _, rest = text.partition(RECAP_END)
            has_its_words = rest == self.prompt or (self.takes_up and self.words in recap)
            fits = len((recap + RECAP_END).strip().encode()) <= _RECAP_BYTES
            return fits and has_its_words and self.origin.prompt in text
        others = (self.words, self.prompt + _REMINDER + self.origin.prompt)
        return text == self.prompt or (self.opens_conversation and text in others)

    @property
    def was_heard_out(self):
        """Whether the agent itself ended its part, by answering or dying."""
        by_agent = self.outcome in ("completed", "failed") or self.reason == "agent"
        is_lost = self.reason in ("agentctl_exited", "machine_lost")
        return bool(self.check_started_at) or (by_agent and not (is_lost or self.reason in STUCK))

    @property
    def broke_off(self):
        return self.outcome in ("failed", "stopped")

    @property
    def passed(self):
        return bool(having(of_type(self.events, "check.ended"), exit_status=0))

    @property
    def was_sent(self):
        return bool(self.started_at) or (self.takes_up and self.follows.was_sent)

    @property
    def is_undone(self):
        """Whether it ended its chain with something left for `resume`."""
        is_short = self.has_check and not self.passed and self.reason != "user"
        return bool(self.outcome) and (self.broke_off or is_short) and not self.end["followed_by"]

    @property
    def is_unfinished(self):
        """Whether it is undone in a way that no later prompt takes over."""
        return self.is_undone and (self.has_check or not self.was_sent)


class Evidence:
    def __init__(self, folder):
        self.folder = folder
        self._work = _by_what(folder / "crew" / "agents.jsonl")
        self._notes = _by_what(folder / "notes.jsonl")
        self._deeds = _by_what(folder / "agents.jsonl")
        self.logs = {
            note["run"]: (folder / f"run{note['run']}.log").read_text()
            for note in self.noted("spawn")
        }
        (self.plan,) = self.noted("plan")
        self.journals, self.stray_events = {}, 0
        if self.noted("ready"):
            self._read_store(folder / "home" / "state.db")
        workers = self.plan["workers"]
        self.work_journals = {name: self.journals.pop(name, []) for name in workers}
        """Only `merged` judges the workers' turns."""
        self.removed = {
            name: [event for note in self.noted("saw", reader=name) for event in note["events"]]
            for name in self.plan["sessions"]
            if name not in self.journals
        }
        """Of a session that is gone, there is only what its reader saw."""
        self.turns = [turn for item in self.journals.items() for turn in _turns(*item)]
        self.removed_turns = [turn for item in self.removed.items() for turn in _turns(*item)]
        for turn in self.turns:
            turn.has_check = bool(self.asked_for(turn, "until"))
        self._skip_voided_prompts()

    def _read_store(self, path):
        with closing(sqlite3.connect(path)) as database:
            names = dict(database.execute("SELECT key, name FROM sessions"))
            going = {key for (key,) in database.execute("SELECT key FROM removed_sessions")}
            planned = (*self.plan["sessions"], *self.plan["workers"])
            self.journals = {name: [] for name in planned if name in names.values()}
            for key, body in database.execute("SELECT session, body FROM events ORDER BY seq"):
                if names.get(key) in self.journals:
                    self.journals[names[key]].append(json.loads(body))
                self.stray_events += key not in names and key not in going

    def _skip_voided_prompts(self):
        """A cancel voids a prompt that a gap has held up, so the agent does not count that one."""
        for turn in self.turns:
            was_called_off = turn.outcome == "cancelled" or turn.reason == "budget"
            if turn.number and was_called_off and (self.gaps_in(turn) or self.machine_of(turn)):
                later = [
                    t for t in self.turns if t.pid == turn.pid and (t.number or 0) > turn.number
                ]
                until = later[0].started_at if later else inf
                if not any(heard["at"] < until for heard in self.done_in(turn, "prompt")):
                    for each in later:
                        each.number -= 1
                    turn.number = -1

    def noted(self, what, **fields):
        return having(self._notes.get(what, ()), **fields)

    def done(self, what, **fields):
        return having(self._deeds.get(what, ()), **fields)

    def worked(self, what, **fields):
        return having(self._work.get(what, ()), **fields)

    def done_in(self, turn, what):
        return self.done(what, pid=turn.pid, number=turn.number) if turn.number else []

    def requests(self, action, session):
        return self.noted("request", action=action, session=session)

    def heeded(self, action, session, **fields):
        """The requests that may have had an effect: all but those that were refused."""
        return [r for r in having(self.requests(action, session), **fields) if "error" not in r]

    def over_at(self, request):
        """When it can have no more effect. One that was cut off does not outlast its boot."""
        boots = (note["at"] for note in self.noted("ready") if note["at"] > request["at"])
        return request.get("answered") or min(boots, default=inf)

    def settings(self, session):
        return self.plan["sessions"][session]["settings"]

    def machine_of(self, turn):
        return self.settings(turn.session).get("machine")

    def asked_for(self, turn, option):
        """What its prompt was sent with."""
        prompts = having(self.requests("session.prompt", turn.session), prompt=turn.origin.prompt)
        return prompts[0].get(option) if prompts else None

    def timeout_of(self, turn):
        return self.asked_for(turn, "timeout") or inf

    def checks_in(self, turn, what):
        since = turn.check_started_at or inf
        return [d for d in self.done(what, token=turn.token) if since <= d["at"] <= turn.ended_at]

    def gaps_in(self, turn, **fields):
        gaps = self.noted("gap", **fields)
        return [g for g in gaps if turn.due_since < g.get("back", inf) and g["at"] < turn.ended_at]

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

    def signals(self, target, hows, since, until):
        """The signals, dealt before `until`, that can bear on the boot that ran at `since`."""
        boots = [note["at"] for note in self.noted("ready")]
        return [
            signal
            for signal in self.noted("signal", target=target, run=self.run_at(since))
            if signal["how"] in hows
            and signal["at"] <= until
            and not any(signal["at"] < boot < since for boot in boots)
        ]

    def shutdown_certain(self, since):
        """From when on the boot that ran at `since` must have had its shutdown flag set."""
        run = self.run_at(since)
        is_host = bool(self.noted("spawn", run=run, kind="host"))
        # A host's other stops set the flag only when its body is left.
        at_once = ("SIGTERM",) if is_host else SHUTDOWNS
        notes = self.noted("leaving", run=run) + [
            signal
            for signal in self.signals("backend", at_once, since, inf)
            if signal["how"] != "restart" or signal["at"] > since
        ]
        return min((note.get("landed", inf) for note in notes), default=inf)

    def runs_of_turns(self, session):
        """A turn that is queued while none is open begins a new run, unless it is a follow-up."""
        runs = []
        for turn in (turn for turn in self.turns if turn.session == session):
            at_rest = not runs or all(each.end["seq"] < turn.first_seq for each in runs[-1])
            if at_rest and len(turn.chain) == 1:
                runs.append([])
            runs[-1].append(turn)
        return runs


def undone(turns):
    """In the order of the queue, where a follow-up takes its prompt's place."""
    return sorted((turn for turn in turns if turn.is_undone), key=place)


def place(turn):
    return turn.chain[0].first_seq


def _turns(session, events):
    turns, pid, prompts, is_new = {}, None, 0, False
    for event in events:
        kind = event["type"]
        if kind in ("agent.started", "agent.stopped"):
            pid, prompts, is_new = event.get("pid"), 0, not event.get("resumed")
        if event["turn_id"]:
            turn = turns.setdefault(event["turn_id"], Turn(session, event["turn_id"]))
            turn.events.append(event)
            if kind == "turn.queued":
                turn.follows = turns.get(event["follows"])
            elif kind == "turn.started" and not (turn.only_checks or turn.takes_late_answer):
                prompts += 1
                turn.pid, turn.number = pid, prompts
                turn.opens_conversation = is_new and prompts == 1
            elif kind == "turn.ended" and not turn.number:
                turn.pid = pid
    return turns.values()


def _by_what(path):
    notes = {}
    for line in path.read_text().split("\n") if path.exists() else ():
        with suppress(ValueError):  # An agent was killed as it wrote.
            note = json.loads(line)
            notes.setdefault(note["what"], []).append(note)
    return notes
