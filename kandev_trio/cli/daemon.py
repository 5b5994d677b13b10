"""`serve`: holds the home and the port, and runs one boot after another."""

import logging
from contextlib import ExitStack

import attrs

from kandev_trio.backend.boot import Boot, open_boot
from kandev_trio.backend.services import Environments
from kandev_trio.cli.signals import StopSignals
from kandev_trio.gateway.endpoint import Endpoint
from kandev_trio.home import Home
from kandev_trio.model.errors import InvalidRequest, Unavailable, Unsupported

log = logging.getLogger(__name__)


@attrs.frozen(kw_only=True)
class ServeOptions:
    host: str
    port: int
    allow_insecure_host: bool
    grace: float
    restart: str
    on_demand: bool


class Daemon:
    """A restart is a whole shutdown and a whole new boot, never the child alone."""

    _boot: Boot

    def __init__(self, home: Home, options: ServeOptions, signals: StopSignals) -> None:
        self._home = home
        self._options = options
        self._signals = signals
        self._config = home.read_config()
        self._environments: Environments = {}
        self._told_to_stop = False
        self._restarting = False
        self._replaced_boot_id: str | None = None

    async def run(self) -> None:
        options = self._options
        async with self._home.hold(serves_api=True):
            with ExitStack() as stack:
                endpoint = stack.enter_context(
                    Endpoint(options.host, options.port, self, any_host=options.allow_insecure_host)
                )
                await self._run_boot(endpoint, stack)
                while self.coming_back:
                    await self._run_boot(endpoint, None)
        log.info("shut down")

    async def _run_boot(self, endpoint: Endpoint, publish_in: ExitStack | None) -> None:
        self._restarting = False
        shutdown = self._signals.new_shutdown(self._options.grace)
        async with open_boot(
            self._home, self._config, shutdown, self._environments, endpoint.serve
        ) as boot:
            self._boot = boot
            if publish_in and not shutdown.begun:
                publish_in.enter_context(self._home.publish(endpoint.url, endpoint.token))
            log.info("serving: url=%s home=%s boot_id=%s", endpoint.url, self._home.path, boot.id)
            await boot.finished.wait()

    @property
    def _stopping(self) -> bool:
        return self._told_to_stop or self._signals.received

    @property
    def coming_back(self) -> bool:
        return self._restarting and not self._stopping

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
        if self._stopping:
            raise Unavailable("the daemon is shutting down")
        if self._replaced_boot_id and (self._restarting or asked_while_booting):
            return self._replaced_boot_id
        try:
            self._config = self._home.read_config()
        except InvalidRequest as error:
            raise InvalidRequest(f"not restarting: {error}") from None
        log.info("restarting")
        self._restarting, self._replaced_boot_id = True, self._boot.id
        self._boot.shutdown.begin()
        return self._replaced_boot_id

    def shut_down(self) -> None:
        self._told_to_stop = True
        self._boot.shutdown.begin()
