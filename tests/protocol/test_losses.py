"""When a removal may go ahead."""

import pytest

from kandev_trio.protocol import work
from kandev_trio.protocol.errors import WouldLoseWork
from kandev_trio.protocol.work import Loss

FILE, COMMIT = Loss(kind="file", name="a", detail="new"), Loss(kind="commit", name="a")


@pytest.mark.parametrize(
    ("found", "force", "expect", "goes"),
    [
        ([], False, None, True),
        ([FILE], False, None, False),
        ([FILE], True, None, True),
        ([FILE], True, [], False),
        ([FILE], False, [FILE, COMMIT], True),
        ([FILE], False, [Loss(kind="file", name="a", detail="changed")], True),
        ([FILE, COMMIT], True, [FILE], False),
    ],
)
def test_only_what_was_given_up_may_go(found, force, expect, goes):
    if goes:
        work.check("s", found, force=force, expect=expect)
    else:
        with pytest.raises(WouldLoseWork):
            work.check("s", found, force=force, expect=expect)


def test_a_long_list_is_cut_but_counted_and_hides_no_other_kind():
    files = [Loss(kind="file", name=f"f{n}") for n in range(1000)]
    shown = work.describe([*files, COMMIT])
    assert len(shown.splitlines()) < 30
    for part in ("1000 files", "and 980 more", "1 unmerged commit"):
        assert part in shown
