"""One verb on several sessions: it does all that it can, and gives one outcome for each."""

from collections.abc import Awaitable, Callable, Sequence
from typing import TypeVar

import attrs

from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands.summaries import refusal_line
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import Screen
from kandev_trio.protocol import codec
from kandev_trio.protocol.errors import KandevError
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.requests import ListSessions
from kandev_trio.support.tasks import plain_nursery

T = TypeVar("T")


@attrs.frozen
class Result:
    """What a verb made of one session: `data` is for programs, and `lines` for people."""

    data: object
    lines: Sequence[describe.Line]
    status: int = exits.DONE


Action = Callable[[str], Awaitable[Result]]


async def every_session(port: Port) -> list[SessionInfo]:
    """Oldest first."""
    return sorted((await port.call(ListSessions())).sessions, key=lambda each: each.created_at)


async def names_of(port: Port, wanted: Callable[[SessionInfo], bool]) -> list[str]:
    """What `--all` stands for."""
    return [each.name for each in await every_session(port) if wanted(each)]


async def attempt_each(
    names: Sequence[str], action: Callable[[str], Awaitable[T]], *, at_once: bool = True
) -> dict[str, T | KandevError]:
    """What came of each, in the order given. An error for one does not stop the others."""
    results: dict[str, T | KandevError] = {}

    async def attempt(name: str) -> None:
        try:
            results[name] = await action(name)
        except KandevError as error:
            results[name] = error

    async with plain_nursery() as nursery:
        for name in dict.fromkeys(names):
            if at_once:
                nursery.start_soon(attempt, name)
            else:
                await attempt(name)
    return {name: results[name] for name in names}


async def act(
    screen: Screen,
    output_format: str,
    names: Sequence[str],
    action: Action,
    *,
    every: bool = False,
    at_once: bool = True,
) -> int:
    """Do it and print what came of it. One named session gets no list, and its error is raised."""
    if every or len(names) > 1:
        return print_each(screen, output_format, await attempt_each(names, action, at_once=at_once))
    result = await action(names[0])
    if output_format in ("json", "result"):
        screen.write(text.json_line(result.data))
    elif output_format == "text":
        for line in result.lines:
            screen.tell(*line)
    return result.status


def print_each(screen: Screen, output_format: str, results: dict[str, Result | KandevError]) -> int:
    """Return the first status that is not 0."""
    listed = []
    for name, found in results.items():
        result = _refusal(name, found, output_format) if isinstance(found, KandevError) else found
        listed.append(codec.to_json(result.data) | {"exit_status": result.status})
        if output_format == "result":
            screen.write(text.json_line(result.data))
        if output_format == "text" or isinstance(found, KandevError):
            (first, style), *rest = result.lines or [("Nothing has run.", None)]
            for line in [(f"{name}: {first}", style), *describe.indented(rest)]:
                screen.tell(*line)
    if output_format == "json":
        screen.write(text.json_line(listed))
    elif output_format == "text" and not listed:
        screen.tell("There is no session to act on.")
    return next((each["exit_status"] for each in listed if each["exit_status"]), exits.DONE)


def _refusal(name: str, error: KandevError, output_format: str) -> Result:
    name, why = text.safe(name), {"code": error.code, "message": text.safe(str(error))}
    data = refusal_line(name, why) if output_format == "result" else {"name": name, "error": why}
    return Result(data, [(advice.explain(error), "red")], exits.for_error(error))
