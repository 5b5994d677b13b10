"""`serve`: holds the home and the port, and runs one boot after another."""

import logging
from contextlib import ExitStack, suppress
from functools import partial

import trio

from kandev_trio.backend.boot import Boot, BootOptions
from kandev_trio.cli.daemon import holding
from kandev_trio.cli.daemon.kept_agents import kept_lease
from kandev_trio.cli.daemon.log import start_logging
from kandev_trio.cli.daemon.options import (
    MOST_RESTARTS,
    WINDOW_SECONDS,
    RestartBudget,
    ServeOptions,
)
from kandev_trio.cli.daemon.reload import (
    ExecState,
    Replacement,
    exec_installed_code,
    read_exec_state,
)
from kandev_trio.cli.daemon.signals import StopSignals
from kandev_trio.cli.render import advice
from kandev_trio.gateway.drain import Drain
from kandev_trio.gateway.endpoint import Endpoint
from kandev_trio.protocol import link
from kandev_trio.protocol.errors import InvalidRequest, KandevError, Unavailable, Unsupported
from kandev_trio.protocol.values import evolve
from kandev_trio.runtime.local import Carryover
from kandev_trio.supervisor import open_boot
from kandev_trio.support.home import Home
from kandev_trio.support.tasks import Eventual, background

log = logging.getLogger(__name__)

_CLIENTS_FINISH_SECONDS = 1
_POLL_SECONDS = 0.01


async def run_daemon(home: Home, options: ServeOptions, inherited_fd: int | None) -> None:
    before_exec = None if inherited_fd is None else read_exec_state(inherited_fd)
    options = before_exec.options if before_exec else options
    log_file = home.log_file if options.on_demand else None
    with home.writing():
        start_logging(logging.INFO, options.log_format, log_file)
    await Daemon(home, options, StopSignals(), before_exec).run()


class Daemon:
    """A restart is a whole shutdown and a whole new boot, never the child alone.

    A reload is a boot that keeps its turns, and an exec. `before_exec` is what that handed to us.
    """

    _boot: Boot
    _drain: Drain

    def __init__(
        self,
        home: Home,
        options: ServeOptions,
        signals: StopSignals,
        before_exec: ExecState | None = None,
    ) -> None:
        self._home = home
        self._options = options
        self._signals = signals
        self._before_exec = before_exec
        self._config = home.parse_config(before_exec.config) if before_exec else home.read_config()
        self._carryover = Carryover()
        if before_exec:
            self._carryover.tokens.update(before_exec.runtime_tokens)
            self._carryover.environments.update(before_exec.environments)
        self._replacement: Replacement | None = None
        self._told_to_stop = False
        self._restarting = False
        self._giving_way = False
        """It is leaving because it was idle or has handed over. Clients get the next daemon."""
        self._hand_overs_waiting = 0
        self._restart_budget = RestartBudget()
        self._replaced_boot_id: str | None = None

    async def run(self) -> None:
        home, before_exec = self._home, self._before_exec
        async with (
            holding.hold_after_reload(home, before_exec, self)
            if before_exec
            else holding.hold_anew(home, self._options, self)
        ) as endpoint:
            if before_exec:
                self._signals.let_through(before_exec.signals_fd)
            elif self._options.on_demand:
                self._options = evolve(self._options, keep_turns=kept_lease(home))
            self._signals.keep_turns = self._options.keep_turns > 0
            self._carryover.lease = self._options.keep_turns
            with ExitStack() as stack:
                await self._run_boot(endpoint, None if before_exec else stack)
                while self._boots_again(endpoint):
                    await self._run_boot(endpoint, None)
        log.info(
            "shut down; the turns are kept" if self._boot.shutdown.keeps_turns else "shut down"
        )

    def _boots_again(self, endpoint: Endpoint) -> bool:
        """What follows the end of a boot. For a reload that goes well, this does not return."""
        if not (self._decided and self._boot.shutdown.keeps_turns):
            return self._restarting and not self._stopping
        self._carryover.tokens = self._boot.here.tokens
        if self._decided.kind == "reload":
            try:
                self._exec(endpoint, self._decided.config)
            except OSError as error:
                log.error("continuing with the old code, since the new cannot be run: %s", error)
                return True
        # The order to stop came too late for that boot, so one more has to carry it out.
        return self._told_to_stop or self._signals.stops_turns

    def _exec(self, endpoint: Endpoint, config: str) -> None:
        with self._signals.held_back() as signals_fd:
            if not self._stopping:
                before_exec = ExecState(
                    options=self._options,
                    config=config,
                    lock_fd=self._home.lock_fd,
                    listener_fd=endpoint.socket.fileno(),
                    signals_fd=signals_fd,
                    token=endpoint.token,
                    tickets=endpoint.tickets.expiries,
                    runtime_tokens=self._carryover.tokens,
                    environments=self._carryover.environments,
                )
                exec_installed_code(self._home, before_exec)

    async def _run_boot(self, endpoint: Endpoint, publish_in: ExitStack | None) -> None:
        self._restarting, self._replacement = False, None
        shutdown = self._signals.new_shutdown(self._options.grace)
        if self._told_to_stop:
            shutdown.begin()
        self._drain = Drain(lambda: shutdown.keeps_turns)

        async def serve(ready: Eventual[Boot]) -> None:
            await endpoint.serve(ready, self._drain)

        options = BootOptions(
            self._home, self._config, self._carryover, self._options.resume_stopped
        )
        async with open_boot(options, shutdown, serve) as boot, background() as nursery:
            self._boot = boot
            if self._options.restart == "auto":
                shutdown.start_soon(nursery, partial(self._restart_after_outage, boot))
            if idle_seconds := self._options.on_demand:
                shutdown.start_soon(nursery, partial(self._leave_when_idle, boot, idle_seconds))
            if not shutdown.begun:
                if publish_in:
                    publish_in.enter_context(self._home.publish(endpoint.url, endpoint.token))
                log.info("serving: url=%s boot_id=%s", endpoint.url, boot.id)
            await boot.subscriptions.closed.wait()

    async def _restart_after_outage(self, boot: Boot) -> None:
        await boot.here.lost.wait()
        delay = self._restart_budget.delay(trio.current_time())
        if delay is None:
            limit = f"{MOST_RESTARTS} restarts in {WINDOW_SECONDS // 60} minutes"
            log.error(
                "staying unavailable after %s; `%s` tries again", limit, advice.command("restart")
            )
            return
        await trio.sleep(delay)
        with suppress(InvalidRequest):  # Nobody is here to fix it, and the last settings worked.
            self._config = self._home.read_config()
        if not (boot.shutdown.begun or self._decided):
            self._begin_restart(boot)

    async def _leave_when_idle(self, boot: Boot, seconds: float) -> None:
        """The look and the flag are one step. A client that comes later is told `coming_back`."""
        while True:
            if (since := boot.idle_since) is None:
                await trio.sleep(seconds)
            elif trio.current_time() < since + seconds:
                await trio.sleep_until(since + seconds)
            elif self._attempt:
                await trio.sleep(seconds)
            else:
                log.info("no turn and no client for %g s", seconds)
                self._giving_way = not boot.shutdown.begun
                boot.shutdown.begin()
                return

    @property
    def _stopping(self) -> bool:
        return self._told_to_stop or self._signals.received

    @property
    def _attempt(self) -> Replacement | None:
        """The reload or take-over that is under way."""
        return self._replacement if self._replacement and not self._replacement.refusal else None

    @property
    def _decided(self) -> Replacement | None:
        return self._replacement if self._replacement and self._replacement.decided else None

    @property
    def coming_back(self) -> bool:
        leaving = self._restarting or self._giving_way or self._hand_overs_waiting or self._decided
        return bool(leaving) and not self._stopping

    @property
    def restart_unsupported(self) -> str | None:
        if self._options.restart == "never":
            return (
                "the daemon runs with --restart never; stop it and start it again, "
                "by hand or through its service manager"
            )
        return None

    def restart(self, *, asked_while_booting: bool) -> str:
        if self.restart_unsupported:
            raise Unsupported(self.restart_unsupported)
        if self._stopping or self._giving_way:
            raise Unavailable("the daemon is shutting down")
        if self._decided:
            raise Unavailable(f"a {self._decided.kind} is under way; ask again")
        if self._replaced_boot_id and (self._restarting or asked_while_booting):
            return self._replaced_boot_id
        try:
            self._config = self._home.read_config()
        except InvalidRequest as error:
            raise InvalidRequest(f"not restarting: {error}") from None
        return self._begin_restart(self._boot)

    def _begin_restart(self, boot: Boot) -> str:
        log.info("restarting")
        self._restarting, self._replaced_boot_id = True, boot.id
        boot.shutdown.begin()
        return boot.id

    async def reload(self) -> str:
        if self.restart_unsupported:
            raise Unsupported(self.restart_unsupported)
        boot_id = self._boot.id
        try:
            attempt = self._attempt
            if attempt is None:
                attempt = Replacement("reload", self._boot, self._drain)
                attempt.start_reload(self._home, self._options)
                self._replacement = attempt
            elif attempt.kind != "reload":
                raise Unavailable("another daemon is taking over")
            await attempt.wait()
        except KandevError as error:
            raise type(error)(f"not reloading: {error}") from None
        return boot_id

    async def hand_over(self, keep_turns: float, link_version: int | None) -> None:
        if keep_turns and link_version == link.VERSION and self._options.on_demand:
            await self._hand_over_turns(keep_turns)
        else:
            await self._hand_over_at_rest()

    async def _hand_over_turns(self, keep_turns: float) -> None:
        if self._attempt:
            raise InvalidRequest(f"a {self._attempt.kind} is under way")
        attempt = Replacement("take-over", self._boot, self._drain)
        attempt.start_take_over(keep_turns)
        self._replacement = attempt
        await attempt.wait()

    async def _hand_over_at_rest(self) -> None:
        self._check_can_hand_over()
        # Commands that are connected may finish, and new ones wait. A console's tab never leaves.
        self._hand_overs_waiting += 1
        try:
            with trio.move_on_after(_CLIENTS_FINISH_SECONDS):
                while self._boot.subscriptions.clients > 1:  # noqa: ASYNC110 (no event tells)
                    await trio.sleep(_POLL_SECONDS)
        finally:
            self._hand_overs_waiting -= 1
        # The look and the flag are one step, so no turn can begin between them.
        self._check_can_hand_over()
        log.info("handing the home over")
        self._giving_way, self._restarting = True, False
        self._boot.shutdown.begin()

    def _check_can_hand_over(self) -> None:
        if not self._options.on_demand:
            raise InvalidRequest("the daemon was not started on demand")
        if self._attempt:
            raise InvalidRequest(f"a {self._attempt.kind} is under way")
        if names := sorted(each.info.name for each in self._boot.sessions.running.values()):
            raise InvalidRequest(f"it is running turns of {', '.join(names)}")

    def shut_down(self) -> None:
        self._told_to_stop = True
        self._boot.shutdown.begin()
