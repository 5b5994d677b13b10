"""A shutdown is a cancel scope that every turn observes: it records Stopped, and sets `done`."""

import itertools
from contextlib import suppress

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from kandev_trio.backend import actions
from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol import requests as r
from kandev_trio.protocol.errors import Unavailable
from kandev_trio.storage import store
from tests.session.machine import DIED, LOGGED_OUT, RATE_LIMITED
from tests.supervisor.memory import CANCELLED, END_TURN
from tests.supervisor.phases import PHASES, turn_in
from tests.supervisor.rig import GRACE, judge, on_mock_clock

LAST_WORDS = {
    "cancelled": (CANCELLED,),
    "end_turn": (END_TURN,),
    "an error": (link.Answered(fault=LOGGED_OUT),),
    "an error that would be retried": (link.Answered(fault=RATE_LIMITED),),
    "it dies": (link.Gone(fault=DIED),),
    "nothing": (),
}


def assert_stopped(rig, *turns):
    """Each has `done` set, is stopped in the store too, and nothing is called a failure."""
    for turn in turns:
        assert turn.done.is_set()
        assert turn.turn.outcome == "stopped"
        assert turn.turn.reason == "backend_shutdown"
    assert [end.outcome for end in rig.events(e.TurnEnded)] == ["stopped"] * len(turns)
    assert not rig.events(e.AgentFailed)


@pytest.mark.parametrize("phase", PHASES)
@on_mock_clock
async def test_a_turn_in_any_phase_observes_the_shutdown_and_is_stopped(rig, phase):
    async with rig.booted():
        turn = await turn_in(rig, phase)
        behind = await rig.prompt()

    assert_stopped(rig, turn, behind)
    assert not any(process.is_alive for process in rig.processes)
    assert trio.current_time() == 0, "it waited for something"


@pytest.mark.parametrize("says", LAST_WORDS)
@on_mock_clock
async def test_a_turn_is_stopped_whatever_its_agent_then_says(rig, says):
    rig.manners.on_cancel = LAST_WORDS[says]
    async with rig.booted(retry_for=60):
        turn = await rig.prompt(until="make test")

    assert_stopped(rig, turn)
    assert rig.process().got(link.Cancel)


@pytest.mark.parametrize("says", LAST_WORDS)
@on_mock_clock
async def test_the_flag_outranks_what_arrives_before_the_scope_is_cancelled(rig, says):
    async with rig.booted() as boot:
        turn = await rig.prompt()

        rig.process().report(*LAST_WORDS[says])
        boot.shutdown.begin()

    assert_stopped(rig, turn)


@on_mock_clock
async def test_a_check_that_passes_during_the_shutdown_does_not_complete_its_turn(rig):
    async with rig.booted() as boot:
        turn = await turn_in(rig, "Checking")

        rig.process().exit(0)
        boot.shutdown.begin()

    assert_stopped(rig, turn)


@on_mock_clock
async def test_the_agents_last_words_belong_to_the_stopped_turn(rig):
    rig.manners.on_cancel = (e.MessageChunk(text="I was about to"), CANCELLED)
    async with rig.booted():
        turn = await rig.prompt()

    assert turn.text == "I was about to"


@on_mock_clock
async def test_whoever_sees_done_finds_the_outcome_in_the_store(rig):
    async with rig.booted() as boot:
        turn = await rig.prompt()

        boot.shutdown.begin()
        await turn.done.wait()

        assert_stopped(rig, turn)


@on_mock_clock
async def test_the_shutdown_ends_within_its_grace_however_many_agents_ignore_everything(rig):
    rig.manners.on_cancel, rig.manners.heeds_stop = (), False
    async with rig.booted():
        turns = [await rig.prompt(f"session {number}") for number in range(8)]

    assert 0 < trio.current_time() <= GRACE
    assert {turn.turn.outcome for turn in turns} == {"stopped"}
    assert not any(process.is_alive for process in rig.processes)


@on_mock_clock
async def test_a_hurried_shutdown_skips_the_waiting_but_not_the_recording(rig):
    rig.manners.on_cancel, rig.manners.heeds_stop = (), False
    async with rig.booted() as boot:
        turn = await rig.prompt()
        boot.shutdown.begin()
        await trio.sleep(1)

        boot.shutdown.hurry()

    assert_stopped(rig, turn)
    assert trio.current_time() == 1


@pytest.mark.parametrize("phase", PHASES)
@on_mock_clock
async def test_a_hosts_cancel_is_an_orderly_shutdown(rig, phase):
    with trio.CancelScope() as host:
        async with rig.booted():
            turn = await turn_in(rig, phase)

            host.cancel()
            await trio.sleep_forever()

    assert host.cancelled_caught
    assert_stopped(rig, turn)
    assert all(each.got(link.Stop) for each in rig.processes if each.is_agent)


@on_mock_clock
async def test_a_hosts_exception_stops_the_turns_and_comes_out_as_itself(rig):
    with pytest.raises(ZeroDivisionError):
        async with rig.booted():
            turn = await rig.prompt()

            raise ZeroDivisionError

    assert_stopped(rig, turn)


@on_mock_clock
async def test_no_prompt_is_admitted_once_the_flag_is_set(rig):
    async with rig.booted() as boot:
        await rig.prompt()

        boot.shutdown.begin()

        with pytest.raises(Unavailable):
            await rig.prompt()


@on_mock_clock
async def test_a_stopped_turn_is_resumed_in_its_conversation(rig):
    async with rig.booted():
        await rig.prompt(text="fix the parser")
    first = rig.process()

    async with rig.booted():
        await rig.perform(r.ResumeSession(session_id="fix"))

        assert rig.process().order.conversation_id == f"c_{first.id}"
        assert "fix the parser" in rig.process().got(link.Prompt)[0].text


@pytest.mark.parametrize("phase", PHASES)
@on_mock_clock
async def test_a_crash_in_any_phase_is_recorded_by_the_next_boot(rig, phase):
    async with rig.booted():
        await turn_in(rig, phase)
        restore = rig.crash()
    restore()

    async with rig.booted():
        assert [end.reason for end in rig.events(e.TurnEnded)] == ["backend_crash"]


@pytest.mark.parametrize("phase", PHASES)
@on_mock_clock
async def test_a_shutdown_that_keeps_turns_leaves_them_to_the_next_boot(rig, phase):
    async with rig.booted() as boot:
        await turn_in(rig, phase)
        boot.shutdown.begin(keep_turns=True)
    assert not rig.events(e.TurnEnded)

    rig.judge = judge
    rig.manners.comes_up = True
    async with rig.booted():
        await wait_all_tasks_blocked()
        while rig.session().state.queue:
            process = rig.process()
            if not process.is_agent:
                process.exit(0)
            elif process.is_ready:
                process.answer()
            else:
                process.come_up()
            await wait_all_tasks_blocked()

    assert [end.outcome for end in rig.events(e.TurnEnded)] == ["completed"]
    assert sum(len(process.got(link.Prompt)) for process in rig.processes) == 1


@on_mock_clock
async def test_a_cancel_after_the_shutdown_has_ended_is_stored(rig):
    async with rig.booted() as boot:
        await rig.prompt()
        boot.shutdown.begin()
        await trio.sleep(GRACE)
        await rig.perform(r.CancelTurns(session_id="fix"))

    async with rig.booted(resume_stopped=True):
        assert rig.session().info.state == "stopped"


@on_mock_clock
async def test_a_cancel_that_can_have_no_effect_is_refused(rig):
    cancel = r.CancelTurns(session_id="fix")
    async with rig.booted() as boot:
        await rig.prompt()
        boot.shutdown.begin(keep_turns=True)
        with pytest.raises(Unavailable):
            await actions.perform(boot, cancel)

    async with rig.booted() as boot:
        assert rig.session().info.state == "running"
    with pytest.raises(Unavailable):
        await actions.perform(boot, cancel)


@on_mock_clock
async def test_a_cancel_after_the_boot_is_no_error_if_nothing_is_unfinished(rig):
    cancel = r.CancelTurns(session_id="fix")
    async with rig.booted() as boot:
        await rig.prompt()
        await actions.perform(boot, cancel)
        await rig.session().until(lambda: not rig.session().state.queue)
    assert await actions.perform(boot, cancel) == r.Done()


@on_mock_clock
async def test_a_prompt_whose_commit_a_signal_interrupts_is_stopped(rig, monkeypatch):
    async with rig.booted() as boot:
        await rig.create()
        save = rig.session().repository.save

        def signalled(*arguments):
            boot.shutdown.begin()
            save(*arguments)

        monkeypatch.setattr(rig.session().repository, "save", signalled)
        await actions.perform(boot, r.SendPrompt(session_id="fix", prompt="a"))
        await boot.subscriptions.closed.wait()
        assert rig.session().info.last_turn.reason == "backend_shutdown"


@on_mock_clock
async def test_a_prompt_at_any_step_of_a_handover_is_synced_or_refused(rig, monkeypatch):
    syncs = []
    monkeypatch.setattr(store, "_sync_log", syncs.append)
    for step in itertools.count():
        async with rig.booted() as boot:
            await rig.prompt()
            boot.shutdown.begin(keep_turns=True)
            for _ in range(step):
                await trio.lowlevel.checkpoint()
            is_over = boot.subscriptions.closed.is_set()
            syncs.clear()
            with suppress(Unavailable):
                await actions.perform(boot, r.SendPrompt(session_id="fix", prompt="more"))
                assert syncs
        if is_over:
            break
