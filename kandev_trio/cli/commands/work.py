"""The verbs for a worktree session's work: `diff` and `merge`."""

import os

import click

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.options import format_option, session_argument
from kandev_trio.cli.render import describe, text
from kandev_trio.cli.render.screen import STDOUT, Screen
from kandev_trio.cli.runner import client_verb
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.work import ChangedFile

_STYLES = describe.DIFF_STYLES | {"d": "bold"}  # A file begins with `diff --git`.
_SHORT_ID = 12


@client_verb
@session_argument
@click.option("--stat", is_flag=True, help="List only the files, with their line counts.")
@format_option
async def diff(port: Port, screen: Screen, session: str, stat: bool) -> int:
    found = await port.call(r.DiffSession(session_id=session, patch=not stat))
    if screen.format == "json":
        screen.json(found)
    elif not found.files:
        screen.report(found, "Nothing has changed.")
    elif stat:
        screen.write(_stat(found.files, screen.paint_out))
    else:
        screen.write(_for_terminal(found.patch, screen) if os.isatty(STDOUT) else found.patch)
    if found.warning:
        screen.warn(found.warning)
    if found.truncated:
        screen.tell("The patch leaves out files that are too large for it; --stat lists them all.")
    return exits.FAILED if found.truncated else exits.DONE


@client_verb
@session_argument
@click.option("--squash", is_flag=True, help="Put all the work into one commit.")
@click.option("-m", "--message", metavar="TEXT", help="The commit message.")
@format_option
async def merge(port: Port, screen: Screen, session: str, squash: bool, message: str | None) -> int:
    env = r.sendable_environment(os.environ)
    before = await port.call(r.GetSession(session_id=session))
    done = await port.call(
        r.MergeSession(session_id=session, squash=squash, message=message, env=env)
    )
    where = f"{done.into} in {done.checkout}"
    said = f"Nothing to merge: {where} has all the work of {session}."
    if done.commit:
        said = f"Merged {session} into {where}, which is now at {done.commit[:_SHORT_ID]}."
    screen.report(done, said)
    if done.warning:
        screen.warn(done.warning)
    if done.commit and before.attention:
        screen.tell(f"Its work may be unfinished: {describe.attention(before)[0]}.", "yellow")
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
    total = f"{text.counted(len(files), 'file')} changed, +{added} -{removed}\n"
    return text.table(rows, paint) + total
