"""What a seed means. The plan is fixed by the seed; how the processes interleave is not.

A round is one or two stormy acts and a calm one. In each, the supervisor is brought up, every
session follows its script, and after a while the signals fall. A signal is `(delay, target, how)`.
Before the signals, a daemon may go through some gaps, which its turns must outlive.

Each round draws some of the features, and uses those a lot. In the lab, sessions run on machines,
and troubles with those come among the gaps.
"""

import json
import random
from dataclasses import dataclass, field

from tests.chaos import workers

_BASICS = ("retries", "checks", "caps", "rules", "messages", "withdrawals", "repeats", "removals")
# These only add to a plan, with random numbers of their own, and leave the rest of it as it is.
_EXTRAS = ("unfinished", "interrupts", "stuck")
FEATURES = (*_BASICS, *_EXTRAS, *workers.FEATURES)
CHILDREN = (
    "plain",
    "setsid",
    "setsid-stubborn",
    "setsid-orphan-quiet",
    "orphan-stubborn",
    "scrubbed",
    "scrubbed-setsid-quiet",
    "scrubbed-setsid-orphan",
)
TRAITS = {
    "deaf": 0.3,
    "ignores-cancel": 0.08,
    "resume": 0.4,
    "close": 0.4,
    "slow-start": 0.15,
    "slow-limits": 0.15,
    "forgets": 0.05,
    "fails-first-start": 0.05,
}
ENDINGS = {"end_turn": 10, "refusal": 1, "cancelled": 1, "error": 2, "exit": 2, "hang": 7}
STOPS = {
    "daemon": {"SIGTERM": 3, "SIGINT": 2, "SIGHUP": 1, "restart": 4, "SIGKILL": 4},
    "host": {"cancel": 4, "raise": 1, "leave": 1, "SIGTERM": 1, "SIGINT": 2, "SIGKILL": 3},
}
MISHAPS = {
    ("agent", "SIGKILL"): 5,
    ("agents", "SIGKILL"): 2,
    ("agent", "SIGSTOP"): 2,
    ("agentctl", "SIGKILL"): 4,
    ("agentctl", "SIGTERM"): 1,
    ("agentctl", "SIGSTOP"): 2,
    ("backend", "SIGSTOP"): 2,  # and SIGCONT a moment later
}
SETTLE = (0, "driver", "settle")  # Wait until every script has finished.
OUTAGE = (0, "driver", "outage")  # Wait until the runtime is reported lost.
LONG_LEASE = 120  # It never runs out.
SHORT_LEASE = 2
# How a gap goes on, once the daemon is gone.
SEQUELS = {"attach": 5, "race": 2, "lease": 3, "shutdown": 2, "on demand": 1}
GAP_MISHAPS = {
    None: 12,
    ("agent", "SIGKILL"): 3,
    ("agents", "SIGKILL"): 1,
    ("agentctl", "SIGKILL"): 1,
    ("agentctl", "SIGTERM"): 1,
}
# At which steps a daemon can be killed (see fuse/). Busy turns add steps, beyond these ranges too.
STEP_COUNTS = {
    ("reload", "leaving"): range(11),
    ("reload", "coming"): range(1, 25),
    ("SIGTERM", "leaving"): range(1, 8),
    ("SIGKILL", "coming"): range(1, 25),
}
STEPS = [(*where, count) for where, counts in STEP_COUNTS.items() for count in counts]
RULES = {"allow": ["shell(make *)"], "deny": ["shell(git push *)"]}
KEPT_RULE = "shell(ls *)"
COMMANDS = ("make test", "git push origin", "make test; git push", "make test; rm x", "make >x")
# The lab's machines, and the host that each is on. A host has room for two jobs.
BOXES = {"ssh": "box1", "slurm": "box2"}
LONG_MACHINE_LEASE = 900
SHORT_MACHINE_LEASE = 6
LAB_LEASE = 60  # The daemon's. A reload gives it to the machines too, so it must be waited out.
TROUBLES = {"cut": 5, "dead host": 3, "SIGTERM": 1, "SIGKILL": 1, "scancel": 1}


@dataclass
class Trouble:
    progress: int
    machine: str
    how: str  # A signal is for the machine's agentctl.
    seconds: float  # Until the host is back.
    until: str = "time"  # Or a cut lasts until the "lease" is over, or until the "end" of the act.


@dataclass
class Gap:
    progress: int  # It begins when the agents have done so many more things.
    how: str  # A signal, or "reload".
    then: str  # One of the sequels, or "exec" for a reload that nothing disturbs.
    cut: tuple | None  # A SIGKILL: to the daemon "leaving" or "coming", after "steps" or "seconds".
    mishap: tuple | None
    pause: float
    lease: float = 0  # Of the daemon that follows.


@dataclass
class Act:
    kind: str
    scripts: dict = field(default_factory=dict)
    readers: list = field(default_factory=list)
    signals: list = field(default_factory=list)
    false_start: tuple | None = None  # A supervisor that is stopped while it boots comes first.
    gaps: list = field(default_factory=list)  # And troubles.
    lease: float = 0
    hasty: bool = False  # It boots at once, while a killed backend's agentctl is still sweeping.


@dataclass
class Plan:
    seed: int
    grace: float
    flags: list
    config: dict
    sessions: dict
    acts: list
    features: list
    machines: dict  # The lease of each.
    workers: dict = field(default_factory=dict)  # The settings of each.
    target: str = "main"

    @property
    def names(self):
        return [*self.sessions, *self.workers]

    @property
    def drawn(self):
        """Its features, its troubles, and `gaps` if it has any."""
        between = [each for act in self.acts for each in act.gaps]
        return {*self.features, *("gaps" if type(each) is Gap else each.how for each in between)}


def make_plan(seed, each_step=False, lab=False):
    plan = _Planner(seed, STEPS[seed % len(STEPS)] if each_step else None, lab).plan()
    workers.add_to(plan)
    return plan


class _Planner(random.Random):
    def __init__(self, seed, step, lab):
        super().__init__(seed)
        self.number = seed
        self.only_step = step
        self.prompts = 0
        self.config = {}
        self.flags = []
        self.has_gaps = False
        self.features = [feature for feature in _BASICS if self.chance(0.4)]
        self.extra = random.Random(f"{seed}/extras")
        self.features += [feature for feature in _EXTRAS if self.extra.random() < 0.4]
        leases = (LONG_MACHINE_LEASE, LONG_MACHINE_LEASE, SHORT_MACHINE_LEASE)
        self.machines = {name: self.choice(leases) for name in BOXES if lab}
        self.sessions = {}
        self.repeatable = {}

    def draws(self, feature, share):
        return feature in self.features and self.chance(share)

    def adds(self, feature, share):
        return feature in self.features and self.extra.random() < share

    def chance(self, share):
        return self.random() < share

    def pick(self, weights):
        return self.choices(list(weights), list(weights.values()))[0]

    def moment(self):
        return self.choice((0, 0, self.uniform(0, 0.01), self.uniform(0, 0.15)))

    def plan(self):
        for key, values in (
            ("max_running_turns", (1, 2)),
            ("idle_agent_timeout", (0.01, 0.1)),
            ("permission_timeout", (0.02, 0.2)),
        ):
            if self.chance(0.2):
                self.config[key] = self.choice(values)
        self.flags = [f for f in ("--resume-stopped", "--restart=auto") if self.chance(0.25)]
        if "checks" in self.features:
            self.config["check_timeout"] = self.choice((0.3, 1, 2))
        if self.adds("stuck", 0.7):
            self.config["stall_timeout"] = self.extra.choice((0.3, 1))
        if self.draws("rules", 0.3):
            which = self.choice(list(RULES))
            self.config[which] = RULES[which]
        places = [None] * self.randint(2, 4)
        if self.machines:
            places = ["ssh", "slurm", *self.sample(["ssh", "ssh", "slurm", None], len(places) - 2)]
        self.sessions = {f"s{n}": self.session(n, place) for n, place in enumerate(places)}
        acts, still_runs = [], False
        storms = [self.lab_storm] if self.machines else [self.storm] * self.pick({1: 6, 2: 1})
        for make in [*storms, self.calm]:
            act = make(len(acts), "daemon" if still_runs else None)
            act.hasty = self.chance(0.4)
            if acts and not (still_runs or self.machines) and self.chance(0.08):
                act.false_start = (self.uniform(0.1, 0.8), self.choice(("SIGTERM", "SIGKILL")))
            acts.append(act)
            still_runs = _restarts(act)
        grace = self.choice((0, 0.2, 0.5, 0.5, 1))
        drawn = (self.flags, self.config, self.sessions, acts, self.features, self.machines)
        return Plan(self.number, grace, *drawn)

    def session(self, number, machine):
        traits = [trait for trait, share in TRAITS.items() if self.chance(share)]
        reaction = self.pick({"cancelled": 3, "end_turn": 1, "error": 2, "exit": 1})
        settings = {"permissions": self.pick({"ask": 4, "allow": 1, "deny": 1})}
        if machine:
            settings["machine"] = machine
        if self.draws("retries", 0.8):  # The first retry comes after 2 s, and the next after 4.
            settings["retry_for"] = self.pick({60: 5, 3: 1, 1: 1})
        if self.draws("caps", 0.7):
            settings[self.choice(("max_cost", "max_tokens"))] = self.randint(1, 4)
        settings |= {which: rules for which, rules in RULES.items() if self.draws("rules", 0.7)}
        if self.adds("stuck", 0.6):
            settings.setdefault("retry_for", 60)
        if not machine and self.adds("stuck", 0.7):
            settings["fallback"] = f"spare{number}"
        return {"traits": [*traits, f"on-cancel:{reaction}"], "settings": settings}

    def scripts(self, act, kind):
        return {name: self.script(act, name, kind) for name in self.sessions}

    def readers(self):
        return [
            (self.choice(list(self.sessions)), self.choice((0, 0.01, 0.1, 3600)))
            for _ in range(self.randint(0, 2))
        ]

    def lab_storm(self, act, _):
        """A daemon that is killed keeps the agents on machines, so here that is always a gap."""
        self.has_gaps = True
        storm = Act("daemon", self.scripts(act, "daemon"), self.readers(), lease=LAB_LEASE)
        for name in list(self.sessions)[: len(self.machines)]:
            if self.chance(0.8):  # A turn that is still at work when the first trouble comes.
                after = [("drip", self.randint(20, 200)), ("ask", "yes"), ("say", 20)]
                long = self.prompt(act, [("spawn", self.choice(CHILDREN)), ("nap", 3000), *after])
                storm.scripts[name][:0] = [("prompt", {"prompt": long}), ("idle",)]
        storm.gaps = [self.trouble() for _ in range(self.randint(1, 2))]
        if storm.gaps[0].how == "SIGKILL" and storm.gaps[-1].until == "lease":
            storm.gaps.reverse()  # No lease ends what a killed agentctl has left.
        if self.chance(0.5):
            how = self.choice(("reload", "SIGTERM", "SIGKILL"))
            cut = self.cut(how) if self.chance(0.3) else None
            then = "exec" if how == "reload" and not cut else "attach"
            gap = Gap(self.randint(1, 8), how, then, cut, None, self.moment(), LAB_LEASE)
            storm.gaps.insert(self.randint(0, len(storm.gaps)), gap)
        storm.signals = [(0, "progress", self.randint(1, 10))]
        if self.chance(0.3):
            storm.signals.append((0, "agent", "SIGKILL"))
        if self.chance(0.6):
            storm.signals.append(SETTLE)
        storm.signals.append((self.moment(), "backend", self.pick({"SIGINT": 3, "restart": 1})))
        return storm

    def trouble(self):
        machine, how = self.choice(list(BOXES)), self.pick(TROUBLES)
        if how == "scancel":
            machine = "slurm"
        until = self.pick({"time": 3, "end": 1}) if how == "cut" else "time"
        if how == "cut" and self.machines[machine] == SHORT_MACHINE_LEASE and self.chance(0.7):
            until = "lease"
        # A broken link is noticed after 8 s at most.
        seconds = self.choice((0.5, 2, 10, 10)) if how == "cut" else self.choice((0, 1))
        return Trouble(self.randint(1, 8), machine, how, seconds, until)

    def storm(self, act, kind):
        is_running, step = bool(kind), not act and self.only_step
        kind = "daemon" if step else kind or self.pick({"daemon": 3, "host": 1})
        self.has_gaps = step or (kind == "daemon" and self.chance(0.5))
        storm = Act(kind, self.scripts(act, kind), self.readers(), self.signals(kind))
        if step:
            how, side, count = step
            storm.gaps = [Gap(self.randint(1, 8), how, "attach", (side, "steps", count), None, 0)]
            storm.lease = LONG_LEASE
        elif self.has_gaps:
            self.add_gaps(storm, may_keep=not is_running and self.chance(0.85))
        return storm

    def add_gaps(self, act, may_keep):
        """From the last to the first, since a daemon's lease must suit the gap that ends it."""
        stops = {how for _, target, how in act.signals if target == "backend"}
        lease = LONG_LEASE if may_keep and stops == {"SIGINT"} else 0
        for _ in range(self.pick({1: 5, 2: 2, 3: 1})):
            gap = self.gap(may_keep)
            gap.lease = lease
            if gap.then == "on demand" and not lease:  # Only `--keep-turns` takes turns over.
                gap.then = "attach"
            if gap.then != "exec" and may_keep:
                lease = SHORT_LEASE if gap.then == "lease" else LONG_LEASE
            act.gaps.insert(0, gap)
        act.lease = lease

    def gap(self, may_keep):
        how = self.pick({"reload": 2, "SIGTERM": 2, "SIGKILL": 2}) if may_keep else "reload"
        then = self.pick(SEQUELS) if may_keep else "attach"
        cut = self.cut(how) if self.chance(0.45) else None
        mishap = self.pick(GAP_MISHAPS)
        if how == "reload" and not cut:
            then, mishap = "exec", mishap if mishap and mishap[0] != "agentctl" else None
        elif how == "reload" and then == "lease":  # A reload's own lease is a long one.
            then = "attach"
        pause = self.choice((0, 0, self.uniform(0, 0.5)))
        return Gap(self.randint(1, 8), how, then, cut, mishap, pause)

    def cut(self, how):
        side = "coming" if how == "SIGKILL" else self.choice(("leaving", "coming", "coming"))
        if self.chance(0.3):
            longest = 0.02 if (side, how) == ("leaving", "SIGTERM") else 1.2
            return side, "seconds", self.uniform(0, longest)
        counts = STEP_COUNTS.get((how, side), STEP_COUNTS["SIGKILL", "coming"])
        return side, "steps", self.choice(counts)

    def calm(self, act, kind):
        # A host is the cheaper of the two.
        needs_daemon = "--resume-stopped" in self.flags or self.repeatable
        kind = kind or self.pick({"daemon": 3 if needs_daemon else 0.3, "host": 1})
        scripts = {}
        for name in self.sessions:
            resume = [("resume",), ("idle",)] if self.chance(0.6) else []
            last = ("last", self.prompt(act, [("say", 3)]))
            scripts[name] = [*self.old_repeat(name, kind), ("idle",), ("uncap",), *resume, last]
        # In the lab a daemon may still have its lease, and then SIGTERM would keep the agents.
        stop = "SIGINT" if self.machines else "SIGTERM"
        return Act(kind, scripts, signals=[SETTLE, (0, "backend", stop)])

    def prompt(self, act, steps):
        self.prompts += 1
        return f"<{self.prompts}> {act} {json.dumps(steps)}"

    def old_repeat(self, name, kind):
        """Of a prompt that an earlier boot has had, or was about to."""
        earlier = self.repeatable.get(name)
        return [("prompt", self.choice(earlier))] if earlier and kind == "daemon" else []

    def script(self, act, name, kind):
        """It waits only for turns that must end, so a wait that lasts is a violation."""
        script = [("resume",)] if act and self.chance(0.5) else []
        script += self.old_repeat(name, kind)
        blocked = False
        for _ in range(self.randint(1, 5)):
            fields, hangs = self.turn(act, self.sessions[name]["settings"])
            blocked |= hangs
            if kind == "daemon" and self.draws("repeats", 0.6):  # A host has no request ids.
                fields["request_id"] = fields["prompt"].split()[0]
                self.repeatable.setdefault(name, []).append(fields)
                one_by_one = [("prompt", fields), ("sleep", self.moment()), ("prompt", fields)]
                script += self.choice(([("twice", fields)], one_by_one))
            else:
                script.append(("prompt", fields))
            script.append(("sleep", self.moment()))
            if kind == "daemon" and self.adds("interrupts", 0.4):  # It would hold a host up.
                words = {"prompt": f"Change course after prompt {self.prompts}", "interrupt": True}
                script += [("sleep", self.extra.choice((0, 0.1, 0.4))), ("prompt", words)]
            if self.draws("withdrawals", 0.4):
                script.append(("withdraw", self.choice((0, -1, -1))))
            if self.chance(0.2):
                script += [("sleep", self.moment()), ("cancel",)]
                blocked = False
            if self.draws("retries", 0.15):  # While a retry may be waiting.
                step = self.choice((("cancel",), ("resume",), ("withdraw", 0)))
                script += [("sleep", self.uniform(0.2, 1)), step]
                blocked = step != ("cancel",)
            if not blocked and self.chance(0.4):
                script += [("idle",)] + [("uncap",)] * self.draws("caps", 0.2)
                script += [("cancel",), ("look",)] * self.adds("unfinished", 0.25)
                script += [("resume",)] * self.chance(0.3)
                blocked = script[-1] == ("resume",)  # It may send an unsent `hang` again.
        # Some session stays on each machine, to make the next contact with it.
        if int(name[1:]) >= max(1, len(self.machines)) and self.draws("removals", 0.6):
            script += [("sleep", self.uniform(0, 0.5)), ("remove", False)]
            script += [("remove", True)] * self.chance(0.6)
        return script if blocked else [*script, ("idle",)]

    def turn(self, act, settings):
        """The fields of a `session.prompt`, and whether its turn may go on for ever."""
        steps = [self.step() for _ in range(self.randint(0, 4))]
        if {"max_cost", "max_tokens"} & set(settings) and self.chance(0.7):
            steps.insert(self.randint(0, len(steps)), ("spend", self.randint(1, 2)))
        ending = "limit" if self.draws("retries", 0.35) else self.pick(ENDINGS)
        timeout = self.uniform(0.01, 0.2) if self.chance(0.1) else None
        more = {}
        if self.draws("checks", 0.5):
            ending = "end_turn" if self.chance(0.6) else ending
            attempts = [self.attempt() for _ in range(self.randint(1, 3))]
            more = {"until": attempts, "max_attempts": self.randint(1, 3)}
        if ending == "hang":
            steps += [("ask", "ignore")] * self.chance(0.4) + [("hang", None)]
            if "max_running_turns" in self.config:  # It would hold up other sessions.
                timeout = self.uniform(0.05, 0.5)
        elif self.adds("unfinished", 0.4):  # It ends short of its check.
            more = more or {"until": ["pass"], "max_attempts": 1}
            if (ending := self.extra.choice(("refusal", "cancelled", "timeout"))) == "timeout":
                steps, timeout = [*steps, ("drip", 30)], 0.1
            else:
                steps.append(("end", ending))
        elif self.adds("stuck", 0.4):
            loop = [("loop", 20), ("drip", 10)]
            steps += self.extra.choice((loop, [("end", "overflow")], [("end", "quota")]))
        else:
            steps.append(("end", ending))
        fields = {"prompt": self.prompt(act, steps), "timeout": timeout, **more}
        return fields, ending == "hang" and timeout is None

    def attempt(self):
        steps = [self.choice(CHILDREN)] * self.chance(0.4)
        steps += ["nap"] * (self.has_gaps and self.chance(0.3))
        return "+".join([*steps, self.pick({"pass": 3, "fail": 4, "hang": 1.5})])

    def step(self):
        if self.draws("rules", 0.3):
            if self.chance(0.25):
                return "ask", "keep ls -l"
            return "ask", f"{self.choice(('yes', 'no'))} {self.choice(COMMANDS)}"
        if self.draws("messages", 0.2):
            return "ask", "tell"
        if self.has_gaps and self.chance(0.35):
            nap = ("nap", 600 if self.machines else 150)
            return self.choice((nap, nap, ("drip", self.randint(50, 120))))
        return self.choice(
            (
                ("say", self.pick({1: 4, 20: 4, 300: 2, 2000: 0.5})),
                ("drip", self.randint(2, 20)),
                ("spawn", self.choice(CHILDREN)),
                ("spawn", self.choice(CHILDREN)),
                ("tool", self.choice(("in_progress", "completed"))),
                ("ask", self.choice(("yes", "no"))),
            )
        )

    def signals(self, kind):
        # By progress as well as by the clock, or a slow machine would only ever stop in a start.
        progress = (0, "progress", self.randint(1, 20))
        clock = (self.uniform(0, 0.4), "progress", 0)
        signals = [self.pick({SETTLE: 2, progress: 6, clock: 2})]
        if self.draws("retries", 0.6):  # About when the first retries are due.
            signals.insert(0, (self.uniform(1.5, 3.5), "progress", 0))
        hit = {}
        for _ in range(self.pick({0: 4, 1: 4, 2: 2})):
            target, how = self.pick(MISHAPS)
            if target in hit:
                continue
            hit[target] = how
            signals.append((self.moment(), target, how))
            frozen = "SIGSTOP" in (hit.get("agent"), hit.get("agentctl"))
            # A frozen agentctl is given up only after 15 s, so few rounds wait for that.
            if target == "agentctl" and self.chance(0.1 if how == "SIGSTOP" else 0.6):
                signals.append(OUTAGE)
                if kind == "daemon" and "--restart=auto" in self.flags:
                    return signals
            elif not frozen and self.chance(0.3):
                signals.append(SETTLE)
        stop = self.pick(STOPS[kind])
        if stop == "restart" and "agentctl" in hit and "--restart=auto" in self.flags:
            stop = "SIGTERM"  # Two restarts might follow each other, or count as one.
        signals.append((self.moment(), "backend", stop))
        return signals + self.aftershocks(stop)

    def aftershocks(self, stop):
        if stop == "SIGKILL":
            others = self.pick({(): 3, ("agentctl",): 3, ("agentctl", "agents"): 1, ("agent",): 1})
            return [(0, target, "SIGKILL") for target in others]
        if not self.chance(0.45):
            return []
        shocks = {("backend", how): 4 for how in ("SIGTERM", "SIGINT", "SIGKILL")}
        shocks |= {("agents", "SIGKILL"): 3} if stop == "restart" else MISHAPS
        return [(self.moment(), *self.pick(shocks))]


def _restarts(act):
    """Whether the daemon outlives this act."""
    stops = {how for _, target, how in act.signals if target == "backend"}
    return act.kind == "daemon" and stops <= {"restart", "SIGSTOP"}
