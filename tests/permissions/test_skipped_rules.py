"""Whoever gives an allow rule that is skipped hears of it, once."""

import pytest

import kandev_trio
from tests.harness import of_type

RUN = ("run", "--agent", "demo", "--allow", "Bash(ls)", "--allow", "WebSearch", "/say hi")


@pytest.mark.parametrize("flags", [(), ("--standalone",), ("--detach",)])
async def test_a_command_warns_of_its_flags_and_of_the_settings(world, flags):
    world.configure('allow = ["mcp__tracker__get"]')
    if "--standalone" not in flags:
        await world.serve()
    result = await world.cli(*RUN, *flags)
    assert result.status == 0
    assert [result.err.count(rule) for rule in ("'WebSearch'", "'mcp__tracker__get'")] == [1, 1]


async def test_a_program_gets_a_warning_in_its_log_and_a_notice(world, caplog):
    world.configure('allow = ["mcp__tracker__get"]')
    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(agent="demo", allow=["Bash(ls)", "WebSearch"])
        await session.run("/say hi")
        await session.update(allow=["Glob"])
    rules = ("'mcp__tracker__get'", "'WebSearch'", "'Glob'")
    assert [caplog.text.count(rule) for rule in rules] == [1, 1, 1]
    notices = of_type(world.stored(), "agent.notice")
    assert [each["code"] for each in notices] == ["rules_skipped"] * 2
