"""`python -m tests.chaos.planted`: the checker must find faults planted in a copy of the tree."""

import argparse
import os
import shutil
import subprocess
import sys
import tempfile
from dataclasses import dataclass
from pathlib import Path

from tests.chaos.plan import make_plan

ROOT = Path(__file__).parents[2]
MOST_ROUNDS = 30


@dataclass
class Fault:
    feature: str  # Only the plans that draw it are played.
    seed: int  # The first to try. Its plan is likely to show the fault.
    caught_by: str  # The part of the checker that must object.
    file: str
    right: str
    wrong: str

    @property
    def needs_lab(self):
        return self.feature in ("cut", "dead host")


def _spool_fault(seed, deed):
    """After a gap. The frames' numbers stay in order, so the product itself notices nothing."""
    place = "    def unacknowledged("
    resume = f"""    def resume(self, after, plain=resume):
        plain(self, after)
        if self._unsent and all(b"message.chunk" in each for each in self._unsent[0].split(b"\\n")):
            self._unsent.{deed}
"""
    return Fault("gaps", seed, "whole", "agentctl/spool.py", place, resume + place)


FAULTS = {
    "lost-frame": _spool_fault(5969, "popleft()"),
    "doubled-frame": _spool_fault(5969, "appendleft(self._unsent[0])"),
    "early-retry": Fault(
        "retries",
        915,
        "chains",
        "backend/steps.py",
        right="seconds = retry.at - self._boot.options.wall_clock()",
        wrong="seconds = 0",
    ),
    "failed-check-passes": Fault(
        "checks",
        63,
        "true",
        "session/turns.py",
        right="if check.exit_status == 0:",
        wrong="if check.exit_status is not None:",
    ),
    "check-leaves-children": Fault(
        "checks",
        63,
        "clean",
        "support/processes.py",
        right="await sweep(self.tag, known, self.identity, patience)",
        wrong="pass",
    ),
    "turn-starts-at-cap": Fault(
        "caps",
        341,
        "chains",
        "session/caps.py",
        right="cap.limit <= (cap.used or 0)",
        wrong="cap.limit < (cap.used or 0)",
    ),
    "rule-allows-anything": Fault(
        "rules",
        312,
        "meant",
        "permissions/policy.py",
        right="matching.allowance(rules, asked, place)",
        wrong="next(iter(session.settings.allow), None)",
    ),
    "message-is-dropped": Fault(
        "messages",
        427,
        "chains",
        "session/chains.py",
        right="(said := turn.feedback)",
        wrong="(said := None)",
    ),
    "withdrawal-cancels-all": Fault(
        "withdrawals",
        225,
        "meant",
        "session/transitions.py",
        right='withdrawn")\n    turns.interrupt(draft, turn, Reason.USER)',
        wrong='withdrawn")\n    cancel(draft)',
    ),
    "request-id-is-forgotten": Fault(
        "repeats",
        39,
        "meant",
        "backend/actions/turns.py",
        right="request.request_id or None\n    turn =",
        wrong="None\n    turn =",
    ),
    "retry-sends-prompt-again": Fault(
        "retries",
        427,
        "meant",
        "session/chains.py",
        right="elif turn.started and",
        wrong="elif False and",
    ),
    "removal-needs-no-force": Fault(
        "removals",
        292,
        "meant",
        "backend/actions/work.py",
        right="force=request.force,",
        wrong="force=True,",
    ),
    "answers-are-left-behind": Fault(
        "retries",
        741,
        "resumable",
        "session/reports.py",
        right="state.depends_on_agent and draft.conversation.is_empty:",
        wrong="state.depends_on_agent:",
    ),
    "unsent-prompt-is-dropped": Fault(
        "unfinished",
        3702,
        "finished",
        "session/unfinished.py",
        right="or not turn.is_unfinished)",
        wrong="or not (turn.is_unfinished and turn.started))",
    ),
    "queue-passes-the-check": Fault(
        "unfinished",
        3691,
        "chains",
        "session/chains.py",
        right="if end.leaves_work_undone and is_own_trouble:",
        wrong="if end.outcome in BROKEN_OFF and is_own_trouble:",
    ),
    "old-verdict-counts": Fault(
        "merges",
        3,
        "merged",
        "session/merges.py",
        right="work.verdict_on(state.record, plan.tree)",
        wrong="state.record.work.checked",
    ),
    "merged-twice": Fault(
        "merges",
        3,
        "merged",
        "workspace/merging.py",
        right="has_work = bool(changes) or keeps_commits",
        wrong="has_work = True",
    ),
    "second-task-is-not-merged": Fault(
        "merges",
        3,
        "merged",
        "session/turns.py",
        right="and is_last and",
        wrong="and is_last and not draft.record.work.merged and",
    ),
    "sandbox-shows-the-home": Fault(
        "sandbox",
        9,
        "merged",
        "sandbox/policy.py",
        right="visible((*read, *box.readable), Access.READ)",
        wrong="visible((*read, *box.readable, box.our_home), Access.READ)",
    ),
    "broken-link-is-given-up": Fault(
        "cut",
        7,
        "true",
        "remote/host.py",
        right="self.failed_dials and runtime.silent_beats >= runtime.lease",
        wrong="runtime.was_attached",
    ),
    "dead-host-is-a-shutdown": Fault(
        "dead host",
        65,
        "true",
        "remote/commands.py",
        right='Fault(stage=Stage.LOST, message=f"the machine {name} was lost: {problem}")',
        wrong="link.halted(MACHINE_SHUTDOWN)",
    ),
}


def planted(fault):
    """The text of its file."""
    text = (ROOT / "kandev_trio" / fault.file).read_text()
    if text.count(fault.right) != 1:
        sys.exit(f"{fault.file} has changed: it must have {fault.right!r} exactly once")
    return text.replace(fault.right, fault.wrong)


def hunt(fault, folder, first_seed):
    """Return the first seed whose round is objected to, and the checker's words."""
    for name in ("kandev_trio", "tests"):
        shutil.copytree(ROOT / name, folder / name)
    (folder / ".tools").symlink_to(ROOT / ".tools")
    (folder / "kandev_trio" / fault.file).write_text(planted(fault))
    command = ["tests/isolated.sh", sys.executable, "-m", "tests.chaos", "--rounds=1"]
    command += ["--lab"] * fault.needs_lab
    seeds = range(first_seed, first_seed + 100 * MOST_ROUNDS)
    seeds = [seed for seed in seeds if fault.feature in make_plan(seed, lab=fault.needs_lab).drawn]
    for seed in seeds[:MOST_ROUNDS]:
        env = os.environ | {"TMPDIR": str(folder)}
        done = subprocess.run(
            [*command, f"--seed={seed}"], cwd=folder, env=env, stdout=subprocess.PIPE, text=True
        )
        for line in done.stdout.splitlines():
            if line.startswith(f"  {fault.caught_by}: "):
                return f"seed {seed}, {line.strip()}"


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos.planted", description=__doc__)
    parser.add_argument("names", nargs="*", metavar="FAULT", help=", ".join(FAULTS))
    parser.add_argument("--lab", action="store_true", help="with no FAULT: those of machines")
    parser.add_argument("--seed", type=int, help="the first to try; default: each fault's own")
    options = parser.parse_args()
    if unknown := set(options.names) - set(FAULTS):
        parser.error(f"no such fault: {', '.join(sorted(unknown))}")
    missed = 0
    for name in options.names or [n for n, f in FAULTS.items() if f.needs_lab == options.lab]:
        with tempfile.TemporaryDirectory(prefix="planted-") as folder:
            caught = hunt(FAULTS[name], Path(folder), options.seed or FAULTS[name].seed)
        print(f"{name}: {caught or f'MISSED in {MOST_ROUNDS} rounds'}", flush=True)
        missed += not caught
    return missed


if __name__ == "__main__":
    sys.exit(main())
