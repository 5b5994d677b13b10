"""What the `record` columns hold, as JSON. These classes are part of the store's format."""

from collections.abc import Mapping

import attrs

from kandev_trio.model.events import Usage
from kandev_trio.model.info import TurnInfo
from kandev_trio.model.prompts import Attachment
from kandev_trio.model.settings import McpServer, Policy
from kandev_trio.model.usage import CostCounter
from kandev_trio.model.values import value


@value
class Worktree:
    """A session's own git worktree."""

    path: str
    branch: str
    repository: str
    origin: str
    """The folder, somewhere in `repository`, that the session was asked for in."""
    base: str
    """The commit that the branch began at."""
    git_dir: str | None = None
    """The git folder that all the repository's checkouts share. It outlives `repository`."""
    former_paths: tuple[str, ...] = ()
    """Where it was before its home was moved. Git may still know it by one of these."""
    copied_from: str | None = None
    """In a copy of a home: the original's branch, from which `branch` starts."""
    warnings: tuple[str, ...] = ()
    """What went wrong in checking it out, until a turn has told the person."""


@value
class SessionRecord:
    """A session's settings, and what it remembers from one agent process to the next."""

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
    agent_options: Mapping[str, str] = attrs.field(factory=dict)
    worktree: Worktree | None = None
    title: str | None = None
    has_own_environment: bool = False
    """A client has given one for its agents. Only that fact is stored."""
    missed_permissions: int = 0
    cancelled_run: int = 0
    """A run that the user cancelled after it was interrupted. It never resumes by itself."""
    conversation_id: str | None = None
    """The agent's own id, once it has been prompted: most agents cannot load one before that."""
    conversation_is_empty: bool = False
    """The agent has been prompted in it, but has not answered anything."""
    known_as: str | None = None
    """The name that the conversation's agent gave for itself."""
    execution_id: str | None = None
    execution_seq: int = 0
    """Where in the journal that execution started."""
    usage: Usage = attrs.field(factory=Usage)
    cost_counter: float = 0
    """Only read: all that format 1 kept of `cost`."""
    cost: CostCounter = attrs.Factory(
        lambda self: CostCounter(reading=self.cost_counter), takes_self=True
    )


@value
class TurnRecord:
    """A turn, without its prompt, which may be large."""

    number: int
    """Counts the turns of the whole home, in the order in which they were queued."""
    run: int
    """Turns queued back to back share a run. A prompt to a session at rest begins a new one."""
    info: TurnInfo
    cancel: str | None = None
    """Why it was cancelled. It is stored at once, so that no crash revives the turn."""
    request_id: str | None = None
    """The client's name for the request that queued it, by which a repeat is known."""
    superseded: tuple[str, ...] = ()
    """The ids of the unsent turns that were dropped for it."""

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def started(self) -> bool:
        """Whether its prompt may have reached the agent."""
        return self.info.started_at is not None


@value
class PromptRecord:
    """All that is needed to send a turn's prompt, or to send it again."""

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
