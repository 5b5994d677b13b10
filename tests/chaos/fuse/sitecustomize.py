"""On the PYTHONPATH of a daemon that will hand over. It dies by SIGKILL just before a chosen step.

A step is whatever another process could notice: a commit, a send, a connection, a new process, a
file that is replaced, or an exec. `$HOME/fuse` holds `PID SIDE COUNT`. The side is `leaving` for
the program that ran when the fuse was lit, and `coming` for one that has started since. A count of
0 means the exec.
"""

import os
import signal
import socket
import sqlite3
import sys
from pathlib import Path

FUSE = Path(os.environ["HOME"], "fuse")
SIDE = "coming" if FUSE.exists() else "leaving"
AUDITED = {
    "os.exec": "exec",
    "os.rename": "rename",
    "socket.connect": "connect",
    "subprocess.Popen": "spawn",
}
taken = 0


def step(name):
    global taken, SIDE
    try:
        pid, side, count = FUSE.read_text().split()
    except FileNotFoundError:
        SIDE = "leaving"
        return
    except ValueError:  # The pid is not known yet.
        return
    if (int(pid), side) == (os.getpid(), SIDE):
        taken += 1
        if int(count) == taken or name == "exec":
            FUSE.with_name("blown").write_text(name)
            os.kill(os.getpid(), signal.SIGKILL)


def connect(*arguments, plain=sqlite3.connect, **options):
    database = plain(*arguments, **options)
    database.set_trace_callback(lambda sql: sql.startswith("COMMIT") and step("commit"))
    return database


def send(*arguments, plain=socket.socket.send):
    step("send")
    return plain(*arguments)


if "kandev_trio.agentctl" not in sys.orig_argv:
    sqlite3.connect, socket.socket.send = connect, send
    sys.addaudithook(lambda event, _: event in AUDITED and step(AUDITED[event]))
