"""A session as a Python program holds it, alike in process and over a connection."""

import logging
import os
from collections.abc import AsyncIterator, Iterable, Mapping, Sequence
from contextlib import nullcontext
from functools import partial
from pathlib import Path
from typing import Any, Literal, TypeVar

import trio

from kandev_trio.api.callbacks import in_worker_thread
from kandev_trio.api.port import Port
from kandev_trio.api.turn import EventStream, HistoryFeed, Turn, result_of, type_of
from kandev_trio.protocol import codec, outputs
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.events import Event, Failure, PermissionRequested, Usage
from kandev_trio.protocol.info import Output, SessionInfo, TurnInfo, TurnResult
from kandev_trio.protocol.outcome import SessionState
from kandev_trio.protocol.prompts import within_limit
from kandev_trio.protocol.settings import Permissions
from kandev_trio.protocol.values import Json
from kandev_trio.protocol.work import MergeResult, SessionDiff, result_of_merge
from kandev_trio.support.files import read_attachment
from kandev_trio.support.home import StrPath

log = logging.getLogger(__name__)

R = TypeVar("R")


def make_request(cls: type[R], what: str, **fields: Json) -> R:
    """Build a request from a caller's arguments, or raise InvalidRequest naming `what`."""
    return codec.validate(fields, cls, what)


class Session:
    """One conversation with one agent in one folder.

    `Client.create_session`, `Client.session` and `Client.sessions` give you sessions; do not
    construct one. A session is stored, so it outlives its agent's process and the supervisor.

    The properties are kept up to date, and never wait or raise. Once the session has been
    removed they keep the values that this object saw last, and the methods raise `NoSuchSession`.
    The methods also raise `StoreError` if the store fails, and `Unavailable` if the connection to
    the daemon is lost.
    """

    def __init__(self, port: Port, info: SessionInfo) -> None:
        self._port = port
        self._info = info
        self._prompting = trio.StrictFIFOLock()
        """Held until a prompt is stored, so that no later one overtakes it as it is read."""

    @property
    def info(self) -> SessionInfo:
        """All that is known of the session now, as one frozen value."""
        self._info = self._port.latest(self.id) or self._info
        return self._info

    @property
    def id(self) -> str:
        """The session's id, which its events have as `session_id`."""
        return self._info.id

    @property
    def name(self) -> str:
        """The name that it was given, or a generated one. It is unique in its home."""
        return self._info.name

    @property
    def agent(self) -> str:
        """The agent's name, or the program's file name if the session was given a `command`."""
        return self._info.agent

    @property
    def cwd(self) -> str:
        """The absolute path of the folder in which the agent works, inside its worktree if any."""
        return self._info.cwd

    @property
    def state(self) -> SessionState:
        """`running` while a turn is queued or running.

        Otherwise `failed` or `stopped` if that is how its last turns were interrupted, else `idle`.
        """
        return self.info.state

    @property
    def last_agent_error(self) -> Failure | None:
        """Why the session is `failed`, or None in any other state."""
        return self.info.last_agent_error

    @property
    def last_turn(self) -> TurnInfo | None:
        """The latest turn, which may still be open, or None before the first prompt."""
        return self.info.last_turn

    @property
    def pending_permissions(self) -> tuple[PermissionRequested, ...]:
        """The permission requests that wait for an answer, oldest first. See `respond`."""
        return self.info.pending_permissions

    @property
    def last_seq(self) -> int:
        """The `seq` of the latest known event. Pass it to `events` to skip the history."""
        return self.info.last_seq

    @property
    def usage(self) -> Usage:
        """The tokens and cost of all its turns, as far as the agent reports them."""
        return self.info.usage

    async def prompt(
        self,
        text: str,
        *,
        timeout: float | None = None,
        attachments: Iterable[StrPath] = (),
        until: str | None = None,
        max_attempts: int | None = None,
        output: type[Output] | Mapping[str, Any] | None = None,
        interrupt: bool = False,
        request_id: str | None = None,
    ) -> Turn[Output]:
        """Queue a prompt, and return its turn once it is stored.

        Prompts that are begun in order on this object are queued in that order, attachments or not.
        They run one at a time, and start the agent if need be.

        A new prompt drops nothing. Earlier ones that never reached the agent, or whose check has
        not passed, stay in `info.unfinished`: `resume` finishes them, and `cancel` gives them up.
        If this call is cancelled, the prompt may have been queued all the same: see `last_turn`.

        Args:
            text: What to say to the agent, up to 4 MiB.
            timeout: Cancel the turn this many seconds after it has started.
            attachments: Paths of UTF-8 text files and images, which are read at once. With the
                text they may have up to 20 MiB.
            until: A shell command that says whether the work is done. It runs in the session's
                folder once the agent has answered. If it does not exit 0, the turn ends with the
                reason `check_failed`, and a follow-up gives the agent its output.
            max_attempts: How many checks are made before giving up. The default is 3.
            output: A dataclass, attrs class or pydantic model, or a JSON Schema as a dict. The
                agent's last message must be JSON that matches it, and is then the result's
                `output`. This is a check like `until`, made first, with the reason
                `invalid_output`.
            interrupt: End the running turn, and send the text as its follow-up. That chain keeps
                its check, and the queue stays. If no turn is running, this changes nothing.
            request_id: Your own name for this prompt. A repeat, also after a restart, queues
                nothing, and gives that prompt's chain as far as it has been resumed.

        Raises:
            InvalidRequest: An argument is bad, a file cannot be attached, or the queue is full.
            Unavailable: The supervisor is shutting down, or its agent runtime is down.
        """
        if isinstance(attachments, (str, os.PathLike)):
            raise InvalidRequest("attachments must be a list of paths")
        paths = [Path(path) for path in attachments]

        def build(schema: Json) -> r.SendPrompt:
            request = make_request(
                r.SendPrompt,
                "prompt",
                session_id=self.id,
                prompt=text,
                timeout=timeout,
                attachments=codec.to_json(list(within_limit(map(read_attachment, paths)))),
                until=until,
                max_attempts=max_attempts,
                output_schema=schema,
                interrupt=interrupt,
                request_id=request_id,
            )
            if isinstance(output, Mapping) and (warning := outputs.warning_about(output, "output")):
                log.warning("%s", warning)
            return request

        # After the block, `sync` and `aio` give each call a Trio run, and runs can share no lock.
        async with nullcontext() if self._port.is_closed else self._prompting:
            output_type = await type_of(output)
            schema = output_type.schema if output_type else output
            # A file may be slow to read, and the first schema imports a large library.
            may_block = bool(paths) or schema is not None
            request = await in_worker_thread(partial(build, schema)) if may_block else build(schema)
            queued = await self._port.call(request)
        latest = queued.resumed_as or queued.turn
        ending = await self._port.follow_chain(latest)
        return Turn(self._port, queued.turn, latest, ending, output_type, queued.unsent)

    async def run(
        self,
        text: str,
        *,
        timeout: float | None = None,
        attachments: Iterable[StrPath] = (),
        until: str | None = None,
        max_attempts: int | None = None,
        output: type[Output] | Mapping[str, Any] | None = None,
        interrupt: bool = False,
        request_id: str | None = None,
    ) -> TurnResult[Output]:
        """`prompt`, and then `Turn.wait`. Cancelling it leaves the work running; see `cancel`."""
        turn = await self.prompt(
            text,
            timeout=timeout,
            attachments=attachments,
            until=until,
            max_attempts=max_attempts,
            output=output,
            interrupt=interrupt,
            request_id=request_id,
        )
        return await turn.wait()

    async def update(
        self,
        *,
        permissions: Permissions | None = None,
        model: str | None = None,
        mode: str | None = None,
        agent_options: Mapping[str, str] | None = None,
        mcp_servers: Mapping[str, Any] | None = None,
        instructions: str | None = None,
        retry_for: float | Literal[""] | None = None,
        fallback: str | None = None,
        max_cost: float | Literal[""] | None = None,
        max_tokens: int | Literal[""] | None = None,
        max_plan: float | Literal[""] | None = None,
        allow: Sequence[str] | None = None,
        deny: Sequence[str] | None = None,
        auto_merge: bool | None = None,
        squash: bool | None = None,
        protect: Sequence[str] | None = None,
    ) -> None:
        """Change the settings that are not None. `Client.create_session` takes them too.

        An empty string goes back to the default, and a list or mapping replaces the old one. The
        policy, the rules, `retry_for` and the caps hold at once. The others need a new agent
        process, and hold from the next turn.

        Args:
            permissions: The `Policy` for the agent's permission requests: `"ask"` (the default),
                `"reads"`, `"allow"` or `"deny"`.
            model: One of the models that the agent offers. A wrong one fails the next turn.
            mode: One of the modes that the agent offers. A wrong one fails the next turn.
            agent_options: The agent's other options by id, such as `{"effort": "high"}`. A wrong
                id or value fails the next turn.
            mcp_servers: MCP servers for the agent, as the usual `mcpServers` mapping.
            instructions: Text for the agent's system prompt. Where that cannot be added to, it
                goes before each new conversation's first prompt.
            retry_for: For how many seconds to go on unattended: to wait out limits and outages,
                and to help on an agent that stalls, loops or fills its context. For this and the
                caps, 0 means off, and the default is that of `config.toml`.
            fallback: The agent to go on with when a plan is used up. Here `""` means off.
            max_cost: Once the session has cost this much, in the agent's currency, it is stopped.
            max_tokens: The same for its input and output tokens together.
            max_plan: The same for the percentage of its plan's week that the account has used.
            allow: Rules such as `"shell(make test)"` for requests to allow, whatever the policy.
            deny: Rules for requests to deny. They override allow rules and the policy.
            auto_merge: Do `merge(fix=True)` whenever the work is done. It needs a worktree, and a
                check from `until`.
            squash: Have the automatic merge put all the work into one commit.
            protect: Gitignore patterns for files that may not change. If one does, the check fails.

        Raises:
            InvalidRequest: A value is bad, or the agent cannot take its conversation to a new
                process.
            Unavailable: The supervisor is shutting down.
        """
        await self._ask(
            r.UpdateSession,
            "update",
            permissions=permissions,
            model=model,
            mode=mode,
            agent_options=agent_options,
            mcp_servers=mcp_servers,
            instructions=instructions,
            retry_for=retry_for,
            fallback=fallback,
            max_cost=max_cost,
            max_tokens=max_tokens,
            max_plan=max_plan,
            allow=allow,
            deny=deny,
            auto_merge=auto_merge,
            squash=squash,
            protect=protect,
        )

    async def wait(self) -> SessionInfo:
        """Wait until no turn is queued or running, and return how the session stands then."""
        return await self._port.call(r.WaitForSession(session_id=self.id))

    async def report(self) -> r.Report:
        """Return what `kandev-trio show` shows: its turns, changed files and last answer."""
        return await self._port.call(r.ReportSession(session_id=self.id))

    async def cancel(self, *, stop_agent: bool = False) -> None:
        """Cancel the running turn and those queued behind it, and give up unfinished prompts.

        It returns once the cancel is stored, which may be before the agent has stopped work: use
        `Turn.wait` for that. It is no error if nothing is running.

        Args:
            stop_agent: Also end the agent's process, and return when it is gone, so that the
                agent's own tool can open the conversation.

        Raises:
            InvalidRequest: With `stop_agent`, the agent could not load its conversation again.
            Unavailable: The supervisor has gone, so what is unfinished cannot be given up.
        """
        kind = r.StopAgent if stop_agent else r.CancelTurns
        await self._port.call(kind(session_id=self.id))

    async def resume(
        self,
        *,
        fresh: bool = False,
        setup: str | None = None,
        output: type[Output] | Mapping[str, Any] | None = None,
    ) -> list[Turn[Output]]:
        """Continue the turns that a failure or a shutdown interrupted, and all unfinished prompts.

        The agent is asked to go on with the turn that it had begun, and is then sent the prompts
        that never reached it. After a check that failed or was interrupted, it begins with the
        check. A retry that waits for its time starts now.

        Args:
            fresh: Do so in a new conversation, which is given a recap of the old one.
            output: The class that the prompt was given. Only its schema is stored, so without
                this an answer is plain JSON.
            setup: The command to run in place of a setup command that has failed.

        Returns:
            The new turns in order, or an empty list if there is nothing to resume.

        Raises:
            Unavailable: The supervisor is shutting down, or its agent runtime is down.
        """
        port, output_type = self._port, await type_of(output)
        resumed = await self._ask(r.ResumeSession, "resume", fresh=fresh, setup=setup)
        return [
            Turn(port, it, it, await port.follow_chain(it), output_type) for it in resumed.turns
        ]

    async def result(
        self, output: type[Output] | Mapping[str, Any] | None = None
    ) -> TurnResult[Output] | None:
        """Return the stored result of the latest prompt, or None while that is open or if none was.

        It needs no `Turn`, so it also works after a restart. `output` is as for `resume`.
        """
        output_type = await type_of(output)
        ended = (await self._port.call(r.GetResult(session_id=self.id))).ended
        return result_of(ended, output_type) if ended else None

    async def respond(
        self,
        permission_id: str,
        option_id: str | None,
        *,
        message: str | None = None,
        rule: str | None = None,
    ) -> None:
        """Answer one of `pending_permissions`.

        Args:
            permission_id: The request's `permission_id`.
            option_id: The id of one of its `options`, which `PermissionRequested.option` finds
                by kind, or None to cancel the request.
            message: With a denial: interrupt the turn, and give the agent this text next.
            rule: A rule to keep for the session, such as the request's `suggested_rule`. With an
                approval it is an allow rule, and otherwise a deny rule.

        Raises:
            InvalidRequest: The request is not waiting, or does not offer that option.
            Unavailable: The supervisor is shutting down.
        """
        await self._ask(
            r.Respond,
            "respond",
            permission_id=permission_id,
            option_id=option_id,
            message=message,
            rule=rule,
        )

    async def diff(self, *, merged: bool = False) -> SessionDiff:
        """Return what `merge` would change in the target, and change nothing.

        Uncommitted and new files are included, and ignored ones are not.

        Args:
            merged: Return what its last merge has changed. That works once it is archived, too.

        Raises:
            InvalidRequest: The session has no worktree or no such merge, or git cannot read it.
        """
        return await self._ask(r.DiffSession, "diff", merged=merged)

    async def merge(
        self,
        *,
        into: str | None = None,
        squash: bool = False,
        message: str | None = None,
        check: str | bool | None = None,
        fix: bool = False,
        max_attempts: int | None = None,
        expect: str | None = None,
    ) -> MergeResult:
        """Bring the target into its folder, run its check there, and only then move the target.

        The merge is a turn. Cancelling this call leaves it running; see `cancel`.

        Args:
            into: An existing branch, which is the session's target from now on.
            squash: Put all the work into one commit, which keeps none of the session's own.
            message: The message of the commit. The default is the session's title or prompt.
            check: A shell command, which is the session's check from now on. False runs no check,
                and lets protected files change.
            fix: Give a conflict, a hook's refusal or a failed check to the agent, and start over.
            max_attempts: How many fixes it may be asked for. The default is 3.
            expect: The `tree` of a `diff`. Any other result is refused. It does not go with `fix`.

        Raises:
            MergeRefused: The target has not moved. Its `reason` and `paths` say why.
            Unavailable: The supervisor is shutting down. `resume` goes on with the merge.
        """
        queued = await self._ask(
            r.StartMerge,
            "merge",
            into=into,
            squash=squash,
            message=message,
            check=check,
            fix=fix,
            max_attempts=max_attempts,
            expect=expect,
        )
        waiting = r.WaitForTurn(session_id=self.id, turn_id=queued.turn_id, text=False, chain=True)
        return result_of_merge((await self._port.call(waiting)).turn)

    async def archive(self, *, force: bool = False) -> r.Removed:
        """Stop the agent and delete the worktree, but keep the session's record and events.

        It then takes no prompts, a new session may have its name, and `Client.sessions` lists it
        only with `all`. `force`, the result and the errors are those of `remove`.
        """
        return await self._ask(r.ArchiveSession, "archive", force=force)

    async def remove(self, *, force: bool = False) -> r.Removed:
        """Stop the agent, and delete the session, its events and its worktree.

        Args:
            force: Cancel its open turns, and discard unsaved or unmerged work in its worktree.
                Without it, the files that git ignores are kept in the home's trash for seven days.

        Returns:
            What was given up, and what had to be left on the session's machine.

        Raises:
            InvalidRequest: Without `force`, it is running or work would be lost; the message lists
                it. Even with `force`, another session works in its worktree.
            Unavailable: The supervisor is shutting down.
        """
        self._info = self.info  # The port is about to forget it.
        return await self._port.call(r.RemoveSession(session_id=self.id, force=force))

    def events(self, after: int = 0, *, follow: bool = True) -> AsyncIterator[Event]:
        """Iterate over the session's events: first the stored ones, then each as it happens.

        The iteration ends when the supervisor stops. The iterator needs no closing: it is safe to
        `break` out of or to cancel. A slow reader loses nothing, and holds nobody up.

        Args:
            after: Start with the event after this `seq`. With 0 you get the whole history.
            follow: If false, end with the stored events.

        Raises:
            NoSuchSession: The session has been removed.
            Unavailable: The connection to the daemon was lost.
            StoreError: The events cannot be read.
        """
        port, after = self._port, max(after, 0)
        return EventStream(
            port.feed(self.id, after) if follow else HistoryFeed(port, self.id, after)
        )

    async def _ask(self, cls: type[r.Request[R]], method: str, **fields: Json) -> R:
        """Make a request about this session from a method's arguments, and return its answer."""
        return await self._port.call(make_request(cls, method, session_id=self.id, **fields))

    def __repr__(self) -> str:
        return f"<Session {self.name!r} {self.state}>"
