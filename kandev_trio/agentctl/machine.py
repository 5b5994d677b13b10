"""agentctl on another machine than its backend's.

There it has no parent, and listens on a UNIX socket that `relay` connects to. It also does what a
backend would do for itself at home: it performs the operations on folders, files and copies, and
gives agents the environment of this machine.
"""

import fcntl
import os
import shutil
import sys
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path
from typing import Any

import trio

from kandev_trio.agentctl.children import SWEEP_SECONDS
from kandev_trio.agentctl.lease import Lease
from kandev_trio.agentctl.login import login_path
from kandev_trio.agentctl.relay import SSH_AGENT, socket_folder
from kandev_trio.agentctl.server import Order, serve
from kandev_trio.protocol import codec, link
from kandev_trio.protocol import operations as ops
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.packets import DetachedStart, Perform, Reply
from kandev_trio.protocol.records import RemotePaths
from kandev_trio.protocol.requests import sendable_environment
from kandev_trio.protocol.values import evolve
from kandev_trio.support.demo import demo_agent
from kandev_trio.support.home_path import data_folder
from kandev_trio.support.processes import Spawn
from kandev_trio.support.sweep import covers, sweep
from kandev_trio.version import VERSION
from kandev_trio.workspace import links
from kandev_trio.workspace.copies import Copies, read_piece, write_piece
from kandev_trio.workspace.git import Git, on_thread
from kandev_trio.workspace.paths import MissingFolder, existing_folder


async def serve_detached(start: DetachedStart) -> None:
    """Run until the lease ends. Nothing of it stays but its leftovers, if there are any."""
    # Not a home: this machine's own daemon must not take its worktrees for strays.
    try:
        folder = Path(start.folder or data_folder("kandev-trio-machine")).expanduser()
        folder = folder if folder.is_absolute() else Path.home() / folder
    except RuntimeError:
        # The relay reports the last line of our stderr.
        sys.exit("the user has no home folder there; give the machine an absolute `folder`")
    machine = ThisMachine(folder, start.tag)
    leftovers = machine.transfer_path(f"{start.runtime}/{ops.LEFTOVERS}")
    private = Path(socket_folder(start.runtime))
    private.mkdir(0o700)
    try:
        # Held until we exit. By it a relay tells an agentctl that is leaving from one that is gone.
        fcntl.flock(os.open(private, os.O_RDONLY), fcntl.LOCK_EX)
        socket = trio.socket.socket(trio.socket.AF_UNIX)
        await socket.bind(str(private / "link"))
        socket.listen()
        if start.asks_login_shell:
            os.environ["PATH"] = await login_path(os.environ, f"{start.tag}/login")
        if start.has_ssh_agent:
            os.environ["SSH_AUTH_SOCK"] = str(private / SSH_AGENT)
        os.chdir("/")
        # The relay that started us reads our stderr, and takes its end to mean that we listen.
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)
        listener, lease = trio.SocketListener(socket), Lease(start.lease, has_lifeline=False)
        await serve(listener, start.token_hash, lease, leftovers, machine.adapt, machine.perform)
    finally:
        with suppress(OSError):
            if not leftovers.exists():
                shutil.rmtree(leftovers.parent)
        shutil.rmtree(private, ignore_errors=True)


class ThisMachine:
    """Acts on this machine for a distant backend. Our `folder` is made when it is first needed."""

    def __init__(self, folder: Path, tag: str) -> None:
        self._folder = folder
        self._tag = tag
        self._copies = Copies(folder, self.transfer_path)

    def transfer_path(self, name: str) -> Path:
        """Return where the transfer file `RUNTIME/NAME` is kept."""
        return self._folder / "runtimes" / name

    def adapt(self, order: Order) -> Order:
        """Complete an order with what only this machine knows: its environment and its paths."""
        if order.agent is None:
            return order
        env = _environment(order.agent, order.env)
        if isinstance(order, link.Start):
            return evolve(order, env=env, command=self._command(order.agent))
        return evolve(order, env=env)

    async def perform(self, request: Perform, spawn: Spawn) -> Reply:
        """Run an operation. What keeps it from succeeding is the reply's `problem`."""
        operation = codec.structure(request.fields, ops.OPERATIONS[request.operation])
        try:
            result = await self._run(operation, Git(f"{self._tag}/git", None, spawn))
        except InvalidRequest as error:
            return Reply(number=request.number, problem=_as_utf8(str(error)))
        return Reply(number=request.number, result=codec.to_json(result))

    async def _run(self, operation: ops.Operation[Any], git: Git) -> object:
        match operation:
            case ops.Describe():
                return await on_thread(self._describe, operation)
            case ops.LocateFolder():
                return await self._locate_folder(operation)
            # A backend may sweep the processes of its own home, and no others.
            case ops.Sweep() if covers(self._tag.partition("/")[0], operation.tag):
                await sweep(operation.tag, patience=operation.patience or SWEEP_SECONDS)
            case ops.WritePiece():
                await on_thread(self._make_folder)
                await on_thread(write_piece, self.transfer_path(operation.file), operation)
            case ops.ReadPiece():
                return await on_thread(read_piece, self.transfer_path(operation.file), operation)
            case ops.DeleteFile():
                await on_thread(links.delete, self.transfer_path(operation.file))
            case _ if isinstance(operation, ops.CopyOperation):
                return await self._copies.perform(git, operation)
        return ops.NoResult()

    def _describe(self, operation: ops.Describe) -> ops.Description:
        self._make_folder()
        paths = {}
        for agent in operation.agents:
            search_path = _environment(agent, operation.env).get("PATH", os.defpath)
            if path := shutil.which(self._command(agent)[0], path=search_path):
                paths[agent.name] = path
        return ops.Description(release=VERSION, folder=str(self._folder), paths=paths)

    async def _locate_folder(self, operation: ops.LocateFolder) -> ops.Located:
        home, path = await on_thread(self._make_folder), operation.path
        if operation.copy:
            inside = self._copies.path(operation.copy) / path
            await on_thread(lambda: inside.mkdir(parents=True, exist_ok=True))  # If untracked.
            path = str(inside)
        try:
            return ops.Located(paths=RemotePaths(cwd=await existing_folder(path), home=home))
        except MissingFolder as missing:
            return ops.Located(problem=_as_utf8(str(missing)))

    def _make_folder(self) -> str:
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidRequest(f"cannot use {self._folder} as `folder`: {error}") from None
        return os.path.realpath(self._folder)

    def _command(self, agent: Agent) -> tuple[str, ...]:
        return demo_agent(self._folder).command if agent.is_builtin else agent.command


def _environment(agent: Agent, passed: Mapping[str, str]) -> dict[str, str]:
    return agent.environment(sendable_environment(os.environ) | dict(passed))


def _as_utf8(message: str) -> str:
    """A message may quote a file's name, which need not be the UTF-8 that JSON requires."""
    return message.encode(errors="replace").decode()
