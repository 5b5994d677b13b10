"""Work grows no faster than its job, and a refusal leaves nothing. Work is counted, not timed."""

import difflib
import gc
import json
import random
import sys
import tracemalloc
from contextlib import contextmanager

import pytest
import trio

import kandev_trio
from kandev_trio.backend.digest import Digest
from kandev_trio.cli.commands.session_flags import read_json
from kandev_trio.cli.render.patch import hunks
from kandev_trio.protocol import events as e
from kandev_trio.protocol import limits, link
from kandev_trio.protocol.payloads import Diff, EditPayload, ShellPayload
from kandev_trio.protocol.prompts import Attachment, within_limit
from tests.gateway.test_api import serving
from tests.harness import git, make_repository
from tests.session.machine import Driver, tool


@contextmanager
def counting_calls():
    """Count the calls that Python code makes in the block, of built-in functions too."""
    calls = []
    sys.setprofile(lambda *_: calls.append(None))
    try:
        yield calls
    finally:
        sys.setprofile(None)


def test_a_diff_of_ten_times_the_lines_takes_ten_times_the_calls():
    def cost(entries):
        old, new = (
            [line for n in range(entries) for line in (f"msgid {n}", f"msgstr {n}" * filled, "")]
            for filled in (0, 1)
        )
        with counting_calls() as calls:
            lines = list(hunks(old, new))
        assert sum(line.startswith("+") for line in lines) == entries
        return len(calls)

    assert cost(1000) < 11 * cost(100)


def test_a_diff_is_laid_out_as_a_unified_diff():
    chance = random.Random(1)
    for _ in range(200):
        old = [f"line {n}" for n in range(chance.randrange(40))]
        new = old.copy()
        for at in range(chance.randrange(3), len(old) + 1, chance.randrange(9, 20)):
            new[at : at + chance.randrange(3)] = [f"new {at}"] * chance.randrange(3)
        assert list(hunks(old, new)) == list(difflib.unified_diff(old, new, lineterm=""))[2:]


def test_a_comment_makes_a_file_no_harder_to_read(tmp_path):
    def cost(text):
        (tmp_path / "f").write_text(text)
        with counting_calls() as calls:
            read_json(tmp_path / "f")
        return len(calls)

    cost("{}")  # The imports.
    assert cost("// mine\n" + json.dumps([{"a": "b"}] * 1000)) < 2 * cost("{}")


def history_of(rounds):
    """A long turn, one that edits and answers, and one that is cancelled before it says a word."""
    session = Driver()
    turns = [session.prompt(text) for text in ("long", "short", "cut off")]
    shell = e.ToolUpdated(
        tool_call_id="s", title="", status="completed", payload=ShellPayload(command="ls")
    )
    payload = EditPayload(path="/project/a", diffs=(Diff(path="/project/a", new_text=""),))
    edit = e.ToolUpdated(tool_call_id="c", title="", status="pending", payload=payload)
    flood = [e.MessageChunk(text="word "), shell] * rounds
    for items, stop_reason in (
        ([*flood, edit, tool("c", "completed")], "end_turn"),
        ([e.MessageChunk(text="done")], "end_turn"),
        ([], "cancelled"),
    ):
        session.start_turn()
        session.report(*items, link.Answered(stop_reason=stop_reason))
    return session, turns[1]


async def test_a_report_and_a_result_cost_the_same_after_ten_times_the_events():
    async def cost(rounds):
        session, turn = history_of(rounds)
        journal, digest, steps = session.repository.journal, Digest("/project"), []
        session._store._connection.set_progress_handler(lambda: steps.append(None), 1)
        await digest.read(journal)
        assert (digest.history.last_answer, digest.history.files_changed) == ("done", ("a",))
        assert (await journal.said_in(turn, journal.last_seq)).text == "done"
        counted = len(steps)
        assert digest.history == session.history
        return counted

    assert await cost(1000) < 1.2 * await cost(100)


async def test_a_refused_request_is_freed_at_once(world):
    """Not by the cycle collector, which counts objects and not their size."""
    refused = [
        {"session_id": "work", "prompt": "a" * (limits.PROMPT_BYTES + 1)},
        {"session_id": "nobody", "prompt": "a" * limits.MIB},
        {"session_id": "work", "prompt": "a" * limits.MIB, "until": 1},
        {"session_id": "work", "prompt": "a" * limits.MIB, "output_schema": {"type": "text"}},
    ]

    async def send_all():
        for payload in refused:
            assert (await api.http("POST", "/api/v1/actions/session.prompt", payload))[0] >= 400
            assert (await socket.ask("session.prompt", **payload))["type"] == "error"

    async with serving(world) as api, api.ws() as socket:
        await send_all()
        gc.disable()
        tracemalloc.start()
        try:
            await send_all()
            before, _ = tracemalloc.get_traced_memory()
            gc.collect()
            assert before - tracemalloc.get_traced_memory()[0] < limits.MIB / 2
        finally:
            tracemalloc.stop()
            gc.enable()


async def test_a_body_that_is_declared_too_large_is_refused_before_it_is_sent(world):
    async with serving(world) as api, await trio.open_tcp_stream("127.0.0.1", api.port) as stream:
        head = f"Host: 127.0.0.1:{api.port}\r\nAuthorization: Bearer {api.token}\r\n"
        line = "POST /api/v1/actions/session.list HTTP/1.1\r\n"
        await stream.send_all(f"{line}{head}Content-Length: {2**40}\r\n\r\n".encode())
        assert (await stream.receive_some()).startswith(b"HTTP/1.1 413")


def test_no_attachment_is_read_once_they_are_over_the_limit():
    files = iter([Attachment(uri="a", media_type="text/plain", data="a" * 8 * limits.MIB)] * 10)
    with pytest.raises(kandev_trio.InvalidRequest, match="20 MiB"):
        list(within_limit(files))
    assert len(list(files)) == 7


async def test_a_prompt_that_cannot_be_sent_is_refused_before_anything_is_made(world):
    make_repository(world.work)
    (log := world.folder / "log").write_text("\x1b" * 6 * limits.MIB)
    (deep := world.folder / "deep").write_text('{"properties": {"a": ' * 55 + "{}" + "}}" * 55)
    for flags, cause in ((("--attach", log), "32 MiB"), (("--output-schema", deep), "too deeply")):
        refused = await world.cli("run", "--agent", "demo", "--worktree", *flags, "hi")
        assert refused.status == 2
        assert cause in refused.err
    assert not git(world.work, "branch", "--list", "kandev-trio/*")
    assert not (world.home / "state.db").exists()
