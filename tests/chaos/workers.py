"""The workers: sessions that edit one repository, in worktrees or sandboxes, and merge into it.

They go through a plan's storms beside its other sessions, with random numbers of their own. A job
adds its own file, and perhaps one that fails the check, alone or together with another job's.
"""

import json
import random
import subprocess

FEATURES = ("worktrees", "merges", "sandbox")
_DEEDS = {"bad": 0.2, "left": 0.25, "right": 0.25, "shared": 0.4, "commit": 0.3}


def add_to(plan):
    dice = random.Random(f"{plan.seed}/workers")
    features = [each for each in FEATURES if dice.random() < (0.8 if plan.machines else 0.3)]
    plan.features += features
    if "worktrees" in features:
        for session in plan.sessions.values():
            session["settings"]["worktree"] = dice.random() < 0.7
    if not {"merges", "sandbox"} & set(features):
        return
    plan.target = dice.choice(("main", "main", "night"))  # Only `main` is checked out.
    for number in range(2 if "merges" in features else 1):
        settings = {"worktree": True, "into": plan.target, "auto_merge": dice.random() < 0.7}
        settings["squash"] = settings["auto_merge"] and dice.random() < 0.3
        if plan.machines and number:
            settings["machine"] = "ssh"  # Slurm's host has no room for another job.
        elif "sandbox" in features and (not number or dice.random() < 0.5):
            settings["sandbox"] = True
        plan.workers[f"w{number}"] = settings
    jobs = iter(range(1000, 2000))
    for number, act in enumerate(plan.acts):
        for name, settings in plan.workers.items():
            write = _calm_script if act is plan.acts[-1] else _stormy_script
            act.scripts[name] = [*write(dice, jobs, number, act.kind, settings)]


def _job(number, act, deeds, steps):
    steps = [("job", f"job-{number}:{'+'.join(deeds)}"), *steps]
    return "job", f"<{number}> {act} {json.dumps(steps)}"


def _stormy_script(dice, jobs, act, kind, settings):
    # In a sandbox even a child that hides from the sweep must go.
    child = "scrubbed-setsid-orphan" if settings.get("sandbox") else "setsid"
    if act and dice.random() < 0.7:
        yield from (("resume",), ("idle",), ("review",))
    for _ in range(dice.randint(1, 3)):
        number, deeds = next(jobs), [deed for deed in _DEEDS if dice.random() < _DEEDS[deed]]
        steps = dice.sample([("spawn", child), ("say", 20), ("drip", 5), ("end", "exit")], 1)
        yield _job(number, act, deeds, steps)
        if dice.random() < 0.3:
            yield from (("sleep", dice.uniform(0, 0.8)), dice.choice((("commit",), ("cancel",))))
        if dice.random() < 0.8:
            yield from (("idle",), ("review",))
        if kind == "daemon" and dice.random() < (0.2 if settings["auto_merge"] else 0.8):
            how = {"fix": dice.random() < 0.7, "squash": dice.random() < 0.3}
            for _ in range(dice.randint(1, 2)):
                yield from (("merge", how), ("sleep", dice.uniform(0, 0.3)))
                yield from [("commit",)] * (dice.random() < 0.3)
                yield from (("idle",), ("review",))
    yield ("idle",)


def _calm_script(dice, jobs, act, kind, settings):
    yield from (("idle",), ("review",), ("resume",), ("idle",), ("review",))
    yield from (_job(next(jobs), act, [], [("say", 3)]), ("idle",))
    if kind == "daemon":
        yield from (("merge", {"fix": True}), ("idle",))
    yield ("review",)


class Project:
    """The person's repository, which is the round's `work` folder."""

    def __init__(self, stage, target):
        self._stage, self._target = stage, target
        self._folder, self._commits = stage.folder / "work", 0
        (stage.folder / ".gitconfig").write_text("[user]\nname = worker\nemail = w@localhost\n")
        self._git("init", "--initial-branch=main")
        (self._folder / "shared").write_text("first\n")
        self._git("add", ".")
        self._git("commit", "--message=Begin")

    def commit(self):
        """As a person would, whatever else goes on there. Git may well refuse."""
        self._commits += 1
        name = f"person-{self._commits}"
        (self._folder / name).touch()
        self._git("add", name)
        made = self._git("commit", f"--message={name}", "--only", name)
        self._stage.note("commit", name=name, is_made=not made.returncode)

    def review(self, session, info):
        listing = self._git("ls-tree", "--name-only", self._target).stdout.split()
        self._stage.note("review", session=session, info=info, in_target=listing)

    def _git(self, *words):
        command, env = ["git", "-C", self._folder, *words], self._stage.env
        return subprocess.run(command, env=env, capture_output=True, text=True)
