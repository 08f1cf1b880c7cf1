"""Instants are integer nanoseconds since 1970, because `datetime` would round away their order."""

import re
import time
from datetime import UTC, datetime, timedelta
from functools import lru_cache

SECOND = 10**9
MINUTE = 60 * SECOND
HOUR = 60 * MINUTE
DAY = 24 * HOUR

VALID_SECONDS = range(-62_135_596_800, 253_402_300_800)  # The years 1 to 9999.
RFC_3339 = r"(\d{4}-\d\d-\d\d)[Tt ](\d\d:\d\d:\d\d)(?:\.(\d{1,9}))?([Zz]|[+-]\d\d:\d\d)"

_EPOCH = datetime(1970, 1, 1, tzinfo=UTC)
_YEAR = 365.2425 * DAY
_UNITS = {"s": SECOND, "m": MINUTE, "h": HOUR, "d": DAY, "w": 7 * DAY}
_SPAN = re.compile(r"([0-9]{1,9})([smhdw])")
_RFC_3339 = re.compile(RFC_3339, re.ASCII)


def parse_time(text: str) -> int:
    """Read an RFC 3339 time, or raise `ValueError`."""
    if not (match := _RFC_3339.fullmatch(text)):
        raise ValueError("must be an RFC 3339 time with a zone, such as 2027-01-02T10:00:00Z")
    day, clock, fraction, zone = match.groups("")
    whole = from_datetime(datetime.fromisoformat(f"{day}T{clock}{zone.upper()}"))
    if whole // SECOND not in VALID_SECONDS:
        raise ValueError("must be between the years 1 and 9999")
    return whole + int(fraction.ljust(9, "0"))


def format_time(instant: int) -> str:
    """Write RFC 3339 in UTC, with as many fractional digits as it takes."""
    seconds, nanos = divmod(instant, SECOND)
    fraction = f".{nanos:09}".rstrip("0") if nanos else ""
    return f"{(_EPOCH + timedelta(seconds=seconds)).isoformat()[:19]}{fraction}Z"


def from_datetime(moment: datetime) -> int:
    return (moment - _EPOCH) // timedelta(microseconds=1) * 1000


def to_datetime(instant: int) -> datetime:
    return _EPOCH + timedelta(microseconds=instant // 1000)


@lru_cache(maxsize=1024)
def month_of_day(day: int) -> int:
    """The first day of its month, both counted from 1970."""
    return day - to_datetime(day * DAY).day + 1


def format_age(nanoseconds: int) -> str:
    """Say how long ago, in the largest unit that fits."""
    for unit, name in ((DAY, "d"), (HOUR, "h"), (MINUTE, "min")):
        if nanoseconds >= unit:
            return f"{nanoseconds // unit} {name} ago"
    return "just now"


def parse_span(text: str) -> int:
    """Read a span such as 90s, 12h or 7d, or raise `ValueError`."""
    if not (match := _SPAN.fullmatch(text)):
        raise ValueError("write a number and a unit, such as 90s, 15m, 12h, 7d or 2w")
    return int(match[1]) * _UNITS[match[2]]


def parse_moment(text: str) -> int:
    """Read what people type: an RFC 3339 time, a date (its start, in UTC), `now` or a span before now."""
    try:
        if text == "now" or _SPAN.fullmatch(text):
            instant = time.time_ns() - (0 if text == "now" else parse_span(text))
        else:
            instant = parse_time(f"{text}T00:00:00Z" if len(text) == len("2027-01-02") else text)
    except ValueError:
        raise ValueError(
            "write 2027-01-02T10:00:00Z, 2027-01-02, now, or a span before now such as 7d"
        ) from None
    if not 1900 <= 1970 + instant / _YEAR < 2262:
        raise ValueError("must be between the years 1900 and 2262")
    return instant
