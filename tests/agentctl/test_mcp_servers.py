"""MCP servers are filled in at each start, and what cannot be is named."""

import subprocess

import pytest

from kandev_trio.agentctl.mcp_servers import fill_mcp_servers
from kandev_trio.protocol.link import Start
from kandev_trio.protocol.masking import mcp_secrets
from kandev_trio.protocol.mcp import parse_mcp_servers

SECRET = "opensesame-8f3a91c2"
ENV = {"A": "north", "EMPTY": "", "ODD": "${A}; echo \\1", "HOME": "/h", "MY_TOKEN": SECRET}


def fill(given, cwd="/w/project", **env):
    servers = parse_mcp_servers(given, "f")
    start = Start(command=("a",), cwd=cwd, env=ENV | env, tag="t", timeout=1, mcp_servers=servers)
    start, notices = fill_mcp_servers(start)
    return start.mcp_servers, "\n".join(notice.message for notice in notices)


def everywhere(text):
    return {
        "local": {"command": "true", "args": [text], "env": {"X": text}},
        "remote": {"url": text, "headers": {"X": text}},
    }


def values(servers):
    local, remote = servers["local"], servers["remote"]
    return {*local.args, local.env["X"], remote.url, remote.headers["X"]}


@pytest.mark.parametrize(
    ("written", "filled"),
    [
        ("${A}/${env:A}", "north/north"),
        ("${A:-x} ${EMPTY:-y} ${UNSET:-http://z} ${UNSET:-}", "north y http://z "),
        ("${UNSET:-${A}/x}", "north/x"),
        ("<${EMPTY}>", "<>"),
        ("${ODD}", ENV["ODD"]),
        ("${workspaceFolder}${/}${workspaceFolderBasename} ${userHome}", "/w/project/project /h"),
        ("$A pa$$ ${", "$A pa$$ ${"),
    ],
)
def test_variables_are_filled(written, filled):
    servers, warnings = fill(everywhere(written))
    assert values(servers) == {filled}
    assert warnings == ""


@pytest.mark.parametrize("written", ["${UNSET}", "${env:UNSET}", "${input:key}", "${config:a.b}"])
def test_what_cannot_be_filled_is_named_and_passed_on(written):
    servers, warnings = fill(everywhere(written))
    assert values(servers) == {written}
    assert warnings.count(written) == 2


def test_no_key_is_dropped_in_silence():
    servers = {"a": {"command": "true", "cwd": "x", "headers": {}}, "b": {"url": "u", "env": {}}}
    _, warnings = fill({"mcpServers": servers, "theme": 1})
    assert all(f"'{key}'" in warnings for key in ("cwd", "headers", "env", "theme"))
    assert fill({"mcpServers": {}, "servers": servers}) == (
        {},
        "MCP config: ignoring 'servers', which ACP cannot pass on",
    )


def test_a_variable_that_the_servers_env_sets_is_left_to_the_server():
    env = {"A": "Bearer ${MY_TOKEN}", "HOME": "${HOME}"}
    servers, warnings = fill({"s": {"command": "true", "args": ["${A}", "${HOME}"], "env": env}})
    assert servers["s"].args == ("${A}", "/h")
    assert servers["s"].env["A"] == f"Bearer {SECRET}"
    assert "${A}" in warnings


def test_a_shell_fills_its_own_script():
    script = 'X=own; printf "%s|" "${ODD}" "${env:A}" "${X:-no}" "${1:-one}" "${workspaceFolder}"'
    servers, warnings = fill({"s": {"command": "sh", "args": ["-ec", script]}})
    shell = servers["s"]
    said = subprocess.check_output([shell.command, *shell.args], env=shell.env, text=True)
    assert said == f"{ENV['ODD']}|north|own|one|/w/project|"
    assert warnings == ""


@pytest.mark.parametrize(
    ("flags", "filled"),
    [
        (["start.sh", "-c"], "north"),
        (["-c", "-e"], "${A}"),
        (["-c", "--"], "${A}"),
        (["-euo", "pipefail", "-c"], "${A}"),
    ],
)
def test_the_script_is_the_first_word_after_the_shells_own_flags(flags, filled):
    servers, _ = fill({"s": {"command": "sh", "args": [*flags, "${A}"]}})
    assert servers["s"].args[-1] == filled


def test_the_command_is_made_absolute_on_the_agents_path_and_folder(tmp_path):
    for folder in ("bin", "own"):
        (tmp_path / folder).mkdir()
        (tmp_path / folder / "tool").symlink_to("/bin/sh")
    given = {
        "on-path": {"command": "tool"},
        "relative": {"command": "./own/tool"},
        "own-path": {"command": "tool", "env": {"PATH": "own"}},
        "missing": {"command": "sh"},
    }
    servers, warnings = fill(given, cwd=str(tmp_path), PATH="bin")
    found = [f"{tmp_path}/{folder}/tool" for folder in ("bin", "own", "own")]
    assert [server.command for server in servers.values()] == [*found, "sh"]
    assert warnings == "MCP server 'missing': cannot find the command 'sh'"


@pytest.mark.parametrize(
    "server",
    [
        {"command": "true", "env": {"API_KEY": "${PLAIN}"}},
        {"command": "true", "args": ["${MY_TOKEN}"]},
        {"url": "http://localhost/${MY_TOKEN}/mcp"},
        {"command": "true", "args": ["${GITHUB_PAT}"]},
        {"command": "true", "env": {"DB_PASS": "${PLAIN}"}},
    ],
)
def test_a_filled_secret_is_known_by_its_place_or_its_variable(server):
    assert mcp_secrets(fill({"s": server}, PLAIN=SECRET, GITHUB_PAT=SECRET)[0]) == [SECRET]


def test_opencodes_own_file_is_understood():
    local = {"type": "local", "command": ["true", "{env:A}"], "environment": {"X": "{env:A}"}}
    remote = {"type": "remote", "url": "{env:A}", "headers": {"X": "{env:A}"}, "enabled": True}
    servers, warnings = fill({"theme": "plain", "mcp": {"local": local, "remote": remote}})
    assert values(servers) == {"north"}
    assert (servers["local"].command.endswith("/true"), servers["remote"].type) == (True, "http")
    assert warnings == "MCP config: ignoring 'theme', which ACP cannot pass on"
