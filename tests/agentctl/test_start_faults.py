"""Agents that do not come up, or do not come back."""

import json

import pytest

import kandev_trio
from tests.agentctl.helpers import events_of, finish, update
from tests.harness import CLASSIFIER_LINE, PEER_DISCONNECTED, is_alive, of_type, said, spawned_pid

LOGIN = {"protocolVersion": 1, "authMethods": [{"id": "sso", "name": "Company SSO"}]}


@pytest.mark.parametrize(
    ("script", "code", "cause"),
    [
        ("/exit 7", "start_failed", "exited with status 7 before it answered initialize"),
        ('/result {"protocolVersion": 2}', "protocol_error", "protocol version 2"),
    ],
)
async def test_a_failed_start_names_its_cause_and_stderr(world, session_with, script, code, cause):
    agent = world.agent(on={"initialize": f"/stderr last words\n{script}"})
    async with session_with(agent) as session:
        result = await finish(session, "hello")
        assert result.outcome == "failed"
        assert result.reason == code
        assert cause in result.error.message
        assert "last words" in result.error.message


async def test_an_agent_that_never_answers_fails_at_start_timeout_and_is_gone(world, session_with):
    world.configure("start_timeout = 1")
    async with session_with(["sh", "-c", "echo $$ > pid; exec sleep 600"]) as session:
        result = await finish(session, "hello")
        assert result.reason == "start_failed"
        assert "did not answer initialize within 1 s" in result.error.message
        assert not is_alive(int((world.work / "pid").read_text()))


async def test_a_missing_preset_gets_the_command_that_installs_it(world):
    packages = {
        "claude": "@agentclientprotocol/claude-agent-acp",
        "codex": "@agentclientprotocol/codex-acp",
        "gemini": "@google/gemini-cli",
        "opencode": "opencode-ai",
    }
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        for name, package in packages.items():
            env = {"PATH": str(world.work)}
            session = await supervisor.create_session(agent=name, cwd=world.work, env=env)
            error = (await finish(session, "hello")).error
            assert error.code == "agent_not_found"
            assert error.retryable is False
            assert error.hint.endswith(f"npm install -g {package}")


async def test_an_auth_error_counts_even_if_the_agent_exits_at_once(world, session_with):
    # The answer lacks its newline and a child holds the pipe, so the exit is always seen first.
    refusal = {"id": 2, "error": {"code": -32000, "message": "No"}}
    script = f"""
        read _; echo '{json.dumps({"id": 1, "result": LOGIN})}'
        read _; printf %s "$0"; sleep 600 & exit 1
    """
    racing = world.agent(
        on={
            "initialize": f"/result {json.dumps(LOGIN)}",
            "session/new": "/error -32000 No\n/exit 1",
        }
    )
    for agent in (["sh", "-c", script, json.dumps(refusal)], racing):
        async with session_with(agent) as session:
            error = (await finish(session, "hello")).error
            assert error.code == "auth_required"
            assert "Company SSO" in error.hint


async def test_an_auth_error_in_a_turn_is_reported_once_if_the_agent_then_exits(
    world, session_with
):
    async with session_with(world.agent()) as session:
        for _ in range(3):
            assert (await finish(session, "/error -32000 No\n/exit 1")).reason == "auth_required"
    failures = of_type(world.stored(), "agent.failed")
    assert [event["error"]["code"] for event in failures] == ["auth_required"] * 3


async def test_updates_before_the_session_exists_are_kept(world, session_with):
    agent = world.agent(on={"session/new": f"/say early\n{update('novelty')}"})
    async with session_with(agent) as session:
        assert (await finish(session, "/say late")).outcome == "completed"
    assert said(world.stored()) == "earlylate"
    assert len(of_type(world.stored(), "agent.update")) == 1


async def test_an_exit_in_mid_turn_keeps_the_output_and_ends_the_children(world, session_with):
    async with session_with(world.agent()) as session:
        for status in (0, 9):
            turn = await session.prompt(f"/spawn setsid\n/stderr oh no\n/say bye\n/exit {status}")
            child = await spawned_pid(turn.events())
            result = await turn.wait()
            assert result.reason == "agent_exited"
            assert result.text[-3:] == "bye"
            assert is_alive(child) is False
            assert f"status {status}" in result.error.message
            assert "oh no" in result.error.message
        assert len(json.loads((await finish(session, "/recall")).text)) == 2


async def test_an_agent_whose_engine_died_is_replaced_with_no_replay(world, session_with, caplog):
    async with session_with(world.agent()) as session:
        error = (await finish(session, PEER_DISCONNECTED)).error
        events = await events_of(session, "/recall")
    assert error.code == "agent_runtime_error"
    assert error.confidence == "low"
    assert f"{CLASSIFIER_LINE} routing_code=agent_runtime_error" in caplog.text
    assert of_type(events, "agent.started")[0]["resumed"]
    assert json.loads(said(world.stored())) == [PEER_DISCONNECTED]
    assert not of_type(world.stored(), "agent.update")


@pytest.mark.parametrize(
    "script", [{"on": {"session/load": "/error -32002 Not found"}}, {"capabilities": {}}]
)
async def test_a_conversation_that_cannot_load_is_left_only_on_request(world, session_with, script):
    agent = world.agent(**script)
    async with session_with(agent) as session:
        await finish(session, "/say something\n/exit 1")
        for _ in range(2):
            error = (await finish(session, "/say unsent")).error
            assert error.code == "resume_failed"
            assert error.hint.endswith("--fresh") is True
        assert len(agent.received("session/new")) == 1
        assert len({each["params"]["sessionId"] for each in agent.received("session/load")}) <= 1
        results = [await turn.wait() for turn in await session.resume(fresh=True)]
    assert results[-1].text == "unsent"
    assert len(agent.received("session/new")) == 2


async def test_claudecode_is_not_passed_on(world, session_with, monkeypatch):
    monkeypatch.setenv("CLAUDECODE", "1")
    monkeypatch.setenv("OTHER", "1")
    async with session_with(world.agent()) as session:
        result = await finish(session, "/env CLAUDECODE\n/env OTHER")
    assert result.text == "CLAUDECODE=None\nOTHER=1\n"
