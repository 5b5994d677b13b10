"""Any bytes, split anywhere, give events or a named failure. FUZZ_EXAMPLES asks for a long run."""

import json
import os
import random
from itertools import pairwise

import orjson
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from kandev_trio.acp.rpc import LineSplitter, LineTooLong
from kandev_trio.protocol import codec, link
from tests.agentctl.helpers import Wire, notification
from tests.agentctl.strategies import MESSAGE
from tests.harness import ROOT

EXAMPLES = int(os.environ.get("FUZZ_EXAMPLES", 0))
fuzzed = settings(max_examples=EXAMPLES or 100, derandomize=not EXAMPLES)

DAMAGE = st.binary(max_size=4) | st.sampled_from(
    [b"\xff", rb"\ud83d", rb"\udc00", b"\\", b'"', b"\n", b"\x1b[0m", b"NaN", b"[" * 2000]
)
CUTS = st.lists(st.integers(0, 600), max_size=4)


@st.composite
def lines(draw):
    line = json.dumps(draw(MESSAGE)).encode()
    for damage in draw(st.just([]) | st.lists(DAMAGE, max_size=2)):
        place = draw(st.integers(0, len(line)))
        line = line[:place] + damage + line[place:]
    return line


def split(data, cuts, **options):
    splitter = LineSplitter(**options)
    pieces = [data[start:end] for start, end in pairwise([0, *sorted(cuts), None])]
    return [line for piece in pieces for line in splitter.feed(piece)]


def assert_all_reports_decode(wire):
    for item in link.read_frame(b"\n".join(wire.lines)) if wire.lines else ():
        if type(item) is tuple:
            event = codec.structure_event({"type": item[0].decode(), **orjson.loads(item[1])})
            codec.encode(event)
    assert all(json.loads(line)["jsonrpc"] == "2.0" for line in wire.written)


@fuzzed
@given(st.lists(lines(), max_size=5), CUTS)
def test_no_output_of_an_agent_crashes_the_reader(sent, cuts):
    wire, data = Wire(), b"\n".join([*sent, b""])
    received = split(data, cuts)
    assert received == data.split(b"\n")[:-1]
    for line in received:
        wire.conversation.receive(line)
    for asked in [item for item in wire.emitted if isinstance(item, link.Asked)]:
        wire.conversation.permit(
            link.Permit(permission_id=asked.request.permission_id, option_id=None)
        )
    wire.conversation.receive(b'{"id": 1, "result": {"stopReason": "end_turn"}}')
    assert sum(isinstance(item, link.Answered) for item in wire.emitted) == 1
    assert_all_reports_decode(wire)


@fuzzed
@given(st.integers(0, 600), CUTS)
def test_a_line_fails_exactly_when_it_is_over_the_limit(length, cuts):
    data = b"x" * length + b"\n"
    if length <= 300:
        assert split(data, cuts, limit=300) == [data[:-1]]
    else:
        with pytest.raises(LineTooLong):
            split(data, cuts, limit=300)


def places_in(item):
    """Every container in this JSON, with each of its keys."""
    keys = item if type(item) is dict else range(len(item)) if type(item) is list else ()
    return [place for key in keys for place in [(item, key), *places_in(item[key])]]


def test_no_odd_value_in_a_recorded_turn_crashes_the_normaliser():
    turns = [
        turn.splitlines()[1:]
        for path in sorted(ROOT.glob("tests/agentctl/recordings/*.jsonl"))
        for turn in ("\n" + path.read_text()).split('\n{"prompt"')[1:]
    ]
    odd = [None, True, -1, 2**64, 1e308, "", "\ud83d", [], [None], [{}], {}, {"text": {}}]
    chance = random.Random(None if EXAMPLES else 0)
    for _ in range(20 * EXAMPLES or 1000):
        messages = [json.loads(line) for line in chance.choice(turns)]
        messages[-1]["id"] = 1
        places = places_in(messages)
        values = [json.dumps(each) for each in (*odd, *(c[k] for c, k in chance.sample(places, 3)))]
        for container, key in chance.sample(places, chance.randint(1, 4)):
            container[key] = json.loads(chance.choice(values))
        wire = Wire()
        for message in messages:
            wire.conversation.receive(json.dumps(message).encode())
        assert_all_reports_decode(wire)


@pytest.mark.parametrize("depth", [99, 101, 300, 1020, 1030, 50_000])
def test_nesting_of_any_depth_is_delivered(depth):
    fields = dict.fromkeys(("rawInput", "rawOutput"), "@")
    messages = [
        notification(sessionUpdate=kind, toolCallId="t", **fields)
        for kind in ("tool_call", "novel")
    ]
    messages += [{"id": "@", "method": "x"}, {"id": 1, "error": "@"}]
    wire = Wire()
    for message in messages:
        line = json.dumps(message).replace('"@"', '{"a":' * depth + "0" + "}" * depth)
        assert wire.conversation.receive(line.encode())
    assert [item.type for item in wire.emitted[:2]] == ["tool.updated", "agent.update"]
    assert_all_reports_decode(wire)
