"""`kandev-trio mcp`, through the official package's client."""

import json
import os
import shlex
import sys
from contextlib import asynccontextmanager
from functools import partial

import trio
from mcp import Client, StdioServerParameters

from tests.harness import COMMAND, ends, eventually, make_repository, said

FIELDS = {"session", "turn_id", "outcome", "reason", "error", "text", "final_text", "output"}


@asynccontextmanager
async def open_caller(world, *flags, cwd=None, under=()):
    """Gives a function that calls a tool. It returns the answer, or the text of an error."""
    program, *words = *under, COMMAND, "mcp", "--home", str(world.home), *flags
    server = StdioServerParameters(command=program, args=words, cwd=cwd or world.work)
    async with Client(server) as client:

        async def call(tool, **arguments):
            result = await client.call_tool(tool, arguments)
            (block,) = result.content
            assert result.is_error or json.loads(block.text) == result.structured_content
            return block.text if result.is_error else result.structured_content

        call.tools = (await client.list_tools()).tools
        yield call


async def test_a_caller_starts_follows_and_cancels_tasks_but_approves_nothing(world):
    agent = world.agent(replies={"was interrupted": "/say Again"})
    flags = "--agent-command", shlex.join(agent.command), "--retry-for", "1m", "--max-sessions", "2"
    async with open_caller(world, *flags) as call:
        assert {tool.name: list(tool.input_schema["properties"]) for tool in call.tools} == {
            "run_agent": ["prompt", "session", "wait_seconds", "interrupt"],
            "get_session": ["session", "wait_seconds"],
            "list_sessions": [],
            "cancel_session": ["session"],
        }
        reading = {tool.name for tool in call.tools if tool.annotations.read_only_hint}
        assert reading == {"get_session", "list_sessions"}
        assert "the prompt is empty" in await call("run_agent", prompt=" ")
        assert "permissions" in await call("run_agent", prompt="x", permissions="allow")

        done = await call("run_agent", prompt="/error 429 Slow down")
        assert done.keys() == {*FIELDS, "usage"}
        assert done["final_text"] == "Again"
        name = done["session"]
        assert await call("get_session", session=name) == done

        asking = await call("run_agent", prompt="/ask make", session=name, wait_seconds=0)
        assert asking["session"] == name
        assert asking["outcome"] is None
        await world.start("logs", name, "--follow", "--format", "json").prints("permission.req")
        (row,) = (await call("list_sessions"))["sessions"]
        assert row["session"] == name
        assert row["state"] == "running"
        assert row["attention"] == "approval"
        assert (await world.cli("reload")).status == 0
        assert await call("get_session", session=name, wait_seconds=0.1) == asking
        await world.cli("approve", name)
        approved = await call("get_session", session=name, wait_seconds=10**6)
        assert approved["outcome"] == "completed"
        assert approved["text"] == "permission: allow\n"

        failed = await call("run_agent", prompt="/error -32000 Log in", session=name)
        assert failed["outcome"] == "failed"
        assert failed["error"]["code"] == "auth_required"
        await call("run_agent", prompt="/say wrong\n/hang", session=name, wait_seconds=0)
        await eventually(lambda: "wrong" in said(world.stored(name)))
        corrected = await call("run_agent", prompt="/say right", session=name, interrupt=True)
        assert corrected["text"] == "right"
        await call("run_agent", prompt="/hang", session=name, wait_seconds=0)
        assert (await call("cancel_session", session=name))["outcome"] == "cancelled"

        async with trio.open_nursery() as nursery:
            nursery.start_soon(partial(call, "run_agent", prompt="/ask deploy", session=name))
            await world.start("logs", name, "--follow", "--format", "json").prints("deploy")
            nursery.cancel_scope.cancel()
        assert (await call("get_session", session=name, wait_seconds=30))["outcome"] == "cancelled"

        answers = []

        async def start_one():
            answers.append(await call("run_agent", prompt="/hang", wait_seconds=0))

        async with trio.open_nursery() as nursery:
            nursery.start_soon(start_one)
            nursery.start_soon(start_one)
        started, refused = sorted(answers, key=lambda each: isinstance(each, str))
        assert "--max-sessions is 2" in refused
    assert ends(world.stored(started["session"])) == []


async def test_a_caller_reaches_no_other_sessions_and_no_laxer_settings(world):
    make_repository(world.work)
    await world.cli("run", "-s", "mine", "--agent", "demo", "hello")
    lax = "--agent", "demo", "--worktree", "--permissions", "allow", "--max-tokens", "900"
    async with open_caller(world, *lax) as call:
        name = (await call("run_agent", prompt="/say a"))["session"]
        for tool, more in (
            ("get_session", {}),
            ("cancel_session", {}),
            ("run_agent", {"prompt": "x"}),
        ):
            assert "no such session" in await call(tool, session="mine", **more)
        assert [row["session"] for row in (await call("list_sessions"))["sessions"]] == [name]
    async with open_caller(world, *lax) as call:
        assert "allow" in (await call("run_agent", prompt="/ask make", session=name))["text"]
    async with open_caller(world) as call:
        assert (await call("get_session", session=name))["outcome"] == "completed"
        refusal = await call("run_agent", prompt="x", session=name)
        assert "(agent, permissions, max_tokens, worktree)" in refusal
    async with open_caller(world, *lax, cwd=world.user) as call:
        assert await call("list_sessions") == {"sessions": []}
        assert "no such session" in await call("get_session", session=name)


async def test_the_depth_gets_past_an_agent_that_filters_its_servers_environment(world):
    def agent_at(depth):
        script = 'env -u KANDEV_TRIO_DEPTH "$@"; exit'
        return "env", f"KANDEV_TRIO_DEPTH={depth}", "sh", "-c", script, "sh"

    flags = "--agent-command", shlex.join(world.agent().command)
    async with open_caller(world, *flags, under=agent_at(2)) as call:
        third = await call("run_agent", prompt="/env KANDEV_TRIO_DEPTH")
        assert third["text"].strip() == "KANDEV_TRIO_DEPTH=3"

        # That caller has started the daemon, and is above its agents. They are not its own.
        program = "from kandev_trio.bridges import mcp_server; exit(mcp_server.depth_of_caller())"
        check = "--until", shlex.join([sys.executable, "-c", program]), "--max-attempts", "1"
        assert (await world.cli("run", "--agent", "demo", *check, "hello")).status == 0
    async with open_caller(world, *flags, under=agent_at(3)) as call:
        for more in ({}, {"session": third["session"]}):
            assert "depth of 3" in await call("run_agent", prompt="x", **more)


async def test_without_the_package_it_says_what_to_install(world):
    (world.folder / "mcp.py").write_text("raise ModuleNotFoundError('No module named mcp')")
    path = os.pathsep.join([str(world.folder), *sys.path])
    result = await world.cli("mcp", env={"PYTHONPATH": path})
    assert result.status == 2
    assert result.out == ""
    assert "pip install '.[mcp]'" in result.err
