"""Checks what was typed for `run` or a bridge, before anything is started or changed."""

import os
import re
import shlex
import stat
import sys
from contextlib import suppress
from pathlib import Path
from typing import Any

import click
import orjson

from kandev_trio.cli.commands.prompting import RunOptions
from kandev_trio.cli.commands.settings import Settings
from kandev_trio.protocol import limits, outputs
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.mcp import parse_mcp_servers
from kandev_trio.protocol.prompts import Attachment, check_prompt
from kandev_trio.protocol.requests import CreateSession, sendable_environment
from kandev_trio.protocol.settings import Policy
from kandev_trio.protocol.validation import check_count, check_shell_command, check_size
from kandev_trio.protocol.values import Json
from kandev_trio.support.files import decode_text, read_attachment, read_stdin_attachment, read_text


def run_options(
    *,
    prompt: str,
    unquoted: tuple[str, ...],
    name: str | None,
    latest: bool,
    agent: str | None,
    agent_command: str | None,
    machine: str | None,
    cwd: str | None,
    worktree: bool,
    base: str | None,
    setup: str | None,
    permissions: str | None,
    mcp_config: Path | None,
    attach: tuple[str, ...],
    timeout: float | None,
    until: str | None,
    output_schema: Path | None,
    max_attempts: int | None,
    detach: bool,
    standalone: bool,
    **settings: Any,
) -> RunOptions:
    if unquoted:
        raise InvalidRequest(
            f"put the prompt in quotes: {shlex.quote(' '.join((prompt, *unquoted)))}"
        )
    for clash, flags in (
        (name is not None and latest, "-s and -c"),
        (agent is not None and agent_command is not None, "--agent and --agent-command"),
        (detach and standalone, "--detach and --standalone"),
        (prompt == "-" and "-" in attach, "the prompt - and --attach -"),
        (attach.count("-") > 1, "--attach - and another --attach -"),
    ):
        if clash:
            raise InvalidRequest(f"{flags} cannot be used together")
    is_checked = until is not None or output_schema is not None
    for lacks, flag, needed in (
        (base is not None and not worktree, "--base", "--worktree"),
        (setup is not None and not worktree, "--setup", "--worktree"),
        (
            max_attempts is not None and not is_checked,
            "--max-attempts",
            "--until or --output-schema",
        ),
    ):
        if lacks:
            raise InvalidRequest(f"{flag} needs {needed}, which is not given")
    for flag, command in (("--until", until), ("--setup", setup)):
        if command is not None:
            check_shell_command(command, flag)
    if max_attempts is not None:
        check_count(max_attempts, "--max-attempts")
    options = RunOptions(
        name=name,
        latest=latest,
        agent=agent,
        command=None if agent_command is None else _split_command(agent_command, machine),
        machine=machine,
        cwd=folder(cwd) if machine is None or worktree else _folder_there(cwd),
        cwd_was_named=cwd is not None,
        worktree=worktree,
        base=base,
        setup=setup,
        settings=Settings(
            permissions=Policy(permissions) if permissions else None,
            mcp_servers=_read_mcp_servers(mcp_config) if mcp_config else None,
            **settings,
        ),
        attachments=tuple(map(_read_attachment, attach)),
        timeout=timeout,
        until=until,
        output_schema=_read_schema(output_schema) if output_schema else None,
        max_attempts=max_attempts,
        detach=detach,
        prompt=_read_prompt(prompt),
    )
    check_prompt(options.prompt, options.attachments)
    return options


def new_session(
    *,
    agent: str | None,
    agent_command: str | None,
    machine: str | None,
    cwd: str | None,
    worktree: bool,
    base: str | None,
    setup: str | None,
    permissions: str | None,
    mcp_config: Path | None,
    **typed: Any,
) -> CreateSession:
    """The request that `flags.session` alone stands for."""
    if agent is not None and agent_command is not None:
        raise InvalidRequest("--agent and --agent-command cannot be used together")
    settings = Settings(
        permissions=Policy(permissions or Policy.ASK),
        mcp_servers=_read_mcp_servers(mcp_config) if mcp_config else None,
        **typed,
    )
    settings.warn_of_weak_denials()
    return CreateSession(
        agent=agent,
        command=None if agent_command is None else _split_command(agent_command, machine),
        machine=machine,
        cwd=folder(cwd) if machine is None or worktree else _folder_there(cwd),
        worktree=worktree,
        base=base,
        setup=setup,
        env=sendable_environment(os.environ),
        **settings.fields(),
    )


def warn_of_unread_stdin(*files_read: str | Path | None) -> None:
    """Stdin is never read unasked: in a shell loop it holds the loop's own input."""
    stdin = os.fstat(0)
    if not (stat.S_ISFIFO(stdin.st_mode) or (stat.S_ISREG(stdin.st_mode) and stdin.st_size)):
        return
    for name in filter(None, files_read):
        with suppress(OSError):
            if os.path.samestat(stdin, Path(name).stat()):  # Such as /dev/stdin.
                return
    click.echo("Note: stdin is not read. To send it with the prompt, add: --attach -", err=True)


def _read_attachment(argument: str) -> Attachment:
    return read_stdin_attachment() if argument == "-" else read_attachment(Path(argument))


def _read_prompt(argument: str) -> str:
    if argument != "-":
        return argument
    # Room for a prompt at the limit, saved with a byte-order mark and Windows line ends.
    most = 2 * limits.PROMPT_BYTES + 3
    data = sys.stdin.buffer.read(most + 1) if sys.stdin else b""
    if len(data) > most:
        raise InvalidRequest("the prompt on stdin is too long; the limit is 4 MiB")
    return decode_text(data, "the prompt on stdin")


def folder(named: str | None) -> str:
    try:
        path = os.path.realpath(Path(named or ".").expanduser())
    except (OSError, RuntimeError):
        raise InvalidRequest(f"no such folder: {named or 'the current one was removed'}") from None
    if not os.path.isdir(path):  # noqa: PTH112 (unlike Path's, it never raises)
        raise InvalidRequest(f"no such folder: {named}")
    return path


def _folder_there(named: str | None) -> str:
    """A relative one means the same path as here. Only the machine knows its `~` and its links."""
    if named and named.startswith(("~", "/")):
        return str(Path(named))
    return os.path.normpath(Path(folder(None), named or "."))


def _split_command(typed: str, machine: str | None) -> tuple[str, ...]:
    try:
        program, *arguments = shlex.split(typed) or [""]
    except ValueError as error:
        raise InvalidRequest(f"--agent-command: {str(error).lower()}") from None
    if not program:
        raise InvalidRequest("--agent-command is empty")
    # The agent starts in the session's folder, which may be another.
    if "/" in program and machine is None:
        program = os.path.abspath(os.path.expanduser(program))  # noqa: PTH100, PTH111
    return (program, *arguments)


def _read_mcp_servers(path: Path) -> Json:
    servers = _read_json(path)
    parse_mcp_servers(servers, str(path))
    return servers


def _read_schema(path: Path) -> Json:
    schema = _read_json(path)
    outputs.check_schema(schema, str(path))
    if warning := outputs.warning_about(schema, str(path)):
        click.echo(f"Warning: {warning}", err=True)
    return schema


def _read_json(path: Path) -> Json:
    text = read_text(path)
    try:
        return orjson.loads(text)
    except orjson.JSONDecodeError:  # json5 is too slow for a large file that does not need it.
        return _parse_commented_json(text, path)


def _parse_commented_json(text: str, path: Path) -> Json:
    import json

    import json5

    check_size(len(text), str(path), limits.MCP_SERVERS_BYTES)
    try:
        # Through JSON again, because json5 leaves an escaped surrogate pair in two halves.
        return orjson.loads(json.dumps(json5.loads(text)))
    except RecursionError:
        raise InvalidRequest(f"{path}: not valid JSON: nested too deeply") from None
    except ValueError as error:
        if found := re.fullmatch(r"<string>:(\d+) (.*) at column (\d+)", str(error), re.S):
            place = f"{path}, line {found[1]}, column {found[3]}"
            raise InvalidRequest(f"{place}: not valid JSON: {found[2]}") from None
        raise InvalidRequest(f"{path}: not valid JSON: {error}") from None
