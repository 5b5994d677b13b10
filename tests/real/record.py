"""Renews the recordings that tests/agentctl/test_replays.py plays. It runs only when named."""

import json
import re

import pytest

from tests.harness import ROOT

pytestmark = pytest.mark.agents

PROMPTS = (
    "SAY:hello there",
    "SHELL:touch x; echo out; exit 3",
    "EDIT:/project/notes.txt three four",
    "WRITE:/project/new hello",
    "SEARCH:needle /project",
    "PLAN:think",
    "SUBAGENT:SAY:done",
    "HTTP:429",
    "HTTP:529",
    "HTTP:401",
)
CATALOGUES = re.compile("available_commands_update|config_option_update|auth/status_update")


async def test_record(world, real):
    tap = real.tap()
    await world.serve()
    for prompt in PROMPTS:
        await real.run(prompt.replace("/project", str(world.work)), "--permissions", "allow")
    await world.cli("shutdown")

    wire = tap.read_text().replace(str(world.work)[1:], "project")
    prompts, lines, turn = list(PROMPTS), [], []
    for line in wire.splitlines():
        message = {key: value for key, value in json.loads(line).items() if key != "jsonrpc"}
        if "method" in message and not CATALOGUES.search(line):
            turn.append(message)
        elif "error" in message or "stopReason" in message.get("result", {}):
            lines += [{"prompt": prompts.pop(0)}, *turn, message]
            turn = []
    assert prompts == []
    text = "".join(json.dumps(line, separators=(",", ":")) + "\n" for line in lines)
    (ROOT / f"tests/agentctl/recordings/{real.name}.jsonl").write_text(text)
