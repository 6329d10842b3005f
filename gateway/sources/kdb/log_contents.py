"""What a log holds, as far as is needed to tell whether two logs have the same ticks."""

from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass, field
from pathlib import Path

import pyarrow as pa
import pyarrow.compute as pc

from aggregations.durations import DAY_NS, HOUR_NS
from gateway.kdb.decode import Update
from gateway.kdb.log import LOG_HEADER, LogError, LogReader, open_plain

_STAMPS_APART_NS = 10**9  # two tickerplants stamp one tick within this
_COMPARED_BYTES = 2**20


@dataclass(frozen=True)
class FirstRow:
    time_ns: int
    rest: str  # the table and the other columns

    @property
    def hour(self) -> int:
        return self.time_ns % DAY_NS // HOUR_NS

    def is_same_tick(self, other: "FirstRow") -> bool:
        return self.rest == other.rest and abs(self.time_ns - other.time_ns) < _STAMPS_APART_NS


@dataclass
class Reach:
    """The symbols and the times of one table's rows. Where the rows have none, the set is empty."""

    symbols: set[str] = field(default_factory=set)
    bounds_ns: set[int] = field(default_factory=set)  # the earliest and the latest

    def add(self, other: "Reach") -> None:
        self.symbols |= other.symbols
        if times_ns := self.bounds_ns | other.bounds_ns:
            self.bounds_ns = {min(times_ns), max(times_ns)}

    def may_share_ticks(self, other: "Reach") -> bool:
        if self.symbols and other.symbols and self.symbols.isdisjoint(other.symbols):
            return False
        if not (self.bounds_ns and other.bounds_ns):
            return True
        latest_start_ns = max(min(self.bounds_ns), min(other.bounds_ns))
        return latest_start_ns - min(max(self.bounds_ns), max(other.bounds_ns)) < _STAMPS_APART_NS


class LogContents:
    """Asked again about a log that is being written, it reads only what is new."""

    def __init__(self, path: Path) -> None:
        self._path = path
        self._first_row: FirstRow | None = None
        self._reaches: dict[str, Reach] = {}
        self._place = (0, len(LOG_HEADER))
        self._begins: dict[tuple[Path, int], bool] = {}

    def first_row(self) -> FirstRow | None:
        """None if the log is empty, or its first row has no time."""
        if self._first_row is None:
            with suppress(LogError), LogReader(self._path) as reader:  # reading its rows will report any damage
                for update in next(reader.blocks(1), []):
                    for rows in _rows_of(update):
                        if (times_ns := _times_ns(rows)) is not None and times_ns[0].is_valid:
                            rest = [_first_cell(column) for column in rows.columns[1:]]
                            self._first_row = FirstRow(times_ns[0].as_py(), repr([update.table, rest]))
        return self._first_row

    def reaches(self) -> dict[str, Reach]:
        with suppress(LogError), LogReader(self._path) as reader:
            reader.seek(*self._place)
            for block in reader.blocks():
                for update in block:
                    for rows in _rows_of(update):
                        self._reaches.setdefault(update.table, Reach()).add(_reach_of(rows))
                self._place = (reader.messages, reader.offset)
        return self._reaches

    def is_start_of(self, other: Path) -> bool:
        """Whether `other` begins with every byte of this log's messages."""
        key = (other, self._path.stat().st_size)
        if key not in self._begins:
            self._begins[key] = _is_start_of(self._path, other)
        return self._begins[key]


def unnamed_types(path: Path, table: str) -> list[pa.DataType]:
    """The column types of a table's first message that does not name its columns; none if there is none."""
    with LogReader(path) as reader:
        for update in (update for block in reader.blocks() for update in block if update.table == table):
            for rows in _rows_of(update):
                if rows.schema.names[0].isdecimal():
                    return list(rows.schema.types)
    return []


def _is_start_of(path: Path, other: Path) -> bool:
    with suppress(EOFError, OSError, LogError), open_plain(path) as start, open_plain(other) as whole:
        start.seek(len(LOG_HEADER))
        whole.seek(len(LOG_HEADER))
        while piece := start.read(_COMPARED_BYTES):
            if whole.read(len(piece)) != piece:
                return False
        return True
    return False


def _rows_of(update: Update) -> Iterator[pa.RecordBatch]:
    if update.num_rows:
        numbered = pa.schema((str(index), pa.null()) for index in range(update.num_columns))
        yield from (rows for rows in update.raw_batches(numbered, Counter()) if isinstance(rows, pa.RecordBatch))


def _first_cell(column: pa.Array) -> str:
    first = column[:1]
    return str((first.dictionary_decode() if pa.types.is_dictionary(column.type) else first).to_string())


def _times_ns(rows: pa.RecordBatch) -> pa.Array | None:
    """A tickerplant's tables begin with their time."""
    times = rows.column(0)
    is_time = pa.types.is_timestamp(times.type) or pa.types.is_duration(times.type)
    return times.cast(pa.int64()) if is_time else None


def _reach_of(rows: pa.RecordBatch) -> Reach:
    symbols = next((column.dictionary for column in rows.columns if pa.types.is_dictionary(column.type)), None)
    times_ns = _times_ns(rows)
    bounds_ns = set() if times_ns is None else set(pc.min_max(times_ns).as_py().values()) - {None}
    return Reach(set() if symbols is None else set(symbols.to_pylist()), bounds_ns)
