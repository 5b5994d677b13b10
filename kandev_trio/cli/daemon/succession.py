"""Ends a boot so that another daemon goes on with its turns: a reload, or a take-over."""

import logging
from collections.abc import Awaitable, Callable
from typing import Literal

import trio

from kandev_trio.backend.boot import Boot
from kandev_trio.cli.daemon import trial
from kandev_trio.cli.daemon.inheritance import PYTHON
from kandev_trio.cli.daemon.options import ServeOptions
from kandev_trio.gateway.departure import Departure
from kandev_trio.protocol import codec, link
from kandev_trio.protocol.errors import InvalidRequest, KandevError, Unavailable
from kandev_trio.support.home import Home
from kandev_trio.support.tasks import Changes

log = logging.getLogger(__name__)

LEASE_SECONDS = 60
TRIAL_SECONDS = 30

Kind = Literal["reload", "take-over"]


class Succession:
    """One attempt. Until it is `decided`, a refusal or a shutdown leaves all as it was.

    It is a job of the boot, so it goes on if whoever asked for it leaves.
    """

    def __init__(self, kind: Kind, boot: Boot, departure: Departure) -> None:
        self.kind = kind
        self.decided = False
        self.refusal: KandevError | None = None
        self.config = ""
        """For a reload, the text of `config.toml` that the installed code has accepted."""
        self._boot = boot
        self._departure = departure
        self._changes = Changes()

    def start_reload(self, home: Home, options: ServeOptions) -> None:
        async def prepare() -> None:
            while True:
                await self._confirm_lease(options.keep_turns, store_tokens=False)
                self.config = home.config_text()
                await _try_installed_code(home, options, self.config)
                # Whoever joined may have changed it. And no long wait may follow the trial.
                if self.config == home.config_text() and not self._boot.tasks.is_busy:
                    return

        self._boot.tasks.start_soon(lambda: self._run(prepare))

    def start_take_over(self, keep_turns: float) -> None:
        async def prepare() -> None:
            await self._confirm_lease(keep_turns, store_tokens=True)

        self._boot.tasks.start_soon(lambda: self._run(prepare))

    async def wait(self) -> None:
        """Return once this boot accepts no more connections, or raise the refusal."""
        await self._changes.until(lambda: self.decided or self.refusal)
        if self.refusal:
            raise type(self.refusal)(*self.refusal.args)

    async def _run(self, prepare: Callable[[], Awaitable[None]]) -> None:
        try:
            await prepare()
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
        self._departure.shut_door()
        await self._departure.let_newcomers_finish()
        await self._until_at_rest()
        await self._departure.see_off()
        await self._until_at_rest()
        self._boot.shutdown.begin(keep_turns=True)

    async def _confirm_lease(self, keep_turns: float, *, store_tokens: bool) -> None:
        lease = max(LEASE_SECONDS, keep_turns)
        await self._boot.runtimes.extend_leases(lease, store_tokens=store_tokens)
        await self._until_at_rest()

    async def _until_at_rest(self) -> None:
        """No merge, removal or creation is half done, and no commit waits for the store's lock."""
        await self._boot.store.committed()
        while self._boot.tasks.is_busy:
            log.info("the %s waits for a merge, removal or creation", self.kind)
            await self._boot.tasks.until_not_busy()
            await self._boot.store.committed()


async def _try_installed_code(home: Home, options: ServeOptions, config: str) -> None:
    question = trial.Question(
        home=str(home.path), options=options, config=config, link_version=link.VERSION
    )
    try:
        with trio.fail_after(TRIAL_SECONDS):
            tried = await trio.run_process(
                [*PYTHON, trial.__name__],
                stdin=codec.encode(question),
                capture_stdout=True,
                capture_stderr=True,
                check=False,
                deliver_cancel=_kill,
                start_new_session=True,  # A terminal's Ctrl-C must reach the daemon alone.
            )
    except trio.TooSlowError:
        problem = f"it was not ready within {TRIAL_SECONDS} s"
    except OSError as error:
        problem = str(error)
    else:
        if tried.returncode == 0:
            return
        if tried.returncode == trial.REFUSED and tried.stdout:
            raise InvalidRequest(tried.stdout.decode(errors="replace"))
        said = tried.stderr.decode(errors="replace").strip()
        log.warning("the installed code exited with status %d: %s", tried.returncode, said)
        last_line = said.rpartition("\n")[2] or f"it exited with status {tried.returncode}"
        problem = f"{last_line} (the daemon's log has more)"
    raise InvalidRequest(f"the installed code cannot start: {problem}")


async def _kill(process: trio.Process) -> None:
    process.kill()
