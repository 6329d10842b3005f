"""Columns whose items are lists: strings, mostly. The items lie in a second file, `column#`."""

import struct
from collections import Counter
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gateway.kdb import types, values
from gateway.kdb.decode import decode_table
from gateway.kdb.hdb import kernels
from gateway.kdb.hdb.file import HdbFile, damaged, unsupported
from gateway.kdb.hdb.kernels import FULL_HEADER_BYTES, FULL_TAG, OFFSET_MASK, SHORT_TAG_BIAS
from gateway.kdb.hdb.symbols import load_domain
from gateway.kdb.kernels import Bytes
from gateway.kdb.limits import MAX_MESSAGE_BYTES, MAX_NESTING

ANYMAP = 77
PAGE_BYTES = 4096
_SYMBOL_INDEX = np.dtype("<i4")
_MAX_REUSE = 64
"""How many times over a block's items may use the bytes of `column#`. Offsets that loop would never end."""


def heap_path(column: Path, suffix: str = "#") -> Path:
    return column.with_name(column.name + suffix)


def decode_column(body: bytes, tally: Counter[str]) -> pa.Array:
    """A serialised q list as a column, by the same rules as a tickerplant's messages."""
    table_head = values.encode(values.Table(["column"], [None]))[: -len(values.encode(None))]
    return decode_table(table_head + body, tally).column(0)


def read_vectors(heap: HdbFile, qtype: int, ends: NDArray[Any], tally: Counter[str]) -> pa.Array:
    """The format before kdb+ 3.6. `ends` are offsets in items, from the end of the row before the first."""
    width = types.DTYPES[qtype].itemsize
    first, last = int(ends[0]), int(ends[-1])
    if (ends[1:] < ends[:-1]).any() or (last - first) * width > MAX_MESSAGE_BYTES:
        raise damaged(heap.path, "the offsets of its items are out of order")
    data = heap.read(first * width, last * width)
    return _lists(qtype, (ends - first) * width, data, tally)


def read_anymap(column: Path, heap: HdbFile, words: NDArray[Any], tally: Counter[str]) -> pa.Array:
    """The format since 3.6, in which each row has a word that points at an item of any type."""
    offsets = (words & OFFSET_MASK) + PAGE_BYTES
    first, last = int(offsets.min()), int(offsets.max())
    anymap = _Anymap(column, heap, tally)
    stop = anymap.item_end(last)
    if stop - first > MAX_MESSAGE_BYTES:
        raise unsupported(column, "has items too large or scattered to read in blocks")
    anymap.hold(first, stop, len(offsets))
    qtype = anymap.header(first)[0]
    qtype = types.CHAR if qtype == -types.CHAR else qtype
    if qtype in types.DTYPES:
        starts, ends = np.empty(len(offsets), np.int64), np.zeros(len(offsets) + 1, np.int64)
        if kernels.locate_vectors(anymap.held, offsets - first, qtype, types.DTYPES[qtype].itemsize, starts, ends):
            anymap.spend(int(ends[-1]))
            data = np.empty(ends[-1], np.uint8)
            kernels.gather(anymap.held, starts, ends, data)
            return _lists(qtype, ends, data, tally)
    return decode_column(values.encode([anymap.item(offset, 0) for offset in offsets.tolist()]), tally)


def _lists(qtype: int, ends: NDArray[Any], data: Bytes, tally: Counter[str]) -> pa.Array:
    if qtype in (types.CHAR, types.BYTE):
        binary = types.binary_array(ends.astype(np.int32), data)
        return types.to_text(binary, tally) if qtype == types.CHAR else binary
    dtype = types.DTYPES[qtype]
    offsets = types.to_arrow(types.INT, (ends // dtype.itemsize).astype(np.int32), tally)
    return pa.ListArray.from_arrays(offsets, types.to_arrow(qtype, data.view(dtype), tally))


class _Anymap:
    """Reads items one by one, for the columns that hold more than one type."""

    def __init__(self, column: Path, heap: HdbFile, tally: Counter[str]) -> None:
        self._column, self._heap, self._tally = column, heap, tally
        self.held, self._held_at = np.empty(0, np.uint8), 0
        self._budget_bytes = 0

    def hold(self, start: int, stop: int, rows: int) -> None:
        """Keeps the block's part of the file at hand."""
        self.held, self._held_at = self._heap.read(start, stop), start
        self._budget_bytes = min(MAX_MESSAGE_BYTES, _MAX_REUSE * (self._heap.size + rows))

    def spend(self, size: int) -> None:
        self._budget_bytes -= size
        if self._budget_bytes < 0:
            raise damaged(self._column, "its items overlap")

    def header(self, at: int) -> tuple[int, int, int]:
        """An item's type, its count, and where its data starts."""
        tag = self._bytes(at, 1)[0]
        if tag == FULL_TAG:
            qtype, count = struct.unpack("<2xb5xQ", self._bytes(at, FULL_HEADER_BYTES))
            return qtype, count, at + FULL_HEADER_BYTES
        qtype = tag - SHORT_TAG_BIAS
        return (qtype, 1, at + 1) if qtype < 0 else (qtype, self._bytes(at + 1, 1)[0], at + 2)

    def item_end(self, at: int) -> int:
        qtype, count, start = self.header(at)
        return start + count * self._dtype(qtype, count).itemsize

    def item(self, at: int, depth: int) -> Any:
        if depth >= MAX_NESTING - 3:  # The table that carries it to the decoder takes three levels.
            raise damaged(self._column, "its items are nested too deep")
        qtype, count, start = self.header(at)
        dtype = self._dtype(qtype, count)
        self.spend(FULL_HEADER_BYTES + count * dtype.itemsize)
        stored = np.frombuffer(self._bytes(start, count * dtype.itemsize), dtype)
        if abs(qtype) == types.SYMBOL:
            names = self._symbols(stored)
            return values.Vector(qtype, names) if qtype > 0 else values.Symbol(names[0])
        if abs(qtype) in types.DTYPES:
            return values.Vector(qtype, stored) if qtype > 0 else values.Atom(-qtype, stored[0].item())
        if qtype == types.GENERIC_NULL:
            return None
        parts = [self.item((word & OFFSET_MASK) + PAGE_BYTES, depth + 1) for word in stored.tolist()]
        return values.Dictionary(*parts) if qtype == types.DICTIONARY else parts

    def _dtype(self, qtype: int, count: int) -> np.dtype[Any]:
        if abs(qtype) == types.SYMBOL:
            return _SYMBOL_INDEX
        if abs(qtype) in types.DTYPES:
            return types.DTYPES[abs(qtype)]
        if qtype == ANYMAP or (qtype, count) in ((types.LIST, 0), (types.GENERIC_NULL, 0), (types.DICTIONARY, 2)):
            return types.DTYPES[types.LONG]
        raise unsupported(self._column, f"holds items of type {qtype}, whose layout on disk is not public")

    def _symbols(self, indexes: NDArray[Any]) -> list[str]:
        if not len(indexes):
            return []
        path = heap_path(self._column, "##")
        if not path.is_file():
            raise damaged(self._column, f"{path.name} is missing")
        names: list[str] = load_domain(path).lookup(indexes, self._column, self._tally).to_pylist()
        return names

    def _bytes(self, start: int, size: int) -> bytes:
        at = start - self._held_at
        held = at >= 0 and at + size <= len(self.held)
        return (self.held[at : at + size] if held else self._heap.read(start, start + size)).tobytes()
