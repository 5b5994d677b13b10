"""One turn's life: its own scope, its deadlines, and a link that breaks under it."""

from unittest.mock import patch

import pytest
import trio
from trio.testing import wait_all_tasks_blocked

from kandev_trio.backend import actions
from kandev_trio.backend.folders import Folder
from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol import requests as r
from tests.supervisor.phases import PHASES, SlowIO, turn_in
from tests.supervisor.rig import on_mock_clock

CANCEL = r.CancelTurns(session_id="fix")


@on_mock_clock
async def test_a_failed_check_goes_back_to_the_agent_until_it_passes(rig):
    async with rig.booted():
        await rig.prompt(until="make test")
        agent = rig.process()

        for exit_status in (1, 0):
            agent.answer()
            await wait_all_tasks_blocked()
            rig.process().exit(exit_status, "3 failed")
            await wait_all_tasks_blocked()

        assert "3 failed" in agent.got(link.Prompt)[1].text
        assert [end.reason for end in rig.events(e.TurnEnded)] == ["check_failed", "end_turn"]


# A turn is a cancel scope.


@pytest.mark.parametrize("phase", ["Preparing", "Judging"])
@on_mock_clock
async def test_a_turns_own_scope_ends_its_io_when_it_is_cancelled(rig, phase):
    async with rig.booted():
        await turn_in(rig, phase, slow := SlowIO())
        assert slow.is_running

        await rig.perform(CANCEL)

        assert not slow.is_running


@pytest.mark.parametrize("phase", PHASES)
@on_mock_clock
async def test_a_cancel_in_any_phase_ends_that_turn_at_once_and_no_other_sessions(rig, phase):
    async with rig.booted():
        other = await rig.prompt("other")
        turn = await turn_in(rig, phase)

        await rig.perform(CANCEL)

        assert turn.done.is_set()
        assert turn.turn.outcome == "cancelled"
        assert not any(each.is_alive for each in rig.processes if not each.is_agent)
        assert not other.done.is_set()


# Deadlines.


@on_mock_clock
async def test_a_timeout_goes_from_cancel_to_stop_to_kill(rig):
    rig.manners.on_cancel, rig.manners.heeds_stop = (), False
    async with rig.booted():
        turn = await rig.prompt(timeout=60)

        ended = await turn.wait()

        assert rig.process().got_at(link.Cancel) == [60]
        assert rig.process().got_at(link.Stop) == [63]
        assert rig.process().ended_at == 67
        assert ended.reason == "timeout"


@on_mock_clock
async def test_a_timeout_ends_a_schemas_endless_comparison(rig):
    rig.judge = slow = SlowIO()
    async with rig.booted():
        turn = await rig.prompt(timeout=60, output_schema={"type": "object"})
        rig.process().answer("{}")

        ended = await turn.wait()

        assert ended.reason == "timeout"
        assert trio.current_time() == 60
        assert not slow.is_running


@on_mock_clock
async def test_a_request_that_nobody_answers_is_denied_in_time(rig):
    async with rig.booted(permission_timeout=120):
        await rig.prompt()
        rig.process().ask()

        await trio.sleep(121)

        assert rig.process().got_at(link.Permit) == [120]
        assert rig.process().got(link.Permit)[0].option_id == "reject_once"


@on_mock_clock
async def test_an_idle_agent_is_stopped_and_the_next_turn_loads_its_conversation(rig):
    async with rig.booted(idle_agent_timeout=600):
        await rig.prompt()
        first = rig.process()
        await trio.sleep(100)
        first.answer()

        await trio.sleep(601)

        assert first.ended_at == 700
        assert [each.reason for each in rig.events(e.AgentStopped)] == ["idle"]
        assert not rig.session().has_task
        await rig.prompt()
        assert [each.resumed for each in rig.events(e.AgentStarted)] == [False, True]


# The link.


@pytest.mark.parametrize("seconds", [0, 5])
@pytest.mark.parametrize("rounds", range(8))
@on_mock_clock
async def test_a_dropped_link_loses_and_doubles_nothing(rig, rounds, seconds):
    """It breaks after so many rounds of the scheduler, with words and an approval on their way."""
    async with rig.booted():
        turn = await rig.prompt()
        agent = rig.process()
        agent.ask()
        await wait_all_tasks_blocked()
        for word in "abc":
            agent.say(word)
        respond = r.Respond(session_id="fix", permission_id="p_1", option_id="allow_once")
        await actions.perform(rig.boot, respond)
        for _ in range(rounds):
            await trio.lowlevel.checkpoint()

        rig.agentctl.drop_link(seconds)
        agent.answer("d")
        ended = await turn.wait()
        await wait_all_tasks_blocked()

        assert ended.outcome == "completed"
        assert turn.text == "abcd"
        assert [type(message) for _, message in agent.heard] == [link.Prompt, link.Permit]


@on_mock_clock
async def test_a_prompt_that_is_cancelled_while_the_link_is_down_never_reaches_the_agent(rig):
    async with rig.booted():
        await rig.prompt()
        rig.process().answer()
        await wait_all_tasks_blocked()
        await actions.perform(rig.boot, r.SendPrompt(session_id="fix", prompt="delete it all"))
        await rig.session().changes.until(lambda: rig.session().state.queue[0].started)
        rig.agentctl.drop_link(1)

        await rig.perform(CANCEL)
        await trio.sleep(2)

        assert [prompt.text for prompt in rig.process().got(link.Prompt)] == ["go"]
        assert rig.events(e.TurnEnded)[-1].outcome == "cancelled"


@on_mock_clock
async def test_an_answer_from_before_the_shutdown_counts_even_if_it_is_read_during_it(rig):
    async with rig.booted() as boot:
        await rig.prompt()
        boot.shutdown.begin(keep_turns=True)
    rig.process().answer()

    async with rig.booted():
        pass

    assert [end.outcome for end in rig.events(e.TurnEnded)] == ["completed"]


@on_mock_clock
async def test_the_runtimes_death_fails_the_turn_that_ran_and_leaves_the_others_unsent(rig):
    async with rig.booted(max_running_turns=1):
        running, waiting = await rig.prompt("a"), await rig.prompt("b")

        rig.agentctl.die()

        assert (await running.wait()).outcome == "failed"
        assert (await waiting.wait()).outcome == "stopped"
        assert waiting.turn.reason == "agentctl_exited"


@on_mock_clock
async def test_an_idle_agents_death_is_not_the_end_of_a_turn_that_is_still_preparing(rig):
    async def take_a_while(*args):
        await trio.sleep(5)

    async with rig.booted():
        await rig.prompt()
        rig.process().answer()
        await wait_all_tasks_blocked()
        with patch.object(Folder, "prepare", take_a_while):
            turn = await rig.prompt()
            rig.process().die()
            await trio.sleep(6)
        rig.process().answer()
        await turn.done.wait()

    assert turn.turn.reason == "end_turn"


@on_mock_clock
async def test_a_prompt_that_a_cap_stops_at_once_is_not_its_own_earlier_one(rig):
    async with rig.booted(max_cost=1):
        await rig.prompt()
        rig.process().report(link.Metered(cost=1))
        rig.process().answer()
        await wait_all_tasks_blocked()
        first, second = [
            await rig.perform(r.SendPrompt(session_id="fix", prompt=it)) for it in "ab"
        ]
        assert first.unsent == ()
        assert [turn.id for turn in second.unsent] == [first.turn_id]
