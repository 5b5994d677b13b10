"""The sweep does its work, or says that it could not, whatever goes wrong while it looks."""

import errno
import secrets
import signal
import sys
import threading

import psutil
import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from kandev_trio.protocol.agent import TAG_VARIABLE
from kandev_trio.support.sweep import Scanner, sweep

pytestmark = pytest.mark.linux("the environment of sh and sleep")

WITHOUT_DESCRIPTORS = """
import os, resource, sys, trio
from kandev_trio.support.sweep import sweep
async def main():
    resource.setrlimit(resource.RLIMIT_NOFILE, (0, 0))
    await sweep(sys.argv[1])
trio.run(main)
"""


@pytest.fixture
async def tagged(world):
    tag = secrets.token_hex(8)
    running = world.spawn("sh", "-c", "echo up; exec sleep 600", env={TAG_VARIABLE: tag})
    await running.prints("up")
    return tag, running


def failing_once(real, error):
    errors = [error]

    def call(*arguments):
        if errors:
            raise errors.pop()
        return real(*arguments)

    return call


async def test_with_no_descriptor_it_warns_and_returns(world):
    script = world.spawn(sys.executable, "-c", WITHOUT_DESCRIPTORS, secrets.token_hex(8))
    result = await script.finished()
    assert result.status == 0
    assert result.err.count("some may be left: Too many open files") == 1


@pytest.mark.parametrize("step", ["status", "environ", "send_signal"])
async def test_a_passing_shortage_hides_no_process(tagged, monkeypatch, caplog, step):
    tag, running = tagged
    real = getattr(psutil.Process, step)
    short = failing_once(real, OSError(errno.EMFILE, "Too many open files"))
    monkeypatch.setattr(
        psutil.Process, step, lambda p, *rest: (short if p.pid == running.pid else real)(p, *rest)
    )
    await sweep(tag)
    assert running.process.poll() == -signal.SIGKILL
    assert caplog.text == ""


@pytest.mark.parametrize("step", ["status", "environ"])
async def test_an_odd_error_about_other_processes_ends_nothing(tagged, monkeypatch, step):
    tag, running = tagged
    real = getattr(psutil.Process, step)

    def odd(process):
        if process.pid != running.pid:
            raise SystemError("returned a result with an exception set")
        return real(process)

    with monkeypatch.context() as patch:
        patch.setattr(psutil.Process, step, odd)
        await sweep(tag)
    assert running.process.poll() == -signal.SIGKILL


async def test_it_works_when_cancelled_and_no_thread_can_start(tagged, monkeypatch):
    tag, running = tagged
    refused = failing_once(trio.to_thread.run_sync, RuntimeError("can't start new thread"))
    monkeypatch.setattr(trio.to_thread, "run_sync", lambda work, **_: refused(work))
    with trio.move_on_after(0):
        await sweep(tag)
    assert running.process.poll() == -signal.SIGKILL


async def test_those_who_ask_during_a_look_share_the_next_one(monkeypatch):
    release, tables, scanner = threading.Event(), {}, Scanner()
    monkeypatch.setattr(psutil, "pids", lambda: release.wait(40) and [])

    async def look(name):
        tables[name] = await scanner.look()

    async with trio.open_nursery() as nursery:
        for name in ("early", "late", "later"):
            nursery.start_soon(look, name)
            await wait_all_tasks_blocked()
        assert not tables  # Trio runs while the look is held up.
        release.set()
    assert tables["early"] is not tables["late"]
    assert tables["late"] is tables["later"]


async def test_a_look_that_hangs_is_given_up(monkeypatch, caplog, autojump_clock):
    release = threading.Event()
    monkeypatch.setattr(psutil, "pids", lambda: release.wait(40) and [])
    await sweep(secrets.token_hex(8))
    release.set()
    assert "some may be left: no answer" in caplog.text
