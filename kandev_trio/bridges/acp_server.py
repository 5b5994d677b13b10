"""`kandev-trio acp`: an ACP agent on stdio, whose sessions are the daemon's."""

import logging
import os
from collections import deque
from contextlib import suppress
from functools import partial
from pathlib import Path

import trio

from kandev_trio.acp import lines, rpc
from kandev_trio.acp.untrusted import at
from kandev_trio.bridges import acp_inputs
from kandev_trio.bridges.acp_view import Editor, Explain, View, Work
from kandev_trio.bridges.daemon import Daemon
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, KandevError, NoSuchSession
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.mcp import with_mcp_servers
from kandev_trio.protocol.validation import check_text, shorten
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.support.tasks import Outbox, background, plain_nursery
from kandev_trio.version import VERSION

log = logging.getLogger(__name__)

CREATOR = "acp"
_PARTING_SECONDS = 5
_CODES = {InvalidRequest.code: rpc.INVALID_PARAMS, NoSuchSession.code: rpc.RESOURCE_NOT_FOUND}
_HELLO = {
    "protocolVersion": 1,
    "agentInfo": {"name": "kandev-trio", "version": VERSION},
    "agentCapabilities": {
        "loadSession": True,
        "promptCapabilities": {"image": True, "embeddedContext": True},
        "mcpCapabilities": {"http": True, "sse": True},
        "sessionCapabilities": {"list": {}},
    },
    "authMethods": [],
}


async def serve(
    daemon: Daemon, new_session: r.CreateSession, explain: Explain, *, cwd_is_fixed: bool
) -> None:
    """Serve until the editor closes stdin or stdout.

    Sessions are made as `new_session` says; unless `cwd_is_fixed`, in the editor's folder.
    """
    outbox = Outbox[bytes]()
    async with (
        trio.lowlevel.FdStream(os.dup(0)) as stdin,
        trio.lowlevel.FdStream(os.dup(1)) as stdout,
        plain_nursery() as writing,
    ):
        reading = trio.CancelScope()
        writing.start_soon(_write, outbox, stdout, reading)
        async with background() as views, plain_nursery() as requests:
            server = _Server(daemon, new_session, explain, cwd_is_fixed, outbox, views)
            with reading:
                await server.read(stdin, requests)
            # A prompt, a cancel or an answer that the editor sent as it left still counts.
            writing.cancel_scope.relative_deadline = _PARTING_SECONDS
        outbox.close()


async def _write(
    outbox: Outbox[bytes], stdout: trio.abc.SendStream, reading: trio.CancelScope
) -> None:
    with suppress(trio.BrokenResourceError):
        async for batch in outbox:
            await stdout.send_all(b"".join(batch))
    outbox.close()
    reading.cancel()


class _Server:
    def __init__(
        self,
        daemon: Daemon,
        new_session: r.CreateSession,
        explain: Explain,
        cwd_is_fixed: bool,
        outbox: Outbox[bytes],
        nursery: trio.Nursery,
    ) -> None:
        self._daemon = daemon
        self._new_session = new_session
        self._cwd_is_fixed = cwd_is_fixed
        self._asked: deque[Work] = deque()
        self._rpc = rpc.Rpc(outbox.put, self._on_notification, self._on_request)
        editor = Editor(rpc=self._rpc, drained=outbox.taken, obey=self._asked.append)
        self._new_view = partial(
            View, editor=editor, daemon=daemon, nursery=nursery, explain=explain
        )
        self._views: dict[str, View] = {}

    async def read(self, stdin: trio.abc.ReceiveStream, requests: trio.Nursery) -> None:
        splitter = lines.LineSplitter()
        try:
            async for data in stdin:
                for line in splitter.feed(bytes(data)):
                    if not self._rpc.receive(line) and line.strip() and lines.parse(line) is None:
                        self._rpc.refuse(None, rpc.PARSE_ERROR, "the line is not a JSON object")
                while self._asked:
                    await requests.start(_obey, self._asked.popleft())
        except lines.LineTooLong:
            raise InvalidRequest("the editor sent a message of more than 32 MiB") from None
        except trio.BrokenResourceError:
            pass  # A socket that is closed with our output unread.

    def _on_notification(self, method: str, params: Json) -> None:
        if method == "session/cancel":
            self._asked.append(lambda: self._view(params).cancel())

    def _on_request(self, request_id: Json, method: str, params: Json) -> None:
        self._asked.append(partial(self._answer, request_id, method, params))

    async def _answer(self, request_id: Json, method: str, params: Json) -> None:
        respond, refuse = (partial(it, request_id) for it in (self._rpc.respond, self._rpc.refuse))
        try:
            match method:
                case "initialize":
                    respond(_HELLO)
                case "session/new":
                    respond(await self._create(params))
                case "session/load":
                    respond(await self._load(params))
                case "session/list":
                    respond(await self._list(params))
                case "session/prompt":
                    await self._view(params).prompt(request_id, *acp_inputs.prompt(params))
                case _:
                    refuse(rpc.METHOD_NOT_FOUND, f"there is no method {shorten(method)!r}")
        except KandevError as error:
            refuse(_CODES.get(error.code, rpc.INTERNAL_ERROR), str(error), {"code": error.code})
        except Exception as error:
            log.exception("%s failed", method)
            refuse(rpc.INTERNAL_ERROR, f"a bug in kandev-trio: {error!r}")

    def _view(self, params: Json) -> View:
        session_id = acp_inputs.text(params, "sessionId")
        if session_id not in self._views:
            raise NoSuchSession(f"the session {shorten(session_id)!r} is not open; load it first")
        return self._views[session_id]

    async def _create(self, params: Json) -> Json:
        request = evolve(
            self._new_session,
            cwd=await self._folder(params),
            mcp_servers=self._mcp_servers(params),
            created_by=CREATOR,
        )
        session = await (await self._daemon.port()).call(request)
        view = self._views[session.id] = self._new_view(session)
        await view.open()
        return {"sessionId": session.id}

    async def _load(self, params: Json) -> Json:
        session_id, servers = acp_inputs.text(params, "sessionId"), self._mcp_servers(params)
        session = await (await self._daemon.port()).call(r.GetSession(session_id=session_id))
        if session.id != session_id:
            raise NoSuchSession(f"{session_id!r} is a name; that session's id is {session.id}")
        view = self._views.setdefault(session.id, self._new_view(session))
        # Any other has servers that no editor knows of, and that it would lose.
        await view.open(servers if session.created_by == CREATOR else None)
        return {}

    async def _list(self, params: Json) -> Json:
        asked = at(params, "cwd")
        request = r.ListSessions(cwd=None if asked is None else await self._folder(params))
        listed = await (await self._daemon.port()).call(request)
        return {"sessions": [self._listed(session, asked) for session in listed.sessions]}

    def _listed(self, session: SessionInfo, asked: str | None) -> Json:
        cwd = asked or session.origin or session.cwd
        return {
            "sessionId": session.id,
            "cwd": cwd if cwd.startswith("/") else "/",  # Only its machine knows what `~` is.
            "title": session.title or session.name,
            "updatedAt": session.updated_at,
        }

    async def _folder(self, params: Json) -> str:
        cwd, new = acp_inputs.text(params, "cwd"), self._new_session
        check_text(cwd, "cwd")
        if not cwd.startswith("/"):
            raise InvalidRequest(f"cwd must be an absolute path, not {shorten(cwd)!r}")
        if self._cwd_is_fixed:
            return new.cwd
        if new.machine and not new.worktree:
            return str(Path(cwd))
        return await trio.to_thread.run_sync(os.path.realpath, cwd, abandon_on_cancel=True)

    def _mcp_servers(self, params: Json) -> Json:
        return with_mcp_servers(self._new_session.mcp_servers, acp_inputs.mcp_servers(params))


async def _obey(work: Work, task_status: trio.TaskStatus[None]) -> None:
    """`work` runs up to its first wait before the next begins, so locks are taken in order."""
    task_status.started()
    try:
        await work()
    except KandevError as error:  # A notification has no answer to carry it.
        log.warning("kandev-trio: %s", error)
