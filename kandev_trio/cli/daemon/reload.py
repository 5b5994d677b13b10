"""Ends a boot so that another daemon goes on with its turns.

In a *reload* that daemon is this process, after an exec of the installed code. In a *take-over* it
is a `serve` that finds a daemon which was started on demand.
"""

import logging
import os
import tempfile
from collections.abc import Mapping
from typing import IO, Literal, NoReturn

import attrs
import cattrs

from kandev_trio.backend.boot import Boot
from kandev_trio.cli.daemon import trial
from kandev_trio.cli.daemon.options import ServeOptions
from kandev_trio.gateway.drain import Drain
from kandev_trio.protocol import codec, link
from kandev_trio.protocol.errors import InvalidRequest, KandevError, Unavailable
from kandev_trio.protocol.values import value
from kandev_trio.support.home import Home
from kandev_trio.support.processes import run_command
from kandev_trio.support.tasks import Changes

log = logging.getLogger(__name__)

LEASE_SECONDS = 60
TRIAL_SECONDS = 30
# -P: a `trio.py` in the current folder must not be imported in place of Trio.
_RUN_MODULE = ("-P", "-m")


@value
class ExecState:
    """What a daemon leaves to the code that it execs: descriptors, and a file that has no name.

    The two sides may be different releases. So `serve --home DIR --inherit FD` never changes,
    nothing here is renamed, a new field has a default, and an unknown one is passed over.
    """

    options: ServeOptions
    config: str = attrs.field(repr=False)
    """The text that was tried. The file may have been spoilt since."""
    lock_fd: int
    listener_fd: int
    signals_fd: int
    """A pipe with a byte for each signal that came at the last moment."""
    token: str = attrs.field(repr=False)
    tickets: Mapping[str, float] = attrs.field(factory=dict, repr=False)
    runtime_tokens: Mapping[str, str] = attrs.field(factory=dict, repr=False)
    environments: Mapping[str, Mapping[str, str]] = attrs.field(factory=dict, repr=False)


def exec_installed_code(home: Home, python: str, state: ExecState) -> NoReturn:
    """Become the daemon that is installed for `python`, or raise OSError with nothing changed."""
    with _nameless_file(home) as file:
        file.write(codec.encode(state))
        file.seek(0)
        _let_cross(state, True)
        try:
            os.set_inheritable(file.fileno(), True)
            serve = ("serve", "--home", str(home.path), "--inherit", str(file.fileno()))
            os.execv(python, [python, *_RUN_MODULE, "kandev_trio", *serve])
        finally:
            _let_cross(state, False)


def read_exec_state(descriptor: int) -> ExecState:
    """Read what `exec_installed_code` left, and keep it from our own children."""
    try:
        with open(descriptor, "rb") as file:
            state = codec.decode(file.read(), ExecState)
        _let_cross(state, False)
    except (OSError, ValueError, cattrs.BaseValidationError):
        raise InvalidRequest(f"descriptor {descriptor} holds nothing that a reload left") from None
    return state


def _let_cross(state: ExecState, crossing: bool) -> None:
    for descriptor in (state.lock_fd, state.listener_fd, state.signals_fd):
        os.set_inheritable(descriptor, crossing)


def _nameless_file(home: Home) -> IO[bytes]:
    if hasattr(os, "memfd_create"):
        return os.fdopen(os.memfd_create("kandev-trio"), "w+b")
    return tempfile.TemporaryFile(dir=home.path)


@attrs.define(eq=False)
class Replacement:
    """One attempt at a reload or a take-over.

    Until it is `decided`, a refusal or a shutdown leaves all as it was.
    It is a task of the boot, so it goes on if whoever asked for it leaves.
    """

    kind: Literal["reload", "take-over"]
    _boot: Boot
    _drain: Drain
    _home: Home
    _options: ServeOptions
    """Those of the daemon that will have the turns."""
    python: str
    """For a reload, the interpreter of the installation to load."""
    decided: bool = False
    refusal: KandevError | None = None
    config: str = attrs.field(default="", repr=False)
    """For a reload, the text of `config.toml` that the installed code has accepted."""
    _changes: Changes = attrs.field(factory=Changes)

    async def wait(self) -> None:
        """Return once this boot accepts no more connections, or raise the refusal."""
        await self._changes.until(lambda: self.decided or self.refusal)
        if self.refusal:
            raise type(self.refusal)(*self.refusal.args)

    async def run(self) -> None:
        try:
            await self._prepare()
            self._boot.shutdown.admit()
            self.decided = True
        except KandevError as error:
            log.warning("no %s: %s", self.kind, error)
            self.refusal = error
            return
        except Exception as bug:
            self.refusal = KandevError(f"internal error: {bug!r}")
            raise
        finally:
            self._changes.notify()
            if not self.decided:
                self.refusal = self.refusal or Unavailable("the daemon is stopping or restarting")
                self._boot.runtimes.restore_leases()
        log.info("keeping the turns for a %s", self.kind)
        # The agents are heard until the last line, so a slow client adds nothing to their pause.
        await self._drain.stop_accepting()
        await self._until_at_rest()
        await self._drain.dismiss_and_wait()
        await self._until_at_rest()
        self._boot.shutdown.begin(keep_turns=True)

    async def _prepare(self) -> None:
        """Confirm the agents' lease and, for a reload, try the installed code."""
        home, lease = self._home, max(LEASE_SECONDS, self._options.keep_turns)
        is_take_over = self.kind == "take-over"
        while True:
            await self._boot.runtimes.extend_leases(lease, store_tokens=is_take_over)
            await self._until_at_rest()
            if is_take_over:
                return
            self.config = home.config_text()
            await _try_installed_code(home, self.python, self._options, self.config)
            # Whoever joined may have changed it. And no long wait may follow the trial.
            if self.config == home.config_text() and not self._boot.tasks.is_busy:
                return

    async def _until_at_rest(self) -> None:
        """No removal or creation is half done, and no commit waits for the store's lock."""
        await self._boot.store.committed()
        while self._boot.tasks.is_busy:
            log.info("the %s waits for a removal or creation", self.kind)
            await self._boot.tasks.until_not_busy()
            await self._boot.store.committed()


async def _try_installed_code(home: Home, python: str, options: ServeOptions, config: str) -> None:
    question = trial.Question(
        home=str(home.path), options=options, config=config, link_version=link.VERSION
    )
    try:
        tried = await run_command(
            [python, *_RUN_MODULE, trial.__name__],
            tag=f"{home.tag}/trial",
            env=os.environ,
            seconds=TRIAL_SECONDS,
            stdin=codec.encode(question),
        )
    except OSError as error:
        raise InvalidRequest(f"the installed code cannot start: {error}") from None
    if tried.status == 0:
        return
    if tried.status == trial.REFUSED and tried.stdout:
        raise InvalidRequest(tried.stdout.decode(errors="replace"))
    problem = f"it was not ready within {TRIAL_SECONDS} s"
    if tried.status is not None:
        said = tried.stderr.decode(errors="replace").strip()
        log.warning("the installed code exited with status %d: %s", tried.status, said)
        last_line = said.rpartition("\n")[2] or f"it exited with status {tried.status}"
        problem = f"{last_line} (the daemon's log has more)"
    raise InvalidRequest(f"the installed code cannot start: {problem}")
