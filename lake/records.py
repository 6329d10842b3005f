"""The rows of the lake's two ledgers. Cheap to import."""

import datetime as dt
from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Reject:
    """A row or message that could not be stored. `seq` is its first row's `_seq`, or None if it used up none."""

    date: dt.date
    table: str
    seq: int | None
    rows: int
    reason: str
    content: str


@dataclass(frozen=True)
class Gap:
    """A span of time whose ticks never reached one sink, or any. The `_seq` range is half open, where known."""

    date: dt.date
    table: str
    sink: Literal["all", "kinesis"]
    start_ns: int
    end_ns: int
    reason: str
    first_seq: int | None = None
    next_seq: int | None = None
