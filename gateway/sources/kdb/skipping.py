"""Which rows of an HDB's partition to read, for some symbols and a span of time."""

import datetime as dt
from collections.abc import Callable, Iterator, Sequence

import numpy as np

from aggregations.durations import DAY_NS
from aggregations.zones import local_midnight_ns, local_ns_at
from gateway.common.threads import Item, Result, map_ahead
from gateway.kdb import types
from gateway.kdb.hdb import kernels
from gateway.kdb.hdb.items import Items
from gateway.kdb.hdb.tables import OpenTable
from gateway.sources.options import SourceOptions
from gateway.sources.source import Wanted

_FEWEST_ROWS_TO_NARROW = 2**12
_ENDLESS = 2**63 - 1
_FARTHEST_EDGE_NS = 366 * DAY_NS  # from the date; a span with no start or end has one much farther


def wanted_rows(table: OpenTable, name: str, date: dt.date, wanted: Wanted, options: SourceOptions) -> list[range]:
    """Ascending ranges that hold every wanted row."""
    if wanted.symbols is None or wanted.sym_column not in table.names:
        return [range(table.rows)]
    ranges = table.rows_with(wanted.sym_column, wanted.symbols)
    section = options.sections.get(name)
    has_own_clock = bool(options.time_format or (section and (section.timezones or section.time_format)))
    time = wanted.time_column
    if wanted.span_ns is None or time not in table.names or has_own_clock:
        return ranges
    stored, span_ns = table.column(time).stored, _local_span_ns(wanted.span_ns, date, options.timezone or "UTC")
    if not (stored and span_ns and table.column(wanted.sym_column).is_parted):
        return ranges
    qtype, times = stored
    if qtype == types.TIMESTAMP:
        origin_ns, unit_ns, half_day = types.EPOCH_NS, 1, None
    elif types.TIMESPAN <= qtype <= types.TIME and options.day_start is None:
        origin_ns, unit_ns = local_midnight_ns(date), types.UNIT_NS.get(qtype, 1)
        half_day = DAY_NS // 2 // unit_ns
    else:
        return ranges
    start, end = (max(-_ENDLESS, min(-((origin_ns - edge_ns) // unit_ns), _ENDLESS)) for edge_ns in span_ns)
    return [
        _within(rows, table.block_rows, times, start, end, half_day) if len(rows) >= _FEWEST_ROWS_TO_NARROW else rows
        for rows in ranges
    ]


def map_few(work: Callable[[Item], Result], items: Sequence[Item]) -> Iterator[Result]:
    """Starting threads takes longer than reading one block."""
    return map_ahead(work, items) if len(items) > 1 else map(work, items)


def blocks_within(rows: range, block_rows: int) -> Iterator[range]:
    """Cut at multiples of `block_rows`, as kdb+'s compressed blocks nearly are."""
    for start in range(rows.start - rows.start % block_rows, rows.stop if rows else 0, block_rows):
        yield range(max(start, rows.start), min(start + block_rows, rows.stop))


def _local_span_ns(span_ns: tuple[int, int], date: dt.date, timezone: str) -> tuple[int, int] | None:
    """None near a change of the clocks, when a local time cannot be placed without the rows around it."""
    midnight_ns = local_midnight_ns(date)
    edges_ns: list[int] = []
    for edge_ns in span_ns:
        if abs(edge_ns - midnight_ns) <= _FARTHEST_EDGE_NS:
            near_ns = (midnight_ns, edge_ns)
            moments_ns = [moment_ns + days * DAY_NS for moment_ns in near_ns for days in (-2, 0, 2)]
            offsets_ns = {local_ns_at(moment_ns, timezone) - moment_ns for moment_ns in moments_ns}
            if len(offsets_ns) > 1:
                return None
            edge_ns += offsets_ns.pop()
        else:  # wider than any zone could make it
            edge_ns += DAY_NS if edges_ns else -DAY_NS
        edges_ns.append(edge_ns)
    return edges_ns[0], edges_ns[1]


def _within(rows: range, block_rows: int, times: Items, start: int, end: int, half_day: int | None) -> range:
    """From the first of one symbol's rows that is in a span to the last. Ticks come late, so all its times are read.

    Times of day that fall back by `half_day` may be of two calendar dates, which only all of the rows can show.
    """
    null = int(np.iinfo(times.dtype).min)

    def look(block: range) -> tuple[int, int, int, int, int]:
        values = times.read(block.start, block.stop)
        least, greatest = int(values.min()), int(values.max())
        # Most blocks lie wholly outside the span, and their bounds show that several times faster than their rows.
        if least != null and (greatest < start or least >= end) and greatest - least <= (half_day or _ENDLESS):
            return -1, -1, least, greatest, 0
        return kernels.find_span(values, null, start, end)

    blocks = list(blocks_within(rows, block_rows))
    kept: list[int] = []
    latest = 0
    for block, (first, last, least, greatest, fall) in zip(blocks, map_few(look, blocks), strict=True):
        if half_day and max(fall, latest - least) > half_day:
            return rows
        latest = max(latest, greatest)
        kept += [block[first], block[last]] if first >= 0 else []
    return range(kept[0], kept[-1] + 1) if kept else range(0)
