"""The environments that clients gave for their sessions' agents."""

from collections.abc import Callable, Mapping

from kandev_trio.backend.sessions.session import Session
from kandev_trio.protocol import packets
from kandev_trio.session import transitions


class Environments:
    """They may hold keys, so they are never stored. A daemon hands them from boot to boot."""

    def __init__(self, initial: Mapping[str, Mapping[str, str]] | None = None) -> None:
        self.all = dict(initial or {})
        """By the session's id."""
        self.on_change: Callable[[packets.Environments], None] = lambda changed: None

    def of(self, session_id: str) -> Mapping[str, str] | None:
        """The one that its last client gave, if any did."""
        return self.all.get(session_id)

    def keep(self, session: Session, env: Mapping[str, str] | None) -> None:
        """Remember this one. None changes nothing."""
        if env is not None:
            self.all[session.id] = env
            self.on_change({session.id: env})
            session.apply(transitions.environment_given)

    def take_over(self, held: packets.Environments) -> None:
        """Add those that a kept agentctl has held for us, where we have none."""
        self.all = {key: env for key, env in held.items() if env is not None} | self.all

    def forget(self, session_id: str) -> None:
        if self.all.pop(session_id, None) is not None:
            self.on_change({session_id: None})
