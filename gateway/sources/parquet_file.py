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
_MOST_BLOCK_BYTES = 2**26


class ParquetFile(BlockSource):
    def __init__(self, location: Location, table: str, options: SourceOptions) -> None:
        super().__init__(str(location), table, options, location.folder_date, location.folder_values)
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
        names = {name: name for name in self.names() if columns is None or name in columns}
        return parquet_blocks(self._location, names, self._roles.sym, keys)

    def schema(self, table: str) -> pa.Schema:
        """From the first few rows, since a whole row group of all the columns can take long."""
        try:
            with self._location.open_file() as file:
                first = next(pq.ParquetFile(file, pre_buffer=False).iter_batches(1024, use_threads=False), None)
        except (pa.ArrowException, OSError) as error:
            raise unreadable(self.name, error) from None
        if first is None:
            return pa.schema([])
        names = dict(zip(self.names(), self.names(), strict=True))
        return self._loader()(Block(0, partial(_to_raw, first, names, self._roles.sym), partial(row_number, 0)))[
            1
        ].schema


def parquet_blocks(
    location: Location, names: Mapping[str, str], sym: str | None, keys: list[BlockKey] | None
) -> Iterator[Block]:
    """`names` maps each stored column to read to what it is called. A block's key is its first row in the file."""
    wanted = None if keys is None else set(keys)
    try:
        with location.open_file() as file:
            metadata = pq.read_metadata(file)
        stored = [name for name in metadata.schema.to_arrow_schema().names if name in names]
        reopen = partial(_open, location, metadata, [name for name in stored if names[name] == sym])
        start = 0
        for index in range(metadata.num_row_groups):
            group = metadata.row_group(index)
            step = max(1, min(BLOCK_ROWS, group.num_rows * _MOST_BLOCK_BYTES // max(group.total_byte_size, 1)))
            starts = range(start, start + group.num_rows, step)
            start += group.num_rows
            if not starts or (wanted is not None and wanted.isdisjoint(starts)):
                continue
            if len(starts) == 1:  # Then other threads can decode it.
                yield Block(
                    starts[0], partial(_load_group, reopen, index, stored, names, sym), partial(row_number, starts[0])
                )
                continue
            row = starts[0]
            with reopen() as parquet:
                for batch in parquet.iter_batches(step, [index], stored):
                    yield Block(row, partial(_to_raw, batch, names, sym), partial(row_number, row))
                    row += batch.num_rows
    except (pa.ArrowException, OSError) as error:
        raise unreadable(str(location), error) from None


def _open(location: Location, metadata: pq.FileMetaData, symbols: list[str]) -> pq.ParquetFile:
    return pq.ParquetFile(
        location.open_file(), metadata=metadata, read_dictionary=symbols, pre_buffer=False, buffer_size=2**20
    )


def _load_group(
    reopen: "partial[pq.ParquetFile]",
    index: int,
    stored: list[str],
    names: Mapping[str, str],
    sym: str | None,
    tally: Counter[str],
) -> pa.RecordBatch:
    with reopen() as parquet:
        (batch,) = parquet.read_row_group(index, stored, use_threads=False).combine_chunks().to_batches()
    return _to_raw(batch, names, sym, tally)


def _to_raw(batch: pa.RecordBatch, names: Mapping[str, str], sym: str | None, tally: Counter[str]) -> pa.RecordBatch:
    called = [names[name] for name in batch.schema.names]
    columns = [to_raw(column, tally) for column in batch.columns]
    return pa.RecordBatch.from_arrays(
        [to_symbols(column) if name == sym else column for name, column in zip(called, columns, strict=True)], called
    )
