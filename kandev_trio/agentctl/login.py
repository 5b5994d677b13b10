"""The `PATH` that the user has after logging in. sshd runs a command with no login shell."""

import os
import re
from collections.abc import Mapping
from contextlib import suppress

from kandev_trio.support.processes import run_command

_SECONDS = 5
_KEPT_BYTES = 256 * 1024
_PRINT = "echo; echo kandev-trio path; /usr/bin/printenv PATH"
_PRINTED = re.compile(rb"^kandev-trio path\n(.+)$", re.MULTILINE)


async def login_path(env: Mapping[str, str], tag: str) -> str:
    """What a login has, behind the folders that only `env` has. If no shell tells, those alone."""
    shell, ours = env.get("SHELL", "/bin/sh"), env.get("PATH", os.defpath)
    # Tools such as nvm are set up only for an interactive shell. But a profile may replace that
    # with tmux, and tcsh takes no other option beside `-l`.
    for options, script in ((("-l", "-i", "-c", _PRINT), ""), (("-l",), f"{_PRINT}\n")):
        with suppress(OSError):
            finished = await run_command(
                [shell, *options],
                tag=tag,
                env=env,
                seconds=_SECONDS,
                stdin=script.encode(),
                kept_bytes=_KEPT_BYTES,
            )
            if printed := _PRINTED.search(finished.stdout):
                theirs = os.fsdecode(printed[1]).split(":")
                return ":".join([each for each in ours.split(":") if each not in theirs] + theirs)
    return ours
