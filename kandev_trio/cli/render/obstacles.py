"""What `show` says when a session's sandbox is in its agent's way, with the line that allows it."""

import json
import os
import re
from collections.abc import Iterable, Iterator
from pathlib import Path

from kandev_trio.cli.render import advice
from kandev_trio.cli.render.text import Line
from kandev_trio.protocol.requests import Report

_PATH = re.compile(r"""(?<![\w.~/-])/[^\s'"`:,;()\u2018\u2019]+""")
_SESSIONS_HOME = re.compile(r".*?/sandboxes/s_\w+/home(?=/)")
_LOCAL_PORT = re.compile(r"(?:localhost|127\.0\.0\.1)\D{1,8}(\d{4,5})\b")
_MOST_SUGGESTED = 5


def blocked_hosts(report: Report) -> list[Line]:
    lines: list[Line] = []
    for blocked in report.blocked_hosts:
        if blocked.rule:
            how = ("run", "-s", report.session.name, "--allow", blocked.rule, "Try again")
            lines.append((f"{blocked.host}: {advice.command(*how)}", None))
        else:
            lines.append((blocked.message, None))
    return lines


def config_lines(output: Iterable[str], our_home: Path) -> list[Line]:
    """Guess from a failed command's output. The kernel tells only that command what it refused."""
    found = dict.fromkeys(each for line in output for each in _suggestions(line, our_home))
    values: dict[str, list[str]] = {}  # TOML takes each key only once.
    for key, value in list(found)[:_MOST_SUGGESTED]:
        values.setdefault(key, []).append(value)
    return [(f"{key} = [{', '.join(each)}]", None) for key, each in values.items()]


def _suggestions(line: str, our_home: Path) -> Iterator[tuple[str, str]]:
    said = line.lower()
    if "refused" in said or "failed to connect" in said:
        yield from (("ports", port) for port in _LOCAL_PORT.findall(line))
    for named in _PATH.findall(line):
        path = Path(_SESSIONS_HOME.sub(lambda _: str(Path.home()), named))
        if "read-only file system" in said:
            key, path = "write", path if os.path.exists(path) else path.parent  # noqa: PTH110
        elif "no such file" in said or "not found" in said:
            key = "read"
        else:
            continue
        is_ours = path.is_relative_to(our_home) or our_home.is_relative_to(path)
        is_visible = key == "read" and path.parts[1:2] in (("bin",), ("usr",), ("etc",))
        if os.path.exists(path) and not (is_ours or is_visible):  # noqa: PTH110
            yield key, json.dumps(str(path), ensure_ascii=False)
