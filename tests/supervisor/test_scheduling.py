"""Which turn goes when: slots, and retries."""

from itertools import pairwise

import trio
from trio.testing import wait_all_tasks_blocked

from kandev_trio.protocol import events as e
from kandev_trio.protocol import link
from kandev_trio.protocol.values import evolve
from kandev_trio.session.chains import RETRY_SPACING_SECONDS
from tests.session.machine import RATE_LIMITED
from tests.supervisor.rig import EPOCH, on_mock_clock

HOUR = 3600


def at_work(rig):
    return [process for process in rig.processes if process.is_prompted]


def gaps(times):
    return [later - earlier for earlier, later in pairwise(times)]


@on_mock_clock
async def test_a_free_slot_goes_to_the_oldest_prompt(rig):
    async with rig.booted(max_running_turns=1):
        for number, name in enumerate("abacba"):
            await rig.prompt(name, text=str(number))

        order = []
        while at_work(rig):
            (agent,) = at_work(rig)
            order.append(agent.got(link.Prompt)[-1].text)
            agent.answer()
            await wait_all_tasks_blocked()

        assert "".join(order) == "012345"


@on_mock_clock
async def test_a_retry_gives_up_its_slot_while_it_waits_but_not_its_place(rig):
    async with rig.booted(max_running_turns=1, retry_for=60):
        for name in "abc":
            await rig.prompt(name)

        rig.process("a").fail(RATE_LIMITED)
        await trio.sleep(5)
        assert at_work(rig) == [rig.process("b")]
        rig.process("b").answer()
        await wait_all_tasks_blocked()

        assert at_work(rig) == [rig.process("a")]


@on_mock_clock
async def test_retries_back_off_for_hours_and_end_with_retry_for(rig):
    async with rig.booted(retry_for=2 * HOUR):
        await rig.prompt()
        session, agent = rig.session(), rig.process()

        while session.state.queue:
            agent.fail(RATE_LIMITED)
            await wait_all_tasks_blocked()
            await session.changes.until(lambda: not session.state.waiting_retry)
            await wait_all_tasks_blocked()

        times = agent.got_at(link.Prompt)
        for attempt, wait in enumerate(gaps(times), 1):
            least = min(2**attempt, 240)
            assert least - 0.001 <= wait <= least * 1.25 + 0.001
        assert 2 * HOUR - 300 <= times[-1] <= 2 * HOUR + 0.001
        assert session.info.state == "failed"


@on_mock_clock
async def test_a_retry_waits_until_the_provider_says_that_its_limit_lifts(rig):
    async with rig.booted(retry_for=HOUR, idle_agent_timeout=60):
        await rig.prompt()
        first = rig.process()

        first.fail(evolve(RATE_LIMITED, retry_at=e.timestamp(EPOCH + 900)))
        await trio.sleep(901)

        assert first.ended_at == 60, "no agent is kept only to wait"
        assert rig.process().got_at(link.Prompt) == [900]


@on_mock_clock
async def test_the_retries_of_one_account_are_spaced_apart(rig):
    async with rig.booted(retry_for=60):
        for name in "abcde":
            await rig.prompt(name)

        for agent in rig.processes:
            agent.fail(RATE_LIMITED)
        await trio.sleep(20)

        retried_at = sorted(agent.got_at(link.Prompt)[1] for agent in rig.processes)
        assert min(gaps(retried_at)) >= RETRY_SPACING_SECONDS - 0.001
