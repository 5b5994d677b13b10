"""`kandev_trio.testing`, as its manual describes it."""

import re

from kandev_trio.testing.agent import STEPS
from tests.agentctl.helpers import finish
from tests.harness import ROOT

MANUAL = (ROOT / "docs/testing.md").read_text()


async def test_the_manuals_example_passes(world):
    example = {}
    exec(re.search(r"```python\n(.*?)```", MANUAL, re.DOTALL)[1], example)
    (test,) = (function for name, function in example.items() if name.startswith("test_"))
    await test(world.work)


def test_the_manual_lists_every_step():
    assert set(re.findall(r"^\| `(/[\w-]+)", MANUAL, re.MULTILINE)) == set(STEPS)


async def test_a_mistake_in_a_script_fails_the_turn_and_names_the_line(world, session_with):
    async with session_with(world.agent()) as session:
        for line in ("/sya hello", "/update {broken", "/sleep long", '/request {"method": "x"}'):
            assert line in (await finish(session, line)).error.message


async def test_it_writes_only_in_its_folder_and_knows_a_follow_up_by_its_cause(world, session_with):
    async with session_with(world.agent(follow_ups={"check": r"/write a/b one\ntwo"})) as session:
        assert (await session.run("/say Done", until="test -e a/b")).check_passed
        assert (world.work / "a/b").read_text() == "one\ntwo"
        assert "only inside" in (await finish(session, "/write ../c text")).error.message
