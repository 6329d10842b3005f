"""Parquet files, a row group at a time."""

from collections import Counter
from collections.abc import Iterator, Mapping
from functools import cached_property, partial

import pyarrow as pa
import pyarrow.parquet as pq

from gateway.sources.arrow_columns import to_raw, to_symbols
from gateway.sources.blocks import Block, BlockKey, BlockSource, row_number
from gateway.sources.options import SourceOptions
from gateway.sources.source import Columns
from gateway.sources.storage import Location, unreadable

BLOCK_ROWS = 2**20
_SAMPLE_ROWS = 1024
_MOST_BLOCK_BYTES = 2**26


class ParquetFile(BlockSource):
    def __init__(self, location: Location, table: str, options: SourceOptions) -> None:
        super().__init__(str(location), table, options, location)
        self._location = location

    @cached_property
    def _stored_names(self) -> list[str]:
        try:
            with self._location.open_file() as file:
                return list(pq.read_schema(file).names)
        except (pa.ArrowException, OSError) as error:
            raise unreadable(self.name, error) from None

    def names(self) -> list[str]:
        return self._stored_names

    def _blocks(self, columns: Columns, keys: list[BlockKey] | None) -> Iterator[Block]:
        return parquet_blocks(self._location, self._chosen(columns), self._roles.sym, keys)

    def _first_blocks(self, columns: Columns) -> Iterator[Block]:
        """A whole row group can take long."""
        return parquet_blocks(self._location, self._chosen(columns), self._roles.sym, None, _SAMPLE_ROWS)

    def _chosen(self, columns: Columns) -> dict[str, str]:
        return {name: name for name in self.names() if columns is None or name in columns}


def parquet_blocks(
    location: Location, names: Mapping[str, str], sym: str | None, keys: list[BlockKey] | None, most_rows: int = 0
) -> Iterator[Block]:
    """`names` maps each stored column to read to what it is called. A block's key is its first row in the file."""
    wanted = None if keys is None else set(keys)
    try:
        reader, start = _Reader(location, names, sym), 0
        for index in range(reader.metadata.num_row_groups):
            group = reader.metadata.row_group(index)
            fitting = group.num_rows * _MOST_BLOCK_BYTES // max(group.total_byte_size, 1)
            rows = range(start, start + group.num_rows)
            start = rows.stop
            step = max(1, min(most_rows or BLOCK_ROWS, fitting))
            if not rows or (wanted is not None and not any(key in rows for key in wanted)):
                continue
            if len(rows) <= step:  # Then other threads can decode it.
                yield Block(rows.start, partial(reader.load_group, index), partial(row_number, rows.start))
                continue
            first = rows.start
            for batch in reader.stream_group(index, step):
                yield Block(first, partial(reader.convert, batch), partial(row_number, first))
                first += batch.num_rows
    except (pa.ArrowException, OSError) as error:
        raise unreadable(str(location), error) from None


class _Reader:
    """Each read opens the file anew, so threads can share it."""

    def __init__(self, location: Location, names: Mapping[str, str], sym: str | None) -> None:
        self._location, self._names, self._sym = location, names, sym
        with location.open_file() as file:
            self.metadata = pq.read_metadata(file)
        self._stored = [name for name in self.metadata.schema.to_arrow_schema().names if name in names]
        # Spark's default form of timestamp is in UTC, though nothing in the file says so. Arrow's own files do say.
        from_arrow = b"ARROW:schema" in (self.metadata.metadata or {})
        self._in_utc = {c.path for c in self.metadata.schema if c.physical_type == "INT96" and not from_arrow}

    def load_group(self, index: int, tally: Counter[str]) -> pa.RecordBatch:
        with self._open() as parquet:
            (batch,) = parquet.read_row_group(index, self._stored, use_threads=False).combine_chunks().to_batches()
        return self.convert(batch, tally)

    def stream_group(self, index: int, batch_rows: int) -> Iterator[pa.RecordBatch]:
        with self._open() as parquet:
            yield from parquet.iter_batches(batch_rows, [index], self._stored)

    def convert(self, batch: pa.RecordBatch, tally: Counter[str]) -> pa.RecordBatch:
        columns = {}
        for stored, column in zip(batch.schema.names, batch.columns, strict=True):
            raw = to_raw(column.cast(pa.timestamp("ns", "UTC")) if stored in self._in_utc else column, tally)
            columns[self._names[stored]] = to_symbols(raw) if self._names[stored] == self._sym else raw
        return pa.RecordBatch.from_arrays(list(columns.values()), list(columns))

    def _open(self) -> pq.ParquetFile:
        symbols = [name for name in self._stored if self._names[name] == self._sym]
        file = self._location.open_file()
        return pq.ParquetFile(
            file, metadata=self.metadata, read_dictionary=symbols, pre_buffer=False, buffer_size=2**20
        )
