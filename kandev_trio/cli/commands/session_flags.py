"""The flags that describe a session, which `run`, `resume` and the bridges share.

Those for its settings are made from `protocol.settings`. All are read and checked before a daemon
is started or anything is changed.
"""

import os
import re
import shlex
from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from pathlib import Path, PurePath
from subprocess import DEVNULL, CalledProcessError
from typing import Any, NamedTuple, TypedDict

import click
import orjson
import trio

from kandev_trio.api.port import Port
from kandev_trio.cli.options import (
    Decorator,
    Duration,
    OrDefault,
    choice,
    complete_machine,
    together,
)
from kandev_trio.protocol import limits
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.rules import PATH_KINDS, parse_rule, sift_allow_rules
from kandev_trio.protocol.settings import SETTINGS, Policy, SettingChanges
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.support.files import read_text
from kandev_trio.support.home import Home

_GIT_SECONDS = 10
# Git sets these for its hooks, and they would give every folder the same repository.
_GIT_OVERRIDES = ("GIT_DIR", "GIT_COMMON_DIR", "GIT_WORK_TREE")
_COMMENT_OR_STRING = (
    r"//.*|/\*(?s:.*?)\*/"
    r"""|(["'])(?:\\["'\\/bfnrtu\n]|(?!\1)[^\\])*+(?:\1|(?P<unknown_escape>\\.))"""
)


def _split_pairs(_: click.Context, __: click.Parameter, typed: Sequence[str]) -> dict[str, str]:
    pairs = {}
    for each in typed:
        name, equals, chosen = each.partition("=")
        if not (name and equals):
            raise click.BadParameter(f"{each!r} is not ID=VALUE, such as effort=high.")
        pairs[name] = chosen
    return pairs


# How click reads a setting's flag, by its placeholder. Any other placeholder is plain text.
_READ_AS: dict[str, dict[str, Any]] = {
    "DURATION": {"type": OrDefault(Duration(0))},
    "AMOUNT": {"type": OrDefault(click.FLOAT)},
    "PERCENT": {"type": OrDefault(lambda word, *at: click.FLOAT(word.removesuffix("%"), *at))},
    "N": {"type": OrDefault(click.INT)},
    "": {"default": None},
    "PATTERN": {"multiple": True},
    "RULE": {"multiple": True},
    "ID=VALUE": {"multiple": True, "callback": _split_pairs},
    "FILE": {"type": click.Path(path_type=Path)},
    "POLICY": {
        "type": choice(*(each.value for each in Policy)),
        "metavar": None,  # The help lists the choices instead.
        "callback": lambda _, __, word: word and Policy(word),
    },
}


def setting_options() -> Decorator:
    """The flag of each setting, as `read_settings` takes them."""
    options = []
    for name, setting in SETTINGS.items():
        if setting.flag:
            flag, _, placeholder = setting.flag.partition(" ")
            how: dict[str, Any] = {"metavar": placeholder or None} | _READ_AS.get(placeholder, {})
            options.append(click.option(flag, name, help=setting.help, **how))
    return together(*options)


session_options = together(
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
    click.option(
        "--sandbox",
        is_flag=True,
        help="Confine a new session, and allow all that it does inside. Implies --worktree.",
    ),
    click.option("--base", metavar="REF", help="What the worktree starts from. [default: HEAD]"),
    click.option(
        "--into", metavar="BRANCH", help="The branch to merge into; it is made if need be."
    ),
    click.option("--setup", metavar="COMMAND", help="Run this in the worktree, before the agent."),
    setting_options(),
)
standalone_option = click.option(
    "--standalone", is_flag=True, help="Use no daemon; nothing keeps running afterwards."
)


class SessionOptions(TypedDict):
    """What click makes of `session_options`. Each setting comes too, under its own name."""

    agent: str | None
    agent_command: str | None
    machine: str | None
    cwd: str | None
    worktree: bool
    sandbox: bool
    base: str | None
    into: str | None
    setup: str | None


class SessionFlags(NamedTuple):
    """What `session_options` ask for."""

    create: r.CreateSession
    """The request that makes a new session of them."""
    settings: SettingChanges
    """The settings as they were typed, for `change_settings`."""
    cwd_was_named: bool


def read_session_flags(options: SessionOptions) -> SessionFlags:
    """Check the values of `session_options`."""
    agent, command, machine = options["agent"], options["agent_command"], options["machine"]
    if agent is not None and command is not None:
        raise InvalidRequest("--agent and --agent-command cannot be used together")
    if options["sandbox"] and machine is not None:
        raise InvalidRequest("--sandbox and --machine cannot be used together")
    is_here = machine is None or options["worktree"]
    settings = read_settings(options)
    create = r.CreateSession(
        agent=agent,
        command=None if command is None else _split_command(command, machine),
        machine=machine,
        cwd=folder_here(options["cwd"]) if is_here else _folder_there(options["cwd"]),
        worktree=options["worktree"],
        sandbox=options["sandbox"],
        base=options["base"],
        into=options["into"],
        setup=options["setup"],
        env=r.sendable_environment(os.environ),
        **_request_fields(settings, None),
    )
    return SessionFlags(create, settings, cwd_was_named=options["cwd"] is not None)


def read_settings(options: Mapping[str, object]) -> SettingChanges:
    """Check the values of `setting_options`. A refusal names the flag, or the file."""
    given = {}
    for name, setting in SETTINGS.items():
        found: Any = options.get(name)
        if setting.flag is None or found in (None, (), {}):
            continue
        given[name] = found
        if setting.parse:
            given[name] = read_json(found)
            setting.parse(given[name], str(found))
        elif setting.check and not isinstance(found, dict):  # Pairs are checked once merged.
            setting.check(found, setting.flag.split()[0])
    settings = SettingChanges(**given)
    _warn_of_weak_denials(settings.deny or (), is_sandboxed=bool(options.get("sandbox")))
    _warn_of_config()
    sifted = sift_allow_rules(settings.allow or ())
    if sifted.warning:
        _warn(f"--allow: {sifted.warning}")
    return evolve(settings, allow=sifted.usable or None)


async def change_settings(
    port: Port, session: SessionInfo, settings: SettingChanges
) -> SessionInfo:
    """Give a session the settings that were typed, if any were."""
    changed = _request_fields(settings, session)
    # An archived session is about to refuse the turn, and a refused command must change nothing.
    if not changed or session.archived:
        return session
    lists = {name: getattr(session, name) for name in changed if isinstance(changed[name], tuple)}
    return await port.call(r.UpdateSession(session_id=session.id, edited_from=lists, **changed))


def _request_fields(settings: SettingChanges, session: SessionInfo | None) -> dict[str, Any]:
    """A request replaces a setting whole, but a repeatable flag adds to what `session` has."""
    fields: dict[str, Any] = {}
    for name, setting in SETTINGS.items():
        typed = getattr(settings, name, None)
        if isinstance(typed, tuple):
            fields[name] = tuple(dict.fromkeys(getattr(session, name, ()) + typed))
        elif isinstance(typed, Mapping) and not setting.parse:
            pairs = {**getattr(session, name, {}), **typed}
            fields[name] = {key: chosen for key, chosen in pairs.items() if chosen}  # `ID=` drops.
        elif typed is not None:
            fields[name] = typed
    return fields


def _warn(warning: str) -> None:
    click.echo(f"Warning: {warning}", err=True)


def _warn_of_config() -> None:
    """The daemon's own warning goes to its log, which nobody may be reading."""
    context = click.get_current_context()
    with suppress(InvalidRequest):  # Whoever needs the file refuses it.
        home = Home(context.params.get("home") or context.obj)
        home.warn_once(home.read_config(), _warn)


def _warn_of_weak_denials(deny: Iterable[str], *, is_sandboxed: bool) -> None:
    for rule in map(parse_rule, deny):
        if rule.kind == "read" or (rule.kind == "fetch" and not is_sandboxed):
            where = " outside a sandbox" if rule.kind == "fetch" else ""
            _warn(
                f"rules see only what the agent asks, and most agents {rule.kind} "
                f"without asking, so {rule.text!r} may never apply{where}."
            )
        if rule.kind in PATH_KINDS and _looks_absolute(rule.pattern or ""):
            _warn(
                f"the path in {rule.text!r} starts at the session's folder. "
                "For an absolute path, begin with //."
            )


def _looks_absolute(pattern: str) -> bool:
    root, *below = PurePath(pattern).parts or ("",)
    return root == "/" and bool(below) and Path(root, below[0]).is_dir()


def folder_here(named: str | None) -> str:
    """The real path of a folder on this machine, by default the current one."""
    try:
        path = os.path.realpath(Path(named or ".").expanduser())
    except (OSError, RuntimeError):
        raise InvalidRequest(f"no such folder: {named or 'the current one was removed'}") from None
    if not os.path.isdir(path):  # noqa: PTH112 (unlike Path's, it never raises)
        raise InvalidRequest(f"no such folder: {named}")
    return path


def _folder_there(named: str | None) -> str:
    """A folder on another machine. A relative one means the same path as here.

    Nothing is resolved, since only that machine knows its `~` and its links.
    """
    if named and named.startswith(("~", "/")):
        return str(Path(named))
    return os.path.normpath(Path(folder_here(None), named or "."))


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


def read_json(path: Path) -> Json:
    """Read a file of JSON, which may have comments and trailing commas."""
    import json

    import pyjson5

    source = read_text(path)
    try:
        decoded = pyjson5.decode(source, maxdepth=limits.JSON_DEPTH)
        _check_escapes(path, source)
        # Through JSON again, which has no NaN, and no integer that we could not send.
        return orjson.loads(json.dumps(decoded, allow_nan=False))
    except pyjson5.Json5NestingTooDeep:
        raise InvalidRequest(f"{path}: not valid JSON: nested too deeply") from None
    except pyjson5.Json5DecoderException as error:
        raise InvalidRequest(f"{path}{_explain_json5(error.message or '', source)}") from None
    except ValueError as error:
        raise InvalidRequest(f"{path}: not valid JSON: {error}") from None


def _check_escapes(path: Path, source: str) -> None:
    r"""JSON5 would read a schema's pattern "\d+" as "d+"."""
    for found in re.finditer(_COMMENT_OR_STRING, source) if "\\" in source else ():
        if escape := found["unknown_escape"]:
            line = source.count("\n", 0, found.end()) + 1
            raise InvalidRequest(
                f"{path}, line {line}: not valid JSON: write {escape} as \\{escape}"
            )


def _explain_json5(message: str, source: str) -> str:
    """Put "Expected b'comma' or U+007d near 18" into a person's terms."""
    place = ""
    if found := re.search(r"( starting)? near (\d+)", message):
        before = source[: max(0, int(found[2]) - 1)].split("\n")
        place = f", line {len(before)}, column {len(before[-1]) + 1}"
        message = re.sub(r"\bb'([^']*)'", r"\1", message.replace(found[0], ""))
    message = re.sub(r"U\+([0-9a-f]+)", lambda code: repr(chr(int(code[1], 16))), message)
    return f"{place}: not valid JSON: {message}"


async def repository_of(folder: str) -> trio.Path | None:
    """The git folder that all worktrees of the folder's repository share, or None if in none."""
    command = ("git", "-C", folder, "rev-parse", "--git-common-dir")
    env = {name: it for name, it in os.environ.items() if name not in _GIT_OVERRIDES}
    with trio.move_on_after(_GIT_SECONDS) as waiting, suppress(OSError, CalledProcessError):
        found = await trio.run_process(command, capture_stdout=True, stderr=DEVNULL, env=env)
        return await trio.Path(folder, os.fsdecode(found.stdout.removesuffix(b"\n"))).resolve()
    if waiting.cancelled_caught:
        raise InvalidRequest(f"git has not answered about {folder} in {_GIT_SECONDS} s")
    return None
