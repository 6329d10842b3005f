"""Delta and Spark keep microseconds, so each timestamp column `c` is stored as `c` and `c_ns`."""

from typing import TypeVar

import numpy as np
import pyarrow as pa

from lake.errors import LakeError

Rows = TypeVar("Rows", pa.RecordBatch, pa.Table)

SUFFIX = "_ns"
NANOSECONDS = pa.timestamp("ns", "UTC")


def split_nanoseconds(rows: Rows) -> Rows:
    """Each timestamp column `c` becomes `c`, floored to microseconds, and `c_ns`, int64 nanoseconds since 1970.

    Zoned times come out in UTC, and zoneless ones stay zoneless. Lists of timestamps are split in the same way.
    """
    taken = {name.lower() for name in rows.schema.names}
    columns = {}
    for name, column in zip(rows.schema.names, rows.columns, strict=True):
        leaf = leaf_type(column.type)
        if not pa.types.is_timestamp(leaf):
            columns[name] = column
            continue
        if (name + SUFFIX).lower() in taken:
            raise LakeError(f"column {name + SUFFIX!r} is where the nanoseconds of {name!r} go: rename one of them")
        exact = _cast_leaves(_cast_leaves(column, pa.timestamp("ns", leaf.tz)), pa.int64())
        columns[name] = _floor_to_microseconds(exact, pa.timestamp("us", leaf.tz and "UTC"))
        columns[name + SUFFIX] = exact
    return type(rows).from_pydict(columns)


def join_nanoseconds(rows: Rows) -> Rows:
    """Undoes `split_nanoseconds`. A timestamp column that has no `_ns` twin is left as it is."""
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    for name in split_columns(rows.schema):
        zone = leaf_type(columns[name].type).tz
        columns[name] = _cast_leaves(columns.pop(name + SUFFIX), pa.timestamp("ns", zone))
    return type(rows).from_pydict(columns)


def split_columns(stored: pa.Schema) -> list[str]:
    """The timestamp columns that have an `_ns` twin."""
    types = {field.name: leaf_type(field.type) for field in stored}
    return [name for name in types if pa.types.is_timestamp(types[name]) and types.get(name + SUFFIX) == pa.int64()]


def leaf_type(kind: pa.DataType) -> pa.DataType:
    """The type of the items inside any depth of lists."""
    return leaf_type(kind.value_type) if pa.types.is_list(kind) else kind


def with_leaf_type(kind: pa.DataType, leaf: pa.DataType) -> pa.DataType:
    return pa.list_(with_leaf_type(kind.value_type, leaf)) if pa.types.is_list(kind) else leaf


def _cast_leaves(column: pa.Array | pa.ChunkedArray, leaf: pa.DataType) -> pa.Array | pa.ChunkedArray:
    return column.cast(with_leaf_type(column.type, leaf))


def _floor_to_microseconds(exact: pa.Array | pa.ChunkedArray, kind: pa.DataType) -> pa.Array | pa.ChunkedArray:
    if isinstance(exact, pa.ChunkedArray):
        chunks = [_floor_to_microseconds(chunk, kind) for chunk in exact.chunks]
        return pa.chunked_array(chunks, with_leaf_type(exact.type, kind))
    if not len(exact):
        return pa.nulls(0, with_leaf_type(exact.type, kind))
    if exact.offset:
        exact = pa.concat_arrays([exact])  # so that its buffers start at its first row
    validity, body = exact.buffers()[:2]
    if pa.types.is_list(exact.type):
        items = _floor_to_microseconds(exact.values, kind)
        return pa.Array.from_buffers(pa.list_(items.type), len(exact), [validity, body], children=[items])
    # Arrow's cast rounds towards zero, which is wrong before 1970, and its floor_temporal is many times slower.
    floored = pa.allocate_buffer(8 * len(exact))
    np.floor_divide(np.frombuffer(body, np.int64, len(exact)), 1000, out=np.frombuffer(floored, np.int64))
    return pa.Array.from_buffers(kind, len(exact), [validity, floored], exact.null_count)
