"""When an agent's tool calls are a loop, as agentctl sees them."""

import pytest

from kandev_trio.agentctl.tool_calls import ToolCalls
from kandev_trio.protocol.link import Looping


def shell(command, status="failed"):
    return {"kind": "execute", "title": "Run", "rawInput": {"command": command}, "status": status}


MAKE, MADE = shell("make"), shell("make", "completed")
EDIT = {"kind": "edit", "title": "Edit", "status": "completed"}


@pytest.mark.parametrize(
    ("calls", "told"),
    [
        ([MAKE] * 19, []),
        ([MAKE] * 50, ["make"]),
        ([MAKE, shell("ls", "completed"), shell("cat x")] * 20, ["make"]),
        ([shell(f"make {number}") for number in range(50)], []),
        ([*[MAKE] * 19, EDIT] * 3, []),
        ([*[MAKE] * 19, EDIT | {"status": "failed"}, MAKE], ["make"]),
        ([*[MAKE] * 19, MADE, MAKE], ["make"]),
        ([*[MAKE] * 20, MADE], ["make", None]),
        ([*[MAKE] * 20, EDIT], ["make", None]),
    ],
)
def test_a_loop_is_one_call_that_fails_20_times_with_no_edit_between(calls, told):
    emitted = []
    tool_calls = ToolCalls(emitted.append)
    for number, call in enumerate(calls):
        tool_calls.update(str(number), call)
    assert [each.title for each in emitted if isinstance(each, Looping)] == told
