"""Rows as JSON lines, with the lake's columns and nothing lost."""

import io
from dataclasses import dataclass

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from lake import split_nanoseconds
from lake.nanoseconds import leaf_type

# Polars writes an infinity as null, and cannot mix numbers with text in a column. So a column that holds one is
# written as {"":"text"}, and unwrapped afterwards. A user's text cannot match, because its quotes are escaped.
_WRAPPED_FLOAT = r'\{"":(?:"(-?[0-9][^"]*)"|("-?Infinity"|null))\}'


@dataclass(frozen=True)
class Lines:
    """Line `i`, with its newline, is `text[offsets[i] : offsets[i + 1]]`."""

    text: memoryview
    offsets: NDArray[np.int64]


def json_lines(table: str, rows: pa.RecordBatch) -> Lines:
    """One line for each stamped tick or bar."""
    stored = split_nanoseconds(rows)
    columns = dict(zip(stored.schema.names, map(_writable, stored.columns), strict=True))
    columns["_table"] = pa.repeat(pa.scalar(table, pa.string_view()), len(rows))
    output = io.BytesIO()
    pl.DataFrame(columns).write_ndjson(output)
    text = output.getbuffer()
    if any(pa.types.is_struct(leaf_type(column.type)) for column in columns.values()):
        whole = pa.array([bytes(text)], pa.large_binary())
        text = memoryview(pc.replace_substring_regex(whole, _WRAPPED_FLOAT, r"\1\2")[0].as_py())
    line_ends = np.flatnonzero(np.frombuffer(text, np.uint8) == ord("\n")) + 1
    return Lines(text, np.concatenate([[0], line_ends]))


def _writable(column: pa.Array) -> pa.Array:
    """The column in a type that Polars writes as we want it."""
    kind = column.type
    if pa.types.is_list(kind):
        offsets = pa.array(column.offsets.to_numpy(), mask=np.append(column.is_null(), False))
        return pa.ListArray.from_arrays(offsets, _writable(column.values))
    if pa.types.is_timestamp(kind):
        spaced = column.view(pa.timestamp(kind.unit)).cast(pa.string())  # a zone makes the cast far slower
        return pc.binary_replace_slice(pc.binary_replace_slice(spaced, 10, 11, "T"), 99, 99, "Z")
    if pa.types.is_date(kind) or pa.types.is_dictionary(kind):
        return column.cast(pa.string())
    if pa.types.is_binary(kind):
        return pl.Series(column).bin.encode("base64").to_arrow()
    if pa.types.is_floating(kind) and pc.any(pc.is_inf(column)).as_py():
        text = pl.Series(column).fill_nan(None).cast(pl.String).str.replace("inf", "Infinity", literal=True)
        return pa.StructArray.from_arrays([text.to_arrow()], [""])
    return column
