"""`python -m tests.chaos`: seeded rounds of random stops, each judged against the five promises."""

import argparse
import itertools
import json
import math
import os
import subprocess
import sys
import tempfile
import time
import traceback
from collections import Counter
from concurrent.futures import FIRST_COMPLETED, ProcessPoolExecutor, wait
from pathlib import Path

from tests.chaos.meter import Meter
from tests.chaos.plan import FEATURES, STEPS, make_plan
from tests.chaos.round import run_round

ROOT = Path(__file__).parents[2]
BATCH = 50


def attempt(plan):
    """A round that cannot be played counts as failed, and the others go on."""
    folder = Path(tempfile.mkdtemp(prefix=f"chaos-{plan.seed}-")).resolve()
    try:
        found, covered, late = (_in_a_lab if plan.machines else run_round)(plan, folder)
    except Exception:
        found, covered, late = [f"not played: {traceback.format_exc()}"], {}, 0
    report = "\n  ".join([f"seed {plan.seed} FAILED, kept in {folder}", *found]) if found else None
    return report, Counter(covered), late


def _in_a_lab(plan, folder):
    """Each round has a lab of its own, so it may leave a host dead."""
    command = [sys.executable, "-m", "tests.chaos.round", str(plan.seed), folder]
    return json.loads(subprocess.check_output([ROOT / "tests/cluster/lab.sh", *command], cwd=ROOT))


def results(plans, jobs):
    """As they come. A plan is taken only when its round can start."""
    with ProcessPoolExecutor(jobs) as pool:
        running = set()
        while True:
            running |= {
                pool.submit(attempt, p) for p in itertools.islice(plans, jobs - len(running))
            }
            if not running:
                return
            done, running = wait(running, return_when=FIRST_COMPLETED)
            yield from (each.result() for each in done)


def parse_options():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    add = parser.add_argument
    add("--rounds", type=int, default=100, help="default: 100")
    add("--seed", type=int, default=1, help="the first round's; default: 1")
    add("--jobs", type=int, default=1, help="rounds at a time; default: 1")
    add("--minutes", type=float, default=math.inf, help="start no round after so long")
    add("--most-mib", type=int, default=8000, help="end the run above this; default: 8000")
    add("--most-processes", type=int, default=1000, help="the same; default: 1000")
    add("--drawing", choices=FEATURES, help="skip the seeds whose plans do not draw this")
    where = parser.add_mutually_exclusive_group()
    where.add_argument("--lab", action="store_true", help="over ssh and Slurm; it needs root")
    where.add_argument(
        "--each-step",
        action="store_true",
        help=f"any {len(STEPS)} seeds in a row kill a daemon at successive steps of a handover",
    )
    options = parser.parse_args()
    if min(options.rounds, options.jobs) < 1 or not options.minutes > 0:
        parser.error("--rounds, --jobs and --minutes must be above 0")
    return options


def main():
    options, began = parse_options(), time.monotonic()
    played, failed, covered, slowest = 0, 0, Counter(), 0

    def goes_on(_):
        return time.monotonic() - began < 60 * options.minutes

    plans = (make_plan(n, options.each_step, options.lab) for n in itertools.count(options.seed))
    plans = (plan for plan in plans if options.drawing in (None, *plan.features))
    plans = itertools.takewhile(goes_on, itertools.islice(plans, options.rounds))
    meter = Meter(options.most_mib, options.most_processes)
    for first in plans:
        batch = itertools.chain([first], itertools.islice(plans, BATCH - 1))
        for report, coverage, late in results(batch, options.jobs):
            played, failed = played + 1, failed + bool(report)
            covered += coverage
            slowest = max(slowest, late)
            if report:
                print(report, flush=True)
        so_far = f"{played} rounds, {failed} failed, {time.monotonic() - began:.0f} s"
        print(f"{so_far}; {meter.report()}", flush=True)
    for what, count in sorted(covered.items()):
        print(f"{count:9,}  {what}")
    cpu = sum(os.times()[:4]) / max(played, 1)
    print(f"The slowest shutdown ended {slowest:.2f} s after its grace.")
    print(f"{time.monotonic() - began:.0f} s in all; {cpu:.1f} s of CPU a round.")
    print(f"{played} rounds from seed {options.seed}: {failed} with a violation.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
