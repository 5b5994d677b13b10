"""Puts permission requests to the person at `run`, or tells them how to answer."""

import os
import termios
from collections.abc import Container
from contextlib import suppress

import trio

from kandev_trio.api.permission_watch import NobodyToAsk
from kandev_trio.api.port import Port
from kandev_trio.cli.render import advice, describe
from kandev_trio.cli.render.screen import STDERR, Screen
from kandev_trio.permissions import policy
from kandev_trio.protocol.errors import KandevError
from kandev_trio.protocol.events import PermissionRequested
from kandev_trio.protocol.payloads import PlanPayload
from kandev_trio.protocol.requests import Respond

STDIN = 0
_ANSWERS = (("yes", "allow_once"), ("no", "reject_once"), ("always", "allow_always"))


def find_keyboard(*, stdin_was_read: bool) -> int | None:
    if not os.isatty(STDERR):
        return None
    if os.isatty(STDIN):
        return STDIN
    with suppress(OSError):
        return os.open("/dev/tty", os.O_RDONLY) if stdin_was_read else None
    return None


def _in_foreground(keyboard: int) -> bool:
    """A background job that reads its terminal is suspended."""
    try:
        return os.tcgetpgrp(keyboard) in (0, os.getpgrp())
    except OSError:
        return True


class Asker:
    def __init__(
        self,
        port: Port,
        screen: Screen,
        keyboard: int | None,
        *,
        standalone: bool = False,
        several: bool = False,
    ) -> None:
        """With `several`, each request is headed by the name of its session."""
        self._port = port
        self._screen = screen
        self._keyboard = keyboard
        self._standalone = standalone
        self._several = several
        self._one_at_a_time = trio.StrictFIFOLock()

    def tell(self, session_name: str, words: str) -> None:
        """Say what a session waits for."""
        self._screen.tell(f"{session_name}: " * self._several + words, "yellow")

    async def answer(self, request: PermissionRequested) -> str | None:
        """Cancelled if the request is settled elsewhere."""
        session = self._port.latest(request.session_id)
        name = session.name if session else request.session_id
        async with self._one_at_a_time:
            self.tell(name, describe.permission_heading(request))
            details = describe.permission_details(request)
            for line in describe.indented(details):
                self._screen.tell(*line)
            if self._keyboard is not None and _in_foreground(self._keyboard):
                with suppress(EOFError, OSError, termios.error):
                    return await self._ask(request, self._keyboard)
            is_question = policy.is_question(request)
            if is_question or isinstance(request.payload, PlanPayload):
                for line in describe.indented(describe.options(request)):
                    self._screen.tell(*line)
            if self._standalone:
                remedy = " Pass --permissions allow, reads or deny." * (not is_question)
                self._screen.tell(f"Nobody can answer here.{remedy}")
                raise NobodyToAsk
            approve, deny = (
                advice.command(verb, name, request.permission_id) for verb in ("approve", "deny")
            )
            approve += " --option ID" * is_question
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
        """Returns only if that was refused. Otherwise the answer settles the request."""
        try:
            await self._port.call(
                Respond(
                    session_id=request.session_id,
                    permission_id=request.permission_id,
                    option_id=option_id,
                    rule=request.suggested_rule,
                )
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
