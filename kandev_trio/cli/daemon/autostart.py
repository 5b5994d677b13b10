"""Starts a daemon in the background when a command needs one, as tmux does."""

import os
import shutil
import subprocess
import sys

import trio

from kandev_trio.api.connect import wait_for_another
from kandev_trio.protocol.errors import InvalidRequest, KandevError, StoreError, Unavailable
from kandev_trio.support.home import Home, open_private

# The daemon outlives this shell and serves others, so it must not keep this one's keys.
_KEPT = (
    "PATH HOME USER LOGNAME SHELL TMPDIR TZ LANG LANGUAGE PYTHONPATH PYTHONHOME LD_LIBRARY_PATH "
    "DISPLAY WAYLAND_DISPLAY DBUS_SESSION_BUS_ADDRESS "
    "KANDEV_TRIO_EXECUTION "  # A daemon that an agent starts is a descendant like any other.
)
# Where ssh, Slurm and the like find their own services. Only a home with machines needs them.
_KEPT_FOR_MACHINES = (
    "SSH_AUTH_SOCK KRB5CCNAME SLURM_CONF KUBECONFIG DOCKER_HOST DOCKER_CONTEXT CONTAINER_HOST"
)
_KEPT_PREFIXES = ("LC_", "XDG_")
_SERVE = (sys.executable, "-P", "-m", "kandev_trio", "serve")
IDLE_SECONDS = 600
_POLL_SECONDS = 0.01
_ERROR_PREFIX = "kandev-trio: "


async def start_daemon(home: Home) -> None:
    """Start a daemon, unless somebody else is quicker or `autostart` is off."""
    config = home.read_config()
    if not config.autostart:
        return await wait_for_another(home)
    async with home.starting():
        if home.holder() is None:
            kept = _KEPT + _KEPT_FOR_MACHINES if config.machines else _KEPT
            with home.writing():
                await _spawn(home, kept.split())


async def _spawn(home: Home, kept: list[str]) -> None:
    with open_private(home.log_file, os.O_APPEND) as log:
        start_of_log = log.seek(0, os.SEEK_END)
        # Not Trio's: this process is meant to outlive us.
        daemon = subprocess.Popen(
            [*_SERVE, "--home", home.path, "--on-demand", str(IDLE_SECONDS)],
            cwd=home.path,
            env={
                name: text
                for name, text in os.environ.items()
                if name in kept or name.startswith(_KEPT_PREFIXES)
            },
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            start_new_session=True,
        )
        while daemon.poll() is None:
            if (holder := home.holder()) and home.address(holder):
                return
            await trio.sleep(_POLL_SECONDS)
        if home.holder() is None:
            log.seek(start_of_log)
            raise _why_not(daemon.returncode, log.read().decode(errors="replace"), home)


def _why_not(status: int, log: str, home: Home) -> KandevError:
    _, found, reason = log.rpartition(_ERROR_PREFIX)
    if not found and not shutil.disk_usage(home.path).free:  # It could not even write its log.
        return StoreError(f"cannot write in {home.path}: the disk is full. Free some space.")
    if not found:
        return Unavailable(f"the daemon exited with status {status}; see {home.log_file}")
    return {1: KandevError, 2: InvalidRequest}.get(status, Unavailable)(reason.strip())
