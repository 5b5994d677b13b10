"""The session settings that were typed for `run` or `resume`."""

from collections.abc import Mapping
from pathlib import Path, PurePath
from typing import Any, Literal

import attrs
import click

from kandev_trio.api.port import Port
from kandev_trio.protocol.info import SessionInfo
from kandev_trio.protocol.requests import UpdateSession
from kandev_trio.protocol.rules import PATH_KINDS, check_allow_rules, check_deny_rules, parse_rule
from kandev_trio.protocol.settings import Policy
from kandev_trio.protocol.validation import check_amount, check_instructions
from kandev_trio.protocol.values import Json


@attrs.frozen(kw_only=True)
class Settings:
    """None was not typed, and an empty string is the default. A bad one raises InvalidRequest."""

    permissions: Policy | None = None
    model: str | None = None
    mode: str | None = None
    mcp_servers: Json = None
    instructions: str | None = None
    agent_options: Mapping[str, str]
    retry_for: float | Literal[""] | None
    max_cost: float | Literal[""] | None
    max_tokens: int | Literal[""] | None
    allow: tuple[str, ...]
    deny: tuple[str, ...]

    def __attrs_post_init__(self) -> None:
        check_instructions(self.instructions or "", "--instructions")
        check_amount(self.retry_for or 0, "--retry-for")
        check_amount(self.max_cost or 0, "--max-cost")
        check_amount(self.max_tokens or 0, "--max-tokens")
        check_allow_rules(self.allow, "--allow")
        check_deny_rules(self.deny, "--deny")

    def fields(self, session: SessionInfo | None = None) -> dict[str, Any]:
        """For a request. Repeatable flags add to what `session` has; `ID=` drops an option."""
        fields = attrs.asdict(self, recurse=False)
        options = {**(session.agent_options if session else {}), **self.agent_options}
        kept = {name: text for name, text in options.items() if text}
        fields["agent_options"] = kept if self.agent_options else None
        for name, typed in (("allow", self.allow), ("deny", self.deny)):
            stored = getattr(session, name, ())
            fields[name] = tuple(dict.fromkeys((*stored, *typed))) if typed else None
        return fields

    async def apply(self, port: Port, session: SessionInfo) -> SessionInfo:
        update = UpdateSession(session_id=session.id, **self.fields(session))
        is_empty = update == UpdateSession(session_id=session.id)
        # An archived session is about to refuse the turn, and a refusal changes nothing.
        return session if is_empty or session.archived else await port.call(update)

    def warn_of_weak_denials(self) -> None:
        for rule in map(parse_rule, self.deny):
            if rule.kind in ("read", "fetch"):
                click.echo(
                    f"Warning: rules see only what the agent asks, and most agents {rule.kind} "
                    f"without asking, so {rule.text!r} may never apply.",
                    err=True,
                )
            if rule.kind in PATH_KINDS and _looks_absolute(rule.pattern or ""):
                click.echo(
                    f"Warning: the path in {rule.text!r} starts at the session's folder. "
                    "For an absolute path, begin with //.",
                    err=True,
                )


def _looks_absolute(pattern: str) -> bool:
    root, *below = PurePath(pattern).parts or ("",)
    return root == "/" and bool(below) and Path(root, below[0]).is_dir()
