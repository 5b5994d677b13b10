"""The goals, and the table and chart that set the figures beside them."""

from collections.abc import Callable
from dataclasses import dataclass
from statistics import median
from xml.sax.saxutils import escape

OURS = "kandev-trio"
# Work that is exactly linear measures 10 times, give or take the machine's noise.
NOISE = 1.3


@dataclass(frozen=True)
class Row:
    key: str
    title: str
    goal: str
    bound: Callable[[dict], float]  # From the peers' figures.
    at_least: bool = False


def _times_fastest(factor):
    return lambda peers: factor * max(peers.values())


def _times(factor, peer):
    return lambda peers: factor * peers[peer]


def _fixed(key, title, goal, limit):
    return Row(key, title, goal, lambda _: limit)


_LINEAR = (f"linear: at most {10 * NOISE:g}", 10 * NOISE)
_FLAT = (f"flat: at most {NOISE:g}", NOISE)
_PAUSE = ("at most 0.5", 0.5)
ROWS = (
    Row("chunks", "Message chunks a second", "2 x the fastest peer", _times_fastest(2), True),
    Row("tools", "Tool updates a second", "1.5 x the fastest peer", _times_fastest(1.5), True),
    Row(
        "latency",
        "Median latency of a chunk, ms",
        "at most 2.5 x Kandev agentctl",
        _times(2.5, "Kandev agentctl"),
    ),
    Row("warm", "Whole command on a warm session, ms", "no slower than acpx", _times(1, "acpx")),
    Row("cold", "Cold start to the first answer, ms", "a third of acpx", _times(1 / 3, "acpx")),
    _fixed("memory", "Memory with 50 sessions, MiB", "under 100", 100),
    _fixed("stall", "Extra memory for a stalled reader, MiB", "under 20", 20),
    _fixed("sigterm", "SIGTERM with 50 agents in mid-turn, s", "all stopped and gone in 1.5", 1.5),
    _fixed("cancel", "A cancel while ten sessions flood, ms", "within 250", 250),
    _fixed("health", "`/health` while ten sessions flood, ms", "within 250", 250),
    _fixed("scale events", "Ten times the events, time ratio", *_LINEAR),
    _fixed("scale sessions", "Ten times the sessions, time ratio", *_LINEAR),
    _fixed("history boot", "Boot with ten times the history, time ratio", *_FLAT),
    _fixed("history ls", "`ls` with ten times the history, time ratio", *_FLAT),
    _fixed("history turn", "A turn with ten times the history, time ratio", *_FLAT),
    _fixed("reload faults", "Chunks lost or doubled: 50 floods, 20 reloads", "none", 0),
    _fixed("reload extra", "A reload's pause with 50 agents, less a cold start, s", *_PAUSE),
    _fixed("reload flood extra", "The same while they flood, s", *_PAUSE),
    _fixed(
        "spool", "agentctl's growth in a gap, MiB an agent", "the spool's 8, and 30%", 8 * NOISE
    ),
)


def medians(samples, key):
    """`samples` maps a figure's key to each contender's list of rounds."""
    return {name: median(rounds) for name, rounds in samples.get(key, {}).items()}


def _worst_losses(samples, key):
    return {name: max(rounds) for name, rounds in samples.get(f"{key} lost", {}).items()}


def verdict(row, samples):
    peers = medians(samples, row.key)
    ours = peers[OURS]
    peers = {name: figure for name, figure in peers.items() if not name.startswith(OURS)}
    if _worst_losses(samples, row.key).get(OURS):
        return "**missed**"
    try:
        bound = row.bound(peers)
    except (KeyError, ValueError):
        return "peer not run"
    return "met" if (ours >= bound if row.at_least else ours <= bound) else "**missed**"


def _figure(number):
    return f"{number:,.0f}" if number >= 100 else f"{number:.3g}"


def table(samples):
    names = list(dict.fromkeys(name for figures in samples.values() for name in figures))
    lines = [["Measure", "Goal", "Result", *names], ["---"] * 3 + ["--:"] * len(names)]
    for row in (row for row in ROWS if row.key in samples):
        cells = {name: _figure(number) for name, number in medians(samples, row.key).items()}
        for name, lost in _worst_losses(samples, row.key).items():
            cells[name] += f" ({lost:,} lost)" if lost else ""
        lines.append([row.title, row.goal, verdict(row, samples), *map(cells.get, names)])
    return "\n".join(f"| {' | '.join(cell or '' for cell in line)} |" for line in lines)


def chart(samples):
    """Both throughputs, as bars on one scale."""
    rows = [row for row in ROWS if row.at_least]
    longest = max(number for row in rows for number in medians(samples, row.key).values())
    shapes, y = [], 8
    for row in rows:
        y += 24
        shapes.append(f'<text x="16" y="{y}" font-weight="bold">{row.title}</text>')
        losses = _worst_losses(samples, row.key)
        for name, number in sorted(medians(samples, row.key).items(), key=lambda bar: -bar[1]):
            y += 24
            width, colour = 390 * number / longest, "#0969da" if name == OURS else "#afb8c1"
            label = _figure(number) + (f" ({losses[name]:,} lost)" if losses[name] else "")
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
