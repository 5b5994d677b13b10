"""A few chaos rounds. `make chaos` plays many."""

import ast
import sys
from pathlib import Path

import pytest
import trio

from tests.chaos.checker import violations
from tests.chaos.checker.evidence import Evidence
from tests.chaos.driver import play
from tests.chaos.plan import FEATURES, make_plan
from tests.chaos.planted import FAULTS, planted
from tests.chaos.soak import growth_past_limits, soak
from tests.chaos.stage import Stage
from tests.sandbox.offline import needs_bubblewrap

# Short plans: a daemon, a host app, a gap, agents that get stuck, and sandboxes.
SEEDS = (39, 79, 997, 591)
SANDBOX_SEED = 2353


@pytest.mark.parametrize("seed", [*SEEDS, pytest.param(SANDBOX_SEED, marks=needs_bubblewrap)])
@pytest.mark.linux("the checker's view of processes")
def test_the_five_promises_hold_through_random_stops(seed, tmp_path):
    play(make_plan(seed), tmp_path.resolve())
    assert violations(Evidence(tmp_path)) == []


def test_those_rounds_draw_every_feature():
    drawn = {each for seed in (*SEEDS, SANDBOX_SEED) for each in make_plan(seed).drawn}
    assert drawn == {*FEATURES, "gaps"}


@pytest.mark.parametrize("name", FAULTS)
def test_each_fault_can_still_be_planted(name):
    ast.parse(planted(FAULTS[name]))


def test_the_checker_shares_no_code_with_the_product():
    imported = set()
    for path in (Path(__file__).parent / "checker").glob("*.py"):
        for node in ast.walk(ast.parse(path.read_text())):
            if isinstance(node, ast.Import):
                imported |= {alias.name for alias in node.names}
            elif isinstance(node, ast.ImportFrom):
                imported.add(node.module)
    outside = {name for name in imported if not name.startswith("tests.chaos.checker")}
    assert outside - sys.stdlib_module_names == {"psutil"}


@pytest.mark.linux("the checker's view of processes")
def test_turns_and_agent_starts_leave_no_file_task_or_object_behind(tmp_path):
    stage = Stage(tmp_path.resolve(), {})
    try:
        counts, figures = trio.run(soak, stage, 16)
    finally:
        stage.close()
    assert counts["turns completed"] == 16 * 7
    assert growth_past_limits(figures) == []
