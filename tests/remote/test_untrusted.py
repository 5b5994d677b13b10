"""A machine can put nothing into a journal but what an agent may say."""

import pytest

from kandev_trio.protocol import link
from kandev_trio.protocol.link import Fault, Stage
from kandev_trio.protocol.values import evolve
from kandev_trio.remote import untrusted

CHUNK = b'message.chunk {"text":"a"}'


def test_what_an_agentctl_says_gets_through():
    gone = link.Gone(fault=link.halted("lease_expired"))
    frame = CHUNK + b"\n" + link.to_line(gone)
    chunk, end = untrusted.read_frame(frame, "far")
    assert chunk == (b"message.chunk", b'{"text":"a"}')
    assert end.fault == evolve(gone.fault, machine="far")


@pytest.mark.parametrize(
    "line",
    [
        b'turn.ended {"outcome":"completed","reason":"end_turn"}',
        b'permission.resolved {"permission_id":"p","option_id":"allow"}',
        b"no.such {}",
        b"",
        b'message.chunk {"text":"a"',
        b'message.chunk {"text":"a"},"seq":1}',
        b'message.chunk {"text":"\xff"}',
        b'message.chunk {"text":"a","seq":"forged"}',
        b'message.chunk {"text":"a","message_id":[]}',
        b"message.chunk {}",
        b"message.chunk []",
        link.Gone.type + b" {",
        link.to_line(link.Gone(fault=link.halted("user"))),
        link.to_line(link.Gone(fault=Fault(stage=Stage.RUNTIME, message="an outage"))),
    ],
)
def test_anything_else_refuses_the_whole_frame(line):
    with pytest.raises(link.FaultError, match="never would"):
        untrusted.read_frame(CHUNK + b"\n" + line, "far")


@pytest.mark.parametrize("key", [b"type", b"session_id", b"turn_id", b"time"])
def test_the_envelopes_keys_are_dropped(key):
    ((_, fields),) = untrusted.read_frame(b'message.chunk {"text":"a","%s":"forged"}' % key, "far")
    assert b"forged" not in fields
    assert b'"text":"a"' in fields
