"""What only a machine's agentctl does: it runs errands, and gives agents its own environment."""

import base64
import os
import shutil
from collections.abc import Mapping
from pathlib import Path
from typing import Any

from kandev_trio.agentctl.reaper import Reaper
from kandev_trio.model import codec, link
from kandev_trio.model import errands as e
from kandev_trio.model.agents import Agent
from kandev_trio.model.attaching import Ask, Reply
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.records import Whereabouts
from kandev_trio.model.requests import sendable_environment
from kandev_trio.model.values import evolve
from kandev_trio.support.demo import demo_agent
from kandev_trio.support.sweep import covers, sweep
from kandev_trio.version import VERSION
from kandev_trio.workspace import links
from kandev_trio.workspace.copies import Copies
from kandev_trio.workspace.git import Git, on_thread
from kandev_trio.workspace.paths import existing_folder

_SWEEP_PATIENCE_SECONDS = 0.25


class Site:
    """`folder` is ours on this machine. It is made when it is first needed."""

    def __init__(self, folder: Path, tag: str) -> None:
        self._folder = folder
        self._tag = tag
        self._copies = Copies(folder, self.parcel)

    def parcel(self, name: str) -> Path:
        return self._folder / "runtimes" / name

    def adapt(self, order: link.Message) -> link.Message:
        """Complete an order to start an agent or a command."""
        if not (isinstance(order, link.Start | link.Run) and order.agent):
            return order
        order = evolve(order, env=_environment(agent := order.agent, order.env))
        if isinstance(order, link.Start):
            return evolve(order, command=self._command(agent))
        return order

    async def answer(self, ask: Ask, reaper: Reaper) -> Reply:
        """Run an errand. What keeps it from succeeding is the reply's `problem`."""
        try:
            if ask.errand not in e.ERRANDS:
                raise InvalidRequest(f"kandev-trio {VERSION} there is too old; upgrade it")
            with reaper.owning() as spawn:
                errand = codec.structure(ask.fields, e.ERRANDS[ask.errand])
                result = await self._run(errand, Git(f"{self._tag}/git", None, spawn), reaper)
        except InvalidRequest as error:
            return Reply(number=ask.number, problem=str(error).encode(errors="replace").decode())
        return Reply(number=ask.number, result=codec.to_json(result))

    async def _run(self, errand: e.Errand[Any], git: Git, reaper: Reaper) -> object:
        match errand:
            case e.Describe():
                return await on_thread(self._describe, errand)
            case e.FindFolder():
                return await self._find_folder(errand)
            case e.Sweep() if covers(self._tag.partition("/")[0], errand.tag):
                await sweep(errand.tag, patience=_SWEEP_PATIENCE_SECONDS, scanner=reaper.scanner)
            case e.PutPiece():
                await on_thread(self._put_piece, errand)
            case e.GetPiece():
                return await on_thread(self._get_piece, errand)
            case e.Discard():
                await on_thread(links.delete, self.parcel(errand.parcel))
            case e.TakeStock():
                return await self._copies.take_stock(git, errand)
            case e.MakeCopy():
                return await self._copies.make(git, errand)
            case e.UpdateCopy():
                return await self._copies.update(git, errand)
            case e.PackCopy():
                return await self._copies.pack(git, errand)
            case e.RemoveCopy():
                return await self._copies.remove(errand)
        return e.Done()

    def _describe(self, errand: e.Describe) -> e.Description:
        self._make_folder()
        paths = {}
        for agent in errand.agents:
            search_path = _environment(agent, errand.env).get("PATH", os.defpath)
            if path := shutil.which(self._command(agent)[0], path=search_path):
                paths[agent.name] = path
        return e.Description(release=VERSION, folder=str(self._folder), paths=paths)

    async def _find_folder(self, errand: e.FindFolder) -> Whereabouts:
        home, path = await on_thread(self._make_folder), errand.path
        if errand.copy:
            inside = self._copies.path(errand.copy) / path
            await on_thread(lambda: inside.mkdir(parents=True, exist_ok=True))  # If untracked.
            path = str(inside)
        return Whereabouts(cwd=await existing_folder(path), home=home)

    def _make_folder(self) -> str:
        try:
            self._folder.mkdir(0o700, parents=True, exist_ok=True)
        except OSError as error:
            raise InvalidRequest(f"cannot use {self._folder} as `folder`: {error}") from None
        return os.path.realpath(self._folder)

    def _put_piece(self, errand: e.PutPiece) -> None:
        self._make_folder()
        (file := self.parcel(errand.parcel)).parent.mkdir(0o700, parents=True, exist_ok=True)
        with file.open("ab") as parcel:
            parcel.truncate(errand.offset)
            parcel.write(base64.b64decode(errand.data))

    def _get_piece(self, errand: e.GetPiece) -> e.Piece:
        if not (file := self.parcel(errand.parcel)).exists():
            return e.Piece(data="")
        with file.open("rb") as parcel:
            parcel.seek(errand.offset)
            return e.Piece(data=base64.b64encode(parcel.read(e.PIECE_BYTES)).decode())

    def _command(self, agent: Agent) -> tuple[str, ...]:
        return demo_agent(self._folder).command if agent.is_builtin else agent.command


def _environment(agent: Agent, passed: Mapping[str, str]) -> dict[str, str]:
    return agent.environment(sendable_environment(os.environ) | dict(passed))
