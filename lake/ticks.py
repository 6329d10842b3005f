"""Tick tables: each row exactly once, by a cursor that moves in the same commit as the rows."""

import datetime as dt
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lake.columns import SEQ, widen
from lake.errors import LakeError, RivalWriter
from lake.log import Change
from lake.nanoseconds import SUFFIX
from lake.parquet import DataFile, Stage, discard, row_groups, write_files
from lake.scan import ANY_SEQ, scan
from lake.store import Store
from lake.table import Table

Span = tuple[int, int]
"""The first and last of some times, in nanoseconds."""

TICKS = "ticks"
WRITER = "tickgate/writer"


@dataclass(frozen=True)
class WrittenDate:
    """A date's files, in place but not yet part of the table. Picklable."""

    date: dt.date
    schema: pa.Schema | None
    files: tuple[DataFile, ...]

    @property
    def rows(self) -> int:
        return sum(file.rows for file in self.files)

    @property
    def size_bytes(self) -> int:
        return sum(file.size_bytes for file in self.files)


@dataclass(frozen=True)
class DateWriter:
    """Writes files for a table without touching its log. Picklable, for worker processes and Spark executors."""

    store: Store
    known: pa.Schema | None

    def write(self, date: dt.date, batches: Iterable[pa.RecordBatch], stage: Stage = Stage.SEALED) -> WrittenDate:
        """Takes stamped batches in `_seq` order, in bounded memory. Leaves no file behind if the stream raises."""
        schema = self.known

        def noting_columns() -> Iterator[pa.RecordBatch]:
            nonlocal schema
            previous = None
            for batch in batches:
                if previous is None or batch.schema != previous:
                    schema, previous = widen(schema, batch.schema, self.store.uri), batch.schema
                yield batch

        files = write_files(self.store, date, row_groups(noting_columns(), self.known, self.store.uri), stage)
        return WrittenDate(date, schema, tuple(files))

    def discard(self, written: WrittenDate) -> None:
        """Only for files that were never offered to `commit_date`, or that it refused with a LakeError."""
        discard(self.store, written.files)


class TickTable(Table):
    def __init__(self, store: Store, timezone: str | None) -> None:
        super().__init__(store, TICKS, timezone)
        self._appended: dict[dt.date, int] = {}

    def cursor(self, date: dt.date) -> int:
        """The first `_seq` of the date that the table has not accounted for."""
        return self._transact(lambda: self._cursor(date))

    def writer_epoch(self) -> int:
        """The epoch of the last daemon to append, or 0."""
        return self._transact(lambda: self._log.mark(WRITER) or 0)

    def append(self, date: dt.date, batches: Sequence[pa.RecordBatch], next_seq: int, writer_epoch: int) -> None:
        """Stores the rows at or past the cursor, and moves it to `next_seq`. Safe to repeat after any error."""
        written: dict[int, WrittenDate] = {}  # by cursor, so that losing a race for the log costs no second encoding

        def step() -> None:
            cursor = self._cursor(date)
            if (self._log.mark(WRITER) or 0) > writer_epoch:
                raise RivalWriter(f"a newer tickgate is writing to {self.uri}: run only one for each lake")
            if cursor < self._appended.get(date, 0):
                raise RivalWriter(f"{date} was replaced in {self.uri} while being written: start again to fill it")
            if next_seq <= cursor:
                return
            if cursor not in written:
                fresh = (_from_seq(batch, cursor) for batch in batches)
                written[cursor] = DateWriter(self._store, self._log.schema).write(date, fresh, Stage.LIVE)
            if (schema := written[cursor].schema) is not None:
                self._admit(schema)
                marks = {_cursor_name(date): next_seq, WRITER: writer_epoch}
                self._log.commit(Change(written[cursor].files, marks=marks))
                self._appended[date] = next_seq

        self._transact(step)

    def is_sealed(self, date: dt.date) -> bool:
        return self._transact(lambda: self._is_sealed(date))

    def seal(self, date: dt.date) -> None:
        """Compacts the date and marks it whole. A later append takes the mark off."""
        self._compact(
            date, Stage.SEALED, lambda: {} if self._is_sealed(date) else {_seal_name(date): self._cursor(date)}
        )

    def date_writer(self) -> DateWriter:
        return DateWriter(self._store, self.schema())

    def commit_date(self, written: WrittenDate, next_seq: int, expected_cursor: int) -> None:
        """Makes these files the whole of their date, sealed, in one commit. Safe to repeat after a transient error.

        Raises RivalWriter if the cursor is no longer `expected_cursor`, and TypeClash if the table has since got
        another type for one of the columns; a new `date_writer` converts to it.
        """
        date = written.date
        for file in written.files:
            if self._store.size_bytes(file.path) != file.size_bytes:
                raise LakeError(f"{self._store.locate(file.path)} is missing: every worker must see the same lake")

        def step() -> None:
            old = self._log.files(date)
            same_files = {file.path for file in old} == {file.path for file in written.files}
            if same_files and self._cursor(date) == next_seq and self._is_sealed(date):
                return
            if self._cursor(date) != expected_cursor:
                raise RivalWriter(f"another tickgate wrote {date} to {self.uri} meanwhile: try again once it is done")
            if written.schema is not None:
                self._admit(written.schema)
            if self._log.schema is not None:
                marks = {_cursor_name(date): next_seq, _seal_name(date): next_seq} | self._replaced_marks(date, old)
                if written.rows > sum(file.rows for file in old):
                    marks[_filled_name(date)] = next_seq
                self._log.commit(Change(written.files, old, marks))
                self._appended.pop(date, None)

        self._transact(step)

    def filled_to_seq(self, date: dt.date) -> int | None:
        """The cursor, if the commit that put it there made the date anew, with more rows than it had."""
        return self._transact(
            lambda: seq if (seq := self._log.mark(_filled_name(date))) == self._cursor(date) else None
        )

    def replaced_span(self, date: dt.date, column: str) -> Span | None:
        """The first and last time in a column, of all the rows that the date has lost by being made anew."""
        return self._transact(lambda: self._replaced_span(date, column))

    def read(
        self,
        date: dt.date,
        columns: Sequence[str] | None = None,
        from_seq: int = 0,
        time_range: tuple[str, int, int] | None = None,
        *,
        ordered: bool = True,
    ) -> Iterator[pa.RecordBatch]:
        """Stamped rows in bounded memory, by `_seq` if `ordered`. `time_range` is (column, from_ns, before_ns)."""
        schema, files = self._snapshot(date)
        if schema is None:
            return
        names = list(columns or schema.names)
        ranges = {SEQ: (from_seq, ANY_SEQ[1])} if from_seq else {}
        if time_range:
            ranges[time_range[0]] = (time_range[1], time_range[2] - 1)
        needed = pa.schema(_field(schema, name, self.uri) for name in dict.fromkeys([*names, *ranges, SEQ]))
        for batch in scan(self._store, files, needed, ranges, by_seq=ordered):
            yield batch.select(names)

    def time_spans(self, column: str) -> dict[dt.date, Span]:
        """Each date's first and last time in a column, in ns. Dates where it is all null are left out."""
        schema, files = self._transact(lambda: (self._log.schema, self._log.files()))
        return dict(sorted(self._spans(files, _field(schema, column, self.uri)).items())) if files else {}

    def _spans(self, files: Sequence[DataFile], field: pa.Field) -> dict[dt.date, Span]:
        spans: dict[dt.date, Span] = {}
        for file in files:
            if span := file.bounds.get(field.name + SUFFIX) or self._measure(file, field):
                spans[file.date] = _joined(span, spans.get(file.date))
        return spans

    def _replaced_span(self, date: dt.date, column: str) -> Span | None:
        first_ns, last_ns = map(self._log.mark, _replaced_names(date, column))
        return None if first_ns is None or last_ns is None else (first_ns, last_ns)

    def _replaced_marks(self, date: dt.date, old: Sequence[DataFile]) -> dict[str, int]:
        """Bars made from the old rows outlive them, and only this says where to look for those."""
        marks: dict[str, int] = {}
        for field in self._log.schema or []:
            if pa.types.is_timestamp(field.type) and (span := self._spans(old, field).get(date)):
                span = _joined(span, self._replaced_span(date, field.name))
                marks.update(zip(_replaced_names(date, field.name), span, strict=True))
        return marks

    def _measure(self, file: DataFile, field: pa.Field) -> Span | None:
        """For a file whose entry in the log has no bounds, as when one of its row groups is all null."""
        ends = [
            end
            for batch in scan(self._store, [file], pa.schema([field]))
            for end in pc.min_max(batch[0].cast(pa.int64())).as_py().values()
            if end is not None
        ]
        return (min(ends), max(ends)) if ends else None

    def _cursor(self, date: dt.date) -> int:
        return self._log.mark(_cursor_name(date)) or 0

    def _is_sealed(self, date: dt.date) -> bool:
        return self._log.mark(_seal_name(date)) == self._cursor(date)


def _cursor_name(date: dt.date) -> str:
    return f"tickgate/{date.isoformat()}"


def _seal_name(date: dt.date) -> str:
    return f"{_cursor_name(date)}/sealed"


def _filled_name(date: dt.date) -> str:
    return f"{_cursor_name(date)}/filled"


def _replaced_names(date: dt.date, column: str) -> list[str]:
    return [f"{_cursor_name(date)}/replaced/{column}/{end}" for end in ("first", "last")]


def _joined(span: Span, other: Span | None) -> Span:
    return (min(span[0], other[0]), max(span[1], other[1])) if other else span


def _field(schema: pa.Schema, name: str, where: str) -> pa.Field:
    if name not in schema.names:
        raise LakeError(f"{where} has no column {name!r}: it has {', '.join(schema.names)}")
    return schema.field(name)


def _from_seq(batch: pa.RecordBatch, first_seq: int) -> pa.RecordBatch:
    if not len(batch) or batch[SEQ][0].as_py() >= first_seq:
        return batch
    return batch[int(np.searchsorted(batch[SEQ].to_numpy(), first_seq)) :]
