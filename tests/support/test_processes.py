"""`open_process` adopts a child by a private call of Trio's. Run this before raising the bound."""

import sys
import threading
from pathlib import Path
from subprocess import PIPE

import pytest

from kandev_trio.support.processes import open_process


@pytest.mark.skipif(sys.platform != "linux", reason="only Linux has a thread as a parent")
async def test_a_child_of_this_thread_is_an_ordinary_trio_process():
    words = ["sh", "-c", "read word; echo out-$word; echo err >&2; exit 3"]
    process = await open_process(words, from_this_thread=True, stdin=PIPE, stdout=PIPE, stderr=PIPE)
    async with process.stdin, process.stdout, process.stderr:
        listed = Path(f"/proc/self/task/{threading.get_native_id()}/children")
        if listed.exists():  # A kernel may be built without it.
            assert str(process.pid) in listed.read_text().split()
        await process.stdin.send_all(b"in\n")
        assert await process.wait() == 3
        assert await process.stdout.receive_some() == b"out-in\n"
        assert await process.stderr.receive_some() == b"err\n"
