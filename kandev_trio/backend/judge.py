"""Compares an agent's last message with its output schema, in a process of its own.

A `pattern` can take for ever. In a thread it would hold the GIL, and no cancel could end it.
"""

import os
import signal
import sys
from math import inf

import orjson

from kandev_trio.protocol import codec, outputs
from kandev_trio.protocol.values import Json

_CPU_SECONDS = 20


async def problem_with(message: str, schema: Json, tag: str) -> str | None:
    """As `outputs.problem_with`. A cancel ends the work."""
    from kandev_trio.support.processes import run_command  # The child has no need of Trio.

    words, question = (sys.executable, "-P", "-m", __name__), codec.encode([message, schema])
    ran = await run_command(words, tag=tag, env=os.environ, seconds=inf, stdin=question)
    if ran.status == -signal.SIGPROF:
        return f"comparing it with the schema took more than {_CPU_SECONDS} s"
    if ran.status:
        why = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"the output's check ended with status {ran.status}: {why}")
    return ran.stdout.decode() or None


if __name__ == "__main__":
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # It holds if the supervisor is killed, too.
    problem = outputs.problem_with(*orjson.loads(sys.stdin.buffer.read()))
    sys.stdout.buffer.write((problem or "").encode())
