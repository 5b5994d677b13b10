"""Tool calls become values that never change, and cost the journal only what was sent."""

import copy
from collections.abc import Mapping

import attrs
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import kandev_trio
from kandev_trio.agentctl.tool_calls import ToolCalls
from kandev_trio.agentctl.tool_payloads import _BUILDERS, ToolState, snapshot
from kandev_trio.protocol import codec, limits
from kandev_trio.protocol.payloads import PAYLOAD_KINDS
from tests.agentctl.helpers import Wire, text_content, update
from tests.agentctl.strategies import JSON, TOOL_FIELDS


def assert_deeply_immutable(item):
    if attrs.has(type(item)):
        for field in attrs.fields(type(item)):
            with pytest.raises(attrs.exceptions.FrozenError):
                setattr(item, field.name, None)
            assert_deeply_immutable(getattr(item, field.name))
    elif isinstance(item, (Mapping, tuple)):
        assert not hasattr(item, "__setitem__")
        for child in item.values() if isinstance(item, Mapping) else item:
            assert_deeply_immutable(child)
    else:
        assert item is None or isinstance(item, (str, int, float))


def containers(item):
    """Every dict and list in plain JSON. Fails if anything in it is not plain."""
    assert type(item) in (dict, list, str, int, float, bool, type(None))
    if type(item) not in (dict, list):
        return []
    children = item.values() if type(item) is dict else item
    return [item, *(found for child in children for found in containers(child))]


def vandalise(item):
    for container in containers(item):
        container.clear()


CALL_KINDS = [kind for kind in PAYLOAD_KINDS if kind != "question"]  # Only a request is one.


def opening_for(kind):
    """A first update that gives this payload kind. A new kind that none gives fails the test."""
    for tool_kind in (*_BUILDERS, "other"):
        for raw_input in ({"nested": [{}]}, {"subagent_type": "any"}, {"plan": "any"}):
            wire = Wire()
            wire.tool(kind=tool_kind, rawInput=raw_input)
            if wire.payloads[0].kind == kind:
                return {"kind": tool_kind, "rawInput": raw_input}
    raise AssertionError(f"no tool call gives a {kind} payload")


@pytest.mark.parametrize("kind", CALL_KINDS)
@settings(max_examples=20)
@given(nested=JSON, later=st.lists(TOOL_FIELDS, min_size=1, max_size=3))
def test_later_updates_never_change_an_earlier_event(kind, nested, later):
    opening = opening_for(kind) | {"rawOutput": {"nested": nested}}
    opening["rawInput"]["nested"] = nested
    updates = copy.deepcopy([opening, *later])
    taken = []
    calls = ToolCalls(lambda e: taken.append((e, copy.deepcopy(e), codec.encode(e))))
    for each in updates:
        calls.update("t", each)
    calls.close_all()
    vandalise(updates)  # The call's state holds these very objects.

    assert taken[0][0].payload.kind == kind
    for event, value, encoded in taken:
        received = codec.structure_event(plain := kandev_trio.to_json(event))
        vandalise(plain)
        for each in (event, received):
            assert_deeply_immutable(each)
            assert each == value
            assert codec.encode(each) == encoded


async def test_what_library_users_receive_is_deeply_immutable(world, session_with):
    nested = {"a": [{"b": [1, None]}]}
    steps = [
        update("tool_call", toolCallId=kind, rawOutput=nested, **opening_for(kind))
        for kind in CALL_KINDS
    ]
    steps += [update("novelty", **nested), update("config_option_update", configOptions=[nested])]
    steps += [update("agent_message_chunk", content=nested), "/ask make"]
    choices = [{"optionId": name, "kind": "allow_once"} for name in "ab"]
    options = [*choices, {"optionId": "skip", "kind": "reject_once"}]
    steps += [f"/ask {codec.encode({'options': options}).decode()}"]
    async with session_with(world.agent(), permissions="allow") as session:
        turn = await session.prompt("\n".join(steps))
        events = [event async for event in turn.events()]
        values = (*events, await turn.wait(), session.info)
    assert {e.payload.kind for e in events if getattr(e, "payload", None)} == set(PAYLOAD_KINDS)
    for value in values:
        assert_deeply_immutable(value)
        vandalise(kandev_trio.to_json(value))
    assert [kandev_trio.to_json(event) for event in events] == world.stored()[: len(events)]


GROWTH = {
    "title": lambda n: {"title": f"step {n}"},
    "status": lambda n: {"status": ("pending", "in_progress")[n % 2]},
    "content": lambda n: {"content": text_content("line\n" * n)},
    "raw": lambda n: {"rawOutput": {"output": "line\n" * n}},
    "delta": lambda n: {"_meta": {"terminal_output_delta": {"data": "line\n"}}},
}


@pytest.mark.parametrize("kind", CALL_KINDS)
def test_many_updates_to_a_large_call_do_not_repeat_its_payload(kind):
    large = "x" * 100_000
    for name, growth in GROWTH.items():
        wire, opening = Wire(), opening_for(kind)
        opening["rawInput"] |= dict.fromkeys(("command", "path", "query", "prompt", "plan"), large)
        wire.tool(**opening)
        for number in range(1, 101):
            wire.tool(**growth(number))
        wire.tool(status="completed")
        assert sum(map(len, wire.lines)) < 4 * len(wire.lines[0]), name


def test_output_that_slides_past_does_not_repeat_the_payload():
    wire = Wire()
    wire.tool(kind="execute", rawInput={"command": "x" * 100_000})
    for percent in range(101):
        wire.tool(content=text_content(f"{percent}%"))
    wire.tool(status="completed")
    assert sum(map(len, wire.lines)) < 500_000
    assert wire.payloads[-1].output == "100%"


def test_a_long_field_is_cut_and_says_so():
    wire = Wire()
    wire.tool(kind="execute", rawInput={"command": "cat"}, rawOutput="€" * limits.MIB)
    (payload,) = wire.payloads
    assert payload.command == "cat"
    assert payload.truncated is True
    assert payload.output.endswith("€\n[cut at 256 KiB]")
    assert limits.TOOL_FIELD_BYTES - 3 <= len(payload.output.encode()) <= limits.TOOL_FIELD_BYTES


@pytest.mark.parametrize(
    ("call", "paths"),
    [
        ({"kind": "read", "rawInput": {"path": "a"}, "locations": [{"path": "b"}]}, ("a", "b")),
        ({"kind": "search", "rawInput": {"pattern": "*.py"}}, (".",)),
        ({"kind": "search", "rawInput": {"pattern": "../*"}}, None),
        ({"kind": "search", "rawInput": {"pattern": "{/etc,src}/*"}}, None),
        ({"kind": "search", "rawInput": {"query": "the web"}}, None),
        ({"kind": "read", "rawInput": {"command": "cat a"}, "locations": [{"path": "a"}]}, None),
        ({"kind": "read", "content": [{"type": "diff", "path": "a", "newText": ""}]}, None),
        ({"kind": "read"}, None),
        ({"kind": "edit", "locations": [{"path": "a"}]}, None),
    ],
)
def test_a_request_counts_as_a_read_only_if_it_names_all_it_reads(call, paths):
    assert Wire().ask(**call).reads_only == paths


def test_a_question_about_one_side_of_a_call_still_shows_the_call():
    wire = Wire()
    wire.tool(kind="read", rawInput={"filePath": "a"})
    asked = wire.ask(kind="other", title="/outside", rawInput={"parentDir": "/outside"})
    assert asked.request.payload == kandev_trio.ReadPayload(path="a")
    assert asked.reads_only is None


def test_codexs_call_of_an_mcp_tool_is_no_command():
    given = {"server": "host", "tool": "lookup", "arguments": {"number": 12}}
    payload = snapshot(ToolState(kind="execute", raw_input=given))
    assert payload.kind == "generic"
    assert codec.to_json(payload.input) == given
