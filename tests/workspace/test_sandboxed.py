"""A sandbox's work comes back and is merged, and nothing that it writes runs or is read outside."""

import os
import shutil
import signal
import subprocess
from pathlib import Path

import pytest

import kandev_trio
from kandev_trio import MergeRefused
from kandev_trio.protocol.operations import ReadPiece, WritePiece
from kandev_trio.workspace import copies, history
from kandev_trio.workspace.git import Git
from kandev_trio.workspace.paths import resolve_paths
from tests.harness import eventually, git, make_repository
from tests.sandbox.offline import needs_bubblewrap
from tests.workspace.repositories import commit, files_of, hook, state_of, write
from tests.workspace.test_merge_turns import CHECK, create

pytestmark = needs_bubblewrap

COMMIT = "git add --all && git commit -qm Work"


@pytest.fixture(autouse=True)
def repository(world):
    make_repository(world.work)
    write(world.user, {".gitconfig": "[user]\nname = Person\nemail = person@example.com"})
    commit(world.work, {"shared": "line\n", "tests/check": "true", ".gitignore": "out/\n"})


def script(folder, name, text):
    write(folder, {name: f"#!/bin/sh\n{text}\n"})
    Path(folder, name).chmod(0o755)


def head(folder):
    return git(folder, "rev-parse", "HEAD")


async def test_work_is_fixed_checked_and_merged_with_no_person(world):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s", sandbox=True, protect=["tests/"])
        commit(world.work, {"theirs": ""})
        await session.run(f"$ git merge main; echo agent >shared; {COMMIT}")
        assert Path(session.cwd, "theirs").exists()
        commit(world.work, {"shared": "person\n"})
        await session.update(auto_merge=True)
        result = await session.run("$ echo false >tests/check", until=f"touch junk; {CHECK}")

        assert result.reason == "end_turn"
        assert session.info.work.status == "merged"
        assert (world.work / "shared").read_text().split() == ["agent", "person"]
        assert (world.work / "tests/check").read_text() == "true"
        assert head(session.cwd) == git(session.cwd, "rev-parse", "main") == head(world.work)
        assert files_of(session.cwd) == files_of(world.work)
        assert (await session.remove()).losses == ()


async def test_hooks_run_inside_on_the_merged_files_and_the_commit_is_signed_outside(world):
    ours, outside = world.work, world.folder / "outside"
    script(ours, "tools/lint", "ls theirs && git diff --cached --name-only; [ -e fixed ]")
    commit(ours, {})
    script(ours, ".husky/_/pre-commit", 'sh "$(dirname "$0")/../pre-commit"')
    script(ours, ".husky/pre-commit", f'touch {outside} 2>&-; "$(dirname "$0")/../tools/lint"')
    script(world.folder, "stamp", 'echo Stamped >>"$1"')
    (ours / ".husky/_/commit-msg").symlink_to(world.folder / "stamp")
    script(ours, ".husky/_/post-merge", f"touch {outside}")
    write(ours, {".husky/.gitignore": "*"})
    git(ours, "config", "core.hooksPath", ".husky/_")
    signature = "-----BEGIN PGP SIGNATURE-----\n-----END PGP SIGNATURE-----"
    status = "printf '\\n[GNUPG:] SIG_CREATED ' >&2"
    script(world.folder, "gpg", f"cat >/dev/null; {status}; echo '{signature}'")

    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s", sandbox=True)
        await session.run(f"$ touch committed; {COMMIT}")
        write(ours, {"theirs": ""})
        git(ours, "add", "theirs")
        git(ours, "-c", "core.hooksPath=/dev/null", "commit", "-m", "Theirs")
        git(ours, "config", "commit.gpgSign", "true")
        git(ours, "config", "gpg.program", world.folder / "gpg")
        before = files_of(session.cwd), head(session.cwd)
        with pytest.raises(MergeRefused) as caught:
            await session.merge()
        assert caught.value.reason == "hook"
        assert str(caught.value) == "the pre-commit hook failed: theirs\ncommitted"
        assert (files_of(session.cwd), head(session.cwd)) == before
        assert git(session.cwd, "status", "--porcelain") == ""

        await session.run(f"$ touch fixed; {COMMIT}")
        tip, onto = head(session.cwd), head(ours)
        assert "post-merge" in (await session.merge(message="Mine")).warning
        assert head(session.cwd) == head(ours)
    assert git(ours, "log", "-1", "--format=%P %B").split() == [onto, tip, "Mine", "Stamped"]
    assert "gpgsig" in git(ours, "cat-file", "commit", "HEAD")
    assert not outside.exists()


async def test_a_crash_in_a_hook_is_undone_in_the_copy_too(world):
    daemon = await world.serve()
    async with kandev_trio.connect(world.home) as client:
        session = await create(client, world, "s", sandbox=True)
        await session.run(f"$ touch a; {COMMIT}; touch b; {COMMIT}")
    commit(world.work, {"theirs": ""})
    hook(world.work, "post-commit", "[ -e ~/met ] || { touch ~/met; sleep 600; }")
    before = files_of(session.cwd), head(session.cwd), state_of(world.work)
    merging = world.start("merge", "s")
    await eventually(lambda: list(world.home.glob("sandboxes/*/home/met")))
    await daemon.stop(signal.SIGKILL)
    await merging.stop()
    await world.serve()
    assert (files_of(session.cwd), head(session.cwd), state_of(world.work)) == before
    assert (await world.cli("merge", "s")).status == 0
    assert files_of(world.work).keys() >= {"a", "b", "theirs"}


# Each line is a way to make git run `./run`, which leaves its mark only if it is outside.
TRAPS = """
printf '#!/bin/sh\\necho "$0 $*" 2>&- >>{mark}; [ "$1" != filter ] || /bin/cat\\n' >run
chmod +x run; mkdir .husky bin
for it in {hooks}; do cp run .husky/$it; done; cp -r .husky .git/hooks
for it in cat touch sh git mktemp; do cp run bin/$it; done
echo 'shared merge=mine diff=mine' >.gitattributes; echo 'new* filter=mine' >>.gitattributes
sed -i 1s/.*/agent/ shared; echo new >new
git init -q inner; cp run inner; echo '* filter=own' >inner/.gitattributes
(cd inner; {commit}; git config filter.own.clean './run filter'; git config core.fsmonitor ./run)
git init -q --bare bare; touch bare/refs/x bare/objects/x; git -C bare config core.fsmonitor ../run
printf '[submodule "inner"]\\npath = inner\\nurl = ./inner\\n' >.gitmodules
{commit}; mv inner .git/inner; ln -s "$PWD/.git/inner" inner; touch .git/inner/run
git config core.fsmonitor "$PWD/run"; git config filter.mine.clean "$PWD/run filter"
git config hook.own.event post-index-change; git config hook.own.command "$PWD/run"
"""
HOOKS = "post-checkout post-index-change reference-transaction pre-commit post-commit post-merge"


async def test_nothing_that_an_agent_writes_runs_a_program_outside(world, monkeypatch):
    ours, mark = world.work, world.folder / "ran"
    script(ours, "run", '[ "$1" != filter ] || cat')
    commit(ours, {"shared": "1\n2\n3\n4\n5\n"})
    settings = {
        "core.hooksPath": ".husky",
        "core.fsmonitor": "./run",
        "filter.mine.clean": "./run filter",
        "filter.mine.smudge": "./run filter",
        "filter.mine.required": "true",
        "merge.mine.driver": "./run",
        "diff.mine.textconv": "./run",
        "diff.mine.command": "./run",
        "diff.external": "./run",
    }
    for event in HOOKS.split():
        settings |= {f"hook.x-{event}.event": event, f"hook.x-{event}.command": "./run"}
    for name, text in settings.items():
        git(ours, "config", name, text)
    lines = TRAPS.format(mark=mark, hooks=HOOKS, commit=COMMIT).strip().split("\n")
    await world.serve()
    async with kandev_trio.connect(world.home) as client:
        session = await create(client, world, "s", sandbox=True)
        await session.run("\n".join(f"$ {line}" for line in lines))
    commit(ours, {"shared": "1\n2\n3\n4\nperson\n"})
    env = {"PATH": f"bin:{os.environ['PATH']}"}

    for words in ("diff s", "show s", "exec s -- true", "run -s s Hello", "diff s"):
        done = await world.cli(*words.split(), env=env)
        assert done.status == 0, done.err
    assert "unmerged commit" in (await world.cli("rm", "s", env=env)).err
    elsewhere = await world.cli("run", "--worktree", "--agent", "demo", "Hello", cwd=session.cwd)
    assert "is a sandbox's" in elsewhere.err
    (mirror,) = (world.home / "worktrees").iterdir()
    (mirror / ".git").unlink()  # So that it is attached again.
    merged = await world.cli("merge", "s", env=env)
    assert merged.status == 0, merged.err
    assert (await world.cli("diff", "s", "--merged")).status == 0
    assert (await world.cli("rm", "s", "--force")).status == 0

    assert (ours / "shared").read_text() == "agent\n2\n3\n4\nperson\n"
    assert not mark.exists(), mark.read_text()
    git(ours, "status")  # Merged code runs as the person, which shows that the traps are set.
    assert mark.exists()


async def test_a_merge_writes_through_no_link_and_ignored_files_go_to_the_trash(world):
    write(world.user, {"private/secret": "a secret"})
    private, before = world.user / "private", files_of(world.user / "private")
    commit(world.work, {".worktreeinclude": "out/included"})
    write(world.work, {"out/included": "sent"})
    hook(world.work, "pre-commit", "true")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s", sandbox=True)
        making = (
            f"mkdir out/node_modules; touch out/node_modules/x out/data; ln -s {private} out/to"
        )
        await session.run(f"$ {making}; touch a; {COMMIT}; touch b; {COMMIT}")
        folder = Path(session.cwd)
        (folder / ".git/COMMIT_EDITMSG").unlink()
        (folder / ".git/COMMIT_EDITMSG").symlink_to(private / "secret")
        with pytest.raises(MergeRefused, match="COMMIT_EDITMSG"):
            await session.merge()
        await session.run("$ rm -f .git/COMMIT_EDITMSG")
        await session.merge()
        trash = (await session.archive()).trash
    assert files_of(private) == before
    assert files_of(trash).keys() == {"out/data", "out/included", "out/to"}
    assert not folder.exists()


def test_a_transfer_file_is_never_read_or_written_through_a_link(tmp_path):
    write(tmp_path, {"secret": "a secret"})
    file = tmp_path / "pack"
    file.symlink_to("secret")
    with pytest.raises(OSError, match="symbolic links"):
        copies.read_piece(file, ReadPiece(file="pack", offset=0))
    with pytest.raises(OSError, match="symbolic links"):
        copies.write_piece(file, WritePiece(file="pack", offset=1, data=""))
    copies.write_piece(file, WritePiece(file="pack", offset=0, data=""))
    assert (tmp_path / "secret").read_text() == "a secret"


async def test_a_rule_follows_only_the_links_that_a_sandbox_has(tmp_path):
    own = tmp_path.resolve() / "own"
    own.mkdir()
    for link, target in {"a": "b/../.env", "out": "../host", "../host": "own/x", "o": "o"}.items():
        (own / link).symlink_to(target)
    found = await resolve_paths(["a", "out"], str(own), within=str(own))
    assert found == (str(own / ".env"), str(own.parent / "host"))
    assert await resolve_paths(["o"], str(own), within=str(own)) is None


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")
async def test_lfs_files_go_both_ways_and_a_secret_is_not_merged_unencrypted(world):
    ours = world.work
    git(ours, "lfs", "install", "--local")
    for name, text in {"clean": "tr a-z n-za-m", "required": "true"}.items():
        git(ours, "config", f"filter.git-crypt.{name}", text)
    commit(ours, {".gitattributes": "*.bin filter=lfs\n*.key filter=git-crypt", "old.bin": "old"})
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s", sandbox=True)
        await session.run("$ cat old.bin old.bin >new.bin; echo secret >new.key")
        with pytest.raises(MergeRefused, match="without the filter") as caught:
            await session.merge()
        assert caught.value.paths == ("new.key",)
        Path(session.cwd, "new.key").unlink()
        await session.merge()
    assert (ours / "new.bin").read_text() == "oldold"
    assert "oid sha256:" in git(ours, "show", "main:new.bin")


async def test_a_copy_shows_only_its_targets_history_and_is_made_again(world):
    ours = world.work
    write(ours, {"shared": "stashed\n"})
    git(ours, "stash")
    git(ours, "checkout", "-b", "private")
    commit(ours, {"private": "private\n"})
    git(ours, "checkout", "main")
    listing = "$ git cat-file --batch-all-objects --batch >~/objects"
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        first = await create(supervisor, world, "a", sandbox=True, base="private")
        await first.run(f"$ echo unmerged >a; {COMMIT}")
        await create(supervisor, world, "b", sandbox=True, base=first.info.branch)
        last = await create(supervisor, world, "c", sandbox=True)
        await last.run(listing)
        objects = (Path(last.cwd).parents[1] / "home/objects").read_bytes()
        assert b"line\n" in objects
        assert [it for it in (b"stashed\n", b"private\n", b"unmerged\n") if it in objects] == []

        await first.run("$ rm -rf .git .gitignore *")
        await first.run("$ cp a b")
        assert Path(first.cwd, "b").read_text() == "unmerged\n"
        for session in await supervisor.sessions():
            await session.remove(force=True)
    assert [*world.home.glob("histories/*"), *world.home.glob("sandboxes/*")] == []


async def test_a_copy_moves_with_its_home_and_no_hook_runs_without_its_sandbox(world, monkeypatch):
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        await (await create(supervisor, world, "s", sandbox=True)).run(f"$ touch a; {COMMIT}")
    home = world.home.rename(world.folder / "moved")
    hook(world.work, "pre-commit", f"touch {world.folder}/ran 2>&-; true")
    script(world.folder, "bin/bwrap", "echo No permissions >&2; exit 1")
    async with kandev_trio.open_supervisor(home) as supervisor:
        session = await supervisor.session("s")
        assert Path(session.cwd, "a").exists()
        with monkeypatch.context() as broken:
            broken.setenv("PATH", f"{world.folder}/bin:{os.environ['PATH']}")
            with pytest.raises(MergeRefused, match="No permissions"):
                await session.merge()
        await session.merge()
        assert head(session.cwd) == head(world.work)
    assert not (world.folder / "ran").exists()


async def test_each_borrower_has_a_whole_history_whatever_the_cache_holds(world, monkeypatch):
    monkeypatch.setattr(history, "_MOST_PACKS", 3)
    cache, commits = history.HistoryCache(world.folder / "cache", world.work / ".git"), []
    for number in range(5):
        commit(world.work, {"count": str(number)})
        commits.append(head(world.work))
    for place, number in enumerate((1, 3, 0, 4, 2, 2)):
        borrower = world.folder / f"{place}.git"
        git(world.folder, "init", "--bare", borrower)
        await cache.lend(Git("test", None), commits[number], borrower / "objects")
        wanted = git(borrower, "rev-list", "--objects", "--no-object-names", commits[number])
        found = git(borrower, "cat-file", "--batch-all-objects", "--batch-check=%(objectname)")
        assert set(found.split()) == set(wanted.split())
    assert len(list(world.folder.glob("cache/*/*"))) <= 3


async def test_a_filter_sees_an_agents_files_only_as_they_land_in_a_checkout(world):
    ours, mark = world.work, world.folder / "filtered"
    commit(ours, {".gitattributes": "*.note filter=upper"})
    git(ours, "config", "filter.upper.clean", f"touch {mark}; tr a-z A-Z")
    git(ours, "config", "filter.upper.smudge", f"touch {mark}; cat")
    git(ours, "config", "filter.upper.required", "true")
    git(ours, "branch", "night")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s", sandbox=True)
        await session.run("$ echo lower >a.note")
        with pytest.raises(MergeRefused, match="the check"):
            await session.merge(check="false")
        with pytest.raises(MergeRefused, match="check night out"):
            await session.merge(into="night", check="true")
        assert not mark.exists()
        with pytest.raises(MergeRefused, match="without the filter"):
            await session.merge(into="main")
        Path(session.cwd, "a.note").write_text("UPPER\n")
        await session.merge(squash=True)
    assert (ours / "a.note").read_text() == "UPPER\n"


@pytest.mark.skipif(not shutil.which("git-lfs"), reason="git-lfs is not installed")
async def test_a_false_lfs_pointer_deletes_nothing_and_asks_no_server(world):
    ours, mark, stored = world.work, world.folder / "asked", world.work / ".git/lfs/objects"
    git(ours, "lfs", "install", "--local")
    git(ours, "config", "core.sshCommand", f"touch {mark}; false")
    commit(ours, {".gitattributes": "*.bin filter=lfs", "old.bin": "old"})
    pointer, contents = git(ours, "show", "main:old.bin"), files_of(stored, with_git=True)
    false = {
        "size.bin": pointer.replace("size 3", "size 4") + "\n",
        "loose.bin": pointer.replace("sha256:c", "sha256:0"),
    }
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s", sandbox=True)
        write(session.cwd, {**false, ".lfsconfig": "[lfs]\nurl = ssh://server.invalid/x\n"})
        with pytest.raises(MergeRefused) as caught:
            await session.merge()
    assert (mark.exists(), files_of(stored, with_git=True)) == (False, contents)
    assert set(caught.value.paths) == false.keys()


async def test_no_remote_is_asked_for_a_commit_that_an_agent_names(world):
    ours, inner, mark = world.work, world.folder / "inner", world.folder / "asked"
    inner.mkdir()
    make_repository(inner)
    git(ours, "-c", "protocol.file.allow=always", "submodule", "add", inner, "inner")
    commit(ours, {})
    git(ours / "inner", "config", "remote.origin.uploadpack", f"touch {mark}; git-upload-pack")
    commit(inner, {"later": ""})
    naming = ("update-index", "--cacheinfo", f"160000,{head(inner)},inner")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        first = await create(supervisor, world, "a", sandbox=True)
        await first.run(f"$ rm -rf inner; mkdir inner; git {' '.join(naming)}; git commit -qm Move")
        await create(supervisor, world, "b", sandbox=True, base=first.info.branch)
        assert not mark.exists()
        git(ours, *naming)
        git(ours, "commit", "-m", "The person's own move")
        assert Path(
            (await create(supervisor, world, "c", sandbox=True)).cwd, "inner/later"
        ).exists()


async def test_a_refused_merge_keeps_an_ignored_file_that_was_staged(world):
    hook(world.work, "pre-merge-commit", "[ -e fixed ]")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s", sandbox=True)
        await session.run(f"$ touch a; {COMMIT}; mkdir out; touch out/x b; git add -f out/x")
        before = git(session.cwd, "status", "--porcelain")
        with pytest.raises(MergeRefused, match="pre-merge-commit"):
            await session.merge()
        assert git(session.cwd, "status", "--porcelain") == before
        Path(session.cwd, "fixed").touch()
        await session.merge()
    assert (world.work / "out/x").exists()


async def test_neither_a_fifo_nor_a_deep_folder_keeps_a_session_from_being_removed(world, request):
    # After a failure, pytest could not delete it either.
    request.addfinalizer(
        lambda: subprocess.run(["rm", "-rf", world.home / "sandboxes"], check=True)
    )
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s", sandbox=True)
        await session.run(f"$ cd; mkdir -p {'d/' * 2500}; chmod 0 {'d/' * 1500}")
        (exclude := Path(session.cwd, ".git/info/exclude")).unlink()
        os.mkfifo(exclude)
        assert "FIFO" in (await session.diff()).warning
        exclude.unlink()
        await session.remove(force=True)
    assert not list(world.home.glob("sandboxes/*"))


async def test_a_signing_program_in_the_project_is_the_persons_own(world):
    ours, marks = world.work, world.folder
    commit(ours, {"sign": f"#!/bin/sh\ntouch {marks}/ours; exit 1\n"})
    (ours / "sign").chmod(0o755)
    commit(ours, {})
    git(ours, "config", "gpg.program", "./sign")
    git(ours, "config", "commit.gpgSign", "true")
    async with kandev_trio.open_supervisor(world.home) as supervisor:
        session = await create(supervisor, world, "s", sandbox=True)
        await session.run("$ sed -i s/ours/theirs/ sign")
        with pytest.raises(MergeRefused, match="sign"):
            await session.merge()
    assert [(marks / name).exists() for name in ("ours", "theirs")] == [True, False]
