"""`merge`: queues each session's merge in turn, follows it, and cancels it at Ctrl-C."""

import os
from collections.abc import Sequence
from functools import partial

import click

from kandev_trio.api.callbacks import watch_permissions
from kandev_trio.cli import exits
from kandev_trio.cli.commands.follow import Follower, cancelling_on_interrupt, run_with_audience
from kandev_trio.cli.commands.permissions import Audience
from kandev_trio.cli.commands.sessions import of_this_repository
from kandev_trio.cli.options import check_sessions_or_all, format_option, sessions_or_all
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.runner import verb
from kandev_trio.protocol import codec, work
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, KandevError, error_to_wire
from kandev_trio.protocol.merges import WorkStatus
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.support.home import Home
from kandev_trio.support.tasks import background

_ENDS_THE_COMMAND = (exits.CANCELLED, exits.STOPPED)


@verb
@sessions_or_all("Every session of this repository whose work has passed its check.")
@click.option("--into", metavar="BRANCH", help="Merge into this branch, from now on.")
@click.option("--squash", is_flag=True, help="Put all the work into one commit.")
@click.option("-m", "--message", metavar="TEXT", help="The commit message.")
@click.option("--check", metavar="COMMAND", help="Make this the session's check.")
@click.option("--no-check", is_flag=True, help="Run no check, and let protected files change.")
@click.option("--fix", is_flag=True, help="Have the agent fix conflicts, hooks and the check.")
@click.option("--max-attempts", type=int, metavar="N", help="Give up after N fixes. [default: 3]")
@format_option
def merge(
    home: Home,
    output_format: str,
    names: Sequence[str],
    every: bool,
    into: str | None,
    squash: bool,
    message: str | None,
    check: str | None,
    no_check: bool,
    fix: bool,
    max_attempts: int | None,
) -> int | None:
    check_sessions_or_all(names, every)
    if no_check and check is not None:
        raise InvalidRequest("--check and --no-check cannot be used together")
    if max_attempts is not None and not fix:
        raise InvalidRequest("--max-attempts needs --fix, which is not given")
    request = r.StartMerge(
        session_id="",
        into=into,
        squash=squash,
        message=message,
        check=False if no_check else check,
        fix=fix,
        max_attempts=max_attempts,
        env=r.sendable_environment(os.environ),
    )
    merging = partial(_merge_each, names, request)
    return run_with_audience(home, output_format, merging, standalone=False)


async def _merge_each(names: Sequence[str], request: r.StartMerge, audience: Audience) -> int:
    screen, audience.several = audience.screen, len(names) != 1
    if not names:
        found = await of_this_repository(audience.port, WorkStatus.PASSED)
        names = [each.name for each in found if each.ready_to_merge]
        if not names:
            screen.note("No session of this repository has work that has passed its check.")
    results = []
    for name in dict.fromkeys(names):
        try:
            status, data = await _merge_one(audience, evolve(request, session_id=name))
        except KandevError as error:
            if not audience.several:
                raise
            screen.tell(f"{text.safe(name)}: {advice.explain(error)}", "red")
            status, data = exits.for_error(error), {"error": error_to_wire(error)}
        results.append({"name": text.safe(name), **data, "exit_status": status})
        if status in _ENDS_THE_COMMAND:
            break
    if screen.format == "json":
        screen.json(results if audience.several else data)
    return next((each["exit_status"] for each in results if each["exit_status"]), exits.DONE)


async def _merge_one(audience: Audience, request: r.StartMerge) -> tuple[int, Json]:
    """Return the exit status, and the result or the refusal for a program."""
    port, screen = audience.port, audience.screen
    async with cancelling_on_interrupt(audience) as name_turns, background() as nursery:
        queued = await port.call(request)
        name_turns([queued.turn])
        session = queued.session
        waiting = r.WaitForTurn(
            session_id=session.id, turn_id=queued.turn_id, text=False, chain=True
        )
        if screen.format == "text":
            follower = Follower(audience, session, [queued.turn])
            return (await follower.run())[0], {}
        # Stdout is for the result alone.
        nursery.start_soon(watch_permissions, port, session.id, audience.answer)
        ended = await port.call(waiting)
        try:
            return exits.DONE, codec.to_json(work.result_of_merge(ended.turn))
        except KandevError as error:
            screen.tell_lines(describe.turn_end(ended.turn, ended.session))
            return exits.for_turn(ended.turn) or exits.FAILED, {"error": error_to_wire(error)}
    return exits.CANCELLED, {}
