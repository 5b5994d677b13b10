"""The link's rules, with the connection broken and the backend killed at every point."""

from collections import deque

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, invariant, precondition, rule

from kandev_trio.agentctl import spool as spool_module
from kandev_trio.agentctl.spool import SPOOL_BYTES, Spool
from kandev_trio.protocol import link
from kandev_trio.protocol.packets import (
    WINDOW_BYTES,
    Command,
    Held,
    Leftovers,
    Packet,
    has_gap,
    to_resend,
)

PROMPT = link.Prompt(text="go", attachments=(), stall_notice=0)
ALLOW = link.Permit(permission_id="p", option_id="allow")
CANCEL = link.Cancel(await_commands=False)
LARGEST = 3 * WINDOW_BYTES


class Link(RuleBasedStateMachine):
    """One execution. What is on the wire, or read and not stored, is lost at a break or a kill."""

    def __init__(self):
        super().__init__()
        self.spool, self.written = Spool(), 0
        self.is_up, self.frames_on_wire, self.acks_on_wire = True, deque(), deque()
        self.received, self.unstored = 0, deque()
        self.frames_stored, self.stored = 0, []

    @precondition(lambda self: not self.spool.is_full)
    @rule(size=st.sampled_from([0, 1000, 100_000, LARGEST]))
    def agent_writes(self, size):
        self.spool.put(b"%d %s" % (self.written, b"x" * size))
        self.written += 1

    @precondition(lambda self: self.is_up)
    @rule()
    def agentctl_sends(self):
        if frame := self.spool.take():
            self.frames_on_wire.append(frame)

    @precondition(lambda self: self.frames_on_wire)
    @rule()
    def backend_reads(self):
        number, lines = self.frames_on_wire.popleft()
        assert number == self.received + 1
        self.received = number
        self.unstored.append((number, lines))

    @precondition(lambda self: self.unstored)
    @rule(acknowledges=st.booleans())
    def backend_stores(self, acknowledges):
        self.frames_stored, lines = self.unstored.popleft()
        self.stored += [int(line.partition(b" ")[0]) for line in lines.split(b"\n")]
        if acknowledges and self.is_up:
            self.acks_on_wire.append(self.frames_stored)

    @precondition(lambda self: self.acks_on_wire)
    @rule()
    def agentctl_reads(self):
        self.spool.acknowledge(self.acks_on_wire.popleft())

    @rule(killed=st.booleans())
    def link_breaks(self, killed):
        self.is_up, self.frames_on_wire, self.acks_on_wire = False, deque(), deque()
        if killed:
            self.received, self.unstored = self.frames_stored, deque()

    @precondition(lambda self: not self.is_up)
    @rule()
    def backend_attaches(self):
        held = Held(acknowledged=self.spool.acknowledged, last=self.spool.seal(), obeyed=1)
        assert not has_gap(held, frames=self.received, commands=1)
        self.spool.resume(self.received)
        self.is_up = True

    @invariant()
    def each_line_is_stored_once_or_still_held(self):
        assert self.stored == list(range(len(self.stored)))
        assert self.spool.acknowledged <= self.frames_stored

    @invariant()
    def memory_is_bounded(self):
        held = (*self.spool._sent, *self.spool._unsent, *self.spool._lines)
        assert sum(map(len, held)) < SPOOL_BYTES + LARGEST + 10

    def teardown(self):
        """Whatever has happened, the rest can be had from the file that agentctl leaves."""
        frames = [Packet("x", number, 1, lines) for number, lines in self.spool.unacknowledged()]
        left = Leftovers.decode(b"".join(Leftovers("lease_expired", frames).encode()))
        self.link_breaks(killed=True)
        self.frames_on_wire += [
            (f.number, f.lines) for f in left.frames if f.number > self.received
        ]
        while self.frames_on_wire:
            self.backend_reads()
            self.backend_stores(acknowledges=False)
        assert self.stored == list(range(self.written))


TestLink = Link.TestCase
TestLink.settings = settings(max_examples=60, stateful_step_count=80)


def test_a_spool_that_nobody_reads_fills_up_and_one_acknowledgement_makes_room():
    spool, line = Spool(), b"x" * 1023
    for _ in range(SPOOL_BYTES // 1024 + 1):
        spool.put(line)
    assert spool.is_full
    sent = list(iter(spool.take, None))
    assert 0 <= sum(len(lines) for _, lines in sent) - WINDOW_BYTES <= spool_module._FRAME_BYTES
    spool.acknowledge(1)
    assert not spool.is_full and spool.take()


def test_small_frames_do_not_queue_up_before_a_backend_that_lags():
    spool, sent = Spool(), []
    for _ in range(1000):
        spool.put(b"a word")
        sent += iter(spool.take, None)
    assert len(sent) == 16
    spool.acknowledge(1)
    assert spool.take() == (17, b"\n".join([b"a word"] * 984))


@pytest.mark.parametrize(
    ("obeyed", "resent"),
    [
        (1, [link.Skip(), link.Permit(permission_id="p", option_id=None), CANCEL, PROMPT]),
        (3, [CANCEL, PROMPT]),
        (5, []),
    ],
)
def test_a_cancel_voids_only_what_came_before_it_and_has_not_arrived(obeyed, resent):
    commands = [Command(n, each) for n, each in enumerate([PROMPT, ALLOW, CANCEL, PROMPT], 2)]
    assert to_resend(commands, obeyed) == [Command(n, m) for n, m in enumerate(resent, obeyed + 1)]


@pytest.mark.parametrize(("frames", "commands", "gap"), [(5, 3, False), (4, 3, True), (9, 2, True)])
def test_an_agentctl_that_is_ahead_of_the_store_is_a_gap(frames, commands, gap):
    held = Held(acknowledged=5, last=9, obeyed=3)
    assert has_gap(held, frames=frames, commands=commands) == gap


def test_leftovers_that_are_cut_short_or_of_another_version_are_refused():
    data = b"".join(Leftovers("lease_expired", [Packet("x", 1, 1, b"a\nb")]).encode())
    later = data.replace(b'"version":%d' % link.VERSION, b'"version":%d' % (link.VERSION + 1))
    for damaged in (data[:-1], b"", later):
        with pytest.raises(ValueError):
            Leftovers.decode(damaged)


def test_a_later_releases_fields_and_messages_are_passed_over():
    packet = Packet.decode(b'- 0 0\nlink.Novel {}\nlink.Cancel {"await_commands":false,"new":1}')
    assert packet.messages() == [CANCEL]
