"""Sessions, turns and the runtime, as their readers see them."""

from collections.abc import Mapping
from typing import Any, Generic

import attrs
from typing_extensions import TypeVar

from kandev_trio.protocol.events import Failure, PermissionRequested, PlanWindow, Usage
from kandev_trio.protocol.merges import MergeReport, Work
from kandev_trio.protocol.outcome import Cause, Outcome, SessionState
from kandev_trio.protocol.settings import VisibleSettings
from kandev_trio.protocol.values import left_out_if, value

Output = TypeVar("Output", default=Any, covariant=True)

RECOVERY = "Saved data is safe, but no agent can run until a restart."
DISK_FULL = "the disk is full, so no turn can start. Free some space, or remove a session."
RUNTIME_UNAVAILABLE = f"the agent runtime is unavailable (agentctl_exited). {RECOVERY}"


@value
class TurnInfo:
    """One prompt and what has come of it so far, as a frozen snapshot.

    The times are RFC 3339, in UTC. `started_at` is None until the prompt goes to the agent.
    `ended_at`, `outcome` and `reason` are None while the turn is open, and `error` unless it
    has failed.
    """

    id: str
    session_id: str
    prompt: str
    """The start of the prompt. Its `turn.queued` event, at `first_seq`, has all of it."""
    first_seq: int
    queued_at: str
    continuation: bool = False
    """Its prompt asks the agent to continue a turn that was interrupted."""
    started_at: str | None = None
    ended_at: str | None = None
    outcome: Outcome | None = None
    reason: str | None = None
    error: Failure | None = None
    usage: Usage = Usage()
    permissions_allowed: int = 0
    permissions_denied: int = 0
    permissions_timed_out: int = 0
    """How many of `permissions_denied` were denied because nobody answered in time."""
    prompt_truncated: bool = False
    """The prompt was longer than what `prompt` holds."""
    empty_answer: bool = False
    """The agent ended it without a word or a tool call."""
    cause: str = Cause.PROMPT.value
    """`prompt`, `resume`, `merge`, or `retry`, `check`, `feedback`, `fallback` or `fix`."""
    follows: str | None = None
    """The id of the turn that it continues."""
    followed_by: str | None = None
    """The id of its follow-up. A turn that has one no longer decides the session's state."""
    check_passed: bool = False
    """Its `until` command exited 0."""
    output_fits: bool = False
    """It had an output schema, and the last message matches it."""
    only_checked: bool = False
    """It ran just the check for the turn that it `follows`, and prompted no agent."""
    task: str | None = None
    """The start of the person's prompt that began its work, unless that is `prompt` itself."""
    purpose: str | None = None
    """As in its `turn.queued` event: words to show in place of `prompt`."""
    looping: str | None = None
    """The title of a tool call that the agent has repeated in vain, and has not got past."""
    merge: MergeReport | None = None
    """Set if the turn is a merge."""
    answer_in: str | None = None
    """For a merge or its fix: the id of the prompt's turn, whose answer still stands."""


@value
class TurnResult(Generic[Output]):
    """How a turn ended.

    `reason` is the agent's stop reason if it completed, the code of `error` if it failed, and
    otherwise what cancelled or stopped it, such as `timeout` or `backend_shutdown`.
    """

    outcome: Outcome
    reason: str
    error: Failure | None
    text: str
    """Everything that the agent said in this turn."""
    usage: Usage
    final_text: str = ""
    """Its last message alone, without what it said between tool calls."""
    output: Output | None = attrs.field(default=None, hash=False, metadata={"as_given": True})
    """That message as the class or the JSON that `output=` asked for. None unless it matches."""
    check_passed: bool = False
    """Its `until` command exited 0."""


@value
class Cap:
    """A cap that a session has reached."""

    name: str
    """`max_cost`, `max_tokens` or `max_plan`."""
    limit: float
    used: float | None
    """None if the agent reports nothing that it could count, which stops the session too."""
    resets_at: str | None = None
    """When it lifts by itself."""


@value
class SessionInfo(VisibleSettings):
    """All that is known of a session at one moment, as a frozen snapshot.

    `last_agent_error` is None unless `state` is `failed`. `pending_permissions` are the requests
    that wait for an answer, `last_seq` numbers its latest event, and `usage` is its total.
    """

    id: str
    name: str
    agent: str
    cwd: str
    state: SessionState
    last_agent_error: Failure | None
    last_turn: TurnInfo | None
    pending_permissions: tuple[PermissionRequested, ...]
    last_seq: int
    usage: Usage
    created_at: str
    updated_at: str
    command: tuple[str, ...] | None = None
    title: str | None = None
    open_turns: tuple[str, ...] = ()
    """The ids of the running turn and of those queued behind it."""
    stalled: bool = False
    looping: str | None = None
    """As `TurnInfo.looping`, for the running turn."""
    missed_permissions: int = 0
    """How many requests have timed out since a person last prompted it while nothing ran."""
    waiting: bool = False
    """Its next turn waits for one of the `max_running_turns` slots, or for its Slurm job."""
    branch: str | None = None
    origin: str | None = None
    """With a worktree: the person's own folder, from which it was made."""
    conversation_id: str | None = None
    """The agent's own id for the conversation, once it has been prompted."""
    retry_at: str | None = None
    """Its next turn is a retry that waits until then."""
    at_cap: bool = False
    """It has reached a cap, so no turn starts."""
    caps_reached: tuple[Cap, ...] = ()
    estimated_tokens: int = 0
    """Tokens that `usage` lacks, going by the growth of the context. `max_tokens` counts them."""
    plan: Mapping[str, PlanWindow] | None = attrs.field(default=None, hash=False)
    """The windows of the subscription that its agent reports, such as `five_hour`."""
    cancelled: bool = False
    """A person cancelled it after its turns were interrupted, so only `resume` continues them."""
    attention: str | None = None
    """What it needs from a person, such as `approval` or `failed`. None if it needs nothing."""
    next_step: str | None = None
    """What is to be done now, such as `resume` or `raise_cap`. None if it is simply at rest."""
    cancelling: str | None = None
    """Why its running turn has been told to end, such as `user`, until it has ended."""
    unsent: tuple[TurnInfo, ...] = ()
    """The interrupted turns that never reached the agent. `resume` sends them."""
    unfinished: tuple[TurnInfo, ...] = ()
    """The last turn of each prompt that never reached the agent, or has yet to pass its check."""
    held_up_by: TurnInfo | None = None
    """The turn that speaks for a session at rest in place of `last_turn`, which never started.

    It ended short of its check and stopped those behind it, or it ran on after they were withdrawn.
    """
    task: str | None = None
    """The start of the person's latest prompt."""
    archived: bool = False
    """Only its record is kept: it has no worktree, and takes no prompts."""
    waiting_reason: str | None = None
    """Slurm's word for why its job has not started, such as `Resources`."""
    created_by: str | None = None
    """`acp` or `mcp` if it was made through that bridge."""
    failed_check: str | None = None
    """`check_failed` or `invalid_output`, if its last run of turns ended at such a check."""
    link_down: bool = False
    """It is running, and its agent's machine does not answer. The agent may still work."""
    target: str | None = None
    """The branch that its work is merged into. With None, that is the one that is checked out."""
    repository: str | None = None
    """With a worktree: the git folder that all the repository's checkouts share."""
    check: str | None = None
    """The command that its work must pass to be merged."""
    work: Work | None = None
    before_merge: TurnInfo | None = None
    """If `last_turn` is a merge or its fix: the last turn of the latest prompt."""
    merge_failed: bool = False
    """Its automatic merge has failed for good, and `resume` tries it again."""
    ready_to_merge: bool = False
    """Its work has passed, and no prompt is open or unfinished, so `merge --all` takes it."""
    merge_warning: str | None = None
    """Why to think twice before merging it now."""
    pending_setup: str | None = None
    """Its setup command, until that has succeeded."""


@value
class Runtime:
    """Whether agents can run. Within one boot it only goes from available to unavailable.

    `status` is `available` or `unavailable`. Only the second has a `reason` and an `occurred_at`.
    """

    status: str
    reason: str | None = left_out_if(None)
    occurred_at: str | None = left_out_if(None)

    @property
    def available(self) -> bool:
        """Whether prompts are taken."""
        return self.status == "available"
