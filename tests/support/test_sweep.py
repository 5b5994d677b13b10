"""The sweep finds what is ours, and nothing else. These tests only look: they signal nothing."""

import os
import secrets

import psutil
import pytest

from kandev_trio.protocol.agent import TAG_VARIABLE
from kandev_trio.support.sweep import Scanner, Table, covers
from tests.harness import eventually


@pytest.mark.parametrize(
    ("tag", "found", "covered"),
    [
        ("home", "home/boot/x", True),
        ("home/boot/x", "home/boot/x", True),
        ("home/boot/x1", "home/boot/x12", False),
        ("home", "homely/boot", False),
        ("", "", False),
        ("", "/boot", False),
        ("home", "", False),
    ],
)
def test_a_tag_covers_only_what_lies_below_it(tag, found, covered):
    assert covers(tag, found) is covered


@pytest.mark.linux("the environment of sh and sleep")
async def test_it_finds_by_tag_and_by_descent_and_passes_over_the_rest(world):
    tag = secrets.token_hex(8)
    script = "env -i setsid sh -c 'echo up; exec sleep 600' & wait"
    ours = world.spawn("sh", "-c", script, env={TAG_VARIABLE: f"{tag}/boot/x"})
    for other in (f"{tag}0/boot/x", ""):
        world.spawn("sleep", "600", env={TAG_VARIABLE: other})
    await ours.prints("up")
    (scrubbed,) = psutil.Process(ours.pid).children()
    found, nothing = Table().find(tag), Table().find("")
    scrubbed.kill()
    assert {process.pid for process in found} == {ours.pid, scrubbed.pid}
    assert nothing == set()


def test_it_never_finds_this_process_or_its_ancestors():
    assert Table().find("", [psutil.Process(), psutil.Process(os.getppid())]) == set()


@pytest.mark.linux("the environment of sh and sleep")
async def test_a_shared_look_is_never_older_than_the_request(world):
    scanner, tag = Scanner(), secrets.token_hex(8)
    assert (await scanner.look()).find(tag) == set()
    late = world.spawn("sh", "-c", "echo up; exec sleep 600", env={TAG_VARIABLE: tag})
    await eventually(lambda: psutil.Process(late.pid).cmdline() == ["sleep", "600"])
    assert [process.pid for process in (await scanner.look()).find(tag)] == [late.pid]


@pytest.mark.linux("the environment of sh and sleep")
async def test_a_process_is_found_even_in_the_middle_of_an_exec(world, monkeypatch):
    monkeypatch.setattr("kandev_trio.support.sweep.EXEC_SECONDS", 30)
    tag, again = secrets.token_hex(8), 'exec sh -c "$0" "$0" $(($1 + 1))'
    restless = world.spawn("sh", "-c", again, again, 0, env={TAG_VARIABLE: tag})
    for _ in range(30):
        assert [process.pid for process in (await Scanner().look()).find(tag)] == [restless.pid]
