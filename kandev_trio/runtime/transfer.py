"""Copies files to and from an agentctl, a piece at a time, so that beats get through."""

import base64
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from pathlib import Path
from typing import Any, Literal, Protocol, TypeVar

import trio

from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.operations import PIECE_BYTES, Operation, ReadPiece, WritePiece

R = TypeVar("R")

_MOST_BYTES = 4 * 2**30


class Performer(Protocol):
    """Performs operations where a session's files are: a machine's agentctl, or a sandbox."""

    id: str

    async def call(self, operation: Operation[R]) -> R:
        """Raises LinkDown or InvalidRequest."""


async def send(runtime: Performer, file: Path, name_there: str) -> None:
    """Raises LinkDown or InvalidRequest."""
    async with _opened(file, "rb") as source:
        offset = 0
        while (piece := await source.read(PIECE_BYTES)) or not offset:
            data = base64.b64encode(piece).decode()
            await runtime.call(WritePiece(file=name_there, offset=offset, data=data))
            offset += PIECE_BYTES


async def fetch(runtime: Performer, name_there: str, file: Path) -> None:
    """Raises LinkDown or InvalidRequest. A file that is not there comes as an empty one."""
    async with _opened(file, "wb") as target:
        for offset in range(0, _MOST_BYTES, PIECE_BYTES):
            piece = await runtime.call(ReadPiece(file=name_there, offset=offset))
            try:
                data = base64.b64decode(piece.data)
            except ValueError:
                raise InvalidRequest("the machine has sent a damaged piece") from None
            await target.write(data)
            if len(data) != PIECE_BYTES:
                return
    raise InvalidRequest("the machine has sent more than 4 GiB")


@asynccontextmanager
async def _opened(file: Path, mode: Literal["rb", "wb"]) -> AsyncIterator[Any]:
    """A full disk here must not fail a turn that has done its work there."""
    try:
        async with await trio.open_file(file, mode) as opened:
            yield opened
    except OSError as error:
        raise InvalidRequest(f"cannot use {file} here: {error.strerror}") from None
