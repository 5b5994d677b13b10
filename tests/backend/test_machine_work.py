"""A worktree on another machine: the repository goes out, and the work comes back."""

import os
import shlex
import signal
from pathlib import Path

import pytest

from kandev_trio.protocol import operations
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.runtime import transfer
from tests.backend.machines import DONE, Far
from tests.harness import COMMAND, ends, eventually, git, make_repository, of_type


@pytest.fixture
async def far(world):
    make_repository(world.work)
    (world.work / "big").write_bytes(os.urandom(600_000))
    for name, text in {".gitignore": ".env\n", ".worktreeinclude": ".env\n", "old": "1"}.items():
        (world.work / name).write_text(text)
    (world.work / ".env").write_text("secret")
    git(world.work, "add", ".")
    git(world.work, "commit", "-m", "Add files")
    git(world.work, "config", "user.name", "Pat")
    git(world.work, "config", "user.email", "pat@example.com")
    far = Far(world)
    await far.serve()
    return far


async def do(far, command, session="s"):
    """The check stands in for an agent that edits files."""
    ended = await far.run("/say ok", session, until=command, max_attempts=1)
    assert ended["turn"]["check_passed"], far.world.stored(session)[-3:]
    return Path(ended["session"]["cwd"])


async def changed(far):
    diff = await far.act("session.diff")
    return {each["path"]: each["status"] for each in diff["files"]}, diff["warning"]


async def refusal(far, action):
    _, body = await far.daemon.http("POST", f"/api/v1/actions/{action}", {"session_id": "s"})
    return str(body)


async def test_work_is_done_there_and_is_merged_here_with_the_machine_off(world, far):
    await far.create(worktree=True, setup="cp .env set-up")
    there = await do(far, "git add set-up && git commit -qm Mine && rm old && echo new >'a b'")
    assert there.is_relative_to(far.folder)
    far.cut()
    assert await changed(far) == ({"a b": "added", "old": "deleted", "set-up": "added"}, None)
    await far.act("session.merge")
    assert (world.work / "set-up").read_text() == "secret" and not (world.work / "old").exists()
    assert git(world.work, "log", "--format=%an %s", "-1", "HEAD^2^") == "Pat Mine"

    far.mend()
    await do(far, 'test -z "$(git status --porcelain)" && echo more >>"a b"')
    await far.act("session.merge")
    assert (world.work / "a b").read_text() == "new\nmore\n"
    removed = await far.act("session.remove")
    assert removed["losses"] == []
    assert removed["left"] is None
    assert not there.exists()
    await far.finish(None)


async def test_a_second_session_sends_only_what_is_new(world, far):
    for name in ("s", "second"):
        git(world.work, "commit", "--allow-empty", "-m", name)
        await far.create(name, worktree=True)
        await do(far, f"test -s big && git log -1 --format=%s | grep -qx {name}", name)
    small, large = sorted(pack.stat().st_size for pack in far.folder.rglob("*.pack"))
    assert small < 1000 < 600_000 < large
    await far.finish()


async def test_rm_knows_of_work_that_is_only_there_and_says_what_it_leaves(world, far):
    await far.create(worktree=True)
    there = await do(far, "echo 2 >old && git stash -q")
    assert "WIP on kandev-trio/s" in await refusal(far, "session.remove")
    far.cut()
    removed = await far.act("session.remove", force=True)
    assert f"{shlex.quote(str(there))} is left" in removed["left"]
    far.mend()
    await far.create("second")
    await far.run("/say back", "second")
    await far.finish(None)


async def test_work_that_was_cut_off_is_missed_aloud_and_comes_back_later(world, far):
    far.configure(keep_turns=1)
    await far.create(worktree=True)
    await far.act("session.prompt", prompt="/touch made\n/say a\n/hang")
    await far.stores("message.chunk")
    far.cut()
    await far.act("session.wait")
    files, warning = await changed(far)
    assert not files and "may be missing" in warning
    assert "has not come back" in await refusal(far, "session.remove")
    far.mend()
    far.configure(folder="elsewhere")
    assert "is not there" in (await changed(far))[1]
    far.configure()
    assert await changed(far) == ({"made": "added"}, None)
    await far.daemon.stop()
    await eventually(lambda: not far.processes())
    assert ends(world.stored()) == [("failed", "machine_lost")]


async def test_either_side_is_made_again_from_the_other_and_edits_here_go_there(world, far):
    await far.create(worktree=True, setup="echo ran >>$HOME/set-ups")
    there, mirror = await do(far, "echo 2 >old"), world.home / "worktrees/s"
    (mirror / "mine").write_text("by hand")
    await do(far, "test -e mine")
    git(world.work, "worktree", "remove", "--force", mirror)
    assert await changed(far) == ({"mine": "added", "old": "modified"}, None)
    there.rename(there.with_name("away"))
    await do(far, "test -e mine && grep -q 2 old")
    assert (far.user / "set-ups").read_text() == "ran\nran\n"
    assert ends(await far.finish()) == [DONE] * 3


async def test_a_machine_moves_no_other_ref_and_writes_nowhere_else(world, far):
    await far.create(worktree=True)
    before = git(world.work, "rev-parse", "main")
    await do(far, "git commit -qm One --allow-empty && git branch main && git tag v1")
    refs = git(world.work, "for-each-ref", "--format=%(refname:short)").split()
    assert (refs, git(world.work, "rev-parse", "main")) == (["kandev-trio/s", "main"], before)
    # A commit with a folder named `..`, which git itself would never make.
    await do(
        far,
        """
        inner=$(printf '100644 blob %s\\tescaped' $(git rev-parse HEAD:old) | git mktree)
        tree=$(printf '040000 tree %s\\t..' $inner | git mktree)
        git update-ref HEAD $(git commit-tree -p HEAD -m Two $tree)
        """,
    )
    assert "could not be brought back" in of_type(world.stored(), "agent.notice")[-1]["message"]
    assert git(world.work, "log", "-1", "--format=%s", "kandev-trio/s") == "One"
    assert not list(world.home.rglob("escaped"))
    await far.finish()


async def test_nothing_that_a_machine_sends_is_run_here_or_leads_out_of_the_mirror(world, far):
    (outside := world.folder / "outside").mkdir()
    (inner := world.work / "a/b").mkdir(parents=True)
    git(world.work, "config", "core.hooksPath", "hooks")  # As husky has it.
    await far.create(worktree=True, cwd=str(inner))
    (hook := world.work / "hooks/post-checkout").parent.mkdir()
    hook.write_text("#!/bin/sh\n./hooks/post-index-change\n")
    hook.chmod(0o755)
    mirror = world.home / "worktrees/s"
    await do(
        far,
        f"""
        cd ../.. && rm -r a && ln -s {outside} a && mkdir hooks && cd hooks
        for name in post-index-change reference-transaction; do
            printf '#!/bin/sh\\ntouch {outside}/%s\\n' $name >$name && chmod +x $name
        done
        git add .. && git commit -qm Hooks
        """,
    )
    for action in ("session.report", "session.diff", "session.losses"):
        os.utime(mirror / "old", (1, 1))  # So that git would refresh its index.
        await far.act(action)
    git(world.work, "worktree", "remove", "--force", mirror)
    await changed(far)
    await far.act("session.remove", force=True)
    assert list(outside.iterdir()) == []
    await far.finish(None)


async def test_work_comes_back_after_git_has_pruned_what_came_back_before(world, far):
    await far.create(worktree=True)
    await do(far, "git commit -qm One --allow-empty && echo 2 >old")
    prune = "git reflog expire --expire=now --all && git gc -q --prune=now"
    await do(far, f"echo 3 >old && git commit -qam Two --amend && {prune}")
    assert git(world.work, "show", "kandev-trio/s:old") == "3"
    await far.finish()


async def test_a_cancel_and_a_forced_rm_do_not_wait_for_work_that_will_not_come(world, far):
    await far.create(worktree=True)
    there, stuck = await do(far, "true"), world.folder / "stuck"
    git(there, "config", "filter.slow.clean", f"touch {stuck}; sleep 1000")
    (there / ".gitattributes").write_text("made filter=slow\n")
    await far.act("session.prompt", prompt="/touch made\n/say a")
    await eventually(stuck.exists)
    await far.act("session.cancel")
    await far.act("session.wait")
    assert "could not be brought back" in of_type(world.stored(), "agent.notice")[-1]["message"]
    assert (await far.act("session.remove", force=True))["left"] is None and not there.exists()
    await far.finish(None)


async def test_a_diff_that_is_given_up_does_not_leave_the_mirror_half_changed(world, far):
    reached, go, mirror = world.folder / "reached", world.folder / "go", world.home / "worktrees/s"
    await far.create(worktree=True)
    there = await do(far, "echo 'z filter=slow' >.gitattributes")
    wait = f"touch {reached}; until [ -e {go} ]; do sleep 0.02; done; cat"
    git(world.work, "config", "filter.slow.smudge", wait)
    await far.act("session.prompt", prompt=f"/say a\n/await {far.gate}")
    await far.stores("message.chunk", 2)
    for name in ("old", "z"):
        (there / name).write_text("2")
    asking = world.start("diff", "s")
    await eventually(reached.exists)
    await asking.stop(signal.SIGINT)
    await far.act("session.report")  # By its end, the hang-up has had its effect.
    go.touch()
    (there / "old").write_text("3")
    far.gate.touch()
    await far.act("session.wait")
    assert (mirror / "old").read_text() == "3"
    await far.finish()


async def test_a_link_that_breaks_whenever_the_repository_is_sent_fails_the_turn(far):
    far.configure(program=["sh", "-c", 'dd bs=1 count=50000 | "$0" "$@"', COMMAND])
    await far.create(worktree=True)
    error = (await far.run("/say a"))["turn"]["error"]
    assert error["code"] == "machine_unreachable" and "keeps breaking" in error["message"]
    await far.create("second")
    await far.run("/say little", "second")
    await far.finish()


@pytest.mark.linux("/dev/full")
async def test_a_full_disk_here_is_no_internal_error():
    class Runtime:
        async def call(self, operation):
            return operations.Piece(data="AAAA")

    with pytest.raises(InvalidRequest, match="No space left"):
        await transfer.fetch(Runtime(), "pack", Path("/dev/full"))
