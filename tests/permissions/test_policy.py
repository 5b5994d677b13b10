"""Which requests need no person, and what an answer amounts to."""

from pathlib import PurePath

import pytest

from kandev_trio.permissions import answers, policy
from kandev_trio.permissions.matching import Place
from kandev_trio.protocol.config import Config
from kandev_trio.protocol.link import Asked
from kandev_trio.protocol.settings import Policy
from tests.session.machine import EVERY_OPTION, HOME, record_with, request

ALWAYS = ("allow_always", "reject_always")
INSIDE = ("/project/a.py",)


@pytest.mark.parametrize(
    ("permissions", "kinds", "reads", "choice"),
    [
        (Policy.ASK, EVERY_OPTION, INSIDE, "a person"),
        (Policy.ALLOW, EVERY_OPTION, None, "allow_once"),
        (Policy.ALLOW, ALWAYS, None, None),
        (Policy.DENY, EVERY_OPTION, INSIDE, "reject_once"),
        (Policy.DENY, ALWAYS, None, None),
        (Policy.READS, EVERY_OPTION, INSIDE, "allow_once"),
        (Policy.READS, EVERY_OPTION, None, "a person"),
        (Policy.READS, EVERY_OPTION, ("/elsewhere",), "a person"),
        (Policy.READS, ALWAYS, INSIDE, "a person"),
    ],
)
def test_a_policy_picks_by_kind_and_never_for_always(permissions, kinds, reads, choice):
    session = record_with(permissions=permissions)
    answer = policy.judge(
        Asked(request=request(kinds=kinds), reads_only=reads), session, Config(), HOME
    )
    assert (answer.option_id if answer else "a person") == choice


@pytest.mark.parametrize(
    ("cwd", "paths", "confined"),
    [
        ("/project", ["/project", "/project/a/b"], True),
        ("/project", [], False),
        ("/project", ["/project/a", "/other"], False),
        ("/project", ["/project-2/a"], False),
        (HOME.parent, [HOME.parent / "notes"], True),
        (HOME.parent, [HOME / "daemon.json"], False),
        (HOME.parent, [HOME.parent], False),
        (HOME / "worktrees/a", [HOME / "worktrees/a/file"], True),
        (HOME / "worktrees/a", [HOME / "worktrees/b/file"], False),
    ],
)
def test_reads_stay_in_the_folder_and_out_of_the_home(cwd, paths, confined):
    assert policy.reads_are_confined(tuple(map(str, paths)), Place(PurePath(cwd), HOME)) is confined


@pytest.mark.parametrize(
    ("option", "by", "allows", "denies"),
    [
        ("allow_once", "policy", True, False),
        ("allow_always", "user", True, False),
        ("reject_once", "timeout", False, True),
        (None, "user", False, True),
        (None, "policy", False, True),
        (None, "timeout", False, True),
        (None, "turn_ended", False, False),
        (None, "cancel", False, False),
    ],
)
def test_a_request_that_only_lapsed_is_neither_allowed_nor_denied(option, by, allows, denies):
    assert answers.allows(request(), option) is allows
    assert answers.denies(request(), option, by) is denies
