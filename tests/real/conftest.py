import json
import os
import shlex
import shutil

import pytest

from kandev_trio.agents.presets import PRESETS
from tests.harness import ROOT
from tests.real.model_stub import open_model_stub
from tests.real.setups import SETUPS

TOOLS = ROOT / ".tools"


class Real:
    """One real agent with its stock permission settings, driven through the installed command."""

    def __init__(self, world, name, stub):
        self.world, self.name, self.requests = world, name, stub.requests
        self.stub = stub
        self.notes = world.work / "notes.txt"
        self.notes.write_text("one\nneedle\nthree\n")

    def start(self, prompt, *flags):
        naming = ("-s", "s", "--agent", self.name, "--format", "json")
        return self.world.start("run", *naming, *flags, prompt)

    async def run(self, prompt, *flags):
        result = await self.start(prompt, *flags).finished()
        assert "Traceback" not in result.err
        return result

    def tap(self):
        """Copy what the agent writes into a file, and return its path."""
        (command,) = (shlex.join(each.command) for each in PRESETS if each.name == self.name)
        wire = self.world.folder / "wire"
        tapped = ["sh", "-c", f'{command} | tee -a "$0"', str(wire)]
        self.world.configure(f"[agents.{self.name}]\ncommand = {json.dumps(tapped)}")
        return wire

    @property
    def last_request(self):
        return json.dumps(self.requests[-1])


@pytest.fixture(params=SETUPS)
def real(request, world, monkeypatch):
    if has_routes():
        pytest.fail("real agents call out: run them through tests/real/offline.sh")
    # OpenCode downloads ripgrep unless it finds one, and Codex brings one.
    ripgrep = [path.parent for path in TOOLS.glob("agents/node_modules/@openai/*/vendor/*/*/rg")]
    folders = (TOOLS / "node/bin", TOOLS / "agents/node_modules/.bin", *ripgrep, os.environ["PATH"])
    path = os.pathsep.join(map(str, folders))
    (program,) = (preset.command[0] for preset in PRESETS if preset.name == request.param)
    if not shutil.which(program, path=path):
        pytest.skip(f"{program} is not installed: run tests/real/install.sh")
    for name in set(os.environ) - {"HOME", "KANDEV_TRIO_HOME", "PYTEST_CURRENT_TEST"}:
        monkeypatch.delenv(name)
    (world.folder / "tmp").mkdir()
    with open_model_stub() as stub:
        env = SETUPS[request.param](world.user, stub.url)
        env |= {"PATH": path, "TMPDIR": world.folder / "tmp", "NODE_COMPILE_CACHE": TOOLS / "cache"}
        for name, text in env.items():
            monkeypatch.setenv(name, str(text))
        yield Real(world, request.param, stub)


def has_routes():
    """A new network namespace may hold idle tunnel devices beside loopback, but has no route."""
    with open("/proc/net/route") as ipv4, open("/proc/net/ipv6_route") as ipv6:  # noqa: PTH123
        return len(ipv4.readlines()) > 1 or any(line.split()[-1] != "lo" for line in ipv6)
