"""What every reader yields: a table's rows in source order, and the messages that could not become rows."""

import json
from collections.abc import Sequence
from dataclasses import dataclass
from typing import TypeAlias

import pyarrow as pa

from lake.columns import SYMBOL
from lake.conversion import convert

TIME_OF_DAY = b"time of day"


@dataclass(frozen=True)
class Unreadable:
    """A message or line that cannot become rows. Its `num_rows` rows still use up their `_seq` numbers."""

    reason: str
    content: str
    num_rows: int = 0
    of_table: bool = True  # False if it names no table, and so turns up whichever table is read


RawBatch: TypeAlias = pa.RecordBatch | Unreadable


def time_of_day_field(name: str, other_dates: Sequence[str]) -> pa.Field:
    """Marks a file's time column as one of times of day, whatever its name.

    `other_dates` are the columns to suggest if its rows turn out to be of two calendar dates.
    """
    return pa.field(name, pa.duration("ns"), metadata={TIME_OF_DAY: " or ".join(other_dates)})


def as_symbols(column: pa.Array) -> pa.Array:
    """A dictionary of text with no nulls. Whatever is neither text nor a whole number counts as the empty symbol."""
    if pa.types.is_integer(column.type):
        column = column.cast(pa.string())
    symbols, _ = convert(column, SYMBOL)
    return symbols.dictionary_decode().fill_null("").dictionary_encode() if symbols.null_count else symbols


def rows_as_json(rows: pa.RecordBatch) -> list[str]:
    """Each row as the content of a reject. Times go through text, since Python's own would lose nanoseconds."""
    columns = [column.cast(pa.string()) if pa.types.is_temporal(column.type) else column for column in rows.columns]
    plain = pa.RecordBatch.from_arrays(columns, rows.schema.names).to_pylist()
    return [json.dumps(row, ensure_ascii=False, separators=(",", ":"), default=str) for row in plain]
