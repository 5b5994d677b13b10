"""Real agents do a task on another machine. Their model is the stub, on `head`."""

import json
import os

import pytest

from tests.backend.machines import DONE
from tests.cluster.lab import HEAD_ADDRESS
from tests.harness import ROOT, ends, git, make_repository, of_type
from tests.real.model_stub import open_model_stub
from tests.real.setups import SETUPS

pytestmark = pytest.mark.cluster

TOOLS = ROOT / ".tools"


@pytest.fixture
def stub_url(tmp_path):
    with open_model_stub(HEAD_ADDRESS) as server:
        yield f"http://{HEAD_ADDRESS}:{server.server_port}"


@pytest.mark.parametrize(("way", "agent"), [("ssh", "claude"), ("slurm", "codex")])
async def test_a_worktree_task_is_done_there_and_merged_here(world, request, stub_url, way, agent):
    far = request.getfixturevalue(way)
    make_repository(world.work)
    env = SETUPS[agent](far.user, stub_url)
    path = f"{TOOLS}/node/bin:{TOOLS}/agents/node_modules/.bin:{os.environ['PATH']}"
    far.configure(f"[agents.{agent}]\nenv.PATH = {json.dumps(path)}\n", pass_env=list(env))
    await far.serve()
    await far.create(worktree=True, command=None, agent=agent, env=env, allow=["shell(touch *)"])
    ended = await far.run("SHELL:touch made", until="test -e made && hostname >host")
    assert ended["turn"]["check_passed"], world.stored()
    assert (await world.cli("merge", "s")).status == 0
    assert git(world.work, "ls-files").split() == ["host", "made"]
    events = await far.finish()
    (started,) = of_type(events, "agent.started")
    assert git(world.work, "show", "main:host") == started["host"] != "head"
    assert (ends(events), "job_id" in started) == ([DONE, DONE], way == "slurm")  # And the merge.
