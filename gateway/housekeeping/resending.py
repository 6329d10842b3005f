"""`tickgate resend`: a lake's dates to the streams, with the ids that they have in the lake."""

import datetime as dt
import hashlib
import json
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field

import pyarrow as pa

from gateway.common.stopping import StopSignal
from gateway.config import Settings
from gateway.errors import ConfigError, UsageError
from gateway.housekeeping.lineage import inputs_of, tables_of_feed
from gateway.housekeeping.stored_rows import as_sent, derived_rows, in_portions
from gateway.journal.entries import ENTRY_REVISIONS, Entry, derived_entries, tick_entry
from gateway.sinks.sink import Sink
from gateway.tables.feed_days import ONE_DAY
from lake import Gap, Lake, Reject
from lake.definition import TableDefinition
from lake.store import Store
from lake.table import DateSummary

_PORTION_BYTES = 1 << 20  # the most that is sent twice after a kill
_PACED_PORTION_BYTES_A_ROW = 8  # at a set rate, a portion is then about a fifth of a second's rows


@dataclass(frozen=True)
class Part:
    """One date of one table, for one stream."""

    sink: Sink
    table: TableDefinition
    day: DateSummary
    is_open: bool
    """A daemon may have sent later versions of its derived rows than the lake has yet."""


@dataclass
class Sent:
    rows: int = 0
    rows_before: int = 0
    """Those of an earlier run that did not finish."""
    rejects: list[Reject] = field(default_factory=list)
    gaps_cleared: int = 0


def plan_resend(
    lake: Lake, settings: Settings, sinks: Sequence[Sink], names: Sequence[str], wanted: Callable[[dt.date], bool]
) -> list[Part]:
    """Oldest date first, and on each the ticks before what is derived from them."""
    stored = lake.definitions()
    for name in names:
        lake.table(name)  # which refuses one that is not there
        if not any(sink.accepts(name) for sink in sinks):
            raise UsageError(f"no stream takes {name}: add it to the stream's `tables` in the settings")
    summaries = {table.name: lake.table(table.name).summary() for table in stored}
    unsealed = {name: {day.date for day in days if day.is_sealed is False} for name, days in summaries.items()}
    parts = []
    for table in [table for table in stored if table.name in names] or tables_of_feed(stored, settings):
        inputs = inputs_of(table, stored, settings) or (summaries if table.is_derived else ())
        open_dates = {date + days * ONE_DAY for name in inputs for date in unsealed.get(name, ()) for days in (0, 1)}
        for day in (day for day in summaries[table.name] if day.rows and wanted(day.date)):
            takers = (sink for sink in sinks if sink.accepts(table.name))
            parts += [Part(sink, as_sent(table), day, day.date in open_dates) for sink in takers]
    return sorted(parts, key=lambda part: (part.day.date, part.table.is_derived))


class Bookmarks:
    """How far each part has got, kept in a file in the state folder until the whole run is done."""

    def __init__(self, settings: Settings, parts: Sequence[Part]) -> None:
        streams = [section.model_dump_json() for name, section in settings if name in {p.sink.name for p in parts}]
        run = [settings.lake and settings.lake.uri, streams, [(part.table.name, str(part.day.date)) for part in parts]]
        self._folder = Store.at(settings.state_dir)
        self._name = f"resend-{hashlib.blake2b(json.dumps(run).encode(), digest_size=8).hexdigest()}.json"
        self._rows: dict[str, int] = {}
        with suppress(FileNotFoundError):
            self._rows = json.loads(self._folder.read(self._name))

    def rows_sent(self, part: Part) -> int:
        return self._rows.get(self._key(part), 0)

    def record(self, part: Part, rows: int) -> None:
        self._rows[self._key(part)] = rows
        try:
            self._folder.write(self._name, json.dumps(self._rows).encode())
        except OSError as error:
            advice = "run as the daemon's user, or set TICKGATE_STATE_DIR to a folder of your own"
            raise ConfigError(f"cannot keep its place in {self._folder.uri}: {error.strerror}; {advice}") from None

    def discard(self) -> None:
        self._folder.delete(self._name)

    def _key(self, part: Part) -> str:
        """A date that has changed since starts again."""
        return f"{part.sink.name} {part.table.name} {part.day.date} {part.day.rows} {part.day.size_bytes}"


@dataclass
class Resender:
    lake: Lake
    bookmarks: Bookmarks
    rows_per_s: int | None = None
    _revision: int = 0

    def send(self, part: Part) -> Sent:
        """Waits out a stream's throttling and outages. Gaps that it has filled are then forgotten."""
        gaps = [gap for gap in self.lake.gaps(part.table.name) if _fills(part, gap)]
        sent, began_s = Sent(rows_before=self.bookmarks.rows_sent(part)), time.monotonic()
        self.bookmarks.record(part, sent.rows_before)
        most_bytes = min(_PORTION_BYTES, (self.rows_per_s or _PORTION_BYTES) * _PACED_PORTION_BYTES_A_ROW)
        for rows in in_portions(_after(self._rows(part), sent.rows_before), lambda: most_bytes):
            if self.rows_per_s:
                time.sleep(max(0.0, began_s + sent.rows / self.rows_per_s - time.monotonic()))
            sent.rejects += _deliver(part.sink, self._entries(part, rows))
            sent.rows += len(rows)
            self.bookmarks.record(part, sent.rows_before + sent.rows)
        if gaps and not sent.rejects:
            self.lake.forget(gaps)
            sent.gaps_cleared = len(gaps)
        return sent

    def _rows(self, part: Part) -> Iterator[pa.RecordBatch]:
        if not part.table.is_derived:
            return self.lake.ticks(part.table.name, None).read(part.day.date)
        table = self.lake.keyed_table(part.table)
        # From before the rows are read, so that whatever a daemon revises afterwards ranks above them.
        self._revision = 0 if part.is_open else max(time.time_ns(), table.revision() + ENTRY_REVISIONS)
        return derived_rows(table, part.day.date)

    def _entries(self, part: Part, rows: pa.RecordBatch) -> list[Entry]:
        if not part.table.is_derived:
            return [tick_entry(part.table, part.day.date, rows)]
        return [entry.with_label(revision=self._revision) for entry in derived_entries(part.table, pa.table(rows))]


def _fills(part: Part, gap: Gap) -> bool:
    if (gap.sink, gap.date) != (part.sink.name, part.day.date) or part.is_open:
        return False
    return bool(part.table.is_derived or part.day.is_sealed or (gap.next_seq or 0) <= (part.day.cursor or 0))


def _after(batches: Iterator[pa.RecordBatch], rows: int) -> Iterator[pa.RecordBatch]:
    for batch in batches:
        yield batch[min(rows, len(batch)) :]
        rows = max(0, rows - len(batch))


def _deliver(sink: Sink, entries: list[Entry]) -> list[Reject]:
    never, table = StopSignal(), entries[0].label.table
    while True:
        rejects = sink.deliver(entries, never)
        if table not in sink.tables_on_hold():
            return rejects + sink.flush(never)
        while table in sink.tables_on_hold():
            time.sleep(0.05)
