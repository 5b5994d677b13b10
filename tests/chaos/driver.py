"""Plays one plan, as the supervisor's clients and its bad luck. It takes notes, and no more."""

import dataclasses
import os
import random
import shlex
import time
from contextlib import suppress

import trio

from tests.chaos.handover import Handover
from tests.chaos.links import Closed, PipeLink, SocketLink
from tests.chaos.plan import KEPT_RULE, Trouble
from tests.chaos.stage import HERE, Stage, Stuck
from tests.chaos.troubles import Hosts
from tests.chaos.workers import Project

_GOING_AWAY = 1001
_LULL_SECONDS = 0.25
_PROGRESS = ("turn.started", "turn.ended", "tool.updated", "permission.requested")
_SAFE_TO_REPEAT = ("session.get", "session.cancel", "session.update", "permission.respond")


def play(plan, folder):
    stage = Stage(folder, plan.config)
    stage.note("plan", **dataclasses.asdict(plan))
    for name, session in plan.sessions.items():
        if fallback := session["settings"].get("fallback"):
            command = stage.agent_command(name, [*session["traits"], "spare"])
            stage.configure({f"agents.{fallback}.command": command})
    if "sandbox" in plan.features:
        stage.configure({"sandbox.read": [str(HERE)], "sandbox.write": [str(stage.crew)]})
    if any(getattr(gap, "cut", None) for act in plan.acts for gap in act.gaps):
        stage.env["PYTHONPATH"] += f"{os.pathsep}{HERE / 'fuse'}"
    try:
        with stage.bystander():
            trio.run(_play, plan, stage)
    except* Stuck:
        pass
    finally:
        stage.close()


async def _play(plan, stage):
    cursors, hosts = {}, Hosts(stage, plan.machines) if plan.machines else None
    project = Project(stage, plan.target) if plan.workers or "worktrees" in plan.features else None
    for number, act in enumerate(plan.acts):
        stage.begin_act(number)
        if act.false_start:
            delay, how = act.false_start
            await stage.spawn("daemon", plan.grace, plan.flags)
            await trio.sleep(delay)
            stage.strike("backend", {"pid": stage.process.pid}, how)
            await stage.exited()
        async with trio.open_nursery() as nursery:
            performance = Performance(plan, number, stage, cursors, hosts, project, nursery)
            await performance.run()
            nursery.cancel_scope.cancel()
        following = plan.acts[number + 1 :]
        if stage.process.returncode is not None:
            stage.look("exit")
            if performance.orphaned_agentctl and following and not following[0].hasty:
                await stage.until_empty("agentctl to sweep and exit after the backend's death")
                stage.look("swept")
        if hosts:
            hosts.mend()
    if hosts:
        await hosts.until_left()


class Performance:
    """One act. `cursors` outlives it, so each reader goes on where the last boot left it."""

    def __init__(self, plan, number, stage, cursors, hosts, project, nursery):
        self.project = project
        self.plan, self.act, self.number = plan, plan.acts[number], number
        self.stage, self.cursors, self.hosts, self.nursery = stage, cursors, hosts, nursery
        self.random = random.Random(f"{plan.seed}/{number}")
        self.over = trio.Event()
        self.scripts_done = trio.Event()
        self.host_ready = False
        self.runtime_lost = False
        self.progress = 0
        self.hosts_seen = set()
        self.struck = set()
        self.sockets = []

    @property
    def orphaned_agentctl(self):
        return ("backend", "SIGKILL") in self.struck and ("agentctl", "SIGSTOP") not in self.struck

    async def run(self):
        stage = self.stage
        try:
            with stage.expecting("resumable", "the supervisor to boot"):
                await self.connect()
                await self.set_up()
        except Closed:
            stage.give_up("resumable", "the supervisor hung up after its boot")
        self.nursery.start_soon(self.run_scripts)
        if self.hosts and self.act.gaps:  # A machine takes a while to start its first agent.
            with trio.move_on_after(self.random.choice((0, 15, 15, 15, 15))):
                await self.link.until(lambda: len(self.hosts_seen) == len(self.plan.machines))
        for gap in self.act.gaps:
            try:
                await self.await_progress(self.progress + gap.progress)
                await (self.hosts.play(gap) if isinstance(gap, Trouble) else self.cross(gap))
            except Closed:
                stage.give_up("resumable", "the daemon hung up outside a gap")
        for delay, target, how in self.act.signals:
            if delay:
                await trio.sleep(delay)
            with suppress(Closed):
                await self.deal(target, how)
        stops = {how for target, how in self.struck if target == "backend"}
        if stops - {"restart", "SIGSTOP"}:
            await stage.exited()
        with stage.expecting("whole", "the connections to be closed"):
            await self.link.closed.wait()
            self.over.set()
            for link, readers in self.sockets:
                await link.closed.wait()
                if link.close_code == _GOING_AWAY:
                    for reader in readers:
                        self.read_all(reader)
            await self.scripts_done.wait()

    async def connect(self):
        stage = self.stage
        if stage.process is None or stage.process.returncode is not None:
            await stage.spawn(self.act.kind, self.plan.grace, self.plan.flags, self.act.lease)
        if self.act.kind == "host":
            self.link = PipeLink(self.on_notification, stage.process)
            self.nursery.start_soon(self.link.pump)
            await self.link.until(lambda: self.host_ready)
        else:
            self.address = await stage.address()
            self.link = await self.open_socket(self.plan.names)
            await self.link.ask("user.subscribe")
        stage.note("ready")
        stage.look("ready")

    async def cross(self, gap):
        """Afterwards every reader goes on from its cursor, and every script from its step."""
        replaced = self.link.replaced = trio.Event()
        handover = Handover(self.stage, self.plan, gap, self.link, self.address)
        await handover.run()
        self.address = handover.address
        with self.stage.expecting("whole", "the clients to be taken back after a gap"):
            self.over.set()
            for link, _ in self.sockets:
                await link.closed.wait()
            self.over, self.sockets = trio.Event(), []
            link = await self.open_socket(self.plan.names)
            await link.ask("user.subscribe")
            handover.note["after"] = (await link.ask("system.status"))["payload"]
            for name in self.plan.names:
                await self.subscribe(link, name)
            self.link = link
            replaced.set()
            await self.add_readers()

    async def until(self, holds):
        while True:
            link = self.link
            try:
                return await link.until(holds)
            except Closed:
                if link.replaced is None:
                    raise
                await link.replaced.wait()

    async def open_socket(self, readers):
        link = SocketLink(self.on_notification)
        await link.connect(self.nursery, self.address, self.over)
        self.sockets.append((link, readers))
        return link

    async def set_up(self):
        stage = self.stage
        workers = {
            name: {"traits": self.traits_of_worker(name), "settings": settings}
            for name, settings in self.plan.workers.items()
        }
        for name, session in (self.plan.sessions | workers).items():
            if self.number == 0:
                made = await self.link.ask(
                    "session.create",
                    name=name,
                    cwd=str(stage.folder / "work"),
                    command=stage.agent_command(name, session["traits"]),
                    **session["settings"],
                )
                if made["type"] == "error":
                    stage.give_up("true", f"{name} was refused: {made['payload']}")
            await self.subscribe(self.link, name)
        for reader in self.cursors:
            if reader not in self.plan.names and self.number == len(self.plan.acts) - 1:
                await self.subscribe(self.link, reader)
        await self.add_readers()

    def traits_of_worker(self, name):
        return ["worker", *["confined"] * self.plan.workers[name].get("sandbox", 0)]

    async def add_readers(self):
        for index, (session, pause) in enumerate(self.act.readers):
            reader = f"{session}/{self.number}.{index}"
            if self.act.kind == "host":
                await self.subscribe(self.link, reader, pause=pause)
            else:
                link = await self.open_socket([reader])
                await self.subscribe(link, reader)
                link.pause = pause

    async def subscribe(self, link, reader, **more):
        session, after = reader.split("/")[0], self.cursors.setdefault(reader, 0)
        await link.ask(
            "session.subscribe", session_id=session, subscription_id=reader, after=after, **more
        )

    def read_all(self, reader):
        self.stage.note("read_all", reader=reader, seq=self.cursors[reader])

    def on_notification(self, action, payload):
        match action:
            case "session.events":
                self.on_events(payload["subscription_id"], payload["events"])
            case "system.agent_runtime.status_changed" if payload["status"] != "available":
                self.runtime_lost = True
                self.stage.look("outage")
            case "host.ready":
                self.host_ready = True
            case "host.leaving":
                self.stage.note("leaving", landed=payload["at"])
            case "host.result":
                self.stage.note("result", **payload)
            case "host.read_all":
                self.read_all(payload["subscription_id"])

    def on_events(self, reader, events):
        self.stage.note("saw", reader=reader, events=events)
        self.cursors[reader] = events[-1]["seq"]
        if reader in self.plan.workers:
            self.progress += sum(event["type"] in _PROGRESS for event in events)
        for event in events if reader in self.plan.sessions else ():
            self.progress += event["type"] in _PROGRESS
            if event["type"] == "permission.requested":
                self.nursery.start_soon(self.respond, reader, event)
            elif event["type"] == "agent.started" and "host" in event:
                self.hosts_seen.add(event["host"])
                self.stage.look("agent.started")
            elif event["type"] == "agent.stopped":
                self.stage.look("agent.stopped", execution=event["execution_id"])
            elif event["type"] == "check.ended":
                self.stage.look("check.ended", turn=event["turn_id"])

    async def respond(self, session, event):
        answers = {
            "yes": {"option_id": "yes"},
            "no": {"option_id": "no"},
            "keep": {"option_id": "yes", "rule": KEPT_RULE},
            "tell": {"option_id": "no", "message": f"Do not do {event['title']}"},
        }
        if answer := answers.get(event["title"].split()[0]):
            await trio.sleep(self.random.choice((0, 0.03)))
            fields = {"permission_id": event["permission_id"], **answer}
            with suppress(Closed):
                await self.request("permission.respond", session, **fields)

    async def request(self, action, session, **fields):
        """Return the response, or None for a refusal, or for a prompt that fell into a gap."""
        while True:
            link = self.link
            note = self.stage.note("request", action=action, session=session, **fields)
            try:
                frame = await link.ask(action, session_id=session, **fields)
                note |= {"answered": time.time(), frame["type"]: frame["payload"]}
            except Closed:
                if link.replaced is None:
                    raise
            if "response" in note or link.replaced is None:
                return note.get("response")
            await link.replaced.wait()
            note.setdefault("answered", time.time())  # It can have no effect from now on.
            if action not in _SAFE_TO_REPEAT and "request_id" not in fields:
                return None

    async def run_scripts(self):
        async with trio.open_nursery() as scripts:
            for session, script in self.act.scripts.items():
                scripts.start_soon(self.follow, session, script)
        self.scripts_done.set()

    async def follow(self, session, script):
        with suppress(Closed):
            for step in script:
                match step:
                    case ("prompt", fields):
                        await self.prompt(session, fields)
                    case ("twice", fields):
                        async with trio.open_nursery() as both:
                            both.start_soon(self.prompt, session, fields)
                            both.start_soon(self.prompt, session, fields)
                    case ("withdraw", index):
                        info = await self.request("session.get", session)
                        if turns := info and info["open_turns"]:
                            await self.request("turn.withdraw", session, turn_id=turns[index])
                    case ("uncap",):
                        settings = self.plan.sessions[session]["settings"]
                        for cap in {"max_cost", "max_tokens"} & set(settings):
                            await self.request("session.update", session, **{cap: 0})
                    case ("remove", force):
                        if await self.request("session.remove", session, force=force) is not None:
                            self.stage.look("removed", session=session)
                    case ("look",):
                        await self.request("session.get", session)
                    case ("sleep", seconds):
                        await trio.sleep(seconds)
                    case ("cancel",):
                        await self.request("session.cancel", session)
                    case ("resume",):
                        await self.request("session.resume", session, fresh=False)
                    case ("idle",):
                        await self.idle(session)
                    case ("job", text):
                        check = ["check", *self.traits_of_worker(session)]
                        until = f"exec {shlex.join(self.stage.agent_command(session, check))}"
                        await self.request("session.prompt", session, prompt=text, until=until)
                    case ("merge", fields):
                        await self.request("session.start_merge", session, **fields)
                    case ("commit",):
                        await trio.to_thread.run_sync(self.project.commit)
                    case ("review",):
                        if info := await self.request("session.get", session):
                            self.project.review(session, info)
                    case ("last", text):
                        await self.last_prompt(session, text)

    async def prompt(self, session, fields):
        if attempts := fields.get("until"):
            until = self.stage.check_command(session, fields["prompt"], attempts)
            fields = fields | {"until": until}
        with suppress(Closed):
            await self.request("session.prompt", session, **fields)

    async def idle(self, session):
        while (info := await self.request("session.get", session)) and info["state"] == "running":
            await self.until(lambda: self.cursors[session] > info["last_seq"])
            await trio.sleep(0.02)  # Not once for each chunk.
        return info

    async def last_prompt(self, session, text):
        """Do as a user would: resume, afresh if need be, and give up old work in the way."""
        for prompt in (text, f"Once more: {text}"):
            await self.request("session.prompt", session, prompt=prompt, timeout=None)
            info = await self.idle(session)
            if error := info and info["last_agent_error"]:
                fresh = error["code"] == "resume_failed"
                await self.request("session.resume", session, fresh=fresh)
                info = await self.idle(session)
            if not info or info["state"] == "idle":
                return
            await self.request("session.cancel", session)

    async def await_progress(self, steps):
        """Until the agents have done this many things, or have fallen quiet."""
        while (seen := self.progress) < steps:
            with trio.move_on_after(_LULL_SECONDS if seen else 10 * _LULL_SECONDS) as lull:
                await self.link.until(lambda: self.progress > seen)
            if lull.cancelled_caught:
                return

    async def deal(self, target, how):
        stage = self.stage
        self.struck.add((target, how))
        if how == "settle":
            if self.hosts:
                self.hosts.mend()
            with stage.expecting("true", "turns that had to end"):
                await self.scripts_done.wait()
        elif target == "progress":
            await self.await_progress(how)
        elif how == "outage":
            with stage.expecting("true", "the outage to be reported"):
                await self.link.until(lambda: self.runtime_lost)
        elif how.startswith("SIG"):
            victims = stage.victims(target)
            if target == "agent":
                victims = self.random.sample(victims, min(1, len(victims)))
            for victim in victims:
                stage.strike(target.removesuffix("s"), victim, how)
                if (target, how) == ("backend", "SIGSTOP"):
                    await trio.sleep(self.random.uniform(0, 0.6))
                    stage.strike(target, victim, "SIGCONT")
        elif target == "backend":
            signal = stage.note("signal", target=target, how=how)
            with stage.expecting("true", f"an answer to {how}"):
                await self.link.ask("system.restart" if how == "restart" else f"host.{how}")
            if how == "restart":
                signal["landed"] = time.time()
