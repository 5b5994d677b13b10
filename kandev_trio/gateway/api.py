"""What HTTP and the WebSocket share: the actions, and the shape of errors."""

from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import attrs
import trio

from kandev_trio.backend import actions
from kandev_trio.backend.boot import Boot
from kandev_trio.gateway.drain import Drain
from kandev_trio.gateway.endpoint import Endpoint
from kandev_trio.protocol import codec
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import InvalidRequest, KandevError, Unavailable, error_to_wire
from kandev_trio.protocol.values import Json, evolve
from kandev_trio.session.advice import Suggestion


class AskAgain(Unavailable):
    """The daemon is being replaced, so the client must send this request again, to the next one."""


@attrs.frozen
class Caller:
    """Performs the requests of one HTTP or WebSocket connection on the current boot."""

    boot: Boot
    endpoint: Endpoint
    drain: Drain
    admit: Callable[[], None]
    came_while_booting: bool

    async def perform(self, request: r.Request[Any], in_effect: trio.Event | None = None) -> Any:
        """Return the answer, or raise a KandevError: AskAgain while the daemon is replaced."""
        drain = self.drain
        only_waits = isinstance(request, (r.WaitForSession, r.WaitForTurn))
        with drain.request(), drain.until_dismissed() if only_waits else nullcontext():
            try:
                return await self._perform(request, in_effect)
            except Unavailable:
                if not drain.under_way:
                    raise
        raise AskAgain("the daemon is being replaced, and its turns keep running; ask again")

    async def _perform(self, request: r.Request[Any], in_effect: trio.Event | None) -> Any:
        """Answer requests about the daemon's process here, and pass the others to the backend."""
        control = self.endpoint.control
        match request:
            case r.Restart(boot_id=str() as meant) if meant != self.boot.id:
                return r.Restarting(replaces=meant)
            case r.Restart():
                replaced = control.restart(asked_while_booting=self.came_while_booting)
                return r.Restarting(replaces=replaced)
            case r.Reload():
                return r.Restarting(replaces=await control.reload(request.python))
            case r.ShutDown(hand_over=True):
                await control.hand_over(request.keep_turns, request.link_version)
                return r.Done()
            case r.ShutDown():
                control.shut_down()
                return r.Done()
            case r.OpenConsole():
                return r.ConsoleLink(url=self.endpoint.console_url(same_user=request.same_user))
            case r.GetStatus():
                status = await actions.perform(self.boot, request)
                return evolve(
                    status,
                    coming_back=control.coming_back,
                    can_restart=not control.restart_unsupported,
                    on_demand=control.on_demand,
                )
            case r.ReportSession() if control.restart_unsupported:
                report = await actions.perform(self.boot, request)
                is_of_no_use = report.next_step == Suggestion.RESTART
                return evolve(report, next_command="") if is_of_no_use else report
        return await actions.perform(self.boot, request, in_effect)


def refusal(error: KandevError) -> dict[str, Any]:
    """An error as the client gets it. It lets go of its frames, and so of the refused request.

    Validators tie their errors into cycles, and the collector, which counts objects and not their
    size, would let gigabytes gather.
    """
    linked: list[BaseException | None] = [error]
    while linked:
        if (each := linked.pop()) and each.__traceback__:
            each.__traceback__ = None
            linked += each.__cause__, each.__context__, *getattr(each, "exceptions", ())
    return error_to_wire(error)


def parse_request(action: Json, payload: Json) -> r.Request[Any]:
    cls = r.ACTIONS.get(action) if isinstance(action, str) else None
    if cls is None:
        # Only text is quoted: anything else may be nested deeper than `repr` can go.
        named = f"{action!r:.80}" if isinstance(action, str) else "(it must be text)"
        raise InvalidRequest(f"unknown action {named}; known: {', '.join(sorted(r.ACTIONS))}")
    return codec.validate({} if payload is None else payload, cls, action)
