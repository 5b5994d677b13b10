"""What only a machine's agentctl does: it runs operations, and gives agents its own environment."""

import base64
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kandev_trio.agentctl.reaper import Reaper
from kandev_trio.protocol import codec, link
from kandev_trio.protocol import operations as e
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.packets import Perform, Reply
from kandev_trio.protocol.records import RemotePaths
from kandev_trio.protocol.requests import sendable_environment
from kandev_trio.protocol.values import evolve
from kandev_trio.support.demo import demo_agent
from kandev_trio.support.sweep import covers, sweep
from kandev_trio.version import VERSION
from kandev_trio.workspace import links
from kandev_trio.workspace.copies import Copies
from kandev_trio.workspace.git import Git, on_thread
from kandev_trio.workspace.paths import MissingFolder, find_folder

_SWEEP_PATIENCE_SECONDS = 0.25


class Site:
    """`folder` is ours on this machine. It is made when it is first needed."""

    def __init__(self, folder: Path, tag: str) -> None:
        self._folder = folder
        self._tag = tag
        self._copies = Copies(folder, self.transfer_path)

    def transfer_path(self, name: str) -> Path:
        return self._folder / "runtimes" / name

    def adapt(self, order: link.Message) -> link.Message:
        """Complete an order to start an agent or a command."""
        if not (isinstance(order, link.Start | link.Run) and order.agent):
            return order
        order = evolve(order, env=_environment(agent := order.agent, order.env))
        if isinstance(order, link.Start):
            return evolve(order, command=self._command(agent))
        return order

    async def answer(self, ask: Perform, reaper: Reaper) -> Reply:
        """Run an operation. What keeps it from succeeding is the reply's `problem`."""
        try:
            if ask.operation not in e.OPERATIONS:
                raise InvalidRequest(f"kandev-trio {VERSION} there is too old; upgrade it")
            with reaper.owning() as spawn:
                operation = codec.structure(ask.fields, e.OPERATIONS[ask.operation])
                result = await self._run(operation, Git(f"{self._tag}/git", None, spawn), reaper)
        except InvalidRequest as error:
            return Reply(number=ask.number, problem=str(error).encode(errors="replace").decode())
        return Reply(number=ask.number, result=codec.to_json(result))

    async def _run(self, operation: e.Operation[Any], git: Git, reaper: Reaper) -> object:
        match operation:
            case e.Describe():
                return await on_thread(self._describe, operation)
            case e.FindFolder():
                located = await self._locate_folder(operation)
                if located.problem:
                    raise InvalidRequest(located.problem)
                return located.paths
            case e.LocateFolder():
                return await self._locate_folder(operation)
            case e.Sweep() if covers(self._tag.partition("/")[0], operation.tag):
                await sweep(operation.tag, patience=_SWEEP_PATIENCE_SECONDS, scanner=reaper.scanner)
            case e.WritePiece():
                await on_thread(self._write_piece, operation)
            case e.ReadPiece():
                return await on_thread(self._read_piece, operation)
            case e.DeleteFile():
                await on_thread(links.delete, self.transfer_path(operation.file))
            case e.InspectCopy():
                return await self._copies.inspect(git, operation)
            case e.MakeCopy():
                return await self._copies.make(git, operation)
            case e.UpdateCopy():
                return await self._copies.update(git, operation)
            case e.PackCopy():
                return await self._copies.pack(git, operation)
            case e.RemoveCopy():
                return await self._copies.remove(operation)
        return e.Done()

    def _describe(self, operation: e.Describe) -> e.Description:
        self._make_folder()
        paths = {}
        for agent in operation.agents:
            search_path = _environment(agent, operation.env).get("PATH", os.defpath)
            if path := shutil.which(self._command(agent)[0], path=search_path):
                paths[agent.name] = path
        return e.Description(release=VERSION, folder=str(self._folder), paths=paths)

    async def _locate_folder(self, operation: e.FindFolder | e.LocateFolder) -> e.Located:
        home, path = await on_thread(self._make_folder), operation.path
        if operation.copy:
            inside = self._copies.path(operation.copy) / path
            await on_thread(lambda: inside.mkdir(parents=True, exist_ok=True))  # If untracked.
            path = str(inside)
        found = await find_folder(path)
        if isinstance(found, MissingFolder):
            return e.Located(problem=found.message.encode(errors="replace").decode())
        return e.Located(paths=RemotePaths(cwd=found, home=home))

    def _make_folder(self) -> str:
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidRequest(f"cannot use {self._folder} as `folder`: {error}") from None
        return os.path.realpath(self._folder)

    def _write_piece(self, operation: e.WritePiece) -> None:
        self._make_folder()
        (file := self.transfer_path(operation.file)).parent.mkdir(
            0o700, parents=True, exist_ok=True
        )
        with file.open("ab") as parcel:
            parcel.truncate(operation.offset)
            parcel.write(base64.b64decode(operation.data))

    def _read_piece(self, operation: e.ReadPiece) -> e.Piece:
        if not (file := self.transfer_path(operation.file)).exists():
            return e.Piece(data="")
        with file.open("rb") as parcel:
            parcel.seek(operation.offset)
            return e.Piece(data=base64.b64encode(parcel.read(e.PIECE_BYTES)).decode())

    def _command(self, agent: Agent) -> tuple[str, ...]:
        return demo_agent(self._folder).command if agent.is_builtin else agent.command


def _environment(agent: Agent, passed: Mapping[str, str]) -> dict[str, str]:
    return agent.environment(sendable_environment(os.environ) | dict(passed))
