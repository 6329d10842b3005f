"""Arrow arrays and q values as q columns that are already serialised, a cell a row.

In that form, cutting a column into the vectors of many messages is arithmetic on offsets, with no Python per message.
"""

from dataclasses import dataclass

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from gateway.errors import TickgateError
from gateway.kdb import types as q
from gateway.kdb.values import LIST_HEADER_BYTES, encode

Bounds = NDArray[np.int64]  # n + 1 ascending positions that cut rows into n groups

_NUMBERS = {
    pa.bool_(): q.BOOLEAN,
    pa.uint8(): q.BYTE,
    pa.int8(): q.SHORT,
    pa.int16(): q.SHORT,
    pa.uint16(): q.INT,
    pa.int32(): q.INT,
    pa.uint32(): q.LONG,
    pa.int64(): q.LONG,
    pa.uint64(): q.LONG,
    pa.float16(): q.REAL,
    pa.float32(): q.REAL,
    pa.float64(): q.FLOAT,
}


@dataclass(frozen=True)
class Column:
    """`cells` holds each item as it lies inside a vector. A general list's items carry their own type bytes."""

    qtype: int
    cells: pa.LargeBinaryArray

    def vectors(self, bounds: Bounds) -> pa.LargeBinaryArray:
        """One serialised vector for each group of rows."""
        offsets, data = offsets_and_data(self.cells)
        return _with_headers(self.qtype, np.diff(bounds), binary_array(offsets[bounds], data))

    def atoms(self) -> pa.LargeBinaryArray:
        """Each item serialised alone."""
        return self.cells if self.qtype == q.LIST else join(bytes([256 - self.qtype]), self.cells)


def binary_array(offsets: Bounds, data: pa.Buffer | bytes | NDArray[np.generic]) -> pa.LargeBinaryArray:
    return pa.Array.from_buffers(pa.large_binary(), len(offsets) - 1, [None, pa.py_buffer(offsets), pa.py_buffer(data)])


def offsets_and_data(cells: pa.LargeBinaryArray) -> tuple[Bounds, pa.Buffer]:
    _, offsets, data = cells.buffers()
    return np.frombuffer(offsets, np.int64, len(cells) + 1, cells.offset * 8), data or pa.py_buffer(b"")


def back_to_back(cells: pa.LargeBinaryArray) -> memoryview:
    offsets, data = offsets_and_data(cells)
    return memoryview(data).cast("B")[offsets[0] : offsets[-1]]


def fixed_cells(values: NDArray[np.generic]) -> pa.LargeBinaryArray:
    return binary_array(np.arange(len(values) + 1, dtype=np.int64) * values.itemsize, np.ascontiguousarray(values))


def join(*parts: bytes | pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    """Row by row, the parts end to end. A `bytes` part is the same in every row."""
    typed = [pa.scalar(part, pa.large_binary()) if isinstance(part, bytes) else part for part in (*parts, b"")]
    return pc.binary_join_element_wise(*typed)


def from_arrow(array: pa.Array) -> Column:
    """Dictionaries become symbols, strings q strings, one-byte binaries chars and 16-byte ones guids."""
    kind = array.type
    if kind in _NUMBERS:
        return _fixed(_NUMBERS[kind], array)
    if pa.types.is_decimal(kind):
        return _fixed(q.FLOAT, array)
    if pa.types.is_dictionary(kind):
        return _symbols(array)
    if pa.types.is_temporal(kind):
        return _temporal(array)
    if kind in (pa.binary(1), pa.binary(16)):
        qtype, null = (q.CHAR, b" ") if kind.byte_width == 1 else (q.GUID, bytes(16))
        return Column(qtype, array.cast(pa.large_binary()).fill_null(null))
    if kind in (pa.string(), pa.large_string(), pa.string_view(), pa.null()):
        return _byte_strings(q.CHAR, array)
    if kind in (pa.binary(), pa.large_binary(), pa.binary_view()):
        return _byte_strings(q.BYTE, array)
    if pa.types.is_list(kind) or pa.types.is_large_list(kind):
        bounds = np.concatenate([[0], np.cumsum(array.value_lengths().fill_null(0).to_numpy(), dtype=np.int64)])
        return Column(q.LIST, from_arrow(array.flatten()).vectors(bounds))
    raise TickgateError(f"kdb+ has no type for {kind}")


def from_vector(value: object) -> Column | None:
    """A q vector or general list as a column; None for any other value."""
    if isinstance(value, list):
        return Column(q.LIST, pa.array([encode(item) for item in value], pa.large_binary()))
    body = encode(value)
    qtype, items = body[0], np.frombuffer(body, np.uint8)[LIST_HEADER_BYTES:]
    if not q.BOOLEAN <= qtype <= q.TIME:
        return None
    if qtype == q.SYMBOL:
        return Column(qtype, binary_array(np.concatenate([[0], np.flatnonzero(items == 0) + 1]), items))
    return Column(qtype, binary_array(np.arange(0, len(items) + 1, q.DTYPES[qtype].itemsize), items))


def from_item(value: object) -> Column:
    """One value of a row as a column of one cell."""
    body = encode(value)
    qtype = 256 - body[0]
    if qtype <= q.TIME:
        return Column(qtype, pa.array([body[1:]], pa.large_binary()))
    return Column(q.LIST, pa.array([body], pa.large_binary()))


def _with_headers(qtype: int, counts: NDArray[np.int64], items: pa.LargeBinaryArray) -> pa.LargeBinaryArray:
    return join(bytes([qtype, 0]), fixed_cells(counts.astype("<i4")), items)


def _byte_strings(qtype: int, array: pa.Array) -> Column:
    items = array.cast(pa.large_binary()).fill_null(b"")
    return Column(q.LIST, _with_headers(qtype, pc.binary_length(items).to_numpy(), items))


def _symbols(array: pa.DictionaryArray) -> Column:
    names = array.dictionary
    if not pa.types.is_binary(names.type):
        names = names.cast(pa.large_string())
    names = names.cast(pa.large_binary())
    if pc.any(pc.match_substring(names, "\0")).as_py():
        raise TickgateError("a kdb+ symbol cannot hold a NUL character")
    return Column(q.SYMBOL, join(names, b"\0").take(array.indices).fill_null(b"\0"))


def _temporal(array: pa.Array) -> Column:
    kind = array.type
    if pa.types.is_timestamp(kind):
        since_1970 = array.cast(pa.timestamp("ns", kind.tz)).view(pa.int64())
        return _fixed(q.TIMESTAMP, pc.subtract_checked(since_1970, q.EPOCH_NS))
    if pa.types.is_date(kind):
        return _fixed(q.DATE, pc.subtract(array.cast(pa.date32()).view(pa.int32()), q.EPOCH_DAYS))
    if pa.types.is_time32(kind):
        return _fixed(q.SECOND if kind.unit == "s" else q.TIME, array.view(pa.int32()))
    in_ns = pa.time64("ns") if pa.types.is_time64(kind) else pa.duration("ns")
    return _fixed(q.TIMESPAN, array.cast(in_ns).view(pa.int64()))


def _fixed(qtype: int, array: pa.Array) -> Column:
    dtype = q.DTYPES[qtype]
    null = np.nan if dtype.kind == "f" else np.iinfo(dtype).min
    return Column(qtype, fixed_cells(array.cast(pa.from_numpy_dtype(dtype)).fill_null(null).to_numpy()))
