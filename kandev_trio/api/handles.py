"""Sessions and turns as Python programs hold them, alike in process and over a connection."""

import os
from collections import deque
from collections.abc import AsyncIterator, Awaitable, Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar

import trio

from kandev_trio.api.permission_watch import PermissionCallbacks
from kandev_trio.api.port import Feed, Port
from kandev_trio.model import codec
from kandev_trio.model import requests as r
from kandev_trio.model.errors import InvalidRequest, Unavailable
from kandev_trio.model.events import Event, Failure, PermissionRequested, TurnEnded, Usage
from kandev_trio.model.info import Runtime, SessionInfo, TurnInfo, TurnResult, result_of
from kandev_trio.model.outcome import SessionState
from kandev_trio.model.prompts import check_prompt
from kandev_trio.model.values import Json
from kandev_trio.support.files import read_attachment
from kandev_trio.support.home import StrPath

R = TypeVar("R")


def _request(cls: type[R], what: str, **fields: Json) -> R:
    return codec.validate(fields, cls, what)


class _Events:
    """An iterator, not a generator, so that it is safe to `break` out of or to cancel."""

    def __init__(self, feed: Feed, turn_id: str | None = None) -> None:
        self._feed = feed
        self._turn_id = turn_id
        self._page: deque[Json] = deque()
        self._finished = False

    def __aiter__(self) -> "_Events":
        return self

    async def __anext__(self) -> Event:
        await trio.lowlevel.checkpoint_if_cancelled()
        while not self._page:
            if self._finished:
                raise StopAsyncIteration
            page = await self._feed.next_page()
            if not page and self._turn_id:
                raise Unavailable("the supervisor stopped before the turn's end could be read")
            self._finished = not page
            self._page.extend(each for each in page if self._turn_id in (None, each["turn_id"]))
        event = codec.structure_event(self._page.popleft())
        if self._turn_id and isinstance(event, TurnEnded):
            self._finished = True
        return event


class Turn:
    """One prompt and what came of it."""

    def __init__(self, port: Port, info: TurnInfo) -> None:
        self._port = port
        self._info = info
        self._ending = port.follow(info, text=True)

    @property
    def id(self) -> str:
        return self._info.id

    @property
    def session_id(self) -> str:
        return self._info.session_id

    @property
    def done(self) -> trio.Event:
        """Set when the turn has ended, and at the latest when the `async with` has been left."""
        return self._ending.done

    @property
    def result(self) -> TurnResult | None:
        """None until the turn has ended, or if its end could not be stored or received."""
        return result_of(self._ending.turn, self._ending.text) if self._ending.turn else None

    async def wait(self) -> TurnResult:
        return result_of(await self._ending.wait(), self._ending.text)

    def events(self) -> AsyncIterator[Event]:
        """This turn's events, from `turn.queued` to `turn.ended`."""
        return _Events(self._port.feed(self.session_id, self._info.first_seq - 1), self.id)

    def __repr__(self) -> str:
        return f"<Turn {self.id}>"


class Session:
    """One conversation with one agent in one folder. Its properties keep up by themselves."""

    def __init__(self, port: Port, info: SessionInfo) -> None:
        self._port = port
        self._info = info

    @property
    def info(self) -> SessionInfo:
        """All that is known of the session now, as one frozen value."""
        self._info = self._port.latest(self.id) or self._info
        return self._info

    @property
    def id(self) -> str:
        return self._info.id

    @property
    def name(self) -> str:
        return self._info.name

    @property
    def agent(self) -> str:
        return self._info.agent

    @property
    def cwd(self) -> str:
        return self._info.cwd

    @property
    def state(self) -> SessionState:
        return self.info.state

    @property
    def last_agent_error(self) -> Failure | None:
        return self.info.last_agent_error

    @property
    def last_turn(self) -> TurnInfo | None:
        return self.info.last_turn

    @property
    def pending_permissions(self) -> tuple[PermissionRequested, ...]:
        return self.info.pending_permissions

    @property
    def last_seq(self) -> int:
        return self.info.last_seq

    @property
    def usage(self) -> Usage:
        return self.info.usage

    async def prompt(
        self, text: str, *, timeout: float | None = None, attachments: Iterable[StrPath] = ()
    ) -> Turn:
        """Queue a prompt, and return once it is stored. `attachments` are text and image files."""
        if isinstance(attachments, (str, os.PathLike)):
            raise InvalidRequest("attachments must be a list of paths")
        files = [codec.to_json(read_attachment(Path(path))) for path in attachments]
        fields = {"prompt": text, "timeout": timeout, "attachments": files}
        request = _request(r.SendPrompt, "prompt", session_id=self.id, **fields)
        # Here too, because an oversized frame would cost a client its connection.
        check_prompt(request.prompt, request.attachments)
        r.check_seconds(request.timeout, "timeout")
        return Turn(self._port, (await self._port.call(request)).turn)

    async def cancel(self) -> None:
        """Cancel the running turn and those queued. Returns once the cancel is stored."""
        await self._port.call(r.CancelTurns(session_id=self.id))

    async def resume(self, *, fresh: bool = False) -> list[Turn]:
        """Take up what broke off; with `fresh`, in a new conversation."""
        resumed = await self._port.call(r.ResumeSession(session_id=self.id, fresh=fresh))
        return [Turn(self._port, turn) for turn in resumed.turns]

    async def respond(self, permission_id: str, option_id: str | None) -> None:
        """Answer a permission request with one of its options, or None to cancel it."""
        fields = {"permission_id": permission_id, "option_id": option_id}
        await self._port.call(_request(r.Respond, "respond", session_id=self.id, **fields))

    async def remove(self, *, force: bool = False) -> None:
        """Delete it and its worktree. Refused, without `force`, if that would lose work."""
        self._info = self.info  # The port is about to forget it.
        await self._port.call(r.RemoveSession(session_id=self.id, force=force))

    def events(self, after: int = 0) -> AsyncIterator[Event]:
        """The events with a `seq` above `after`: history, then live, until the supervisor stops."""
        return _Events(self._port.feed(self.id, max(after, 0)))

    def __repr__(self) -> str:
        return f"<Session {self.name!r} {self.state}>"


OnPermission = Callable[[PermissionRequested], Awaitable[str | None]]


class Client:
    """What `connect` gives. A `Supervisor` can do all of this too."""

    def __init__(self, port: Port) -> None:
        self._port = port
        self._callbacks = PermissionCallbacks(port)

    @property
    def runtime(self) -> Runtime:
        return self._port.runtime

    @property
    def is_shutting_down(self) -> bool:
        return self._port.is_shutting_down

    async def wait_runtime_unavailable(self) -> Runtime:
        """Return when agentctl has died. Raises Unavailable if the supervisor stops first."""
        await trio.lowlevel.checkpoint()
        await self._port.changes.until(lambda: not self.runtime.available or self._port.is_closed)
        if self.runtime.available:
            raise Unavailable("the supervisor has stopped")
        return self.runtime

    async def create_session(
        self,
        *,
        agent: str | None = None,
        command: Sequence[StrPath] | None = None,
        cwd: StrPath = ".",
        name: str | None = None,
        permissions: str = "ask",
        on_permission: OnPermission | None = None,
        env: Mapping[str, str] | None = None,
        model: str | None = None,
        mode: str | None = None,
        mcp_servers: Mapping[str, Any] | None = None,
        worktree: bool = False,
    ) -> Session:
        """Create a session. Its first turn starts the agent."""
        if isinstance(command, (str, bytes)):
            raise InvalidRequest("command must be a list, such as ['my-agent', '--acp']")
        request = _request(
            r.CreateSession,
            "create_session",
            agent=agent,
            command=None if command is None else [os.fspath(word) for word in command],
            cwd=str(Path(cwd).absolute()),
            name=name,
            permissions=permissions,
            env=env,
            model=model,
            mode=mode,
            mcp_servers=mcp_servers,
            worktree=worktree,
        )
        return self._session(await self._port.call(request), on_permission)

    async def session(
        self, id_or_name: str, *, on_permission: OnPermission | None = None
    ) -> Session:
        info = await self._port.call(_request(r.GetSession, "session", session_id=id_or_name))
        return self._session(info, on_permission)

    async def sessions(self) -> list[Session]:
        """Every session, most recently active first."""
        listed = await self._port.call(r.ListSessions())
        return [Session(self._port, info) for info in listed.sessions]

    def _session(self, info: SessionInfo, on_permission: OnPermission | None) -> Session:
        if on_permission:
            self._callbacks.set(info.id, on_permission)
        return Session(self._port, info)
