"""Run a release with scripted agents, kill it, and dump its home.

    tests/isolated.sh .venv/bin/python -m tests.formats.make DUMP COMMIT

`SCENARIOS` says what happens in each dump. For a new format, add a scenario that also uses whatever
that release has gained, and give `test_homes.py` its name.
"""

import json
import os
import re
import signal
import sqlite3
import sys
import tempfile
from contextlib import closing
from datetime import UTC, datetime
from pathlib import Path

import trio

from tests.formats import homes
from tests.harness import Daemon, World, eventually, git, of_type

ATTACHMENTS = [
    {"uri": "file:///notes.txt", "media_type": "text/plain", "data": "Some n\u00f6tes\0"},
    {"uri": "file:///dot.png", "media_type": "image/png", "data": "iVBORw0KGgo="},
]
MCP_SERVERS = {"docs": {"command": "true", "args": ["--quiet"], "env": {"KEY": "made-up"}}}
SCHEMA = {"type": "object", "required": ["ok"]}
# Comparing a long row of `a`s with this takes until the limit on CPU time.
SLOW_SCHEMA = {"type": "string", "pattern": "^(a+)+$"}
CENTURY = 100 * 365 * 24 * 3600


def update(kind, /, **fields):
    return f"/update {json.dumps({'sessionUpdate': kind, **fields})}"


def spend(total):
    """A script that uses 30 tokens, and brings the agent's running total of cost to this."""
    cost = update("usage_update", used=1, size=9, cost={"amount": total, "currency": "USD"})
    usage = {"inputTokens": 10, "outputTokens": 20, "totalTokens": 30}
    return f"{cost}\n/say Spent\n/result {json.dumps({'stopReason': 'end_turn', 'usage': usage})}"


class User:
    """Uses a release through its HTTP API. Each session has an agent of its own name."""

    def __init__(self, world, release):
        self.world, self.release = world, release
        self.gate = world.folder / "gate"

    async def serve(self, *flags):
        running = self.world.spawn(self.release.command, "serve", *flags)
        await running.prints("serving")
        self.daemon = Daemon(self.world.home, running)

    async def act(self, action, name, **fields):
        return await self.daemon.act(action, session_id=name, **fields)

    async def create(self, name, replies=None, on=None, **fields):
        agent = homes.agent_named(self.world, name, replies=replies, on=on)
        fields = {"cwd": str(self.world.work), "command": agent.command} | fields
        await self.daemon.act("session.create", name=name, **fields)

    async def send(self, name, prompt, **fields):
        await self.act("session.prompt", name, prompt=prompt, **fields)

    async def run(self, name, prompt, **fields):
        await self.send(name, prompt, **fields)
        await self.act("session.wait", name)

    async def sees(self, name, kind, count=1):
        await eventually(lambda: len(of_type(self.world.stored(name), kind)) >= count)
        return of_type(self.world.stored(name), kind)[count - 1]

    def query(self, sql):
        uri = f"{self.world.home.as_uri()}/state.db?mode=ro"
        with closing(sqlite3.connect(uri, uri=True)) as database:
            return database.execute(sql).fetchall()


async def use_format_1(user, **later_settings):
    await user.serve()
    settings = {"permissions": "allow", "model": "large", "mode": "plan"} | later_settings
    await user.create("settings", mcp_servers=MCP_SERVERS, **settings)
    await user.run("settings", spend(0.25))
    await user.create("worktree", worktree=True, permissions="allow")
    await user.run("worktree", "/ask make\n/touch made\n/say Made")
    await user.create("failed")
    await user.run("failed", "/error -32000 Log in")
    await user.create("cancelled")
    await user.run("cancelled", "/hang", timeout=0.1)
    await user.create("stopped")
    await user.send("stopped", "/say Begun\n/hang")
    await user.send("stopped", "/say Queued", attachments=ATTACHMENTS, timeout=600)
    await user.sees("stopped", "message.chunk")
    await user.daemon.stop()

    await user.serve()
    await user.create("starting", on={"session/new": "/touch ../is-starting\n/hang"})
    await user.send("starting", "/say Started")
    await eventually((user.world.folder / "is-starting").exists)
    await user.create("prompted")
    call = update("tool_call", toolCallId="open", title="Read", kind="read", status="in_progress")
    await user.send("prompted", f"{call}\n/ask make")
    await user.send("prompted", "/say Queued")
    await user.sees("prompted", "permission.requested")
    await user.create("asking-at-rest")
    await user.run("asking-at-rest", "/end\n/sleep 0.5\n/ask make")
    await user.sees("asking-at-rest", "permission.requested")


async def use_format_1_and_then_2(user):
    """Release 2 closes what release 1 left open, and prompts one session. It rewrites no more."""
    homes.restore(user.world, "1")
    homes.agent_named(user.world, "worktree")
    await user.serve()
    await user.run("worktree", "/say Again")


async def use_format_2(user):
    homes.configure(user.world, user.release.command)
    homes.make_repository(user.world)
    await use_format_1(
        user,
        instructions="Be brief.",
        retry_for=3600,
        max_cost=5,
        max_tokens=1000,
        allow=["shell(make *)"],
        deny=["edit(.env)"],
        created_by="a test",
    )
    gate_is_open, wait_at_gate = f"test -e {user.gate}", f"test -e {user.gate} || sleep 999"
    await user.create("unprompted", agent_options={"effort": "high"})
    await user.create("archived", worktree=True)
    await user.run("archived", "/say Done", until="true", request_id="once")
    await user.act("session.archive", "archived")
    await user.create("removed")
    await user.run("removed", "/say Done")
    await user.act("session.remove", "removed")
    await user.create("capped", max_cost=0.1)
    await user.run("capped", spend(0.25))
    await user.run("capped", "/say Over")
    await user.create("machine", machine="far")
    await user.run("machine", "/say There")
    await user.create("machine-worktree", machine="far", worktree=True)
    await user.run("machine-worktree", "/touch fetched\n/say There")

    await user.create("feedback", replies={"Use tox": "/say Right\n/hang"})
    await user.send("feedback", "/ask make", until="true")
    asked = await user.sees("feedback", "permission.requested")
    answer = {"permission_id": asked["permission_id"], "option_id": "reject", "message": "Use tox"}
    await user.act("permission.respond", "feedback", **answer)
    await eventually(lambda: "Right" in str(user.world.stored("feedback")))
    await user.create("check-failed", replies={"": "/say Tried"})
    await user.run("check-failed", "Pass", until=gate_is_open, max_attempts=2)
    await user.create("check-resumed", replies={"": "/say Tried"})
    await user.run("check-resumed", "Pass", until=gate_is_open, max_attempts=1)
    await user.act("session.resume", "check-resumed")
    await user.act("session.wait", "check-resumed")
    await user.create("invalid-output", replies={"": "/say {}"})
    await user.run("invalid-output", "Answer", output_schema=SCHEMA, max_attempts=2)
    later = "/error 429 Slow down. Try again in 3 hours"
    await user.create("retrying", replies={"interrupted": later}, retry_for=CENTURY)
    await user.send("retrying", "/error 429 Slow down", attachments=ATTACHMENTS)
    await user.sees("retrying", "retry.scheduled", 2)

    await user.create("setting-up", worktree=True, setup=wait_at_gate)
    await user.send("setting-up", "/say Set up")
    await eventually(lambda: user.query(_ACTIVE % '"command_runs":true'))
    await user.create("checking", replies={"": '/say {"ok": 1}'})
    await user.send("checking", "Pass", until=wait_at_gate, output_schema=SCHEMA)
    await user.sees("checking", "check.started")
    await user.create("judging")
    await user.send("judging", f'/say "{"a" * 60}!"', output_schema=SLOW_SCHEMA)
    await eventually(lambda: user.query(_ACTIVE % '"judging":true'))


async def use_only_format_1(user):
    homes.make_repository(user.world)
    await use_format_1(user)


_ACTIVE = "SELECT 1 FROM progress WHERE part = 'active' AND instr(CAST(record AS TEXT), '%s')"
SCENARIOS = {"1": use_only_format_1, "1-then-2": use_format_1_and_then_2, "2": use_format_2}


def dump_store(user):
    """The store as SQL, with its JSON as readable text."""

    def literal(value):
        if isinstance(value, bytes):
            return f"CAST({literal(value.decode())} AS BLOB)"
        if isinstance(value, str):
            return "'" + value.replace("'", "''") + "'"
        return "NULL" if value is None else str(value)

    pragmas = ("auto_vacuum", "application_id", "user_version")
    lines = [f"PRAGMA {name} = {user.query(f'PRAGMA {name}')[0][0]};" for name in pragmas]
    lines.append("BEGIN;")
    for kind, name, sql in user.query("SELECT type, name, sql FROM sqlite_schema WHERE sql != ''"):
        lines.append(f"{sql};")
        if kind == "table":
            stored = ", ".join(column[1] for column in user.query(f"PRAGMA table_info({name})"))
            for row in user.query(f"SELECT {stored} FROM {name} ORDER BY rowid"):
                lines.append(f"INSERT INTO {name} VALUES ({', '.join(map(literal, row))});")
    return "\n".join([*lines, "COMMIT;\n"])


def dump_files(world):
    """The worktrees' branches, and the text of their files and of the agents' conversations."""
    worktrees = [link.parent for link in sorted(world.home.glob("worktrees/*/.git"))]
    files = [file for worktree in worktrees for file in worktree.glob("[!.]*")]
    files += sorted(world.folder.glob("agents/*/scripted-*.jsonl"))
    branches = {
        str(each.relative_to(world.folder)): git(each, "branch", "--show-current")
        for each in worktrees
    }
    texts = {str(file.relative_to(world.folder)): file.read_text() for file in files}
    return json.dumps({"worktrees": branches, "texts": texts}, indent=1) + "\n"


def dump_shown(shown, killed_at):
    """As JSON with a line for each turn and event, and without the times of the second boot."""
    text = re.sub(r'(\{"(?:seq|id|session)":)', r"\n\1", json.dumps(shown))
    time = r'("(?:at|ended_at|updated_at)": ")([^"]+)'
    text = re.sub(time, lambda at: at[1] + homes.ANY_TIME if at[2] > killed_at else at[0], text)
    return text.replace(" \n", "\n") + "\n"


async def make(dump, world, release):
    user = User(world, release)
    await SCENARIOS[dump](user)
    await user.daemon.stop(signal.SIGKILL)
    killed_at = datetime.now(UTC).strftime("%Y-%m-%dT%H:%M:%S.%fZ")
    texts = {"state.sql": dump_store(user), "files.json": dump_files(world)}
    for process in world.processes():
        process.kill()
    for record in world.home.glob("machines/*"):  # No restored home has its machine's processes.
        record.unlink()
    await user.serve()
    texts["shown.json"] = dump_shown(await homes.show(world, user.daemon), killed_at)
    await user.daemon.stop()

    (homes.DUMPS / dump).mkdir()
    for name, text in texts.items():
        for placeholder, filling in homes.placeholders(world).items():
            text = text.replace(filling, placeholder)
        text = text.replace(f'"{os.uname().nodename}"', '"host"')
        (homes.DUMPS / dump / name).write_text(text)


def main(dump, commit):
    with tempfile.TemporaryDirectory() as folder:
        world = World(Path(folder).resolve())
        os.environ.update(HOME=str(world.user), KANDEV_TRIO_HOME=str(world.home))
        trio.run(make, dump, world, homes.Release(commit, world.folder / "release"))


if __name__ == "__main__":
    main(*sys.argv[1:])
