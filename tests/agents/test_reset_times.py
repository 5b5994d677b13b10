"""When a limit lifts, from the words that agents and providers use."""

from datetime import datetime
from zoneinfo import ZoneInfo

import pytest

from kandev_trio.agents import reset_times

NOW = "2026-12-26T10:20:00"  # A Saturday, and 19:20 for an agent in Tokyo.


def read(text, now=NOW, zone="Asia/Tokyo"):
    found = reset_times.in_text(text, datetime.fromisoformat(f"{now}Z"), ZoneInfo(zone))
    return found and found.isoformat().removesuffix("+00:00")


@pytest.mark.parametrize(
    ("text", "lifts"),
    [
        ("5-hour limit · resets 5:10pm (Asia/Kolkata) (error -32603)", "2026-12-26T11:40:00"),
        ("resets 12am (Europe/Berlin)", "2026-12-26T23:00:00"),
        ("resets 12pm (UTC)", "2026-12-26T12:00:00"),
        ("weekly limit · resets Dec 29, 5:10pm (Asia/Kolkata)", "2026-12-29T11:40:00"),
        ("resets Jan 2 at 9am (America/Argentina/Buenos_Aires)", "2027-01-02T12:00:00"),
        ("resets Mon 9am", "2026-12-28T00:00:00"),
        ("resets Saturday at 9am", "2027-01-02T00:00:00"),
        ("resets tomorrow at 9pm PST", "2026-12-28T05:00:00"),
        ("Your limit will reset\n at 9am (America/Chicago).", "2026-12-26T15:00:00"),
        ("usage limit reached|1798290000", "2026-12-26T13:00:00"),
        ('{"resets_at": 1798290000}', "2026-12-26T13:00:00"),
        ("Try again at 8:10 PM. (error -32603)", "2026-12-26T11:10:00"),
        ("Try again at 8:10 PM Upgrade now", "2026-12-26T11:10:00"),
        ("Try again at 3:10 AM.", "2026-12-26T18:10:00"),
        ("Try again at 7:19 PM.", NOW),
        ("Try again at 6:19 PM.", "2026-12-27T09:19:00"),
        ("Try again at Dec 27th, 2026 3:10 AM.", "2026-12-26T18:10:00"),
        ("resets Dec 25, 5pm", NOW),
        ("Access resets at 10:57 PM GMT-3.", "2026-12-27T01:57:00"),
        ("Your limit will reset at 2026-12-27 03:00:09", "2026-12-26T18:00:09"),
        ("blocked until 2026-12-27T03:00:00.5+05:30", "2026-12-26T21:30:00"),
        ("blocked until 2026-12-27T03:00:00Z", "2026-12-27T03:00:00"),
        ("You will regain access on 2027-01-01 at 00:00 UTC.", "2027-01-01T00:00:00"),
        ("try again in 5 days 22 hours 11 minutes.", "2027-01-01T08:31:00"),
        ("Your quota will reset after 3h0m5s.", "2026-12-26T13:20:05"),
        ("Suggested retry after 10800s.", "2026-12-26T13:20:00"),
        ("Please try again in 250ms.", "2026-12-26T10:20:00.250000"),
        ("Please wait an hour and 2 mins", "2026-12-26T11:22:00"),
        ("Try again later, or retry in 1.5 minutes", "2026-12-26T10:21:30"),
        ("resets 3pm on Monday", "2026-12-28T06:00:00"),
        ("resets 11pm (UTC) tomorrow", "2026-12-27T23:00:00"),
        ("resets at 00:00 UTC on 2027-01-01", "2027-01-01T00:00:00"),
        ("resets 11pm on your plan", "2026-12-26T14:00:00"),
        ("retry in 5\N{LATIN SMALL LETTER LONG S}", None),
        ("resets \N{LATIN SMALL LETTER LONG S}at 9am", None),
        ("Retrying in 2s ... resets at 9pm", "2026-12-26T12:00:00"),
        ("Retrying in 2s ... try again at 9pm", "2026-12-26T12:00:00"),
        ("Your limit resets at 9pm. Try again in 20 minutes.", "2026-12-26T10:40:00"),
        ("Try again at 9pm, or retry after 1200s", "2026-12-26T10:40:00"),
        ("resets 9pm (in 20 minutes)", "2026-12-26T10:40:00"),
        ("resets Dec 29, 5pm, in 3 days", "2026-12-29T10:20:00"),
        ("resets 9pm (UTC). Try again in 20 minutes.", "2026-12-26T21:00:00"),
        ("Connection reset. Retrying in 2s", "2026-12-26T10:20:02"),
        ("valid until 2026-03-01", None),
        ("valid until 2026-03-01, retry in 5s", "2026-12-26T10:20:05"),
        ("resets 5pm CST", None),
        ("resets 5 p.m. CST", None),
        ("resets 5 p.m. PST", "2026-12-27T01:00:00"),
        ("resets 5pm on Monday CST", None),
        ("Retrying in 2s ... resets 5pm (Mars/Olympus)", None),
        ("Retry-After: 30", "2026-12-26T10:20:30"),
        ('{"retry_after": 1.5}', "2026-12-26T10:20:01.500000"),
        ("Retry-After: 2 minutes", "2026-12-26T10:22:00"),
        ("will not retry after 3 attempts", None),
        ("Try again later.", None),
        ("failed at 5:10 PM after 30s", None),
        ("retry 3 more times", None),
        ("resets Feb 30, 5pm", None),
        ("resets 25:00", None),
        ("retry in 999999999 weeks", None),
    ],
)
def test_the_time_is_read_from_the_text(text, lifts):
    assert read(text) == lifts


@pytest.mark.parametrize(
    ("text", "now", "lifts"),
    [
        ("resets 11:59pm", "2026-12-26T05:01:00", "2026-12-26T05:01:00"),
        ("resets Dec 31, 11:59pm", "2027-01-01T05:01:00", "2027-01-01T05:01:00"),
        ("resets 9am", "2026-03-08T03:00:00", "2026-03-08T13:00:00"),
        ("resets 1:30am", "2026-11-01T06:10:00", "2026-11-01T06:30:00"),
    ],
)
def test_midnight_the_new_year_and_a_change_of_the_clocks(text, now, lifts):
    assert read(text, now, "America/New_York") == lifts
