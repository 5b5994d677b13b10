"""A file system that hangs as one agent starts holds up nothing else."""

import threading

import pytest

from kandev_trio.agentctl import handler
from kandev_trio.agentctl.faults import StartFailed
from kandev_trio.protocol import link


@pytest.mark.parametrize("lookup", ["fill_mcp_servers", "local_zone"])
async def test_a_lookup_that_hangs_fails_the_start_in_time(monkeypatch, lookup):
    released = threading.Event()
    monkeypatch.setattr(handler, lookup, lambda _: released.wait(10))
    start = link.Start(command=("agent",), cwd="/", env={}, tag="", timeout=0.05)
    try:
        with pytest.raises(StartFailed) as failure:
            await handler.run_agent(start, None, None, None, None)
    finally:
        released.set()
    assert failure.value.fault.stage is link.Stage.START
    assert "start_timeout" in failure.value.fault.message
