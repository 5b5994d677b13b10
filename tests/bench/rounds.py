"""Runs the measures. `python -m tests.bench` starts this inside its namespaces."""

import argparse
import compileall
import json
import os
import platform
import socket
import sys
import threading
import time
import traceback
from pathlib import Path

from tests.bench import gaps, measures, report
from tests.bench.ours import Ours, at_commit
from tests.bench.peers import PEERS, TOOLS, Acpx, KandevAgentctl, SandboxAgent

# Each measure, and the peers to which it applies.
MEASURES = {
    "chunks": PEERS,
    "tools": PEERS,
    "latency": PEERS,
    "warm": (Acpx,),
    "cold": PEERS,
    "memory": (SandboxAgent, KandevAgentctl),
    "stall": PEERS,
    "sigterm": (),
    "busy": (),
    "scale": (),
    "sessions": (),
    "history": (),
    "library": (),
    "reload": (),
    "spool": (),
}
# These take minutes between them, and vary little or are medians themselves.
LONG = ("stall", "sessions", "history", "reload", "spool")
LONGEST_SECONDS = 300


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m tests.bench", description="Measure kandev-trio beside its peers."
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=MEASURES,
        metavar="MEASURE",
        help=f"some of: {', '.join(MEASURES)}",
    )
    parser.add_argument("--no-peers", action="store_true", help="install and run no peer")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument(
        "--results",
        type=Path,
        default=TOOLS / "bench.jsonl",
        metavar="FILE",
        help="gets a line for each result as it comes; default: .tools/bench.jsonl",
    )
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the throughputs as SVG")
    parser.add_argument("--against", metavar="COMMIT", help="measure that commit too")
    options = parser.parse_args()
    options.once = () if options.only else LONG
    options.only = options.only or list(MEASURES)
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if options.chart and not {"chunks", "tools"} <= set(options.only):
        parser.error("--chart needs the measures chunks and tools")
    return options


def plan(options, builds):
    """Each round's number, measure and contender, in order."""
    for number in range(options.rounds):
        for measure in options.only:
            if number == 0 or measure not in options.once:
                kinds = [*builds, *(() if options.no_peers else MEASURES[measure])]
                first = number % len(kinds)  # Nobody always goes first.
                yield from ((number + 1, measure, kind) for kind in kinds[first:] + kinds[:first])


def take(measure, kind):
    """One result: the figures, or why there are none."""
    began = time.monotonic()
    try:
        with kind() as contender:
            limit = threading.Timer(LONGEST_SECONDS, contender.kill)
            limit.start()
            try:
                figures = (getattr(measures, measure, None) or getattr(gaps, measure))(contender)
            finally:
                limit.cancel()
                if time.monotonic() - began >= LONGEST_SECONDS:
                    raise TimeoutError(f"it was stopped after {LONGEST_SECONDS} s")
        outcome = {"figures": figures}
    except Exception as error:  # The other measures are still worth having.
        traceback.print_exc()
        outcome = {"figures": {}, "error": repr(error)}
    return outcome | {"seconds": round(time.monotonic() - began, 1)}


def has_failed(result):
    """A peer's lost or doubled event is a figure, but one of ours is a broken promise."""
    faults = (count for key, count in result["figures"].items() if key.endswith(report.FAULTS))
    return "error" in result or (result["contender"] == Ours.name and any(faults))


def main():
    options = parse_options()
    if socket.if_nameindex() != [(1, "lo")]:
        sys.exit("Peers call out, so this needs a loopback-only namespace: python -m tests.bench")
    load, began, results = os.getloadavg()[0], time.monotonic(), []
    builds = [Ours, at_commit(options.against)] if options.against else [Ours]
    for build in builds:  # As an install would.
        compileall.compile_dir(Path(build.tree, "kandev_trio"), quiet=1)
    options.results.parent.mkdir(parents=True, exist_ok=True)
    with options.results.open("w") as file:
        for number, measure, kind in plan(options, builds):
            result = {"round": number, "measure": measure, "contender": kind.name}
            results.append(result := result | take(measure, kind))
            print(json.dumps(result), file=file, flush=True)
            print(report.progress(result), file=sys.stderr)
    print(report.table(results), report.ratios(results), sep="\n\n")
    once = f", and one round of {', '.join(options.once)}" if options.once else ""
    print(
        f"\nMedians of {options.rounds}{once}; faults are the worst round's. "
        f"{os.cpu_count()} cores, {platform.system()} {platform.machine()}, "
        f"Python {platform.python_version()}, load average {load:.1f} at the start. "
        f"It took {(time.monotonic() - began) / 60:.1f} minutes."
    )
    if options.chart:
        options.chart.write_text(report.chart(results))
    if failed := [report.progress(result) for result in results if has_failed(result)]:
        sys.exit(
            "\n".join(["These gave no figures, or kandev-trio lost or doubled something:", *failed])
        )


if __name__ == "__main__":
    main()
