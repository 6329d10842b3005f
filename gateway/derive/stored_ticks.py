"""Where derived rows are made again from: a table's ticks, by date."""

import datetime as dt
from collections.abc import Iterator
from typing import Protocol

import pyarrow as pa
import pyarrow.compute as pc

from aggregations.derivation import Input, TimeRange
from gateway.common.threads import read_ahead
from gateway.tables.feed_days import overlap
from lake import Lake, TickTable
from lake.columns import SYMBOL


class StoredTicks(Protocol):
    """One table's. Picklable, and remembers what it has seen: make a new one after the ticks change."""

    is_lake: bool

    def has_rows(self, date: dt.date) -> bool: ...

    def is_open(self, date: dt.date) -> bool:
        """Whether a daemon may still add rows to the date."""

    def was_replaced(self, column: str, date: dt.date) -> bool:
        """Whether the date once had other rows."""

    def span_ns(self, column: str, date: dt.date) -> TimeRange | None:
        """From the date's first time to just past its last. None for a date that is missing, or has no times."""

    def dates_within(self, column: str, times: TimeRange) -> list[dt.date]:
        """The dates that may have a tick in those times."""

    def read(
        self, wanted: Input, date: dt.date, times: TimeRange | None = None, symbols: frozenset[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        """Stamped rows in the order that is wanted. It may leave out wanted columns that it lacks."""

    def read_symbols(self, wanted: Input, date: dt.date) -> Iterator[pa.Array]:
        """The symbol of each of the date's rows, in any order."""

    def sorted_rows(self, wanted: Input, date: dt.date) -> int | None:
        """How many rows the date has, if they lie by symbol, so that some symbols' are read without the others'."""


class LakeTicks:
    is_lake = True

    def __init__(self, lake: Lake, table: str) -> None:
        self._lake, self._name = lake, table
        self._spans: dict[str, dict[dt.date, TimeRange]] = {}

    def has_rows(self, date: dt.date) -> bool:
        return self._table.row_count(date) > 0

    def is_open(self, date: dt.date) -> bool:
        return self._table.cursor(date) > 0 and not self._table.is_sealed(date)

    def was_replaced(self, column: str, date: dt.date) -> bool:
        return self._table.replaced_span(date, column) is not None

    def span_ns(self, column: str, date: dt.date) -> TimeRange | None:
        return self._spans_of(column).get(date)

    def dates_within(self, column: str, times: TimeRange) -> list[dt.date]:
        return [date for date, span in self._spans_of(column).items() if overlap(span, times)]

    def read(
        self, wanted: Input, date: dt.date, times: TimeRange | None = None, symbols: frozenset[str] | None = None
    ) -> Iterator[pa.RecordBatch]:
        stored = self._table.schema() or pa.schema([])
        columns = [name for name in wanted.columns if name in stored.names and not self._is_lost(name, date)]
        time_range = (wanted.time, *times) if wanted.time and times else None
        chosen = (wanted.symbol, symbols) if wanted.symbol and symbols is not None else None
        grouped = wanted.symbol if wanted.symbol in columns and not wanted.needs_order_across_symbols else None
        return read_ahead(self._table.select(date, columns, chosen, time_range, within=grouped))

    def read_symbols(self, wanted: Input, date: dt.date) -> Iterator[pa.Array]:
        if wanted.symbol and wanted.symbol in (self._table.schema() or pa.schema([])).names:
            yield from (ticks[0] for ticks in self._table.read(date, [wanted.symbol], ordered=False))

    def sorted_rows(self, wanted: Input, date: dt.date) -> int | None:
        definition, stored = self._lake.definition(self._name), self._table.schema()
        if not (definition and stored and self.has_rows(date)):
            return 0
        is_by_symbol = wanted.symbol == definition.symbol and wanted.symbol in stored.names
        is_sorted = is_by_symbol and stored.field(wanted.symbol).type == SYMBOL and self._table.is_sealed(date)
        return self._table.row_count(date) if is_sorted else None

    @property
    def _table(self) -> TickTable:
        return self._lake.ticks(self._name, None)

    def _is_lost(self, column: str, date: dt.date) -> bool:
        """Whether the date came without the sizes that others have. The lake's nulls for them would sum to zero."""

        def has_values(day: dt.date) -> bool:
            return any(batch[0].null_count < len(batch) for batch in self._table.read(day, [column], ordered=False))

        definition = self._lake.definition(self._name)
        if definition is None or column != definition.size or has_values(date):
            return False
        dates = self._table.dates()
        return date in dates and any(map(has_values, {dates[0], dates[-1]}))

    def _spans_of(self, column: str) -> dict[dt.date, TimeRange]:
        if column not in self._spans:
            spans = self._table.time_spans(column)
            self._spans[column] = {date: (first_ns, last_ns + 1) for date, (first_ns, last_ns) in spans.items()}
        return self._spans[column]


def within(ticks: pa.RecordBatch, column: str | None, times: TimeRange | None) -> pa.RecordBatch:
    if column is None or times is None:
        return ticks
    times_ns = ticks[column].cast(pa.int64())
    return ticks.filter(pc.and_(pc.greater_equal(times_ns, times[0]), pc.less(times_ns, times[1])))
