"""The flags of the verbs that have many: `run`, `resume`, `serve` and the bridges."""

from collections.abc import Callable
from pathlib import Path
from typing import Any, TypeVar

import click

from kandev_trio.cli.options import (
    Duration,
    OrDefault,
    agent_option,
    choice,
    complete_machine,
    complete_session,
)

F = TypeVar("F", bound=Callable[..., Any])


def _together(*decorators: Callable[[Any], Any]) -> Callable[[F], F]:
    def decorate(function: F) -> F:
        for decorator in reversed(decorators):
            function = decorator(function)
        return function

    return decorate


_settings = _together(
    agent_option,
    click.option(
        "--instructions",
        metavar="TEXT",
        help="Instructions for the agent to follow in every turn. '' removes them.",
    ),
    click.option(
        "--retry-for",
        type=OrDefault(Duration(0)),
        metavar="DURATION",
        help="Wait out rate limits and outages for this long, such as 8h. 0 is off.",
    ),
    click.option(
        "--max-cost",
        type=OrDefault(click.FLOAT),
        metavar="AMOUNT",
        help="Start no turn once the session has cost this much. 0 is off.",
    ),
    click.option(
        "--max-tokens",
        type=OrDefault(click.INT),
        metavar="N",
        help="Start no turn once it has used this many input and output tokens. 0 is off.",
    ),
    click.option(
        "--allow",
        metavar="RULE",
        multiple=True,
        help="Allow matching requests, such as 'shell(make test)' or 'edit(src/**)'.",
    ),
    click.option(
        "--deny", metavar="RULE", multiple=True, help="Deny matching requests. Overrides --allow."
    ),
)
_standalone = click.option(
    "--standalone", is_flag=True, help="Use no daemon; nothing keeps running afterwards."
)

session = _together(
    click.option("--agent", metavar="NAME", help="A preset, or an agent from config.toml."),
    click.option("--agent-command", metavar="'COMMAND ARGS'", help="Any other ACP agent."),
    click.option(
        "--machine",
        metavar="NAME",
        shell_complete=complete_machine,
        help="Run a new session on this machine from config.toml.",
    ),
    click.option(
        "--cwd",
        metavar="DIR",
        help="Where the agent works; with --machine and no --worktree, a folder there. "
        "[default: here]",
    ),
    click.option("--worktree", is_flag=True, help="Give a new session its own git worktree."),
    click.option("--base", metavar="REF", help="What the worktree starts from. [default: HEAD]"),
    click.option("--setup", metavar="COMMAND", help="Run this in the worktree, before the agent."),
    click.option(
        "--permissions",
        type=choice("ask", "reads", "allow", "deny"),
        help="How the agent's requests are answered. [default: ask]",
    ),
    click.option("--model", metavar="MODEL", help="One of the agent's models."),
    click.option("--mode", metavar="MODE", help="One of the agent's modes; some never ask."),
    _settings,
    click.option(
        "--mcp-config",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="MCP servers for the agent, as JSON with mcpServers.",
    ),
)

run = _together(
    click.option(
        "-s",
        "--session",
        "name",
        metavar="NAME",
        shell_complete=complete_session,
        help="Create or continue this session.",
    ),
    click.option(
        "-c", "--continue", "latest", is_flag=True, help="Continue this folder's latest session."
    ),
    session,
    click.option(
        "--attach",
        type=click.Path(allow_dash=True),
        metavar="FILE|-",
        multiple=True,
        help="A text file or an image; - is stdin.",
    ),
    click.option(
        "--timeout", type=Duration(0, min_open=True), help="Cancel a turn after this long."
    ),
    click.option(
        "--until", metavar="COMMAND", help="Prompt again until this shell command exits 0."
    ),
    click.option(
        "--output-schema",
        type=click.Path(path_type=Path),
        metavar="FILE",
        help="Prompt again until the last message matches this JSON Schema.",
    ),
    click.option(
        "--max-attempts", type=int, metavar="N", help="Give up after N checks. [default: 3]"
    ),
    click.option("--detach", is_flag=True, help="Return once the prompt is stored."),
    _standalone,
)

resume = _together(
    click.option("--fresh", is_flag=True, help="Continue in a new conversation."),
    _settings,
    _standalone,
)

serve = _together(
    click.option(
        "--host", default="127.0.0.1", show_default=True, help="The address to listen on."
    ),
    click.option(
        "--port",
        type=click.IntRange(0, 65535),
        help="0 is any free one. [default: this home's last one, if it is free]",
    ),
    click.option(
        "--allow-insecure-host", is_flag=True, help="Allow a --host that is not loopback."
    ),
    click.option(
        "--grace",
        type=Duration(0),
        default=5,
        show_default=True,
        help="How long a shutdown may wait.",
    ),
    click.option(
        "--restart",
        type=choice("manual", "auto", "never"),
        default="manual",
        show_default=True,
        help="manual: on request. auto: also when the agent runtime dies.",
    ),
    click.option("--resume-stopped", is_flag=True, help="At startup, resume interrupted turns."),
    click.option(
        "--keep-turns",
        type=Duration(0),
        default=0,
        help="After SIGTERM, SIGHUP or a crash, agents keep working this long for the next daemon.",
    ),
    click.option(
        "--log-format",
        type=choice("text", "json"),
        default="text",
        help="The format of the log on stderr.",
    ),
    click.option("--on-demand", type=Duration(0, min_open=True), hidden=True),
    click.option("--inherit", type=click.IntRange(3, 2**31 - 1), hidden=True),
)
