"""`config.toml` as it is now, so that a new agent or machine needs no restart."""

import logging

from kandev_trio.protocol.config import Config, MachineConfig
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.support.home import Home

log = logging.getLogger(__name__)


class Settings:
    """While the file is bad, the last good settings hold."""

    def __init__(self, home: Home, config: Config) -> None:
        self.problem = ""
        """A sentence to add to an error, if the file is bad."""
        self._home = home
        self._config = config
        self._text: str | None = None

    def latest(self) -> Config:
        try:
            if (text := self._home.config_text()) != self._text:
                self._config, self._text = self._home.parse_config(text), text
            self.problem = ""
        except InvalidRequest as error:
            problem = f". The latest settings could not be read: {error}"
            if problem != self.problem:
                log.warning("keeping the earlier settings: %s", error)
            self.problem = problem
        return self._config

    def last_read(self) -> Config:
        """For what is asked too often to read the file."""
        return self._config

    def machine(self, name: str) -> MachineConfig:
        """Raises InvalidRequest."""
        if machine := (machines := self.latest().machines).get(name):
            return machine
        known = f"known: {', '.join(sorted(machines))}"
        none = f"add a [machines.NAME] table to {self._home.config_file}"
        raise InvalidRequest(
            f"unknown machine {name!r}; {known if machines else none}{self.problem}"
        )
