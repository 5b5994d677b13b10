"""Makes an agent ready: initialize, log in, open or load a conversation, and apply settings."""

from datetime import tzinfo
from typing import NamedTuple

import trio

from kandev_trio.acp.rpc import Message, Rpc
from kandev_trio.acp.untrusted import at, count_at, first_text, objects_at, text_at, texts_of
from kandev_trio.agentctl import quirks
from kandev_trio.agentctl.faults import StartFailed, fault_from_error, with_reset_time
from kandev_trio.agentctl.updates import Normaliser, option_id_of
from kandev_trio.agents.presets import recognise
from kandev_trio.protocol.link import Abilities, Fault, Stage, Start
from kandev_trio.protocol.mcp import McpServer
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.version import VERSION

_PROTOCOL_VERSION = 1

_CAPABILITIES = {
    "load": ("loadSession",),
    "resume": ("sessionCapabilities", "resume"),
    "close": ("sessionCapabilities", "close"),
    "system-prompt": ("sessionCapabilities", "systemPrompt"),
    "images": ("promptCapabilities", "image"),
    "embedded-text": ("promptCapabilities", "embeddedContext"),
    "mcp-http": ("mcpCapabilities", "http"),
    "mcp-sse": ("mcpCapabilities", "sse"),
}


# What an agent offers. An `offer` is any answer of its that lists models, modes or options.


class _Choice(NamedTuple):
    """A setting that the agent offers: its possible values, and the request that picks one."""

    values: tuple[str, ...]
    method: str
    value_key: str
    params: dict[str, Json]


def _config_option(option_id: str, values: tuple[str, ...] = ()) -> _Choice:
    """Describe one of ACP's config options."""
    return _Choice(_distinct(values), "session/set_config_option", "value", {"configId": option_id})


def _config_options(offer: Json) -> dict[str, _Choice]:
    """Return the config options by id."""
    found = {}
    for each in objects_at(offer, "configOptions"):
        choices = objects_at(each, "options")
        choices += [choice for group in choices for choice in objects_at(group, "options")]
        values = texts_of(choices, "value") + texts_of([each], "currentValue")
        if option_id := text_at(each, "id"):
            found[option_id] = _config_option(option_id, values)
    return found


def _other_options(offer: Json) -> dict[str, _Choice]:
    """Return the config options that are neither the model nor the mode."""
    apart = (option_id_of(offer, "model"), option_id_of(offer, "mode"))
    return {name: choice for name, choice in _config_options(offer).items() if name not in apart}


def _models(offer: Json) -> _Choice:
    """Gemini has only `session/set_model`, which config options replaced before it was stable."""
    values = texts_of(objects_at(offer, "models", "availableModels"), "modelId")
    values += texts_of([at(offer, "models")], "currentModelId")
    older = _Choice(_distinct(values), "session/set_model", "modelId", {})
    usual = _config_options(offer).get(option_id_of(offer, "model"))
    return usual or (older if values else _config_option("model"))


def _modes(offer: Json) -> _Choice:
    """Return the agent's list of modes, or else its config option for them."""
    values = texts_of(objects_at(offer, "modes", "availableModes"), "id")
    listed = _Choice(values, "session/set_mode", "modeId", {})
    return listed if values else _config_options(offer).get(option_id_of(offer, "mode"), listed)


def _distinct(values: tuple[str, ...]) -> tuple[str, ...]:
    return tuple(dict.fromkeys(values))


# The handshake itself.


class Handshake:
    """The ACP handshake with one agent. Its attributes hold what has been learned so far."""

    def __init__(self, rpc: Rpc, start: Start, zone: tzinfo, updates: Normaliser) -> None:
        self._rpc = rpc
        self._start = start
        self._zone = zone
        self._updates = updates
        self._respond, self._responses = trio.open_memory_channel[Message](1)
        self._offer: Json = None
        """The agent's latest answer that lists its settings."""
        self.step = "initialize"
        """The request that was sent last."""
        self.abilities = Abilities()
        self.conversation_id = ""
        self.will_report_login = False
        self.warning: str | None = None
        """Why the agent may act without asking, if it may."""
        self.servers_left_out: list[str] = []
        """A notice for each MCP server that the agent cannot use."""

    @property
    def stage(self) -> Stage:
        """The stage to blame if the agent dies or times out in the current step."""
        return Stage.LOAD if self.step in ("session/load", "session/resume") else Stage.START

    async def run(self) -> None:
        """Make the agent ready for its first prompt, or raise StartFailed.

        Raises EndOfChannel if `hang_up` comes before a response.
        """
        await self._initialize()
        self.warning = quirks.why_it_may_not_ask(self.abilities.name, self._start.env)
        self._offer = await self._open_conversation()
        await self._apply_settings()

    def hang_up(self) -> None:
        """Note that no more lines will come from the agent."""
        self._respond.close()

    async def _apply_settings(self) -> None:
        models, modes = _models(self._offer), _modes(self._offer)
        others = {name: each.values for name, each in _other_options(self._offer).items()}
        self.abilities = evolve(
            self.abilities, models=models.values, modes=modes.values, agent_options=others
        )
        options = {name: text for name, text in self._start.agent_options.items() if text}
        model = self._pop_setting("model", self._start.model, options)
        mode = self._pop_setting("mode", self._start.mode, options)
        # In this order, because a change of model can reset the mode and change the options.
        if model:
            await self._choose("model", models, model)
        for name, text in options.items():
            await self._choose(name, self._option(name), text)
        if mode:
            await self._choose("mode", modes, mode)
        elif asking := self._start.asking_mode or recognise(self.abilities.name).asking_mode:
            try:
                await self._set(modes, asking)
            except StartFailed as refusal:
                self.warning = (
                    f"the agent refused mode {asking!r}, so it may act without asking: "
                    f"{refusal.fault.message}"
                )

    def _pop_setting(self, what: str, chosen: str | None, options: dict[str, str]) -> str | None:
        """Return the model or the mode that is wanted, and take it out of `options`.

        To most agents those two are config options as well, so the user may have given them as
        such.
        """
        name = option_id_of(self._offer, what)
        as_option = options.pop(name, None)
        if chosen and as_option:  # Even if they agree: only one might follow the agent's changes.
            raise StartFailed.at(
                Stage.SETTINGS,
                f"the {what} is set twice, by --{what} {chosen} and by --agent-option "
                f"{name}={as_option}; drop the option with --agent-option {name}=",
            )
        return chosen or as_option

    async def _initialize(self) -> None:
        hello = {
            "protocolVersion": _PROTOCOL_VERSION,
            # Without this, agents send their warnings as the text of an answer.
            "clientCapabilities": {"session": {"notices": {}}},
            "clientInfo": {"name": "kandev-trio", "version": VERSION},
        }
        answer = await self._call(Stage.START, "initialize", hello)
        if (version := count_at(answer, "protocolVersion")) != _PROTOCOL_VERSION:
            raise StartFailed.at(
                Stage.PROTOCOL, f"the agent offers ACP protocol version {version}; we speak 1"
            )
        self.abilities = Abilities(
            name=text_at(answer, "agentInfo", "name"),
            version=text_at(answer, "agentInfo", "version"),
            capabilities=tuple(
                name
                for name, path in _CAPABILITIES.items()
                if at(answer, "agentCapabilities", *path) not in (None, False)
            ),
            auth_methods=tuple(map(_describe_login, objects_at(answer, "authMethods"))),
        )
        self.will_report_login = quirks.will_report_login(at(answer, "agentCapabilities"))
        if method := self._start.auth_method:
            await self._authenticate(method, texts_of(objects_at(answer, "authMethods"), "id"))

    async def _authenticate(self, method: str, offered: tuple[str, ...]) -> None:
        if method not in offered:
            known = ", ".join(offered) or "none"
            message = f"the agent has no auth_method {method!r}; it offers {known}"
            raise StartFailed(Fault(stage=Stage.START, message=message, auth_required=True))
        await self._call(Stage.START, "authenticate", {"methodId": method})

    async def _open_conversation(self) -> Json:
        servers = [
            _for_acp(*each) for each in self._start.mcp_servers.items() if self._can_use(*each)
        ]
        params: Json = {"cwd": self._start.cwd, "mcpServers": servers}
        if self._start.instructions and "system-prompt" in self.abilities.capabilities:
            content = [{"type": "text", "text": self._start.instructions}]
            params["systemPrompt"] = {"mode": "append", "content": content}
        if self._start.cost_left and recognise(self.abilities.name).takes_budget:
            params["_meta"] = {"claudeCode": {"options": {"maxBudgetUsd": self._start.cost_left}}}
        if earlier := self._start.conversation_id:
            if not self.abilities.can_continue:
                raise StartFailed.at(
                    Stage.LOAD, "the agent offers no way to load an earlier conversation"
                )
            self._updates.replaying = True
            method = "session/resume" if "resume" in self.abilities.capabilities else "session/load"
            conversation = await self._call(Stage.LOAD, method, {**params, "sessionId": earlier})
            self.conversation_id = earlier
            return conversation
        conversation = await self._call(Stage.START, "session/new", params)
        if not (new := text_at(conversation, "sessionId")):
            message = "the agent's answer to session/new has no sessionId"
            raise StartFailed.at(Stage.PROTOCOL, message)
        self.conversation_id = new
        return conversation

    def _can_use(self, name: str, server: McpServer) -> bool:
        """Raises StartFailed for a server that the agent cannot use, and may not do without."""
        if server.type == "stdio" or f"mcp-{server.type}" in self.abilities.capabilities:
            return True
        problem = f"the agent cannot use {name!r}, an {server.type} MCP server"
        if not self._start.skips_unusable_servers:
            raise StartFailed.at(Stage.SETTINGS, problem)
        self.servers_left_out.append(f"{problem}, and works without it")
        return False

    def _option(self, name: str) -> _Choice:
        offered = _other_options(self._offer)
        unlisted = self._start.conversation_id and at(self._offer, "configOptions") is None
        if name not in offered and not unlisted:
            raise StartFailed.at(
                Stage.SETTINGS,
                f"the agent has no option {name!r} (an empty value drops it); "
                f"it offers {', '.join(offered) or 'none'}",
            )
        return offered.get(name) or _config_option(name)

    async def _choose(self, what: str, choice: _Choice, wanted: str) -> None:
        # The answer to a load need not list the choices again. Then the agent must judge.
        unlisted = self._start.conversation_id and not choice.values
        if wanted not in choice.values and not unlisted:
            offered = ", ".join(choice.values) or "no choice"
            raise StartFailed.at(
                Stage.SETTINGS, f"the agent has no {what} {wanted!r}; it offers {offered}"
            )
        await self._set(choice, wanted)

    async def _set(self, choice: _Choice, wanted: str) -> None:
        self._updates.acknowledging = True
        params = {"sessionId": self.conversation_id, **choice.params, choice.value_key: wanted}
        answer = await self._call(Stage.SETTINGS, choice.method, params)
        if objects_at(answer, "configOptions"):
            self._offer = answer

    async def _call(self, stage: Stage, method: str, params: Json) -> Json:
        self.step = method
        self._rpc.request(method, params, self._respond.send_nowait)
        response = await self._responses.receive()
        if (error := response.get("error")) is None:
            return response.get("result")
        fault = fault_from_error(error, stage, self.abilities.auth_methods)
        fault = with_reset_time(fault, self._zone, error)
        raise StartFailed(evolve(fault, message=f"{method}: {fault.message}"))


def _for_acp(name: str, server: McpServer) -> Json:
    if server.type == "stdio":
        env = [{"name": key, "value": text} for key, text in server.env.items()]
        return {"name": name, "command": server.command, "args": server.args, "env": env}
    headers = [{"name": key, "value": text} for key, text in server.headers.items()]
    return {"name": name, "type": server.type, "url": server.url, "headers": headers}


def _describe_login(method: Json) -> str:
    name = first_text(method, "name", "id") or "unnamed"
    description = text_at(method, "description")
    return f"{name} ({description})" if description else name
