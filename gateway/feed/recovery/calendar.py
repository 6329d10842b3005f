"""Which dates lie between the one that was open and the tickerplant's, and what each of them needs. No I/O."""

import datetime as dt
from collections.abc import Collection
from enum import Enum, auto
from itertools import groupby
from typing import NamedTuple

from gateway.tables.feed_days import ONE_DAY


class Need(Enum):
    REPLAY = auto()
    NOTHING = auto()  # a day off
    GAP = auto()


class Step(NamedTuple):
    need: Need
    date: dt.date
    last_date: dt.date
    """One gap covers a whole run of dates."""


def steps_to(
    today: dt.date,
    was_open: dt.date,
    with_rows: Collection[dt.date],
    with_logs: Collection[dt.date],
    unfinished: Collection[dt.date] = (),
) -> list[Step]:
    """`with_rows` are the dates that we have taken rows of. The `unfinished` ones may have only some of theirs."""
    if was_open > today:  # The tickerplant has gone back, as when restarted after an end of day called by hand.
        return [Step(Need.REPLAY, date, date) for date in (was_open, today) if date in with_rows or date == today]
    # After going back, the dates up to the one that it had reached are finished already.
    resumed = max([date for date in with_rows if date <= today and date not in unfinished], default=was_open)
    dates = (was_open + days * ONE_DAY for days in range((today - was_open).days + 1))
    dates = (date for date in dates if not was_open < date < resumed)
    steps = []
    for is_replayed, run in groupby(dates, lambda date: date == today or date in with_logs or date in with_rows):
        listed = list(run)
        first, last = listed[0], listed[-1]
        if is_replayed:
            steps += [Step(Need.REPLAY, date, date) for date in listed]
        elif first - ONE_DAY in with_logs and last + ONE_DAY in with_logs:  # so logs are not being cleared away
            steps += [Step(Need.NOTHING, date, date) for date in listed]
        else:
            steps.append(Step(Need.GAP, first, last))
    return steps
