"""`run`: reads the prompt, finds or creates its session, queues the prompt and follows it."""

import os
import shlex
import stat
import sys
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple, Unpack

import click

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands import session_flags
from kandev_trio.cli.commands.follow import (
    Follower,
    ResultLine,
    cancelling_on_interrupt,
    run_with_audience,
)
from kandev_trio.cli.commands.permissions import Audience
from kandev_trio.cli.options import Duration, complete_session, format_or_result_option
from kandev_trio.cli.render import advice, describe
from kandev_trio.cli.render.screen import Screen
from kandev_trio.cli.runner import verb
from kandev_trio.protocol import codec, limits, outputs
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, NoSuchSession, RuntimeUnavailable
from kandev_trio.protocol.info import RUNTIME_UNAVAILABLE, SessionInfo
from kandev_trio.protocol.outcome import Cause, SessionState
from kandev_trio.protocol.prompts import Attachment, within_limit
from kandev_trio.protocol.validation import check_count, check_shell_command, check_size
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.support.files import decode_text, read_attachment, read_stdin_attachment
from kandev_trio.support.home import Home


class _Arguments(session_flags.SessionOptions):
    """What click makes of `run`'s command line."""

    prompt: str
    unquoted: tuple[str, ...]
    name: str | None
    latest: bool
    mcp_servers: Path | None
    attach: tuple[str, ...]
    timeout: float | None
    until: str | None
    output_schema: Path | None
    max_attempts: int | None
    interrupt: bool
    detach: bool
    standalone: bool
    output_format: str


class _RunFlags(NamedTuple):
    """What `run` was asked to do, checked as far as that can be without a supervisor."""

    name: str | None
    latest: bool
    session: session_flags.SessionFlags
    prompt: r.SendPrompt
    """Its `session_id` is filled in once the session is known."""
    detach: bool


@verb
@click.argument("prompt", metavar="PROMPT|-")
@click.argument("unquoted", nargs=-1, metavar="")
@click.option(
    "-s",
    "--session",
    "name",
    metavar="NAME",
    shell_complete=complete_session,
    help="Create or continue this session.",
)
@click.option(
    "-c", "--continue", "latest", is_flag=True, help="Continue this folder's latest session."
)
@session_flags.session_options
@click.option(
    "--attach",
    type=click.Path(allow_dash=True),
    metavar="FILE|-",
    multiple=True,
    help="A text file or an image; - is stdin.",
)
@click.option("--timeout", type=Duration(0, min_open=True), help="Cancel a turn after this long.")
@click.option("--until", metavar="COMMAND", help="Prompt again until this shell command exits 0.")
@click.option(
    "--output-schema",
    type=click.Path(path_type=Path),
    metavar="FILE",
    help="Prompt again until the last message matches this JSON Schema.",
)
@click.option("--max-attempts", type=int, metavar="N", help="Give up after N checks. [default: 3]")
@click.option("--interrupt", is_flag=True, help="End the running turn, and send this in its place.")
@click.option("--detach", is_flag=True, help="Return once the prompt is stored.")
@session_flags.standalone_option
@format_or_result_option
def run(home: Home, **given: Unpack[_Arguments]) -> int | None:
    _check_usage(given)
    session = session_flags.read_session_flags(given)
    prompt = _read_request(given)
    if not given["standalone"]:
        _check_fits_a_frame(prompt)
    flags = _RunFlags(given["name"], given["latest"], session, prompt, given["detach"])
    stdin_was_read = "-" in (given["prompt"], *given["attach"])
    if not stdin_was_read:
        _warn_of_unread_stdin(*given["attach"], given["mcp_servers"], given["output_schema"])
    return run_with_audience(
        home,
        given["output_format"],
        partial(_carry_out, flags),
        standalone=given["standalone"],
        stdin_was_read=stdin_was_read,
    )


def _check_usage(given: _Arguments) -> None:
    """Refuse flags that do not go together, before stdin or any file is read."""
    prompt, attach = given["prompt"], given["attach"]
    if given["unquoted"]:
        words = " ".join((prompt, *given["unquoted"]))
        raise InvalidRequest(f"put the prompt in quotes: {shlex.quote(words)}")
    for clash, both in (
        (given["name"] is not None and given["latest"], "-s and -c"),
        (given["detach"] and given["standalone"], "--detach and --standalone"),
        (prompt == "-" and "-" in attach, "the prompt - and --attach -"),
        (attach.count("-") > 1, "--attach - and another --attach -"),
    ):
        if clash:
            raise InvalidRequest(f"{both} cannot be used together")
    for name in ("base", "into", "setup"):
        if given[name] is not None and not (given["worktree"] or given["sandbox"]):
            raise InvalidRequest(f"--{name} needs --worktree, which is not given")
    if given["max_attempts"] is not None:
        if given["until"] is None and given["output_schema"] is None:
            raise InvalidRequest(
                "--max-attempts needs --until or --output-schema, which is not given"
            )
        check_count(given["max_attempts"], "--max-attempts")
    for flag, command in (("--until", given["until"]), ("--setup", given["setup"])):
        if command is not None:
            check_shell_command(command, flag)


def _read_request(given: _Arguments) -> r.SendPrompt:
    return r.SendPrompt(
        session_id="",
        attachments=tuple(within_limit(map(_read_attachment, given["attach"]))),
        output_schema=given["output_schema"] and _read_schema(given["output_schema"]),
        prompt=_read_prompt(given["prompt"]),
        timeout=given["timeout"],
        until=given["until"],
        max_attempts=given["max_attempts"],
        interrupt=given["interrupt"],
        env=r.sendable_environment(os.environ),
    )


def _check_fits_a_frame(prompt: r.SendPrompt) -> None:
    """The connection would refuse it too, but only after its session has been made or changed."""
    size = len(codec.encode_request(prompt)) + limits.KIB  # With the ids that are yet to come.
    check_size(size, "the request, with its control characters escaped,", limits.FRAME_BYTES)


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


def _read_schema(path: Path) -> Json:
    schema = session_flags.read_json(path)
    outputs.check_schema(schema, str(path))
    if warning := outputs.warning_about(schema, str(path)):
        click.echo(f"Warning: {warning}", err=True)
    return schema


def _warn_of_unread_stdin(*files_read: str | Path | None) -> None:
    """Stdin is never read unasked: in a shell loop it holds the loop's own input."""
    stdin = os.fstat(0)
    if not (stat.S_ISFIFO(stdin.st_mode) or (stat.S_ISREG(stdin.st_mode) and stdin.st_size)):
        return
    for name in filter(None, files_read):
        with suppress(OSError):
            if os.path.samestat(stdin, Path(name).stat()):  # Such as /dev/stdin.
                return
    click.echo("Note: stdin is not read. To send it with the prompt, add: --attach -", err=True)


async def _carry_out(flags: _RunFlags, audience: Audience) -> int:
    port, screen = audience.port, audience.screen
    if not port.runtime.available:
        raise RuntimeUnavailable(RUNTIME_UNAVAILABLE)
    if flags.detach:
        return await _detach(port, screen, await _queue(port, screen, flags))
    async with cancelling_on_interrupt(audience) as name_turns:
        queued = await _queue(port, screen, flags)
        name_turns([queued.turn])
        status, result = await Follower(audience, queued.session, [queued.turn]).run()
        if result:
            screen.json(result)
        return status
    return exits.CANCELLED


async def _queue(port: Port, screen: Screen, flags: _RunFlags) -> r.Queued:
    session = await _continue_session(port, flags) or await _create_session(port, flags)
    _tell_where(screen, session, flags)
    queued = await port.call(evolve(flags.prompt, session_id=session.id))
    if session.branch and session.check and flags.prompt.until not in (None, session.check):
        screen.tell(
            f"The session's check was `{session.check}`, and is now `{flags.prompt.until}`.",
            "yellow",
        )
    if session.state in (SessionState.FAILED, SessionState.STOPPED):
        error = session.last_agent_error
        why = f"failed ({error.code})" if error else "stopped"
        screen.tell(f"{session.name} had {why}. This prompt goes on from there.", "yellow")
    elif flags.prompt.interrupt and session.open_turns and queued.turn.cause == Cause.PROMPT:
        screen.tell("No turn had started, so nothing was interrupted: this is queued.", "yellow")
    if queued.warning:
        screen.tell(f"{queued.warning}.", "yellow")
    earlier = (it for it in queued.session.unfinished if it.first_seq < queued.turn.first_seq)
    screen.tell_lines(describe.unfinished(evolve(queued.session, unfinished=tuple(earlier))))
    if queued.session.waiting and not queued.session.waiting_reason:
        screen.note("Waiting for other sessions' turns to end (max_running_turns).", "dim")
    return queued


def _tell_where(screen: Screen, session: SessionInfo, flags: _RunFlags) -> None:
    """Name the session and its folder, where the person could not know them from the flags."""
    if not (flags.name or flags.latest):
        screen.tell(f"session {session.name}", "dim")
    elif not session.last_turn:
        screen.note(f"new session {session.name} ({session.agent})", "dim")
    place = describe.place(session)
    if session.branch and not session.last_turn:
        where = f"on the machine {session.machine}" if session.machine else f"in {session.cwd}"
        screen.tell(f"branch {session.branch}, {where}", "dim")
    elif not _is_one_of(flags.session.create.cwd, session.cwd):
        screen.tell(f"Continuing {session.name} in its own folder, {place}", "yellow")
        if flags.session.settings.permissions:
            screen.tell(f"Its permissions are now: {session.permissions}", "yellow")
    elif session.machine:
        screen.note(f"in {place}", "dim")


async def _detach(port: Port, screen: Screen, queued: r.Queued) -> int:
    session, turn = queued.session, queued.turn
    if screen.format == "json":  # Its `turn.queued` event.
        screen.json((await port.feed(session.id, turn.first_seq - 1).next_page())[0])
    elif screen.format == "result":
        screen.json(await ResultLine(port, screen).make(session, turn))
    if session.at_cap and not session.open_turns:  # It is stored, but it will not run.
        screen.tell(advice.at_cap(session), "yellow")
        return exits.AT_CAP
    if session.retry_at:
        screen.note(describe.behind_retry(session.retry_at), "yellow")
    screen.note(f"Queued. To watch: {advice.command('logs', session.name, '--follow')}")
    return exits.DONE


async def _continue_session(port: Port, flags: _RunFlags) -> SessionInfo | None:
    """The session that `-s` or `-c` names, with the new settings. None if one must be created."""
    session = None
    if flags.latest:
        session = await _latest_session(port, flags.session.create)
    elif flags.name is not None:
        with suppress(NoSuchSession):
            session = await port.call(r.GetSession(session_id=flags.name))
    # An archived session gives up its name, though its id still finds it.
    if session is None or (session.archived and session.name == flags.name):
        return None
    if mismatch := await _mismatch(session, flags.session):
        remove = advice.command("rm", session.name)
        raise InvalidRequest(f"{mismatch}; use another name, or first run `{remove}`")
    _check_can_merge(flags, session)
    return await session_flags.change_settings(port, session, flags.session.settings)


def _check_can_merge(flags: _RunFlags, session: SessionInfo | None) -> None:
    """Refuse before a session is made or changed."""
    settings = flags.session.settings
    has_worktree = session.branch if session else flags.session.create.worktree
    for flag, given in (("--merge", settings.auto_merge), ("--protect", settings.protect)):
        if given and not has_worktree:
            raise InvalidRequest(f"{flag} needs a session with --worktree")
    if settings.auto_merge and not (flags.prompt.until or (session and session.check)):
        raise InvalidRequest("--merge needs a check; give one with --until")
    if settings.squash and not (settings.auto_merge or (session and session.auto_merge)):
        raise InvalidRequest("--squash needs --merge, which is not given")


async def _create_session(port: Port, flags: _RunFlags) -> SessionInfo:
    _check_can_merge(flags, None)
    try:
        return await port.call(evolve(flags.session.create, name=flags.name))
    except InvalidRequest:
        # Another `run -s NAME` may have created it since we looked.
        if session := await _continue_session(port, flags):
            return session
        raise


async def _latest_session(port: Port, wanted: r.CreateSession) -> SessionInfo:
    """The folder's most recently active session. With no machine named, any machine will do."""
    for session in (await port.call(r.ListSessions(cwd=wanted.cwd))).sessions:
        if wanted.machine in (None, session.machine):
            return session
    there = "" if wanted.machine is None else f" on the machine {wanted.machine}"
    raise NoSuchSession(f"no session to continue in {wanted.cwd}{there}")


async def _mismatch(session: SessionInfo, flags: session_flags.SessionFlags) -> str | None:
    """How the flags contradict what was fixed when the session was created, if they do."""
    wanted, name = flags.create, session.name
    other_agent = wanted.agent is not None and (wanted.agent != session.agent or session.command)
    if other_agent or wanted.command not in (None, session.command):
        return f"session {name} uses the agent {' '.join(session.command or [session.agent])!r}"
    if wanted.machine not in (None, session.machine):
        where = f"the machine {session.machine}" if session.machine else "this machine"
        return f"session {name} runs on {where}"
    if flags.cwd_was_named and not _is_one_of(wanted.cwd, session.cwd, session.origin):
        return f"session {name} works in {describe.place(session)}"
    if wanted.base is not None or wanted.setup is not None:
        flag = "--setup" if wanted.base is None else "--base"
        return f"{flag} is for a new session, and {name} exists"
    if wanted.into not in (None, session.target):
        return f"session {name} has the target {session.target}, which only `merge --into` changes"
    if wanted.sandbox and not session.sandbox:
        return f"session {name} has no sandbox, and only a new session can get one"
    if wanted.worktree and not session.branch:
        return f"session {name} has no worktree"
    if wanted.worktree and await _is_in_another_repository(wanted.cwd, session):
        return f"session {name} belongs to another repository, at {session.origin}"
    return None


def _is_one_of(folder: str, *stored: str | None) -> bool:
    """A project may have moved since its path was stored, and left a link in its place."""
    return any(folder in (path, os.path.realpath(path)) for path in stored if path)


async def _is_in_another_repository(folder: str, session: SessionInfo) -> bool:
    worktree = None if session.machine or session.sandbox else session.cwd
    own = [each for each in (worktree, session.origin) if each]  # Either may have been deleted.
    if folder in own or (here := await session_flags.repository_of(folder)) is None:
        return False
    return here not in [await session_flags.repository_of(each) for each in own]
