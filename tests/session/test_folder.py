"""The transitions that concern a session's files."""

import pytest

from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.records import ConversationRecord, RemotePaths, Snapshot, Worktree
from kandev_trio.protocol.values import evolve
from kandev_trio.protocol.work import Loss
from kandev_trio.session import folder
from kandev_trio.session.state import FolderUse
from tests.session import machine as m
from tests.session.test_transitions import END_TURN, at

WORKTREE = Worktree(
    path="/w/fix",
    branch="fix",
    repository="/project",
    origin="/project",
    base="b",
    git_dir="/project/.git",
    setup="npm ci",
)
OLD = Snapshot(tip="c1", tree="f1")
NEW = Snapshot(tip="c2", tree="f2")
THERE = RemotePaths(cwd="/far/fix", home="/far")
STASH = Loss(kind="stash", name="stash@{0}")


def in_worktree(**fields):
    return m.Driver(evolve(m.RECORD, cwd=WORKTREE.path, worktree=evolve(WORKTREE, **fields)))


def worktree(session):
    """As the next boot would find it."""
    session.reload()
    return session.state.record.worktree


def messages(session):
    return [notice.message for notice in session.events(e.AgentNotice)]


def with_idle_agent(session, capabilities=("load",)):
    session.prompt()
    session.start_turn(capabilities)
    session.report(END_TURN)
    return session


@pytest.mark.parametrize(("archived", "why"), [(False, "works in /project"), (True, "is archived")])
def test_worktree_of_says_why_there_is_none(archived, why):
    with pytest.raises(InvalidRequest, match=why):
        folder.worktree_of(evolve(m.RECORD, archived=archived))


@pytest.mark.parametrize(("filled", "setup"), [(True, "npm ci"), (False, None)])
def test_worktree_prepared_asks_for_the_set_up_only_if_the_files_are_new(filled, setup):
    session = in_worktree()
    session.apply(folder.worktree_prepared, ["a hook failed"], restored=False, filled=filled)
    assert session.state.record.pending_setup == setup
    assert worktree(session).warnings == ("a hook failed",)


@pytest.mark.parametrize(("capabilities", "reason"), [(("load",), "folder_restored"), ((), None)])
def test_worktree_prepared_replaces_an_agent_whose_folder_was_gone_if_it_can(capabilities, reason):
    session = with_idle_agent(in_worktree(), capabilities)
    session.apply(folder.worktree_prepared, [], restored=True, filled=True)
    assert session.state.agent.stop_reason == reason
    assert "was gone" in worktree(session).warnings[0]


def test_worktree_prepared_leaves_the_agent_alone_if_only_the_mirror_was_gone():
    session = with_idle_agent(in_worktree(synced=OLD))
    session.apply(folder.fetched, OLD, [], is_all=True)
    session.apply(folder.worktree_prepared, [], restored=True, filled=True)
    assert not session.sent(link.Stop)
    assert session.state.record.pending_setup is None
    assert worktree(session).synced == Snapshot(tip="c1", tree="c1")
    assert worktree(session).unfetched


def test_tell_warnings_waits_for_a_turn_and_tells_them_once():
    session = in_worktree(warnings=("a hook failed",))
    session.apply(folder.tell_warnings)
    assert not session.journal
    session.prompt()
    session.advance()
    session.apply(folder.tell_warnings)
    (notice,) = session.events(e.AgentNotice)
    assert notice.message == "a hook failed"
    assert notice.turn_id == "t1"


def test_relocated_changes_the_paths_and_nothing_else():
    session, moved = in_worktree(), evolve(WORKTREE, path="/new/fix")
    session.apply(folder.relocated, evolve(m.RECORD, name="other", cwd="/new/fix", worktree=moved))
    assert worktree(session) == moved
    assert session.info.cwd == "/new/fix"
    assert session.info.name == "fix"


@pytest.mark.parametrize(("known_as", "kept"), [("OpenCode", None), ("gemini-cli", "c")])
def test_an_agent_that_would_stay_in_the_old_folder_gets_a_new_conversation(known_as, kept):
    session = in_worktree()
    session.apply(setattr, "conversation", ConversationRecord(id="c", known_as=known_as))
    session.apply(folder.relocated, evolve(m.RECORD, cwd="/new/fix", worktree=WORKTREE))
    assert session.info.conversation_id == kept
    assert session.state.record.conversation.needs_recap is (kept is None)


def test_located_shows_the_folder_as_the_agent_knows_it():
    session = in_worktree()
    session.apply(folder.located, THERE)
    assert session.info.cwd == THERE.cwd


def test_copy_made_starts_from_its_snapshot_and_needs_the_set_up():
    session = in_worktree(synced=OLD, unfetched=True, only_there=(STASH,))
    session.apply(folder.copy_made, NEW, ["no submodules"])
    assert worktree(session) == evolve(WORKTREE, synced=NEW, warnings=("no submodules",))
    assert session.state.record.pending_setup == "npm ci"


def test_copy_made_a_second_time_says_so_and_replaces_the_agent():
    session = with_idle_agent(in_worktree())
    session.apply(folder.located, THERE)
    session.prompt()
    session.step()
    session.apply(folder.copy_made, NEW, [])
    assert "has been made again" in messages(session)[0]
    assert session.state.agent.stop_reason == "folder_restored"
    assert session.sent(link.Stop)


def test_copy_updated_notes_what_both_now_have():
    session = in_worktree(synced=OLD)
    session.apply(folder.copy_updated, NEW)
    assert worktree(session).synced == NEW


@pytest.mark.parametrize(("synced", "unfetched"), [(OLD, True), (None, False)])
def test_copy_may_change_as_soon_as_a_process_starts_in_it(synced, unfetched):
    session = in_worktree(synced=synced)
    session.prompt()
    session.advance()
    assert worktree(session).unfetched is unfetched


@pytest.mark.parametrize("is_all", [True, False])
def test_fetched_work_is_complete_only_if_nothing_still_runs(is_all):
    session = in_worktree(synced=OLD, unfetched=True)
    session.apply(folder.fetched, NEW, [STASH], is_all=is_all)
    expected = evolve(WORKTREE, synced=NEW, only_there=(STASH,), unfetched=not is_all)
    assert worktree(session) == expected


def test_fetched_does_not_give_an_archived_session_its_worktree_back():
    session = in_worktree(synced=OLD)
    session.apply(folder.archive)
    session.apply(folder.fetched, NEW, [], is_all=True)
    assert worktree(session) is None


def test_fetch_failed_is_told_and_the_work_still_counts_as_unfetched():
    session = in_worktree(synced=OLD, unfetched=True)
    session.apply(folder.fetch_failed, "disk full")
    assert messages(session)[0].endswith("disk full")
    assert worktree(session).unfetched


@pytest.mark.parametrize("use", FolderUse)
@pytest.mark.parametrize(
    "ask",
    [
        m.Driver.prompt,
        m.Driver.resume,
        lambda session: session.apply(folder.check_is_free),
        lambda session: session.apply(folder.occupy, FolderUse.REMOVED),
    ],
)
def test_occupy_keeps_everybody_else_out_until_vacate(use, ask):
    session = in_worktree()
    session.apply(folder.occupy, use)
    with pytest.raises(InvalidRequest, match=f"is being {use}"):
        ask(session)
    session.apply(folder.vacate)
    ask(session)


def test_archive_forgets_the_worktree_but_not_where_the_session_came_from():
    session = in_worktree()
    session.apply(folder.archive)
    assert worktree(session) is None
    assert session.info.origin == "/project"


def test_archive_ends_all_prompts_and_all_calls_for_attention():
    session = at("started")
    session.agent_gone(m.DIED)
    session.apply(folder.archive)
    assert session.info.attention is None
    with pytest.raises(InvalidRequest, match="is archived"):
        session.prompt()
