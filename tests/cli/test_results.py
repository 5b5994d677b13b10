"""`--output-schema`, `--format result` and `--instructions`."""

import json
import signal

import pytest

import kandev_trio
from kandev_trio.cli.commands.run import _read_schema
from tests.harness import eventually, of_type

SCHEMA = {"type": "object", "properties": {"size": {"type": "integer"}}, "required": ["size"]}
KEYS = ["session", "turn_id", "outcome", "reason", "error", "text", "final_text", "output", "usage"]
CALL = '/update {"sessionUpdate": "tool_call", "toolCallId": "c", "status": "completed"}'
RESULT = ("--format", "result")


def results(finished, *keys):
    lines = [json.loads(line) for line in finished.out.splitlines()]
    assert all(list(line) == KEYS for line in lines), finished.out
    return finished.status, [tuple(line[key] for key in keys) for line in lines]


async def test_an_output_is_asked_for_until_it_fits_and_each_verb_gives_it(world):
    (schema := world.folder / "schema.json").write_text(json.dumps(SCHEMA))
    fixed = f'/say Oh.\n{CALL}\n/say {{"size": 2}}'
    agent = world.agent(replies={"not the JSON": fixed})
    world.configure('default_agent = "mine"', mine=agent)
    await world.serve()
    flags = ("--output-schema", str(schema))
    run = await world.cli("run", "-s", "a", *flags, *RESULT, "--instructions", "Be\nbrief.", "hi")
    fits = ("a", "end_turn", 'Oh.{"size": 2}', '{"size": 2}', {"size": 2})
    keys = ("session", "reason", "text", "final_text", "output")
    assert results(run, *keys) == (0, [fits])
    assert "The output is invalid: it is not" in run.err
    assert "Be\nbrief." in agent.prompts()[0]
    assert results(await world.cli("resume", "a", *RESULT), *keys) == (0, [fits])

    run = await world.cli("run", "-s", "b", *flags, "--max-attempts", "1", '/say {"size": "big"}')
    assert run.status == 6
    assert "✗ The output is invalid: at $.size, 'big'" in run.out
    assert "still invalid. To ask for it again: kandev-trio resume b" in run.err
    show = (await world.cli("show", "b")).out
    assert "invalid output" in show
    assert "Last failed check\n  The output is invalid: at" in show
    waited = await world.cli("wait", "a", "b", "c", *RESULT)
    assert results(waited, "session", "reason", "output") == (
        6,
        [("a", "end_turn", {"size": 2}), ("b", "invalid_output", None), ("c", None, None)],
    )
    assert json.loads(waited.out.splitlines()[2])["error"]["code"] == "no_such_session"
    resumed = await world.cli("resume", "a", "b", *RESULT, "--instructions", "Be\x1b\nkind.")
    assert results(resumed, *keys) == (0, [fits, ("b", *fits[1:])])
    show = (await world.cli("show", "b")).out
    assert "Be\\x1b kind." in show
    assert "↻ resume: the agent is told what is wrong" in show


async def test_a_shutdown_still_gives_what_was_said_and_resume_gives_one_line(world):
    world.configure('default_agent = "mine"', mine=world.agent(replies={"interrupted": "/say b"}))
    daemon = await world.serve()
    await daemon.act("session.create", name="s", cwd=str(world.work), created_by="mcp")
    running = world.start("run", "-s", "s", *RESULT, "/say a\n/ask make")
    await running.prints("Waiting for an answer")
    assert "created by    mcp" in (await world.cli("show", "s")).out
    await daemon.act("system.shutdown")
    assert results(await running.finished(), "outcome", "text") == (75, [("stopped", "a")])
    await daemon.finished()
    resumed = await world.cli("resume", "s", "--standalone", *RESULT)
    assert results(resumed, "outcome", "text") == (0, [("completed", "b")])


async def test_a_detached_turn_has_no_outcome_yet_and_lost_tools_are_told(world):
    def ping() -> str:
        """Answer."""
        return "pong"

    async with kandev_trio.open_supervisor() as supervisor:
        await supervisor.create_session(name="s", agent="demo", cwd=world.work, tools=[ping])
    await world.serve()
    run = await world.cli("run", "-s", "s", *RESULT, "/say a")
    assert results(run, "text") == (0, [("a",)])
    assert "Note: the tools that a program" in run.err
    detached = await world.cli("run", "-s", "s", "--detach", *RESULT, "/say b")
    assert results(detached, "outcome", "text") == (0, [(None, "")])
    await eventually(lambda: len(of_type(world.stored("s"), "turn.ended")) == 2)
    assert results(await world.cli("wait", "s", *RESULT), "text") == (0, [("b",)])


@pytest.mark.parametrize(
    ("saved", "words"),
    [
        (b"", "not valid JSON"),
        (b'{\n"type": object}', "line 2"),
        (b"null", "must be a JSON Schema"),
        (b'{"type": "text"}', r"not a valid JSON Schema: at \$.type"),
        (b'{"$ref": "other.json"}', "Nothing is fetched"),
        pytest.param(b'{"items":' * 200 + b"{}" + b"}" * 200, "nested too deeply", id="deep"),
        ("{}".encode("utf-16"), "save it as UTF-8"),
    ],
)
def test_a_bad_schema_file_is_named_with_the_cause(tmp_path, saved, words):
    (path := tmp_path / "mine.json").write_bytes(saved)
    with pytest.raises(kandev_trio.InvalidRequest, match=f"mine.json.*{words}"):
        _read_schema(path)


def test_a_schema_is_read_as_editors_save_it_and_a_mere_sample_is_warned_of(tmp_path, capsys):
    path = tmp_path / "mine.json"
    path.write_bytes(b'\xef\xbb\xbf// Ours\r\n{"type": "object",}\r\n')
    assert _read_schema(path) == {"type": "object"}
    assert not capsys.readouterr().err
    path.write_text('{"size": 2}')
    assert _read_schema(path) == {"size": 2}
    assert "any JSON may fit" in capsys.readouterr().err


async def test_ctrl_c_gives_the_cancelled_turn(world):
    await world.serve()
    running = world.start("run", "--agent", "demo", *RESULT, "/say a\n/ask make")
    await running.prints("Waiting for an answer")
    assert results(await running.stop(signal.SIGINT), "outcome", "text") == (
        130,
        [("cancelled", "a")],
    )
