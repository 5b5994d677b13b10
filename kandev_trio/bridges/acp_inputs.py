"""Reads what an editor sends. Anything of the wrong shape raises InvalidRequest."""

from kandev_trio.acp.untrusted import at, objects_at, text_at
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.prompts import Attachment
from kandev_trio.protocol.validation import shorten
from kandev_trio.protocol.values import Json

_ONLY_ATTACHMENTS = "See what is attached."


def text(item: Json, *path: str) -> str:
    """The string that must stand at `path`."""
    if (found := text_at(item, *path)) is None:
        raise InvalidRequest(f"{'.'.join(path)} must be a string")
    return found


def mcp_servers(params: Json) -> dict[str, Json]:
    """The editor's servers, as the usual `mcpServers` mapping has them."""
    servers = {}
    for server in _objects(params, "mcpServers"):
        entry = {key: it for key, it in server.items() if key in ("type", "command", "args", "url")}
        for key in ("env", "headers"):
            if pairs := _objects(server, key):
                entry[key] = {text(pair, "name"): text(pair, "value") for pair in pairs}
        servers[text(server, "name")] = entry
    return servers


def prompt(params: Json) -> tuple[str, tuple[Attachment, ...]]:
    """A prompt's text and attachments. A link becomes part of the text."""
    blocks, words, attachments = _objects(params, "prompt"), "", list[Attachment]()
    last_text = max((n for n, it in enumerate(blocks) if it.get("type") == "text"), default=0)
    for number, block in enumerate(blocks):
        match kind := text(block, "type"):
            case "text":
                words = _joined(words, text(block, "text"))
            case "resource_link":
                words = _joined(words, f"[{text(block, 'name')}]({text(block, 'uri')})")
            case "resource":
                attachments.append(_resource(block))
                if words and number < last_text:  # It was a word in a sentence.
                    words = _joined(words, attachments[-1].uri)
            case "image":
                attachments.append(_image(f"image-{len(attachments) + 1}", block, "data"))
            case _:
                raise InvalidRequest(f"a prompt cannot hold content of type {shorten(kind)!r}")
    if attachments and not words.strip():
        words = _ONLY_ATTACHMENTS
    return words, tuple(attachments)


def _objects(item: Json, key: str) -> list[dict[str, Json]]:
    found = objects_at(item, key)
    if at(item, key) not in (None, found):
        raise InvalidRequest(f"{key} must be a list of objects")
    return found


def _joined(before: str, after: str) -> str:
    touch = before[-1:].strip() and after[:1].strip()
    return f"{before}\n{after}" if touch else before + after


def _resource(block: Json) -> Attachment:
    uri, resource = text(block, "resource", "uri"), block["resource"]
    if "blob" in resource:
        return _image(uri, resource, "blob")
    media_type = text_at(resource, "mimeType")
    if not media_type or media_type.startswith("image/"):  # An SVG file's source is text.
        media_type = "text/plain"
    return Attachment(uri=uri, media_type=media_type, data=text(block, "resource", "text"))


def _image(uri: str, item: Json, key: str) -> Attachment:
    media_type = text_at(item, "mimeType") or ""
    if not media_type.startswith("image/"):
        raise InvalidRequest(f"{shorten(uri)} cannot be attached: it is neither text nor an image")
    return Attachment(uri=uri, media_type=media_type, data=text(item, key))
