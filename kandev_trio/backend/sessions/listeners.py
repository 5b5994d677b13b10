"""Turn what an execution reports into transitions of its session."""

import logging
from collections.abc import Sequence

from kandev_trio.backend.sessions.session import Session
from kandev_trio.backend.shutdown import AT_ONCE, Shutdown
from kandev_trio.backend.storage.store import Store
from kandev_trio.model import link
from kandev_trio.model.link import Fault
from kandev_trio.model.session import transitions

log = logging.getLogger(__name__)


class AgentListener:
    """For the session's agent."""

    def __init__(self, session: Session, store: Store, shutdown: Shutdown) -> None:
        self._session = session
        self._store = store
        self._shutdown = shutdown

    async def ready_for_frame(self) -> None:
        if self._store.has_backlog:
            # Not in a shutdown: the last output must join the backlog before its turn's end does.
            with self._shutdown.until(AT_ONCE):
                await self._store.caught_up()

    def on_frame(self, items: Sequence[link.Message | link.Encoded], size: int) -> None:
        self._session.apply(transitions.agent_reported, items, size)

    def on_gone(self, fault: Fault | None, shutting_down: bool) -> None:
        session = self._session
        try:
            session.apply(transitions.agent_gone, fault, shutting_down=shutting_down)
        except Exception as bug:
            fault = _logged(bug, session)
            session.apply(transitions.agent_gone, fault, shutting_down=shutting_down)
        finally:
            session.execution = None


class CommandListener:
    """For a check or a set-up command."""

    def __init__(self, session: Session) -> None:
        self._session = session
        self._ran: link.Ran | None = None

    async def ready_for_frame(self) -> None:
        """It gets only one, so it always is."""

    def on_frame(self, items: Sequence[link.Message | link.Encoded], size: int) -> None:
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


def _logged(bug: Exception, session: Session) -> Fault:
    log.error("internal error at an execution's end", exc_info=bug, extra=session.log_fields())
    return link.internal_fault(bug)
