"""Which of an answer's tokens count, and what a `usage_update` says of a plan."""

import pytest

from kandev_trio.agentctl import metering
from kandev_trio.agents.presets import PRESETS, recognise
from kandev_trio.agents.tokens import Tally, new_tokens
from kandev_trio.protocol.events import PlanWindow

AGENTS = {each.name: each for each in PRESETS}
OTHER = recognise(None)
# One request, as each agent states it: 104 tokens of new input, and 50 of output with 30 thought.
REQUEST = {
    "claude": Tally(input=4, cache_write=100, cache_read=900, output=50, total=1054),
    "codex": Tally(input=104, cache_read=900, output=50, thought=30, total=1054),
    "gemini": Tally(input=1004, cache_read=900, output=20, thought=30, total=1054),
    "opencode": Tally(input=4, cache_write=100, cache_read=900, output=20, thought=30, total=1054),
}


@pytest.mark.parametrize("name", REQUEST)
def test_cache_writes_and_thinking_count_once_and_cache_reads_never(name):
    assert new_tokens(REQUEST[name]._replace(total=None), AGENTS[name]) == (104, 50)


@pytest.mark.parametrize("name", REQUEST)
def test_an_unknown_agents_total_shows_how_it_counts(name):
    assert new_tokens(REQUEST[name], OTHER) == (104, 50)


@pytest.mark.parametrize(
    ("tally", "counted"),
    [
        (Tally(), (None, None)),
        (Tally(input=0), (0, None)),
        (Tally(cache_write=3, thought=2), (3, 2)),
        (Tally(input=9, cache_read=5, output=9, thought=2), (9, 11)),
    ],
)
def test_with_no_total_each_figure_stands_apart(tally, counted):
    assert new_tokens(tally, OTHER) == counted


@pytest.mark.parametrize(("rows", "counted"), [(0, (10, 5)), (1, (10, 5)), (3, (30, 15))])
def test_subagents_count_where_they_are_reported(rows, counted):
    usage = {"inputTokens": 4, "cachedWriteTokens": 6, "outputTokens": 5}
    quota = {"model_usage": [{"token_count": usage}] * rows}
    read = metering.in_answer({"usage": usage, "_meta": {"quota": quota}}, AGENTS["claude"])
    assert (read.input_tokens, read.output_tokens) == counted


@pytest.mark.parametrize(
    ("limit", "plan"),
    [
        ({"rateLimitType": "seven_day", "utilization": 0.29}, {"seven_day": PlanWindow(used=29)}),
        (
            {"unifiedWindows": {"five_hour": {"utilization": 0.07, "resetsAt": 60}}},
            {"five_hour": PlanWindow(used=7, resets_at="1970-01-01T00:01:00.000000Z")},
        ),
        (
            {"unifiedWindows": {"a": 1, "b": {"utilization": 0, "resetsAt": 10**14}}},
            {"b": PlanWindow(used=0)},
        ),
        ({"rateLimitType": "five_hour", "status": "allowed"}, {}),
        ([], {}),
    ],
)
def test_a_plans_windows_are_read_as_percentages(limit, plan):
    assert metering.in_update({"_meta": {"_claude/rateLimit": limit}}).plan == plan
