"""`kandev-trio acp`, as an editor meets it."""

import base64
import json
import shlex
import sys
from pathlib import Path

from kandev_trio.bridges.acp_server import _prompt
from tests.backend.machines import Far
from tests.bridges.editor import choice, open_editor
from tests.harness import COMMAND, Api, ends, of_type

DONE, CANCELLED = {"stopReason": "end_turn"}, {"stopReason": "cancelled"}
ASKS = "session/request_permission"


def flags(agent):
    return "--agent-command", shlex.join(agent.command)


def update(kind, /, **fields):
    return "/update " + json.dumps({"sessionUpdate": kind, **fields})


def output(text):
    return [{"type": "content", "content": {"type": "text", "text": text}}]


async def test_the_official_client_prompts_approves_lists_and_loads(world):
    program = Path(__file__).with_name("sdk_editor.py")
    words = "/think Hm\n/ask make", COMMAND, "acp", "--agent", "demo"
    result = await world.spawn(sys.executable, program, *words).finished()
    live = ["agent_thought_chunk", "tool_call", "tool_call_update", "agent_message_chunk"]
    replay = ["user_message_chunk", *live]
    assert result.status == 0, result.err
    assert result.json == {"stop": "end_turn", "live": live, "replay": replay}
    assert of_type(world.stored(), "permission.resolved")[0]["option_id"] == "allow"


async def test_the_editors_input_reaches_the_agent_and_the_agents_work_the_editor(world):
    diff = {"type": "diff", "path": "/a.py", "oldText": "1", "newText": "2"}
    script = [
        update("plan", entries=[{"content": "Look", "status": "odd"}]),
        update("tool_call", toolCallId="e", title="Edit", kind="edit", content=[diff]),
        update("tool_call", toolCallId="s", title="ls", kind="execute", rawInput={"command": "ls"}),
        update("tool_call_update", toolCallId="s", content=output("a ``` ")),
        update("tool_call_update", toolCallId="s", content=output("a ``` b")),
        update("tool_call", toolCallId="m", title="MCP", rawInput={"n": 1}, rawOutput={"n": 2}),
        update("usage_update", used=1, size=9),
        update("available_commands_update", availableCommands=[{"name": "init"}, 7]),
        update("session_info_update", title="Tidy"),
        "/say Done",
    ]
    agent = world.agent(replies={"Compare": "\n".join(script)})
    config = world.folder / "mcp.json"
    config.write_text('{"servers": {"flag": {"command": "true"}}}')
    server = {"name": "z", "command": "/bin/sh", "args": [], "env": [{"name": "A", "value": "b"}]}
    resource = {"uri": "file:///b.py", "mimeType": "text/x-python", "text": "b = 1"}
    image = {"type": "image", "mimeType": "image/png", "data": "AAAA"}
    blocks = [
        {"type": "text", "text": "Compare "},
        {"type": "resource_link", "name": "a.py", "uri": "file:///a.py"},
        {"type": "text", "text": " with "},
        {"type": "resource", "resource": resource},
        {"type": "text", "text": " now"},
        image,
    ]
    async with open_editor(world, *flags(agent), "--mcp-config", config) as editor:
        session = await editor.new(
            [server, {"type": "sse", "name": "old", "url": "http://localhost/sse", "headers": []}]
        )
        assert await editor.prompt(session, blocks) == DONE
        (listed,) = (await editor.call("session/list"))["sessions"]
        assert await editor.call("session/list", cwd=str(world.user)) == {"sessions": []}

    (opened,), (prompted,) = agent.received("session/new"), agent.received("session/prompt")
    assert opened["params"]["cwd"] == listed["cwd"] == str(world.work)
    assert [each["name"] for each in opened["params"]["mcpServers"]] == ["z", "flag"]
    assert opened["params"]["mcpServers"][0] == server
    text = {"type": "text", "text": "Compare [a.py](file:///a.py) with file:///b.py now"}
    assert prompted["params"]["prompt"] == [text, blocks[3], image]
    assert editor.said() == "Done"
    assert editor.said("user_message") == ""
    assert "cannot use 'old'" in editor.said("agent_thought")
    assert editor.updates("plan")[0]["entries"][0]["content"] == "Look"
    calls = {}
    for each in editor.updates("tool_call", "tool_call_update"):
        calls.setdefault(each["toolCallId"], {}).update(each)
    assert calls["e"]["content"] == [diff]
    assert calls["e"]["status"] == "failed"
    assert calls["s"]["kind"] == "execute"
    assert calls["s"]["content"] == output("````\na ``` b\n````")
    assert calls["m"]["rawInput"] == {"n": 1}
    assert calls["m"]["rawOutput"] == {"n": 2}
    assert len(editor.updates("usage_update", "available_commands_update")) == 2
    assert listed["sessionId"] == session
    assert listed["title"] == "Tidy"
    assert (await Api(world.home).act("session.get", session_id=session))["created_by"] == "acp"


async def test_the_first_answer_wins_and_a_closed_editor_gives_none(world):
    daemon = await world.serve()
    async with open_editor(world, "--agent", "demo") as editor:
        session = await editor.new()
        await editor.begin(session, "/ask one\n/ask two\n/ask three\n/say Bye")
        first = await editor.gets(ASKS)
        assert first["params"]["toolCall"]["rawInput"] == {"command": "one"}
        await world.cli("deny", session)
        withdrawn = await editor.gets("$/cancel_request")
        assert withdrawn["params"] == {"requestId": first["id"]}
        await editor.gets(ASKS)
        await editor.send(choice(first, "allow"))
    (waiting,) = (await daemon.act("session.get", session_id=session))["pending_permissions"]
    assert waiting["title"] == "two"

    async with open_editor(world) as editor:
        assert await editor.load(session) == {}
        assert editor.said("user_message").startswith("/ask one")
        assert editor.said() == "permission: reject\n"
        await editor.send(choice(await editor.gets(ASKS), "allow"))
        last = await editor.gets(ASKS)
        assert editor.said() == "permission: reject\npermission: allow\n"
        await editor.send(choice(last, "always"))  # And it closes at once.
    await daemon.act("session.wait", session_id=session)
    answers = [it["option_id"] for it in of_type(world.stored(), "permission.resolved")]
    assert answers == ["reject", "allow", "always"]
    assert ends(world.stored()) == [("completed", "end_turn")]


async def test_each_end_of_a_turn_is_told_truly_and_bad_input_is_refused(world):
    agent = world.agent(replies={"was interrupted": "/say Again"})
    async with open_editor(world, *flags(agent), "--retry-for", "1m") as editor:
        session = await editor.new()
        assert await editor.prompt(session, "/error 429 Slow down") == DONE
        assert editor.said() == "Again"
        assert "rate_limited" in editor.said("agent_thought")
        assert await editor.prompt(session, "/end refusal") == {"stopReason": "refusal"}

        error = await editor.prompt(session, "/error -32000 Log in first")
        assert "auth_required" in error["message"]
        assert "Log in first" in error["message"]
        assert error["code"] == -32603
        assert error["data"]["outcome"] == "failed"

        hang, after = editor.prompting(session, "/hang"), editor.prompting(session, "/say x")
        cancel = {"method": "session/cancel", "params": {"sessionId": session}}
        await editor.send(hang, cancel, after)
        assert [await editor.answer_to(hang), await editor.answer_to(after)] == [CANCELLED, DONE]

        for bad in ("", [7], [{"type": "audio"}], [{"type": "image", "mimeType": "image/png"}]):
            assert (await editor.prompt(session, bad))["code"] == -32602
        assert (await editor.call("session/new", cwd="work"))["code"] == -32602
        assert "nowhere" in (await editor.call("session/new", cwd="/nowhere"))["message"]
        assert (await editor.load("s_none"))["code"] == -32002
        assert (await editor.call("session/fork"))["code"] == -32601
        await editor.process.stdin.send_all(b"hello\n")
        assert (await editor.answer_to({"id": None}))["code"] == -32700


async def test_it_carries_on_across_a_reload_and_starts_a_daemon_after_a_shutdown(world):
    async with open_editor(world, "--agent", "demo") as editor:
        session = await editor.new()
        prompt = await editor.begin(session, "/say a\n/ask make\n/say b\n/hang")
        question = await editor.gets(ASKS)
        assert (await world.cli("reload")).status == 0
        await editor.send(choice(question, "allow"))
        await editor.hears("b")
        await world.cli("shutdown")
        error = await editor.answer_to(prompt)
        assert "stopped (backend_shutdown)" in error["message"]
        assert "resume" in error["message"]
        assert await editor.prompt(session, "/say c") == DONE
        assert editor.said() == "apermission: allow\nbc"

        await world.cli("run", "-s", session, "/error -32000 No")
        await editor.hears("The turn failed (auth_required)")
        assert editor.said("user_message") == "/error -32000 No"


async def test_a_session_runs_in_the_named_folder_of_a_machine(world):
    far = Far(world)
    (far.user / "project").mkdir()
    there = "--machine", "far", "--cwd", "~/project"
    async with open_editor(world, *flags(far.agent), *there) as editor:
        session = await editor.new()
        assert await editor.prompt(session, "/env PWD") == DONE
        (listed,) = (await editor.call("session/list", cwd=editor.cwd))["sessions"]
    assert editor.said().strip() == f"PWD={far.user}/project"
    assert listed["sessionId"] == session
    await world.cli("shutdown")


def test_a_file_that_comes_as_a_blob_is_taken_for_what_its_bytes_are():
    files = {"a.txt": b"caf\xe9", "b.png": b"\xff\xd8\xff\0", "c.pdf": b"%PDF\0"}
    blobs = [
        {"uri": f"file:///{name}", "blob": base64.b64encode(it).decode()}
        for name, it in files.items()
    ]
    words, (text, image) = _prompt(
        {"prompt": [{"type": "resource", "resource": it} for it in blobs]}
    )
    assert text.data == r"caf\xe9"
    assert image.media_type == "image/jpeg"
    assert words == "[c.pdf](file:///c.pdf)"


def test_links_into_the_checkout_lead_a_worktrees_agent_to_its_own_files():
    blocks = [
        {"type": "resource_link", "name": "a", "uri": "file:///my%20app/src/a.py"},
        {"type": "resource_link", "name": "b", "uri": "file:///my%20apps/b.py"},
        {"type": "resource", "resource": {"uri": "file:///my%20app/c.py", "text": "c = 1"}},
    ]
    words, (attachment,) = _prompt({"prompt": blocks}, "/my app")
    assert (words, attachment.uri) == ("[a](src/a.py)\n[b](file:///my%20apps/b.py)", "c.py")
