"""What the `record` columns hold, as JSON. These classes are part of the store's format."""

from collections.abc import Mapping

import attrs

from kandev_trio.model.events import Usage
from kandev_trio.model.info import TurnInfo
from kandev_trio.model.prompts import Attachment
from kandev_trio.model.settings import McpServer, Policy
from kandev_trio.model.values import value


@value
class Worktree:
    path: str
    branch: str
    repository: str
    origin: str
    """The folder, somewhere in `repository`, that the session was asked for in."""
    base: str
    """The commit that the branch began at."""


@attrs.define(kw_only=True)
class SessionRecord:
    id: str
    name: str
    agent: str
    cwd: str
    created_at: str
    updated_at: str
    permissions: Policy
    command: tuple[str, ...] | None = None
    model: str | None = None
    mode: str | None = None
    mcp_servers: Mapping[str, McpServer] = attrs.field(factory=dict)
    worktree: Worktree | None = None
    title: str | None = None
    missed_permissions: int = 0
    cancelled_run: int = 0
    """A run of turns that the user cancelled after it broke off. It never resumes by itself."""
    conversation_id: str | None = None
    """The agent's own id, once it has been prompted: most agents cannot load one before that."""
    execution_id: str | None = None
    execution_seq: int = 0
    """Where in the journal that execution started."""
    usage: Usage = attrs.field(factory=Usage)
    cost_counter: float = 0
    """The agent's running total of cost, as it last reported it."""


@attrs.define(kw_only=True, eq=False)
class TurnRecord:
    number: int
    run: int
    """Turns queued back to back share a run. A prompt to a session at rest begins a new one."""
    info: TurnInfo
    cancel: str | None = None


@value
class PromptRecord:
    text: str
    attachments: tuple[Attachment, ...] = ()
    timeout: float | None = None
    continues: str | None = None
    """If this asks the agent to continue an interrupted turn: that turn's own prompt."""
    crashes: int = 0
    """How often it has been resumed unasked after a crash, which it may have caused."""

    @property
    def has_images(self) -> bool:
        return any(attachment.is_image for attachment in self.attachments)
