"""What the store holds of sessions, turns and prompts. These classes are part of its format."""

from collections.abc import Mapping
from enum import StrEnum, auto
from typing import Literal

import attrs

from kandev_trio.protocol.errors import MergeRefused
from kandev_trio.protocol.events import BlockedHost, PlanWindow, Usage
from kandev_trio.protocol.info import TurnInfo
from kandev_trio.protocol.merges import Measurement, MergeOrder, MergePlan, listed
from kandev_trio.protocol.outcome import Reason
from kandev_trio.protocol.prompts import DEFAULT_ATTEMPTS, Attachment
from kandev_trio.protocol.settings import Settings
from kandev_trio.protocol.values import Json, value
from kandev_trio.protocol.work import Loss


@value
class Squash:
    """The work up to the session's commit `tip` is in every branch that has `commit`.

    Only earlier releases have left such squashes. Now the session's branch follows its target.
    """

    tip: str
    commit: str


@value
class Snapshot:
    """A checkout's commit, and the tree of its files, committed or not."""

    tip: str
    tree: str
    merging: str | None = None
    """The commit that an open merge is bringing in."""
    unmerged: str = ""
    """Its conflicts, as `git ls-files --unmerged -z` lists them, read as Latin-1."""

    @property
    def objects(self) -> tuple[str, ...]:
        return (self.tip, self.tree, *filter(None, [self.merging]))


@value
class CopyState:
    """What a merge must know of a private copy, and no snapshot carries to the mirror."""

    branch: str | None = None
    is_detached: bool = False
    under_way: str | None = None
    """Such as "a rebase". An open merge on a branch is no obstacle, and is in the snapshot."""
    nested: tuple[str, ...] = ()
    """The folders that are repositories of their own."""
    overlooked: tuple[str, ...] = ()
    """The edited files that git is told not to look at, or that are in a submodule."""

    def check_can_merge(self, where: str, own_branch: str, into: str) -> None:
        """Raise MergeRefused if the checkout at `where` cannot be merged in this state."""
        if self.under_way:
            advice = "finish or abort it first"
            raise MergeRefused(f"{self.under_way} is in progress in {where}; {advice}")
        if self.is_detached or self.branch == into:
            what = "HEAD is detached" if self.is_detached else f"{into} itself is checked out"
            raise MergeRefused(f"{what} in {where}; check out {own_branch} there first")
        if self.nested:
            raise MergeRefused(
                f"these folders in {where} are repositories of their own, so their files would be "
                f"left out; delete their .git, or ignore them:{listed(self.nested)}",
                paths=self.nested,
            )


@value
class RemotePaths:
    """A session's folder on its machine, and our own folder there, with symlinks resolved."""

    cwd: str
    home: str


@value
class Worktree:
    """A session's own git worktree. On a machine or in a sandbox, it mirrors the agent's copy."""

    path: str
    branch: str
    repository: str
    origin: str
    """The folder, somewhere in `repository`, that the session was asked for in."""
    base: str
    """The commit that the branch began at."""
    git_dir: str
    """The git folder that all the repository's checkouts share. It outlives `repository`."""
    target: str | None = None
    """The branch that its work is for. With None, that is whichever is checked out."""
    is_target_named: bool = False
    """The person has named it, so it holds whatever is checked out."""
    former_paths: tuple[str, ...] = ()
    """Where it was before its home was moved. Git may still know it by one of these."""
    copied_from: str | None = None
    """In a copy of a home: the original's branch, from which `branch` starts."""
    warnings: tuple[str, ...] = ()
    """What went wrong in checking it out, until a turn has told the person."""
    setup: str | None = None
    """The command to run whenever it has been checked out anew."""
    squashes: tuple[Squash, ...] = ()
    is_sandboxed: bool = False
    """Nothing that is in it may make git run a program."""
    synced: Snapshot | None = None
    """What the mirror and the copy last had in common."""
    unfetched: bool = False
    """Something has run in the copy since then."""
    is_partial: bool = False
    """Some of that work has come back, or has failed to. Nothing is merged until all has."""
    is_lent: bool = False
    """A merge has had the copy for its check. All that has changed there is to be undone."""
    copy_state: CopyState = CopyState()
    only_there: tuple[Loss, ...] = ()
    """The copy's work that no snapshot holds, such as its stash."""

    @property
    def last_synced(self) -> Snapshot:
        return self.synced or Snapshot(tip=self.base, tree=self.base)


@value
class Checked:
    """A check's verdict, with all that it depends on."""

    command: str
    tree: str
    passed: bool


@value
class Merged:
    """A merge that has moved its target, in the repository with this git folder."""

    git_dir: str
    plan: MergePlan


@value
class WorkRecord:
    """What is known of a worktree's work. It is kept when the session is archived."""

    measured: Measurement | None = None
    """None while that is not known."""
    is_outdated: bool = False
    """The agent has been prompted since that."""
    checked: tuple[Checked, ...] = ()
    merged: Merged | None = None
    met_conflict: bool = False
    """Its last merge did."""


@value
class CostCounter:
    """Follows an agent's running total of cost, which a new process may or may not carry on."""

    reading: float = 0
    """What the next report is counted from."""
    unsaved: float = 0
    """How much of the reading has come since the agent last exited cleanly."""
    is_lost: bool = False
    """The agent was seen to die, so what was `unsaved` stays so."""
    maybe_saved: float = 0
    """What was `unsaved` when the agent ended unseen. The next report shows what came of it."""
    in_doubt: bool = False
    """The reading is an earlier process's, and the next report shows whether it was carried on."""
    trusted: float = 0
    """The readings that have been taken, without proof, as carried on."""
    starts_again: bool = False
    """A load has shown that this agent's total does not survive one."""


@value
class Meter:
    """What one agent has reported that caps can count. A fallback gets a meter of its own."""

    has_cost: bool = False
    has_tokens: bool = False
    plan: Mapping[str, PlanWindow] = attrs.field(factory=dict)
    context: int | None = None
    """How many tokens its context held at the last report, if that is known."""
    growth: int = 0
    """How much the context has grown since the last prompt, until the turn's own figure comes."""
    has_worked_uncounted: bool = False
    """It has completed its last turn under caps for which it had never reported anything."""


@value
class Placement:
    """Where one execution runs, and with whose environment."""

    runtime: str
    """The id of its runtime."""
    environment: Literal["client", "daemon", "machine"] = "daemon"
    host: str | None = None
    job_id: str | None = None
    is_independent: bool = False
    """It works on through a broken link, or a power cut here."""


@value
class Retry:
    """When a retry may start, in seconds since the epoch, and why it is one."""

    at: float
    since: float
    """When the first of these failures came. `retry_for` counts from then."""
    latest: float
    """The end of `retry_for`, as that was set when this was queued."""
    code: str


@value
class ConversationRecord:
    """The conversation that a session's agent processes carry on, one after another."""

    id: str | None = None
    """The agent's own id, once it has been prompted: most agents cannot load one before that."""
    is_empty: bool = False
    """The agent has been prompted in it, but has not answered anything."""
    known_as: str | None = None
    """The name that its agent gave for itself."""
    instructions_given: str | None = None
    """The instructions that have been sent in one of its prompts."""
    needs_recap: bool = False
    """It takes the place of one that could not go on, so its first prompt tells what was done."""
    cost: CostCounter = attrs.field(factory=CostCounter)
    meter: Meter = attrs.field(factory=Meter)


@value
class FormerAgent:
    """What a session goes back to if its fallback cannot start or log in."""

    agent: str
    command: tuple[str, ...] | None
    model: str | None
    mode: str | None
    agent_options: Mapping[str, str]
    conversation: ConversationRecord
    retry: Retry | None
    """The retry that it would have had with no fallback."""


@value
class Unheard:
    """An agent that was out of reach when its turn was given up, and so may have finished it."""

    runtime: str
    execution_id: str
    frames_stored: int
    turn_id: str
    """That turn, or else the latest that has taken it up."""
    after_seq: int
    """The journal has none of these words up to here."""


@value
class SessionRecord:
    """A session's settings, and what it remembers from one agent process to the next."""

    id: str
    name: str
    agent: str
    created_at: str
    updated_at: str
    settings: Settings = attrs.field(factory=Settings)
    command: tuple[str, ...] | None = None
    created_by: str | None = None
    title: str | None = None
    task: str | None = None
    archived: bool = False

    # Its files.
    cwd: str
    worktree: Worktree | None = None
    former_origin: str | None = None
    """The `origin` of the worktree that it had until it was archived."""
    pending_setup: str | None = None
    """The setup command, until it has succeeded."""
    there: RemotePaths | None = None
    work: WorkRecord | None = None
    check: str | None = None
    """The latest `until`, or the command that a merge was given."""

    # Its processes.
    has_tools: bool = False
    """Its host program has given it tools. Only that fact is stored."""
    has_own_environment: bool = False
    """A client has given one for its agents. Only that fact is stored."""
    last_runtime: str | None = None
    """The id of the runtime that it last used, where some process of it may be left."""
    left_working: bool = False
    """Its last agent was given up while it was out of reach, and so may still be at work."""
    unheard: Unheard | None = None
    """Set until what its agentctl kept has been read."""
    execution_id: str | None = None
    """Set from `agent.started` until `agent.stopped`."""

    conversation: ConversationRecord = attrs.field(factory=ConversationRecord)
    former: FormerAgent | None = None
    """Set from the change to its fallback until that has shown that it works."""

    # What its turns have come to.
    missed_permissions: int = 0
    outlasted: TurnInfo | None = None
    """The last turn to end, if the prompts behind it had been withdrawn by then."""
    cancelled_run: int = 0
    """A run that the user cancelled after it was interrupted. It never resumes by itself."""
    usage: Usage = attrs.field(factory=Usage)
    estimated_tokens: int = 0
    """Tokens that are in no figure of the agent's, going by the growth of its context."""
    least_cost: float = 0
    """The cap at which an agent has stopped itself. It has cost that much, whatever it reports."""
    stopped_at_cap: bool = False
    """Since its last prompt, its agent has been stopped for spending outside a turn."""
    told_cap_unenforced: bool = False
    blocked_hosts: tuple[BlockedHost, ...] = ()
    was_prompted: bool = False
    """Its agent may have written something, so a sandbox's setup is held to the rules."""

    @property
    def account(self) -> tuple[str, ...]:
        """Equal for sessions of one agent on one machine, which most likely share a login."""
        return (self.settings.machine or "", self.agent, *(self.command or ()))

    @property
    def works_in(self) -> str:
        """The folder as its agent knows it."""
        return self.there.cwd if self.there else self.cwd


@value
class Goal:
    """What a prompt's work must achieve, and the limits on trying. It holds for all its turns."""

    until: str | None = None
    """A shell command that must succeed."""
    output: Json = None
    """The JSON Schema that the last message must fit."""
    max_attempts: int = DEFAULT_ATTEMPTS
    """How many checks may fail."""
    timeout: float | None = None
    """For each turn."""

    @property
    def has_check(self) -> bool:
        return self.until is not None or self.output is not None

    def updated(self, given: "Goal") -> "Goal":
        """This goal, with whatever `given` sets."""
        return Goal(
            until=given.until or self.until,
            output=self.output if given.output is None else given.output,
            max_attempts=(given if given.has_check else self).max_attempts,
            timeout=given.timeout or self.timeout,
        )


@value
class Attempts:
    """How often a chain has had to try again, by cause."""

    checks: int = 0
    """Its checks that have failed."""
    retries: int = 0
    """Its failures in a row."""
    unexplained: int = 0
    """Those among them that were not the provider's."""
    crashes: int = 0
    """How often it has been resumed unasked after a crash, which it may have caused."""
    denials: int = 0
    """How often its agent has been asked to go on after it gave up at a denial."""
    fixes: int = 0
    """How often its agent has been asked to fix what stopped its merge."""

    def without_failures(self) -> "Attempts":
        """After a turn that did not fail, its failures are no longer in a row."""
        return Attempts(checks=self.checks, denials=self.denials, fixes=self.fixes)


class Verdict(StrEnum):
    """Whether a chain's work has met its goal."""

    UNFINISHED = auto()
    """The agent has not answered, or the goal has no check."""
    UNCHECKED = auto()
    """The agent's part is done, and the `until` command has not ended."""
    PASSED = auto()
    CHECK_FAILED = auto()
    INVALID_OUTPUT = auto()


@value
class LateAnswer:
    """The agent had finished a turn that we had given up."""

    stop_reason: str
    after_seq: int
    last_seq: int
    """The words that we had missed are between these two events."""


@value
class Chain:
    """A prompt and its follow-ups, as of one of its turns. Each follow-up gets the next value."""

    goal: Goal = Goal()
    attempts: Attempts = Attempts()
    verdict: Verdict = Verdict.UNFINISHED
    output_problem: str = ""
    """With `INVALID_OUTPUT`: why the last message did not fit."""
    first_turn: int | None = None
    """The number of its first turn, if that is an earlier one."""
    merge: MergeOrder | None = None
    """Set from the chain's first merge on: for each try, and each fix between them."""
    late_answer: LateAnswer | None = None
    """With this, the turn that goes on does not prompt the agent."""

    @property
    def has_failed_check(self) -> bool:
        return self.verdict in (Verdict.CHECK_FAILED, Verdict.INVALID_OUTPUT)


class TurnKind(StrEnum):
    """What a turn does."""

    PROMPT = auto()
    """It prompts the agent, and then checks the work if its chain has a goal."""
    CHECK = auto()
    """It only runs the check. If that fails, a follow-up prompts the agent."""
    MERGE = auto()
    """It takes the work to its target, and needs no agent, no slot and no budget."""


@value
class Feedback:
    """A person's words, for which a turn is interrupted."""

    text: str
    attachments: tuple[Attachment, ...] = ()
    request_ids: tuple[str, ...] = ()
    """Several, if the person spoke again before the agent had stopped."""


@value
class TurnRecord:
    """A turn, without its prompt, which may be large."""

    number: int
    """Counts the turns of the whole home, in the order in which they were queued."""
    run: int
    """Turns queued back to back share a run. A prompt to a session at rest begins a new one."""
    info: TurnInfo
    kind: TurnKind = TurnKind.PROMPT
    chain: Chain = Chain()
    retry: Retry | None = None
    cancel: Reason | None = None
    """Why it was cancelled. It is stored at once, so that no crash revives the turn."""
    feedback: Feedback | None = None
    """What the agent is to be told, once this turn has been cancelled for that."""
    request_id: str | None = None
    """The client's name for the request that queued it, by which a repeat is known."""
    joined_request_ids: tuple[str, ...] = ()
    """Those of later interruptions, whose words this turn sends too."""
    has_our_words: bool = False
    """We wrote its prompt. Otherwise a person did, even if this turn only sends that again."""
    awaits_resume: bool = False
    """It has ended its chain with the work undone, and nothing has taken that up since."""

    @property
    def place(self) -> int:
        """Where it stands among all turns. A follow-up takes its prompt's place."""
        return self.chain.first_turn or self.number

    @property
    def id(self) -> str:
        return self.info.id

    @property
    def started(self) -> bool:
        """Whether its prompt may have reached the agent."""
        return self.info.started_at is not None

    @property
    def is_unfinished(self) -> bool:
        """For one that awaits a resume: whether no later prompt could take its work over.

        That is so if the agent has never had its prompt, or if only its check can say it is done.
        """
        if self.chain.merge:
            return False
        return self.chain.goal.has_check or not (self.started or self.info.continuation)


@value
class PromptRecord:
    """All that is needed to send a turn's prompt, or to send it again."""

    text: str
    attachments: tuple[Attachment, ...] = ()
    attachments_from: int | None = None
    """The turn with which the attachments are stored, so that a retry does not store them again."""
    continues: str | None = None
    """If this asks the agent to continue an interrupted turn: that turn's own prompt."""
    advice: str = ""
    """The end of the text, if that tells a retry what went wrong."""
    may_be_unseen: bool = False
    """The turn that it continues ended in a crash of ours, perhaps before its prompt arrived."""
    request: str | None = None
    """If the text is our own or a person's feedback: the prompt that began the work."""
    purpose: str | None = None
    """A `Purpose`, if we wrote the text, or the one that it `continues`."""

    @property
    def has_images(self) -> bool:
        return any(attachment.is_image for attachment in self.attachments)
