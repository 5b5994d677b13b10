"""agentctl's child processes: the agents, the user's shell commands, and the orphans of both.

Every child is owned by an `open_child` block, which ends it and all that it started. This module
adds what only agentctl needs: a reaper to spawn under, and the polite steps that stop an agent.
"""

import errno
import os
import signal
import sys
from collections.abc import AsyncIterator, Awaitable, Callable, Collection, Iterable, Sequence
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from pathlib import Path, PurePath
from typing import Any, NamedTuple
from weakref import WeakValueDictionary

import psutil
import trio

from kandev_trio.agentctl.faults import StartFailed
from kandev_trio.protocol import limits, link
from kandev_trio.protocol.errors import SandboxUnavailable
from kandev_trio.protocol.events import AgentNotice, BlockedHost
from kandev_trio.protocol.link import Stage
from kandev_trio.protocol.mcp import McpServer
from kandev_trio.protocol.shell import SHELLS
from kandev_trio.sandbox.confine import open_sandbox
from kandev_trio.sandbox.proxy import NewRules, OnBlocked
from kandev_trio.support import descriptors, system
from kandev_trio.support.processes import Child, Spawn, open_child, open_process, run_command
from kandev_trio.support.sweep import active_tracker, read_process_table, sweep
from kandev_trio.support.tasks import Outbox, background
from kandev_trio.support.tracker import Tracker

SWEEP_SECONDS = 0.25
"""How long a sweep waits between SIGTERM and SIGKILL."""
_STDERR_KEPT_BYTES = 16 * limits.KIB
_LARGEST_PIPE_BYTES = 1024 * limits.KIB
# A spawn takes nine for a moment. The rest stay free for links and for the sweep.
_DESCRIPTORS_TO_SPAWN = 24
_COMMANDS_NAMED = 5
_COMMAND_CHARACTERS = 200


# Orphans.


@asynccontextmanager
async def open_reaper() -> AsyncIterator[Spawn]:
    """Adopt orphaned descendants, or else track them, and kill those left when the block ends.

    Otherwise a process that dropped its tag and lost its parent would be beyond any sweep.

    Start every child with the function that this yields. Any other would be taken for an orphan,
    and lose its exit status.
    """
    tracker = None if system.adopt_orphans() else Tracker()
    active_tracker.set(tracker)
    reaper = _Reaper()
    try:
        async with background() as nursery:
            if tracker:
                nursery.start_soon(tracker.run)
            else:
                await nursery.start(reaper.run)
            yield tracker.spawn if tracker else reaper.spawn
    finally:
        await sweep("", tracker.look() if tracker else psutil.Process().children())
        reaper.reap()


class _Reaper:
    """Collects the exit status of adopted orphans, and never that of a child of our own."""

    def __init__(self) -> None:
        # Weak, so that an entry lasts just as long as somebody could ask for its status.
        self._children: WeakValueDictionary[int, trio.Process] = WeakValueDictionary()
        self._spawns_in_flight = 0

    async def run(self, task_status: trio.TaskStatus[None]) -> None:
        with trio.open_signal_receiver(signal.SIGCHLD) as exits:
            task_status.started()
            async for _ in exits:
                self.reap()

    async def spawn(self, words: Sequence[str], **options: Any) -> trio.Process:
        # Trio spawns in a thread, so a child can exit before we know its pid. Nothing is reaped
        # meanwhile, or that exit would look like an orphan's.
        self._spawns_in_flight += 1
        try:
            process = await open_process(words, **options)
            self._children[process.pid] = process
            return process
        finally:
            self._spawns_in_flight -= 1
            # Not at once: our caller has yet to read the child's identity, which goes with it.
            trio.lowlevel.current_trio_token().run_sync_soon(self.reap)

    def reap(self) -> None:
        if sys.platform != "linux" or self._spawns_in_flight:
            return
        with suppress(ChildProcessError):
            # WNOWAIT only looks, so that `poll` can store the status where its owner reads it.
            while exited := os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG | os.WNOWAIT):
                if child := self._children.pop(exited.si_pid, None):
                    child.poll()
                else:
                    os.waitpid(exited.si_pid, 0)


# Where a child runs.


@asynccontextmanager
async def _place_of(
    order: link.Start | link.Run, spawn: Spawn, on_blocked: OnBlocked, new_rules: NewRules
) -> AsyncIterator[tuple[Spawn, dict[str, str]]]:
    """Yield how to start the order's process, and its environment. Raises StartFailed."""
    if order.sandbox is None:
        yield spawn, {**order.env, "PWD": order.cwd}
        return
    try:
        async with open_sandbox(order.sandbox, spawn, on_blocked, new_rules) as inside:
            yield inside.spawn, {"PWD": order.cwd}
    except SandboxUnavailable as error:
        raise StartFailed.at(Stage.SANDBOX, str(error)) from None


# Shell commands.


async def run_shell(run: link.Run, spawn: Spawn, new_rules: NewRules) -> link.Ran:
    """Run a check or a setup command, and leave nothing of it. Raises StartFailed."""
    blocked: list[BlockedHost] = []
    try:
        async with _place_of(run, spawn, blocked.append, new_rules) as (spawn_there, env):
            finished = await run_command(
                ["/bin/sh", "-c", run.command],
                tag=run.tag,
                env=env,
                seconds=run.timeout,
                cwd=Path(run.cwd),
                patience=SWEEP_SECONDS,
                kept_bytes=limits.CHECK_OUTPUT_BYTES,
                merge_stderr=True,
                spawn=spawn_there,
            )
    except (OSError, ValueError) as error:
        raise StartFailed.at(Stage.START, f"cannot run sh: {error}") from None
    status = finished.status
    if status is not None and status < 0:
        status = 128 - status  # As a shell reports a signal.
    output = finished.stdout.decode(errors="replace")
    return link.Ran(exit_status=status, output=output, blocked=tuple(blocked))


# Agents.


@asynccontextmanager
async def open_agent(
    start: link.Start, spawn: Spawn, on_blocked: OnBlocked, new_rules: NewRules
) -> AsyncIterator["AgentProcess"]:
    """Start an agent, or raise StartFailed. Nothing that it starts outlives the block."""
    place = _place_of(start, spawn, on_blocked, new_rules)
    async with place as (there, env), AsyncExitStack() as stack:
        opening = open_child(
            start.command,
            tag=start.tag,
            env=env,
            cwd=start.cwd,
            patience=SWEEP_SECONDS,
            spawn=there,
        )
        try:  # Only the spawn: an OSError from the block is a bug, not a failure to start.
            if descriptors.free() < _DESCRIPTORS_TO_SPAWN:
                advice = f"stop some agents, or raise ulimit -n from {descriptors.limit()}"
                raise OSError(errno.EMFILE, f"too many open files; {advice}")
            child = await stack.enter_async_context(opening)
        except (OSError, ValueError) as error:
            raise await _explain_spawn_error(start, error) from None
        yield AgentProcess(child)


async def _explain_spawn_error(start: link.Start, error: OSError | ValueError) -> StartFailed:
    # A missing folder and a missing program both raise FileNotFoundError.
    if not await trio.to_thread.run_sync(Path(start.cwd).is_dir, abandon_on_cancel=True):
        return StartFailed.at(Stage.START, f"the session's folder is gone: {start.cwd}")
    if isinstance(error, FileNotFoundError):
        return StartFailed.at(Stage.SPAWN, f"command not found: {start.command[0]}")
    reason = error.strerror if isinstance(error, OSError) else error
    return StartFailed.at(Stage.START, f"cannot run {start.command[0]}: {reason}")


class AgentProcess:
    """A running agent and its pipes. Its owner runs `write_stdin` and `read_stderr` as tasks."""

    def __init__(self, child: Child) -> None:
        assert child.process.stdout is not None
        self.process = child.process
        self.pid = child.process.pid
        self.stdin: Outbox[bytes] = Outbox()
        self.stdout = child.process.stdout
        self._child = child
        self._stderr_tail = b""

    async def write_stdin(self) -> None:
        """Write what is put in `stdin`, and close the pipe once that is closed."""
        assert self.process.stdin is not None
        try:
            async with self.process.stdin as pipe:
                async for lines in self.stdin:
                    await pipe.send_all(b"".join(lines))
        except trio.BrokenResourceError:
            pass  # It has exited, or is about to: its exit status says more than this does.
        finally:
            self.stdin.close()

    async def read_stderr(self) -> None:
        """Keep the pipe empty, so that the agent never blocks on it."""
        assert self.process.stderr is not None
        async for data in self.process.stderr:
            self._keep_stderr(data)

    def stderr_tail(self) -> str:
        """Return the end of the agent's stderr, with what `read_stderr` has yet to wake for."""
        pipe = self.process.stderr
        assert isinstance(pipe, trio.lowlevel.FdStream)
        with suppress(OSError):  # The pipe is empty. Trio has made it non-blocking.
            self._keep_stderr(os.read(pipe.fileno(), _LARGEST_PIPE_BYTES))
        return self._stderr_tail.decode(errors="replace").strip()

    def _keep_stderr(self, data: bytes | bytearray) -> None:
        self._stderr_tail = (self._stderr_tail + data)[-_STDERR_KEPT_BYTES:]

    async def stop(
        self,
        patience: float,
        close_conversation: Callable[[], Awaitable[None]],
        on_found: Callable[[list["ProcessInfo"]], None],
    ) -> None:
        """Stop the agent in steps: `session/close`, the end of stdin, SIGTERM, the sweep.

        Each step may last until its share of `patience` is used, and ends as soon as it works.
        `on_found` is first shown the processes that are about to end. With no patience, there is
        only the sweep.
        """
        if patience <= 0:
            await self._child.end()
            return
        began = trio.current_time()
        table = await read_process_table()
        agent = [self._child.identity] if self._child.identity else []
        # Once the agent is gone, descendants that dropped their tag cannot be traced to it.
        descendants = table.find("", agent)
        try:
            if len(found := table.find(self._child.tag, agent)) > 1:
                # RuntimeError: no thread can start. The stop matters more than the list.
                with trio.move_on_after(0.1 * patience), suppress(RuntimeError):
                    on_found(await trio.to_thread.run_sync(_inspect, found, abandon_on_cancel=True))
            with trio.move_on_at(began + 0.25 * patience):
                await close_conversation()
            self.stdin.close()
            with trio.move_on_at(began + 0.55 * patience):
                await self.process.wait()
            self._child.signal_group(signal.SIGTERM)
            with trio.move_on_at(began + 0.85 * patience):
                await self.process.wait()
        finally:
            await self._child.end(min(0.15 * patience, SWEEP_SECONDS), descendants)


# The commands that an agent leaves running, which the user is told of when they are killed.


class ProcessInfo(NamedTuple):
    """One live process, as it was when it was read."""

    pid: int
    parent: int
    session: int
    words: tuple[str, ...]


def _inspect(processes: Iterable[psutil.Process]) -> list[ProcessInfo]:
    """Read the processes that still run, and return them oldest first. This blocks."""
    found = []
    for each in processes:
        with suppress(psutil.Error, OSError, SystemError):  # psutil raises the last on macOS.
            info = ProcessInfo(each.pid, each.ppid(), os.getsid(each.pid), tuple(each.cmdline()))
            found.append((each.create_time(), each.pid, info))
    return [info for _, _, info in sorted(found) if info.words]


def background_commands(
    agent_pid: int, processes: list[ProcessInfo], servers: Collection[McpServer]
) -> list[ProcessInfo]:
    """Tell the commands that an agent has left running from the agent's own parts.

    Agents run each command in a process session of its own, and keep their engine and servers in
    theirs. So a command is what has left the agent's session or its tree, unless an MCP server
    runs it.
    """
    by_pid = {each.pid: each for each in processes}

    def is_command(process: ProcessInfo) -> bool:
        lineage = [process]
        while (parent := by_pid.get(lineage[-1].parent)) and parent not in lineage:
            lineage.append(parent)
        if lineage[-1].pid != agent_pid:
            return True
        in_server = any(_is_server(each, server) for each in lineage[:-1] for server in servers)
        return process.session != agent_pid and not in_server

    commands = list(filter(is_command, processes))
    # The shell around a command is mostly the agent's own preamble, which would tell nobody much.
    shells = {each.pid for each in commands if PurePath(each.words[0]).name in SHELLS}
    wrappers = shells & {each.parent for each in commands}
    return [each for each in commands if each.pid not in wrappers]


def killed_notice(commands: list[ProcessInfo], mask: Callable[[str], str]) -> AgentNotice:
    """Name the first few commands. Each is masked before it is cut, or half a secret could show."""
    names = []
    for command in commands[:_COMMANDS_NAMED]:
        line = os.fsencode(" ".join(command.words)).decode(errors="replace")
        names.append(f"{mask(line)[:_COMMAND_CHARACTERS]} (pid {command.pid})")
    if more := commands[_COMMANDS_NAMED:]:
        names.append(f"and {len(more)} more")
    message = f"stopping the agent killed what it had left running: {'; '.join(names)}"
    return AgentNotice(code="jobs_killed", message=message)


def _is_server(process: ProcessInfo, server: McpServer) -> bool:
    if not server.command:
        return False
    # A script's interpreter comes before its name, so only the end of the line is compared.
    program, *arguments = process.words[-len(server.args) - 1 :]
    is_same_program = PurePath(program).name == PurePath(server.command).name
    return is_same_program and tuple(arguments) == server.args
