"""What a mirror takes in: nothing by halves, and nothing by a name that a machine has chosen."""

import hashlib
import io
import tarfile

import pytest

from kandev_trio.workspace import lfs, snapshot
from kandev_trio.workspace.git import Git, GitFailed
from tests.harness import git, make_repository
from tests.workspace.repositories import commit, files_of


async def test_files_that_cannot_all_be_written_are_put_back(tmp_path):
    make_repository(tmp_path)
    commit(tmp_path, {".gitattributes": "z filter=full\n", "a": "1", "z": "1"})
    commit(tmp_path, {"a": "2", "new": "2", "z": "2"})
    old, new = git(tmp_path, "rev-parse", "HEAD^", "HEAD").split()
    git(tmp_path, "reset", "--hard", old)
    (tmp_path / "mine").write_text("by hand")
    fails_for_new = {"clean": "cat", "smudge": "grep -q 1 && printf 1", "required": "true"}
    for name, text in fails_for_new.items():
        git(tmp_path, "config", f"filter.full.{name}", text)
    before = files_of(tmp_path)
    with pytest.raises(GitFailed, match="smudge filter full failed"):
        await snapshot.change_files(Git("test", None), tmp_path, old, new)
    assert files_of(tmp_path) == before


async def test_an_archive_of_lfs_contents_can_write_only_a_file_that_is_named_by_its_hash(tmp_path):
    (folder := tmp_path / "repository").mkdir()
    make_repository(folder)
    digest = hashlib.sha256(b"x").hexdigest()
    with tarfile.open(tmp_path / "tar", "w") as archive:
        link = tarfile.TarInfo(f"00/00/{'0' * 64}")
        link.type, link.linkname = tarfile.SYMTYPE, str(tmp_path)
        archive.addfile(link)
        for name in ("../../escaped", str(tmp_path / "escaped"), f"11/11/{digest}"):
            member = tarfile.TarInfo(name)
            member.size = 1
            archive.addfile(member, io.BytesIO(b"x"))
    before = files_of(tmp_path, with_git=True).keys()
    await lfs.unpack_from_copy(Git("test", None), folder, tmp_path / "tar")
    stored = f"repository/.git/lfs/objects/{digest[:2]}/{digest[2:4]}/{digest}"
    assert files_of(tmp_path, with_git=True).keys() - before == {stored}
