"""Lengths of time, as people write them and as nanoseconds."""

import re
from datetime import timedelta
from fractions import Fraction

from aggregations.errors import BarError

SECOND_NS = 1_000_000_000
MINUTE_NS = 60 * SECOND_NS
HOUR_NS = 60 * MINUTE_NS
DAY_NS = 24 * HOUR_NS

_UNITS_NS = {"d": DAY_NS, "h": HOUR_NS, "m": MINUTE_NS, "s": SECOND_NS, "ms": 1_000_000, "us": 1_000, "ns": 1}
_SPELLINGS_NS = _UNITS_NS | {"min": MINUTE_NS, "µs": 1_000, "D": DAY_NS, "H": HOUR_NS}
_PART = re.compile(r"([0-9]{1,20}(?:\.[0-9]{1,20})?) *(ns|us|µs|ms|min|[smhdHD]) *")


def parse_duration_ns(duration: str | timedelta) -> int:
    """The nanoseconds in "5s", "1.5m", "1h30m" or a timedelta. A bare number is refused, unless it is "0"."""
    if isinstance(duration, timedelta) and duration >= timedelta(0):
        return duration // timedelta(microseconds=1) * 1_000 + int(getattr(duration, "nanoseconds", 0))
    text = str(duration).strip()
    if text == "0":
        return 0
    if not text or _PART.sub("", text):
        raise BarError(f"{duration!r} is not a duration: give a number and a unit (ns, us, ms, s, m, h, d), like '5m'")
    total_ns = sum(Fraction(number) * _SPELLINGS_NS[unit] for number, unit in _PART.findall(text))
    if total_ns != int(total_ns):
        raise BarError(f"{duration!r} is not a whole number of nanoseconds")
    return int(total_ns)


def format_duration(duration_ns: int) -> str:
    """The duration in the largest unit that divides it, so that equal lengths have one spelling."""
    if duration_ns == 0:
        return "0s"
    unit = next(unit for unit, unit_ns in _UNITS_NS.items() if duration_ns % unit_ns == 0)
    return f"{duration_ns // _UNITS_NS[unit]}{unit}"
