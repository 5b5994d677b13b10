"""Rules fit the requests that real agents send. The shapes are from their wires."""

import json

import pytest

import kandev_trio
from kandev_trio.agentctl.asking import complete
from kandev_trio.agentctl.quirks import mcp_server_in_title
from kandev_trio.permissions import policy
from kandev_trio.protocol import link
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.settings import Policy
from kandev_trio.protocol.values import evolve
from kandev_trio.workspace.paths import resolve_paths
from tests.agentctl.helpers import Wire
from tests.permissions.test_rules import edit, shell, verdict
from tests.session import machine as m


def judged(asked, *arguments, **rules):
    """The verdict, where no path has a symlink in it."""
    options = shell("").request.options
    request = evolve(asked.request, options=options)
    script = shell(request.payload.command).script if request.payload.kind == "shell" else None
    asked = evolve(asked, request=request, real_paths=request.paths, script=script)
    return verdict(asked, *arguments, **rules)


# Codex leaves the quotes around a script that needs both kinds.
SCRIPT, QUOTED = "git commit -m 'Done!'", "\"git commit -m 'Done\"'!'\"'\""


def test_codexs_quotes_around_a_script_are_removed():
    asked = Wire().ask(kind="execute", title=SCRIPT, rawInput={"command": QUOTED})
    assert asked.request.payload.command == SCRIPT
    assert judged(asked, allow=["shell(git commit *)"]) == "allow"


def test_quotes_that_may_be_the_scripts_own_hide_nothing_from_a_denial():
    asked = Wire().ask(kind="execute", title="Run a command", rawInput={"command": QUOTED})
    assert judged(asked, allow=["shell(git commit *)"]) is None
    assert judged(asked, Policy.ALLOW, deny=["shell(git commit *)"]) == "reject"


@pytest.mark.parametrize("key", ["cwd", "workdir"])
@pytest.mark.parametrize(
    ("folder", "answer"), [("/project/lib", "allow"), ("/other", None), ("/project/.git", None)]
)
def test_no_rule_allows_a_command_that_is_to_run_outside_the_folder(key, folder, answer):
    asked = Wire().ask(kind="execute", rawInput={"command": "git clean -f", key: folder})
    assert judged(asked, allow=["shell(git clean *)"]) == answer
    assert asked.request.paths == (folder,)


PROMPT = 'Processing URLs and instructions from prompt: "{}"'


@pytest.mark.parametrize(
    ("title", "answer"),
    [
        ("Fetching content from: https://python.org/a", "allow"),
        (PROMPT.format("Sum up https://python.org/a"), "allow"),
        (PROMPT.format("Compare https://python.org/a and https://bad.org"), None),
        (PROMPT.format("Sum up https://python.org/a and what was cut..."), None),
    ],
)
def test_geminis_url_counts_if_its_title_shows_that_there_is_no_other(title, answer):
    assert judged(Wire().ask(kind="fetch", title=title), allow=["fetch(python.org)"]) == answer


def test_opencode_may_ask_about_an_outside_folder_before_it_has_named_the_file():
    wire = Wire()
    wire.tool(kind="edit", title="write", rawInput={})
    asked = wire.ask(kind="other", title="/out", locations=[{"path": "/out/a"}, {"path": "/out"}])
    assert judged(asked, Policy.ALLOW, deny=["edit(.env)"]) == "allow"
    assert judged(asked, deny=["edit(//out/a)"]) == "reject"


async def test_a_path_is_not_resolved_if_agents_differ_on_where_its_dots_lead(tmp_path):
    (tmp_path / "a/b").mkdir(parents=True)
    (tmp_path / "link").symlink_to("a/b")
    assert await resolve_paths(["a/b/../c"], str(tmp_path)) == (str(tmp_path.resolve() / "a/c"),)
    assert await resolve_paths(["link/../../c"], str(tmp_path)) is None


@pytest.fixture
def on_disk(tmp_path):
    """Judges a request in a project where some names are links, and `link` leads to it."""
    root = tmp_path.resolve()
    for folder in ("project/src", "project/shared", "elsewhere"):
        (root / folder).mkdir(parents=True)
    links = {"link": "project", "project/out": "../elsewhere", "project/.claude": "shared"}
    for name, target in (links | {"project/.env": "src/prod", ".keys": "project/src"}).items():
        (root / name).symlink_to(target)

    async def judge(asked, *arguments, **rules):
        cwd = str(root / "project")
        landmarks = policy.landmarks(m.record_with(**rules), Config())
        env = {"HOME": str(root)}
        start = link.Start(command=(), cwd=cwd, env=env, tag="", timeout=1, landmarks=landmarks)
        return verdict(await complete(asked, start), *arguments, cwd=cwd, **rules)

    return judge


async def test_a_cd_is_seen_through_only_if_it_really_stays_inside(on_disk, tmp_path):
    inside = {"src": True, tmp_path / "link/src": True, "out": False, "out/..": False}
    for folder, stays in inside.items():
        answer = await on_disk(shell(f"cd {folder} && make"), allow=["shell(make)"])
        assert answer == ("allow" if stays else None)


async def test_a_deny_rules_own_path_is_resolved(on_disk, tmp_path):
    for pattern in (f"/{tmp_path}/link/src/**", "~/.keys/pro?", ".env"):
        rules = {"deny": [f"edit({pattern})"]}
        assert await on_disk(edit("src/prod"), Policy.ALLOW, **rules) == "reject"
        assert await on_disk(edit("prod"), Policy.ALLOW, **rules) == "allow"


async def test_an_agents_settings_are_guarded_behind_a_link(on_disk):
    assert await on_disk(edit("shared/settings.json"), allow=["edit(**)"]) is None
    assert await on_disk(edit("src/settings.json"), allow=["edit(**)"]) == "allow"


async def test_a_deny_rule_that_is_added_to_a_running_agent_is_resolved_too(world):
    (world.work / "link").symlink_to(".")
    call = {"toolCallId": "t", "title": "Edit", "kind": "edit", "locations": [{"path": "key"}]}
    async with kandev_trio.open_supervisor() as supervisor:
        session = await supervisor.create_session(agent="demo", cwd=world.work, permissions="allow")
        assert "permission: allow" in (await session.run(f"/ask {json.dumps(call)}")).text
        await session.update(deny=["edit(link/key)"])
        assert "permission: reject" in (await session.run(f"/ask {json.dumps(call)}")).text


@pytest.mark.parametrize(
    ("given", "servers", "server"),
    [
        ({}, ["host", "a"], "host"),
        ({"description": "x"}, ["host"], None),
        ({}, ["host", "host.a"], None),
    ],
)
def test_opencodes_title_names_a_server_only_beyond_doubt(given, servers, server):
    tool = {"kind": "other", "title": "host_a_b", "rawInput": given}
    assert mcp_server_in_title(tool, servers) == server
