"""What is part of an answer, where its messages part, and what is said when it is empty."""

import json
import sys

import pytest

from kandev_trio.agentctl.children import ProcessInfo, background_commands, killed_notice
from kandev_trio.protocol.answer import LastAnswer
from kandev_trio.protocol.masking import mask
from kandev_trio.protocol.mcp import McpServer
from tests.agentctl.helpers import Wire, events_of, notification, stdout, update
from tests.harness import eventually, of_type, said

CALL = update("tool_call", toolCallId="t", title="look", status="in_progress")
DONE = update("tool_call_update", toolCallId="t", status="completed")
RETRY = update("agent_thought_chunk", content={"type": "text", "text": "…"}, _meta={"retry": True})
LATE_REPLAY = """
import sys, kandev_trio.testing.agent as scripted
class Late(scripted.ScriptPlayer):
    def serve(self, method, request):
        if method != "session/load":
            return super().serve(method, request)
        self.session_id = request["params"]["sessionId"]
        self.send(id=request["id"], result={})
        scripted.time.sleep(0.01)
        self.say("old")
Late(scripted.Path(sys.argv[1])).run()
"""


def words(text):
    return {"type": "text", "text": text}


def say(text, **more):
    return update("agent_message_chunk", content=words(text), **more)


async def test_every_face_puts_one_blank_line_between_messages(world):
    world.configure(a=world.agent())
    daemon = await world.serve()
    steps = ["/say one", CALL, "/say tw", DONE, "/say o\\n"]
    steps += [say("thr", messageId="x"), say("ee", messageId="x"), say("four", messageId="y")]
    run = ("run", "-s", "s", "--agent", "a")
    parted = "one\n\ntwo\n\nthree\n\nfour\n"
    assert (await world.cli(*run, "--format", "quiet", "\n".join(steps))).out == parted
    assert (await world.cli("show", "s", "--format", "quiet")).out == parted
    chunks = of_type(world.stored(), "message.chunk")
    assert [chunk["message_id"] for chunk in chunks[-3:]] == ["x", "x", "y"]
    ended = await daemon.act("turn.wait", session_id="s", turn_id=chunks[0]["turn_id"])
    assert ended["text"] == "onetwo\nthreefour"
    steps.remove(DONE)
    assert (await world.cli(*run, "\n".join(steps))).out.startswith(parted)


def test_a_journal_without_message_ids_parts_its_messages_at_tool_calls():
    answer = LastAnswer()
    for event in (
        {"type": "message.chunk", "text": "one"},
        {"type": "tool.updated", "status": "pending"},
        {"type": "message.chunk", "text": "tw"},
        {"type": "agent.notice", "code": "provider_retry"},
        {"type": "message.chunk", "text": "o"},
    ):
        answer.see(event)
    assert answer.text == "one\n\ntwo"


async def test_the_last_answer_leaves_out_broken_attempts_and_earlier_turns(world):
    world.configure(a=world.agent())
    daemon = await world.serve()
    again = say("good", _meta={"retry": True, "reset": True})
    for steps, answer in (
        (["/say go", RETRY, again], "good"),
        (["/say first", CALL, RETRY, again], "first\n\ngood"),
        (["/say go", RETRY, CALL, "/say after"], "after"),
        (["/say first", "/think hm", RETRY, again], "first\n\ngood"),
        (["/say go", RETRY, "/think hm", RETRY, again], "good"),
        (["/say go", "/think [Retry 1/2] NO_FINISH_REASON. Retrying in 1s...", again], "good"),
        ([CALL, DONE], ""),
        (["/say fine"], "fine"),
        (["/say \\n"], ""),
    ):
        result = await world.cli("run", "-s", "s", "--agent", "a", "\n".join(steps))
        retries = steps.count(RETRY) or steps.count(again)
        assert result.err.count("starts its message again") == retries
        assert (await daemon.act("session.report", session_id="s"))["last_answer"] == answer
    for verb in (("wait", "s"), ("ls",), ("show", "s")):
        result = await world.cli(*verb)
        assert "empty" in (result.out + result.err).replace(str(world.folder), "")


async def test_warnings_and_other_conversations_are_kept_outside_the_answer(world, session_with):
    foreign = notification(sessionUpdate="agent_message_chunk", content=words("theirs"))
    foreign["params"]["sessionId"] = "another"
    warning = update("notice", severity="warning", title="Bad key", description="sk-0123456789ab")
    steps = [stdout(json.dumps(foreign).encode() + b"\n"), warning, "/say ours"]
    async with session_with(world.agent()) as session:
        events = await events_of(session, "\n".join(steps))
    assert said(events) == "ours"
    assert [each["raw"] for each in of_type(events, "agent.update")] == [
        foreign["params"]["update"]
    ]
    assert [each["message"] for each in of_type(events, "agent.notice")] == ["Bad key: sk-***"]


async def test_history_that_follows_the_answer_to_a_load_is_not_the_next_answer(world):
    command = json.dumps([sys.executable, "-c", LATE_REPLAY, str(world.folder / "late")])
    world.configure(f"[agents.late]\ncommand = {command}")
    run = ("run", "--standalone", "-s", "s", "--agent", "late", "--format", "quiet")
    assert [(await world.cli(*run, f"/say {text}")).out for text in "ab"] == ["a\n", "b\n"]


async def test_the_log_has_the_last_stderr_of_every_empty_answer(world):
    world.configure(a=world.agent())
    daemon = await world.serve()
    await world.cli("run", "-s", "s", "--agent", "a", "/say ready")
    for number in range(20):
        await daemon.act("session.prompt", session_id="s", prompt=f"/stderr <{number}>")
    await world.cli("wait", "s")
    await daemon.stop()
    assert [number for number in range(20) if f"<{number}>'" not in daemon.log] == []


@pytest.mark.parametrize(
    ("texts", "code", "message", "empty"),
    [
        ([], -32603, "Overloaded", True),
        (["API Error: 429"], -32603, "Internal error: API Error: 429", True),
        (["Half way."], -32000, "Authentication required", False),
        (["Overloaded\n\n"], -32603, "Overloaded", True),
        (["Half way.", "API Error: 429"], -32603, "Internal error: API Error: 429", False),
        (["I"], -32603, "Internal error", False),
    ],
)
def test_a_failed_turn_is_empty_only_if_it_said_nothing_but_the_error(texts, code, message, empty):
    for worked in (False, True):
        wire = Wire()
        if worked:
            wire.tool(title="look")
        for text in texts:
            wire.send(notification(sessionUpdate="agent_message_chunk", content=words(text)))
        wire.send(
            {"id": json.loads(wire.written[0])["id"], "error": {"code": code, "message": message}}
        )
        assert wire.emitted[-1].empty == (empty and not worked)


async def test_the_idle_stop_says_what_it_killed(world):
    world.configure("idle_agent_timeout = 0.05", a=world.agent())
    await world.serve()
    result = await world.cli("run", "--agent", "a", "--format", "quiet", "/spawn setsid")
    await eventually(lambda: of_type(world.stored(), "agent.stopped"))
    (notice,) = of_type(world.stored(), "agent.notice")
    assert notice["code"] == "jobs_killed"
    assert notice["message"].endswith(f"sleep 600 (pid {result.out.strip().removeprefix('pid=')})")


def test_commands_are_named_without_secrets_and_the_agents_own_parts_are_not():
    seen = [
        ProcessInfo(10, 1, 10, ("agent",)),
        ProcessInfo(11, 10, 10, ("engine",)),
        ProcessInfo(12, 11, 10, ("node", "/bin/browse", "--fast")),
        ProcessInfo(13, 12, 13, ("chromium",)),
        ProcessInfo(14, 11, 14, ("/bin/bash", "-c", "preamble; deploy")),
        ProcessInfo(15, 14, 14, ("deploy", "--token=0123456789", "\udcff")),
        ProcessInfo(16, 1, 10, ("orphan",)),
    ]
    commands = background_commands(10, seen, [McpServer(command="browse", args=("--fast",))])
    named = "running: deploy --token=*** \ufffd (pid 15); orphan (pid 16)"
    assert killed_notice(commands, mask).message.endswith(named)
