"""What a seed means. The plan is fixed by the seed; how the processes interleave is not.

A round is one or two stormy acts and a calm one. In each, the supervisor is brought up, every
session follows its script, and after a while the blows fall. A blow is `(delay, target, how)`.
Before the blows, a daemon may go through some gaps, which its turns must outlive.
"""

import json
import random
from dataclasses import dataclass, field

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
    blows: list = field(default_factory=list)
    false_start: tuple | None = None  # A supervisor that is stopped while it boots comes first.
    gaps: list = field(default_factory=list)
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


def make_plan(seed, each_step=False):
    return _Planner(seed, STEPS[seed % len(STEPS)] if each_step else None).plan()


class _Planner(random.Random):
    def __init__(self, seed, step):
        super().__init__(seed)
        self.number = seed
        self.only_step = step
        self.prompts = 0
        self.config = {}
        self.flags = []
        self.has_gaps = False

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
        sessions = {f"s{n}": self.session() for n in range(self.randint(2, 4))}
        acts, still_runs = [], False
        for make in [self.storm] * self.pick({1: 6, 2: 1}) + [self.calm]:
            act = make(len(acts), sessions, "daemon" if still_runs else None)
            act.hasty = self.chance(0.4)
            if acts and not still_runs and self.chance(0.08):
                act.false_start = (self.uniform(0.1, 0.8), self.choice(("SIGTERM", "SIGKILL")))
            acts.append(act)
            still_runs = _restarts(act)
        grace = self.choice((0, 0.2, 0.5, 0.5, 1))
        return Plan(self.number, grace, self.flags, self.config, sessions, acts)

    def session(self):
        traits = [trait for trait, share in TRAITS.items() if self.chance(share)]
        reaction = self.pick({"cancelled": 3, "end_turn": 1, "error": 2, "exit": 1})
        policy = self.pick({"ask": 4, "allow": 1, "deny": 1})
        return {"traits": [*traits, f"on-cancel:{reaction}"], "permissions": policy}

    def storm(self, act, sessions, kind):
        is_running, step = bool(kind), not act and self.only_step
        kind = "daemon" if step else kind or self.pick({"daemon": 3, "host": 1})
        self.has_gaps = step or (kind == "daemon" and self.chance(0.8))
        scripts = {name: self.script(act) for name in sessions}
        readers = [
            (self.choice(list(sessions)), self.choice((0, 0.01, 0.1, 3600)))
            for _ in range(self.randint(0, 2))
        ]
        storm = Act(kind, scripts, readers, self.blows(kind))
        if step:
            how, side, count = step
            storm.gaps = [Gap(self.randint(1, 8), how, "attach", (side, "steps", count), None, 0)]
            storm.lease = LONG_LEASE
        elif self.has_gaps:
            self.add_gaps(storm, may_keep=not is_running and self.chance(0.85))
        return storm

    def add_gaps(self, act, may_keep):
        """From the last to the first, since a daemon's lease must suit the gap that ends it."""
        stops = {how for _, target, how in act.blows if target == "backend"}
        lease = LONG_LEASE if may_keep and stops == {"SIGINT"} else 0
        for _ in range(self.randint(1, 3)):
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

    def calm(self, act, sessions, kind):
        scripts = {}
        for name in sessions:
            resume = [("resume",), ("idle",)] if self.chance(0.6) else []
            scripts[name] = [("idle",), *resume, ("last", self.prompt(act, [("say", 3)]))]
        # A host is the cheaper of the two.
        kind = kind or self.pick(
            {"daemon": 3 if "--resume-stopped" in self.flags else 0.3, "host": 1}
        )
        return Act(kind, scripts, blows=[SETTLE, (0, "backend", "SIGTERM")])

    def prompt(self, act, steps):
        self.prompts += 1
        return f"<{self.prompts}> {act} {json.dumps(steps)}"

    def script(self, act):
        """It waits only for turns that must end, so a wait that lasts is a violation."""
        script = [("resume",)] if act and self.chance(0.5) else []
        blocked = False
        for _ in range(self.randint(1, 5)):
            steps = [self.step() for _ in range(self.randint(0, 4))]
            ending = self.pick(ENDINGS)
            timeout = self.uniform(0.01, 0.2) if self.chance(0.1) else None
            if ending == "hang":
                steps += [("ask", "ignore")] * self.chance(0.4) + [("hang", None)]
                if "max_running_turns" in self.config:  # It would hold up other sessions.
                    timeout = self.uniform(0.05, 0.5)
                blocked |= timeout is None
            else:
                steps.append(("end", ending))
            script += [("prompt", self.prompt(act, steps), timeout), ("sleep", self.moment())]
            if self.chance(0.2):
                script += [("sleep", self.moment()), ("cancel",)]
                blocked = False
            if not blocked and self.chance(0.4):
                script += [("idle",)] + [("resume",)] * self.chance(0.3)
                blocked = script[-1] == ("resume",)  # It may send an unsent `hang` again.
        return script if blocked else [*script, ("idle",)]

    def step(self):
        if self.has_gaps and self.chance(0.35):
            return self.choice((("nap", 150), ("nap", 150), ("drip", self.randint(50, 120))))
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

    def blows(self, kind):
        # By progress as well as by the clock, or a slow machine would only ever stop in a start.
        progress = (0, "progress", self.randint(1, 20))
        clock = (self.uniform(0, 0.4), "progress", 0)
        blows = [self.pick({SETTLE: 2, progress: 6, clock: 2})]
        hit = {}
        for _ in range(self.pick({0: 4, 1: 4, 2: 2})):
            target, how = self.pick(MISHAPS)
            if target in hit:
                continue
            hit[target] = how
            blows.append((self.moment(), target, how))
            frozen = "SIGSTOP" in (hit.get("agent"), hit.get("agentctl"))
            # A frozen agentctl is given up only after 15 s, so few rounds wait for that.
            if target == "agentctl" and self.chance(0.1 if how == "SIGSTOP" else 0.6):
                blows.append(OUTAGE)
                if kind == "daemon" and "--restart=auto" in self.flags:
                    return blows
            elif not frozen and self.chance(0.3):
                blows.append(SETTLE)
        stop = self.pick(STOPS[kind])
        if stop == "restart" and "agentctl" in hit and "--restart=auto" in self.flags:
            stop = "SIGTERM"  # Two restarts might follow each other, or count as one.
        blows.append((self.moment(), "backend", stop))
        return blows + self.aftershocks(stop)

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
    stops = {how for _, target, how in act.blows if target == "backend"}
    return act.kind == "daemon" and stops <= {"restart", "SIGSTOP"}
