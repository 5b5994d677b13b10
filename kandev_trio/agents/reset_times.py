"""Reads from an error's text when a limit lifts: after a wait, or at a date or a time of day."""

import re
from contextlib import suppress
from datetime import UTC, date, datetime, time, timedelta, timezone, tzinfo
from zoneinfo import ZoneInfo, ZoneInfoNotFoundError

# Agents drop the seconds, and providers are late. Such a time does not mean tomorrow.
_ONLY_JUST_PASSED = timedelta(minutes=15)
_LONGEST_WAIT = timedelta(days=366)
# More than a missing clock time and a wrong zone explain. Such a date is about something else.
_LONG_PAST = timedelta(days=2)

_MONTHS = ("jan", "feb", "mar", "apr", "may", "jun", "jul", "aug", "sep", "oct", "nov", "dec")
_WEEKDAYS = ("mon", "tue", "wed", "thu", "fri", "sat", "sun")
_SECONDS_IN = {"ms": 0.001, "mil": 0.001, "s": 1, "m": 60, "h": 3600, "d": 86400, "w": 604800}
_ZONE_ALIASES = {"PT": "America/Los_Angeles", "ET": "America/New_York"}
_HOURS_EAST = {"PST": -8, "PDT": -7, "EST": -5, "EDT": -4, "CET": 1, "CEST": 2, "JST": 9}

# Only a time that follows such words counts: errors also carry the time at which they happened.
_CUE = re.compile(
    r"(?:\b(?:resets?|refresh(?:es|ed)?|renews?|regain access|until"
    r"|(?P<retry>(?P<own_retry>retrying)|retry|again|wait))"
    r"(?:[ _-]?(?:at|on|in|after|delay)\b)?|limit reached\|)[\s:=\"']*(?:about |~)?",
    re.IGNORECASE,
)
_SPAN = re.compile(
    r"(?P<amount>\d{1,9}(?:\.\d+)?|an?(?= )) ?"
    r"(?P<unit>ms|milliseconds?|s|sec(?:ond)?s?|m|min(?:ute)?s?|h|hrs?|hours?|d|days?|w|weeks?)"
    r"(?![a-z]),? ?(?:and )?",
    re.IGNORECASE | re.ASCII,  # Or a long s would match as "s", and be in no table.
)
_RETRY_AFTER = re.compile(r"retry[_-]?after", re.IGNORECASE)
_BARE_SECONDS = re.compile(r"\d{1,9}(?:\.\d+)?(?![\w:-]|\.\d)")
_LIKE_A_ZONE = re.compile(r"[A-Z]{2,5}(?:[+-]\d+)?|[A-Z]\w+(?:/[A-Z][\w+-]+)+")
_EPOCH = re.compile(r"(\d{10})(?:\d{3})?\b")
_MOMENT = re.compile(
    rf"""
    (?: (?P<tomorrow>tomorrow) | today | (?P<weekday>{"|".join(_WEEKDAYS)})(?:[a-z]*day)?\b )? ,?\s?
    (?: (?P<iso>\d{{4}}-\d\d-\d\d)
      | (?P<month>{"|".join(_MONTHS)})[a-z]*\.?\s(?P<day>\d\d?)(?:st|nd|rd|th)?\b
        (?:,?\s(?P<year>\d{{4}}))? )?
    (?: (?:T|,?\s?(?:at\s)?) (?P<hour>\d\d?) (?=:\d\d|\s?[ap]\.?m\b)
        (?::(?P<minute>\d\d))? (?::(?P<second>\d\d)(?:\.\d+)?)?
        (?:\s?(?P<half>[ap])(?:\.m\.|\.?m\b))? )?
    (?: \s?\(? (?: (?P<utc>Z|UTC|GMT|(?=[+-]\d\d:?\d\d))
                   (?:(?P<sign>[+-])(?P<hours>\d\d?):?(?P<minutes>\d\d)?)?\b
                 | (?P<zone>(?-i:[A-Z][\w/+-]+)) ) )?
    """,
    re.IGNORECASE | re.ASCII | re.VERBOSE,
)
_BEFORE_LATE_DAY = re.compile(r"\)?,? (?:on |(?=tomorrow))")
_BEFORE_LATE_WAIT = re.compile(r",? ?\(?in (?:about |~)?")


class _UnknownZone(Exception):
    """The text names a time zone that we cannot look up."""


def in_text(text: str, now: datetime, zone: tzinfo) -> datetime | None:
    """When the text says that a limit lifts, in UTC and never before `now`; or None.

    `zone` is that of whoever wrote the text. It applies to a time that names no zone itself.
    """
    text = " ".join(text.split())
    # When the limit resets says more than when to retry, and the agent's own next try says least.
    cues = sorted(_CUE.finditer(text), key=lambda cue: (bool(cue["retry"]), bool(cue["own_retry"])))
    # That `zone` is meant is only a guess, so first look for what the provider says without one.
    readings: list[tuple[re.Match[str], tzinfo | None]]
    readings = [(cue, None) for cue in cues if not cue["own_retry"]]
    for cue, assumed in readings + [(cue, zone) for cue in cues]:
        try:
            if found := _after_cue(cue[0], text[cue.end() : cue.end() + 100], now, assumed):
                return found
        except (ValueError, OverflowError):  # Such as February 30th.
            continue
        except _UnknownZone:  # Any guess could be hours out, and so could a lesser cue.
            break
    return None


def _after_cue(cue: str, rest: str, now: datetime, zone: tzinfo | None) -> datetime | None:
    if epoch := _EPOCH.match(rest):
        return from_epoch(int(epoch[1]), now)
    moment = _after_wait(rest, now) or _at_moment(rest, now, zone)
    if not moment and _RETRY_AFTER.match(cue) and (seconds := _BARE_SECONDS.match(rest)):
        moment = now.astimezone(UTC) + timedelta(seconds=float(seconds[0]))  # As in HTTP.
    return _plausible(moment, now)


def from_epoch(seconds: int, now: datetime) -> datetime | None:
    """Like `in_text`, for a field that counts seconds since 1970."""
    return _plausible(datetime.fromtimestamp(seconds, UTC), now) if 0 < seconds < 1e10 else None


def _plausible(moment: datetime | None, now: datetime) -> datetime | None:
    if moment is None or not -_LONG_PAST <= moment - now <= _LONGEST_WAIT:
        return None
    return max(moment, now).astimezone(UTC)


def _after_wait(text: str, now: datetime) -> datetime | None:
    """Read a wait such as "2 hours and 5 minutes" at the start of `text`."""
    seconds, position = 0.0, 0
    while span := _SPAN.match(text, position):
        unit = span["unit"].lower()
        amount = 1 if span["amount"].isalpha() else float(span["amount"])
        seconds += amount * (_SECONDS_IN.get(unit[:3]) or _SECONDS_IN[unit[0]])
        position = span.end()
    return now.astimezone(UTC) + timedelta(seconds=seconds) if position else None


def _at_moment(text: str, now: datetime, zone: tzinfo | None) -> datetime | None:
    """Read a date or a time of day at the start of `text`, and return its next occurrence."""
    said = _MOMENT.match(text)
    if not said or not (said["hour"] or said["iso"] or said["month"]):
        return None
    hour = int(said["hour"] or 0)
    if said["half"]:
        hour = hour % 12 + (12 if said["half"].lower() == "p" else 0)
    clock = time(hour, int(said["minute"] or 0), int(said["second"] or 0))
    dated = said
    if not _names_day(said) and (gap := _BEFORE_LATE_DAY.match(text, said.end())):
        dated = _MOMENT.match(text, gap.end()) or said  # As in "3pm on Monday".
    zone = _named_zone(said) or _named_zone(dated) or zone
    if zone is None:
        gap = _BEFORE_LATE_WAIT.match(text, dated.end())  # As in "3pm (in 2 hours)".
        return _after_wait(text[gap.end() :], now) if gap else None
    moments = sorted(
        # When the clocks go back, an hour comes twice.
        datetime.combine(day, clock.replace(fold=fold), zone).astimezone(UTC)
        for day in _possible_days(dated, now.astimezone(zone).date())
        for fold in (0, 1)
    )
    return next((each for each in moments if each >= now - _ONLY_JUST_PASSED), moments[-1])


def _names_day(said: re.Match[str]) -> bool:
    return any(said.group("iso", "month", "tomorrow", "weekday"))


def _possible_days(said: re.Match[str], today: date) -> list[date]:
    if said["iso"]:
        return [date.fromisoformat(said["iso"])]
    if said["month"]:
        month = _MONTHS.index(said["month"].lower()) + 1
        nearest_year = today.year + round((today.month - month) / 12)
        return [date(int(said["year"] or nearest_year), month, int(said["day"]))]
    if said["tomorrow"]:
        return [today + timedelta(days=1)]
    days = [today + timedelta(days=ahead) for ahead in range(-1, 8)]
    if said["weekday"]:
        return [day for day in days if _WEEKDAYS[day.weekday()] == said["weekday"].lower()]
    return days


def _named_zone(said: re.Match[str]) -> tzinfo | None:
    if said["utc"] is not None:
        offset = timedelta(hours=int(said["hours"] or 0), minutes=int(said["minutes"] or 0))
        return timezone(-offset if said["sign"] == "-" else offset)
    if (name := said["zone"]) in _HOURS_EAST:
        return timezone(timedelta(hours=_HOURS_EAST[name]))
    with suppress(ZoneInfoNotFoundError, ValueError, OSError):  # It may be any word.
        return ZoneInfo(_ZONE_ALIASES.get(name, name)) if name else None
    if _LIKE_A_ZONE.fullmatch(name):
        raise _UnknownZone
    return None
