"""Dumps of the homes that releases have made, and the way from a dump back to a home.

A dump is a folder with three files. `state.sql` is the store, `files.json` has the agents'
conversations and the worktrees' files, and `shown.json` is what that release showed of the home.
Whatever depends on the computer is a placeholder. `make.py` writes them; never make one again.
"""

import json
import os
import sqlite3
import subprocess
import sys
import tarfile
from contextlib import closing
from io import BytesIO
from pathlib import Path

import kandev_trio.testing
from kandev_trio.testing import ScriptedAgent
from tests.harness import COMMAND, ROOT, git

DUMPS = Path(__file__).parent
ANY_TIME = "@WHEN_OPENED@"
"""Stands for the times at which a boot closed what the dump has open."""


class Release:
    """The package and the examples of an earlier commit, unpacked from git."""

    def __init__(self, commit, folder):
        """Raises CalledProcessError if this clone lacks the commit, or OSError without git."""
        command = ["git", "-C", ROOT, "archive", commit, "kandev_trio", "examples"]
        archive = subprocess.run(command, capture_output=True, check=True).stdout
        with tarfile.open(fileobj=BytesIO(archive)) as files:
            files.extractall(folder, filter="data")
        self.folder = folder
        self.command = folder / "kandev-trio"
        main = "from kandev_trio.cli.main import main; main()"
        script = f'#!/bin/sh\nPYTHONPATH="{folder}" exec "{sys.executable}" -P -c "{main}" "$@"\n'
        self.command.write_text(script)
        self.command.chmod(0o755)


def placeholders(world):
    """Each placeholder's text in this world."""
    return {
        "@WORLD@": str(world.folder),
        "@AGENT@": str(Path(kandev_trio.testing.__file__).with_name("agent.py")),
        "@PYTHON@": sys.executable,
    }


def agent_named(world, name, **script):
    """Give the agent in the folder of this name a script. It keeps its conversations."""
    return ScriptedAgent(world.folder / "agents" / name, **script)


def configure(world, program=COMMAND):
    """Write a `config.toml` with the machine `far`, which is this one under another `HOME`."""
    (far := world.folder / "far").mkdir(exist_ok=True)
    door = ["sh", "-c", 'exec env HOME="$0" "$@"', str(far)]
    link = install_on_machine(world, program)
    world.configure(f"[machines.far]\ncommand = {json.dumps(door)}\nprogram = '{link}'\n")


def install_on_machine(world, program):
    """Make this the machine's kandev-trio, at the one path that is returned."""
    link = world.folder / "far" / "kandev-trio"
    link.unlink(missing_ok=True)
    link.symlink_to(program)
    return link


def make_repository(world):
    """Make the work folder a repository, whose one commit has the same id every time."""
    git(world.work, "init", "-b", "main", "--object-format=sha1")
    git(world.work, "config", "user.name", "Test")
    git(world.work, "config", "user.email", "test@example.com")
    dates = dict.fromkeys(("GIT_AUTHOR_DATE", "GIT_COMMITTER_DATE"), "2026-01-01T00:00:00Z")
    commit = ["git", "-C", world.work, "commit", "--quiet", "--allow-empty", "-m", "Begin"]
    subprocess.run(commit, check=True, env=os.environ | dates)


def read(world, dump, name):
    """The text of one of a dump's files, with its placeholders filled in."""
    text = (DUMPS / dump / name).read_text()
    for placeholder, filling in placeholders(world).items():
        text = text.replace(placeholder, filling)
    return text


def restore(world, dump):
    """Make the world as the release left it, and return what that showed of each session."""
    configure(world)
    make_repository(world)
    with closing(sqlite3.connect(world.home / "state.db")) as database:
        database.executescript(read(world, dump, "state.sql"))
        database.execute("PRAGMA journal_mode = WAL")
    files = json.loads(read(world, dump, "files.json"))
    for path, branch in files["worktrees"].items():
        git(world.work, "worktree", "add", "-b", branch, world.folder / path)
    for path, text in files["texts"].items():
        (world.folder / path).parent.mkdir(parents=True, exist_ok=True)
        (world.folder / path).write_text(text)
    return json.loads(read(world, dump, "shown.json"))


async def show(world, daemon):
    """All that a daemon tells of each session, by name: its record, its turns and its events."""
    shown = {}
    for session_id, name in _sessions(world.home):
        report = await daemon.act("session.report", session_id=session_id)
        events = []
        async with daemon.ws() as socket:
            await socket.ask("session.subscribe", session_id=session_id)
            while len(events) < report["session"]["last_seq"]:
                events += (await socket.notification("session.events"))["events"]
        shown[name] = report | {"events": events}
    return shown


def _sessions(home):
    """Ids and names from the store, since releases differ in how they list archived sessions."""
    sql = "SELECT id, json_extract(CAST(record AS TEXT), '$.name') FROM sessions ORDER BY key"
    with closing(sqlite3.connect(f"{home.as_uri()}/state.db?mode=ro", uri=True)) as database:
        return database.execute(sql).fetchall()
