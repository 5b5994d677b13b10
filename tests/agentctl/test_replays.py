"""Recordings of the four real agents, played by the scripted one: the same events from each."""

import json
from pathlib import Path

import pytest

from tests.agentctl.helpers import events_of
from tests.harness import ends, of_type, said


def scripts_of(name):
    """Each recorded turn's prompt, and the steps that say what the agent said."""
    scripts = {}
    for line in (Path(__file__).parent / f"recordings/{name}.jsonl").read_text().splitlines():
        message = json.loads(line)
        if "prompt" in message:
            steps = scripts[message["prompt"]] = []
        elif "method" not in message:
            kind = "error" if "error" in message else "result"
            steps.append(f"/{kind} {json.dumps(message[kind])}")
        elif "id" in message:
            steps.append(f"/request {line}")
        else:
            steps.append(f"/update {json.dumps(message['params']['update'])}")
    return {prompt: "\n".join(steps) for prompt, steps in scripts.items()}


@pytest.mark.parametrize("name", ["claude", "codex", "gemini", "opencode"])
async def test_a_recorded_agent_gives_the_common_events(world, session_with, name):
    scripts = scripts_of(name)
    async with session_with(world.agent(replies=scripts), permissions="allow") as session:
        turns = {prompt: await events_of(session, prompt) for prompt in scripts}
    hello, shell, edit, write, search, plan, subagent, *errors = turns.values()

    def payloads(events, kind, event_type="tool.updated"):
        found = [event.get("payload") for event in of_type(events, event_type)]
        return [payload for payload in found if payload and payload["kind"] == kind]

    assert said(hello) == "hello there"
    requests = 2 if name == "claude" else 1  # It also reports the one that makes its title.
    assert of_type(hello, "usage.updated")[-1]["input_tokens"] == 10 * requests
    assert bool(session.info.title) == (name in ("claude", "codex"))
    assert (session.usage.cost is not None) == (name in ("claude", "opencode"))

    (asked,), ran = payloads(shell, "shell", "permission.requested"), payloads(shell, "shell")[-1]
    assert asked["command"] == "touch x; echo out; exit 3"
    assert asked["output"] == ""
    assert "".join(event["text"] for event in of_type(shell, "tool.output")) == ran["output"]
    assert ran["output"].strip().endswith("out")
    assert ran["exit_status"] == (None if name == "gemini" else 3)

    assert payloads(edit, "read")[-1]["path"] == "/project/notes.txt"
    ((diff,),) = (each["diffs"] for each in payloads(edit, "edit", "permission.requested"))
    assert "three" in diff["old_text"]
    assert diff["new_text"] == diff["old_text"].replace("three", "four")
    new_file = {"path": "/project/new", "old_text": None, "new_text": "hello\n"}
    assert payloads(write, "edit", "permission.requested")[0]["diffs"] == [new_file]

    if name != "claude":  # It searches with its shell.
        assert payloads(search, "search")[-1]["query"] == "needle"
    if name != "gemini":  # It sends no plans.
        assert of_type(plan, "plan.updated")[-1]["entries"][0]["content"] == "think"
    delegated = payloads(subagent, "subagent")
    assert delegated[-1]["prompt"] == (None if name == "gemini" else "SAY:done")
    assert "SAY:done" not in [payload["output"] for payload in delegated]
    assert not payloads(subagent, "misc")

    codes = ("rate_limited", "provider_unavailable", "auth_required")
    assert [ends(events) for events in errors] == [[("failed", code)] for code in codes]
    assert not of_type(world.stored(), "agent.update")
