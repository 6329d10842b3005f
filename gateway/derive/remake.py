"""Makes derived rows from stored ticks: a whole date for sealing and export, or the part that a late tick has spoilt.

A derived table's date is not a tick date: an overnight session needs the ticks of two.
"""

import datetime as dt
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import dataclass, field, replace
from functools import cache, partial, reduce
from itertools import chain, product

import pyarrow as pa
import pyarrow.compute as pc

from aggregations.derivation import Derivation, Deriver, Input, Part, TimeRange
from aggregations.durations import DAY_NS
from gateway.derive.keys import without
from gateway.derive.pushing import TableTicks, joined, push
from gateway.derive.stored_ticks import StoredTicks
from gateway.derive.symbol_ranges import SymbolRanges, count_symbols, in_large_batches, in_ranges
from gateway.tables.feed_days import FeedDays, dates_around, overlap
from lake import Gap
from lake.changes import FINAL
from lake.columns import DATE
from lake.conversion import with_columns
from lake.differences import differences

PARTIAL = "partial"
MOST_HELD_ROWS = 500_000  # past this, a date is made a range of symbols at a time
UNCOMPARED_FACTOR = 3  # so many times more fit where there are no stored rows to compare them with
RANGE_ROWS = 300_000
_MOST_RANGES_READ_APART = 16  # with more, each would read mostly the symbols that share its row groups
_STRAY_SPAN_NS = 3 * DAY_NS  # a date whose times spread wider has strays, and nothing on most days between
_OPEN_AHEAD_NS = 60 * 10**9  # a row that starts later than this is a stray's, which the daemon never closes
_STORED, _END_OF_DATE = "stored rows", "end of date"  # no table has these names


@dataclass(frozen=True)
class Progress:
    """How far a daemon has got. Dates after `date` are to come, and rows open at `clock_ns` are left to it."""

    date: dt.date
    clock_ns: int
    closes_strays: bool


@dataclass(frozen=True)
class Remake:
    """One derivation over some stored ticks. Picklable, and writes nothing."""

    derivation: Derivation
    days: FeedDays
    ticks: Mapping[str, StoredTicks]
    gaps: Sequence[Gap] = ()
    complete_dates: Mapping[str, frozenset[dt.date]] = field(default_factory=dict)
    """By table, the dates that are known to have no other ticks than those stored, if any."""
    progress: Progress | None = None

    @property
    def main(self) -> Input:
        return self.derivation.inputs[-1]

    def dates_touched(self, tick_date: dt.date) -> set[dt.date]:
        """The dates whose rows change when this date's ticks arrive, if only by ceasing to be partial."""
        main, ticks = self.main, self.ticks[self.main.table]
        dates = {tick_date} | self.dates_overlapping(self.days.span_ns(tick_date))
        span = ticks.span_ns(main.time, tick_date) if main.time else None
        if span and span[1] - span[0] < _STRAY_SPAN_NS:
            return dates | self.dates_overlapping(span)
        batches = (with_columns(batch, main.columns) for batch in ticks.read(main, tick_date))
        return dates.union(*map(self.derivation.dates_of, batches)) if span or not main.time else dates

    def dates_overlapping(self, times: TimeRange, among: Sequence[dt.date] | None = None) -> set[dt.date]:
        spans = {date: self.derivation.date_span_ns(date) for date in (dates_around(times) if among is None else among)}
        return {date for date, span in spans.items() if span and overlap(span, times)}

    def plan(self, part: Part) -> "Plan":
        """Finds what to read, while the stored ticks remember it. The reading can then be done in another process."""
        main, ticks = self.main, self.ticks[self.main.table]
        times = self.derivation.date_span_ns(part.date)
        own_dates = self.days.touching(times) if times else [part.date]
        tick_dates = {date for date in (part.date, *([] if main.time else own_dates)) if ticks.has_rows(date)}
        if times and main.time:
            tick_dates.update(ticks.dates_within(main.time, times))
        lacking = [
            (wanted.table, span)
            for wanted in self.derivation.inputs
            for date in (own_dates if wanted == main else tick_dates)
            if (span := self._lacking(wanted, date))
        ]
        is_replaced = any(ticks.was_replaced(main.time, date) for date in tick_dates if lacking and main.time)
        return Plan(self, part, sorted(tick_dates), lacking, is_replaced)

    def _lacking(self, wanted: Input, date: dt.date) -> TimeRange | None:
        """The part of that day whose ticks we should have read, and do not have."""
        if date in self.complete_dates.get(wanted.table, ()) or (self.progress and date > self.progress.date):
            return None
        ticks, day = self.ticks[wanted.table], self.days.span_ns(date)
        span = ticks.span_ns(wanted.time, date) if wanted.time else day if ticks.has_rows(date) else None
        if span is None:
            return day
        if ticks.is_open(date) and not self.progress:  # a daemon is still adding to it
            return (span[1] if wanted.time and day[0] < span[1] < day[1] else day[0]), day[1]
        return None


@dataclass(frozen=True)
class Made:
    """The rows of a part, or of one range of its symbols."""

    rows: pa.Table
    still_open: pa.Table
    stored: pa.Table | None
    tally: Counter[str]
    """Of the ticks of the part's own date only, so that each is counted once over all dates."""


@dataclass(frozen=True)
class Plan:
    remake: Remake
    part: Part
    tick_dates: list[dt.date]
    lacking: list[tuple[str, TimeRange]]
    is_replaced: bool

    def make(
        self, stored: Callable[[], Iterable[pa.RecordBatch]] | None = None, pulse: Callable[[], object] = tuple
    ) -> Iterator[Made]:
        """In bounded memory, each with its share of the `stored` rows. `pulse` is called often, and may raise."""
        most_held_rows, stored = MOST_HELD_ROWS * (1 if stored else UNCOMPARED_FACTOR), stored or tuple
        apart = replace(self, remake=replace(self.remake, derivation=self.remake.derivation.apart()))
        must_rehearse = apart.remake.derivation != self.remake.derivation
        can_split = apart.remake.main.symbol is not None and self.remake.derivation.output.symbol is not None
        rows_by_symbol = cache(partial(apart._rows_by_symbol, pulse))
        is_read_apart = (
            can_split
            and (self._sorted_ticks() or 0) > most_held_rows
            and None not in rows_by_symbol()
            and sum(rows_by_symbol().values()) <= _MOST_RANGES_READ_APART * RANGE_ROWS
        )
        # Trying all at once mostly spares a temporary file. But it says nothing of flat bars, which come at the end.
        if not (can_split and (is_read_apart or must_rehearse) and sum(rows_by_symbol().values()) > most_held_rows):
            if made := self._make(self._ticks(pulse), most_held_rows if can_split else None):
                yield replace(made, stored=_as_table(stored()))
                return
            pa.default_memory_pool().release_unused()  # of the attempt that was given up
        ranges = in_ranges(rows_by_symbol(), RANGE_ROWS)
        yield from apart._make_ranges(ranges, stored(), pulse, is_read_apart=is_read_apart, must_rehearse=must_rehearse)

    def changes(self, made: Made, *, resend: bool = False) -> pa.Table:
        """What makes the stored rows equal these, with `_deleted`. With `resend`, equal rows are in it too."""
        key, stored = self.remake.derivation.output.key, made.stored or made.rows[:0]
        changes = differences(made.rows, without(stored, made.rows, key) if resend else stored, key)
        for kept in made.still_open, self._better_informed(stored, made.rows):
            changes = without(changes, kept, key)
        return changes

    def _make_ranges(
        self,
        ranges: list[list[str]],
        stored: Iterable[pa.RecordBatch],
        pulse: Callable[[], object],
        *,
        is_read_apart: bool,
        must_rehearse: bool,
    ) -> Iterator[Made]:
        """Each range's ticks are read apart from the stored ticks, or else all are split up in a temporary file."""
        derivation = self.remake.derivation
        symbols = {wanted.table: wanted.symbol for wanted in derivation.inputs} | {_STORED: derivation.output.symbol}

        def ticks_of(number: int) -> Iterator[TableTicks]:
            pulse()
            return (
                self._ticks(pulse, frozenset(ranges[number])) if is_read_apart else split.read(number, _STORED.__ne__)
            )

        with closing(SymbolRanges(ranges)) as split:
            to_split = chain(() if is_read_apart else self._ticks(pulse), ((_STORED, rows) for rows in stored))
            for tag, rows in in_large_batches(to_split):
                pulse()
                split.add(tag, rows, symbols.get(tag))
            for number in range(len(ranges)) if must_rehearse else ():
                self._feed(derivation.start(live=False), ticks_of(number), None)
            for number in range(len(ranges)):
                made = self._make(ticks_of(number), None)
                assert made is not None
                yield replace(made, stored=_as_table(rows for _, rows in split.read(number, _STORED.__eq__)))
                del made  # before the next is made

    def _better_informed(self, stored: pa.Table, ours: pa.Table) -> pa.Table:
        """The stored rows that were made from ticks which we lack, as by an earlier `export --no-ticks`."""
        remake, output = self.remake, self.remake.derivation.output
        if not (self.lacking and stored) or self.is_replaced:
            return stored[:0]
        if not remake.derivation.gaps_shift_keys:
            starts = stored[output.time].cast(pa.int64())
            ends = stored["end"].cast(pa.int64()) if "end" in stored.column_names else pc.add(starts, 1)
            touches = (pc.and_(pc.less(starts, span[1]), pc.greater(ends, span[0])) for _, span in self.lacking)
            stored = stored.filter(reduce(pc.or_, touches))
        whole = stored.filter(pc.invert(stored[PARTIAL]))
        if remake.ticks[remake.main.table].is_lake:  # a partial row was made from these very ticks, or fewer
            return whole
        # Another source made the partial ones. Ours replace them only if we have the ticks of their own date.
        is_own_date = self.part.date in self.tick_dates and ours
        return joined([whole, without(stored, ours, output.key)]) if is_own_date else stored

    def _ticks(self, pulse: Callable[[], object], symbols: frozenset[str] | None = None) -> Iterator[TableTicks]:
        """After each date's ticks comes a batch that holds only that date."""
        derivation, part = self.remake.derivation, self.part
        for date in self.tick_dates:
            for wanted in derivation.inputs:
                # A whole date's own ticks are all read, so that those which make no row are counted.
                times = None if part == Part(date) else derivation.needs(wanted.table, part)
                for ticks in self.remake.ticks[wanted.table].read(wanted, date, times, symbols or part.symbols):
                    pulse()
                    yield wanted.table, with_columns(ticks, wanted.columns)
            yield _END_OF_DATE, pa.record_batch({DATE: [date]})

    def _sorted_ticks(self) -> int | None:
        """How many ticks a whole date is made from, if they all lie by symbol."""
        remake, inputs = self.remake, self.remake.derivation.inputs
        if self.part != Part(self.part.date):
            return None
        counts = [remake.ticks[each.table].sorted_rows(each, date) for date in self.tick_dates for each in inputs]
        return None if None in counts else sum(filter(None, counts))

    def _rows_by_symbol(self, pulse: Callable[[], object]) -> dict[str | None, int]:
        """About the most memory that making each symbol takes, in rows."""
        remake, main = self.remake, self.remake.main

        def symbols() -> Iterator[pa.Array]:
            for date, wanted in product(self.tick_dates, remake.derivation.inputs):
                for column in remake.ticks[wanted.table].read_symbols(wanted, date) if wanted.symbol else ():
                    pulse()
                    yield column

        spans = (remake.ticks[main.table].span_ns(main.time, date) if main.time else None for date in self.tick_dates)
        span_ns = sum(min(span[1] - span[0], _STRAY_SPAN_NS) if span else DAY_NS for span in spans)
        counts = count_symbols(symbols())
        return {symbol: remake.derivation.symbol_rows(ticks, span_ns) for symbol, ticks in counts.items()}

    def _feed(
        self, deriver: Deriver, batches: Iterable[TableTicks], most_held_rows: int | None
    ) -> tuple[list[pa.Table], Counter[str]] | None:
        """The rows so far, and the tally of the part's own date. None if it would take more memory than that."""
        done, done_rows, tally, before = list[pa.Table](), 0, Counter[str](), Counter[str]()
        for table, ticks in batches:
            if table == _END_OF_DATE:
                done.append(deriver.advance(None))
                tally += deriver.tally - before if ticks[DATE][0].as_py() == self.part.date else Counter()
                before = deriver.tally.copy()
            else:
                done.append(push(self.remake.derivation, deriver, table, ticks, None))
            done_rows += len(done[-1])
            if most_held_rows and deriver.held_rows + done_rows > most_held_rows:
                return None
        return done, tally

    def _make(self, batches: Iterable[TableTicks], most_held_rows: int | None) -> Made | None:
        """None if it would take more memory than that."""
        derivation, progress = self.remake.derivation, self.remake.progress
        deriver = derivation.start(live=False)
        for table, (start_ns, end_ns) in self._gaps():
            deriver.mark_gap(table, start_ns, end_ns)
        if not (fed := self._feed(deriver, batches, most_held_rows)):
            return None
        done, tally = fed
        pa.default_memory_pool().release_unused()  # what reading left behind, before the rows are copied out
        done += [deriver.advance(progress.clock_ns)] if progress else []
        rest = deriver.flush()
        still_open = rest if progress else rest[:0]
        if progress and progress.closes_strays:
            is_open = pc.less(rest[derivation.output.time].cast(pa.int64()), progress.clock_ns + _OPEN_AHEAD_NS)
            still_open, rest = rest.filter(is_open), rest.filter(pc.invert(is_open))
        elif progress:
            rest = rest[:0]
        rows = self._in_part(joined([*done, rest]))
        if self.lacking and derivation.gaps_shift_keys:
            rows = rows.set_column(rows.column_names.index(PARTIAL), PARTIAL, pa.repeat(True, len(rows)))
        return Made(rows, self._in_part(still_open), None, tally)

    def _gaps(self) -> list[tuple[str, TimeRange]]:
        times = self.remake.derivation.date_span_ns(self.part.date)
        recorded = [
            (gap.table, (gap.start_ns, gap.end_ns))
            for gap in self.remake.gaps
            if gap.sink == "all"
            and (gap.date in self.tick_dates or (times and overlap(times, (gap.start_ns, gap.end_ns + 1))))
        ]
        return [*self.lacking, *recorded]

    def _in_part(self, rows: pa.Table) -> pa.Table:
        part, output = self.part, self.remake.derivation.output
        wanted = pc.equal(rows[DATE], part.date)
        if part.symbols is not None and output.symbol:
            wanted = pc.and_(
                wanted, pc.is_in(rows[output.symbol].cast(pa.string()), pa.array(part.symbols, pa.string()))
            )
        if part.times is not None:
            times_ns = rows[output.time].cast(pa.int64())
            wanted = pc.and_(
                wanted, pc.and_(pc.greater_equal(times_ns, part.times[0]), pc.less(times_ns, part.times[1]))
            )
        rows = rows.drop_columns([FINAL]) if FINAL in rows.column_names else rows
        return rows if pc.all(wanted, skip_nulls=False).as_py() else rows.filter(wanted)  # a filter always copies


def _as_table(batches: Iterable[pa.RecordBatch]) -> pa.Table | None:
    batches = list(batches)
    return pa.Table.from_batches(batches) if batches else None
