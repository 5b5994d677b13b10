"""Turn what an execution reports into transitions of its session."""

import logging
from collections.abc import Awaitable, Callable, Sequence
from functools import partial

import attrs

from kandev_trio.backend.sessions.session import Session
from kandev_trio.backend.sessions.visits import Visits
from kandev_trio.protocol import link
from kandev_trio.protocol.link import Fault
from kandev_trio.protocol.packets import Packet
from kandev_trio.runtime.execution import Execution, Listener
from kandev_trio.session import keeping, transitions
from kandev_trio.storage.store import Store
from kandev_trio.support.shutdown import AT_ONCE, FETCHES, Shutdown

log = logging.getLogger(__name__)


@attrs.frozen
class Listeners:
    """Makes them. `visits` is for sessions on other machines."""

    store: Store
    shutdown: Shutdown
    visits: Visits

    def of(self, session: Session) -> list[tuple[Execution, Listener]]:
        """Each of the session's executions, with a listener for it."""
        executions = filter(None, (session.execution, session.command))
        return [(each, self.to(session, each)) for each in executions]

    def to(self, session: Session, execution: Execution) -> Listener:
        kind = AgentListener if execution is session.execution else CommandListener
        fetch = partial(self.visits.fetch_result, session, execution.runtime)
        return kind(session, self.store, self.shutdown, fetch)


class _SessionListener(Listener):
    def __init__(
        self,
        session: Session,
        store: Store,
        shutdown: Shutdown,
        fetch: Callable[[], Awaitable[None]],
    ) -> None:
        self._session = session
        self._store = store
        self._shutdown = shutdown
        self._fetch = fetch

    async def before_result(self) -> None:
        """Whoever hears that a turn has ended finds its work here."""
        with self._shutdown.at_most_until(FETCHES):
            await self._fetch()

    async def stored(self) -> None:
        if self._store.has_backlog:
            # Not in a shutdown: the last output must join the backlog before its turn's end does.
            with self._shutdown.until(AT_ONCE):
                await self._store.caught_up()

    def on_caught_up(self) -> None:
        self._session.changes.notify()


class AgentListener(_SessionListener):
    """For the session's agent."""

    def on_frame(self, items: Sequence[link.Message | link.Encoded], frame: Packet) -> None:
        size = len(frame.lines)
        self._session.apply(transitions.agent_reported, items, size, frame.number, frame.obeyed)

    def on_detached(self) -> None:
        self._session.apply(keeping.detach, link_down=bool(self._session.state.record.machine))

    def on_attached(self) -> None:
        self._session.apply(keeping.attach)

    def on_caught_up(self) -> None:
        self._session.apply(keeping.caught_up)
        super().on_caught_up()

    def on_gone(self, fault: Fault | None, shutting_down: bool) -> None:
        session = self._session
        try:
            session.apply(transitions.agent_gone, fault, shutting_down=shutting_down)
        except Exception as bug:
            fault = _logged(bug, session)
            session.apply(transitions.agent_gone, fault, shutting_down=shutting_down)
        finally:
            session.execution = None

    def on_never_began(self) -> None:
        self._session.execution = None
        self._session.apply(keeping.agent_never_began)


class CommandListener(_SessionListener):
    """For a check or a set-up command. It gets one frame, which is stored with its end."""

    _ran: link.Ran | None = None

    def on_frame(self, items: Sequence[link.Message | link.Encoded], frame: Packet) -> None:
        self._ran = next((item for item in items if isinstance(item, link.Ran)), self._ran)

    def on_gone(self, fault: Fault | None, shutting_down: bool) -> None:
        session = self._session
        try:
            session.apply(transitions.command_gone, self._ran, fault, shutting_down=shutting_down)
        except Exception as bug:
            fault = _logged(bug, session)
            session.apply(transitions.command_gone, None, fault, shutting_down=shutting_down)
        finally:
            session.command = None
            session.changes.notify()

    def on_never_began(self) -> None:
        self._session.command = None
        self._session.apply(keeping.command_never_began)
        self._session.changes.notify()


def _logged(bug: Exception, session: Session) -> Fault:
    log.error("internal error at an execution's end", exc_info=bug, extra=session.log_fields())
    return link.internal_fault(bug)
