"""A value is frozen at every depth, and comes back from JSON as it went, or not at all."""

import copy
import pickle
import subprocess
import sys
from collections.abc import Mapping
from typing import Literal

import attrs
import cattrs
import pytest

from kandev_trio import InvalidRequest, Outcome
from kandev_trio.protocol import codec
from kandev_trio.protocol.values import Json, value


@value
class Part:
    name: str = ""
    size: int = 0


@value
class Whole(Part):
    parts: tuple[Part, ...] = ()
    by_name: Mapping[str, Part] = attrs.field(factory=dict)
    best: Part | None = None
    outcome: Outcome | None = None
    ready: bool = False
    cost: float | Literal[""] | None = None
    raw: Json = attrs.field(default=None, repr=False)


FULL = Whole(
    parts=[Part(name="a")],
    by_name={"b": Part(size=1)},
    best=Part(),
    outcome=Outcome.STOPPED,
    cost="",
    raw={"deep": [[1]]},
)


def test_a_value_cannot_be_changed():
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        FULL.size = 2
    with pytest.raises(TypeError):
        FULL.raw["deep"] = 2
    assert FULL.raw["deep"] == ((1,),)


def test_values_are_compared_by_their_class_and_fields():
    assert {FULL, copy.deepcopy(FULL), pickle.loads(pickle.dumps(FULL))} == {FULL}
    assert Part(size=1) != Part()
    assert Part() != Whole()


def test_a_value_shows_all_but_its_hidden_fields():
    assert repr(Part(name="a")) == "Part(name='a', size=0)"
    assert "deep" not in repr(FULL)


def test_a_program_can_subclass_a_value():
    class Plain(Part):
        def __init__(self):
            super().__init__(name="plain")

    @attrs.frozen
    class Wider(Part):
        more: int = 2

    assert Plain().name == "plain"
    assert attrs.asdict(Wider()) == {"name": "", "size": 0, "more": 2}


def test_a_value_comes_back_from_json():
    assert codec.decode(codec.encode(FULL), Whole) == FULL


def test_a_field_of_a_later_version_is_passed_over():
    assert codec.structure({"later": 1}, Part) == Part()


@pytest.mark.parametrize(
    ("given", "mistake"),
    [
        ({"name": ["a"]}, "name must be text"),
        ({"name": None}, "name must be text"),
        ({"size": True}, "size must be a whole number"),
        ({"ready": "no"}, "ready must be true or false"),
        ({"cost": "1"}, "cost must be a number"),
        ({"parts": "ab"}, "parts must be a list"),
        ({"parts": [{}, {"size": 1.5}]}, "parts.1.size must be a whole number"),
        ({"by_name": {"b": []}}, "by_name.b must be an object"),
        ({"outcome": "x"}, "outcome must be one of completed, cancelled, stopped, failed"),
    ],
)
def test_nothing_is_coerced(given, mistake):
    with pytest.raises(cattrs.BaseValidationError):
        codec.structure(given, Whole)
    with pytest.raises(InvalidRequest) as refusal:
        codec.validate(given, Whole, "here")
    assert str(refusal.value) == f"here: {mistake}"


def test_an_unknown_key_is_named_with_its_path():
    with pytest.raises(InvalidRequest) as refusal:
        codec.validate({"best": {"nme": ""}}, Whole, "here")
    assert str(refusal.value) == "here: unknown key 'best.nme' (known: name, size)"


@value
class Starting:
    phase: Literal["starting"] = "starting"


@value
class Checking:
    phase: Literal["checking"] = "checking"
    attempt: int = 1


@value
class Progress:
    now: Starting | Checking | None = None


@pytest.mark.parametrize("now", [Starting(), Checking(attempt=2), None])
def test_a_union_of_values_is_told_apart_by_a_literal_field(now):
    assert codec.decode(codec.encode(Progress(now=now)), Progress).now == now


@pytest.mark.parametrize("first_use", ["subclass", "unpickle"])
def test_a_class_is_frozen_however_it_is_first_used(first_use):
    @value
    class Fresh:
        size: int = attrs.field(default=1)

    if first_use == "subclass":
        item = attrs.define(type("Wider", (Fresh,), {}))()
    else:
        item = Fresh.__new__(Fresh)
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        item.size = 2
    assert Fresh().size == 1


def test_a_command_builds_few_classes_as_it_starts_and_all_can_be_built():
    program = """
import attrs, kandev_trio.cli.commands.run
from kandev_trio.protocol.values import _frozen_types
declared = lambda: [cls for cls in _frozen_types if "__attrs_attrs__" in vars(cls)]
print(sum(isinstance(vars(cls)["__attrs_attrs__"], tuple) for cls in declared()))
import kandev_trio.cli.daemon.serve, kandev_trio.agentctl.machine
list(map(attrs.fields, declared()))
"""
    assert int(subprocess.check_output([sys.executable, "-c", program])) < 10
