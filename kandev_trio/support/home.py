"""The home folder: its files and records, and the lock that gives it to one supervisor."""

import fcntl
import hashlib
import io
import os
import socket
import stat
from collections.abc import AsyncIterator, Callable, Iterable, Iterator, Mapping
from contextlib import asynccontextmanager, contextmanager, suppress
from functools import cached_property, partial
from pathlib import Path
from typing import TypeVar

import attrs
import cattrs
import trio

from kandev_trio.protocol import codec
from kandev_trio.protocol.agent import TAG_VARIABLE
from kandev_trio.protocol.config import Config, parse_config
from kandev_trio.protocol.errors import HomeLocked, InvalidRequest, StoreError, Unavailable
from kandev_trio.protocol.rules import sift_allow_rules
from kandev_trio.protocol.values import value
from kandev_trio.support import home_path
from kandev_trio.support.files import read_text, replace_privately

StrPath = str | os.PathLike[str]
T = TypeVar("T")
Closable = TypeVar("Closable", io.FileIO, socket.socket)

# Someone who only looks at the lock holds it for an instant.
_LOCK_PATIENCE_SECONDS = 0.25
_POLL_SECONDS = 0.01
_START_SECONDS = 45
_warnings_given: set[str] = set()
"""A process reads `config.toml` many times, and as a command and its own supervisor at once."""


@value
class Holder:
    """What the lock file says. `pid` is None for the instant before its holder has written it."""

    pid: int | None = None
    serves_api: bool = True
    on_demand: bool = False


@value
class Address:
    """What `daemon.json` says: where the daemon serves, and the token that it asks for."""

    pid: int
    url: str
    token: str = attrs.field(repr=False)


class NoDaemon(Unavailable):
    """No process holds the home."""

    def __init__(self, home: "Home") -> None:
        super().__init__(f"no daemon is running in {home.path}")


class HeldByDaemon(HomeLocked):
    """The holder serves the API, so it can be asked to shut down."""

    def __init__(self, home: "Home", pid: int | None, detail: str = "") -> None:
        super().__init__(f"{home.path} is held by another daemon (pid {pid}){detail}")


class Home:
    """The folder at `path`, else the one that the environment or the platform names."""

    def __init__(self, path: StrPath | None = None) -> None:
        self.path = home_path.find(path)
        self.database = self.path / "state.db"
        self.config_file = self.path / "config.toml"
        self.worktrees = self.path / "worktrees"
        self.sandboxes = self.path / "sandboxes"
        self.histories = self.path / "histories"
        self.trash = self.path / "trash"
        self.log_file = self.path / "daemon.log"
        self._address_file = self.path / home_path.ADDRESS_FILE
        self._lock_file = self.path / "lock"
        self._start_lock_file = self.path / "start.lock"
        self._port_file = self.path / "last-port"
        self._held: os.stat_result | None = None
        self.lock_fd = -1
        """The lock's descriptor, while we hold the home. A reload passes it across its exec."""

    @cached_property
    def tag(self) -> str:
        """Names this home in process tags. A copy of the folder is another home."""
        identity = b"%s %d" % (bytes(self.path), self.path.stat().st_ino)
        return hashlib.sha256(identity).hexdigest()[:16]

    def session_running(self, env: Mapping[str, str]) -> str | None:
        """The id of the session whose agent or check has this environment, or passed it on.

        A notification or a git hook has a tag too, but of no execution: it acts for the person.
        """
        parts = env.get(TAG_VARIABLE, "").split("/")
        return parts[-2] if parts[0] == self.tag and parts[-1].startswith("x_") else None

    @cached_property
    def is_default(self) -> bool:
        """Whether this is the home that a command finds with no flag and no variable."""
        return home_path.is_default(self.path)

    def read_config(self) -> Config:
        return self.parse_config(self.config_text())

    def config_text(self) -> str:
        return read_text(self.config_file) if os.path.lexists(self.config_file) else ""

    def parse_config(self, text: str) -> Config:
        return parse_config(text, str(self.config_file)) if text else Config()

    def warn_once(self, config: Config, tell: Callable[[str], object]) -> None:
        """Name the allow rules of `config.toml` that are skipped, unless this process has."""
        warning = sift_allow_rules(config.allow).warning
        if warning and (warning := f"{self.config_file}: {warning}") not in _warnings_given:
            _warnings_given.add(warning)
            tell(warning)

    def create(self) -> None:
        try:
            if not self.path.exists():
                self.path.mkdir(mode=0o700, parents=True, exist_ok=True)
                # It may lie in a checkout, where an agent commits all that it finds.
                (self.path / ".gitignore").write_text("/*\n")
            if not self.path.is_dir():
                raise InvalidRequest(f"cannot use {self.path} as the home: it is a file")
            if self.path.stat().st_mode & stat.S_ISVTX:
                raise InvalidRequest(f"{self.path} is a shared folder; the home must be your own")
            self.path.chmod(0o700)
        except OSError as error:
            raise InvalidRequest(f"cannot use {self.path} as the home: {error.strerror}") from None

    def _open_lock(self, path: Path) -> io.FileIO:
        self.create()
        with self.writing():
            return open_private(path)

    @asynccontextmanager
    async def starting(self) -> AsyncIterator[None]:
        """Be, for the block, the only one who starts a daemon. Raises Unavailable if it is slow."""
        with self._open_lock(self._start_lock_file) as lock, trio.move_on_after(_START_SECONDS):
            await _acquire(lock)
            yield
            return
        raise Unavailable(f"the daemon was not ready in {_START_SECONDS} s; see {self.log_file}")

    def is_vacant(self) -> bool:
        """Whether nobody holds the home, and nobody is starting a daemon in it."""
        with suppress(OSError), self._start_lock_file.open("rb", buffering=0) as lock:
            # The holder is read with the lock held, so that no start can end between the looks.
            return _try_lock(lock, fcntl.LOCK_SH) and self.holder() is None
        return self.holder() is None

    async def released_by(self, pid: int | None) -> None:
        """Wait until this process does not hold the home."""
        while (holder := self.holder()) and holder.pid == pid:  # noqa: ASYNC110 (as `_acquire`)
            await trio.sleep(_POLL_SECONDS)

    @asynccontextmanager
    async def hold(
        self, *, serves_api: bool, on_demand: bool = False, inherited: int | None = None
    ) -> AsyncIterator[Callable[[], None]]:
        """Hold the home for the block, or raise HomeLocked.

        This yields a function that tells others that we no longer serve the API. `inherited` is the
        `lock_fd` that this process had before an exec.
        """
        if inherited is None:
            lock = self._open_lock(self._lock_file)
        else:
            lock = closed_in_forks(io.FileIO(inherited, "r+"))
        with lock:
            with trio.move_on_after(_LOCK_PATIENCE_SECONDS):
                await _acquire(lock)
            if not _try_lock(lock, fcntl.LOCK_EX):
                other = self.holder() or Holder()
                if other.serves_api:
                    raise HeldByDaemon(self, other.pid)
                raise HomeLocked(f"{self.path} is held by another program (pid {other.pid})")
            holder = Holder(pid=os.getpid(), serves_api=serves_api, on_demand=on_demand)
            with self.writing():
                if inherited is None:
                    self._address_file.unlink(missing_ok=True)
                _write_holder(lock, holder)
            self._held, self.lock_fd = os.fstat(lock.fileno()), lock.fileno()
            try:
                yield partial(_write_holder, lock, Holder(pid=os.getpid(), serves_api=False))
            finally:
                with suppress(OSError):
                    _write_holder(lock, Holder())

    def is_still_held(self) -> bool:
        """False if the lock that `hold` took has been deleted, so that another can take its own."""
        try:
            return self._held is not None and os.path.samestat(self._held, self._lock_file.stat())
        except OSError:
            return False

    def holder(self) -> Holder | None:
        """Who holds the home now, if anybody does."""
        try:
            with self._lock_file.open("rb", buffering=0) as lock:
                if _try_lock(lock, fcntl.LOCK_SH):
                    return None
                return codec.decode(lock.read(), Holder)
        except (FileNotFoundError, NotADirectoryError):
            return None
        except OSError as error:
            raise InvalidRequest(f"cannot use {self.path} as the home: {error.strerror}") from None
        except (ValueError, cattrs.BaseValidationError):
            return Holder()

    def address(self, holder: Holder) -> Address | None:
        """Where the lock's holder serves. A file that names anyone else is stale."""
        address = _read_record(self._address_file, Address)
        return address if address and address.pid == holder.pid else None

    def last_port(self) -> int | None:
        """The port of the last daemon here, at which its console's tabs keep trying."""
        with suppress(OSError, ValueError):
            return int(self._port_file.read_bytes())
        return None

    def remember_port(self, port: int) -> None:
        """Note the port for the next daemon. If the disk is full, it is just not remembered."""
        if port != self.last_port():
            with suppress(OSError), open_private(self._port_file, os.O_TRUNC) as file:
                file.write(b"%d\n" % port)

    @contextmanager
    def publish(self, url: str, token: str) -> Iterator[None]:
        """Keep `daemon.json` in place for the block. It appears whole."""
        write_record(self, self._address_file, Address(pid=os.getpid(), url=url, token=token))
        with self.published():
            yield

    @contextmanager
    def published(self) -> Iterator[None]:
        """Take over a `daemon.json` that is already ours, and remove it after the block."""
        try:
            yield
        finally:
            if self.is_still_held():  # Otherwise the file there is a successor's.
                self._address_file.unlink(missing_ok=True)

    @contextmanager
    def writing(self) -> Iterator[None]:
        """Turn an OSError in the block into a StoreError that names the home."""
        try:
            yield
        except OSError as error:
            raise StoreError(f"cannot write in {self.path}: {error.strerror}") from None


def _write_holder(lock: io.FileIO, holder: Holder) -> None:
    # In place and padded, never truncated: the disk may be full, and others read it at any time.
    os.pwrite(lock.fileno(), codec.encode(holder).ljust(64), 0)


def open_private(path: Path, flags: int = 0) -> io.FileIO:
    """Open or create a file that only this user can read, and that no fork keeps open."""
    return closed_in_forks(io.FileIO(os.open(path, os.O_RDWR | os.O_CREAT | flags, 0o600), "r+"))


def closed_in_forks(file: Closable) -> Closable:
    """Close `file` in every fork: a copy of a lock, lifeline or port would outlive us."""
    os.register_at_fork(after_in_child=file.close)
    return file


async def _acquire(lock: io.FileIO) -> None:
    while not _try_lock(lock, fcntl.LOCK_EX):  # noqa: ASYNC110 (flock cannot be awaited)
        await trio.sleep(_POLL_SECONDS)


def _try_lock(lock: io.FileIO, kind: int) -> bool:
    try:
        fcntl.flock(lock, kind | fcntl.LOCK_NB)
    except BlockingIOError:
        return False
    return True


# Records: small JSON files in the home, each holding one value.


def read_records(folder: Path, kind: type[T]) -> list[T]:
    """Read the records in a folder. A damaged one is skipped, so that a boot finds the others."""
    return [record for path in folder.glob("*.json") if (record := _read_record(path, kind))]


def _read_record(path: Path, kind: type[T]) -> T | None:
    with suppress(OSError, ValueError, cattrs.BaseValidationError):
        return codec.decode(path.read_bytes(), kind)
    return None


def write_record(home: Home, path: Path, record: object) -> None:
    """Write a private record, which appears whole. Raises StoreError."""
    with home.writing():
        replace_privately(path, [codec.encode(record)])


def delete_records(paths: Iterable[Path]) -> None:
    """Delete what can be deleted of these files."""
    for path in list(paths):
        with suppress(OSError):
            path.unlink()
