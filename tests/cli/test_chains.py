"""Retries, checks, caps and rules, as the command line shows them."""

import json
import signal

from tests.cli.test_terminal import terminal
from tests.harness import ends, eventually, make_repository, of_type

LIMITED = "/error 429 Too many requests"
FAILS_ONCE = "test -e seen || { touch seen; seq 30; exit 3; }"


def costing(amount):
    cost = {"amount": amount, "currency": "USD"}
    update = {"sessionUpdate": "usage_update", "used": 1, "size": 9, "cost": cost}
    return f"/update {json.dumps(update)}\n/say spent"


async def test_run_prints_a_whole_chain_and_none_of_our_words_as_the_users(world):
    replies = {"was interrupted": "/say recovered", "its check": "/ask make\n/say fixed"}
    world.configure(mine=world.agent(replies=replies))
    await world.serve()
    flags = ("--agent", "mine", "--retry-for", "1h30m", "--until", FAILS_ONCE)
    running = world.start(
        "run", "-s", "a", *flags, "--deny", "read(.env)", "--deny", "edit(/etc/*)", LIMITED
    )
    await eventually(lambda: "Waiting for an answer" in running.err)
    assert (await world.cli("approve", "a")).status == 0
    run = await running.finished()
    assert run.status == 0
    assert "resume" not in run.err
    assert "Retry 1 (rate_limited) waits until" in run.err
    assert "may never apply" in run.err
    assert run.err.count("begin with //") == 1
    logs, show = await world.cli("logs", "a"), await world.cli("show", "a")
    for out in (run.out, logs.out):
        parts = ("recovered", "Check 1", "(exit 3)", "| 21\n", "| 30\n", "fixed", "check passed")
        places = [out.index(part) for part in parts]
        assert places == sorted(places)
        assert "| 20\n" not in out
    assert [line for line in logs.out.splitlines() if line.startswith(">")] == [f"> {LIMITED}"]
    for part in ("retry for: 1h30m", "read(.env)", "↻ retry", "↻ check"):
        assert part in show.out
    assert "not done yet" not in show.out
    assert "failed command" not in show.out


async def test_a_check_that_never_passes_is_status_6_also_behind_a_queue(world):
    await world.serve()
    check = "until test -e go; do sleep 0.02; done; echo still broken; false"
    flags = ("-s", "a", "--agent", "demo")
    running = world.start("run", *flags, "--until", check, "--max-attempts", "1", "/say one")
    await eventually(lambda: "Check 1" in running.out)
    await world.cli("run", *flags, "--detach", "/say behind")
    (world.work / "go").touch()
    for result in (
        await running.finished(),
        await world.cli("wait", "a"),
        await world.cli("resume", "a"),
    ):
        assert result.status == 6
        assert "To check again and continue: kandev-trio resume a" in result.err
    assert "| still broken" in (await world.cli("show", "a")).out
    logs = (await world.cli("logs", "a")).out
    assert {line for line in logs.splitlines() if line.startswith(">")} == {
        *("> /say one", "> /say behind")
    }


async def test_a_cap_is_status_7_until_it_is_raised_and_rules_add_up(world):
    daemon = await world.serve()
    flags = ("-s", "a", "--agent", "demo", "--allow", "shell(make)")
    first = await world.cli("run", *flags, "--max-cost", "1", "--retry-for", "2d", costing(1.5))
    assert first.status == 0
    for result in (await world.cli("run", *flags, "/ask ls"), await world.cli("wait", "a")):
        assert result.status == 7
        assert "kandev-trio resume a --max-cost TOTAL" in result.err
    listed = (await world.cli("ls")).out
    assert "cap reached" in listed
    assert listed.endswith("Total cost: $1.50\n")
    changes = ("--max-cost", "0", "--retry-for", "", "--allow", "shell(ls *)")
    resumed = await world.cli("resume", "a", *changes)
    assert resumed.status == 0
    assert "Allowed (rule shell(ls *)): $ ls" in resumed.err
    session = await daemon.act("session.get", session_id="a")
    assert session["max_cost"] == 0
    assert session["retry_for"] is None
    assert session["allow"] == ["shell(make)", "shell(ls *)"]


async def test_a_waiting_retry_is_told_of_everywhere_and_ctrl_c_ends_its_chain(world):
    await world.serve()
    limited = "/error 429 Rate limit reached. Please try again in 20m0s."
    running = world.start("run", "-s", "a", "--agent", "demo", "--retry-for", "8h", limited)
    await eventually(lambda: "waits until" in running.err)
    behind = await world.cli("run", "-s", "a", "--detach", "/say behind")
    assert "Queued behind a retry, which waits until" in behind.err
    assert "retry at" in (await world.cli("ls", "--state", "waiting")).out
    waiting = world.start("wait", "--all")
    await eventually(lambda: "a: A retry waits until" in waiting.err)
    assert (await running.stop(signal.SIGINT)).status == 130
    assert (await waiting.finished()).status == 0
    assert ends(world.stored("a")) == [
        *(("failed", "rate_limited"), ("cancelled", "user"), ("completed", "end_turn"))
    ]


async def test_a_denial_with_a_message_reaches_the_agent_and_run_goes_on(world):
    await world.serve()
    running = world.start("run", "-s", "a", "--agent", "demo", "/ask make deploy\n/hang")
    await eventually(lambda: "Waiting for an answer" in running.err)
    assert (await world.cli("deny", "a", "-m", " ")).status == 2
    assert (await world.cli("deny", "a", "-m", "/say understood")).status == 0
    run = await running.finished()
    assert run.status == 0
    assert run.out.endswith("\nunderstood\n")


async def test_a_person_sees_a_rule_and_keeps_it(world):
    arguments = ("--standalone", "-s", "a", "--agent", "demo", "/ask make test\n/ask make test")
    async with terminal(world, "run", *arguments) as screen:
        await screen.shows("[k]eep: ")
        assert b"to the session: shell(make test)" in screen.shown
        await screen.type(b"k\n")
        await screen.shows("Allowed (rule shell(make test))")
        assert (await screen.running.finished()).status == 0
    answers = of_type(world.stored("a"), "permission.resolved")
    assert [answer["by"] for answer in answers] == ["user", "rule"]


async def test_show_and_logs_give_the_end_of_a_failed_command(world):
    make_repository(world.work)
    await world.serve()
    output = "".join(f"line {number}\n" for number in range(99))
    call = {
        "sessionUpdate": "tool_call",
        "toolCallId": "1",
        "title": "make",
        "kind": "execute",
        "status": "failed",
        "rawInput": {"command": "make"},
        "content": [{"type": "content", "content": {"type": "text", "text": output}}],
    }
    await world.cli("run", "-s", "a", "--agent", "demo", f"/update {json.dumps(call)}")
    setup = ("--worktree", "--setup", "echo line $((97 + 1)); false")
    assert (await world.cli("run", "-s", "b", "--agent", "demo", *setup, "hi")).status == 1
    for running in [world.start(verb, name) for verb in ("show", "logs") for name in "ab"]:
        assert "line 98\n" in (await running.finished()).out


async def test_bad_input_is_named_and_changes_nothing(world):
    make_repository(world.work)
    daemon = await world.serve()
    before = await daemon.act("session.create", agent="demo", cwd=str(world.work), name="a")
    new, old = ("run", "x", "--agent", "demo"), ("run", "x", "-s", "a", "--max-tokens", "5")
    causes = {
        (*new, "--allow", "shel(ls)"): "--allow: 'shel(ls)' is not a valid rule",
        (*new, "--until", " "): "--until is empty",
        (*new, "--worktree", "--base", "nowhere"): "nowhere",
        (*new, "--setup", "true"): "--setup needs --worktree",
        (*old, "--max-attempts", "2"): "--max-attempts needs --until",
        (*old, "--worktree", "--base", "HEAD"): "--base is for a new session",
        (*old, "--retry-for", "8 hours"): "'8 hours' is not a duration",
        ("resume", "a", "--allow", "read", "--max-cost", "nan"): "--max-cost must be",
        ("resume", "a", "--all"): "not both",
        ("cancel",): "Give SESSION or --all",
    }
    runs = {arguments: world.start(*arguments) for arguments in causes}
    for arguments, cause in causes.items():
        result = await runs[arguments].finished()
        assert result.status == 2, result.err
        assert cause in result.err
    assert (await daemon.act("session.list", all=True))["sessions"] == [before]


async def test_a_standalone_run_that_is_stopped_in_a_retrys_wait_can_be_resumed(world):
    world.configure(mine=world.agent(replies={"was interrupted": "/say recovered"}))
    flags = ("--standalone", "-s", "a", "--agent", "mine", "--retry-for", "8h")
    running = world.start("run", *flags, "/error 429 Slow down, and try again in 20m0s")
    await eventually(lambda: "waits until" in running.err)
    stopped = await running.stop()
    assert stopped.status == 75
    assert stopped.err.count("kandev-trio resume a") == 1
    resumed = await world.cli("resume", "--all", "--standalone")
    assert resumed.status == 0
    assert "a: completed" in resumed.err


async def test_a_limit_that_outlasts_retry_for_is_said_to(world):
    prompt = "/error -32603 You've hit your usage limit. Try again in 3 days."
    result = await world.cli("run", "--standalone", "--agent", "demo", "--retry-for", "8h", prompt)
    assert result.status == 1
    assert "--retry-for 8h is too short to wait. The limit" in result.err
