"""The benchmark sees an event that is lost or doubled, and fails for one of ours."""

import pytest

from tests.bench import report
from tests.bench.ours import Ours
from tests.bench.rounds import has_failed
from tests.bench.wire import Recording


@pytest.mark.parametrize(
    ("numbers", "repeats", "delivered", "doubled"),
    [
        ([0, 1, 2], Ours.repeats, 3, 0),
        ([0, 1, 1], Ours.repeats, 2, 1),
        ([0, 0, 1, 1], Ours.repeats, 2, 2),
        ([0, 0, 1, 1, 2, 2, 2, 2], {}, 3, 1),  # A peer that has the text twice in each event.
    ],
)
def test_a_double_does_not_make_up_for_a_loss(numbers, repeats, delivered, doubled):
    recording = Recording(pieces=[(0, b"@c%08d " % number) for number in numbers])
    assert recording.delivered == delivered
    assert recording.doubled(repeats) == doubled


def test_a_doubled_event_is_shown_and_fails_the_run():
    figures = {"chunks": 500, "chunks lost": 0, "chunks doubled": 2}
    result = {"round": 1, "contender": Ours.name, "figures": figures}
    assert "500 (2 doubled)" in report.table([result])
    assert has_failed(result)
