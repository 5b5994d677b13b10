"""Rules fit the requests that real agents send. The shapes are from their wires."""

import pytest

from kandev_trio.protocol.settings import Policy
from kandev_trio.protocol.values import evolve
from kandev_trio.workspace.paths import resolve_paths
from tests.agentctl.helpers import Wire
from tests.permissions.test_rules import shell, verdict


def judged(asked, *arguments, **rules):
    """The verdict, where no path has a symlink in it."""
    options = shell("").request.options
    request = evolve(asked.request, options=options)
    return verdict(evolve(asked, request=request, real_paths=request.paths), *arguments, **rules)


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
