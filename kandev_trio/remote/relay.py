"""Runs a client program, such as `ssh`, whose stdio leads to `agentctl relay` on a machine."""

import os
import secrets
from collections.abc import AsyncIterator, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress

import cattrs
import trio

from kandev_trio.protocol import codec
from kandev_trio.protocol.config import SLURM_VARIABLES
from kandev_trio.protocol.packets import DetachedStart
from kandev_trio.protocol.values import value
from kandev_trio.support.processes import open_child
from kandev_trio.support.tasks import background

_MARK = b"\nkandev-trio relay\n"
_LONGEST_BANNER_BYTES = 256 * 1024
_STDERR_KEPT_BYTES = 1000
_EXIT_SECONDS = 0.1
_LAST_WORDS_SECONDS = 2
# Some of these corrupt a step's bytes, hide jobs, or tie a new job to the one that we run in.
# And sbatch passes each `SLURM_` one on to the agent, even the token in `SLURM_JWT`.
_SLURM_PREFIXES = ("SLURM_", "SRUN_", "SBATCH_", "SQUEUE_", "SCANCEL_")


@value
class RelayOrder:
    """The first line that the relay gets: which agentctl to connect to, or to start."""

    runtime: str
    start: DetachedStart | None = None
    wait: float = 0
    """For how long to expect an agentctl that somebody else starts."""


@value
class RelayAnswer:
    """The relay's reply. If `state` is `up`, all that follows is the link."""

    host: str
    state: str
    problem: str


class BadCommand(OSError):
    """The client program cannot work as it is configured."""


class ClientFailed(OSError):
    """The client program has exited before the relay answered."""

    def __init__(self, program: str, status: int | None, said: str) -> None:
        ended = "closed its output" if status is None else f"exited with status {status}"
        super().__init__(said or f"{program} {ended}")
        self.status = status


def client_environment() -> dict[str, str]:
    """The environment for ssh and Slurm: ours, so that the user's keys and configuration apply."""
    return {
        name: text
        for name, text in os.environ.items()
        if name in SLURM_VARIABLES or not name.startswith(_SLURM_PREFIXES)
    }


@asynccontextmanager
async def open_relay(
    command: Sequence[str], tag: str, order: RelayOrder
) -> AsyncIterator[tuple[RelayAnswer, trio.abc.Stream]]:
    """Raises OSError. The client program, and all that it has started, ends with the block."""
    async with AsyncExitStack() as stack:
        opening = open_child(command, tag=f"{tag}/{secrets.token_hex(4)}", env=client_environment())
        try:
            child = await stack.enter_async_context(opening)
        except OSError as error:
            kind = BadCommand if isinstance(error, FileNotFoundError | PermissionError) else OSError
            raise kind(f"cannot run {command[0]}: {error.strerror}") from None
        process = child.process
        assert process.stdio is not None and process.stderr is not None
        said = _LastWords(process.stderr)
        try:
            async with background() as nursery:
                nursery.start_soon(said.collect)
                if not (answer := await _exchange(process.stdio, order)):
                    with trio.move_on_after(_LAST_WORDS_SECONDS):
                        await process.wait()
                        await said.ended.wait()
                    raise ClientFailed(command[0], process.returncode, said.text)
                yield answer, process.stdio
        finally:
            child.close_pipes()  # A client that sees this can still say goodbye to its server.
            with trio.move_on_after(_EXIT_SECONDS, shield=True):
                await process.wait()


async def _exchange(stream: trio.abc.Stream, order: RelayOrder) -> RelayAnswer | None:
    """None if the stream ends first. Whatever a log-in prints before the mark is passed over."""
    with suppress(trio.BrokenResourceError):
        if await _read_until(stream, _MARK):
            await stream.send_all(codec.encode(order) + b"\n")
            if line := await _read_until(stream, b"}\n"):
                try:
                    return codec.decode(line, RelayAnswer)
                except (ValueError, cattrs.BaseValidationError):
                    raise OSError(f"something there has printed {line[:200]!r}") from None
    return None


async def _read_until(stream: trio.abc.Stream, end: bytes) -> bytes:
    """The relay says no more until it is answered, so this never reads too far."""
    data = b""
    while not data.endswith(end):
        if end.replace(b"\n", b"\r\n") in data:
            raise BadCommand("the command gives a terminal, which changes bytes; leave out its -t")
        if len(data) > _LONGEST_BANNER_BYTES:
            raise OSError(f"it prints without end, beginning with {data[:200]!r}")
        if not (more := await stream.receive_some()):
            return b""
        data += more
    return data


class _LastWords:
    def __init__(self, pipe: trio.abc.ReceiveStream) -> None:
        self.ended = trio.Event()
        self._pipe = pipe
        self._tail = b""

    @property
    def text(self) -> str:
        return " ".join(self._tail.decode(errors="replace").split())

    async def collect(self) -> None:
        async for data in self._pipe:
            self._tail = (self._tail + data)[-_STDERR_KEPT_BYTES:]
        self.ended.set()
