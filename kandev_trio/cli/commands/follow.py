"""Prints turns and their follow-ups as they run, for `run` and `resume`."""

from collections.abc import Sequence
from contextlib import suppress

import attrs
import trio

from kandev_trio.api.permission_watch import watch_permissions
from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands.asking import Asker
from kandev_trio.cli.commands.delays import watch_job
from kandev_trio.cli.commands.summaries import Summary
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import STDERR, Screen
from kandev_trio.cli.render.transcript import Transcript
from kandev_trio.protocol import codec
from kandev_trio.protocol.errors import KandevError, Unavailable
from kandev_trio.protocol.events import PermissionRequested, RetryScheduled, TurnEnded
from kandev_trio.protocol.info import SessionInfo, TurnInfo
from kandev_trio.protocol.outcome import FAILED_CHECKS, Outcome, Reason
from kandev_trio.protocol.requests import GetSession
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.support.ending import Ending
from kandev_trio.support.tasks import Changes, background


@attrs.frozen(kw_only=True)
class Audience:
    screen: Screen
    output_format: str
    keyboard: int | None
    standalone: bool = False


class Follower:
    """Prints the chains that begin with `turns`, and puts their permission requests."""

    def __init__(
        self, port: Port, session: SessionInfo, turns: Sequence[TurnInfo], audience: Audience
    ) -> None:
        self._port = port
        self._session = session
        self._first_turns = turns
        self._turns = {turn.id: turn for turn in turns}
        self._endings = {turn.id: port.follow(turn, text=False) for turn in turns}
        self._unreported = [turn.id for turn in turns]
        self._audience = audience
        self._asker = Asker(
            port, audience.screen, audience.keyboard, standalone=audience.standalone
        )
        self._transcript = Transcript(audience.screen, audience.output_format, session.machine)
        self._shown_seq = turns[0].first_seq - 1
        self._progress = Changes()
        self.result: Json = None
        """For `--format result`: the line for the last turn, once `run` has returned."""

    async def run(self) -> int:
        """Return the exit status of the last turn."""
        audience, session = self._audience, self._session
        if session.retry_at:
            self._tell_of_retry_ahead(session.retry_at)
        summary = Summary(self._port) if audience.output_format == "result" else None
        async with background() as nursery:
            if summary:
                nursery.start_soon(summary.keep_up, session.id)
            nursery.start_soon(watch_permissions, self._port, session.id, self._ask)
            if session.machine:
                nursery.start_soon(watch_job, self._port, session.id, self._asker)
            for turn in self._first_turns:
                nursery.start_soon(self._keep_up_with_chain, turn.id)
            if audience.output_format == "text" and text.is_terminal(STDERR):
                nursery.start_soon(audience.screen.spin, lambda: self._transcript.activity)
            try:
                await self._print_events()
            except Unavailable:
                # The daemon did not wait for our slow reader, but may have told us how it ended.
                await self._report_unseen_ends()
            if summary:
                last = self._last_of_chain(self._first_turns[-1])
                self.result = await summary.line(session, last)
        return self._status()

    def _status(self) -> int:
        *earlier, last = map(self._last_of_chain, self._first_turns)
        if last.reason == Reason.EARLIER_TURN_FAILED and any(
            it.reason in FAILED_CHECKS for it in earlier
        ):
            return exits.CHECK_STILL_FAILS
        return exits.for_turn(last)

    def _last_of_chain(self, turn: TurnInfo) -> TurnInfo:
        while (turn := self._turns[turn.id]).followed_by:
            turn = self._turns[turn.followed_by]
        return turn

    async def _keep_up_with_chain(self, turn_id: str) -> None:
        """Ask for each follow-up's end at once, however far behind the printing is."""
        with suppress(KandevError):  # Whoever reports the turn's end meets the error too.
            while (turn := await self._endings[turn_id].wait()).followed_by:
                turn_id = turn.followed_by
                self._follow(turn_id)

    def _follow(self, turn_id: str) -> None:
        if turn_id in self._turns:
            return
        # Its end brings the rest of what there is to know.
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
            await trio.sleep_forever()
        return await self._asker.answer(request)

    async def _print_events(self) -> None:
        feed = self._port.feed(self._session.id, self._shown_seq)
        while self._unreported:
            page = await feed.next_page()
            if not page:
                raise Unavailable("the supervisor has stopped")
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
            await self._audience.screen.drained()

    def _is_outdated(self, event: Json) -> bool:
        """`resume` starts a waiting retry now, so a person is not told of its old time."""
        is_old = event["type"] == RetryScheduled.type and event["seq"] <= self._session.last_seq
        return is_old and self._audience.output_format != "json"

    def _tell_of_retry_ahead(self, retry_at: str) -> None:
        self._audience.screen.tell(describe.behind_retry(retry_at), "yellow")

    async def _report_end(self, event: TurnEnded) -> None:
        assert event.turn_id is not None
        try:
            turn = await self._endings[event.turn_id].wait()
        except Unavailable:
            ended = {"outcome": event.outcome, "reason": event.reason, "error": event.error}
            turn = evolve(self._turns[event.turn_id], **ended, followed_by=event.followed_by)  # type: ignore  # FIXME
        await self._report(turn)

    async def _report_unseen_ends(self) -> None:
        name, turns = self._session.name, []
        try:
            for first in self._unreported:
                turns.append(await self._endings[first].wait())
                while follow_up := turns[-1].followed_by:
                    self._follow(follow_up)
                    turns.append(await self._endings[follow_up].wait())
        except Unavailable as error:
            resume = advice.command("resume", name)
            raise Unavailable(f"{error}. What you saw is stored. To continue: {resume}") from None
        logs = advice.command("logs", name, "--after", str(self._shown_seq))
        self._audience.screen.tell(f"The rest of the output is stored: {logs}")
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
        if self._audience.output_format != "text" and is_fine:
            return
        explained = turn.reason == Reason.EARLIER_TURN_FAILED and len(self._first_turns) > 1
        more_to_come = turn.outcome is Outcome.STOPPED and bool(self._unreported)
        advise = not (explained or more_to_come)
        # The session's state may come after the event, and still show its queue as open.
        session = self._port.latest(self._session.id) or self._session
        unsent = bool(session.unsent or set(session.open_turns) - {turn.id})
        if turn.reason == Reason.BUDGET:  # Nor may it show which cap was reached.
            with suppress(KandevError):
                session = await self._port.call(GetSession(session_id=session.id))
        for line in describe.turn_end(turn, session, advise=advise, unsent=unsent):
            self._audience.screen.tell(*line)
