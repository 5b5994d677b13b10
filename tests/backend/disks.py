"""Mishaps for a store: a disk that really fills, and a kill at one statement."""

import errno
import shutil
import signal
import sys
from pathlib import Path

import pytest

from tests.harness import COMMAND

_DOOMED_HOST = """
import os, signal, sqlite3, sys, trio, kandev_trio

home, statement, spared = sys.argv[1], sys.argv[2], int(sys.argv[3])

def watch(sql):
    global spared
    spared -= statement in sql
    if spared < 0:
        os.kill(os.getpid(), signal.SIGKILL)

def connect(*args, real=sqlite3.connect, **kwargs):
    connection = real(*args, **kwargs)
    connection.set_trace_callback(watch)
    return connection

async def main():
    async with kandev_trio.open_supervisor(home) as supervisor:
        await (await supervisor.session("settings")).remove()

sqlite3.connect = connect
trio.run(main)
"""


async def kill_a_host_at(world, statement, spared=0):
    """Run a program that opens the home and removes the session `settings`.

    It is killed as SQLite begins a statement that contains this text. The first `spared` such
    statements are let through.
    """
    host = world.spawn(sys.executable, "-c", _DOOMED_HOST, world.home, statement, spared)
    assert (await host.finished()).status == -signal.SIGKILL


class SmallDisk:
    """A tmpfs over the world's home. Only the commands that are started here see it."""

    def __init__(self, world, holder):
        self._world = world
        self._enter = ("nsenter", f"--target={holder.pid}", "-U", "-m", "--preserve-credentials")
        self.home = Path(f"/proc/{holder.pid}/root{world.home}")
        """The same folder, as the test reaches it."""

    @classmethod
    async def mount(cls, world, megabytes):
        if not (shutil.which("unshare") and shutil.which("nsenter")):
            pytest.skip("needs unshare and nsenter")
        world.home.mkdir(exist_ok=True)
        mount = f'mount -t tmpfs -o size={megabytes}m,mode=700 none "$0"'
        script = f"{mount} && echo mounted && exec sleep 999"
        holder = world.spawn("unshare", "-r", "-m", "sh", "-c", script, world.home)
        try:
            await holder.prints("mounted")
        except AssertionError:
            pytest.skip(f"no tmpfs can be mounted here: {holder.err}")
        return cls(world, holder)

    @property
    def free(self):
        return shutil.disk_usage(self.home).free

    def fill(self, leaving=0):
        """Take all the room with another program's file, and return that file."""
        filler = self.home / "filler"
        with filler.open("wb", buffering=0) as file:
            with pytest.raises(OSError, check=lambda error: error.errno == errno.ENOSPC):
                while True:
                    file.write(bytes(1 << 20))
            file.truncate(file.tell() - leaving)
        return filler

    def start(self, *arguments):
        return self._world.spawn(*self._enter, COMMAND, *arguments)

    async def cli(self, *arguments):
        result = await self.start(*arguments).finished()
        assert "Traceback" not in result.err
        return result
