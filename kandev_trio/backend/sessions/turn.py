"""One prompt, from the head of its session's queue to its `done` event."""

from functools import partial
from math import inf
from typing import TYPE_CHECKING

import trio

from kandev_trio.api.port import Ending
from kandev_trio.backend.runtime.execution import Execution
from kandev_trio.backend.shutdown import TURNS
from kandev_trio.model import link
from kandev_trio.model.outcome import BACKEND_SHUTDOWN
from kandev_trio.model.records import TurnRecord
from kandev_trio.model.values import evolve

if TYPE_CHECKING:
    from kandev_trio.backend.sessions.session import Session

CANCEL_SECONDS = 3.0
_STUBBORN_PATIENCE_SECONDS = 1.0


class Turn:
    def __init__(self, session: "Session", record: TurnRecord) -> None:
        self.record = record
        self.ending = Ending()
        self.keeps_text = False
        """Someone will want the answer's text, perhaps after the store has closed."""
        self.execution: Execution | None = None
        self._session = session
        self._services = session.services
        self._called_off = trio.CancelScope()

    @property
    def started(self) -> bool:
        return self.record.info.started_at is not None

    @property
    def ended(self) -> bool:
        return self.record.info.outcome is not None

    async def run(self) -> None:
        """Return when the turn has ended. Whoever observes the end records it, in `end_turn`."""
        try:
            with self._called_off:
                await self._prompt_agent()
            await self._await_cancelled_agent()
        except trio.Cancelled:
            await self._stop_for_shutdown()
            raise

    def cancel(self, reason: str) -> None:
        """The caller commits. The cancel is stored, so that no crash revives the turn."""
        if self.record.cancel or self.ended:
            return
        self.record.cancel = reason
        self._called_off.cancel()
        if self.started:
            self._session.ledger.save_turn(self.record)
            self._interrupt_agent("cancel", await_commands=True)
        else:
            self._session.end_turn(self)

    async def _prompt_agent(self) -> None:
        session, shutdown = self._session, self._services.shutdown
        prompt = session.ledger.prompt_of(self.record)
        self.execution = execution = session.execution_for(self)
        if execution is None:
            return
        await session.changes.until(lambda: execution.ready or self.ended)
        if self.ended:
            return
        assert execution.ready is not None
        if shutdown.begun:
            await trio.sleep_forever()  # The flag is set, so the scope's cancel is on its way.
        if prompt.continues and session.ledger.record.conversation_id:
            prompt = evolve(prompt, attachments=())  # This conversation has had them.
        if prompt.has_images and "images" not in execution.ready.abilities.capabilities:
            refusal = link.Fault(phase=link.Phase.SETTINGS, message="the agent takes no images")
            session.end_turn(self, fault=refusal)
            session.commit()
            return
        session.ledger.start_turn(self.record, execution.ready.conversation_id)
        session.commit()
        if not self._services.store.failure:
            stall_notice = self._services.config.stall_notice
            execution.send(
                link.Prompt(
                    text=prompt.text, attachments=prompt.attachments, stall_notice=stall_notice
                )
            )
        with trio.move_on_after(prompt.timeout or inf):
            await self.ending.done.wait()
        if not shutdown.begun:
            self.cancel("timeout")
            session.commit()

    async def _await_cancelled_agent(self) -> None:
        if self.ended:
            return
        assert self.execution is not None
        with trio.move_on_after(CANCEL_SECONDS):
            await self.ending.done.wait()
        if not self.ended:
            self.execution.retire("cancel_ignored")
            await self.execution.stop(_STUBBORN_PATIENCE_SECONDS)

    async def _stop_for_shutdown(self) -> None:
        """Step 2 of shutdown. The execution is shielded, so the last output is still journalled."""
        if self.started and not self.ended:
            self._interrupt_agent(BACKEND_SHUTDOWN, await_commands=False)
            self._session.commit()
            with self._services.shutdown.until(TURNS):
                await self.ending.done.wait()
        self._session.end_turn(self)
        self._session.commit()

    def _interrupt_agent(self, by: str, *, await_commands: bool) -> None:
        assert self.execution is not None
        # Gemini does not answer a cancel while it waits for a permission.
        self._session.permissions.cancel_all(by)
        cancel = link.Cancel(await_commands=await_commands)
        self._services.store.after_commit(partial(self.execution.send, cancel))
