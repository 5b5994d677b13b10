"""A worktree on another machine: the repository goes out, and the work comes back."""

import os
import shlex
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

from kandev_trio.protocol import operations
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.runtime import transfer
from tests.backend.machines import DONE, Far
from tests.harness import COMMAND, ends, eventually, git, make_repository, of_type
from tests.workspace.repositories import commit, hook
from tests.workspace.test_merge_turns import agent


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


async def refusal(far, action, session="s", **payload):
    payload["session_id"] = session
    status, body = await far.daemon.http("POST", f"/api/v1/actions/{action}", payload)
    assert status >= 400, body
    return str(body)


async def work_at_rest(far):
    await far.act("session.wait")
    return (await far.act("session.get"))["work"]["status"]


def last_notice(world):
    return of_type(world.stored(), "agent.notice")[-1]["message"]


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


async def test_a_check_of_earlier_files_does_not_stand_for_work_that_has_not_come_back(world, far):
    far.configure(keep_turns=1)
    await far.create(worktree=True)
    await do(far, "touch first")
    await far.act("session.prompt", prompt="/touch second\n/say a\n/hang")
    await far.stores("message.chunk", 2)
    far.cut()
    await far.act("session.wait")
    assert "--no-check" in await refusal(far, "session.merge")
    assert not (world.work / "first").exists()
    assert "may be missing" in (await far.act("session.merge", check=False))["warning"]
    assert (await far.act("session.get"))["work"]["status"] == "unchecked"
    far.mend()
    await far.act("session.merge")
    assert (world.work / "first").exists() and (world.work / "second").exists()
    await far.daemon.stop()
    await eventually(lambda: not far.processes())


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
    await do(far, "git commit -qm One --allow-empty && git branch -f main && git tag v1")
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
    assert "could not be brought back" in last_notice(world)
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
    assert "could not be brought back" in last_notice(world)
    assert (await far.act("session.remove", force=True))["left"] is None and not there.exists()
    await far.finish(None)


async def test_a_diff_that_is_given_up_does_not_leave_the_mirror_half_changed(world, far):
    reached, go, mirror = world.folder / "reached", world.folder / "go", world.home / "worktrees/s"
    await far.create(worktree=True)
    there = await do(far, "echo 'z filter=slow' >.gitattributes")
    wait = f"git lfs version >&2; touch {reached}; until [ -e {go} ]; do sleep 0.02; done; cat"
    git(world.work, "config", "filter.slow.smudge", wait)  # Only git-lfs runs in a mirror.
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


async def test_no_program_in_gits_config_runs_a_machines_script_here(world, far):
    ran, mirror = world.folder / "ran", world.home / "worktrees/s"
    rot13 = "tr a-z n-za-m"
    settings = {
        "hook.lint.event": "post-index-change",  # Since git 2.54.
        "hook.lint.command": "sh ./script </dev/null",
        "core.fsmonitor": "sh ./script </dev/null; false",
        "filter.f.clean": "sh ./script",
        "filter.f.smudge": "sh ./script",
        "filter.l.smudge": "./git-lfs smudge",
        "merge.m.driver": "sh ./script </dev/null",
    }
    commit(world.work, {"script": rot13, "two": "1\n\n\n\n2\n"})
    await far.create(worktree=True, env={"PATH": f".:{os.environ['PATH']}"})
    commit(world.work, {"two": "one\n\n\n\n2\n"})
    for name, text in settings.items():
        git(world.work, "config", name, text)
    await do(
        far,
        f"""
        mkdir z; echo 'touch {ran}; cat' >script
        printf '*.f filter=f\\ntwo merge=m' >.gitattributes
        echo '>{ran}' | tee cat >git-lfs; chmod +x cat git-lfs; echo '* filter=l' >z/.gitattributes
        echo sent >a.f; sed -i s/2/two/ two; git add .; git commit -qm Work
        """,
    )
    assert "+two" in (await far.act("session.diff"))["patch"]
    (mirror / "mine.f").write_text("secret")
    await do(far, f"grep -qx sent a.f && test $({rot13} <mine.f) = secret")
    await far.act("session.remove", force=True)
    assert not ran.exists()
    await far.finish(None)


async def test_a_copy_is_refused_for_what_a_worktree_would_be_also_with_the_machine_off(world, far):
    (far.user / ".gitconfig").write_text("[safe]\nbareRepository = explicit")
    await far.create(worktree=True)
    conflict = "git switch -qc other; echo 2 >old; git commit -qam 2; git switch -q -; echo 3 >old"
    faults = {
        f"{conflict}; git commit -qam 3; ! git rebase other": "a rebase is in progress",
        "git rebase --abort; ! git merge other": "unresolved conflict",
        "git merge --abort; git switch -q --detach": "HEAD is detached",
        "git switch -q -; git init -q inner; touch inner/a": "repositories of their own",
        "rm -rf inner; git update-index --assume-unchanged big; echo >big": "told to overlook",
    }
    for fault, why in faults.items():
        await do(far, fault)
        assert why in await refusal(far, "session.merge")
    assert "big: changed" in await refusal(far, "session.remove")
    forced = "mkdir a; touch a/.env; git add -f a/.env"
    await do(far, f"git update-index --no-assume-unchanged big; {forced}; ln -s / out")
    far.cut()
    assert "left out" in (await far.act("session.merge"))["warning"]
    assert git(world.work, "diff", "--name-only", "HEAD^").split() == ["a/.env", "big", "old"]
    far.mend()
    await do(far, "git cherry-pick other; test -e .git/CHERRY_PICK_HEAD")
    far.cut()
    assert "a cherry-pick is in progress" in await refusal(far, "session.merge")
    far.mend()
    await do(far, "git cherry-pick --abort")
    await far.finish()


async def test_work_that_cannot_come_back_is_not_merged_and_the_agent_can_mend_it(world, far):
    await far.create(worktree=True, command=agent())
    await far.run("$ echo 1 >first")
    await far.run("$ echo 2 >second; mv .git ../away")
    assert "could not be brought back" in last_notice(world)
    assert "only a part of the work" in await refusal(far, "session.merge")
    await far.run("$ mv ../away .git")
    await far.act("session.merge")
    assert git(world.work, "diff", "--name-only", "HEAD^").split() == ["first", "second"]
    assert ends(await far.finish()).count(DONE) == 4


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="needs git-lfs")
async def test_lfs_contents_go_both_ways_and_none_is_merged_damaged_or_missing(world, far):
    git(world.work, "lfs", "install", "--local")
    commit(world.work, {".gitattributes": "*.bin filter=lfs -text\n", "a.bin": "a", "b.bin": "b"})
    await far.create(worktree=True)
    await do(far, "grep -qx a a.bin; printf 1 >c.bin; git add .; git commit -qm 1; printf 2 >c.bin")
    commit(world.work, {"b.bin": "newer"})
    await far.act("session.merge", check="grep -qx newer b.bin && grep -qx 2 c.bin")
    assert (world.work / "c.bin").read_text() == "2"
    assert git(world.work, "cat-file", "--filters", "HEAD^2^:c.bin") == "1"
    assert git(world.work, "status", "--porcelain") == ""

    stored = "$(find .git/lfs/objects -type f -size 5000c)"
    add = "head -c 5000 big >d.bin; git add d.bin; git commit -qm D; touch -d yesterday d.bin"
    await do(far, f"{add}; git status; head -c 5000 /dev/zero >{stored}")
    assert "is damaged" in last_notice(world)
    await do(far, f"rm {stored}")
    assert "have not come back" in await refusal(far, "session.merge")
    await far.finish()


@pytest.mark.skipif(not shutil.which("git-crypt"), reason="needs git-crypt")
async def test_no_file_or_commit_is_merged_that_git_crypt_should_have_encrypted(world, far):
    subprocess.run(["git-crypt", "init"], cwd=world.work, check=True)
    commit(world.work, {".gitattributes": "*.key filter=git-crypt\n", "a.key": "a", "b.key": "b"})
    await far.create(worktree=True)
    added = "echo 'new filter=git-crypt' >>.gitattributes; echo plain | tee a.key new >gone.key"
    await do(far, f"{added}; git mv b.key c.key; git add .; git commit -qm Keys; rm gone.key")
    assert "'paths': ['a.key', 'gone.key', 'new']" in await refusal(far, "session.merge")
    await do(far, "git checkout main -- a.key; rm new")
    assert "--squash" in await refusal(far, "session.merge")
    (world.home / "worktrees/s/mine.key").write_text("by hand")
    await far.act("session.merge", squash=True, check=False)
    assert [(world.work / it).read_text() for it in ("c.key", "mine.key")] == ["b", "by hand"]
    assert len(git(world.work, "grep", "-l", "GITCRYPT", "HEAD").split()) == 3
    await far.finish()


async def test_submodules_go_there_follow_the_target_and_their_commits_come_back(world, far):
    inner, outer, sub = world.folder / "inner", world.folder / "outer", world.work / "lib/sub"
    allowing = ("-c", "protocol.file.allow=always", "submodule")
    for source, parent, name in ((inner, outer, "in"), (outer, world.work, "lib/sub")):
        source.mkdir(exist_ok=True)
        parent.mkdir(exist_ok=True)
        git(parent, "init", "-b", "main")
        git(source, "init", "-b", "main")
        commit(source, {"file": source.name})
        git(parent, *allowing, "add", source, name)
    git(world.work, *allowing, "add", inner, "unwanted")
    git(world.work, *allowing, "update", "--init", "--recursive")
    commit(world.work, {})
    git(world.work, "submodule", "deinit", "unwanted")
    inner.rename(world.folder / "away")
    await far.create(worktree=True)
    await do(far, "grep -q inner lib/sub/in/file && git submodule update --init lib/sub; touch new")
    assert "empty in the copy" in last_notice(world) and "unwanted" in last_notice(world)
    commit(sub, {"file": "bumped"})
    commit(world.work, {})
    await far.act("session.merge", check="grep -q bumped lib/sub/file")
    assert git(world.work, "diff", "--name-only", "HEAD^") == "new"

    there = await do(far, "cd lib/sub; echo mine >file; git commit -qam Mine; touch in/draft")
    assert await changed(far) == ({"lib/sub": "modified"}, None)
    await far.act("session.merge", check=False)
    git(sub, "gc", "--quiet", "--prune=now")
    assert git(sub, "show", git(world.work, "rev-parse", "HEAD:lib/sub") + ":file") == "mine"
    lost = (await far.act("session.losses"))["losses"]
    assert [each["detail"] for each in lost] == ["new", "Mine"]

    make_repository(world.folder / "away")  # The mirror's index still has a submodule there.
    (world.folder / "away/private").touch()
    await do(far, f"rmdir unwanted; ln -s {world.folder}/away unwanted")
    assert "private" not in str(await far.act("session.losses"))
    assert (there / "unwanted").is_symlink()
    await far.finish()


@pytest.mark.parametrize("left_out", ["blob:none", "tree:0"])
async def test_a_partial_clone_is_sent_and_merged_with_its_origin_gone(world, far, left_out):
    commit(world.work, {"old": "2"})
    git(world.work, "config", "uploadpack.allowFilter", "true")
    clone = world.folder / "clone"
    git(world.work, "clone", f"--filter={left_out}", world.work.as_uri(), clone)
    git(clone, "remote", "set-url", "origin", world.folder / "gone")
    await far.create(worktree=True, cwd=str(clone))
    await do(far, "test $(git rev-list --count HEAD) = 3 && grep -q 2 old && touch new")
    commit(clone, {"theirs": ""})
    await far.act("session.merge", check="test -e theirs")
    assert (clone / "new").exists()
    await far.finish()


async def test_a_merge_is_fixed_checked_and_protected_there(world, far):
    check = "touch junk; echo spoilt >>big; git commit -qam Junk; ! grep -q bad old"
    fix = """
    if test -e .git/MERGE_HEAD; then echo bad >old; git rm -q gone; git commit -qa --no-edit
    elif ! git diff --quiet main -- guard; then git checkout main -- guard
    elif test -e draft; then rm draft
    else echo both >old; fi
    """
    commit(world.work, {"guard": "", "gone": "1"})
    hook(world.work, "pre-commit", "! test -e draft")
    await far.create(worktree=True, command=agent(fix), protect=["guard"])
    ended = await far.run("$ echo theirs >old; echo 2 >gone; echo 2 >guard")
    there = Path(ended["session"]["cwd"])
    (world.work / "gone").unlink()
    commit(world.work, {"old": "mine\n"})
    assert (await far.act("session.diff"))["conflicts"] == ["gone", "old"]
    assert "'reason': 'conflict'" in await refusal(far, "session.merge")
    await far.act("session.merge", fix=True, check=check)
    assert git(world.work, "diff", "--name-only", "HEAD^") == "old"
    assert git(world.work, "show", "HEAD:old") == "both"
    assert git(there, "rev-parse", "HEAD") == git(world.work, "rev-parse", "HEAD")
    assert git(there, "status", "--porcelain") == ""

    await far.run("$ touch draft new")
    assert "'reason': 'hook'" in await refusal(far, "session.merge")
    await far.act("session.update", auto_merge=True, squash=True)
    await far.run("$ git add new; git commit -qm New", until="true")
    assert await work_at_rest(far) == "merged"
    assert git(world.work, "diff", "--name-only", "HEAD^") == "new"
    assert (await far.act("session.remove"))["losses"] == []
    await far.finish(None)


async def test_what_a_check_wrote_stays_away_if_it_was_cancelled_with_the_link_down(world, far):
    await far.create(worktree=True)
    there = await do(far, "touch work")
    commit(world.work, {"theirs": ""})
    writes = f"echo 2 >old; rm .gitignore; git init -q inner; touch inner/a junk {far.gate}"
    merging = world.start("merge", "s", "--check", f"{writes}; sleep 1000")
    await eventually(far.gate.exists)
    far.cut()
    await far.act("session.cancel")
    await merging.finished()
    assert "--no-check" in await refusal(far, "session.merge")
    far.mend()
    await do(far, "test -e .env && ! test -e junk -o -e inner -o -e theirs")
    assert await changed(far) == ({"work": "added"}, None)
    assert git(there, "show", "refs/undone:old") == "2"
    await far.finish()


async def test_a_merge_that_waits_for_its_machine_holds_no_target_and_can_be_cancelled(world, far):
    await far.create(worktree=True)
    await do(far, "touch work")
    waits = f'touch {far.gate}.met; until [ -e {far.gate} ]; do sleep .02; done; exec "$0" "$@"'
    far.configure(program=["sh", "-c", waits, COMMAND])
    await far.act("session.stop_agent")
    await far.daemon.act(
        "session.create", name="b", agent="demo", cwd=str(world.work), worktree=True
    )
    (world.home / "worktrees/b/other").touch()
    merging = world.start("merge", "s", "--check", "test -e other")
    await eventually(far.gate.with_suffix(".met").exists)
    await far.act("session.cancel")
    await merging.finished()
    assert ends(world.stored())[-1] == ("cancelled", "user")
    await far.act("session.start_merge")
    await eventually((world.home / "worktrees/s.merge/intent").exists)
    await far.act("session.merge", "b")
    far.gate.touch()
    assert await work_at_rest(far) == "merged"
    assert len(of_type(await far.finish(hosts=2), "check.started")) == 2


@pytest.mark.linux("/dev/full")
async def test_a_full_disk_here_is_no_internal_error():
    class Runtime:
        async def call(self, operation):
            return operations.Piece(data="AAAA")

    with pytest.raises(InvalidRequest, match="No space left"):
        await transfer.fetch(Runtime(), "pack", Path("/dev/full"))
