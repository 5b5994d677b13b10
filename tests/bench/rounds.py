"""Runs the measures. `python -m tests.bench` starts this inside its namespaces."""

import argparse
import os
import platform
import socket
import sys
from pathlib import Path

from tests.bench import gaps, measures, report
from tests.bench.ours import Ours, at_commit
from tests.bench.peers import PEERS, Acpx, KandevAgentctl, SandboxAgent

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
    "history": (),
    "reload": (),
    "spool": (),
}


def parse_options():
    parser = argparse.ArgumentParser(
        prog="python -m tests.bench", description="Measure kandev-trio beside its peers."
    )
    parser.add_argument(
        "--only",
        nargs="+",
        choices=MEASURES,
        default=list(MEASURES),
        metavar="MEASURE",
        help=f"some of: {', '.join(MEASURES)}",
    )
    parser.add_argument("--no-peers", action="store_true", help="install and run no peer")
    parser.add_argument("--rounds", type=int, default=5, help="default: 5")
    parser.add_argument("--chart", type=Path, metavar="FILE", help="draw the throughputs as SVG")
    parser.add_argument("--against", metavar="COMMIT", help="measure that commit too")
    options = parser.parse_args()
    if options.rounds < 1:
        parser.error("--rounds must be 1 or more")
    if options.chart and not {"chunks", "tools"} <= set(options.only):
        parser.error("--chart needs the measures chunks and tools")
    return options


def main():
    options = parse_options()
    if socket.if_nameindex() != [(1, "lo")]:
        sys.exit("Peers call out, so this needs a loopback-only namespace: python -m tests.bench")
    load, samples = os.getloadavg()[0], {}
    builds = [Ours, at_commit(options.against)] if options.against else [Ours]
    for number in range(options.rounds):
        for measure in options.only:
            kinds = [*builds, *(() if options.no_peers else MEASURES[measure])]
            take = getattr(measures, measure, None) or getattr(gaps, measure)
            first = number % len(kinds)  # Nobody always goes first.
            for kind in kinds[first:] + kinds[:first]:
                with kind() as contender:
                    figures = take(contender)
                for key, figure in figures.items():
                    samples.setdefault(key, {}).setdefault(kind.name, []).append(figure)
                shown = ", ".join(f"{key} {figure:,.2f}" for key, figure in figures.items())
                print(f"round {number + 1}, {kind.name}: {shown}", file=sys.stderr)
    print(report.table(samples))
    print(
        f"\nMedians of {options.rounds}; losses are the worst round's. {os.cpu_count()} cores, "
        f"{platform.system()} {platform.machine()}, Python {platform.python_version()}, "
        f"load average {load:.1f} at the start."
    )
    if options.chart:
        options.chart.write_text(report.chart(samples))


if __name__ == "__main__":
    main()
