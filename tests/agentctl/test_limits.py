"""Usage limits, cost across processes, and the errors that JSON-RPC and ACP set apart."""

import json
from datetime import UTC, datetime, timedelta

import pytest

import kandev_trio
from kandev_trio.agentctl.faults import local_zone
from kandev_trio.protocol import link
from tests.agentctl.helpers import Wire, finish, notification, stdout, update

CLAUDE = {
    "protocolVersion": 1,
    "agentInfo": {"name": "@agentclientprotocol/claude-agent-acp", "version": "1"},
    "agentCapabilities": {"loadSession": True},
}
UNREAD = {"jsonrpc": "2.0", "id": None, "error": {"code": -32700, "message": "Parse error"}}


def claude(world):
    return world.agent(on={"initialize": f"/result {json.dumps(CLAUDE)}"})


def limited(text):
    error = {"code": -32603, "message": text, "data": {"errorKind": "rate_limit"}}
    return f"/error {json.dumps(error)}"


@pytest.mark.parametrize(
    ("setting", "hours"),
    [
        ("Asia/Kolkata", 5.5),
        (":Asia/Tokyo", 9),
        ("IST-5:30", 5.5),
        ("AAA5BBB,M3.2.0,M11.1.0", -4),
        ("", 0),
        ("No/Such", 0),
        ("/dev/zero", 0),
    ],
)
def test_an_agents_zone_is_what_its_tz_says(setting, hours):
    summer = datetime(2026, 7, 1, tzinfo=local_zone({"TZ": setting}))
    assert summer.utcoffset() == timedelta(hours=hours)


async def test_a_time_without_a_zone_is_the_agents_and_a_field_outranks_it(world, session_with):
    lifts = datetime.now(UTC).replace(second=0, microsecond=0) + timedelta(hours=3)
    refusal = limited(f"You've hit your limit. Try again at {lifts + timedelta(hours=9):%H:%M}.")
    limit = {"status": "rejected", "resetsAt": int(lifts.timestamp()) + 42}
    told = update("usage_update", used=1, size=9, _meta={"_claude/rateLimit": limit})
    async with session_with(world.agent(), env={"TZ": "Asia/Tokyo"}) as session:
        error = (await finish(session, f"{told}\n{refusal}")).error
        assert error.code == "quota_exceeded"
        assert error.retry_at == f"{lifts:%FT%R}:42Z"
        error = (await finish(session, refusal)).error
        assert error.code == "quota_exceeded"
        assert error.retry_at == f"{lifts:%FT%T}Z"
        assert f"{lifts:%F %T} UTC" in error.hint
        outage = refusal.replace("rate_limit", "overloaded").replace("again", "later")
        error = (await finish(session, f"{told}\n{outage}")).error
        assert error.code == "provider_unavailable"
        assert error.retry_at is None
        error = (await finish(session, "/error -32603 Build broke, retry in 5s")).error
        assert kandev_trio.to_json(error)["retry_at"] is None


async def test_claudes_reason_for_a_refused_login_is_in_the_error(world, session_with):
    async with session_with(claude(world)) as session:
        error = (await finish(session, "/say It has expired.\n/error -32000 No")).error
        assert error.code == "auth_required"
        assert "It has expired." in error.message


async def test_only_claudes_last_words_are_taken_for_a_refused_login(world):
    world.configure(mine=claude(world), other=world.agent())
    daemon = await world.serve()
    for name, answer in (("mine", ""), ("other", "Expired.")):
        await world.cli("run", "-s", name, "--agent", name, "/say Expired.\n/error -32000 No")
        assert (await daemon.act("session.report", session_id=name))["last_answer"] == answer


def test_a_turn_with_only_claudes_reason_for_a_refused_login_is_empty():
    wire = Wire(name=CLAUDE["agentInfo"]["name"])
    content = {"type": "text", "text": "Expired."}
    wire.send(notification(sessionUpdate="agent_message_chunk", content=content))
    wire.send({"id": json.loads(wire.written[0])["id"], "error": {"code": -32000, "message": "No"}})
    assert wire.emitted[-1].empty


async def test_claudes_total_carries_on_from_its_last_clean_exit(world, session_with):
    def costs(amount):
        return update("usage_update", used=1, size=9, cost={"amount": amount, "currency": "USD"})

    async with session_with(claude(world)) as session:
        await finish(session, f"/say a\n{costs(1)}\n/error -32000 This stops it cleanly")
        await finish(session, f"{costs(3)}\n/exit 9")
        await finish(session, costs(5))
        assert session.usage.cost == 1 + 2 + 4


async def test_a_prompt_that_the_agent_calls_cancelled_is_no_failure(world, session_with):
    async with session_with(world.agent()) as session:
        result = await finish(session, "/error -32800 Request cancelled")
        assert result.outcome == "cancelled"
        assert result.reason == "agent"
        assert result.error is None


async def test_an_error_with_a_null_id_ends_the_open_request(world, session_with):
    async with session_with(world.agent()) as session:
        line = json.dumps(UNREAD).encode() + b"\n"
        error = (await finish(session, f"{stdout(line)}\n/hang")).error
        assert error.code == "protocol_error"
        assert "Parse error" in error.message


def test_an_error_with_a_null_id_after_a_notification_answers_nothing():
    wire = Wire()
    wire.conversation.cancel(link.Cancel(await_commands=False))
    assert not wire.conversation.receive(json.dumps(UNREAD).encode())
    assert wire.emitted == []
