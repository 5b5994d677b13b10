"""The command line does what was meant, and says only what is so."""

import json
import shlex

import pytest

import kandev_trio
from tests.harness import COMMAND, eventually, first, git, make_repository, of_type


async def prompt(daemon, *prompts, wait=True):
    for each in prompts:
        await daemon.act("session.prompt", session_id="a", prompt=each)
    if wait:
        await daemon.act("session.wait", session_id="a")


@pytest.fixture
async def daemon(world):
    """A daemon with a session `a`, whose requests wait for an answer."""
    daemon = await world.serve()
    await daemon.act("session.create", agent="demo", cwd=str(world.work), name="a")
    return daemon


async def test_an_answer_that_lasts_is_named_in_the_agents_words(world, daemon):
    async with kandev_trio.connect(world.home) as client:
        events = (await (await client.session("a")).prompt("/ask one\n/ask two")).events()
        await first(events, "permission.requested")
        assert '"Always allow"' in (await world.cli("approve", "a", "--always")).err
        await first(events, "permission.requested")
        unknown = await world.cli("approve", "a", "--option", "sure")
        assert unknown.status == 2
        assert 'reject: "Reject"' in unknown.err
        assert "Denied: $ two" in (await world.cli("approve", "a", "--option", "reject")).err
        await first(events, "turn.ended")
    answers = of_type(world.stored(), "permission.resolved")
    assert [each["option_id"] for each in answers] == ["always", "reject"]
    logs = (await world.cli("logs", "a")).out
    assert [line for line in logs.split("\n") if "$ two" in line] == ["Denied (user): $ two"]


async def test_a_blocked_command_is_printed_once_with_its_reason(world, daemon):
    why = {"type": "content", "content": {"type": "text", "text": "```\nA hook forbids it\n```"}}
    call = {"toolCallId": "c", "kind": "execute", "rawInput": {"command": "git push"}}
    failed = {"sessionUpdate": "tool_call_update", **call, "status": "failed", "content": [why]}
    updates = ({"sessionUpdate": "tool_call", **call}, failed, failed | {"title": "Push"})
    await prompt(daemon, "\n".join(f"/update {json.dumps(each)}" for each in updates))
    logs = (await world.cli("logs", "a")).out
    printed = [line for line in logs.split("\n") if "$ git push" in line]
    assert printed == ["✗ $ git push (failed: A hook forbids it)"]


async def test_a_worktree_session_is_not_continued_from_another_repository(world):
    daemon = await world.serve()
    other, inside = world.folder / "other", world.work / "inside"
    for folder in (other, inside):
        folder.mkdir()
    make_repository(world.work)
    make_repository(other)
    git(world.work, "worktree", "add", world.folder / "linked")
    made = await daemon.act(
        "session.create", agent="demo", cwd=str(world.work), name="lint", worktree=True
    )
    run = ("run", "-s", "lint", "--worktree", "--permissions", "allow", "/say hi")
    refused = await world.cli(*run, cwd=other)
    assert refused.status == 2
    assert "another repository" in refused.err
    assert await daemon.act("session.get", session_id="lint") == made
    for folder, says_where in (inside, True), (world.folder / "linked", True), (made["cwd"], False):
        result = await world.cli(*run, cwd=folder)
        assert result.status == 0
        assert (made["cwd"] in result.err) == says_where


async def test_unsent_prompts_are_named_and_stay_until_they_are_resumed_or_given_up(world, daemon):
    long = "write the" + " " * 600 + "changelog"
    for verb, words, times_queued in (
        (("cancel", "a"), "Gave up: write the …", 1),
        (("resume", "--all"), "completed", 3),
    ):
        await prompt(daemon, "/hang", wait=False)
        await eventually(lambda: world.stored()[-1]["type"] == "turn.started")
        await prompt(daemon, long, wait=False)
        await daemon.act("system.restart")
        assert "  write the …\n" in (await world.cli("show", "a")).out.partition("\nUnsent")[2]
        told = (await world.cli("run", "-s", "a", "--detach", "/say new")).err
        assert "a had stopped" in told
        assert "Unfinished: write the …" in told
        assert "Unfinished: write the …" in (await world.cli("wait", "a")).err
        assert "1 unfinished" in (await world.cli("ls")).out
        result = await world.cli(*verb)
        assert words in result.out + result.err
        assert (await daemon.act("session.get", session_id="a"))["attention"] is None
        queued = of_type(world.stored(), "turn.queued")
        assert [each["prompt"] for each in queued].count(long) == times_queued


async def test_a_continuation_is_not_shown_as_the_users_words(world):
    agent = world.agent(replies={"tidy up": "/exit 1"}, follow_ups={"resume": "/say done"})
    world.configure(mine=agent)
    await world.cli("run", "-s", "a", "--agent", "mine", "tidy up")
    await world.cli("resume", "a")
    for verb in ("logs", "show"):
        shown = (await world.cli(verb, "a")).out
        assert "↻" in shown
        assert "tidy up" in shown
        turns = [line for line in shown.splitlines() if not line.startswith("task ")]
        assert "was interrupted" not in "".join(turns)


async def test_stdin_is_attached_only_on_request_and_never_dropped_in_silence(world):
    agent = world.agent()
    world.configure(mine=agent)
    run = ("run", "-s", "a", "--agent", "mine")
    script = f"echo kept | {{ {shlex.join([COMMAND, *run])} '/say hi'; cat; }}"
    unread = await world.spawn("sh", "-c", script).finished()
    assert "--attach -" in unread.err
    assert unread.out.endswith("kept\n")
    attached = await world.cli(
        *run, "--attach", "-", "/say hi", stdin="\ufeff+é\r\n".encode() + b"\xe9"
    )
    assert attached.status == 0
    assert "not read" not in attached.err
    received = next(world.folder.glob("agent*/received.jsonl")).read_text().splitlines()
    sent = [m for m in map(json.loads, received) if m.get("method") == "session/prompt"]
    assert sent[-1]["params"]["prompt"][-1]["resource"]["text"] == "+é\n\\xe9"
    for arguments, stdin in (("-", b"text"), ("/say hi", b"\0\1")):
        assert (await world.cli(*run, "--attach", "-", arguments, stdin=stdin)).status == 2
    assert "needs `--` before it" in (await world.cli(*run, "---\ntitle: Tidy\n---")).err


async def test_a_providers_error_is_never_the_last_answer(daemon):
    limited = "API Error: Request rejected (429)"
    for script, answer in (
        ("/say Done.", "Done."),
        (f"/say {limited}\n/error -32603 Internal error: {limited}", "Done."),
        ("/say Half way.\n/say High demand\n/error -32603 High demand", "Half way."),
        ("/say Nearly there.\n/error 429 Too many requests", "Nearly there."),
    ):
        await prompt(daemon, script)
        assert (await daemon.act("session.report", session_id="a"))["last_answer"] == answer


@pytest.mark.parametrize("restart", ["manual", "never"])
async def test_advice_repeats_the_home_and_offers_restart_only_where_it_works(world, restart):
    home = ("--home", world.home)
    ours = f"kandev-trio --home {world.home}"
    assert f"{ours} serve" in (await world.cli(*home, "status")).err
    daemon = await world.serve("--restart", restart)
    assert f"{ours} ls" in (await world.cli(*home, "show", "a")).err
    async with kandev_trio.connect(world.home) as client:
        turn = await (await client.create_session(agent="demo", name="a")).prompt("/say a\n/hang")
        await first(turn.events(), "message.chunk")
        daemon.agentctl.kill()
        await turn.wait()
        await client.wait_runtime_unavailable()
    for verb in (["status"], ["show", "a"], ["resume", "a"]):
        result = await world.cli(*verb, *home)
        said = result.out + result.err
        assert said.count("kandev-trio ") == said.count(ours)
        assert (f"{ours} restart" in said) == (restart == "manual")


async def test_an_agent_can_be_stopped_for_a_take_over_and_comes_back(world, daemon):
    await prompt(daemon, "hello")
    assert (await world.cli("cancel", "a", "--stop-agent")).status == 0
    assert [each["reason"] for each in of_type(world.stored(), "agent.stopped")] == ["user"]
    assert (await world.cli("cancel", "a", "--stop-agent")).status == 0
    await prompt(daemon, "again")
    assert [each["resumed"] for each in of_type(world.stored(), "agent.started")] == [False, True]
