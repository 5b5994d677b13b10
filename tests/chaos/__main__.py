"""`python -m tests.chaos`: seeded rounds of random stops, each judged against the four promises."""

import argparse
import os
import shutil
import sys
import tempfile
import time
from collections import Counter
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

from tests.chaos.checker import violations
from tests.chaos.checker.evidence import SHUTDOWNS, Evidence
from tests.chaos.driver import play
from tests.chaos.plan import STEPS, make_plan


def run_round(seed, each_step):
    """Return the report of a failure, if any; what the round covered; and its slowest shutdown."""
    folder = Path(tempfile.mkdtemp(prefix=f"chaos-{seed}-")).resolve()
    try:
        play(make_plan(seed, each_step), folder)
        evidence = Evidence(folder)
        found = violations(evidence)
    except Exception as error:
        error.add_note(f"in the round with seed {seed}, kept in {folder}")
        raise
    lines = [f"  {promise}: {text}" for promise, text in found]
    if not found:
        shutil.rmtree(folder)
    report = "\n".join([f"seed {seed} FAILED, kept in {folder}", *lines]) if found else None
    return report, _coverage(evidence), _past_grace(evidence)


def _coverage(evidence):
    covered = Counter(f"turns {turn.outcome} ({turn.reason})" for turn in evidence.turns)
    for blow in evidence.noted("blow"):
        kind = evidence.noted("spawn", run=blow["run"])[0]["kind"]
        target = kind if blow["target"] == "backend" else blow["target"]
        covered[f"blows to {target}: {blow['how']}"] += 1
    for gap in evidence.noted("gap"):
        covered[f"gaps: {gap['how']}, then {gap['then']}"] += 1
        if gap["cut"]:
            covered[f"kills in a handover: {gap['cut'][0]}, {gap.get('killed')}"] += 1
    for turn in evidence.turns:
        covered[f"turns across a gap: {turn.outcome}"] += bool(
            turn.number and evidence.gaps_in(turn)
        )
    children = {
        process["pid"]
        for census in evidence.noted("census")
        for process in census["processes"]
        if process["role"] == "child"
    }
    covered["agents' children seen alive"] = len(children)
    covered["events stored"] = sum(map(len, evidence.journals.values()))
    return covered


def _past_grace(evidence):
    """Reported and not judged: on a busy machine, time says little about the product."""
    longest = 0
    for note in evidence.noted("exit", status=0):
        blows = evidence.noted("blow", run=note["run"], target="backend")
        stops = [blow["at"] for blow in blows if blow["how"] in (*SHUTDOWNS, "SIGCONT")]
        longest = max(longest, note["at"] - max(stops) - evidence.plan["grace"])
    return longest


def main():
    parser = argparse.ArgumentParser(prog="python -m tests.chaos", description=__doc__)
    parser.add_argument("--rounds", type=int, default=100, help="default: 100")
    parser.add_argument("--seed", type=int, default=1, help="the first round's; default: 1")
    parser.add_argument("--jobs", type=int, default=1, help="rounds at a time; default: 1")
    parser.add_argument(
        "--each-step",
        action="store_true",
        help=f"any {len(STEPS)} seeds in a row kill a daemon at successive steps of a handover",
    )
    options = parser.parse_args()
    if min(options.rounds, options.jobs) < 1:
        parser.error("--rounds and --jobs must be 1 or more")
    seeds = range(options.seed, options.seed + options.rounds)
    began, failed, covered, slowest = time.monotonic(), 0, Counter(), 0
    with ProcessPoolExecutor(options.jobs) as pool:
        results = pool.map(partial(run_round, each_step=options.each_step), seeds)
        for done, (report, coverage, late) in enumerate(results, 1):
            failed += report is not None
            covered += coverage
            slowest = max(slowest, late)
            if report:
                print(report, flush=True)
            if done % 25 == 0:
                print(f"{done} rounds, {failed} failed", flush=True)
    for what, count in sorted(covered.items()):
        print(f"{count:9,}  {what}")
    cpu = sum(os.times()[:4]) / len(seeds)
    print(f"The slowest shutdown ended {slowest:.2f} s after its grace.")
    print(f"{time.monotonic() - began:.0f} s in all; {cpu:.1f} s of CPU a round.")
    print(f"{len(seeds)} rounds from seed {seeds[0]}: {failed} with a violation.")
    return 1 if failed else 0


if __name__ == "__main__":
    sys.exit(main())
