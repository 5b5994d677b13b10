"""Compares an agent's last message with its output schema, in a process of its own.

A `pattern` can take for ever. In a thread it would hold the GIL, and no cancel could end it.
"""

import signal
import sys
from typing import TYPE_CHECKING

import orjson

from kandev_trio.protocol import codec, outputs
from kandev_trio.protocol.values import Json

if TYPE_CHECKING:
    import trio

_CPU_SECONDS = 20


async def problem_with(message: str, schema: Json) -> str | None:
    """As `outputs.problem_with`. A cancel ends the work."""
    import trio  # The process has no need of it.

    ran = await trio.run_process(
        (sys.executable, "-P", "-m", __name__),
        stdin=codec.encode([message, schema]),
        capture_stdout=True,
        capture_stderr=True,
        check=False,
        deliver_cancel=_kill,
        start_new_session=True,  # A terminal's Ctrl-C is for the supervisor.
    )
    if ran.returncode == -signal.SIGPROF:
        return f"comparing it with the schema took more than {_CPU_SECONDS} s"
    if ran.returncode:
        why = ran.stderr.decode(errors="replace").strip().rpartition("\n")[2]
        raise RuntimeError(f"the output's check ended with status {ran.returncode}: {why}")
    return ran.stdout.decode() or None


async def _kill(process: "trio.Process") -> None:
    process.kill()


if __name__ == "__main__":
    signal.setitimer(signal.ITIMER_PROF, _CPU_SECONDS)  # It holds if the supervisor is killed, too.
    problem = outputs.problem_with(*orjson.loads(sys.stdin.buffer.read()))
    sys.stdout.buffer.write((problem or "").encode())
