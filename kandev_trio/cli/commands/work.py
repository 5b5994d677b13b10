"""The verbs for a worktree session's work: `diff` and `merge`."""

import os

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.render import describe, text
from kandev_trio.cli.render.screen import STDOUT, Screen, report
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.work import ChangedFile

_STYLES = {"+": "green", "-": "red", "@": "cyan", "d": "bold"}
_SHORT_ID = 12


async def diff(port: Port, screen: Screen, output_format: str, name: str, *, stat: bool) -> int:
    found = await port.call(r.DiffSession(session_id=name, patch=not stat))
    if output_format == "json":
        screen.write(text.json_line(found))
    elif not found.files:
        report(screen, output_format, found, "Nothing has changed.")
    elif stat:
        screen.write(_stat(found.files, screen.paint_out))
    else:
        screen.write(_for_terminal(found.patch, screen) if os.isatty(STDOUT) else found.patch)
    if found.warning:
        screen.tell(f"Warning: {found.warning}", "yellow")
    if found.truncated:
        screen.tell("The patch leaves out files that are too large for it; --stat lists them all.")
    return exits.FAILED if found.truncated else exits.DONE


async def merge(
    port: Port, screen: Screen, output_format: str, name: str, message: str | None, *, squash: bool
) -> int:
    env = r.sendable_environment(os.environ)
    session = await port.call(r.GetSession(session_id=name))
    done = await port.call(r.MergeSession(session_id=name, squash=squash, message=message, env=env))
    where = f"{done.into} in {done.checkout}"
    said = f"Nothing to merge: {where} has all the work of {name}."
    if done.commit:
        said = f"Merged {name} into {where}, which is now at {done.commit[:_SHORT_ID]}."
    report(screen, output_format, done, said)
    if done.warning:
        screen.tell(f"Warning: {done.warning}", "yellow")
    if done.commit and session.attention:
        screen.tell(f"Its work may be unfinished: {describe.attention(session)[0]}.", "yellow")
    return exits.DONE


def _for_terminal(patch: str, screen: Screen) -> str:
    lines = patch.removesuffix("\n").split("\n")
    return "".join(screen.paint_out(text.safe(x), _STYLES.get(x[:1])) + "\n" for x in lines)


def _stat(files: tuple[ChangedFile, ...], paint: text.Palette) -> str:
    rows = [
        [
            (file.status, None),
            ("binary", "dim") if file.added is None else (f"+{file.added}", "green"),
            ("" if file.removed is None else f"-{file.removed}", "red"),
            (text.safe(file.path).replace("\n", "\\n"), None),
        ]
        for file in files
    ]
    added, removed = sum(f.added or 0 for f in files), sum(f.removed or 0 for f in files)
    total = f"{len(files)} file{'s' * (len(files) > 1)} changed, +{added} -{removed}\n"
    return text.table(rows, paint) + total
