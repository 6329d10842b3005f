"""The span of time that `read` is asked for, and the dates that can hold its rows."""

import datetime as dt
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Self, TypeAlias

import numpy as np
import pyarrow as pa

from aggregations.arrays import flags_of, from_values, stored_values
from aggregations.durations import DAY_NS
from aggregations.zones import day_at, local_midnight_ns, utc_ns
from gateway.errors import UsageError
from gateway.sources.cells import BadValue
from gateway.sources.options import SourceOptions
from gateway.sources.times import to_times

Moment: TypeAlias = str | dt.date | dt.time | np.datetime64

_ALL_TIME_NS = (-(2**63) + 3 * DAY_NS, 2**63 - 3 * DAY_NS)
_DAY = dt.timedelta(1)


@dataclass(frozen=True)
class _Bound:
    ns: int
    is_utc: bool

    @classmethod
    def parse(cls, moment: Moment, keyword: str, date: dt.date | None) -> Self:
        try:
            times = to_times(pa.array([str(moment)]))
        except BadValue:
            times = pa.nulls(1)
        if times.null_count or (pa.types.is_duration(times.type) and date is None):
            raise UsageError(f"{keyword}: {moment!r} is not a date and time; write it as '2024-01-31 09:30'")
        if date and pa.types.is_duration(times.type):
            return cls(local_midnight_ns(date) + times[0].value, False)
        times = times.cast(pa.timestamp("ns")) if pa.types.is_date(times.type) else times
        return cls(times[0].value, bool(times.type.tz))

    def in_utc_ns(self, timezone: str | None) -> int:
        return self.ns if self.is_utc or timezone is None else utc_ns(self.ns, timezone)


@dataclass(frozen=True)
class Span:
    start: _Bound | None
    end: _Bound | None

    @classmethod
    def parse(cls, start: Moment | None, end: Moment | None, date: dt.date | None) -> Self:
        """A time of day is of `date`."""
        return cls(
            None if start is None else _Bound.parse(start, "start", date),
            None if end is None else _Bound.parse(end, "end", date),
        )

    @property
    def is_all(self) -> bool:
        return self.start is None and self.end is None

    def narrow(self, options: SourceOptions) -> SourceOptions:
        """With only the dates that can matter in any zone, so that opening a source of many years is quick."""
        if self.is_all or options.date or options.first_date or options.last_date:
            return options
        first, last = sorted(day_at(time_ns, "UTC") for time_ns in self._bounds_ns(None))
        return replace(options, first_date=first - 2 * _DAY, last_date=last + 2 * _DAY)

    def in_ns(self, timezone: str | None, is_zoned: bool) -> tuple[int, int]:
        """On the clock of the stamped times, which is UTC if they are zoned."""
        if not is_zoned and any(bound and bound.is_utc for bound in (self.start, self.end)):
            raise UsageError("start or end has a zone, but the source's times have none; give theirs with --timezone")
        start_ns, end_ns = self._bounds_ns(timezone)
        if start_ns > end_ns:
            raise UsageError("start is after end; swap them")
        return start_ns, end_ns

    def dates(self, dates: Sequence[dt.date], options: SourceOptions) -> Iterator[tuple[dt.date, bool]]:
        """Those that can hold rows of the span, each with whether it does so by the clock, or only lies beside one."""
        start_ns, end_ns = self._bounds_ns(options.timezone)
        first, last = (day_at(ns, options.timezone or "UTC", options.day_start) for ns in (start_ns, end_ns - 1))
        return ((date, first <= date <= last) for date in dates if first - _DAY <= date <= last + _DAY)

    @staticmethod
    def rows_within(batch: pa.RecordBatch, time: str, span_ns: tuple[int, int]) -> pa.RecordBatch:
        if time not in batch.schema.names:
            return batch[:0]
        times_ns = stored_values(batch[time])
        within = (times_ns >= span_ns[0]) & (times_ns < span_ns[1])
        if batch[time].null_count:
            within &= flags_of(batch[time].is_valid())
        first, count = int(within.argmax()), np.count_nonzero(within)
        # Most of a batch, in one run, needs no copy. A few rows must not keep all the others in memory.
        if 2 * count > len(batch) and within[first : first + count].all():
            return batch.slice(first, count)
        return batch.take(from_values(pa.int64(), np.flatnonzero(within)))

    def _bounds_ns(self, timezone: str | None) -> tuple[int, int]:
        return (
            self.start.in_utc_ns(timezone) if self.start else _ALL_TIME_NS[0],
            self.end.in_utc_ns(timezone) if self.end else _ALL_TIME_NS[1],
        )
