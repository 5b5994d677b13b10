"""How a transcript sets messages apart."""

import pytest

from kandev_trio.cli.render.screen import open_screen
from kandev_trio.cli.render.transcript import Transcript

CALL = {"type": "tool.updated", "tool_call_id": "c", "title": "make", "status": "pending"}


@pytest.mark.parametrize("output_format", ["text", "quiet"])
@pytest.mark.parametrize(
    ("message_id", "printed"), [(None, "One.\n\nTwo."), ("m", "One.Two.")], ids=["no id", "one id"]
)
async def test_a_tool_call_ends_only_a_message_with_no_id(
    capfd, output_format, message_id, printed
):
    def chunk(text):
        return {"type": "message.chunk", "text": text, "message_id": message_id}

    async with open_screen(output_format) as screen:
        page = [chunk("On"), chunk("e."), CALL, chunk("Tw"), chunk("o.")]
        Transcript(screen, None, history=True).show(page)
    assert capfd.readouterr().out.rstrip() == printed
