"""What must hold of a session whatever happens to it: in each transition, and in its journal."""

from collections import Counter

import attrs
import orjson

from kandev_trio.protocol import codec, link
from kandev_trio.protocol import events as e
from kandev_trio.protocol.settings import Policy
from kandev_trio.protocol.values import evolve
from kandev_trio.session import caps
from kandev_trio.session.draft import Abort, FinishTurn, LogFailure, Send
from kandev_trio.session.state import Checking, Preparing
from kandev_trio.storage import catalog
from kandev_trio.storage.repository import Repository


def ids(items, field="turn_id"):
    return [getattr(each, field) for each in items]


def only(cls, items):
    return [each for each in items if isinstance(each, cls)]


def snapshot(state):
    """A state's values are frozen, but for its dicts."""
    fields = attrs.asdict(state, recurse=False)
    return {name: dict(each) if isinstance(each, dict) else each for name, each in fields.items()}


# One transition.


def check_draft(draft, *, in_shutdown, is_cancel):
    """`in_shutdown` is the flag as it stood when the cause of this transition was observed."""
    before, after = draft.before, draft.state
    events = [
        evolve(
            codec.structure_event({"type": kind.decode(), **orjson.loads(fields)}),
            turn_id=batch.turn.id if batch.turn else None,
        )
        for batch in draft.appended
        for kind, fields in batch.events
    ]
    commands = [send.command.message for send in only(Send, draft.effects)]
    starts = only(e.TurnStarted, events)

    prompting = [each for each in starts if not _turn_of(each, draft).info.only_checked]
    assert len(only(link.Prompt, commands)) == len(prompting), "a prompt goes with turn.started"
    if starts:
        reached = caps.reached(before.record, draft.context.config, draft.context.wall)
        assert not reached, "it started at a cap"
        retry = before.queue[0].retry
        assert not retry or retry.at <= draft.context.wall, "a retry started early"
    assert before.agent or not (commands or only(Abort, draft.effects)), "there is no agent to tell"
    if isinstance(after.phase, Preparing) and after.agent and not before.active:
        assert not before.agent.stop_reason, "a retired agent got a turn"
    finished = [effect.turn.id for effect in only(FinishTurn, draft.effects)]
    assert finished == ids(only(e.TurnEnded, events))
    if in_shutdown:
        assert not only(e.AgentFailed, events)
        assert not only(LogFailure, draft.effects)
        assert set(ids(only(e.TurnQueued, events), "cause")) <= {"feedback"}
    for event in events:
        _check_cause(event, draft, in_shutdown)
    for send in only(Send, draft.effects):
        message = send.command.message
        approves = isinstance(message, link.Permit) and "allow" in (message.option_id or "")
        assert send.once_synced == (approves or isinstance(message, link.Prompt))
    _no_prompt_is_dropped(draft, events, is_cancel)


def _no_prompt_is_dropped(draft, events, is_cancel):
    """One that is unsent, or short of its check, awaits a resume until somebody settles it."""
    ended = [_turn_of(each, draft) for each in only(e.TurnEnded, events) if not each.followed_by]
    resumed = ids(only(e.TurnQueued, events), "follows")
    has_passed = any(turn.chain.verdict == "passed" for turn in ended)
    for turn in (*draft.before.interrupted, *ended):
        is_unsent = not (turn.started or turn.info.follows)
        is_short = turn.chain.goal.has_check and turn.chain.verdict != "passed"
        if (is_unsent or is_short) and turn not in draft.state.interrupted:
            cancelled = is_cancel or turn.cancel == "user" or turn.run == draft.record.cancelled_run
            is_outdated = has_passed and not is_unsent
            assert cancelled or is_outdated or turn.id in resumed, "a prompt was dropped"


def _turn_of(event, draft):
    return next(turn for turn in draft.turns.values() if turn.id == event.turn_id)


def _check_cause(event, draft, in_shutdown):
    match event:
        case e.TurnEnded():
            if cancel := _turn_of(event, draft).cancel:
                assert event.outcome == ("stopped" if cancel == "budget" else "cancelled")
                assert event.reason == cancel
                assert bool(event.followed_by) == (cancel == "feedback")
            else:
                assert (event.reason == "backend_shutdown") == in_shutdown
            assert (event.outcome == "failed") == (event.error is not None)
            if event.reason in ("check_failed", "invalid_output") or event.outcome == "failed":
                next_up = ids(draft.state.queue[:1], "id")
                assert next_up in ([], [event.followed_by]), "a prompt would follow a failure"
        case e.PermissionRequested() if in_shutdown:
            assert event.permission_id not in draft.state.requests, "nobody can answer it"
        case e.PermissionResolved(by="turn_ended"):
            assert draft.before.agent, "a crash is the cause, not the turn's end"
        case e.PermissionResolved(option_id="allow_once" | "allow_always"):
            assert not in_shutdown, "approved in a shutdown"
            is_by_policy = draft.record.settings.permissions is Policy.ALLOW
            assert event.by == "user" or (is_by_policy and event.option_id == "allow_once")


# The whole journal.


def check_journal(session, journal):
    state = session.state
    assert ids(journal, "seq") == list(range(1, state.last_seq + 1))
    turns = sorted(session.repository.latest_turns(10_000), key=lambda turn: turn.place)
    _each_turn_is_open_or_has_ended_once(state, journal, turns)
    _prompts_are_sent_in_order_and_at_most_once(journal, turns)
    _a_follow_up_and_its_turn_name_each_other(journal)
    _each_check_runs_or_has_ended(state, journal)
    _each_request_waits_or_is_resolved_once(state, journal)
    _a_turn_leaves_nothing_open_and_nothing_follows_its_end(state, journal)
    _there_are_never_two_agents(state, journal)
    _a_session_that_asks_for_no_attention_is_done(session, turns)


def _each_turn_is_open_or_has_ended_once(state, journal, turns):
    ended = ids(only(e.TurnEnded, journal))
    assert sorted(ended + ids(state.queue, "id")) == sorted(ids(only(e.TurnQueued, journal)))
    assert list(state.queue) == [turn for turn in turns if turn.id not in ended]


def _prompts_are_sent_in_order_and_at_most_once(journal, turns):
    assert ids(only(e.TurnStarted, journal)) == [turn.id for turn in turns if turn.started]


def _a_follow_up_and_its_turn_name_each_other(journal):
    ends, queued = only(e.TurnEnded, journal), only(e.TurnQueued, journal)
    follow_ups = [each for each in queued if each.follows and each.cause != "resume"]
    followed = [(each.turn_id, each.followed_by) for each in ends if each.followed_by]
    assert followed == [(each.follows, each.turn_id) for each in follow_ups]


def _each_check_runs_or_has_ended(state, journal):
    is_running = isinstance(state.phase, Checking) and state.phase.is_announced
    running = [state.queue[0].id] if is_running else []
    assert ids(only(e.CheckStarted, journal)) == ids(only(e.CheckEnded, journal)) + running


def _each_request_waits_or_is_resolved_once(state, journal):
    resolved = ids(only(e.PermissionResolved, journal), "permission_id")
    asked = ids(only(e.PermissionRequested, journal), "permission_id")
    assert sorted([*resolved, *state.requests]) == sorted(asked)
    assert state.agent or not state.requests


def _a_turn_leaves_nothing_open_and_nothing_follows_its_end(state, journal):
    calls, ended = {}, set()
    for event in journal:
        assert event.turn_id not in ended
        if isinstance(event, e.ToolUpdated):
            calls.setdefault(event.turn_id, {})[event.tool_call_id] = event.status
        elif isinstance(event, e.TurnEnded):
            ended.add(event.turn_id)
            assert set(calls.get(event.turn_id, {}).values()) <= e.FINAL_TOOL_STATUSES
    assert ended.isdisjoint(each.request.turn_id for each in state.requests.values())


def _there_are_never_two_agents(state, journal):
    started = ids(only(e.AgentStarted, journal), "execution_id")
    stopped = ids(only(e.AgentStopped, journal), "execution_id")
    up = [state.agent.execution_id] if state.agent and state.agent.ready else []
    assert started == stopped + up


def _a_session_that_asks_for_no_attention_is_done(session, turns):
    """`check_draft` sees to it that a turn ceases to await a resume only for a good reason."""
    state, info = session.state, session.info
    assert list(state.interrupted) == [turn for turn in turns if turn.awaits_resume]
    if not (info.attention or info.archived or state.queue):
        assert not state.interrupted


# The processes.


def check_processes(journal, processes):
    """`processes` are all that were ever started for the session."""
    assert len([each for each in processes if each.is_agent and each.is_alive]) <= 1
    assert not any(each.was_prompted_twice for each in processes)
    prompts = sum(len(each.got(link.Prompt)) for each in processes)
    assert prompts <= len(only(e.TurnStarted, journal)), "an agent acted unrecorded"
    permits = Counter(each.permission_id for one in processes for each in one.got(link.Permit))
    assert set(permits.values()) <= {1}


# The loader.

# Not stored: who has the folder, when it was last heard, and whether a retry has been let go.
_ENDS_WITH_THE_BOOT = ("folder_use", "last_event_at", "quiet_since", "retry_waits")


def check_loader(boot, session):
    """A new boot would find the session as this one has it."""
    live, config = session.state, boot.options.config
    entry = catalog.find(boot.store, session.id)
    repository = Repository(boot.store, entry.key, entry.id)
    loaded = repository.load(entry.record(), boot.sessions.context())

    found, expected = loaded.describe(config, wall=0), live.describe(config, wall=0)
    if not session.is_at_rest:  # The time of the last event is not stored with each frame.
        found = evolve(found, updated_at=expected.updated_at)
    assert found == expected
    if not session.is_at_rest:
        assert _what_is_stored(loaded) == _what_is_stored(live)


def _what_is_stored(state):
    def rounded(_, field, value):  # A deadline has been to the wall clock and back.
        return round(value, 3) if isinstance(value, float) else value

    def is_stored(field, _):
        return field.name not in _ENDS_WITH_THE_BOOT

    return attrs.asdict(state, filter=is_stored, value_serializer=rounded)
