"""Prints turns as they run, for `run` and `resume`."""

from collections.abc import Sequence

import attrs

from kandev_trio.api.permission_watch import watch_permissions
from kandev_trio.api.port import Port
from kandev_trio.cli import exits
from kandev_trio.cli.commands.asking import Asker
from kandev_trio.cli.render import advice, describe, text
from kandev_trio.cli.render.screen import STDERR, Screen
from kandev_trio.cli.render.transcript import Transcript
from kandev_trio.model import codec
from kandev_trio.model.errors import Unavailable
from kandev_trio.model.events import TurnEnded
from kandev_trio.model.info import TurnInfo
from kandev_trio.model.outcome import EARLIER_TURN_FAILED, Outcome
from kandev_trio.model.values import Json, evolve
from kandev_trio.support.tasks import Changes, background


@attrs.frozen(kw_only=True)
class Audience:
    screen: Screen
    output_format: str
    keyboard: int | None
    standalone: bool = False


class Follower:
    def __init__(
        self, port: Port, session_name: str, turns: Sequence[TurnInfo], audience: Audience
    ) -> None:
        self._port = port
        self._session_name = session_name
        self._turns = {turn.id: turn for turn in turns}
        self._endings = {turn.id: port.follow(turn, text=False) for turn in turns}
        self._audience = audience
        self._transcript = Transcript(audience.screen, audience.output_format)
        self._session_id = turns[0].session_id
        self._shown_seq = turns[0].first_seq - 1
        self._progress = Changes()

    async def run(self) -> int:
        """Return the exit status of the last turn."""
        audience, screen = self._audience, self._audience.screen
        asker = Asker(
            screen,
            self._session_name,
            audience.keyboard,
            self._shown,
            standalone=audience.standalone,
        )
        async with background() as nursery:
            nursery.start_soon(
                watch_permissions,
                self._port,
                self._session_id,
                asker.answer,
                frozenset(self._turns),
            )
            if audience.output_format == "text" and text.is_terminal(STDERR):
                nursery.start_soon(screen.spin, lambda: self._transcript.activity)
            try:
                await self._print_events()
            except Unavailable:
                # The daemon did not wait for our slow reader, but may have told us how it ended.
                await self._report_unseen_ends()
        return exits.for_turn(next(reversed(self._turns.values())))

    async def _shown(self, seq: int) -> None:
        await self._progress.until(lambda: self._shown_seq >= seq)

    async def _print_events(self) -> None:
        feed = self._port.feed(self._session_id, self._shown_seq)
        while self._endings:
            page = await feed.next_page()
            if not page:
                raise Unavailable("the supervisor has stopped")
            batch: list[Json] = []
            for event in page:
                if event["turn_id"] in self._turns:
                    batch.append(event)
                    if event["type"] == TurnEnded.type:
                        self._transcript.show(batch)
                        batch = []
                        await self._report_end(codec.structure(event, TurnEnded))
            self._transcript.show(batch)
            self._shown_seq = page[-1]["seq"]
            self._progress.notify()
            await self._audience.screen.drained()

    async def _report_end(self, event: TurnEnded) -> None:
        assert event.turn_id is not None
        try:
            turn = await self._endings.pop(event.turn_id).wait()
        except Unavailable:
            ended = {"outcome": event.outcome, "reason": event.reason, "error": event.error}
            turn = evolve(self._turns[event.turn_id], **ended)
        self._report(turn)

    async def _report_unseen_ends(self) -> None:
        try:
            turns = [await ending.wait() for ending in self._endings.values()]
        except Unavailable as error:
            resume = advice.command("resume", self._session_name)
            raise Unavailable(f"{error}. What you saw is stored. To continue: {resume}") from None
        logs = advice.command("logs", self._session_name, "--after", str(self._shown_seq))
        self._audience.screen.tell(f"The rest of the output is stored: {logs}")
        self._endings.clear()
        for turn in turns:
            self._report(turn)

    def _report(self, turn: TurnInfo) -> None:
        self._turns[turn.id] = turn
        if self._audience.output_format != "text" and exits.for_turn(turn) == exits.DONE:
            return
        explained = turn.reason == EARLIER_TURN_FAILED and len(self._turns) > 1
        more_to_come = turn.outcome is Outcome.STOPPED and bool(self._endings)
        advise = not (explained or more_to_come)
        session = self._port.latest(self._session_id)
        # The session's state may come after the event, and still show its queue as open.
        unsent = bool(session and (session.unsent or set(session.open_turns) - {turn.id}))
        for line in describe.turn_end(turn, self._session_name, advise=advise, unsent=unsent):
            self._audience.screen.tell(*line)
