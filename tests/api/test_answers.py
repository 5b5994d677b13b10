"""`final_text`, `output=` and `instructions`."""

import dataclasses
import datetime
import enum
import json
from contextlib import suppress
from pathlib import Path
from typing import Annotated, Literal
from unittest.mock import Mock

import attrs
import psutil
import pydantic
import pytest

import kandev_trio
from kandev_trio import InvalidRequest
from kandev_trio.api import schemas
from kandev_trio.api.turn import result_of
from kandev_trio.backend import judge
from kandev_trio.cli import exits
from kandev_trio.cli.render import describe
from kandev_trio.protocol import outputs
from tests.harness import ends, eventually, of_type

CALL = '/update {"sessionUpdate": "tool_call", "toolCallId": "c", "status": "completed"}'
WRONG = "is not the JSON that was asked for"


class Team(enum.Enum):
    WEB = "web"


@attrs.define
class Part:
    name: str
    parts: "list[Part]" = attrs.Factory(list)


@dataclasses.dataclass
class Triage:
    """How bad a ticket is."""

    severity: Literal["low", "high"]
    team: Annotated[Team | None, "Who owns it"] = None
    part: Part | None = None


def schema_for(output):
    return output if isinstance(output, dict) else schemas.JsonType(output, "output").schema


def build(item, kind):
    return schemas.JsonType(kind, "output").build(item)


@pytest.fixture(params=["embedded", "daemon"])
async def client(world, request):
    if request.param == "daemon":
        await world.serve()
    opening = kandev_trio.connect if request.param == "daemon" else kandev_trio.open_supervisor
    async with opening() as client:
        yield client


async def test_the_answer_is_the_last_message_and_a_wrong_one_is_asked_for_again(world, client):
    good = '{"severity": "high", "team": "web", "part": {"name": "a", "parts": [{"name": "b"}]}}'
    agent = world.agent(replies={WRONG: f"/say Here:\\n```json\\n{good}\\n```"})
    session = await client.create_session(command=agent.command)
    turn = await session.prompt(f'/say Looking.\n{CALL}\n/say {{"a": [1]}}', output={})
    result = await turn.wait()
    assert result.text == 'Looking.{"a": [1]}'
    assert result.final_text == '{"a": [1]}'
    assert result.output == {"a": [1]}
    assert kandev_trio.to_json(result)["output"] == {"a": [1]}

    result = await session.run('/say {"severity": "dire"}', output=Triage)
    assert result.output == Triage("high", Team.WEB, Part("a", [Part("b")]))
    first, second = agent.prompts()[1:]
    assert '"Who owns it"' in first
    assert "at $.severity, 'dire' is not one of" in second
    assert [reason for _, reason in ends(world.stored())][1:] == ["invalid_output", "end_turn"]
    assert (await session.run("/say 1")).output is None


async def test_the_output_is_checked_first_and_shares_its_attempts_with_until(world):
    agent = world.agent(replies={WRONG: "/say 2", "its check": "/say no"})
    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(command=agent.command, cwd=world.work)
        result = await session.run("/say x", output={"type": "integer"}, until="test -e done")
        assert result.reason == "invalid_output"
        assert result.output is None
        assert session.info.attention == "check_failed"
        reasons = [reason for _, reason in ends(world.stored())]
        assert reasons == ["invalid_output", "check_failed", "invalid_output"]
        assert len(of_type(world.stored(), "check.started")) == 1
        (world.work / "done").touch()
        (resumed,) = await session.resume()
        assert (await resumed.wait()).output == 2
        assert session.info.attention is None


async def test_an_output_counts_as_a_check_despite_denials_and_prompts_behind_it(world):
    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(command=world.agent().command, permissions="deny")
        assert (await session.run(f"/ask make\n{CALL}\n/say 1", output={})).output == 1
        assert (await session.run("/ask make\n/say 1", output={})).output == 1
        assert session.info.attention is None
        assert exits.for_session(session.info) == 0
        await session.prompt(f"/await {world.work}/queued\n/say no", output={}, max_attempts=1)
        await session.prompt("/say behind")
        (world.work / "queued").touch()
        await session.wait()
    async with kandev_trio.open_supervisor() as supervisor:
        info = (await supervisor.session(session.id)).info
    assert info.attention == "check_failed"
    assert info.failed_check == "invalid_output"
    assert "still invalid" in describe.session_end(info)[-1][0]


async def test_the_judged_message_stays_the_answer_whatever_comes_after_it(world):
    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(command=world.agent().command, cwd=world.work)
        script = f"/say 1\n/end\n/await {world.work}/checking\n/say Anything else?"
        until = "touch checking; until [ -e heard ]; do sleep 0.02; done; test -e done"
        turn = await session.prompt(script, output={}, until=until, max_attempts=1)
        async for event in session.events():
            if getattr(event, "text", "") == "Anything else?":
                break
        (world.work / "heard").touch()
        assert (await turn.wait()).reason == "check_failed"
        assert turn.result.output == 1
        (world.work / "done").touch()
        (checked,) = await session.resume()
        assert (await checked.wait()).reason == "end_turn"
        assert checked.result.output == 1


async def test_an_endless_pattern_holds_up_neither_a_reload_nor_a_cancel(world):
    def judges():
        below = psutil.Process().children(recursive=True)
        with suppress(psutil.Error):
            return [each.pid for each in below if judge.__name__ in each.cmdline()]

    await world.serve()
    async with kandev_trio.connect() as client:
        session = await client.create_session(agent="demo")
        turn = await session.prompt(f'/say "{"a" * 60}!"', output={"pattern": r"^(\w+\s?)*$"})
        first = await eventually(judges)
        await client.reload()
        await eventually(lambda: (now := judges()) and now != first and len(now) == 1)
        await session.cancel()
        assert (await turn.wait()).outcome == "cancelled"
        await eventually(lambda: judges() == [])


@pytest.mark.parametrize(
    ("output", "words"),
    [
        ({"$ref": "http://127.0.0.1:1/other.json"}, "Nothing is fetched"),
        ({"items": {"$ref": "#/$defs/missing"}}, "which is not in it"),
        ({"pattern": "("}, "which Python cannot read"),
        ({"patternProperties": {r"\p{L}": {}}}, "which Python cannot read"),
        ({"type": "thing"}, "not a valid JSON Schema"),
        (attrs.make_class("Odd", {"when": attrs.field(type=Exception)}), "has no JSON form"),
        ("a string", "has no JSON form"),
    ],
)
def test_a_bad_schema_is_refused(output, words):
    with pytest.raises(InvalidRequest, match=words):
        outputs.check_schema(schema_for(output))


@pytest.mark.parametrize(
    ("message", "problem"),
    [
        ('{"severity": "low"}', None),
        ('```\n{"severity": "low"}```', None),
        ('Done.\r\n```json\r\n{"severity": "low"}\r\n```\r\nBye', None),
        ("```\n1\n```\n```\n2\n```", "2 fenced blocks"),
        ('It is {"severity": "low"}', "not JSON"),
        ('{"severity": "low", "more": 1}', "'more' was unexpected"),
        ("", "there was none"),
        pytest.param("```\n" + " " * 10**6 + "x", "not JSON", id="long and never closed"),
    ],
)
def test_json_counts_bare_or_fenced(message, problem):
    found = outputs.problem_with(message, schema_for(Triage))
    assert problem in found if problem else found is None


def test_what_fits_a_types_schema_becomes_that_type():
    Numbered = attrs.make_class("Numbered", {"name": attrs.field(type=int)})
    kind = list[list[int] | list[str] | Numbered | Part | datetime.date | None]
    items = [["a"], {"name": "b"}, {"name": 1}, "2026-01-02", None]
    expected = [["a"], Part("b"), Numbered(1), datetime.date(2026, 1, 2), None]
    assert outputs.mistakes_in(items, schema_for(kind)) == []
    assert build(items, kind) == expected
    assert build("web", Literal[Team.WEB]) is Team.WEB
    assert outputs.mistakes_in(["tomorrow"], schema_for(kind))


async def test_instructions_go_to_the_system_prompt_or_else_before_the_first_prompt(world):
    plain = world.agent()
    able = world.agent(capabilities={"sessionCapabilities": {"systemPrompt": {}}})
    async with kandev_trio.open_supervisor() as supervisor:
        for agent in (able, plain):
            session = await supervisor.create_session(command=agent.command, instructions="Brief.")
            assert [(await session.run(f"/say {n}")).text for n in (1, 2)] == ["1", "2"]
        await session.update(instructions="Long.")
        await session.run("/say 3")
    assert able.prompts() == ["/say 1", "/say 2"]
    assert "Brief." in json.dumps(able.received("session/new")[0]["params"]["systemPrompt"])
    assert [each.split("\n")[:2] for each in plain.prompts()] == [
        *(["<instructions>", "Brief."], ["/say 2"], ["<instructions>", "Long."])
    ]


async def test_what_a_verb_can_do_a_method_can(world, client):
    session = await client.create_session(agent="demo")
    running, queued = await session.prompt("/say a\n/hang"), await session.prompt("/say never")
    await queued.withdraw()
    assert (await queued.wait()).reason == "user"
    assert not running.done.is_set()
    await session.cancel(stop_agent=True)
    assert (await session.wait()).state == "idle"
    assert (await session.report()).turn_count == 2
    assert (await client.check_agent("demo")).abilities.name == "scripted"
    assert "demo" in [each.name for each in await client.agents()]
    assert await client.machines() == ()
    before = await client.status()
    if isinstance(client, kandev_trio.Supervisor):
        with pytest.raises(kandev_trio.Unsupported):
            await client.reload()
    else:
        assert (await client.reload()).boot_id != before.boot_id
    await client.shutdown()
    assert client.is_shutting_down


@dataclasses.dataclass
class Node:
    since: datetime.date
    nodes: list["Node"]


@dataclasses.dataclass
class Folder:
    path: Path
    tags: set[str]
    part: Part
    folders: list["Folder"]


def test_to_json_gives_back_the_json_that_an_output_was_made_from():
    inner = {"path": "/a/b", "tags": ["x"], "part": {"name": "p", "parts": []}, "folders": []}
    given = inner | {"path": "/a", "folders": [inner]}
    ended = {"outcome": "completed", "reason": "end_turn", "error": None, "text": ""}
    output = build(given, Folder)
    result = kandev_trio.TurnResult(**ended, usage=kandev_trio.Usage(), output=output)
    assert kandev_trio.to_json(result)["output"] == given


def test_a_class_may_name_itself_and_a_date_must_be_one():
    def node(since, *nodes):
        return {"since": since, "nodes": list(nodes)}

    day = datetime.date(2026, 1, 2)
    assert build(node(str(day), node(str(day))), Node) == Node(day, [Node(day, [])])
    assert outputs.mistakes_in(node(str(day), node("2026-13-45")), schema_for(Node)) == [
        "at $.nodes[0].since, '2026-13-45' is not a 'date'"
    ]


def test_a_sample_answer_in_place_of_a_schema_gets_a_warning():
    assert "any JSON may fit it" in outputs.warning_about({"severity": "string"}, "output")


@dataclasses.dataclass
class Review:
    score: Annotated[int, pydantic.Field(le=10)]


NUMBER = {"type": "integer"}


@pytest.mark.parametrize(
    ("output", "right", "wrong"),
    [
        (Review, {"score": 10}, {"score": 11}),
        (pydantic.create_model("Model", n=(int, pydantic.Field(ge=1))), {"n": 1}, {"n": 0}),
        ({"name": "n", "strict": True, "schema": NUMBER}, 1, "one"),
        ({"type": "json_schema", "json_schema": {"name": "n", "schema": NUMBER}}, 1, "one"),
        ({"pattern": r"^(?<word>\p{L}+)$"}, "Zoë", "R2"),
        ({"pattern": r"^(?!a)"}, "b", "a"),
    ],
)
def test_an_output_demands_all_that_its_author_wrote(output, right, wrong):
    outputs.check_schema(schema := schema_for(output))
    assert outputs.mistakes_in(right, schema) == []
    assert outputs.mistakes_in(wrong, schema) != []


def test_an_answer_that_its_class_refuses_is_no_success():
    @attrs.define
    class Count:
        n: int = attrs.field(validator=attrs.validators.gt(0))

    turn = Mock(reason="end_turn", output_fits=True)
    endings = (Mock(turn=turn, answered=None, final_text=f'{{"n": {n}}}') for n in (1, 0))
    results = [result_of(ended, schemas.JsonType(Count, "output")) for ended in endings]
    assert [(it.reason, it.output) for it in results] == [
        ("end_turn", Count(1)),
        ("invalid_output", None),
    ]
