"""The environments that clients gave for their sessions' agents."""

from collections.abc import Mapping

from kandev_trio.backend.sessions.session import Session
from kandev_trio.model.session import transitions


class Environments:
    """They may hold keys, so they are never stored. A daemon hands them from boot to boot."""

    def __init__(self) -> None:
        self._by_session: dict[str, Mapping[str, str]] = {}

    def of(self, session_id: str) -> Mapping[str, str] | None:
        """The one that its last client gave, if any did."""
        return self._by_session.get(session_id)

    def keep(self, session: Session, env: Mapping[str, str] | None) -> None:
        """Remember this one. None changes nothing."""
        if env is not None:
            self._by_session[session.id] = env
            session.apply(transitions.environment_given)

    def forget(self, session_id: str) -> None:
        self._by_session.pop(session_id, None)
