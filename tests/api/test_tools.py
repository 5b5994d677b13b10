"""`tools=`: the agent calls the host program's functions."""

import dataclasses
import gc
import json
import subprocess
import weakref
from datetime import date, datetime
from functools import partial, update_wrapper
from typing import Annotated

import mcp
import pydantic
import pytest
import trio
import trio.testing

import kandev_trio
from kandev_trio import InvalidRequest
from kandev_trio.api import schemas
from kandev_trio.api.tools import Tool, _Connection
from tests.harness import ends, eventually, of_type


@dataclasses.dataclass
class Ticket:
    number: int
    title: str


def lookup(number: int, loud: bool = False) -> Ticket:
    """Find a ticket.

    Args:
        number: As the customer
            gives it.
    """
    return Ticket(number, "LOGIN" if loud else "login")


async def fail(ticket: Ticket) -> None:
    raise LookupError(ticket.title)


def server_of(agent):
    (server,) = agent.received("session/new")[0]["params"]["mcpServers"]
    env = {each["name"]: each["value"] for each in server["env"]}
    return mcp.StdioServerParameters(command=server["command"], args=server["args"], env=env)


async def answer_to_ping(server):
    """What the pipe prints for a ping: its first piece, or nothing if the host hangs up."""
    pipe = await trio.lowlevel.open_process(
        [server.command, *server.args],
        env=server.env,
        stdin=subprocess.PIPE,
        stdout=subprocess.PIPE,
        stderr=subprocess.DEVNULL,
    )
    async with pipe.stdio:
        await pipe.stdin.send_all(b'{"jsonrpc": "2.0", "id": 1, "method": "ping"}\n')
        answer = await pipe.stdout.receive_some()
    await pipe.wait()
    return answer


async def test_an_agent_calls_its_own_sessions_tools_and_hears_of_their_errors(world):
    agent, other = world.agent(), world.agent()
    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(command=agent.command, tools=[lookup, fail])
        script = """/call lookup {"number": "12"}
            /call lookup {"number": "x"}
            /call fail {"ticket": {"number": 1, "title": "gone"}}"""
        assert (await session.run(script)).text.splitlines() == [
            'lookup: {"number":12,"title":"login"}',
            "error: Wrong arguments: at $.number, Input should be a valid integer, "
            "unable to parse string as an integer",
            "error: LookupError: gone",
        ]
        second = await supervisor.create_session(command=other.command, tools=[fail])
        assert (await second.run('/call lookup {"number": 1}')).text.startswith(
            "error: there is no"
        )

        server = server_of(agent)
        for mode in ("legacy", "auto", "2026-07-28"):
            async with mcp.Client(server, mode=mode) as official:
                listed = (await official.list_tools()).tools[0]
                assert (
                    "login" in (await official.call_tool("lookup", {"number": 1})).content[0].text
                )
        assert listed.description.startswith("Find a ticket.")
        assert listed.input_schema["required"] == ["number"]
        assert listed.input_schema["properties"]["number"] == {
            "type": "integer",
            "description": "As the customer gives it.",
        }
        assert not await answer_to_ping(server.model_copy(update={"env": {}}))


async def test_a_shutdown_cancels_a_call_and_tools_are_given_again_after_reopening(world):
    agent, called, cancelled = world.agent(), trio.Event(), trio.Event()

    async def slow() -> None:
        called.set()
        try:
            await trio.sleep_forever()
        finally:
            cancelled.set()

    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(command=agent.command, name="s", tools=[slow])
        await session.prompt("/call slow")
        await called.wait()
    assert cancelled.is_set()
    assert ends(world.stored()) == [("stopped", "backend_shutdown")]
    async with kandev_trio.open_supervisor() as supervisor:
        await (await supervisor.session("s")).run("/say without")
        assert [each["code"] for each in of_type(world.stored(), "agent.notice")] == ["tools_lost"]
        session = await supervisor.session("s", tools=[lookup])
        assert "login" in (await session.run('/call lookup {"number": 1}')).text


async def test_what_cannot_be_a_tool_is_refused_before_anything_is_stored(world):
    def untyped(number): ...

    def starred(*numbers: int): ...

    async with kandev_trio.open_supervisor(serve_port=0) as supervisor:
        for tools, words in (
            ([untyped], "number needs a type annotation"),
            ([starred], "cannot be passed by name"),
            ([lambda: 1], "plain name"),
            ([lookup, lookup], "two are named lookup"),
            (lookup, "must be a list"),
        ):
            with pytest.raises(InvalidRequest, match=words):
                await supervisor.create_session(agent="demo", tools=tools)
        async with kandev_trio.connect() as client:
            with pytest.raises(InvalidRequest, match="tools need open_supervisor"):
                await client.create_session(agent="demo", tools=[lookup])
        assert await supervisor.sessions() == []


async def test_only_calls_that_the_agent_marks_as_the_hosts_need_no_approval(world):
    def asking(server):
        meta = {"claudeCode": {"mcpServer": {"name": server}}} if server else {}
        return "/ask " + json.dumps({"title": "mcp__host__lookup", "kind": "other", "_meta": meta})

    script = "\n".join(map(asking, ("host", "other", None)))
    servers = {"other": {"command": "true"}}
    async with kandev_trio.open_supervisor() as supervisor:
        make = partial(supervisor.create_session, agent="demo", permissions="deny")
        ours = await make(tools=[lookup], mcp_servers=servers)
        assert (await ours.run(script)).text.split()[1::2] == ["allow", "reject", "reject"]
        foreign = await make(mcp_servers={"host": {"command": "true"}})
        assert (await foreign.run(asking("host"))).text == "permission: reject\n"
        with pytest.raises(InvalidRequest, match="rename yours"):
            await make(tools=[lookup], mcp_servers={"host": {"command": "true"}})
        with pytest.raises(InvalidRequest, match="rename yours"):
            await supervisor.session(foreign.id, tools=[lookup])
        with pytest.raises(InvalidRequest, match="rename yours"):
            await ours.update(mcp_servers={"host": {"command": "true"}})


@pytest.mark.parametrize("answer", [b"\xff", iter(()), object()])
async def test_a_result_that_json_cannot_hold_is_an_error(answer):
    def give() -> object:
        return answer

    assert (await Tool(give).call({}))["isError"]


@pytest.mark.parametrize("error", [SystemExit(3), pytest.fail.Exception("no")], ids=repr)
async def test_a_trio_function_that_raises_a_base_exception_fails_only_its_own_call(world, error):
    async def tool() -> None:
        raise error

    def decide(request):
        raise error

    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(
            command=world.agent().command, tools=[tool], on_permission=decide
        )
        called, asked = (await session.run("/call tool\n/ask make")).text.splitlines()
        assert called.startswith("error: RuntimeError: it raised")
        assert asked == "permission: reject"
        assert not supervisor.is_shutting_down


@pytest.mark.parametrize("how", ["remove", "archive"])
async def test_the_tools_and_token_of_a_session_go_with_it(world, how):
    def tool() -> None: ...

    def is_forgotten():
        gc.collect()
        return reference() is None

    agent, reference = world.agent(), weakref.ref(tool)
    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(command=agent.command, tools=[tool])
        del tool
        await session.run("/say hi")
        assert await answer_to_ping(server_of(agent))

        await getattr(session, how)()
        await eventually(is_forgotten)
        assert not await answer_to_ping(server_of(agent))


async def test_a_slow_call_reports_progress_until_it_is_answered(nursery, mock_clock):
    async def slow() -> None:
        mock_clock.autojump_threshold = 0  # Not before: the arguments are read in a thread.
        await trio.sleep(35)

    ours, theirs = trio.testing.memory_stream_pair()
    connection = _Connection({"slow": Tool(slow)}, trio.sleep_forever, nursery)
    nursery.start_soon(connection.write, ours)
    params = {"name": "slow", "_meta": {"progressToken": 0}}
    connection.rpc.receive(json.dumps({"id": 1, "method": "tools/call", "params": params}).encode())
    reports = []
    while "result" not in (message := json.loads(await theirs.receive_some())):
        reports.append(message["params"])
    assert reports == [{"progressToken": 0, "progress": count} for count in (1, 2, 3)]
    with trio.move_on_after(60) as silence:
        await theirs.receive_some()
    assert silence.cancelled_caught


class Refund(pydantic.BaseModel):
    euros: int = pydantic.Field(le=50)


def refund(
    shop: str,
    first: Refund,
    extra: Annotated[int, "A tip", pydantic.Field(le=5)] = 0,
    times: int = pydantic.Field(2, ge=1),
    *,
    user: str,
) -> list:
    """Pay back."""
    return [shop, user, first, extra, times]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        ({}, '["web","ann",{"euros":1},0,2]'),
        ({"first": {"euros": 51}}, "at $.first.euros, Input should be less"),
        ({"extra": 6}, "at $.extra, Input should be less"),
        ({"times": 0}, "at $.times, Input should be greater"),
        ({"user": "root"}, "at $.user, Extra inputs"),
    ],
)
async def test_pydantics_bounds_hold_and_so_does_what_a_partial_has_bound(arguments, words):
    tool = Tool(partial(refund, "web", user="ann"))
    assert tool.listed()["description"] == "Pay back."
    assert tool.listed()["inputSchema"]["required"] == ["first"]
    assert words in (await tool.call({"first": {"euros": 1}} | arguments))["content"][0]["text"]


@pytest.mark.parametrize(
    ("answer", "is_passed_on"),
    [
        ({"content": [{"type": "text", "text": "Declined"}], "isError": True}, True),
        ({"content": [{"type": "image", "mimeType": "image/png", "data": "AAAA"}]}, True),
        ({"content": [{"type": "resource", "resource": {"uri": "a:b", "text": ""}}]}, True),
        ({"content": [{"type": "image", "mimeType": "image/png", "data": "?"}]}, False),
        ({"content": [{"type": "text", "text": "a", "author": "b"}]}, False),
        ({"content": [{"type": "text", "text": "a"}], "title": "b"}, False),
        ({"content": "a"}, False),
    ],
)
async def test_only_a_result_in_exactly_mcps_form_is_passed_on(answer, is_passed_on):
    def give() -> dict:
        return answer

    result = await Tool(give).call({})
    assert (result if is_passed_on else json.loads(result["content"][0]["text"])) == answer


async def test_the_end_of_a_turn_cancels_a_call_that_its_agent_has_left_open(world):
    agent, called = world.agent(), trio.Event()

    async def slow() -> None:
        called.set()
        await trio.sleep_forever()

    async def cancel_once_called():
        await called.wait()
        await session.cancel()

    async with kandev_trio.open_supervisor() as supervisor, trio.open_nursery() as nursery:
        session = await supervisor.create_session(command=agent.command, tools=[slow])
        async for event in (await session.prompt("/say up\n/hang")).events():
            if event.type == "message.chunk":
                break
        nursery.start_soon(cancel_once_called)
        async with mcp.Client(server_of(agent)) as silent:
            for _ in ("in the turn", "too late for it"):
                assert "its turn has ended" in (await silent.call_tool("slow")).content[0].text


@pytest.mark.parametrize(
    ("kind", "given"),
    [(int, True), (float | None, True), (date, 0), (datetime | None, 2024), (datetime, "20240101")],
)
async def test_an_argument_is_not_converted_by_a_guess(kind, given):
    def tool(x: kind) -> None: ...

    result = await Tool(tool).call({"x": given})
    assert result["content"][0]["text"].startswith("Wrong arguments: at $.x")


def test_a_partial_of_a_partial_hides_what_both_have_bound():
    def tool(user: str, shop: str, euros: int) -> None: ...

    inner = update_wrapper(partial(tool, user="u"), tool)
    assert list(Tool(partial(inner, shop="s")).arguments.schema["properties"]) == ["euros"]


def test_a_dataclass_in_a_result_is_its_fields():
    @dataclasses.dataclass
    class Row:
        _id: int

        def __post_init__(self):
            self.token = "private"

    assert schemas.encode(Row(1)) == '{"_id":1}'


async def test_two_calls_with_one_id_both_run():
    calls = []

    async def note() -> None:
        calls.append(None)

    call = json.dumps({"id": 1, "method": "tools/call", "params": {"name": "note"}}).encode()
    async with trio.open_nursery() as nursery:
        connection = _Connection({"note": Tool(note)}, trio.sleep_forever, nursery)
        connection.rpc.receive(call)
        connection.rpc.receive(call)
    assert len(calls) == 2
