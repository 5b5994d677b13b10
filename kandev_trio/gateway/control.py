"""What a client may ask of the process that runs the supervisor."""

from typing import Protocol

from kandev_trio.protocol.errors import Unsupported


class Control(Protocol):
    @property
    def restart_unsupported(self) -> str | None:
        """Why not, with what to do instead. None where restart is supported."""

    @property
    def coming_back(self) -> bool: ...

    def restart(self, *, asked_while_booting: bool) -> str:
        """Begin a restart, or join the one under way. Return the id of the boot it replaces."""

    async def reload(self) -> str:
        """Begin a reload, or join the one under way, and wait until nothing can refuse it."""

    def shut_down(self) -> None: ...

    async def hand_over(self, keep_turns: float, link_version: int | None) -> None:
        """Shut down to make room for another daemon, or raise InvalidRequest saying why not."""


class EmbeddedControl:
    """A host app decides for itself when its supervisor starts and stops."""

    restart_unsupported = "the supervisor is embedded in another program; restart that program"
    coming_back = False

    def restart(self, *, asked_while_booting: bool) -> str:
        raise Unsupported(self.restart_unsupported)

    async def reload(self) -> str:
        raise Unsupported(self.restart_unsupported)

    def shut_down(self) -> None:
        raise Unsupported("the supervisor is embedded in another program; stop that program")

    async def hand_over(self, keep_turns: float, link_version: int | None) -> None:
        self.shut_down()
