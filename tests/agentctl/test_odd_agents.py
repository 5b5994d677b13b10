"""Agents that stay within ACP, and do what none of the four known ones does."""

import json

import pytest

import kandev_trio
from kandev_trio.cli.render.describe import permission_details
from kandev_trio.protocol import link
from tests.agentctl.helpers import Wire, finish, notification, text_content
from tests.harness import eventually

RM = "rm -rf build"
FINISHED = {"status": "completed", "kind": "read", "rawInput": {"path": "a"}}


@pytest.mark.parametrize(
    ("earlier", "asked", "must_show"),
    [
        ({"kind": "execute", "title": "Terminal"}, {"title": RM}, f"$ {RM}"),
        (FINISHED | {"kind": "execute", "rawInput": {"command": "ls"}}, {"title": RM}, RM),
        (FINISHED, {"title": RM}, RM),
        ({}, {"kind": "execute", "rawInput": {"command": "rm", "args": ["-rf", "build"]}}, RM),
        ({}, {"kind": "read", "rawInput": {"path": "a", "command": "cat a > b"}}, "$ cat a > b"),
        ({}, {"kind": "delete", "locations": [{"path": "/one"}, {"path": "/two"}]}, "/two"),
        ({}, {"kind": "execute", "rawInput": {"script": RM}}, RM),
        ({}, {"kind": "execute", "rawInput": {"x": 1}, "title": "a" * 600 + RM}, RM),
    ],
)
def test_a_question_shows_what_is_really_asked(earlier, asked, must_show):
    wire = Wire()
    wire.tool(**earlier)
    question = wire.ask(**asked)
    shown = "\n".join(line for line, _ in permission_details(question.request))
    assert must_show in shown
    assert "$ ls" not in shown
    assert "Terminal" not in shown
    assert question.reads_only is None


@pytest.mark.parametrize("more", [{"directory": "/etc"}, {"paths": ["src", {"root": "/etc"}]}])
def test_a_path_under_an_unknown_key_is_checked_too(more):
    assert "/etc" in Wire().ask(kind="search", rawInput={"pattern": "x", **more}).reads_only


def test_a_masked_path_is_never_taken_for_a_read_under_cwd():
    assert Wire().ask(kind="read", rawInput={"path": "***"}).reads_only is None


def test_a_large_output_is_fitted_to_its_limit_once():
    wire = Wire()
    wire.tool(status="completed", rawOutput={"rows": list(range(1000))})
    for number in range(3):
        wire.tool(rawInput={"number": number})
    assert len(wire.payloads) > 1
    assert len({id(payload.output) for payload in wire.payloads}) == 1


def test_updates_to_a_finished_call_do_not_repeat_its_payload_and_the_last_is_kept():
    wire = Wire()
    wire.tool(kind="execute", status="completed", rawInput={"command": "x" * 100_000})
    for percent in range(101):
        wire.tool(content=text_content(f"{percent}%"))
    wire.send({"id": 1, "result": {"stopReason": "end_turn"}})
    assert sum(map(len, wire.lines)) < 300_000
    assert wire.payloads[-1].output == "100%"


def test_a_very_late_update_does_not_reopen_a_call():
    wire = Wire()
    wire.tool(status="completed")
    for number in range(100):
        wire.send(notification(sessionUpdate="tool_call", toolCallId=f"{number}", status="failed"))
    wire.tool(title="late")
    wire.send({"id": 1, "result": {"stopReason": "end_turn"}})
    assert wire.emitted[-2].raw["title"] == "late"
    assert b"cancelled" not in b"".join(wire.lines)


def test_log_lines_that_look_like_messages_are_skipped():
    wire = Wire()
    chunk = notification(sessionUpdate="agent_message_chunk", content={"type": "text", "text": "a"})
    for line in ('{"level": "info", "id": 1}', f"[debug] sending {json.dumps(chunk)}"):
        assert not wire.conversation.receive(line.encode())
    assert wire.emitted == []


def test_an_error_in_disguise_keeps_text_that_came_before_its_mark():
    wire = Wire()
    text = {"type": "text", "text": "429 Too Many Requests"}
    wire.send(notification(sessionUpdate="agent_message_chunk", content=text))
    mark = {"codex": {"threadStatus": {"type": "systemError"}}}
    wire.send(notification(sessionUpdate="session_info_update", _meta=mark))
    wire.send({"id": 1, "result": {"stopReason": "end_turn"}})
    assert wire.emitted[-1].fault.message == text["text"]


@pytest.mark.parametrize(
    ("on_load", "reason"), [("/result {}", "end_turn"), ("/exit 1", "resume_failed")]
)
async def test_a_load_that_lists_no_settings_or_ends_the_agent(
    world, session_with, on_load, reason
):
    agent = world.agent(on={"session/load": on_load})
    async with session_with(agent, mode="plan", model="large") as session:
        await finish(session, "/say something\n/exit 1")
        assert (await finish(session, "/say a")).reason == reason
    assert len(agent.received("session/set_mode")) == 1 + (reason == "end_turn")


async def test_an_agent_without_a_command_is_named(world):
    world.configure("[agents.mine]\nenv = { A = '1' }")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        with pytest.raises(kandev_trio.InvalidRequest, match=r"agents\.mine\.command is missing"):
            await supervisor.create_session(agent="mine")


@pytest.mark.parametrize(("output", "status"), [({}, "cancelled"), ({"exit_code": 0}, "completed")])
def test_a_command_that_a_cancel_killed_is_not_recorded_as_completed(output, status):
    wire = Wire()
    wire.tool(kind="execute", status="in_progress", rawInput={"command": "make"})
    wire.conversation.cancel(link.Cancel(await_commands=True))
    wire.tool(status="completed", rawOutput=output)
    assert wire.emitted[-1].status == status


async def test_an_agent_that_is_killed_as_it_loads_has_not_lost_its_conversation(
    world, session_with
):
    agent = world.agent(on={"session/load": "/hang"})
    async with session_with(agent) as session:
        await finish(session, "/exit 1")
        turn = await session.prompt("/say a")
        await eventually(lambda: agent.received("session/load"))
        (process,) = (each for each in world.processes() if each.cmdline() == agent.command)
        process.kill()
        assert (await turn.wait()).reason == "start_failed"
