"""Adding up tokens and cost."""

import pytest

from kandev_trio.agents import usage
from kandev_trio.agents.presets import PRESETS, recognise
from kandev_trio.protocol.events import Usage
from kandev_trio.protocol.link import Metered
from kandev_trio.protocol.records import CostCounter

AGENTS = {each.name: each for each in PRESETS} | {"other": recognise(None)}


@pytest.mark.parametrize(
    ("agent", "history", "cost"),
    [
        ("other", "2 5 5", 5),
        ("other", "5 1", 6),
        ("other", "1 stop 3 kill 4", 4),
        ("other", "1 stop 0.5 stop 3", 4.5),
        ("other", "1 stop 3 stop 2 stop 7", 13),
        ("other", "1 stop 1 3", 3),
        ("other", "1 stop 3 stop 3 stop 2", 5),
        ("other", "2 stop stop 1", 3),
        ("opencode", "1 kill 1 2 stop 3", 3),
        ("claude", "1 2 stop 3 4 kill 3 stop 4 kill 4", 7),
        ("claude", "1 kill 3 kill kill 5", 9),
        ("claude", "1 stop 1 stop 2", 2),
        ("claude", "3 unseen 3.5", 3.5),
        ("claude", "3 unseen 0.5", 3.5),
        ("claude", "1 stop 3 unseen unseen 1.5 2", 4),
        ("claude", "1 stop 3 unseen kill 4", 4),
    ],
)
def test_cost_is_added_up_across_the_agents_processes(agent, history, cost):
    counter, counted = CostCounter(), 0
    for step in history.split():
        if step in ("stop", "kill"):
            counter = usage.after_exit(counter, is_saved=step == "stop")
        if step.isalpha():
            counter = usage.after_load(counter, AGENTS[agent])
        else:
            spent, counter = usage.spent(Metered(cost=float(step)), counter)
            counted += spent.cost
    assert counted == cost


def test_a_report_without_a_cost_adds_only_its_tokens():
    counter = CostCounter(reading=5, in_doubt=True)
    spent = usage.spent(Metered(input_tokens=3, output_tokens=4), counter)
    assert spent == (Usage(input_tokens=3, output_tokens=4), counter)


@pytest.mark.parametrize(
    ("before", "more", "total"),
    [
        (Usage(), Usage(), Usage()),
        (Usage(), Usage(input_tokens=0), Usage(input_tokens=0)),
        (Usage(output_tokens=1), Usage(output_tokens=2), Usage(output_tokens=3)),
        (Usage(cost=1, currency="EUR"), Usage(), Usage(cost=1, currency="EUR")),
        (Usage(cost=0.1), Usage(cost=0.2, currency="USD"), Usage(cost=0.3, currency="USD")),
    ],
)
def test_a_total_leaves_unknown_what_nobody_reported(before, more, total):
    assert usage.total(before, more) == total
