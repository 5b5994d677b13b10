"""Follows the turns that `run` or `resume` has queued: prints them, and cancels them at Ctrl-C.

Printing may lag far behind, as when a pager is not being read, and a daemon that shuts down waits
for no reader. So how each turn ends, and its text for `--format result`, are asked for at once, by
tasks that do not wait for the printing.
"""

import signal
from collections.abc import AsyncIterator, Awaitable, Callable, Sequence
from contextlib import asynccontextmanager, suppress

import trio

from kandev_trio.api.callbacks import watch_permissions
from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands.permissions import Audience, find_keyboard
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import STDERR, Screen
from kandev_trio.cli.render.transcript import Transcript
from kandev_trio.cli.runner import as_client
from kandev_trio.protocol import codec
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import KandevError, Unavailable
from kandev_trio.protocol.events import PermissionRequested, RetryScheduled, TurnEnded
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.outcome import BROKEN_OFF, Outcome, Reason
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.support.ending import Ending
from kandev_trio.support.home import Home
from kandev_trio.support.tasks import Changes, background

Turns = Sequence[TurnInfo]

_TOLD_BY_END = ("outcome", "reason", "error", "followed_by")
_CANNOT_CANCEL_YET = (
    "The daemon is away, so nothing is cancelled until it is back. "
    "Ctrl-C again leaves at once, and the turn keeps running."
)


def run_with_audience(
    home: Home,
    output_format: str,
    work: Callable[[Audience], Awaitable[int]],
    *,
    standalone: bool,
    stdin_was_read: bool = False,
) -> int | None:
    """Start Trio and do `work`, as a client of the daemon or as a supervisor of its own."""
    keyboard = find_keyboard(stdin_was_read=stdin_was_read)

    async def attend(port: Port, screen: Screen) -> int:
        return await work(Audience(port, screen, keyboard, standalone))

    if standalone:
        from kandev_trio.cli.daemon.hosting import as_supervisor

        return trio.run(as_supervisor, home, output_format, attend)
    return trio.run(as_client, home, output_format, attend)


class Follower:
    """Prints the chains that begin with `turns`, and asks the person their permission requests.

    `_unreported` has one turn of each chain that has not ended: the next whose end is to be told.
    """

    def __init__(self, audience: Audience, session: SessionInfo, turns: Turns) -> None:
        self._audience = audience
        self._port = audience.port
        self._session = session
        self._first_turns = turns
        self._turns = {turn.id: turn for turn in turns}
        self._endings = {turn.id: self._port.follow(turn, text=False) for turn in turns}
        self._unreported = [turn.id for turn in turns]
        self._screen = audience.screen
        self._transcript = Transcript(audience.screen, session.machine)
        self._shown_seq = turns[0].first_seq - 1
        self._progress = Changes()

    async def run(self) -> tuple[int, Json]:
        """Return the exit status of the last turn and, for `--format result`, its line."""
        screen, session = self._screen, self._session
        if session.retry_at:
            self._tell_of_retry_ahead(session.retry_at)
        result = ResultLine(self._port, screen)
        async with background() as nursery:
            nursery.start_soon(result.keep_up, session.id)
            nursery.start_soon(watch_permissions, self._port, session.id, self._ask)
            if session.machine:
                nursery.start_soon(self._audience.tell_of_delays, session.id, describe.waiting_job)
            for turn in self._first_turns:
                nursery.start_soon(self._keep_up_with_chain, turn.id)
            if screen.format == "text" and text.is_terminal(STDERR):
                nursery.start_soon(screen.spin, lambda: self._transcript.activity)
            try:
                await self._print_events()
            except Unavailable:
                # The daemon did not wait for our slow reader, but may have told us how it ended.
                await self._report_unseen_ends()
            last = self._last_of_chain(self._first_turns[-1])
            status = self._status()
            if status == exits.DONE and session.auto_merge and not last.merge:
                status = await self._status_without_merge()
            return status, await result.make(session, last)

    async def _status_without_merge(self) -> int:
        session = await self._port.call(r.GetSession(session_id=self._session.id))
        if session.open_turns:  # The merge comes after the last of those.
            return exits.DONE
        self._screen.tell_lines(describe.not_merged(session))
        return exits.for_work(session)

    def _status(self) -> int:
        *earlier, last = map(self._last_of_chain, self._first_turns)
        ran = [turn for turn in earlier if turn.reason != Reason.EARLIER_TURN_FAILED]
        # One that was neither stopped nor failed holds others up only by missing its check.
        if last.reason == Reason.EARLIER_TURN_FAILED and ran and ran[-1].outcome not in BROKEN_OFF:
            return exits.for_turn(ran[-1])
        return exits.for_turn(last)

    def _last_of_chain(self, turn: TurnInfo) -> TurnInfo:
        while (turn := self._turns[turn.id]).followed_by:
            turn = self._turns[turn.followed_by]
        return turn

    async def _keep_up_with_chain(self, turn_id: str) -> None:
        """Ask for each follow-up's end at once, however far behind the printing is."""
        with suppress(KandevError):  # Whoever reports the turn's end meets the error too.
            await self._chain(turn_id)

    async def _chain(self, turn_id: str) -> list[TurnInfo]:
        """Wait for this turn and each of its follow-ups, and return them as they ended."""
        turns = [await self._endings[turn_id].wait()]
        while follow_up := turns[-1].followed_by:
            self._follow(follow_up)
            turns.append(await self._endings[follow_up].wait())
        return turns

    def _follow(self, turn_id: str) -> None:
        if turn_id in self._turns:
            return
        # Only its id is known. The answer that tells its end replaces this stand-in.
        turn = TurnInfo(
            id=turn_id, session_id=self._session.id, prompt="", first_seq=0, queued_at=""
        )
        self._turns[turn_id] = turn
        try:
            self._endings[turn_id] = self._port.follow(turn, text=False)
        except KandevError as error:
            self._endings[turn_id] = Ending()
            self._endings[turn_id].fail(error)

    async def _ask(self, request: PermissionRequested) -> str | None:
        # The question must not overtake the output that led to it, which also says whose it is.
        await self._progress.until(lambda: self._shown_seq >= request.seq)
        if request.turn_id is not None and request.turn_id not in self._turns:
            await trio.sleep_forever()  # It is for whoever follows that turn.
        return await self._audience.answer(request)

    async def _print_events(self) -> None:
        feed = self._port.feed(self._session.id, self._shown_seq)
        while self._unreported:
            page = await feed.next_page()
            if not page:
                raise Unavailable("kandev-trio has stopped")
            batch: list[Json] = []
            for event in page:
                if event["turn_id"] not in self._turns:
                    if event["type"] == RetryScheduled.type and self._unreported:
                        self._tell_of_retry_ahead(event["retry_at"])
                elif not self._is_outdated(event):
                    batch.append(event)
                    if event["type"] == TurnEnded.type:
                        self._transcript.show(batch)
                        batch = []
                        await self._report_end(codec.structure(event, TurnEnded))
            self._transcript.show(batch)
            self._shown_seq = page[-1]["seq"]
            self._progress.notify()
            await self._screen.drained()

    def _is_outdated(self, event: Json) -> bool:
        """`resume` starts a waiting retry now, so a person is not told of its old time."""
        is_old = event["type"] == RetryScheduled.type and event["seq"] <= self._session.last_seq
        return is_old and self._screen.format != "json"

    def _tell_of_retry_ahead(self, retry_at: str) -> None:
        self._screen.tell(describe.behind_retry(retry_at), "yellow")

    async def _report_end(self, event: TurnEnded) -> None:
        assert event.turn_id is not None
        try:
            turn = await self._endings[event.turn_id].wait()
        except Unavailable:  # The event says enough.
            told = {name: getattr(event, name) for name in _TOLD_BY_END}
            turn = evolve(self._turns[event.turn_id], **told)
        await self._report(turn)

    async def _report_unseen_ends(self) -> None:
        try:
            turns = [turn for first in self._unreported for turn in await self._chain(first)]
        except Unavailable as error:
            resume = advice.to_continue(self._session)
            raise Unavailable(f"{error}. What you saw is stored. {resume}") from None
        logs = advice.command("logs", self._session.name, "--after", str(self._shown_seq))
        self._screen.tell(f"The rest of the output is stored: {logs}")
        for turn in turns:
            await self._report(turn)

    async def _report(self, turn: TurnInfo) -> None:
        self._turns[turn.id] = turn
        if turn.followed_by:
            self._follow(turn.followed_by)
            self._unreported[self._unreported.index(turn.id)] = turn.followed_by
        else:
            self._unreported.remove(turn.id)
        is_fine = turn.followed_by or exits.for_turn(turn) == exits.DONE
        if self._screen.format != "text" and is_fine and not (turn.merge and turn.merge.warning):
            return
        explained = turn.reason == Reason.EARLIER_TURN_FAILED and len(self._first_turns) > 1
        more_to_come = turn.outcome is Outcome.STOPPED and bool(self._unreported)
        advise = not (explained or more_to_come)
        session = self._port.latest(self._session.id) or self._session
        if turn.reason == Reason.BUDGET:  # That may come after the event, and not show the cap yet.
            with suppress(KandevError):
                session = await self._port.call(r.GetSession(session_id=session.id))
        self._screen.tell_lines(describe.turn_end(turn, session, advise=advise))


class ResultLine:
    """Makes the line that `--format result` prints for a session. In other formats it is idle."""

    def __init__(self, port: Port, screen: Screen) -> None:
        self._port = port
        self._is_wanted = screen.format == "result"
        self._asked: str | None = None
        self._ended: r.Ended | None = None
        self._answers = Changes()

    async def keep_up(self, session_id: str) -> None:
        """Ask for each turn's text as it runs: a daemon that shuts down takes no later question."""
        port = self._port
        with suppress(KandevError):  # Whoever waits for the session meets the error too.
            while self._is_wanted and not port.is_closed and (session := port.latest(session_id)):
                heard = self._ended and self._ended.turn.id
                if not (turn_id := next((it for it in session.open_turns if it != heard), None)):
                    await port.session_changed(session_id)
                    continue
                self._asked = turn_id
                try:
                    ending = r.WaitForTurn(session_id=session_id, turn_id=turn_id)
                    self._ended = await port.call(ending)
                finally:
                    self._asked = None
                    self._answers.notify()

    async def make(self, session: SessionInfo, turn: TurnInfo | None) -> Json:
        """The line for `turn`. Its texts are null if the daemon left before it could give them."""
        if not self._is_wanted:
            return None
        from kandev_trio.api.turn import summary, summary_of

        await self._answers.until(lambda: not (turn and turn.outcome and turn.id == self._asked))
        if turn and self._ended and self._ended.turn.id == turn.id:
            return summary(session, turn, self._ended)
        try:
            return await summary_of(self._port, session, turn)
        except Unavailable:
            unknown = {"text": None, "final_text": None} if turn and turn.started_at else {}
            return summary(session, turn, None) | unknown


@asynccontextmanager
async def cancelling_on_interrupt(audience: Audience) -> AsyncIterator[Callable[[Turns], None]]:
    """Cancel some chains at the first Ctrl-C, and leave the block at the second.

    Enter the block before queuing the turns, and then name them, once, to the function that it
    gives. A Ctrl-C that comes in between waits for their names, so none leaves them running.
    """
    port, screen, named = audience.port, audience.screen, trio.Event()
    uncancelled: list[TurnInfo] = []

    def name_turns(turns: Turns) -> None:
        uncancelled.extend(turns)
        named.set()

    async def cancel() -> None:
        await named.wait()
        while uncancelled:  # Last first, so that cancelling one does not start the next.
            turn = uncancelled[-1]
            with suppress(KandevError):
                await port.call(r.CancelTurns(session_id=turn.session_id, turn_id=turn.id))
            uncancelled.pop()

    async def watch(task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGINT) as interrupts:
            task_status.started()
            await anext(interrupts)
            if port.is_away:
                screen.tell(_CANNOT_CANCEL_YET, "yellow")
            else:
                screen.tell("Cancelling. Ctrl-C again leaves at once.", "dim")
            nursery.start_soon(cancel)
            await anext(interrupts)
        if port.is_away and not named.is_set():
            screen.tell(f"A turn may have been queued. To see: {advice.command('ls')}")
        elif port.is_away and uncancelled:
            sessions = [port.latest(turn.session_id) for turn in uncancelled]
            command = advice.command("cancel", *dict.fromkeys(it.name for it in sessions if it))
            screen.tell(f"The turn is still running. To cancel it: {command}", "yellow")
        nursery.cancel_scope.cancel()

    async with background() as nursery:
        if not audience.standalone:  # There, a signal is a shutdown.
            await nursery.start(watch)
        yield name_turns
