"""A value class is finished at its first use, whichever that is, and is then what attrs makes."""

import copy
import inspect
import pickle
import weakref
from typing import ClassVar

import attrs
import pytest

from kandev_trio.protocol.values import value


def unused_classes():
    @value
    class Base:
        kind: ClassVar[str] = "base"
        name: str = ""
        size: int = 0

    @value
    class Child(Base):
        size: int = 1
        items: tuple = attrs.field(factory=list, repr=False)

    return Base, Child


def test_a_class_that_was_never_used_describes_itself():
    assert attrs.has(unused_classes()[1])
    assert [field.name for field in attrs.fields(unused_classes()[1])] == ["name", "size", "items"]
    assert list(inspect.signature(unused_classes()[0]).parameters) == ["name", "size"]


def test_values_are_frozen_slotted_and_compared_by_their_fields():
    base, child = unused_classes()
    item = child(items=[[1]])
    assert (repr(item), item.items, item.kind) == ("Child(name='', size=1)", ((1,),), "base")
    assert {item, child(items=[[1]]), copy.deepcopy(item)} == {item}
    assert item != child() != base(size=1)
    assert weakref.ref(item)() is item
    assert not hasattr(item, "__dict__")
    with pytest.raises(attrs.exceptions.FrozenInstanceError):
        item.size = 2


def test_a_program_can_subclass_one_that_was_never_used():
    class Plain(unused_classes()[1]):
        def __init__(self):
            super().__init__(name="plain")

    @attrs.frozen
    class Wider(unused_classes()[1]):
        more: int = 2

    assert Plain().name == "plain"
    assert attrs.asdict(Wider()) == {"name": "", "size": 1, "items": (), "more": 2}


@value
class NeverMadeHere:
    name: str


def test_unpickling_can_be_the_first_use():
    pickled = b"c%s\nNeverMadeHere\n)\x81}Vname\nVa\nsb." % __name__.encode()
    assert pickle.loads(pickled).name == "a"
