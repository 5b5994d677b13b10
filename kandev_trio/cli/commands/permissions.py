"""Answers permission requests: by `approve` and `deny`, or at the keyboard of a waiting verb."""

import os
import termios
from collections.abc import Callable, Container
from contextlib import suppress
from typing import NamedTuple

import click
import trio

from kandev_trio.api.callbacks import NobodyToAsk
from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.options import format_option, session_argument, together
from kandev_trio.cli.render import advice, describe
from kandev_trio.cli.render.screen import STDERR, Screen
from kandev_trio.cli.runner import client_verb
from kandev_trio.permissions import policy
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, KandevError
from kandev_trio.protocol.events import PermissionOption, PermissionRequested
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.payloads import PlanPayload
from kandev_trio.protocol.values import evolve

STDIN = 0
_ANSWERS = (("yes", "allow_once"), ("no", "reject_once"), ("always", "allow_always"))


_which_request = together(
    session_argument,
    click.argument("permission_id", required=False),
    click.option("--always", is_flag=True, help="Ask the agent to remember this answer."),
)


@client_verb
@click.option("--option", "option_id", metavar="OPTION_ID", help="Pick one that `show` lists.")
@_which_request
@format_option
async def approve(
    port: Port,
    screen: Screen,
    session: str,
    permission_id: str | None,
    always: bool,
    option_id: str | None,
) -> int:
    if always and option_id is not None:
        raise InvalidRequest("--always and --option cannot be used together")
    request = await _find_request(port, session, permission_id)
    option = _pick_option(request, option_id, allow=True, always=always)
    return await _respond(port, screen, request, option, name_it=always or option_id is not None)


@client_verb
@click.option("-m", "--message", metavar="TEXT", help="Interrupt the agent, and tell it this.")
@_which_request
@format_option
async def deny(
    port: Port,
    screen: Screen,
    session: str,
    permission_id: str | None,
    always: bool,
    message: str | None,
) -> int:
    request = await _find_request(port, session, permission_id)
    option = _pick_option(request, None, allow=False, always=always)
    return await _respond(port, screen, request, option, name_it=always, message=message)


async def _respond(
    port: Port,
    screen: Screen,
    request: PermissionRequested,
    option: PermissionOption | None,
    *,
    name_it: bool,
    message: str | None = None,
) -> int:
    """Send the answer and say what it was. With `name_it`, also quote the option."""
    chosen = option.option_id if option else None
    response = evolve(_response(request, chosen), message=message)
    await port.call(response)
    done = "Denied"
    if policy.allows(request, chosen):
        done = "Answered" if policy.is_question(request) else "Approved"
    said = f"{done}: {describe.asked(request)}"
    if option and name_it:
        said += f"\nYou chose {describe.option(option)}."
    if message:
        said += "\nThe agent is interrupted, and gets your message."
    screen.report(response, said)
    return exits.DONE


def _response(request: PermissionRequested, option_id: str | None) -> r.Respond:
    return r.Respond(
        session_id=request.session_id, permission_id=request.permission_id, option_id=option_id
    )


def _pick_option(
    request: PermissionRequested, option_id: str | None, *, allow: bool, always: bool
) -> PermissionOption | None:
    offered = "".join(f"\n  {line}" for line, _ in describe.options(request))
    if allow and option_id is None and policy.is_question(request):
        question = describe.asked(request)
        raise InvalidRequest(
            f"the agent asks a question, so pick a choice with --option ID: {question}{offered}"
        )
    kind = f"{'allow' if allow else 'reject'}_{'always' if always else 'once'}"
    ways = sum(each.kind == kind for each in request.options)
    if always and ways > 1 and isinstance(request.payload, PlanPayload):
        raise InvalidRequest(f"the plan has several such answers; pick one with --option:{offered}")
    wanted = request.option(kind) if option_id is None else option_id
    option = next((each for each in request.options if each.option_id == wanted), None)
    if option is None and (allow or always):  # A plain denial can always be sent as a cancel.
        missing = kind if option_id is None else f"option {option_id!r}"
        raise InvalidRequest(f"the agent offers no {missing} for this request, only:{offered}")
    return option


async def _find_request(port: Port, name: str, permission_id: str | None) -> PermissionRequested:
    session = await port.call(r.GetSession(session_id=name))
    waiting = session.pending_permissions
    matching = [each for each in waiting if permission_id in (None, each.permission_id)]
    if len(matching) == 1:
        return matching[0]
    if not waiting:
        raise InvalidRequest(f"{session.name} has no permission request waiting")
    listed = "".join(f"\n  {each.permission_id}  {describe.asked(each, 64)}" for each in waiting)
    problem = "several requests wait" if matching else f"no request {permission_id!r} waits"
    raise InvalidRequest(f"{problem}; name one of these:{listed}")


class Audience(NamedTuple):
    """The person at a verb that waits for turns."""

    screen: Screen
    keyboard: int | None = None
    """The descriptor from which their answers can be read, if there is one."""
    standalone: bool = False
    """There is no daemon, so no other command can answer for them."""


def find_keyboard(*, stdin_was_read: bool) -> int | None:
    """The terminal to read answers from. If stdin held the prompt, that is `/dev/tty`."""
    if not os.isatty(STDERR):
        return None
    if os.isatty(STDIN):
        return STDIN
    with suppress(OSError):
        return os.open("/dev/tty", os.O_RDONLY) if stdin_was_read else None
    return None


def _in_foreground(keyboard: int) -> bool:
    """Whether we may read the terminal. A process in the background would be suspended for it."""
    try:
        return os.tcgetpgrp(keyboard) in (0, os.getpgrp())
    except OSError:
        return True


class Asker:
    """Tells the person what sessions wait for, and asks their permission requests one at a time.

    With `several`, each message is headed by the name of its session.
    """

    def __init__(self, port: Port, audience: Audience, *, several: bool = False) -> None:
        self._port = port
        self._screen, self._keyboard, self._standalone = audience
        self._several = several
        self._one_at_a_time = trio.StrictFIFOLock()

    def _tell(self, session_name: str, words: str) -> None:
        self._screen.tell(f"{session_name}: {words}" if self._several else words, "yellow")

    async def tell_of_delays(
        self, session_id: str, delay: Callable[[SessionInfo], str | None]
    ) -> None:
        """Tell each new `delay` of the session, until cancelled."""
        told = None
        while not self._port.is_closed and (session := self._port.latest(session_id)):
            words = delay(session)
            if words and words != told:
                self._tell(session.name, words)
            told = words
            await self._port.session_changed(session_id)

    async def answer(self, request: PermissionRequested) -> str | None:
        """Return the option that the person types. With no keyboard, say how else to answer.

        `watch_permissions` cancels this once the request is settled in another way.
        """
        session = self._port.latest(request.session_id)
        name = session.name if session else request.session_id
        async with self._one_at_a_time:
            self._tell(name, describe.permission_heading(request))
            self._screen.tell_lines(describe.indented(describe.permission_details(request)))
            if self._keyboard is not None and _in_foreground(self._keyboard):
                with suppress(EOFError, OSError, termios.error):
                    return await self._ask(request, self._keyboard)
            is_question = policy.is_question(request)
            if is_question or isinstance(request.payload, PlanPayload):
                self._screen.tell_lines(describe.indented(describe.options(request)))
            if self._standalone:
                remedy = "" if is_question else " Pass --permissions allow, reads or deny."
                self._screen.tell(f"Nobody can answer here.{remedy}")
                raise NobodyToAsk
            choose = ["--option", "ID"] if is_question else []
            approve = advice.command("approve", name, request.permission_id, *choose)
            deny = advice.command("deny", name, request.permission_id)
            self._screen.tell(f"Waiting for an answer: {approve}  or  {deny}")
        await trio.sleep_forever()

    async def _ask(self, request: PermissionRequested, keyboard: int) -> str | None:
        if policy.is_question(request):
            return await self._ask_which(request, keyboard)
        choices = {word: request.option(kind) for word, kind in _ANSWERS}
        choices = {word: option for word, option in choices.items() if option or word == "no"}
        if request.suggested_rule and "yes" in choices:
            choices["keep"] = choices["yes"]
            self._screen.tell(
                f"Keep approves, and adds this rule to the session: {request.suggested_rule}"
            )
        menu = " / ".join(f"[{word[0]}]{word[1:]}" for word in choices)
        for option in request.options:
            if option.option_id == choices.get("always"):
                self._screen.tell(f"Always means {describe.option(option)}.")
        choices |= {word[0]: option_id for word, option_id in choices.items()}
        word = await self._read(keyboard, f"Allow? {menu}: ", choices)
        if word in ("k", "keep"):
            await self._approve_and_keep_rule(request, choices[word])
        return choices[word]

    async def _approve_and_keep_rule(
        self, request: PermissionRequested, option_id: str | None
    ) -> None:
        """Send the answer with its rule, which settles the request and so cancels this task.

        It returns only if the rule is refused, so that the caller can approve without it.
        """
        try:
            await self._port.call(
                evolve(_response(request, option_id), rule=request.suggested_rule)
            )
        except KandevError as error:
            self._screen.tell(f"The rule was not kept: {error}", "yellow")
        else:
            await trio.sleep_forever()

    async def _ask_which(self, request: PermissionRequested, keyboard: int) -> str | None:
        decline = request.option("reject_once")
        choices = {"d": decline, "decline": decline}
        for number, option in enumerate(request.options, 1):
            self._screen.tell(f"  {number}. {describe.option(option)}")
            choices[str(number)] = option.option_id
        menu = f"Which? [1-{len(request.options)}] / [d]ecline: "
        return choices[await self._read(keyboard, menu, choices)]

    async def _read(self, keyboard: int, menu: str, choices: Container[str]) -> str:
        """Ask until one of the choices is typed. There is no default."""
        termios.tcflush(keyboard, termios.TCIFLUSH)  # What was typed earlier is no consent.
        self._screen.is_asking = True
        try:
            while True:
                self._screen.write(self._screen.paint_err(menu, "yellow"), STDERR)
                await trio.lowlevel.wait_readable(keyboard)
                typed = os.read(keyboard, 1024).decode(errors="replace")
                if not typed:
                    raise EOFError
                self._screen.echoed_newline()
                if (word := typed.strip().lower()) in choices:
                    return word
        finally:
            self._screen.is_asking = False
            self._screen.end_line(STDERR)
