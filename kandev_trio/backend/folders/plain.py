"""A folder of the person's own, in which the agent works directly."""

from pathlib import Path

from kandev_trio.backend.boot import Boot
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.protocol import operations
from kandev_trio.protocol.link import Fault, FaultError, Stage
from kandev_trio.protocol.records import SessionRecord
from kandev_trio.runtime.runtime import AgentRuntime
from kandev_trio.session import folder
from kandev_trio.workspace.paths import resolve_each


class Folder:
    """A plain folder on this machine. It is the person's own, so there is little to do."""

    def __init__(self, boot: Boot, session: LiveSession) -> None:
        self._boot = boot
        self._session = session

    async def prepare(self, runtime: AgentRuntime) -> None:
        """Make it ready for a turn there. Raises FaultError, InvalidRequest or LinkDown."""
        # Rules are matched against real paths, so the session follows a project that has moved.
        real = await resolve_each(folder.projects_paths(self._record), "/") or {}
        if any(stored != now for stored, now in real.items()):
            self._session.apply(folder.followed, real)

    async def bring_back_result(self, runtime: AgentRuntime) -> None:
        """Something has ended on that runtime. Bring its work back, if a link is up for that."""

    async def bring_back(self, *, insist: bool = False, hurry: bool = False) -> str | None:
        """Bring the work back for a request. Return why some of it may be missing, if it may.

        Unless it is to `insist`, it starts no runtime if nothing has run since the last time.
        With `hurry`, the work is being given up anyway.
        """
        return None

    async def breaches(self, runtime: AgentRuntime) -> list[str]:
        """List the protected files that have changed. Raises InvalidRequest or FaultError."""
        return []

    async def move_unkept_to_trash(self) -> Path | None:
        """Save from `release` the files that no commit holds. Return where they are, if any."""
        return None

    async def release(self) -> str | None:
        """Delete all that was made for the session. Return what had to be left, if anything."""
        return None

    @property
    def _record(self) -> SessionRecord:
        return self._session.state.record

    async def _locate(self, runtime: AgentRuntime, operation: operations.LocateFolder) -> None:
        """Ask the session's machine where its folder really is, and store that."""
        found = await runtime.call(operation)
        if found.paths is None:
            message = f"on the machine {self._record.settings.machine}: {found.problem}"
            raise FaultError(Fault(stage=Stage.FOLDER, message=message))
        if found.paths != self._record.there:
            self._session.apply(folder.located, found.paths)


class RemoteFolder(Folder):
    """A plain folder on another machine. Each turn looks for it anew."""

    async def prepare(self, runtime: AgentRuntime) -> None:
        await self._locate(runtime, operations.LocateFolder(path=self._record.cwd))
