"""A session's permission requests: the policy, and those that wait for a person."""

import os
from collections.abc import Callable
from pathlib import Path

import attrs

from kandev_trio.backend.storage.repository import Ledger
from kandev_trio.model import link
from kandev_trio.model.errors import InvalidRequest
from kandev_trio.model.events import PermissionRequested, PermissionResolved
from kandev_trio.model.records import TurnRecord
from kandev_trio.model.settings import Policy
from kandev_trio.model.values import evolve


@attrs.frozen
class _Pending:
    request: PermissionRequested
    reads_only: tuple[str, ...] | None
    turn: TurnRecord | None
    reply: Callable[[link.Permit], None]


class Permissions:
    def __init__(self, ledger: Ledger, home: Path) -> None:
        self._ledger = ledger
        self._home = home
        self._pending: dict[str, _Pending] = {}

    @property
    def pending(self) -> tuple[PermissionRequested, ...]:
        return tuple(pending.request for pending in self._pending.values())

    def ask(
        self, asked: link.Asked, turn: TurnRecord | None, reply: Callable[[link.Permit], None]
    ) -> PermissionRequested:
        request = self._ledger.emit(asked.request, turn)
        self._pending[request.permission_id] = _Pending(request, asked.reads_only, turn, reply)
        return request

    def is_pending(self, permission_id: str) -> bool:
        return permission_id in self._pending

    def apply_policy(self) -> None:
        for pending in list(self._pending.values()):
            self._apply_policy_to(pending)

    def _apply_policy_to(self, asked: _Pending) -> None:
        """A policy picks by kind, and never an `_always` option, which would outlive it."""
        request, session = asked.request, self._ledger.record
        allow_once = request.option("allow_once")
        if session.permissions is Policy.DENY:
            self.resolve(request.permission_id, request.option("reject_once"), "policy")
        elif session.permissions is Policy.ALLOW or (
            session.permissions is Policy.READS
            and allow_once is not None
            and reads_are_confined(asked.reads_only, Path(session.cwd), self._home)
        ):
            self.resolve(request.permission_id, allow_once, "policy")

    def respond(self, permission_id: str, option_id: str | None) -> None:
        if permission_id not in self._pending:
            raise InvalidRequest(f"no permission request {permission_id!r} is waiting")
        offered = [option.option_id for option in self._pending[permission_id].request.options]
        if option_id is not None and option_id not in offered:
            raise InvalidRequest(f"no option {option_id!r}; offered: {', '.join(offered)}")
        self.resolve(permission_id, option_id, "user")

    def cancel_all(self, by: str) -> None:
        for permission_id in list(self._pending):
            self.resolve(permission_id, None, by)

    def cancel_those_of(self, turn: TurnRecord, by: str) -> None:
        for permission_id, pending in list(self._pending.items()):
            if pending.turn is turn:
                self.resolve(permission_id, None, by)

    def resolve(self, permission_id: str, option_id: str | None, by: str) -> None:
        pending = self._pending.pop(permission_id, None)
        if pending is None:
            return
        resolved = PermissionResolved(permission_id=permission_id, option_id=option_id, by=by)
        self._ledger.emit(resolved, pending.turn)
        if by == "timeout":
            self._ledger.record.missed_permissions += 1
            self._ledger.save()
        if turn := pending.turn:
            kinds = {option.option_id: option.kind for option in pending.request.options}
            allowed = kinds.get(option_id or "", "").startswith("allow")
            denied = not allowed and (option_id is not None or by in _DECIDERS)
            turn.info = evolve(
                turn.info,
                permissions_allowed=turn.info.permissions_allowed + allowed,
                permissions_denied=turn.info.permissions_denied + denied,
                permissions_timed_out=turn.info.permissions_timed_out + (by == "timeout"),
            )
            self._ledger.save_turn(turn)
        pending.reply(link.Permit(permission_id=permission_id, option_id=option_id))


_DECIDERS = ("user", "policy", "timeout")


def reads_are_confined(paths: tuple[str, ...] | None, cwd: Path, home: Path) -> bool:
    """Whether every path lies under `cwd`, and none reaches the home, which holds the token."""
    if not paths:
        return False
    cwd = cwd.resolve()
    in_worktree = cwd.is_relative_to(home / "worktrees")
    for named in paths:
        if "\0" in named or named.startswith("~"):
            return False
        path = Path(os.path.realpath(cwd / named))
        reaches_home = path.is_relative_to(home) or home.is_relative_to(path)
        if not path.is_relative_to(cwd) or (reaches_home and not in_worktree):
            return False
    return True
