"""Whether a file runs backwards, newest row first, as many exchanges' downloads do."""

import datetime as dt

import numpy as np
import pyarrow as pa

from aggregations.arrays import flags_of, from_values, stored_values
from aggregations.durations import DAY_NS
from aggregations.zones import day_offset_ns
from gateway.sources.dating import Days
from gateway.sources.roles import Roles

_STEPS_BACK_FOR_ONE_FORWARD = 9


def runs_backwards(rows: pa.RecordBatch, days: Days, roles: Roles, day_start: dt.time | None) -> bool | None:
    """By the steps from each row to its symbol's next. None if all are at the same time, which shows nothing."""
    times = rows[roles.time]
    if not (pa.types.is_timestamp(times.type) or pa.types.is_duration(times.type)):
        return False
    known, times_ns = flags_of(times.is_valid()), stored_values(times)
    if pa.types.is_duration(times.type) and day_start:
        times_ns = (times_ns - day_offset_ns(day_start)) % DAY_NS
    day_numbers = np.zeros(len(times), np.int64)
    if pa.types.is_duration(times.type) and days is not None and not isinstance(days, dt.date):
        known, day_numbers = known & flags_of(days.is_valid()), stored_values(days).astype(np.int64)
    has_symbols = roles.sym in rows.schema.names and pa.types.is_dictionary(rows[roles.sym].type)
    symbols = stored_values(rows[roles.sym].indices) if has_symbols else np.zeros(len(times), np.int32)
    order = np.flatnonzero(known)[np.argsort(symbols[known], kind="stable")]
    steps_ns, day_steps = np.diff(times_ns[order]), np.diff(day_numbers[order])
    counted = np.diff(symbols[order]) == 0
    if pa.types.is_duration(times.type):  # Passing midnight is no step in either direction.
        counted &= (day_steps != 0) | (np.abs(steps_ns) <= DAY_NS // 2)
    steps = np.where(day_steps != 0, day_steps, steps_ns)[counted]
    back, forward = np.count_nonzero(steps < 0), np.count_nonzero(steps > 0)
    return bool(back > _STEPS_BACK_FOR_ONE_FORWARD * forward) if back or forward else None


def reversed_rows(batch: pa.RecordBatch) -> pa.RecordBatch:
    return batch.take(from_values(pa.int64(), np.arange(len(batch))[::-1]))
