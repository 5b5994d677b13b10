"""Brings an agent up: initialize and log in, then a new or loaded conversation, then settings."""

from datetime import tzinfo

from kandev_trio.acp.rpc import Rpc, RpcError
from kandev_trio.acp.untrusted import at, count_at, first_text, objects_at, text_at, texts_of
from kandev_trio.agentctl import quirks, settings
from kandev_trio.agentctl.faults import StartFailed, fault_from_error, with_reset_time
from kandev_trio.agentctl.updates import Normaliser
from kandev_trio.agents.presets import recognise
from kandev_trio.protocol.link import Abilities, Fault, Stage, Start
from kandev_trio.protocol.mcp import McpServer
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.version import VERSION

PROTOCOL_VERSION = 1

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


class Opening:
    """The ACP handshake with one agent. Its attributes hold what has been learned so far."""

    def __init__(self, rpc: Rpc, start: Start, zone: tzinfo, updates: Normaliser) -> None:
        self._rpc = rpc
        self._start = start
        self._zone = zone
        self._updates = updates
        self._offer: Json = None
        """The agent's latest answer that lists its settings."""
        self.step = "initialize"
        self.abilities = Abilities()
        self.conversation_id = ""
        self.will_report_login = False
        self.warning: str | None = None
        """Why the agent may act without asking, if it may."""

    @property
    def phase(self) -> Stage:
        """The phase to blame if the agent dies or times out in the current step."""
        return Stage.LOAD if self.step in ("session/load", "session/resume") else Stage.START

    async def run(self) -> None:
        """Make the agent ready for its first prompt, or raise StartFailed."""
        await self._initialize()
        self.warning = quirks.why_it_may_not_ask(self.abilities.name, self._start.env)
        self._offer = await self._open_conversation()
        await self._apply_settings()

    async def _apply_settings(self) -> None:
        models, modes = settings.models(self._offer), settings.modes(self._offer)
        others = {name: each.values for name, each in settings.other_options(self._offer).items()}
        self.abilities = evolve(
            self.abilities, models=models.values, modes=modes.values, agent_options=others
        )
        options = {name: text for name, text in self._start.agent_options.items() if text}
        model = self._take("model", self._start.model, options)
        mode = self._take("mode", self._start.mode, options)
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

    def _take(self, what: str, chosen: str | None, options: dict[str, str]) -> str | None:
        """To most agents the model and the mode are options too, so they may be given as such."""
        name = settings.option_id_of(self._offer, what)
        as_option = options.pop(name, None)
        if chosen and as_option:  # Even if they agree: only one might follow the agent's changes.
            _fail(
                Stage.SETTINGS,
                f"the {what} is set twice, by --{what} {chosen} and by --agent-option "
                f"{name}={as_option}; drop the option with --agent-option {name}=",
            )
        return chosen or as_option

    async def _initialize(self) -> None:
        hello = {
            "protocolVersion": PROTOCOL_VERSION,
            "clientCapabilities": {"session": {"notices": {}}},  # Or warnings are answer text.
            "clientInfo": {"name": "kandev-trio", "version": VERSION},
        }
        answer = await self._call(Stage.START, "initialize", hello)
        if (version := count_at(answer, "protocolVersion")) != PROTOCOL_VERSION:
            _fail(Stage.PROTOCOL, f"the agent offers ACP protocol version {version}; we speak 1")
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
        servers = [self._mcp_server(*entry) for entry in self._start.mcp_servers.items()]
        params: Json = {"cwd": self._start.cwd, "mcpServers": servers}
        if self._start.instructions and "system-prompt" in self.abilities.capabilities:
            content = [{"type": "text", "text": self._start.instructions}]
            params["systemPrompt"] = {"mode": "append", "content": content}
        if earlier := self._start.conversation_id:
            if not self.abilities.can_continue:
                _fail(Stage.LOAD, "the agent offers no way to load an earlier conversation")
            self._updates.replaying = True
            method = "session/resume" if "resume" in self.abilities.capabilities else "session/load"
            conversation = await self._call(Stage.LOAD, method, {**params, "sessionId": earlier})
            self.conversation_id = earlier
            return conversation
        conversation = await self._call(Stage.START, "session/new", params)
        self.conversation_id = text_at(conversation, "sessionId") or ""
        if not self.conversation_id:
            _fail(Stage.PROTOCOL, "the agent's answer to session/new has no sessionId")
        return conversation

    def _mcp_server(self, name: str, server: McpServer) -> Json:
        if server.type == "stdio":
            env = [{"name": key, "value": text} for key, text in server.env.items()]
            return {"name": name, "command": server.command, "args": server.args, "env": env}
        if f"mcp-{server.type}" not in self.abilities.capabilities:
            _fail(Stage.SETTINGS, f"the agent cannot use {name!r}, an {server.type} MCP server")
        headers = [{"name": key, "value": text} for key, text in server.headers.items()]
        return {"name": name, "type": server.type, "url": server.url, "headers": headers}

    def _option(self, name: str) -> settings.Setting:
        offered = settings.other_options(self._offer)
        unlisted = self._start.conversation_id and at(self._offer, "configOptions") is None
        if name not in offered and not unlisted:
            _fail(
                Stage.SETTINGS,
                f"the agent has no option {name!r} (an empty value drops it); "
                f"it offers {', '.join(offered) or 'none'}",
            )
        return offered.get(name) or settings.option(name)

    async def _choose(self, what: str, setting: settings.Setting, wanted: str) -> None:
        # The answer to a load need not list the choices again. Then the agent must judge.
        unlisted = self._start.conversation_id and not setting.values
        if wanted not in setting.values and not unlisted:
            offered = ", ".join(setting.values) or "no choice"
            _fail(Stage.SETTINGS, f"the agent has no {what} {wanted!r}; it offers {offered}")
        await self._set(setting, wanted)

    async def _set(self, setting: settings.Setting, wanted: str) -> None:
        self._updates.acknowledging = True
        params = {"sessionId": self.conversation_id, **setting.params, setting.value_key: wanted}
        answer = await self._call(Stage.SETTINGS, setting.method, params)
        if objects_at(answer, "configOptions"):
            self._offer = answer

    async def _call(self, phase: Stage, method: str, params: Json) -> Json:
        self.step = method
        try:
            return await self._rpc.call(method, params)
        except RpcError as refusal:
            fault = fault_from_error(refusal.error, phase, self.abilities.auth_methods)
            fault = with_reset_time(fault, self._zone, refusal.error)
            raise StartFailed(evolve(fault, message=f"{method}: {fault.message}")) from None


def _fail(phase: Stage, message: str) -> None:
    raise StartFailed(Fault(stage=phase, message=message))


def _describe_login(method: Json) -> str:
    name = first_text(method, "name", "id") or "unnamed"
    description = text_at(method, "description")
    return f"{name} ({description})" if description else name
