"""`kandev-trio acp`: an ACP agent on stdio, whose sessions are the daemon's.

One task reads the editor's messages, and one writes ours. Each request is answered in a task of its
own, and these start in the order in which the editor sent them.
"""

import base64
import logging
import os
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NoReturn

import attrs
import trio

from kandev_trio.acp import rpc
from kandev_trio.acp.untrusted import at, objects_at, text_at
from kandev_trio.bridges.acp_view import Editor, EditorView, Explain, Work
from kandev_trio.bridges.connection import LazyConnection
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, KandevError, NoSuchSession
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.mcp import with_mcp_servers
from kandev_trio.protocol.prompts import Attachment
from kandev_trio.protocol.validation import check_text, shorten
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.support.files import decode_mixed_text, image_type
from kandev_trio.support.tasks import Outbox, background, plain_nursery
from kandev_trio.version import VERSION

log = logging.getLogger(__name__)

CREATOR = "acp"
_PARTING_SECONDS = 5
_ONLY_ATTACHMENTS = "See what is attached."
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
    connection: LazyConnection,
    new_session: r.CreateSession,
    explain: Explain,
    *,
    cwd_is_fixed: bool,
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
            editor = Editor(outbox, connection, views, explain)
            with reading:
                await _Server(editor, new_session, cwd_is_fixed).read(stdin, requests)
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


@attrs.define
class _Server:
    """Answers the editor's requests. Those about an open session go to its `EditorView`."""

    _editor: Editor
    _new_session: r.CreateSession
    _cwd_is_fixed: bool
    _views: dict[str, EditorView] = attrs.Factory(dict)

    async def read(self, stdin: trio.abc.ReceiveStream, requests: trio.Nursery) -> None:
        editor, splitter = self._editor, rpc.LineSplitter()
        editor.rpc = rpc.Rpc(editor.outbox.put, self._on_notification, self._on_request)
        try:
            async for data in stdin:
                for line in splitter.feed(bytes(data)):
                    if not editor.rpc.receive(line) and line.strip() and rpc.parse(line) is None:
                        editor.rpc.refuse(None, rpc.PARSE_ERROR, "the line is not a JSON object")
                while editor.asked:
                    await requests.start(_perform, editor.asked.popleft())
        except rpc.LineTooLong:
            raise InvalidRequest("the editor sent a message of more than 32 MiB") from None
        except trio.BrokenResourceError:
            pass  # A socket that is closed with our output unread.

    def _on_notification(self, method: str, params: Json) -> None:
        if method == "session/cancel":
            self._editor.asked.append(lambda: self._view(params).cancel())

    def _on_request(self, request_id: Json, method: str, params: Json) -> None:
        self._editor.asked.append(partial(self._answer, request_id, method, params))

    async def _answer(self, request_id: Json, method: str, params: Json) -> None:
        respond = partial(self._editor.rpc.respond, request_id)
        refuse = partial(self._editor.rpc.refuse, request_id)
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
                    view = self._view(params)
                    await view.prompt(request_id, *_prompt(params, view.session.origin))
                case _:
                    refuse(rpc.METHOD_NOT_FOUND, f"there is no method {shorten(method)!r}")
        except KandevError as error:
            refuse(_CODES.get(error.code, rpc.INTERNAL_ERROR), str(error), {"code": error.code})
        except Exception as error:
            log.exception("%s failed", method)
            refuse(rpc.INTERNAL_ERROR, f"a bug in kandev-trio: {error!r}")

    def _view(self, params: Json) -> EditorView:
        session_id = _text(params, "sessionId")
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
        session = await self._editor.connection.call(request)
        view = self._views[session.id] = EditorView(session, self._editor)
        await view.open()
        return {"sessionId": session.id}

    async def _load(self, params: Json) -> Json:
        session_id, servers = _text(params, "sessionId"), self._mcp_servers(params)
        session = await self._editor.connection.call(r.GetSession(session_id=session_id))
        if session.id != session_id:
            raise NoSuchSession(f"{session_id!r} is a name; that session's id is {session.id}")
        if self._new_session.sandbox and not session.sandbox:
            raise InvalidRequest(f"session {session.name} has no sandbox, and --sandbox is given")
        view = self._views.setdefault(session.id, EditorView(session, self._editor))
        # A session that no editor created has servers of its own, which it must not lose.
        await view.open(servers if session.created_by == CREATOR else None)
        return {}

    async def _list(self, params: Json) -> Json:
        asked = at(params, "cwd")
        request = r.ListSessions(cwd=None if asked is None else await self._folder(params))
        listed = await self._editor.connection.call(request)
        return {"sessions": [_listed(session, asked) for session in listed.sessions]}

    async def _folder(self, params: Json) -> str:
        cwd, new = _text(params, "cwd"), self._new_session
        check_text(cwd, "cwd")
        if not cwd.startswith("/"):
            raise InvalidRequest(f"cwd must be an absolute path, not {shorten(cwd)!r}")
        if self._cwd_is_fixed:
            return new.cwd
        if new.machine and not new.worktree:
            return str(Path(cwd))
        return await trio.to_thread.run_sync(os.path.realpath, cwd, abandon_on_cancel=True)

    def _mcp_servers(self, params: Json) -> Json:
        return with_mcp_servers(self._new_session.mcp_servers, _editors_servers(params))


async def _perform(work: Work, task_status: trio.TaskStatus[None]) -> None:
    """Run `work` up to its first wait before the next can start, so locks are taken in order."""
    task_status.started()
    try:
        await work()
    except KandevError as error:  # A notification has no answer to carry it.
        log.warning("kandev-trio: %s", error)


def _listed(session: SessionInfo, asked: str | None) -> Json:
    cwd = asked or session.origin or session.cwd
    return {
        "sessionId": session.id,
        "cwd": cwd if cwd.startswith("/") else "/",  # Only its machine knows what `~` is.
        "title": session.title or session.name,
        "updatedAt": session.updated_at,
    }


def _text(item: Json, *path: str) -> str:
    """The string at `path`. Like each reader below, it raises InvalidRequest for a wrong shape."""
    if (found := text_at(item, *path)) is None:
        raise InvalidRequest(f"{'.'.join(path)} must be a string")
    return found


def _editors_servers(params: Json) -> dict[str, Json]:
    """The editor's servers, as the usual `mcpServers` mapping has them."""
    servers = {}
    for server in _objects(params, "mcpServers"):
        entry = {key: it for key, it in server.items() if key in ("type", "command", "args", "url")}
        for key in ("env", "headers"):
            if pairs := _objects(server, key):
                entry[key] = {_text(pair, "name"): _text(pair, "value") for pair in pairs}
        servers[_text(server, "name")] = entry
    return servers


def _prompt(params: Json, origin: str | None = None) -> tuple[str, tuple[Attachment, ...]]:
    """A prompt's text and attachments. A link becomes part of the text.

    Links into `origin` are made relative, so that the agent edits its worktree, not the checkout.
    """
    theirs = f"{Path(origin).as_uri()}/" if origin else ""
    blocks, words, attachments = _objects(params, "prompt"), "", list[Attachment]()
    last_text = max((n for n, it in enumerate(blocks) if it.get("type") == "text"), default=0)
    for number, block in enumerate(blocks):
        match kind := _text(block, "type"):
            case "text":
                words = _joined(words, _text(block, "text"))
            case "resource_link":
                words = _joined(words, f"[{_text(block, 'name')}]({_text(block, 'uri')})")
            case "resource" if attachment := _resource(block):
                attachments.append(attachment)
                if words and number < last_text:  # It was a word in a sentence.
                    words = _joined(words, attachment.uri)
            case "resource":
                words = _joined(words, _link_to_file(_text(block, "resource", "uri")))
            case "image":
                name = f"image-{len(attachments) + 1}"
                attachment = _from_base64(name, block, "data")
                attachments.append(attachment or _refuse_binary(name))
            case _:
                raise InvalidRequest(f"a prompt cannot hold content of type {shorten(kind)!r}")
    if attachments and not words.strip():
        words = _ONLY_ATTACHMENTS
    ours = (evolve(each, uri=each.uri.removeprefix(theirs)) for each in attachments)
    return words.replace(theirs, ""), tuple(ours)


def _objects(item: Json, key: str) -> list[dict[str, Json]]:
    found = objects_at(item, key)
    if at(item, key) not in (None, found):
        raise InvalidRequest(f"{key} must be a list of objects")
    return found


def _joined(before: str, after: str) -> str:
    """Join two blocks of a prompt, with a line break if their words would otherwise touch."""
    touch = before[-1:].strip() and after[:1].strip()
    return f"{before}\n{after}" if touch else before + after


def _resource(block: Json) -> Attachment | None:
    """An embedded file, or None if it is neither text nor an image."""
    uri, resource = _text(block, "resource", "uri"), block["resource"]
    if resource.get("blob") is not None:
        return _from_base64(uri, resource, "blob")
    return _text_file(uri, resource, _text(block, "resource", "text"))


def _from_base64(uri: str, item: Json, key: str) -> Attachment | None:
    """The bytes say what it is. ACP lets an editor leave the type out, and send text like this."""
    encoded, stated = _text(item, key), text_at(item, "mimeType") or ""
    try:
        data = base64.b64decode("".join(encoded.split()), validate=True)
    except ValueError:
        raise InvalidRequest(f"{shorten(uri)}: {key} must be base64") from None
    if media_type := image_type(data):
        return Attachment(uri=uri, media_type=media_type, data=encoded)
    if b"\0" not in data and stated != "application/pdf":
        return _text_file(uri, item, decode_mixed_text(data))
    if stated.startswith("image/"):  # Of a kind that we do not know. The agent may.
        return Attachment(uri=uri, media_type=stated, data=encoded)
    return None


def _text_file(uri: str, item: Json, text: str) -> Attachment:
    media_type = text_at(item, "mimeType")
    if not media_type or media_type.startswith("image/"):  # An SVG file's source is text.
        media_type = "text/plain"
    return Attachment(uri=uri, media_type=media_type, data=text)


def _link_to_file(uri: str) -> str:
    """A binary file, such as a PDF, cannot be attached. The agent can open it if it is on disk."""
    return f"[{Path(uri).name}]({uri})" if uri.startswith("file:") else _refuse_binary(uri)


def _refuse_binary(name: str) -> NoReturn:
    raise InvalidRequest(f"{shorten(name)} cannot be attached: it is neither text nor an image")
