"""Turns what an execution reports into transitions of its session."""

import logging
from collections.abc import Callable, Sequence
from contextlib import suppress

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.folders import folder_of
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol import link
from kandev_trio.protocol.errors import StoreError
from kandev_trio.protocol.link import Fault
from kandev_trio.protocol.packets import Packet
from kandev_trio.runtime.execution import Execution, Listener
from kandev_trio.session import reports
from kandev_trio.support.shutdown import AT_ONCE, FETCHES

log = logging.getLogger(__name__)


def listen_to_agent(boot: Boot, session: LiveSession, execution: Execution) -> None:
    """Make this execution the session's agent."""
    session.execution, execution.listener = execution, _AgentListener(boot, session, execution)


def listen_to_command(boot: Boot, session: LiveSession, execution: Execution) -> None:
    """Make this execution the session's check or setup command."""
    session.command, execution.listener = execution, _CommandListener(boot, session, execution)


class _SessionListener(Listener):
    def __init__(self, boot: Boot, session: LiveSession, execution: Execution) -> None:
        self._boot = boot
        self._session = session
        self._runtime = execution.runtime

    async def before_start(self) -> None:
        """A process that would outlive a power cut here must not be forgotten in one."""
        if self._runtime.transport.is_independent:
            with suppress(StoreError):  # The shutdown that this begins ends the process.
                await self._boot.store.synced()

    async def before_result(self) -> None:
        """Bring the work back first, so that whoever hears that a turn has ended finds it here."""
        with self._boot.shutdown.move_on_at(FETCHES):
            await folder_of(self._boot, self._session).bring_back_result(self._runtime)
        self._session.changes.notify()  # Meanwhile it has been behind.

    async def stored(self) -> None:
        if self._boot.store.has_backlog:
            # Not in a shutdown: the last output must join the backlog before its turn's end does.
            with self._boot.shutdown.move_on_at(AT_ONCE):
                await self._boot.store.caught_up()

    def on_caught_up(self) -> None:
        self._session.changes.notify()

    def _record_end(self, record: Callable[[Fault | None], None], fault: Fault | None) -> None:
        """An end must be recorded. If a bug prevents that, the bug is recorded as its cause."""
        try:
            record(fault)
        except Exception as bug:
            log.exception("internal error at an execution's end", extra=self._session.log_fields())
            record(link.internal_fault(bug))


class _AgentListener(_SessionListener):
    def on_frame(self, items: Sequence[link.Message | link.Encoded], frame: Packet) -> None:
        self._session.apply(reports.agent_reported, items, frame)

    def on_detached(self) -> None:
        self._session.apply(reports.detach, link_down=self._runtime.transport.is_independent)

    def on_attached(self) -> None:
        self._session.apply(reports.attach)

    def on_caught_up(self) -> None:
        self._session.apply(reports.caught_up)
        super().on_caught_up()

    def on_gone(self, fault: Fault | None, shutting_down: bool) -> None:
        def record(cause: Fault | None) -> None:
            self._session.apply(reports.agent_gone, cause, shutting_down=shutting_down)

        try:
            self._record_end(record, fault)
        finally:
            self._session.execution = None
            self._session.changes.notify()  # Also if its end could not be recorded.

    def on_never_began(self) -> None:
        self._session.execution = None
        self._session.apply(reports.agent_never_began)


class _CommandListener(_SessionListener):
    """A command has one frame with its result, which is stored together with its end."""

    _ran: link.Ran | None = None

    def on_frame(self, items: Sequence[link.Message | link.Encoded], frame: Packet) -> None:
        self._ran = next((item for item in items if isinstance(item, link.Ran)), self._ran)

    def on_gone(self, fault: Fault | None, shutting_down: bool) -> None:
        def record(cause: Fault | None) -> None:
            ran = self._ran if cause is fault else None
            self._session.apply(reports.command_gone, ran, cause, shutting_down=shutting_down)

        try:
            self._record_end(record, fault)
        finally:
            self._session.command = None
            self._session.changes.notify()

    def on_never_began(self) -> None:
        self._session.command = None
        self._session.apply(reports.command_never_began)
        self._session.changes.notify()
