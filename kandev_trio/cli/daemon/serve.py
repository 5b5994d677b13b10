"""`serve`: holds the home and the port, and runs one boot after another."""

import logging
import os
import socket
import sys
from contextlib import AsyncExitStack, suppress
from functools import partial
from pathlib import Path
from typing import Literal

import attrs
import trio

from kandev_trio.api.connect import reach
from kandev_trio.backend.boot import Boot, BootOptions
from kandev_trio.cli.daemon.hosting import StopSignals, start_logging
from kandev_trio.cli.daemon.kept_agents import kept_lease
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
from kandev_trio.cli.render import advice
from kandev_trio.gateway.drain import Drain
from kandev_trio.gateway.endpoint import Control, Endpoint, Tickets, listen
from kandev_trio.protocol import link
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.errors import InvalidRequest, KandevError, Unavailable, Unsupported
from kandev_trio.protocol.requests import ShutDown
from kandev_trio.protocol.values import evolve
from kandev_trio.runtime.child import Agentctl
from kandev_trio.runtime.local import Carryover
from kandev_trio.supervisor import open_boot
from kandev_trio.support import system
from kandev_trio.support.home import HeldByDaemon, Home, NoDaemon
from kandev_trio.support.tasks import background

log = logging.getLogger(__name__)

_CLIENTS_FINISH_SECONDS = 1
_POLL_SECONDS = 0.01
_RELEASE_SECONDS = 15
_NEVER_RESTARTS = (
    "the daemon runs with --restart never; stop it and start it again, "
    "by hand or through its service manager"
)


async def run_daemon(
    home: Home, options: ServeOptions, inherited_fd: int | None, agentctl: Agentctl
) -> None:
    """`agentctl` is for the first boot."""
    before_exec = None if inherited_fd is None else read_exec_state(inherited_fd)
    options = before_exec.options if before_exec else options
    log_file = home.log_file if options.on_demand else None
    with home.writing():
        start_logging(logging.INFO, options.log_format, log_file)
    system.raise_descriptor_limit()
    signals = StopSignals()
    config = home.parse_config(before_exec.config) if before_exec else home.read_config()
    await Daemon(home, options, signals, config, agentctl).run(before_exec)


@attrs.define(eq=False, repr=False)
class Daemon(Control):
    """A restart is a whole shutdown and a whole new boot, never the child alone.

    A reload is a boot that keeps its turns, and an exec. The home and the port are held throughout.
    """

    _home: Home
    _options: ServeOptions
    _signals: StopSignals
    _config: Config
    _first_agentctl: Agentctl | None = None
    _boot: Boot = attrs.field(init=False)
    _drain: Drain = attrs.field(init=False)
    _carryover: Carryover = attrs.field(factory=Carryover)
    _restart_budget: RestartBudget = attrs.field(factory=RestartBudget)
    _told_to_stop: bool = False
    _leaving_to: Literal["restart", "give way"] | None = None
    """Why we ended this boot. We give way, to the next daemon, if idle or asked to hand over."""
    _replacement: Replacement | None = None
    _hand_overs_waiting: int = 0
    _replaced_boot_id: str | None = None

    async def run(self, before_exec: ExecState | None = None) -> None:
        """`before_exec` is what this process left to us, if it has just reloaded."""
        async with AsyncExitStack() as held:
            if before_exec:
                endpoint = await self._hold_after_reload(held, before_exec)
            else:
                endpoint = await self._hold_anew(held)
            self._signals.keep_turns = self._options.keep_turns > 0
            self._carryover.lease = self._options.keep_turns
            await self._run_boot(endpoint, None if before_exec else held)
            while self._boots_again(endpoint):
                await self._run_boot(endpoint, None)
        kept = self._boot.shutdown.keeps_turns
        log.info("shut down; the turns are kept" if kept else "shut down")

    async def _hold_anew(self, held: AsyncExitStack) -> Endpoint:
        """Hold the home and listen, or raise HomeLocked. A daemon on demand is asked to leave."""
        home, options = self._home, self._options
        if options.on_demand:
            await held.enter_async_context(home.hold(serves_api=True, on_demand=True))
            self._options = evolve(options, keep_turns=kept_lease(home))
        else:
            # Clients start no daemon while we have this, so none can slip in after the old one.
            async with home.starting():
                if (holder := home.holder()) and holder.on_demand:
                    await _ask_to_leave(home, options)
                    with trio.move_on_after(_RELEASE_SECONDS):
                        await home.released_by(holder.pid)
                await held.enter_async_context(home.hold(serves_api=True))
        any_host, listener = options.allow_insecure_host, None
        if options.port is None and (last_port := home.last_port()):
            with suppress(InvalidRequest):
                listener = listen(options.host, last_port, any_host=any_host)
        listener = listener or listen(options.host, options.port or 0, any_host=any_host)
        endpoint = held.enter_context(Endpoint(listener, self, any_host))
        home.remember_port(endpoint.port)
        return endpoint

    async def _hold_after_reload(self, held: AsyncExitStack, before: ExecState) -> Endpoint:
        """Go on holding what this process held before its exec."""
        self._carryover.tokens.update(before.runtime_tokens)
        self._carryover.environments.update(before.environments)
        on_demand, any_host = self.on_demand, self._options.allow_insecure_host
        lock = self._home.hold(serves_api=True, on_demand=on_demand, inherited=before.lock_fd)
        await held.enter_async_context(lock)
        listener, tickets = socket.socket(fileno=before.listener_fd), Tickets(dict(before.tickets))
        endpoint = held.enter_context(Endpoint(listener, self, any_host, before.token, tickets))
        held.enter_context(self._home.published())
        self._signals.let_through(before.signals_fd)
        return endpoint

    def _boots_again(self, endpoint: Endpoint) -> bool:
        """What follows the end of a boot. For a reload that goes well, this does not return."""
        if not (self._decided and self._boot.shutdown.keeps_turns):
            return self._leaving_to == "restart" and not self._stopping
        self._carryover.tokens = self._boot.here.tokens
        if self._decided.kind == "reload":
            try:
                self._exec(endpoint, self._decided)
            except OSError as error:
                log.error("continuing with the old code, since the new cannot be run: %s", error)
                return True
        # The order to stop came too late for that boot, so one more has to carry it out.
        return self._told_to_stop or self._signals.stops_turns

    def _exec(self, endpoint: Endpoint, reload: Replacement) -> None:
        with self._signals.held_back() as signals_fd:
            if not self._stopping:
                before_exec = ExecState(
                    options=self._options,
                    config=reload.config,
                    lock_fd=self._home.lock_fd,
                    listener_fd=endpoint.socket.fileno(),
                    signals_fd=signals_fd,
                    token=endpoint.token,
                    tickets=endpoint.tickets.expiries,
                    runtime_tokens=self._carryover.tokens,
                    environments=self._carryover.environments,
                )
                exec_installed_code(self._home, reload.python, before_exec)

    async def _run_boot(self, endpoint: Endpoint, publish_in: AsyncExitStack | None) -> None:
        self._leaving_to = self._replacement = None
        shutdown = self._signals.new_shutdown(self._options.grace)
        if self._told_to_stop:
            shutdown.begin()
        self._drain = Drain(lambda: shutdown.keeps_turns)
        serve = partial(endpoint.serve, drain=self._drain)
        resume = self._options.resume_stopped
        agentctl, self._first_agentctl = self._first_agentctl, None
        options = BootOptions(
            self._home,
            self._config,
            self._carryover,
            resume,
            api_port=endpoint.port,
            agentctl=agentctl,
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
            again = advice.command("restart")
            log.error("staying unavailable after %s; `%s` tries again", limit, again)
            return
        await trio.sleep(delay)
        try:
            _check_still_installed()
        except InvalidRequest as error:
            log.error("staying unavailable: %s", error)
            return
        with suppress(InvalidRequest):  # Nobody is here to fix it, and the last settings worked.
            self._config = self._home.read_config()
        if not (boot.shutdown.begun or self._decided):
            self._begin_restart()

    async def _leave_when_idle(self, boot: Boot, seconds: float) -> None:
        """The look and the flag are one step. A client that comes later is told `coming_back`."""
        while True:
            since = boot.idle_since
            if since is not None and trio.current_time() < since + seconds:
                await trio.sleep_until(since + seconds)
            elif since is None or self._attempt:
                await trio.sleep(seconds)
            else:
                log.info("no turn and no client for %g s", seconds)
                if not boot.shutdown.begun:
                    self._leaving_to = "give way"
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
        leaving = self._leaving_to or self._hand_overs_waiting or self._decided
        return bool(leaving) and not self._stopping

    @property
    def on_demand(self) -> bool:
        return bool(self._options.on_demand)

    @property
    def restart_unsupported(self) -> str | None:
        return _NEVER_RESTARTS if self._options.restart == "never" else None

    def restart(self, *, asked_while_booting: bool) -> str:
        if self.restart_unsupported:
            raise Unsupported(self.restart_unsupported)
        if self._stopping or self._leaving_to == "give way":
            raise Unavailable("the daemon is shutting down")
        if self._decided:
            raise Unavailable(f"a {self._decided.kind} is under way; ask again")
        if self._replaced_boot_id and (self._leaving_to or asked_while_booting):
            return self._replaced_boot_id
        try:
            _check_still_installed()
            self._config = self._home.read_config()
        except InvalidRequest as error:
            raise InvalidRequest(f"not restarting: {error}") from None
        return self._begin_restart()

    def _begin_restart(self) -> str:
        log.info("restarting")
        self._leaving_to, self._replaced_boot_id = "restart", self._boot.id
        self._boot.shutdown.begin()
        return self._boot.id

    async def reload(self, python: str | None) -> str:
        if self.restart_unsupported:
            raise Unsupported(self.restart_unsupported)
        boot_id = self._boot.id
        if not (python and os.access(python, os.X_OK)):  # The client may be outside our container.
            python = sys.executable
        try:
            attempt = self._attempt or self._replace("reload", self._options, python)
            if attempt.kind != "reload":
                raise Unavailable("another daemon is taking over")
            await attempt.wait()
        except KandevError as error:
            raise type(error)(f"not reloading: {error}") from None
        return boot_id

    def _replace(
        self, kind: Literal["reload", "take-over"], options: ServeOptions, python: str = ""
    ) -> Replacement:
        if self._attempt:
            raise InvalidRequest(f"a {self._attempt.kind} is under way")
        attempt = Replacement(kind, self._boot, self._drain, self._home, options, python)
        self._boot.tasks.start_soon(attempt.run)
        self._replacement = attempt
        return attempt

    async def hand_over(self, keep_turns: float, link_version: int | None) -> None:
        if keep_turns and link_version == link.VERSION and self._options.on_demand:
            await self._replace("take-over", evolve(self._options, keep_turns=keep_turns)).wait()
        else:
            await self._hand_over_at_rest()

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
        self._leaving_to = "give way"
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


def _check_still_installed() -> None:
    """Homebrew and Nix remove the old version's folder. A new boot could then start no agentctl."""
    if not (os.access(sys.executable, os.X_OK) and Path(__file__).exists()):
        raise InvalidRequest(
            f"the daemon's installation, {sys.prefix}, has been removed; "
            f"`{advice.command('reload')}` loads the new one"
        )


async def _ask_to_leave(home: Home, options: ServeOptions) -> None:
    """Ask a daemon on demand for the home. It may have turns only if we will keep them."""
    # If we could not serve anyway, it is left alone. Its own port is about to be free.
    port = 0 if options.port == home.last_port() else options.port
    listen(options.host, port or 0, any_host=options.allow_insecure_host).close()
    request = ShutDown(hand_over=True, keep_turns=options.keep_turns, link_version=link.VERSION)
    with suppress(Unavailable):  # It has left by itself, or is stuck. The lock will tell which.
        async with reach(home, _start_none) as daemon:
            try:
                await daemon.port.call(request)
            except InvalidRequest as refusal:
                raise HeldByDaemon(home, daemon.address.pid, f": {refusal}") from None


async def _start_none(home: Home) -> None:
    """Without this, `reach` would wait for the daemon that is starting, which is us."""
    raise NoDaemon(home)
