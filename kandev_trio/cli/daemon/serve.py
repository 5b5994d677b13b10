"""`serve`: holds the home and the port, and runs one boot after another."""

import logging
from contextlib import ExitStack, suppress
from functools import partial

import attrs
import trio

from kandev_trio.backend.boot import Boot, open_boot
from kandev_trio.backend.environments import Environments
from kandev_trio.cli.daemon.restarts import MOST_RESTARTS, WINDOW_SECONDS, RestartBudget
from kandev_trio.cli.daemon.signals import StopSignals
from kandev_trio.cli.daemon.takeover import take_over
from kandev_trio.cli.render import advice
from kandev_trio.gateway.endpoint import Endpoint
from kandev_trio.model.errors import InvalidRequest, Unavailable, Unsupported
from kandev_trio.support.home import Home
from kandev_trio.support.tasks import background

log = logging.getLogger(__name__)

_CLIENTS_FINISH_SECONDS = 1
_POLL_SECONDS = 0.01


@attrs.frozen(kw_only=True)
class ServeOptions:
    host: str
    port: int | None
    """None: the home's last one if it is free, else any."""
    allow_insecure_host: bool
    grace: float
    restart: str
    resume_stopped: bool
    on_demand: float | None
    """If it was started on demand: for how many idle seconds it stays."""


class Daemon:
    """A restart is a whole shutdown and a whole new boot, never the child alone."""

    _boot: Boot

    def __init__(self, home: Home, options: ServeOptions, signals: StopSignals) -> None:
        self._home = home
        self._options = options
        self._signals = signals
        self._config = home.read_config()
        self._environments = Environments()
        self._told_to_stop = False
        self._restarting = False
        self._giving_way = False
        """It is leaving because it was idle or has handed over. Clients get the next daemon."""
        self._hand_overs_waiting = 0
        self._restart_budget = RestartBudget()
        self._replaced_boot_id: str | None = None

    async def run(self) -> None:
        async with (
            self._home.hold(serves_api=True, on_demand=True)
            if self._options.on_demand
            else take_over(self._home, self._check_can_listen)
        ):
            with ExitStack() as stack:
                endpoint = stack.enter_context(self._listen())
                self._home.remember_port(endpoint.port)
                await self._run_boot(endpoint, stack)
                while self._restarting and not self._stopping:
                    await self._run_boot(endpoint, None)
        log.info("shut down")

    def _check_can_listen(self) -> None:
        options = self._options
        port = 0 if options.port == self._home.last_port() else options.port  # That one gets free.
        Endpoint(options.host, port or 0, any_host=options.allow_insecure_host).socket.close()

    def _listen(self) -> Endpoint:
        options = self._options
        listen = partial(Endpoint, options.host, control=self, any_host=options.allow_insecure_host)
        if options.port is None and (last_port := self._home.last_port()):
            with suppress(InvalidRequest):
                return listen(last_port)
        return listen(options.port or 0)

    async def _run_boot(self, endpoint: Endpoint, publish_in: ExitStack | None) -> None:
        self._restarting = False
        shutdown = self._signals.new_shutdown(self._options.grace)

        async def serve(boot: Boot) -> None:
            self._boot = boot  # Before any request can ask for its restart.
            await endpoint.serve(boot.actions, boot.subscriptions)

        booting = open_boot(
            *(self._home, self._config, shutdown, self._environments, serve),
            resume_stopped=self._options.resume_stopped,
        )
        async with booting as boot, background() as nursery:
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
        await boot.availability.lost()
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
        if not boot.shutdown.begun:
            self._begin_restart(boot)

    async def _leave_when_idle(self, boot: Boot, seconds: float) -> None:
        """The look and the flag are one step. A client that comes later is told `coming_back`."""
        while True:
            if (since := boot.idle_since) is None:
                await trio.sleep(seconds)
            elif trio.current_time() < since + seconds:
                await trio.sleep_until(since + seconds)
            else:
                log.info("no turn and no client for %g s", seconds)
                self._giving_way = not boot.shutdown.begun
                boot.shutdown.begin()
                return

    @property
    def _stopping(self) -> bool:
        return self._told_to_stop or self._signals.received

    @property
    def coming_back(self) -> bool:
        leaving = self._restarting or self._giving_way or self._hand_overs_waiting > 0
        return leaving and not self._stopping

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

    async def hand_over(self) -> None:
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
        if names := self._boot.running_names:
            raise InvalidRequest(f"it is running turns of {', '.join(names)}")

    def shut_down(self) -> None:
        self._told_to_stop = True
        self._boot.shutdown.begin()
