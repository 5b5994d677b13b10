"""Tells the commands that an agent left running from its own parts, and names them."""

import os
from collections.abc import Callable, Collection, Iterable
from contextlib import suppress
from pathlib import PurePath

import attrs
import psutil

from kandev_trio.protocol.events import AgentNotice
from kandev_trio.protocol.mcp import McpServer
from kandev_trio.protocol.shell import SHELLS

_JOBS_NAMED = 5
_COMMAND_CHARACTERS = 200


@attrs.frozen
class Seen:
    """One live process."""

    pid: int
    parent: int
    session: int
    words: tuple[str, ...]


def read(processes: Iterable[psutil.Process]) -> list[Seen]:
    """Those that still run, oldest first. It blocks."""
    found = []
    for each in processes:
        with suppress(psutil.Error, OSError, SystemError):  # psutil raises the last on macOS.
            seen = Seen(each.pid, each.ppid(), os.getsid(each.pid), tuple(each.cmdline()))
            found.append((each.create_time(), each.pid, seen))
    return [seen for _, _, seen in sorted(found) if seen.words]


def background_jobs(agent: int, seen: list[Seen], servers: Collection[McpServer]) -> list[Seen]:
    """The commands among an agent's processes.

    Agents run each command in a process session of its own, and keep their engine and servers in
    theirs. So a job is what has left the agent's session or its tree, unless an MCP server runs it.
    """
    by_pid = {each.pid: each for each in seen}

    def is_job(process: Seen) -> bool:
        line = [process]
        while (parent := by_pid.get(line[-1].parent)) and parent not in line:
            line.append(parent)
        if line[-1].pid != agent:
            return True
        in_server = any(_runs(each, server) for each in line[:-1] for server in servers)
        return process.session != agent and not in_server

    jobs = [each for each in seen if is_job(each)]
    parents = {each.parent for each in jobs}
    # The shell around a command is mostly the agent's own preamble.
    return [each for each in jobs if not (each.pid in parents and _is_shell(each))]


def killed_notice(jobs: list[Seen], mask: Callable[[str], str]) -> AgentNotice:
    """Names the first few. Each is masked before it is cut, or half a secret could show."""
    names = [
        f"{mask(_command(job))[:_COMMAND_CHARACTERS]} (pid {job.pid})" for job in jobs[:_JOBS_NAMED]
    ]
    if more := jobs[_JOBS_NAMED:]:
        names.append(f"and {len(more)} more")
    message = f"stopping the agent killed what it had left running: {'; '.join(names)}"
    return AgentNotice(code="jobs_killed", message=message)


def _command(job: Seen) -> str:
    return os.fsencode(" ".join(job.words)).decode(errors="replace")


def _is_shell(process: Seen) -> bool:
    return PurePath(process.words[0]).name in SHELLS


def _runs(process: Seen, server: McpServer) -> bool:
    """A script's interpreter comes before its name, so only the end is compared."""
    if not server.command:
        return False
    program, *arguments = process.words[-len(server.args) - 1 :]
    return (PurePath(program).name, *arguments) == (PurePath(server.command).name, *server.args)
