"""What agents put on their pipes, and what they make of JSON-RPC."""

import json

from kandev_trio.protocol.limits import MIB
from tests.agentctl.helpers import events_of, finish, notification, stdout, update
from tests.harness import ends, of_type, said


def chunk(text):
    """A message line with these very bytes as its text."""
    content = {"type": "text", "text": "@"}
    message = notification(sessionUpdate="agent_message_chunk", content=content)
    return json.dumps(message).encode().replace(b"@", text) + b"\n"


async def test_a_10_mib_line_is_delivered_whole(world, session_with):
    text = "0123456789" * MIB
    async with session_with(world.agent(replies={"long": f"/say {text}"})) as session:
        assert (await finish(session, "long")).text == text


async def test_a_line_that_never_ends_fails_that_turn_only(world, session_with):
    agent = world.agent(replies={"endless": f"/say kept\n/repeat 99999 /stdout {'x' * MIB}"})
    async with session_with(agent) as session:
        result = await finish(session, "endless")
        assert result.reason == "protocol_error"
        assert result.text == "kept"
        assert "32 MiB" in result.error.message
        assert (await finish(session, "/say next")).text == "next"


async def test_noise_on_stdout_is_logged_and_skipped(world):
    noise = b'Welcome! api_key=hunter2hunter2\n42\n[]\n{"broken\n\n{"id": 99, "result": {}}\n'
    world.configure(noisy=world.agent())
    script = f"{stdout(noise)}\n/say heard"
    result = await world.cli("run", "--standalone", "--agent", "noisy", "--format", "quiet", script)
    assert result.status == 0
    assert result.out.strip() == "heard"
    assert result.err.count("skipped a line") == 5
    assert "Welcome! api_key=***" in result.err


async def test_damaged_text_survives(world, session_with):
    euro = chunk("€".encode())
    middle = euro.index(b"\x82")
    cases = {
        stdout(b"\x1b]0;title\x07" + chunk(b"after an escape")): "after an escape",
        stdout(chunk(b"bad \xff byte")): "bad \ufffd byte",
        stdout(chunk(rb"half \ud83d, whole \ud83d\ude00")): "half \ufffd, whole 😀",
        stdout(chunk(rb"not an escape \\ud83d \udc00")): "not an escape \\ud83d \ufffd",
        f"{stdout(euro[:middle])}\n/sleep 0.05\n{stdout(euro[middle:])}": "€",
        stdout(chunk(b"before one").replace(b"\n", b"\x1b[0m\n")): "before one",
        stdout(chunk(b'NaN", "a": NaN, "b": [-Infinity], "c": "')): "NaN",
        stdout(chunk(b"windows").replace(b"\n", b"\r\n")): "windows",
        stdout(chunk(rb"\u001b[2J[red]<b>\u0000")): "\x1b[2J[red]<b>\0",
    }
    async with session_with(world.agent()) as session:
        for script, text in cases.items():
            assert (await finish(session, script)).text == text
    assert said(world.stored()) == "".join(cases.values())


async def test_a_flood_on_stderr_blocks_nothing_and_only_its_tail_is_kept(world, session_with):
    agent = world.agent(replies={"flood": f"/repeat 10 /stderr {'e' * MIB}\n/say done"})
    async with session_with(agent) as session:
        assert (await finish(session, "flood")).text == "done"
        message = (await finish(session, "/stderr the end\n/exit 1")).error.message
    assert message.endswith("eeethe end")
    assert len(message) < 5000


async def test_an_agent_that_closes_its_stdout_fails(session_with):
    async with session_with(["sh", "-c", "exec sleep 600 >&-"]) as session:
        assert "closed its stdout" in (await finish(session, "hello")).error.message


async def test_unknown_and_malformed_updates_are_kept_and_the_turn_goes_on(world, session_with):
    odd = [
        {"sessionUpdate": "hologram", "depth": [3]},
        {"sessionUpdate": "agent_message_chunk", "content": 7},
        {"sessionUpdate": "tool_call"},
        {"sessionUpdate": "plan", "entries": [{"content": None}]},
        {"sessionUpdate": ["list"]},
    ]
    steps = [f"/update {json.dumps(each)}" for each in odd]
    steps.append(update("tool_call_update", toolCallId="unannounced", status="completed"))
    steps.append(update("agent_message_chunk", content={"type": "text", "text": "on"}, novel=1))
    async with session_with(world.agent()) as session:
        events = await events_of(session, "\n".join(steps))
    assert [event["raw"] for event in of_type(events, "agent.update")] == odd
    assert [event["status"] for event in of_type(events, "tool.updated")] == ["completed"]
    assert said(events) == "on"
    assert ends(events) == [("completed", "end_turn")]


async def test_request_ids_are_echoed_unchanged_and_never_made_public(world, session_with):
    options = [{"optionId": "yes", "name": "Yes", "kind": "allow_once"}]
    asking = {"toolCall": {"toolCallId": "t"}, "options": options}
    async with session_with(world.agent(), permissions="allow") as session:
        for request_id in (0, -1, 3, "3", "", "é/../x", 1.5, 2**70 + 1, None):
            answers = []
            for method, params in (("x/unknown", {}), ("session/request_permission", asking)):
                request = json.dumps({"id": request_id, "method": method, "params": params})
                answers.append(json.loads((await finish(session, f"/request {request}")).text))
            assert [repr(answer["id"]) for answer in answers] == [repr(request_id)] * 2
            assert answers[0]["error"]["code"] == -32601
            assert answers[1]["result"]["outcome"]["optionId"] == "yes"
    asked = of_type(world.stored(), "permission.requested")
    assert len({event["permission_id"] for event in asked}) == 9


async def test_an_answer_without_a_stop_reason_is_a_protocol_error(world, session_with):
    async with session_with(world.agent()) as session:
        assert (await finish(session, "/result {}")).reason == "protocol_error"


async def test_an_agents_text_never_drives_the_terminal(world):
    nasty = "\x1b[2J\x1b]0;title\x07\x9b1m[bold]<b>"
    steps = [
        update("agent_message_chunk", content={"type": "text", "text": nasty}),
        update("tool_call", toolCallId="t", title=nasty, kind="execute", rawOutput=nasty),
        update("plan", entries=[{"content": nasty}]),
        f"/error {json.dumps({'code': 1, 'message': nasty})}",
    ]
    world.configure(nasty=world.agent(replies={"go": "\n".join(steps)}))
    result = await world.cli("run", "--standalone", "--agent", "nasty", "go")
    shown = result.out + result.err
    assert not set(shown) & set("\x1b\x07\x9b")
    assert shown.count("[bold]<b>") >= 4
