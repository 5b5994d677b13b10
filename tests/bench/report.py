"""Sets the results side by side: a table of medians, a table of ratios, and a chart."""

from collections import defaultdict
from statistics import median
from xml.sax.saxutils import escape

OURS = "kandev-trio"
FAULTS = (" lost", " doubled")
TITLES = {
    "chunks": "Message chunks a second",
    "tools": "Tool updates a second",
    "latency": "Median latency of a chunk, ms",
    "import trio": '`python -c "import trio"`, ms',
    "ls": "`ls`, ms",
    "warm": "Whole command on a warm session, ms",
    "cold": "Cold start to the first answer, ms",
    "memory": "Memory with 50 sessions, MiB",
    "stall": "Extra memory for a stalled reader, MiB",
    "sigterm": "SIGTERM with 50 agents in mid-turn, s",
    "cancel": "A cancel while ten sessions flood, ms",
    "health": "`/health` while ten sessions flood, ms",
    "ls 500": "`ls` with 500 sessions, ms",
    "ls 5000": "`ls` with 5,000 sessions, ms",
    "list 500": "The console's list with 500 sessions, ms",
    "list 5000": "The console's list with 5,000 sessions, ms",
    "scale events": "Ten times the events, time ratio",
    "scale sessions": "Ten times the sessions, time ratio",
    "history boot": "Boot with ten times the history, time ratio",
    "history ls": "`ls` with ten times the history, time ratio",
    "history turn": "A turn with ten times the history, time ratio",
    "reload chunks": "Chunks sent in 50 floods, through 20 reloads",
    "reload faults": "Of those, lost or doubled",
    "reload pause": "A reload's pause with 50 agents, s",
    "reload flood pause": "The same while they flood, s",
    "spool": "agentctl's growth in a gap, MiB an agent",
}
LIBRARY = {
    "turn": "An empty turn",
    "tool": "A call of a plain tool",
    "async tool": "A call of an async tool",
    "answer": "A typed answer",
}
TITLES |= {
    f"{way} {what}": f"{title} through {way}, ms"
    for what, title in LIBRARY.items()
    for way in ("Trio", "aio", "sync")
}
FASTEST_PEER = object()
# A title, our figure, and the figure that divides it, with whose that is.
RATIOS = (
    ("`ls`, to `import trio`", "ls", "import trio", OURS),
    ("A warm `run`, to `import trio`", "warm", "import trio", OURS),
    ("A `run` that starts the daemon, to `import trio`", "cold", "import trio", OURS),
    ("Median latency, to Kandev agentctl's", "latency", "latency", "Kandev agentctl"),
    ("Tool updates a second, to the fastest peer's", "tools", "tools", FASTEST_PEER),
    ("Chunks a second, to the fastest peer's", "chunks", "chunks", FASTEST_PEER),
    ("`ls` with 5,000 sessions, to 500", "ls 5000", "ls 500", OURS),
    ("The console's list with 5,000 sessions, to 500", "list 5000", "list 500", OURS),
    *(
        (f"{title} through {way}, to Trio", f"{way} {what}", f"Trio {what}", OURS)
        for what, title in LIBRARY.items()
        for way in ("aio", "sync")
    ),
)


def _rounds(results, key):
    """For each contender that has this figure, its value by the round's number."""
    found = defaultdict(dict)
    for result in results:
        if key in result["figures"]:
            found[result["contender"]][result["round"]] = result["figures"][key]
    return found


def medians(results, key):
    return {name: median(rounds.values()) for name, rounds in _rounds(results, key).items()}


def _worst_faults(results, key, name):
    """What to put behind a figure, such as " (3 lost)"."""
    counts = {it: max(_rounds(results, key + it)[name].values(), default=0) for it in FAULTS}
    faults = ", ".join(f"{count:,}{fault}" for fault, count in counts.items() if count)
    return faults and f" ({faults})"


def _figure(number):
    return f"{number:,.0f}" if abs(number) >= 100 else f"{number:.3g}"


def _markdown(header, rows):
    lines = [header, ["---", *["--:"] * (len(header) - 1)], *rows]
    return "\n".join(f"| {' | '.join(line)} |" for line in lines)


def progress(result):
    figures = ", ".join(f"{key} {_figure(number)}" for key, number in result["figures"].items())
    shown = figures or f"{result['measure']} failed: {result['error']}"
    return f"round {result['round']}, {result['contender']}: {shown} ({result['seconds']} s)"


def table(results):
    names, rows = list(dict.fromkeys(result["contender"] for result in results)), []
    for key, title in TITLES.items():
        if cells := {name: _figure(number) for name, number in medians(results, key).items()}:
            cells = {name: it + _worst_faults(results, key, name) for name, it in cells.items()}
            rows.append([title, *(cells.get(name, "") for name in names)])
    return _markdown(["Measure", *names], rows)


def ratios(results):
    """Each is taken within one round, since the machine's speed drifts."""
    rows = []
    for title, key, divisor, whose in RATIOS:
        below = _rounds(results, divisor)
        if whose is FASTEST_PEER:
            peers = [name for name in below if not name.startswith(OURS)]
            whose = max(peers, key=medians(results, divisor).get, default=None)
        ours = _rounds(results, key)[OURS]
        if each := [ours[number] / below[whose][number] for number in ours.keys() & below[whose]]:
            rows.append([title, *(f"{pick(each):.2f}" for pick in (median, min, max))])
    return _markdown(["Ratio", "Median", "Lowest", "Highest"], rows)


def chart(results):
    """Both throughputs, as bars on one scale."""
    keys = ("chunks", "tools")
    longest = max(number for key in keys for number in medians(results, key).values())
    shapes, y = [], 8
    for key in keys:
        y += 24
        shapes.append(f'<text x="16" y="{y}" font-weight="bold">{TITLES[key]}</text>')
        for name, number in sorted(medians(results, key).items(), key=lambda bar: -bar[1]):
            y += 24
            width, colour = 390 * number / longest, "#0969da" if name == OURS else "#afb8c1"
            label = _figure(number) + _worst_faults(results, key, name)
            shapes += [
                f'<text x="136" y="{y}" text-anchor="end">{escape(name)}</text>',
                f'<rect x="144" y="{y - 13}" width="{width:.1f}" height="17" fill="{colour}"/>',
                f'<text x="{150 + width:.1f}" y="{y}">{label}</text>',
            ]
        y += 12
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="700" height="{y + 8}" role="img"'
            ' font-family="sans-serif" font-size="13" fill="#1f2328">',
            "<title>Events a second: kandev-trio and its peers</title>",
            '<rect width="100%" height="100%" fill="#fff"/>',
            *shapes,
            "</svg>\n",
        ]
    )
