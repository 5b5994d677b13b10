"""Adding up tokens and cost."""

import pytest

from kandev_trio.model import usage
from kandev_trio.model.events import Usage
from kandev_trio.model.link import Metered


@pytest.mark.parametrize(
    ("counter", "reported", "cost"), [(0, 2, 2), (2, 5, 3), (2, 2, 0), (5, 1, 1), (5, None, None)]
)
def test_cost_is_the_rise_of_a_total_that_may_start_again(counter, reported, cost):
    report = Metered(input_tokens=3, output_tokens=4, cost=reported, currency="USD")
    spent = Usage(input_tokens=3, output_tokens=4, cost=cost, currency="USD")
    assert usage.spent(report, counter) == spent


@pytest.mark.parametrize(
    ("before", "more", "total"),
    [
        (Usage(), Usage(), Usage()),
        (Usage(), Usage(input_tokens=0), Usage(input_tokens=0)),
        (Usage(output_tokens=1), Usage(output_tokens=2), Usage(output_tokens=3)),
        (Usage(cost=1, currency="EUR"), Usage(), Usage(cost=1, currency="EUR")),
        (Usage(cost=0.1), Usage(cost=0.2, currency="USD"), Usage(cost=0.3, currency="USD")),
    ],
)
def test_a_total_leaves_unknown_what_nobody_reported(before, more, total):
    assert usage.total(before, more) == total
