"""Reads the files that users hand us, and writes our own small ones. All of it blocks."""

import base64
import io
import re
import stat
from collections.abc import Iterable
from contextlib import suppress
from itertools import takewhile
from pathlib import Path

from kandev_trio.protocol import limits
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.prompts import Attachment
from kandev_trio.support import system

# By their first bytes. A suffix can lie, and a provider refuses an image of the wrong type.
_IMAGE_TYPES = {
    rb"\x89PNG": "image/png",
    rb"\xff\xd8\xff": "image/jpeg",
    rb"GIF8[79]a": "image/gif",
    rb"RIFF....WEBP": "image/webp",
}


def decode_text(data: bytes, source: str) -> str:
    """Decode UTF-8, with or without a BOM and with any newlines. `source` names it in errors."""
    try:
        return io.StringIO(data.decode("utf-8-sig"), newline=None).read()
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        raise InvalidRequest(f"{source}, line {line}: not UTF-8 text; save it as UTF-8") from None


def decode_mixed_text(data: bytes) -> str:
    r"""For what nobody can save anew, such as a diff. A byte that is not UTF-8 becomes `\xe9`."""
    return io.StringIO(data.decode("utf-8-sig", "backslashreplace"), newline=None).read()


def read_text(path: Path) -> str:
    """Read a UTF-8 file, or raise InvalidRequest naming the cause."""
    return decode_text(_read(path), str(path))


def read_attachment(path: Path) -> Attachment:
    """Read an image or a text file. Raises InvalidRequest for all else."""
    uri, data = path.absolute().as_uri(), _read(path)
    if media_type := image_type(data):
        return Attachment(uri=uri, media_type=media_type, data=base64.b64encode(data).decode())
    if b"\0" in data:
        raise InvalidRequest(
            f"cannot attach {path}: it is neither UTF-8 text nor a PNG, JPEG, GIF or WebP image"
        )
    return Attachment(uri=uri, media_type="text/plain", data=decode_text(data, str(path)))


def image_type(data: bytes) -> str | None:
    """The media type of an image that agents take, or None for anything else."""
    found = (kind for start, kind in _IMAGE_TYPES.items() if re.match(start, data, re.DOTALL))
    return next(found, None)


def read_stdin_attachment() -> Attachment:
    """Read all of stdin as text. Raises InvalidRequest if it is binary."""
    data = _read(None)
    if b"\0" in data:
        raise InvalidRequest("cannot attach stdin: it is not UTF-8 text")
    # Not file:///dev/stdin, which an agent might open, and so read its own.
    return Attachment(uri="stdin:", media_type="text/plain", data=decode_mixed_text(data))


def replace_privately(path: Path, pieces: Iterable[bytes]) -> None:
    """Write a file that only this user can read, and that appears whole. Raises OSError."""
    path.parent.mkdir(mode=0o700, exist_ok=True)
    draft = path.with_name(f"{path.name}.new")
    draft.touch(0o600)
    with draft.open("wb") as file:
        file.writelines(pieces)
        file.flush()
        system.sync_to_disk(file)
    draft.replace(path)


def make_folders(path: Path, umask: int | None) -> None:
    """Make a folder and those above it, as a process with this umask would. Raises OSError."""
    missing = list(takewhile(lambda folder: not folder.is_dir(), (path, *path.parents)))
    for folder in reversed(missing):
        folder.mkdir(exist_ok=True)
        if umask is not None:
            with suppress(OSError):  # Some file systems have no modes.
                folder.chmod(folder.stat().st_mode & stat.S_ISGID | 0o777 & ~umask)


def _read(path: Path | None) -> bytes:
    """Read a file, or stdin if `path` is None, and refuse one that is over the limit."""
    try:
        with path.open("rb") if path else open(0, "rb", closefd=False) as file:
            data = file.read(limits.PROMPT_WITH_ATTACHMENTS_BYTES + 1)
    except OSError as error:
        raise InvalidRequest(f"cannot read {path or 'stdin'}: {error.strerror}") from None
    if len(data) > limits.PROMPT_WITH_ATTACHMENTS_BYTES:
        raise InvalidRequest(f"{path or 'stdin'} is too large; the limit is 20 MiB")
    return data
