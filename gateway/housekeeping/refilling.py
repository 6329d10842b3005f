"""The daemon sends a stream, from the lake, the rows that it had to skip or was not given. Then the gap is forgotten.

The rows go through the journal, one small portion at a time, so that live rows wait for little.
"""

import datetime as dt
import logging
import time
from collections import defaultdict
from collections.abc import Iterator
from contextlib import suppress
from functools import reduce
from itertools import chain

import pyarrow as pa
import pyarrow.compute as pc

from gateway.common.stopping import Stopped, StopSignal
from gateway.derive.republishing import republishing
from gateway.housekeeping.stored_rows import as_sent, derived_rows, in_portions
from gateway.journal.entries import GAPS, tick_entry
from gateway.journal.position import GapCause
from gateway.journal.state import CURSOR, ROUTE
from gateway.sinks.lake import LakeSink
from gateway.sinks.outbox import Outbox
from gateway.sinks.sink import Sink
from gateway.tables.feed_days import dates_around
from lake import Gap
from lake.columns import DATE, SEQ
from lake.definition import TableDefinition
from lake.errors import summarize

_CAUSES = (GapCause.SKIPPED, GapCause.LEFT_OUT)
_LOOK_EVERY_S = 0.25
_RETRY_AFTER_S = 30.0
_LEAST_BYTES, _MOST_BYTES = 32 << 10, 16 << 20  # of a portion
_PORTION_S = 0.5  # how long the stream should take over one, and so how long live rows may wait behind it
log = logging.getLogger(__name__)


class Refiller:
    def __init__(self, lake: LakeSink, outbox: Outbox, stop: StopSignal) -> None:
        self._sink, self._lake, self._outbox, self._journal, self._stop = lake, lake.lake, outbox, outbox.journal, stop
        self._streams = {sink.name: sink for sink in outbox.sinks if sink.may_skip}
        self._portion_bytes = _LEAST_BYTES

    def run(self) -> None:
        """Until stopped. A gap that was being sent is then still on record, and the next start sends it again."""
        looked_at = -1
        with suppress(Stopped):
            while self._streams:
                self._stop.sleep(_LOOK_EVERY_S)
                if (latest := self._latest_gap_id()) == looked_at:
                    continue
                try:
                    self._refill_all(latest)
                    looked_at = latest
                except Stopped:
                    raise
                except Exception as error:  # live rows must go on
                    log.warning("a stream's gap could not be sent, and will be tried again: %s", summarize(error))
                    self._stop.sleep(_RETRY_AFTER_S)

    def _latest_gap_id(self) -> int:
        """Changes whenever the lake has taken a gap from this daemon."""
        return self._journal.get(CURSOR, self._sink.name, GAPS.name) or 0

    def _refill_all(self, latest_gap_id: int) -> None:
        groups: dict[tuple[str, str, dt.date], list[Gap]] = defaultdict(list)
        for gap in filter(self._is_ours, self._lake.gaps()):
            groups[gap.sink, gap.table, gap.date].append(gap)
        for (sink, table, date), gaps in groups.items():
            stream = self._streams[sink]
            while stream.status.last_error:
                self._stop.sleep(_LOOK_EVERY_S)
            if not self._refill(stream, table, date, gaps):
                continue
            self._wait_for_lake()
            if self._latest_gap_id() != latest_gap_id:
                return  # The stream may have skipped these very rows, which also counts as acknowledging them.
            self._lake.forget(gaps)
            log.info("%s now has what it missed of %s on %s", sink, table, date)

    def _is_ours(self, gap: Gap) -> bool:
        """Other daemons may share the lake, and have streams of the same name."""
        routes = (self._journal.get(ROUTE, sink, gap.table) for sink in (gap.sink, self._sink.name))
        return gap.cause in _CAUSES and gap.sink in self._streams and all(route and not route.pause for route in routes)

    def _refill(self, stream: Sink, name: str, date: dt.date, gaps: list[Gap]) -> bool:
        """False if the lake does not have those rows."""
        self._wait_for_lake()
        if (stored := self._lake.definition(name)) is None:
            return True  # it has never had a row
        table, definition = self._lake.table(name), as_sent(stored)
        if table.is_dropped(date) or not (stored.is_derived or self._can_find_ticks(definition, date, gaps)):
            log.warning("%s on %s was dropped or replaced, so the gap of %s stays", name, date, stream.name)
            return False
        if stored.is_derived:
            self._send_derived(stream, definition, date, gaps)
            return True
        for ticks in in_portions(self._ticks(name, date, gaps), lambda: self._portion_bytes):
            self._outbox.write([tick_entry(definition, date, ticks, sinks=(stream.name,))], {})
            self._wait_for_portion(stream)
        return True

    def _can_find_ticks(self, definition: TableDefinition, date: dt.date, gaps: list[Gap]) -> bool:
        """A gap's numbers may mean other rows once an export has replaced the date, unless they are all of it."""
        ticks = self._lake.ticks(definition.name, None)
        if any(not gap.first_seq and 0 < ticks.cursor(date) <= (gap.next_seq or 0) for gap in gaps):
            return True
        is_in_lake = all((gap.first_seq or 0) <= ticks.cursor(date) and gap.next_seq for gap in gaps)
        return is_in_lake and ticks.replaced_span(date, definition.time or "") is None

    def _ticks(self, name: str, date: dt.date, gaps: list[Gap]) -> Iterator[pa.RecordBatch]:
        spans = [(gap.first_seq or 0, gap.next_seq or 0) for gap in gaps]
        for batch in filter(len, self._lake.ticks(name, None).read(date, from_seq=min(spans)[0])):
            seqs = batch[SEQ].to_numpy()
            if seqs[0] >= max(end for _, end in spans):
                return
            yield batch.filter(reduce(pc.or_, (pa.array((first <= seqs) & (seqs < end)) for first, end in spans)))

    def _send_derived(self, stream: Sink, definition: TableDefinition, date: dt.date, gaps: list[Gap]) -> None:
        table, dates, times = self._lake.keyed_table(definition), {date}, None
        if any(gap.cause == GapCause.SKIPPED for gap in gaps):  # whose date is only the latest of its rows'
            times = min(gap.start_ns for gap in gaps), max(gap.end_ns for gap in gaps)
            dates.update(day for day in dates_around(times) if day < date)
        is_whole_date = any(gap.cause == GapCause.LEFT_OUT for gap in gaps)

        def may_clash(rows: pa.RecordBatch) -> pa.Array:
            if times and not is_whole_date:  # most live rows lie later
                return pc.less(rows[definition.time].cast(pa.int64()), times[1]).fill_null(True)
            return pc.less_equal(rows[DATE], date)

        with republishing(self._outbox, definition, may_clash, self._stop) as send:
            self._wait_for_lake()
            parts = (
                derived_rows(table, day, None if is_whole_date and day == date else times) for day in sorted(dates)
            )
            for portion in in_portions(chain.from_iterable(parts), lambda: self._portion_bytes):
                send(pa.table(portion), (stream.name,))
                self._wait_for_portion(stream)

    def _wait_for_lake(self) -> None:
        self._journal.wait_until_acknowledged([self._sink.name], self._stop)

    def _wait_for_portion(self, stream: Sink) -> None:
        """The next one grows or shrinks to what the stream takes in a moment."""
        began_s = time.monotonic()
        self._journal.wait_until_acknowledged([stream.name], self._stop)
        size_bytes = self._portion_bytes * 2 if time.monotonic() - began_s < _PORTION_S else self._portion_bytes // 2
        self._portion_bytes = max(_LEAST_BYTES, min(size_bytes, _MOST_BYTES, self._journal.max_bytes // 16))
