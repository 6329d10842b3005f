"""Which of a live deriver's rows can no longer be trusted, and how stale parts are put together. Pure."""

import datetime as dt
import sys
from collections import defaultdict
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from aggregations.derivation import Output, Part
from lake.changes import FINAL
from lake.columns import DATE

WITHHELD = b"withheld"
"""A key in the metadata of held rows: an open row is left out of them, since it cannot be trusted."""

_NEVER_NS, _ALWAYS_NS = -sys.maxsize, sys.maxsize
_NEAR_NS = 60 * 10**9  # stale parts this close are made as one
_MOST_DATES = 8


class Distrust:
    """A deriver that has missed a tick goes on returning the rows that should have had it. These must not go out."""

    def __init__(self, output: Output, trusted_from: dt.date) -> None:
        """Rows of dates before `trusted_from` lack the ticks that came before the deriver was started."""
        self._output, self._trusted_from = output, trusted_from
        self._until_ns: dict[dt.date, dict[str | None, int]] = {}  # by symbol, or None for all

    def note(self, parts: Iterable[Part]) -> None:
        for part in parts:
            until_ns = self._until_ns.setdefault(part.date, {})
            for symbol in (None,) if part.symbols is None else part.symbols:
                until_ns[symbol] = max(until_ns.get(symbol, _NEVER_NS), part.times[1] if part.times else _ALWAYS_NS)
        while len(self._until_ns) > _MOST_DATES:
            del self._until_ns[oldest := min(self._until_ns)]
            self._trusted_from = max(self._trusted_from, oldest + dt.timedelta(days=1))

    def sift(self, rows: pa.Table) -> tuple[pa.Table, list[Part]]:
        """The rows that can go out, and the parts to make again in place of the other final ones."""
        if not len(rows):
            return rows, []
        dates = rows[DATE].unique().to_pylist()
        if all(date >= self._trusted_from and date not in self._until_ns for date in dates):
            return rows, []
        is_trusted, parts = pa.repeat(True, len(rows)), []
        for date in dates:
            is_wrong = pc.and_(pc.equal(rows[DATE], date), self._is_wrong(rows, date))
            if len(wrong := rows.filter(pc.and_(is_wrong, rows[FINAL]))):
                parts.append(self._part_holding(wrong, date))
            is_trusted = pc.and_not(is_trusted, is_wrong)
        return rows.filter(is_trusted), parts

    def _is_wrong(self, rows: pa.Table, date: dt.date) -> pa.ChunkedArray:
        until_ns = self._until_ns.get(date, {})
        for_all_ns = _ALWAYS_NS if date < self._trusted_from else until_ns.get(None, _NEVER_NS)
        limits_ns = for_all_ns
        if self._output.symbol:
            symbols = rows[self._output.symbol].cast(pa.string()).combine_chunks().dictionary_encode("encode")
            limits = [max(for_all_ns, until_ns.get(symbol, _NEVER_NS)) for symbol in symbols.dictionary.to_pylist()]
            limits_ns = pa.array(limits, pa.int64()).take(symbols.indices)
        return pc.less(rows[self._output.time].cast(pa.int64()).fill_null(_ALWAYS_NS - 1), limits_ns)

    def _part_holding(self, rows: pa.Table, date: dt.date) -> Part:
        times, symbol = rows[self._output.time].cast(pa.int64()), self._output.symbol
        symbols = None if symbol is None or rows[symbol].null_count else rows[symbol].cast(pa.string()).unique()
        span_ns = None if times.null_count else (pc.min(times).as_py(), pc.max(times).as_py() + 1)
        return Part(date, None if symbols is None else frozenset(symbols.to_pylist()), span_ns)


def merge_parts(parts: Iterable[Part]) -> list[Part]:
    """Few parts that cover them all: those of one date that lie close in time, or have no times, become one."""
    groups: dict[tuple[dt.date, bool], list[Part]] = defaultdict(list)
    for part in sorted(parts, key=lambda part: (part.date, part.times or (0, 0))):
        merged = groups[part.date, part.times is None]
        last = merged[-1] if merged else None
        if last is None or (last.times and part.times and part.times[0] > last.times[1] + _NEAR_NS):
            merged.append(part)
            continue
        symbols = None if last.symbols is None or part.symbols is None else last.symbols | part.symbols
        times = last.times and part.times and (last.times[0], max(last.times[1], part.times[1]))
        merged[-1] = Part(part.date, symbols, times)
    return [part for merged in groups.values() for part in merged]
