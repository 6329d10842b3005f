"""Between NumPy and Arrow with no copy. Pyarrow's own conversions import pandas, which is slow to load."""

from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import DTypeLike, NDArray

_POOLED_BYTES = 2**20


def from_values(kind: pa.DataType, values: NDArray[Any], valid: NDArray[Any] | None = None) -> pa.Array:
    """`values` must be as wide as `kind`."""
    data = pa.py_buffer(np.require(values, requirements=["C", "A"]))
    return pa.Array.from_buffers(kind, len(values), [None if valid is None else bitmap(valid), data])


def stored_values(column: pa.Array) -> NDArray[Any]:
    """An integer or temporal column's integers, with anything under its nulls."""
    dtype = np.dtype(f"i{column.type.byte_width}")
    return np.frombuffer(column.buffers()[1], dtype, len(column), column.offset * dtype.itemsize)


def bitmap(flags: NDArray[Any]) -> pa.Buffer:
    return pa.py_buffer(np.packbits(flags, bitorder="little"))


def flags_of(column: pa.BooleanArray) -> NDArray[np.bool_]:
    """True where the column is true, and not where it is null."""
    return _bits(column, 1) & _bits(column, 0) if column.null_count else _bits(column, 1)


def validity_of(column: pa.Array) -> NDArray[np.bool_]:
    """For a column that has nulls."""
    return np.zeros(len(column), np.bool_) if column.null_count == len(column) else _bits(column, 0)


def allocate(count: int, dtype: DTypeLike = np.uint8) -> NDArray[Any]:
    """Like `np.empty`, but from Arrow's pool when large: it reuses pages where NumPy asks for fresh ones."""
    size = count * np.dtype(dtype).itemsize
    return np.empty(count, dtype) if size < _POOLED_BYTES else np.frombuffer(pa.allocate_buffer(size), dtype)


def _bits(column: pa.Array, buffer: int) -> NDArray[np.bool_]:
    packed = np.frombuffer(column.buffers()[buffer], np.uint8)[column.offset // 8 :]
    bits = np.unpackbits(packed, bitorder="little", count=column.offset % 8 + len(column))
    return bits[column.offset % 8 :].view(np.bool_)
