"""Real agents' plans, their own options, and logging in with `authenticate`."""

import pytest

from tests.harness import of_type, said

pytestmark = pytest.mark.agents

PLAN = "Drop the legacy table"
PLANNING = {
    "claude": ("--mode", "plan"),
    "codex": ("--agent-option", "collaboration_mode=plan"),
    "gemini": ("--mode", "plan"),
}
EFFORT = {"claude": "effort", "codex": "reasoning_effort"}


@pytest.mark.parametrize("real", PLANNING, indirect=True)
async def test_a_plan_is_a_plan_and_its_approval_ends_plan_mode_for_good(world, real):
    result = await real.run(f"PROPOSE:{PLAN}", *PLANNING[real.name], "--permissions", "allow")
    asked = of_type(result.events, "permission.requested")[-1]["payload"]
    assert (asked["kind"], asked["plan"].strip()) == ("plan", PLAN)
    assert "MODE_UPDATE" not in said(result.events)
    session = (await world.cli("show", "s", "--format", "json")).json["session"]
    assert (session["mode"] or session["agent_options"]["collaboration_mode"]) == "default"


@pytest.mark.parametrize("real", ["codex"], indirect=True)
async def test_allow_gets_through_a_permission_profile(world, real):
    settings = world.user / ".codex/config.toml"
    wanted = "features = { request_permissions_tool = true,"
    settings.write_text(settings.read_text().replace("features = {", wanted))
    events = (await real.run("PROFILE:network", "--permissions", "allow")).events
    (asked,) = of_type(events, "permission.requested")
    assert [each["kind"] for each in asked["options"]].count("allow_once") == 2
    assert of_type(events, "permission.resolved")[0]["option_id"] == "allow_permissions_turn"


@pytest.mark.parametrize("real", EFFORT, indirect=True)
async def test_effort_is_listed_and_reaches_the_provider(world, real):
    checked = await world.cli("agents", "--check", real.name, "--format", "json")
    assert "low" in checked.json["abilities"]["agent_options"][EFFORT[real.name]]
    assert (await real.run("SAY:hi", "--agent-option", f"{EFFORT[real.name]}=low")).status == 0
    assert '"effort": "low"' in real.last_request


@pytest.mark.parametrize("real", ["codex"], indirect=True)
async def test_auth_method_logs_in_an_agent_that_would_refuse(world, real, monkeypatch):
    (world.user / ".codex/config.toml").write_text('cli_auth_credentials_store = "file"')
    monkeypatch.setenv("OPENAI_API_KEY", "sk-stub-0123456789abcdef")
    assert (await world.cli("agents", "--check", "codex")).status == 1
    world.configure('[agents.codex]\nauth_method = "api-key"')
    assert (await world.cli("agents", "--check", "codex")).status == 0
