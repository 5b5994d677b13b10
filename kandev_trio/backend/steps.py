"""The I/O of a session's task. `session.next_step` says what is next, and this does it."""

import logging
from math import inf

import trio

from kandev_trio.backend import listeners, sandboxes
from kandev_trio.backend.boot import Boot
from kandev_trio.backend.digest import read_digest
from kandev_trio.backend.folders import folder_of
from kandev_trio.backend.live_session import LiveSession
from kandev_trio.backend.merges import Merger, cannot_check
from kandev_trio.permissions import policy
from kandev_trio.protocol import link
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.errors import InvalidRequest, SandboxUnavailable
from kandev_trio.protocol.link import Fault, FaultError, Stage
from kandev_trio.protocol.records import Placement, Retry, TurnRecord
from kandev_trio.protocol.values import evolve
from kandev_trio.runtime.execution import Execution
from kandev_trio.runtime.runtime import AgentRuntime, LinkDown
from kandev_trio.session import caps, chains, transitions
from kandev_trio.session import next_step as steps
from kandev_trio.session.state import SettingUp

log = logging.getLogger(__name__)

_LOOK_SECONDS = 1.0
_CATCH_UP_SECONDS = 1.0
# Each try begins anew, so on a link that cannot carry the repository none would ever end.
_MOST_BROKEN_LINKS = 4


class Steps:
    """Only the session's task uses it, so only that task ever begins a turn or starts a process."""

    def __init__(self, boot: Boot, session: LiveSession) -> None:
        self.location = boot.location_of(session.state.record)
        self.merger = Merger(boot, session)
        self._boot = boot
        self._session = session
        self._runtime: AgentRuntime | None = None
        """Where the active turn has been prepared to run."""
        self._broken_links = 0

    async def take_next(self) -> None:
        """Do one step, or wait until there may be one."""
        session, store = self._session, self._boot.store
        if self._must_catch_up() or store.has_backlog:
            # Nothing is decided on old news. A deadline may have been met in what is still to come.
            await session.changes.until(lambda: not self._must_catch_up())
            await store.caught_up()
        elif self._boot.shutdown.begun:
            await trio.sleep_forever()  # The flag is set, so the scope's cancel is on its way.
        else:
            try:
                await self._take(steps.next_step(session.state, self._conditions()))
            except FaultError as failure:
                if session.state.is_merging:
                    await self.merger.refuse(cannot_check(failure.fault.message))
                elif session.state.active:
                    session.apply(transitions.fail_turn, failure.fault)

    async def contain(self, bug: Exception) -> None:
        """Fail the session's turn for a bug of ours, and sweep its process."""
        session, fault = self._session, link.internal_fault(bug)
        log.error("internal error in a session", exc_info=bug, extra=session.log_fields())
        doomed = session.state.queue[0].id if session.state.queue else None
        if execution := session.command or session.execution:
            execution.abort(fault)
            await execution.gone.wait()
        if session.state.open_turn(doomed):  # It did not depend on that process.
            session.apply(transitions.fail_turn, fault)
        await trio.lowlevel.checkpoint()

    def _must_catch_up(self) -> bool:
        """A merge does not wait for an idle agent whose machine is out of reach."""
        session = self._session
        if session.state.is_merge_next and not session.command:
            return session.is_catching_up
        return session.is_behind

    def _conditions(self) -> steps.Conditions:
        is_lost = self.location.is_lost  # Then a process is still started, and fails at once.
        return steps.Conditions(
            is_due=self._seconds_until_due() <= 0 and not self._session.is_behind,
            runtime_is_lost=is_lost,
            may_begin=not (self._session.waiting or self._session.command),
            is_prepared=self._runtime is not None and (self._runtime.is_usable or is_lost),
        )

    async def _take(self, step: steps.Step) -> None:
        session = self._session
        match step:
            case steps.Apply(transition):
                session.apply(transition)
            case steps.AwaitRetry(retry):
                await self._await_retry(retry)
            case steps.BeginTurn(turn):
                self._runtime, self._broken_links = None, 0
                session.apply(transitions.begin_turn, session.repository.prompt_of(turn))
            case steps.Prepare():
                await self._prepare()
            case steps.Guard():
                await self._guard()
            case steps.AdvanceMerge():
                self._runtime = None  # The files change, so a private copy must get them again.
                await self.merger.take_step()
            case steps.FinishMerge():
                await self.merger.finish()
            case steps.RunCommand(command) if session.state.is_merging:
                assert self._runtime is not None
                if await self.merger.may_check(self._runtime):
                    self._run_command(command)
            case steps.RunCommand(command):
                self._run_command(command)
            case steps.StartAgent():
                self._start_agent()
            case steps.GivePrompt():
                await self._send_prompt(step)
            case steps.MeetDeadline():
                await self._meet_deadline()
            case steps.JudgeOutput(turn):
                await self._judge_output(turn)
            case steps.Wait():
                await self._wait()

    async def _await_retry(self, retry: Retry) -> None:
        seconds = retry.at - self._boot.options.wall_clock()
        if seconds <= 0:
            self._session.apply(transitions.let_retry_go)
        else:  # Look often: Trio's clock stands still while a laptop sleeps.
            await self._wait(at_most=min(seconds, _LOOK_SECONDS))

    async def _send_prompt(self, step: steps.GivePrompt) -> None:
        session = self._session
        history = (await read_digest(self._boot, session)).history if step.needs_recap else None
        if step.is_retry:
            await self._boot.sessions.pacer.wait_for_turn(session.state.record.account)
        is_still_next = steps.next_step(session.state, self._conditions()) == step
        if is_still_next and not self._boot.shutdown.begun:
            session.apply(transitions.send_prompt, history)

    async def _meet_deadline(self) -> None:
        """If this process was held up, an answer that was in time may still lie unread."""
        session = self._session
        with trio.move_on_after(_CATCH_UP_SECONDS):
            for execution in session.executions:
                await execution.catch_up()
        if not (session.is_behind or self._boot.shutdown.begun):
            session.apply(transitions.time_passed)

    async def _prepare(self) -> None:
        """It is part of the turn, so a cancel ends it, and a failure can be retried."""
        session, location = self._session, self.location
        agent_runtime = session.execution.runtime if session.execution else None
        is_at_work = agent_runtime is not None and session.state.queue[0].started
        is_at_work = is_at_work and not session.state.is_merging  # That has changed the files.
        if session.state.is_merging and agent_runtime and not agent_runtime.is_linked:
            raise FaultError(link.unreachable(location.name, "the link is down"))
        try:
            last_id = session.state.record.last_runtime
            async with self.merger.until_cancelled() as waiting:
                runtime = await location.connect(agent_runtime, last_id, session.set_waiting_reason)
            if waiting.cancelled_caught:
                return
            if runtime.id != last_id or session.state.record.left_working:
                session.apply(transitions.connected, runtime.id)
            if not is_at_work:
                await folder_of(self._boot, session).prepare(runtime)
            if session.state.active and session.state.queue[0].chain.late_answer:
                await folder_of(self._boot, session).bring_back_result(runtime)
        except LinkDown:
            self._broken_links += 1
            if self._broken_links >= _MOST_BROKEN_LINKS:
                raise FaultError(
                    link.unreachable(location.name, "the link keeps breaking")
                ) from None
        except SandboxUnavailable as error:
            raise FaultError(Fault(stage=Stage.SANDBOX, message=str(error))) from None
        except InvalidRequest as error:
            message = f"on the machine {location.name}: {error}"
            raise FaultError(Fault(stage=Stage.START, message=message)) from None
        else:
            self._runtime, self._broken_links = runtime, 0
            if session.state.active:
                session.apply(transitions.prepared)

    def _start_agent(self) -> None:
        session, record = self._session, self._session.state.record
        settings = record.settings
        agent, execution, placement = self._new_execution()
        env, timeout = self._boot.environment_of(session), self._boot.options.config.start_timeout
        order = evolve(
            execution.start_order(agent, record.works_in, env, timeout),
            conversation_id=record.conversation.id,
            model=settings.model,
            mode=settings.mode,
            agent_options=settings.agent_options,
            instructions=settings.instructions,
            cost_left=caps.cost_left(record, self._boot.options.config),
            mcp_servers={**settings.mcp_servers, **session.tool_servers},
            skips_unusable_servers=record.created_by == "acp",
            landmarks=policy.landmarks(record, self._boot.options.config),
        )
        if settings.sandbox:
            box = sandboxes.sandbox_of(self._boot, session)
            box = sandboxes.for_agent(self._boot, box, session.tool_servers)
            agent = box.agent
            order = evolve(order, sandbox=box, command=agent.command)
        execution.send(order)
        has_tools = bool(session.tool_servers)
        session.apply(
            transitions.agent_starting, execution.id, agent, placement, has_tools=has_tools
        )
        listeners.listen_to_agent(self._boot, session, execution)
        self._boot.start_execution(execution)

    def _run_command(self, command: str) -> None:
        """It gets the agent's environment, but is an execution of its own, with its own tag."""
        session = self._session
        agent, execution, placement = self._new_execution()
        env = session.merge_environment if session.state.is_merging else None
        order = link.Run(
            command=command,
            cwd=session.state.record.works_in,
            env=execution.runtime.transport.environment(
                agent, env or self._boot.environment_of(session)
            ),
            agent=agent,
            tag=execution.tag,
            timeout=self._boot.options.config.check_timeout,
        )
        if session.state.record.settings.sandbox:
            # Later, a setup command would run what the agent has written.
            is_open = isinstance(session.state.phase, SettingUp)
            is_open = is_open and not session.state.record.was_prompted
            box = sandboxes.sandbox_of(self._boot, session, env)
            order = evolve(order, env={}, sandbox=evolve(box, reaches_any_public_host=is_open))
        execution.send(order)
        session.apply(transitions.command_starting, execution.id, placement)
        listeners.listen_to_command(self._boot, session, execution)
        self._boot.start_execution(execution)

    def _new_execution(self) -> tuple[Agent, Execution, Placement]:
        session, runtime = self._session, self._runtime
        assert runtime is not None
        try:
            agent = self._boot.config_file.agent_of(session.state.record)
        except InvalidRequest as unknown:
            raise FaultError(Fault(stage=Stage.SPAWN, message=str(unknown))) from None
        has_own = self._boot.environment_of(session) is not None
        placement = runtime.transport.placement(has_client_environment=has_own)
        return agent, self._boot.new_execution(runtime, session.id), placement

    async def _guard(self) -> None:
        assert self._runtime is not None
        try:
            paths = await folder_of(self._boot, self._session).breaches(self._runtime)
            problem = chains.breach(paths) if paths else None
        except InvalidRequest as error:  # The agent may have broken its repository.
            problem = f"the protected files cannot be compared: {error}"
        self._session.apply(transitions.guarded, problem)

    async def _judge_output(self, turn: TurnRecord) -> None:
        session, options = self._session, self._boot.options
        journal, tag = session.repository.journal, f"{options.home.tag}/judge/{turn.id}"
        with trio.move_on_after(max(0, self._seconds_until_due())):
            said = await journal.said_in(turn, journal.last_seq)
            problem = await options.judge(said.last_message, turn.chain.goal.output, tag)
            session.apply(transitions.output_judged, problem)

    async def _wait(self, at_most: float = inf) -> None:
        with trio.move_on_after(max(0, min(at_most, self._seconds_until_due()))):
            await self._session.changes.wait()

    def _seconds_until_due(self) -> float:
        options, clock = self._boot.options, self._boot.store.clock()
        return self._session.state.seconds_until_due(
            options.config, clock=clock, wall=options.wall_clock()
        )
