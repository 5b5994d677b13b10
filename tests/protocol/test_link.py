"""Reading a tool call's status without decoding its payload."""

import pytest

from kandev_trio.protocol import link
from kandev_trio.protocol.events import ToolUpdated
from kandev_trio.protocol.payloads import MiscPayload


@pytest.mark.parametrize("payload", [None, MiscPayload(details={"a": 1, "payload": 2})])
@pytest.mark.parametrize("text", ["Run", 'x","payload":{', ',"payload":', "ends in \\", "é\n"])
def test_all_but_the_payload_is_read_whatever_the_title_holds(text, payload):
    fields = {"tool_call_id": text, "title": text, "status": "pending"}
    _, encoded = link.encoded(ToolUpdated(**fields, payload=payload))
    assert link.without_payload(encoded) == fields
