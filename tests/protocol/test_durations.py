"""Durations with units."""

import pytest

from kandev_trio.protocol.config import parse_config
from kandev_trio.protocol.errors import InvalidRequest
from kandev_trio.protocol.validation import parse_duration, spell_duration

SPELLED = {"0s": 0, "0.5s": 0.5, "10s": 10, "15m": 900, "8h": 28800, "1h30m": 5400, "2d": 172800}


def test_a_duration_is_seconds_or_has_units():
    others = {"90": 90, "90s": 90, ".5": 0.5, "1e3": 1000, "1.5h": 5400, " 1h 30m ": 5400}
    assert {text: parse_duration(text) for text in SPELLED | others} == SPELLED | others
    assert [spell_duration(seconds) for seconds in SPELLED.values()] == list(SPELLED)


@pytest.mark.parametrize(
    "text",
    ["", "h", "-1", "-1h", "nan", "inf", "1h30", "30m1h", "5ms", "1M", "1,5h", "9" * 400 + "d"],
)
def test_anything_else_is_refused_and_not_guessed(text):
    with pytest.raises(ValueError, match="is not a duration"):
        parse_duration(text)


@pytest.mark.parametrize(
    "key",
    [
        *("start_timeout", "stall_notice", "idle_agent_timeout", "permission_timeout"),
        *("retry_for", "check_timeout"),
    ],
)
def test_every_duration_in_the_config_takes_units(key):
    for written in ('"1h30m"', '"5400"', "5400"):
        assert getattr(parse_config(f"{key} = {written}", "config.toml"), key) == 5400
    with pytest.raises(InvalidRequest, match=f"{key}: 'soon' is not a duration"):
        parse_config(f'{key} = "soon"', "config.toml")
