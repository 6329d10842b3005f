"""Several sources as one, narrowed to the tables and dates that the user asked for."""

import datetime as dt
from collections import Counter
from collections.abc import Iterator, Sequence

import pyarrow as pa

from gateway.errors import UsageError
from gateway.pieces import Piece
from gateway.sources.options import SourceOptions
from gateway.sources.source import Columns, ReadAgain, Source


class JoinedSource(Source):
    """Where several parts hold one date, their rows follow each other in the order given."""

    def __init__(self, name: str, parts: Sequence[Source], options: SourceOptions) -> None:
        super().__init__(name)
        self._parts = parts
        self._options = options
        self.grouped_by_symbol = any(part.grouped_by_symbol for part in parts)
        self.timezone = next((part.timezone for part in parts if part.timezone), None)

    def tables(self) -> list[str]:
        found = sorted({table for part in self._parts for table in part.tables()})
        for table in self._options.tables:
            if table not in found:
                raise UsageError(f"{self.name} has no table {table!r}; it has: {', '.join(found) or 'none'}")
        return list(dict.fromkeys(self._options.tables)) or found

    def dates(self, table: str) -> list[dt.date]:
        return sorted(
            {date for part in self._holding(table) for date in part.dates(table) if self._options.wants(date)}
        )

    def read(self, table: str, date: dt.date, tally: Counter[str], columns: Columns = None) -> Iterator[Piece]:
        for part in self._holding(table):
            yield from part.read(table, date, tally, columns)

    def estimate_rows(self, table: str, date: dt.date) -> int:
        return sum(part.estimate_rows(table, date) for part in self._holding(table))

    def read_all(self, table: str, tally: Counter[str], columns: Columns = None) -> Iterator[tuple[dt.date, Piece]]:
        try:
            for part in self._holding(table):
                yield from part.read_all(table, tally, columns)
        except ReadAgain:
            self.dates(table)  # Settles the types of every part, so that one more pass is enough.
            raise

    def schema(self, table: str) -> pa.Schema:
        return next(filter(len, (part.schema(table) for part in self._holding(table))), pa.schema([]))

    def take_notes(self) -> list[str]:
        return [note for part in self._parts for note in part.take_notes()]

    def _holding(self, table: str) -> list[Source]:
        return [part for part in self._parts if table in part.tables()]
