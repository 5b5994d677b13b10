"""MCP files as people keep them."""

import pytest

from kandev_trio import InvalidRequest
from kandev_trio.cli.commands.session_flags import read_json
from kandev_trio.protocol.mcp import McpServer, parse_mcp_servers

X = {"command": "x"}


@pytest.mark.parametrize(
    ("given", "names"),
    [
        ({"servers": {"a": X}, "inputs": [], "$schema": "s"}, ["a"]),
        ({"servers": {"command": X, "url": X}}, ["command", "url"]),
        ({"servers": {}}, []),
        ({"servers": X, "inputs": X}, ["servers", "inputs"]),
        ({"servers": {"disabled": True}, "a": X}, ["a"]),
        ({"off": X | {"enabled": False}, "a": X}, ["a"]),
        ({"mcpServers": {"servers": X}}, ["servers"]),
        ({"mcp": {"a": {"type": "local", "command": ["x"]}}}, ["a"]),
        ({"mcp": {"a": {"type": "local", "command": ("x",)}}}, ["a"]),  # As in a request.
        ({"mcp": X}, ["mcp"]),
    ],
)
def test_servers_is_a_wrapper_unless_it_is_a_server(given, names):
    assert parse_mcp_servers(given, "f") == dict.fromkeys(names, McpServer(command="x"))


def test_other_tools_spellings_are_honoured():
    given = {
        "a": X | {"env": {"PORT": 80}, "disabled": False, "enabled": True},
        "b": {"serverUrl": "u", "type": "streamableHttp"},
    }
    assert parse_mcp_servers(given, "f") == {
        "a": McpServer(command="x", env={"PORT": "80"}),
        "b": McpServer(type="http", url="u"),
    }


def test_a_file_cannot_set_our_own_fields():
    parsed = parse_mcp_servers({"a": X | {"variables": 1, "disabled": "no"}}, "f")
    assert parsed == {"a": McpServer(command="x", ignored_keys=("disabled", "variables"))}


def test_comments_and_trailing_commas_are_read_and_strings_are_left_alone(tmp_path):
    file = tmp_path / "mcp.json"
    file.write_text('// top\n{"a": {/* b */ "url": "http://h/*x*/,}\\ud83d\\ude00",},}')
    assert read_json(file) == {"a": {"url": "http://h/*x*/,}\N{GRINNING FACE}"}}


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ('// fine\n{"a": {}\n"b": {}}', "line 3, column 1: not valid JSON"),
        ("", "not valid JSON"),
        ('{"a": NaN}', "not valid JSON: Out of range float"),
        ('// "C:\\dev"\n{"a": "\\\\d",\n"b": "^\\w+"}', r"line 3: .* write \\w as \\\\w"),
        pytest.param("[" * 2000, "nested too deeply", id="deep"),
    ],
)
def test_a_broken_file_names_the_cause(tmp_path, text, cause):
    file = tmp_path / "mcp.json"
    file.write_text(text)
    with pytest.raises(InvalidRequest, match=cause):
        read_json(file)
