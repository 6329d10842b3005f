"""Times as text, in q's spellings and everyone else's, to the nanosecond. No library reads all of them."""

import numpy as np
from numpy.typing import NDArray

from aggregations.compiled import helper, lazy_kernel

EMPTY, BAD, DATE, TIME_OF_DAY, ZONELESS, ZONED, EPOCH = range(7)
YEAR_FIRST, DAY_FIRST, MONTH_FIRST = range(3)
"""How to read 01/02/2024. With YEAR_FIRST it is BAD."""

FIRST_EPOCH_S, LAST_EPOCH_S = 631_152_000, 4_102_444_800
"""1990 to 2100: narrow enough that a number's size tells its unit, and that 130000000 (13:00:00.000) is no epoch."""

_SECOND_NS = 10**9
_DAY_NS = 86_400 * _SECOND_NS
_FAILED = -(2**63)
_POWERS = 10 ** np.arange(19, dtype=np.int64)
_MONTH_DAYS = np.array([0, 31, 28, 31, 30, 31, 30, 31, 31, 30, 31, 30, 31])
_SPACE, _PLUS, _COMMA, _DASH, _DOT, _SLASH, _COLON = b" +,-./:"
_A, _C, _D, _M, _P, _T, _U, _Z = b"acdmptuz"
_LOWER_CASE = 32

Text = NDArray[np.uint8]


@lazy_kernel
def parse_times(text: Text, offsets: NDArray[np.int32], order: int, ns: NDArray[np.int64], forms: Text) -> int:
    """Fills in each row's nanoseconds and form. Returns the forms that occur, a bit each."""
    seen = 0
    # The last time read in full: where it is, where its decimals are within it, its form and its whole second.
    known_at = known_size = point = decimals = known_form = second_ns = 0
    for row in range(len(ns)):
        at, end = np.int64(offsets[row]), np.int64(offsets[row + 1])
        while at < end and text[at] <= _SPACE:
            at += 1
        while at < end and text[end - 1] <= _SPACE:
            end -= 1
        start, size = int(at), int(end - at)
        if decimals and size == known_size and _same_second(text, start, known_at, size, point, decimals):
            billionths, after = _fraction(text, start + point, start + size)
            if after == start + point + 1 + decimals:
                ns[row], forms[row] = second_ns + billionths, known_form
                continue
        form, value = (EMPTY, 0) if at == end else _parse(text, start, start + size, order)
        if value == _FAILED:
            form, value = BAD, 0
        point = _decimal_point(text, start, start + size) - start if value > 0 and value % _SECOND_NS else -1
        decimals = _digits(text, start + point + 1, start + size)[1] if point > 0 else 0
        known_at, known_size, known_form, second_ns = start, size, form, value - value % _SECOND_NS
        ns[row], forms[row] = value, form
        seen |= 1 << form
    return seen


@helper
def _decimal_point(text: Text, at: int, end: int) -> int:
    """Where the point is in ":ss.", or -1."""
    for place in range(end - 2, at + 2, -1):
        if text[place] == _DOT:
            return place if text[place - 3] == _COLON else -1
    return -1


@helper
def _same_second(text: Text, one: int, other: int, size: int, point: int, decimals: int) -> bool:
    """Whether two times are written alike but for their decimals, as most neighbours in a busy feed are."""
    for place in range(point, -1, -1):
        if text[np.uint64(one + place)] != text[np.uint64(other + place)]:
            return False
    for place in range(point + 1 + decimals, size):
        if text[np.uint64(one + place)] != text[np.uint64(other + place)]:
            return False
    return True


@helper
def _peek(text: Text, at: int, end: int) -> int:
    """The character at `at` in lower case, or 0 past the end."""
    if at >= end:
        return 0
    code = int(np.int64(text[np.uint64(at)]))
    return code | _LOWER_CASE if code > 64 else code


@helper
def _digits(text: Text, at: int, end: int) -> tuple[int, int]:
    """The number at `at`, and how many digits it has."""
    value, count = 0, 0
    while at + count < end:
        digit = int(np.int64(text[np.uint64(at + count)])) - 48
        if digit < 0 or digit > 9:
            break
        value, count = value * 10 + digit, count + 1
    return value, count


@helper
def _parse(text: Text, at: int, end: int, order: int) -> tuple[int, int]:
    negative = text[at] == _DASH
    at += negative
    first, width = _digits(text, at, end)
    mark = _peek(text, at + width, end)
    if mark == _D and 0 < width <= 5:  # q's timespan: 0D16:57:01.669076000
        clock, after = _clock(text, at + width + 1, end)
        span = first * _DAY_NS + clock
        return TIME_OF_DAY, _FAILED if clock < 0 or after != end else -span if negative else span
    if negative or not 0 < width <= 19:
        return BAD, _FAILED
    if mark == _COLON:
        clock, after = _clock(text, at, end)
        return TIME_OF_DAY, _FAILED if clock < 0 or after != end else clock
    at += width
    if width > 8:
        return _number(text, at, end, first, width)
    if width == 8:
        midnight = _midnight(first // 10_000, first // 100 % 100, first % 100)
    else:
        second, second_width = _digits(text, at + 1, end)
        at += 1 + second_width
        third, third_width = _digits(text, at + 1, end)
        if mark not in (_DASH, _DOT, _SLASH) or _peek(text, at, end) != mark or not 0 < second_width <= 2:
            return BAD, _FAILED
        at += 1 + third_width
        if width == 4 and third_width <= 2:
            midnight = _midnight(first, second, third)
        elif width > 2 or third_width != 4 or order == YEAR_FIRST:
            return BAD, _FAILED
        elif order == DAY_FIRST or mark == _DOT:  # Nobody writes the month first with dots.
            midnight = _midnight(third, second, first)
        else:
            midnight = _midnight(third, first, second)
    if at == end or midnight == _FAILED:
        return DATE, midnight
    if _peek(text, at, end) not in (_T, _D, _SPACE, _DASH):
        return BAD, _FAILED
    at += 1
    while _peek(text, at, end) == _SPACE:
        at += 1
    clock, at = _clock(text, at, end)
    if not 0 <= clock <= _DAY_NS:
        return BAD, _FAILED
    if at == end:
        return ZONELESS, midnight + clock
    offset = _utc_offset(text, at, end)
    return ZONED, _FAILED if offset == _FAILED else midnight + clock - offset


@helper
def _number(text: Text, at: int, end: int, whole: int, width: int) -> tuple[int, int]:
    """A Unix time in any unit, or 20180903093006 with optional milliseconds. `at` is just past its whole part."""
    billionths, at = _fraction(text, at, end)
    if at != end or billionths < 0:
        return BAD, _FAILED
    if width == 17 and not billionths:
        whole, billionths, width = whole // 1000, whole % 1000 * 10**6, 14
    if width == 14:
        midnight = _midnight(whole // 10**10, whole // 10**8 % 100, whole // 10**6 % 100)
        hour, minute, second = whole // 10_000 % 100, whole // 100 % 100, whole % 100
        if midnight == _FAILED or hour > 23 or minute > 59 or second > 59:
            return BAD, _FAILED
        return ZONELESS, midnight + ((hour * 60 + minute) * 60 + second) * _SECOND_NS + billionths
    per_second = _POWERS[(width - 8) // 3 * 3]
    if not FIRST_EPOCH_S * per_second <= whole < LAST_EPOCH_S * per_second:
        return BAD, _FAILED
    return EPOCH, whole * (_SECOND_NS // per_second) + billionths // per_second


@helper
def _clock(text: Text, at: int, end: int) -> tuple[int, int]:
    """9:30, 09:30:06.5, 093006 or 9:30:06 PM as nanoseconds (negative if it is none of them), and where it ends."""
    hour, width = _digits(text, at, end)
    at += width
    billionths = 0
    if width == 6:
        hour, minute, second = hour // 10_000, hour // 100 % 100, hour % 100
        billionths, at = _fraction(text, at, end)
    else:
        minute, minute_width = _digits(text, at + 1, end)
        if not 0 < width <= 2 or _peek(text, at, end) != _COLON or minute_width != 2:
            return -1, at
        at += 3
        second = 0
        if _peek(text, at, end) == _COLON:
            second, second_width = _digits(text, at + 1, end)
            if second_width != 2:
                return -1, at
            billionths, at = _fraction(text, at + 3, end)
        elif hour > 24:  # A spreadsheet's minutes and seconds, with the hour cut off.
            return -1, at
    suffix = at + (_peek(text, at, end) == _SPACE)
    if _peek(text, suffix + 1, end) == _M and _peek(text, suffix, end) in (_A, _P) and 0 < hour <= 12:
        hour, at = hour % 12 + 12 * (_peek(text, suffix, end) == _P), suffix + 2
    if minute > 59 or second > 59 or billionths < 0:
        return -1, at
    return ((hour * 60 + minute) * 60 + second) * _SECOND_NS + billionths, at


@helper
def _fraction(text: Text, at: int, end: int) -> tuple[int, int]:
    """Any decimals at `at` as billionths (negative if there are more than nine), and where they end."""
    if _peek(text, at, end) not in (_DOT, _COMMA):
        return 0, at
    value, width = _digits(text, at + 1, end)
    return value * _POWERS[9 - width] if 0 < width <= 9 else -1, at + 1 + width


@helper
def _utc_offset(text: Text, at: int, end: int) -> int:
    """Z, UTC, +08, +0800 or +08:00, which must end the text."""
    at += _peek(text, at, end) == _SPACE
    sign = _peek(text, at, end)
    is_utc = sign == _U and _peek(text, at + 1, end) == _T and _peek(text, at + 2, end) == _C
    if (sign == _Z and at + 1 == end) or (is_utc and at + 3 == end):
        return 0
    hours, width = _digits(text, at + 1, end)
    at += 1 + width
    minutes = 0
    if width == 4:
        hours, minutes = hours // 100, hours % 100
    elif _peek(text, at, end) == _COLON:
        minutes, minute_width = _digits(text, at + 1, end)
        at += 3 if minute_width == 2 else 0
    if sign not in (_PLUS, _DASH) or width not in (2, 4) or at != end or hours > 23 or minutes > 59:
        return _FAILED
    return (hours * 60 + minutes) * 60 * _SECOND_NS * (1 if sign == _PLUS else -1)


@helper
def _midnight(year: int, month: int, day: int) -> int:
    """The start of a date whose every instant fits 64 bits of nanoseconds."""
    if not (1678 <= year <= 2261 and 1 <= month <= 12 and day >= 1):
        return _FAILED
    if day > _MONTH_DAYS[month] and not (month == 2 and day == 29 and year % 4 == 0 and (year % 100 or year == 2000)):
        return _FAILED
    # Years that start in March put the leap day last.
    year, month = (year, month - 3) if month > 2 else (year - 1, month + 9)
    days = year * 365 + year // 4 - year // 100 + year // 400 + (153 * month + 2) // 5 + day - 719_469
    return days * _DAY_NS
