"""`make run`: a turn streams, the daemon gets SIGTERM, and a new boot continues the conversation.

It drives the real command, in a home of its own, with the scripted demo agent.
"""

import shlex
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager

import psutil


def announce(text: str) -> None:
    print(f"\n# {text}", flush=True)


def start(home: str, *arguments: str, **options: object) -> subprocess.Popen[str]:
    print(f"$ kandev-trio {shlex.join(arguments)}", flush=True)
    command = [sys.executable, "-m", "kandev_trio", "--home", home, *arguments]
    return subprocess.Popen(command, text=True, **options)


@contextmanager
def serving(home: str) -> Iterator[subprocess.Popen[str]]:
    with start(home, "serve", stderr=subprocess.PIPE) as daemon:
        try:
            if not any("serving" in line for line in daemon.stderr):
                sys.exit("the daemon did not start")
            yield daemon
        finally:
            daemon.terminate()
            daemon.communicate()


def echo_until(process: subprocess.Popen[str], ending: str | None) -> None:
    """Pass its output on as it comes, up to `ending` or else to the end."""
    seen = ""
    while not (ending and seen.endswith(ending)) and (letter := process.stdout.read(1)):
        seen += letter
        print(letter, end="", flush=True)


def main(home: str) -> int:
    announce("Start the daemon, and give an agent a long job.")
    with serving(home) as daemon:
        job = ("run", "-s", "story", "--agent", "demo", "/count 1000")
        with start(home, *job, stdout=subprocess.PIPE, stderr=subprocess.STDOUT) as client:
            echo_until(client, " 15 ")
            started = psutil.Process(daemon.pid).children(recursive=True)
            print("<SIGTERM to the daemon> ", end="")
            daemon.send_signal(signal.SIGTERM)
            echo_until(client, None)
        announce(f"`run` exited with {client.returncode}, and the daemon with {daemon.wait()}.")
    left = [process for process in started if process.is_running()]
    print(f"# Of the {len(started)} processes that the daemon had started, {len(left)} are left.")

    announce("A new boot finds the session stopped, not failed.")
    with serving(home):
        start(home, "ls").wait()
        announce("The next prompt continues the same conversation.")
        return start(home, "run", "-s", "story", "Where were we?").wait()


with tempfile.TemporaryDirectory() as folder:
    sys.exit(main(folder))
