"""What kandev-trio and its peers have in common: a scratch user, processes, sessions and turns."""

import os
import shlex
import shutil
import subprocess
import sys
import tempfile
import time
from contextlib import ExitStack, suppress
from pathlib import Path
from types import MappingProxyType

import psutil

from tests.bench.wire import PATIENCE_SECONDS

HERE = Path(__file__).parent
AGENT = [sys.executable, "-I", "-S", str(HERE / "flood_agent.py")]
AGENT_LINE = shlex.join(AGENT)


def wait_for(look, what):
    """Poll until `look` returns something. A refused connection or a missing file is a no."""
    deadline = time.monotonic() + PATIENCE_SECONDS
    while time.monotonic() < deadline:
        with suppress(ConnectionError, FileNotFoundError):
            if found := look():
                return found
        time.sleep(0.002)
    raise RuntimeError(f"waited {PATIENCE_SECONDS} s for {what}")


class Contender:
    """A subclass has `start()`, `session()`, and `turn(session, prompt, stall)` -> Recording."""

    name = ""
    repeats = MappingProxyType({})  # For `Recording.doubled`.

    def __enter__(self):
        self.folder = Path(tempfile.mkdtemp(prefix="bench-")).resolve()
        self.work = self.folder / "work"
        self.work.mkdir()
        self.env = {
            "PATH": os.environ["PATH"],
            "HOME": str(self.folder),
            "TMPDIR": str(self.folder),
        }
        self.closing = ExitStack()
        self._log = self.closing.enter_context((self.folder / "log").open("ab"))
        self._children = []
        return self

    def __exit__(self, kind, error, _):
        self.kill()
        for child in self._children:
            with suppress(BrokenPipeError), child:
                pass
        self.closing.close()
        if error:
            log = (self.folder / "log").read_text(errors="replace")
            error.add_note(f"The log of {self.name} ends:\n{log[-2000:]}")
        shutil.rmtree(self.folder)

    def kill(self):
        while left := self.processes():
            for process in left:
                with suppress(psutil.Error):
                    process.kill()
            time.sleep(0.01)

    def spawn(self, *argv, piped=False):
        child = subprocess.Popen(
            [str(word) for word in argv],
            stdin=subprocess.PIPE if piped else subprocess.DEVNULL,
            stdout=subprocess.PIPE if piped else self._log,
            stderr=self._log,
            cwd=self.work,
            env=self.env,
            start_new_session=True,
        )
        self._children.append(child)
        return child

    def output_of(self, *argv):
        return subprocess.run(
            [str(word) for word in argv],
            stdin=subprocess.DEVNULL,
            stdout=subprocess.PIPE,
            stderr=self._log,
            cwd=self.work,
            env=self.env,
            check=True,
        ).stdout

    def first_answer(self):
        """From nothing running to the end of a turn with one chunk. Returns what was delivered."""
        self.start()
        return self.turn(self.session(), "chunks 1").data

    def processes(self):
        found = []
        for process in psutil.process_iter():
            with suppress(psutil.Error):
                if process.environ().get("HOME") == str(self.folder):
                    found.append(process)
        return found

    def own_processes(self):
        """Without the agents."""
        found = []
        for process in self.processes():
            with suppress(psutil.Error):
                if process.cmdline()[: len(AGENT)] != AGENT:
                    found.append(process)
        return found


def resident_mib(processes):
    total = 0
    for process in processes:
        with suppress(psutil.Error):
            total += process.memory_info().rss
    return total / 2**20
