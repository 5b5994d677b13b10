"""Work that needs help to get done, through the command line."""

import json
import shlex

import pytest

from tests.harness import COMMAND, ends, eventually, of_type, said

USED_UP = "/error -32603 Claude AI usage limit reached"


@pytest.fixture
def run(world):
    """Prompts the session `a`."""
    return lambda *arguments: world.cli("run", "-s", "a", *arguments)


async def test_an_interruption_keeps_the_check_and_show_has_the_turns_as_they_ran(world, run):
    await run("--agent", "demo", "--detach", "--until", "true", "--permissions", "deny", "/hang")
    await run("--detach", "/ask make one\n/ask make two")
    await eventually(lambda: of_type(world.stored(), "turn.started"))
    corrected = await run("--interrupt", "/say right")
    assert corrected.status == 0
    assert "right" in corrected.out
    assert "The check passed" in corrected.out + corrected.err
    await world.cli("wait", "a")
    report = (await world.cli("show", "a", "--format", "json")).json
    assert [turn["cause"] for turn in report["turns"]] == ["prompt", "feedback", "prompt"]
    assert "2 requests; the latest: make two" in (await world.cli("show", "a")).out


async def test_wait_has_the_status_of_the_chain_that_held_the_queue_up(world, run):
    agent = shlex.join(world.agent().command)
    await run("--agent-command", agent, "--detach", "--until", "true", "/await go\n/end refusal")
    await run("--detach", "/say behind")
    (world.work / "go").touch()
    waited = await world.cli("wait", "a")
    assert waited.status == 5
    assert "1 prompt behind it did not start" in waited.err
    await world.cli("cancel", "a")
    waited = await world.cli("wait", "a")
    assert waited.status == 130
    assert "resume" not in waited.err


async def test_a_fallback_takes_over_once_it_can_log_in(world, run):
    one = world.agent(replies={"": USED_UP})
    locked = world.agent(on={"session/new": "/error -32000 Log in"})
    two = world.agent(replies={"<recap>": "/say taken over"})
    world.configure(one=one, locked=locked, two=two)
    unknown = await run("--agent", "one", "--fallback", "nobody", "Fix it")
    assert unknown.status == 2
    assert "nobody" in unknown.err

    assert (
        await run("--agent", "one", "--model", "large", "--fallback", "locked", "Fix it")
    ).status
    (session,) = (await world.cli("ls", "--format", "json")).json
    assert (session["agent"], session["model"]) == ("one", "large")

    assert (await world.cli("resume", "a", "--fallback", "two")).status == 0
    (session,) = (await world.cli("ls", "--format", "json")).json
    assert (session["agent"], session["model"]) == ("two", None)
    reasons = [reason for _, reason in ends(world.stored())]
    assert reasons == ["quota_exceeded", "auth_required", "quota_exceeded", "end_turn"]
    assert "Fix it" in two.prompts()[0]


async def test_a_loop_is_broken_by_a_retry(world, run):
    call = {"sessionUpdate": "tool_call", "toolCallId": "c{n}", "title": "Run", "kind": "execute"}
    call |= {"rawInput": {"command": "make it"}, "status": "failed"}
    agent = world.agent(replies={"make it. Do not repeat it": "/say another way"})
    script = f"/repeat 20 /update {json.dumps(call)}\n/hang"
    result = await run("--agent-command", shlex.join(agent.command), "--retry-for", "1m", script)
    assert result.status == 0
    assert ends(world.stored()) == [("failed", "looping"), ("completed", "end_turn")]


async def test_what_an_agent_starts_cannot_approve_but_a_notify_command_can(world, run):
    approve = shlex.join([COMMAND, "approve", "a", "--home", str(world.home)])
    hook = f"grep -q permission.requested || exit 0; until [ -e go ]; do sleep 0.1; done; {approve}"
    world.configure(f"notify_command = {json.dumps(['sh', '-c', hook])}")
    widen = shlex.join([COMMAND, "resume", "a", "--allow", "shell", "--home", str(world.home)])
    tries = f"{approve} 2>refusal; echo $? >status; {widen}; echo $? >>status"
    tries += f"; touch {world.home}/go"
    agent = shlex.join(["sh", "-c", f"{tries}; exec {shlex.join(world.agent().command)}"])
    await run("--agent", "demo", "--detach", "/ask git push")
    await eventually(lambda: of_type(world.stored(), "permission.requested"))
    await world.cli("run", "-s", "b", "--agent-command", agent, "/say hello")
    assert (world.work / "status").read_text() == "2\n2\n"
    assert "only a person" in (world.work / "refusal").read_text()
    await world.cli("wait", "a")
    assert said(world.stored("a")) == "permission: allow\n"


async def test_ls_since_has_archived_sessions_and_their_cost(world, run):
    usage = {"sessionUpdate": "usage_update", "used": 1, "size": 2}
    usage["cost"] = {"amount": 1.5, "currency": "USD"}
    await run("--agent", "demo", f"/update {json.dumps(usage)}\n/say done")
    await world.cli("archive", "a")
    header, row, total = (await world.cli("ls", "--since", "1h")).out.splitlines()
    assert header.split()[:2] == ["NAME", "ID"]
    assert row.split()[:2] == ["a", world.stored()[0]["session_id"]]
    assert total == "Total cost: $1.50"
    assert (await world.cli("ls", "--since", "0.001", "--format", "json")).json == []
