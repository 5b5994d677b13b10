"""One ACP conversation: prompts, their answers, and permission requests. It does no I/O."""

import secrets
from collections.abc import Callable
from datetime import tzinfo
from typing import NamedTuple

import trio

from kandev_trio.acp.rpc import INVALID_PARAMS, METHOD_NOT_FOUND, REQUEST_CANCELLED, Rpc
from kandev_trio.acp.untrusted import at, objects_at, text_at
from kandev_trio.agentctl import metering, quirks
from kandev_trio.agentctl.faults import fault_from_error, with_reset_time
from kandev_trio.agentctl.handshake import Handshake
from kandev_trio.agentctl.tool_calls import ToolCall
from kandev_trio.agentctl.tool_payloads import request_payload
from kandev_trio.agentctl.updates import Normaliser
from kandev_trio.agents.presets import recognise
from kandev_trio.protocol import codec, link
from kandev_trio.protocol.agent import Agent
from kandev_trio.protocol.answer import repeats_error
from kandev_trio.protocol.events import AgentNotice, Event, PermissionOption, PermissionRequested
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.masking import MASK, mask, mcp_secrets, secrets_in
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.prompts import Attachment
from kandev_trio.protocol.values import Json, evolve

_MESSAGE_CHARACTERS = 4000


class _OpenRequest(NamedTuple):
    """A permission request that the agent is waiting on."""

    request_id: Json
    options: tuple[PermissionOption, ...]
    call: ToolCall


class Conversation:
    """Speaks ACP with one agent. Its lines come in by `receive`, and ours go out by `write`.

    Lines are handled synchronously, so `emit` gets reports in the order in which the agent wrote.
    Each prompt gets at most one `Answered`, and its tool calls have all ended by then.
    """

    def __init__(
        self,
        start: link.Start,
        zone: tzinfo,
        write: Callable[[bytes], None],
        emit: Callable[[Event | link.Message], None],
    ) -> None:
        self._emit = emit
        self._zone = zone
        self._cwd = start.cwd
        self._env = start.env
        self._has_budget = bool(start.cost_left)
        self._servers = frozenset(start.mcp_servers)
        self._secrets = secrets_in(start.env, start.mcp_servers.values())
        self._never_shown = [codec.encode(text)[1:-1] for text in mcp_secrets(start.mcp_servers)]
        self.rpc = Rpc(write, self._on_notification, self._on_request)
        self.updates = Normaliser(emit, self.mask)
        self.handshake = Handshake(self.rpc, start, zone, self.updates)
        self._login: tuple[bool | None, str | None] = (None, None)
        self._open_requests: dict[str, _OpenRequest] = {}
        self._cancel: link.Cancel | None = None
        self._held_answer: link.Answered | None = None
        self.in_turn = False

    @property
    def should_be_working(self) -> bool:
        """Whether silence would be a stall: not while a person is asked, nor after a cancel."""
        return self.in_turn and not self._open_requests and not self._cancel

    @property
    def login_report_is_due(self) -> bool:
        return self.handshake.will_report_login and self._login[0] is None

    @property
    def _agent(self) -> Agent:
        return recognise(self.handshake.abilities.name)

    @property
    def _session_params(self) -> Json:
        return {"sessionId": self.handshake.conversation_id}

    def receive(self, line: bytes) -> bool:
        """Handle one line of the agent's stdout. Return whether it was a message."""
        for secret in self._never_shown:
            line = line.replace(secret, MASK.encode())
        return self.rpc.receive(line)

    def mask(self, text: str) -> str:
        return mask(text, self._secrets)

    def masked(self, fault: Fault) -> Fault:
        return evolve(fault, message=self.mask(fault.message)[:_MESSAGE_CHARACTERS])

    def ready(self, pid: int) -> link.Ready:
        handshake, (logged_in, account) = self.handshake, self._login
        if not logged_in and (key := quirks.unreported_login(handshake.abilities.name, self._env)):
            logged_in, account = True, key
        abilities = evolve(handshake.abilities, logged_in=logged_in, account=account)
        return link.Ready(pid=pid, conversation_id=handshake.conversation_id, abilities=abilities)

    def prompt(self, prompt: link.Prompt) -> None:
        self.in_turn = True
        self._cancel = None
        self.updates.begin_turn()
        if warning := self.handshake.warning:
            self._emit(AgentNotice(code="may_not_ask", message=self.mask(warning)))
        while self.handshake.servers_left_out:
            self._emit(
                AgentNotice(code="mcp_config", message=self.handshake.servers_left_out.pop())
            )
        abilities = self.handshake.abilities
        embed = "embedded-text" in abilities.capabilities and not (
            self._agent.drops_images_beside_resources
            and any(each.is_image for each in prompt.attachments)
        )
        blocks = [{"type": "text", "text": prompt.text}]
        blocks += [_block(each, embed=embed) for each in prompt.attachments]
        params = {**self._session_params, "prompt": blocks}
        if prompt.cause:
            params["_meta"] = {"kandev-trio": {"cause": prompt.cause}}
        self.rpc.request("session/prompt", params, self._on_answer)

    def cancel(self, cancel: link.Cancel) -> None:
        """Ask the agent to end its turn. A second cancel may only change what is waited for."""
        if self.in_turn:
            if self._cancel is None:
                self.rpc.notify("session/cancel", self._session_params)
                self.updates.tools.interrupt_commands()
            self._cancel = cancel
            self._release_answer()

    def permit(self, permit: link.Permit) -> None:
        """Answer a permission request, unless it has been answered already."""
        if asked := self._open_requests.pop(permit.permission_id, None):
            call = asked.call
            # As `answers.allows`, whose imports would slow every start of agentctl.
            allowing = [each.option_id for each in asked.options if each.kind.startswith("allow")]
            call.refused = permit.option_id not in allowing
            is_about_plan = call.plan or (call.kind == "other" and quirks.plan_file(call.title))
            if is_about_plan and not call.refused and self._agent.names_mode_in_text:
                self.updates.modes_expected = self.handshake.abilities.modes
            outcome = {"outcome": "cancelled"}
            if permit.option_id is not None:
                outcome = {"outcome": "selected", "optionId": permit.option_id}
            self.rpc.respond(asked.request_id, {"outcome": outcome})
            self._release_answer()

    async def close(self) -> None:
        """Send `session/close` if the agent knows it, and wait for the answer."""
        if self.handshake.conversation_id and "close" in self.handshake.abilities.capabilities:
            answered = trio.Event()
            self.rpc.request("session/close", self._session_params, lambda _: answered.set())
            await answered.wait()

    def _on_answer(self, response: Json) -> None:
        if tokens := metering.in_answer(at(response, "result"), self._agent):
            self._emit(tokens)
        self._held_answer = self._read_answer(response)
        self._release_answer()

    def _read_answer(self, response: Json) -> link.Answered:
        stop_reason = text_at(response, "result", "stopReason")
        if at(response, "error", "code") == REQUEST_CANCELLED:
            return link.Answered(stop_reason="cancelled")
        if self._has_budget and quirks.is_budget_used_up(at(response, "error")):
            return link.Answered(is_over_budget=True)
        if fault := self._fault_in(response, stop_reason):
            return link.Answered(fault=self.masked(fault), empty=self._only_said(fault))
        empty = stop_reason == Reason.END_TURN and not (self.updates.did_something or self._cancel)
        if empty:
            self._emit(AgentNotice(code="empty_answer", message="the agent's answer was empty"))
        return link.Answered(stop_reason=stop_reason, empty=empty)

    def _only_said(self, fault: Fault) -> bool:
        """Whether the turn held nothing but this error, which some agents also send as text."""
        if self.updates.did_work:
            return False
        words, last = self.updates.first_words.strip(), self.updates.last_words.strip()
        if not words:
            return True
        if words != last:  # Several chunks: nothing but the very same text will do.
            return words == fault.message
        return repeats_error(words, fault.message, explains_login=self._explains_login(fault))

    def _explains_login(self, fault: Fault) -> bool:
        return fault.auth_required and self._agent.explains_auth_in_text

    def _fault_in(self, response: Json, stop_reason: str | None) -> Fault | None:
        """Find the failure in a prompt's response, even one that is disguised as `end_turn`."""
        if (error := response.get("error")) is not None:
            abilities = self.handshake.abilities
            # With a null id, the agent could not read what we sent.
            stage = Stage.PROTOCOL if response["id"] is None else Stage.PROMPT
            fault = fault_from_error(error, stage, abilities.auth_methods)
            if self._explains_login(fault) and (why := self.updates.last_words.strip()):
                fault = evolve(fault, message=f"{fault.message}: {why}")
            return with_reset_time(fault, self._zone, error, self.updates.rejected_limit)
        if not stop_reason:
            return Fault(stage=Stage.PROTOCOL, message="the agent's answer has no stopReason")
        if (text := self.updates.disguised_error) is not None and stop_reason == Reason.END_TURN:
            message = (text or self.updates.last_words).strip()
            message = message or "the agent reported an error, and no details"
            fault = Fault(stage=Stage.PROMPT, message=message, from_provider=True)
            return with_reset_time(fault, self._zone)
        return None

    def _release_answer(self) -> None:
        """Report the agent's answer, which ends the turn, unless it has to be held back.

        Codex answers a cancel at once and lets its command run on. The turn is not over until that
        command is.
        """
        if self._held_answer is None:
            return
        if self._cancel and self._cancel.await_commands and self.updates.tools.command_running:
            return
        self.updates.tools.close_all()
        self._emit(self._held_answer)
        self._held_answer = None
        self.in_turn = False

    def _on_notification(self, method: str, params: Json) -> None:
        if method == "session/update":
            self.updates.receive(params, self.handshake.conversation_id)
            if self._held_answer:
                self._release_answer()
        elif method == quirks.AUTH_STATUS_METHOD:
            self._login = quirks.login(params)
        elif method == "$/cancel_request":
            for permission_id, asked in self._open_requests.items():
                if asked.request_id == at(params, "requestId"):
                    self._emit(link.Withdrawn(permission_id=permission_id))

    def _on_request(self, request_id: Json, method: str, params: Json) -> None:
        if method != "session/request_permission":
            self.rpc.refuse(request_id, METHOD_NOT_FOUND, "Method not found")
            return
        options = tuple(
            PermissionOption(
                option_id=option_id,
                name=text_at(option, "name") or option_id,
                kind=text_at(option, "kind") or "",
            )
            for option in objects_at(params, "options")
            if (option_id := text_at(option, "optionId")) is not None
        )
        tool = at(params, "toolCall")
        if not options or type(tool) is not dict:
            self.rpc.refuse(request_id, INVALID_PARAMS, "A toolCall and options are required")
            return
        permission_id = f"p_{secrets.token_hex(4)}"
        self.updates.begin_call()
        call, reads = self.updates.tools.ask(text_at(tool, "toolCallId") or permission_id, tool)
        works_in = tuple(folder for folder in call.command_folders if folder != self._cwd)
        request = PermissionRequested(
            permission_id=permission_id,
            tool_call_id=call.id,
            title=text_at(tool, "title") or call.title,
            options=options,
            payload=request_payload(call, options),
            paths=tuple(dict.fromkeys((*call.paths, *works_in))),
        )
        self._open_requests[permission_id] = _OpenRequest(request_id, options, call)
        server = quirks.mcp_server_asked_about(params, call.raw_input)
        if self._agent.name == "opencode":
            server = quirks.mcp_server_in_title(tool, self._servers)
        asked = link.Asked(
            request=request,
            reads_only=reads,
            works_in=works_in,
            runs_command=call.kind == "execute" and not server,
            mcp_server=server if server in self._servers else None,
        )
        self._emit(asked)


def _block(attachment: Attachment, *, embed: bool) -> Json:
    """Make the ACP content block for an attachment."""
    if attachment.is_image:
        return {"type": "image", "mimeType": attachment.media_type, "data": attachment.data}
    if not embed:
        return {"type": "text", "text": f"Contents of {attachment.uri}:\n\n{attachment.data}"}
    resource = {"uri": attachment.uri, "mimeType": attachment.media_type, "text": attachment.data}
    return {"type": "resource", "resource": resource}
