"""Answers permission requests: by `approve` and `deny`, or at the keyboard of a waiting verb."""

import os
import termios
from collections.abc import Callable, Container
from contextlib import suppress

import attrs
import click
import trio

from kandev_trio.api.callbacks import NobodyToAsk
from kandev_trio.api.port import Port
from kandev_trio.cli.options import session_argument, together
from kandev_trio.cli.render import advice, describe
from kandev_trio.cli.render.screen import STDERR, Screen
from kandev_trio.cli.runner import client_verb
from kandev_trio.permissions import answers
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, KandevError
from kandev_trio.protocol.events import PermissionOption, PermissionRequested
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.payloads import PlanPayload
from kandev_trio.support import system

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
async def approve(
    port: Port,
    screen: Screen,
    session: str,
    permission_id: str | None,
    always: bool,
    option_id: str | None,
) -> None:
    await _respond(
        port, screen, session, permission_id, allow=True, always=always, option_id=option_id
    )


@client_verb
@click.option("-m", "--message", metavar="TEXT", help="Interrupt the agent, and tell it this.")
@_which_request
async def deny(
    port: Port,
    screen: Screen,
    session: str,
    permission_id: str | None,
    always: bool,
    message: str | None,
) -> None:
    await _respond(
        port, screen, session, permission_id, allow=False, always=always, message=message
    )


async def _respond(
    port: Port,
    screen: Screen,
    session: str,
    permission_id: str | None,
    allow: bool,
    always: bool,
    option_id: str | None = None,
    message: str | None = None,
) -> None:
    """Send the answer and say what it was. An option that is not the plain one is quoted."""
    if always and option_id is not None:
        raise InvalidRequest("--always and --option cannot be used together")
    request = await _find_request(port, session, permission_id)
    option = _pick_option(request, option_id, allow=allow, always=always)
    chosen = option.option_id if option else None
    response = _response(request, option_id=chosen, message=message)
    await port.call(response)
    done = "Denied"
    if answers.allows(request, chosen):
        done = "Answered" if answers.is_question(request) else "Approved"
    said = f"{done}: {describe.asked(request)}"
    if option and (always or option_id is not None):
        said += f"\nYou chose {describe.option(option)}."
    if message:
        said += "\nThe agent is interrupted, and gets your message."
    screen.report(response, said)


def _response(
    request: PermissionRequested,
    *,
    option_id: str | None,
    message: str | None = None,
    rule: str | None = None,
) -> r.Respond:
    return r.Respond(
        session_id=request.session_id,
        permission_id=request.permission_id,
        option_id=option_id,
        message=message,
        rule=rule,
    )


def _pick_option(
    request: PermissionRequested, option_id: str | None, *, allow: bool, always: bool
) -> PermissionOption | None:
    offered = "".join(f"\n  {line}" for line, _ in describe.options(request))
    if allow and option_id is None and answers.is_question(request):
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


@attrs.define
class Audience:
    """The person at a verb that waits for turns.

    They are told what sessions wait for, and are asked the permission requests one at a time.
    """

    port: Port
    screen: Screen
    keyboard: int | None = None
    """The descriptor from which their answers can be read, if there is one."""
    standalone: bool = False
    """There is no daemon, so no other command can answer for them."""
    several: bool = False
    """They wait for several sessions, so each message is headed by the name of its own."""
    _one_at_a_time: trio.StrictFIFOLock = attrs.field(init=False, factory=trio.StrictFIFOLock)

    def _tell(self, session_name: str, words: str) -> None:
        self.screen.tell(f"{session_name}: {words}" if self.several else words, "yellow")

    async def tell_of_delays(
        self, session_id: str, delay: Callable[[SessionInfo], str | None]
    ) -> None:
        """Tell each new `delay` of the session, until cancelled."""
        told = None
        while not self.port.is_closed and (session := self.port.latest(session_id)):
            words = delay(session)
            if words and words != told:
                self._tell(session.name, words)
            told = words
            await self.port.session_changed(session_id)

    async def answer(self, request: PermissionRequested) -> str | None:
        """Return the option that the person types. With no keyboard, say how else to answer.

        `watch_permissions` cancels this once the request is settled in another way.
        """
        session = self.port.latest(request.session_id)
        name = session.name if session else request.session_id
        is_question = answers.is_question(request)
        async with self._one_at_a_time:
            self._tell(name, describe.permission_heading(request))
            self.screen.tell_lines(describe.indented(describe.permission_details(request)))
            if self.keyboard is not None and _in_foreground(self.keyboard):
                ask = self._ask_which if is_question else self._ask_whether
                with suppress(EOFError, OSError, termios.error):
                    return await ask(request, self.keyboard)
            if is_question or isinstance(request.payload, PlanPayload):
                self.screen.tell_lines(describe.indented(describe.options(request)))
            if self.standalone:
                remedy = "" if is_question else " Pass --permissions allow, reads or deny."
                self.screen.tell(f"Nobody can answer here.{remedy}")
                raise NobodyToAsk
            choose = ["--option", "ID"] if is_question else []
            approve = advice.command("approve", name, request.permission_id, *choose)
            deny = advice.command("deny", name, request.permission_id)
            self.screen.tell(f"Waiting for an answer: {approve}  or  {deny}")
        await trio.sleep_forever()

    async def _ask_whether(self, request: PermissionRequested, keyboard: int) -> str | None:
        choices = {word: request.option(kind) for word, kind in _ANSWERS}
        choices = {word: option for word, option in choices.items() if option or word == "no"}
        rule = request.suggested_rule
        if rule and "yes" in choices:
            choices["keep"] = choices["yes"]
            self.screen.tell(f"Keep approves, and adds this rule to the session: {rule}")
        menu = " / ".join(f"[{word[0]}]{word[1:]}" for word in choices)
        for option in request.options:
            if option.option_id == choices.get("always"):
                self.screen.tell(f"Always means {describe.option(option)}.")
        choices |= {word[0]: option_id for word, option_id in choices.items()}
        word = await self._read(keyboard, f"Allow? {menu}: ", choices)
        if word in ("k", "keep"):
            response = _response(request, option_id=choices[word], rule=rule)
            await self._approve_and_keep_rule(response)
        return choices[word]

    async def _approve_and_keep_rule(self, response: r.Respond) -> None:
        """Send the answer with its rule, which settles the request and so cancels this task.

        It returns only if the rule is refused, so that the caller can approve without it.
        """
        try:
            await self.port.call(response)
        except KandevError as error:
            self.screen.tell(f"The rule was not kept: {error}", "yellow")
        else:
            await trio.sleep_forever()

    async def _ask_which(self, request: PermissionRequested, keyboard: int) -> str | None:
        decline = request.option("reject_once")
        choices = {"d": decline, "decline": decline}
        for number, option in enumerate(request.options, 1):
            self.screen.tell(f"  {number}. {describe.option(option)}")
            choices[str(number)] = option.option_id
        menu = f"Which? [1-{len(request.options)}] / [d]ecline: "
        return choices[await self._read(keyboard, menu, choices)]

    async def _read(self, keyboard: int, menu: str, choices: Container[str]) -> str:
        """Ask until one of the choices is typed. There is no default."""
        termios.tcflush(keyboard, termios.TCIFLUSH)  # What was typed earlier is no consent.
        self.screen.is_asking = True
        try:
            while True:
                self.screen.write(self.screen.paint_err(menu, "yellow"), STDERR)
                await system.wait_for_typing(keyboard)
                typed = os.read(keyboard, 1024).decode(errors="replace")
                if not typed:
                    raise EOFError
                self.screen.echoed_newline()
                if (word := typed.strip().lower()) in choices:
                    return word
        finally:
            self.screen.is_asking = False
            self.screen.end_line(STDERR)
