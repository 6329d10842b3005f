"""One column of a splayed table: tells its format from its header, and reads any range of its rows.

KX does not publish these layouts. They are as found in files that kdb+ wrote.
"""

import struct
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gateway.kdb import types
from gateway.kdb.hdb.file import HdbError, HdbFile, damaged, unsupported
from gateway.kdb.hdb.nested import ANYMAP, PAGE_BYTES, decode_column, heap_path, read_anymap, read_vectors
from gateway.kdb.hdb.symbols import SERIALISED, SYMBOLS, load_domain, read_names
from gateway.kdb.limits import MAX_MESSAGE_BYTES
from gateway.kdb.values import MalformedError

_SIMPLE, _PAGED, _OLD_ENUM = b"\xfe\x20", b"\xfd\x20", b"\xfe"
_HEADER_BYTES = 16
_ENUM = 20
_INDEXED_ATTRIBUTES = (2, 3, 4)  # u#, p# and g#


@dataclass(frozen=True)
class Column:
    rows: int
    size_bytes: int
    read: Callable[[int, int, Counter[str]], pa.Array]
    """Rows from the first number up to the second, of which there must be some if the column has any."""


class _Items:
    """The fixed-width items that follow a 16-byte header."""

    def __init__(self, file: HdbFile, start: int, dtype: np.dtype[Any]) -> None:
        self.file, self._start, self._dtype = file, start, dtype
        attribute, count = struct.unpack("<3xB4xQ", file.read(start - _HEADER_BYTES, start).tobytes())
        room, spare_bytes = divmod(file.size - start, dtype.itemsize)
        # Without an index behind the data the header's count can be stale, and only the file's length is right.
        indexed = attribute in _INDEXED_ATTRIBUTES
        if count > room or (spare_bytes and not indexed):
            raise damaged(file.path, "it ends before its last row")
        self.rows: int = count if indexed else room

    def read(self, first: int, stop: int) -> NDArray[Any]:
        width = self._dtype.itemsize
        return self.file.read(self._start + first * width, self._start + stop * width).view(self._dtype)


def open_column(path: Path, roots: Sequence[Path]) -> Column:
    """`roots` are the folders in which to look for the sym file, in order."""
    file = HdbFile(path)
    head = file.head(PAGE_BYTES)
    if head.startswith(SERIALISED):
        return _serialised(file)
    if head.startswith(_SIMPLE) and len(head) >= _HEADER_BYTES:
        return _by_type(file, head[2], _HEADER_BYTES)
    if head.startswith(_PAGED) and len(head) == PAGE_BYTES:
        qtype = head[PAGE_BYTES - _HEADER_BYTES + 2]
        if _ENUM <= qtype < ANYMAP:
            domain = head[_HEADER_BYTES:].partition(b"\0")[0]
            return _enumerated(_Items(file, PAGE_BYTES, types.DTYPES[types.LONG]), types.LONG, domain, roots)
        return _by_type(file, qtype, PAGE_BYTES)
    if head.startswith(_OLD_ENUM):
        domain = head[1:].partition(b"\0")[0]
        start = 24 + 8 * (max(len(domain) - 2, 0) // 8)  # A name of ten bytes or more moves the header along.
        return _enumerated(_Items(file, start, types.DTYPES[types.INT]), types.INT, domain, roots)
    raise damaged(path, "it has no column header of kdb+ 3.0 or later")


def read_serialised(file: HdbFile) -> bytes:
    """The value in a file that kdb+ itself can only load whole."""
    if file.size > MAX_MESSAGE_BYTES:
        raise unsupported(file.path, f"is not splayed, and is over {MAX_MESSAGE_BYTES:,} bytes")
    return file.read(len(SERIALISED), file.size).tobytes()


def _by_type(file: HdbFile, qtype: int, start: int) -> Column:
    if qtype in types.DTYPES:
        items = _Items(file, start, types.DTYPES[qtype])
        return Column(
            items.rows, file.size, lambda first, stop, tally: types.to_arrow(qtype, items.read(first, stop), tally)
        )
    if qtype != ANYMAP and qtype - ANYMAP not in types.DTYPES:
        raise unsupported(file.path, f"is of type {qtype}, whose layout on disk is not public")
    words = _Items(file, start, types.DTYPES[types.LONG])
    if not words.rows:
        return held(pa.nulls(0), Counter())
    heap = HdbFile(heap_path(file.path))

    def read(first: int, stop: int, tally: Counter[str]) -> pa.Array:
        if qtype == ANYMAP:
            return read_anymap(file.path, heap, words.read(first, stop), tally)
        ends = words.read(first - 1, stop) if first else np.insert(words.read(0, stop), 0, 0)
        if stop == words.rows and ends[-1] != heap.size:
            raise damaged(heap.path, f"it has {heap.size} bytes, and its items end at {ends[-1]}")
        return read_vectors(heap, qtype - ANYMAP, ends, tally)

    return Column(words.rows, file.size + heap.size, read)


def _enumerated(indexes: _Items, index_type: int, domain_name: bytes, roots: Sequence[Path]) -> Column:
    path, name = indexes.file.path, domain_name.decode(errors="surrogateescape")
    if not name or "/" in name or name.startswith(".") or len(name) > 255:
        raise damaged(path, "it names no sym file")
    # A link column is enumerated over another table, in the same partition or the root.
    target = next((folder / name for folder in [*roots, path.parent.parent] if (folder / name).exists()), None)
    if target is None:
        raise HdbError(f"{path} needs the symbol file {name!r}, which is not in {roots[0]}; copy it there")
    if is_table(target):
        return Column(
            indexes.rows,
            indexes.file.size,
            lambda first, stop, tally: types.to_arrow(index_type, indexes.read(first, stop), tally),
        )
    domain = load_domain(target)
    return Column(
        indexes.rows, indexes.file.size, lambda first, stop, tally: domain.lookup(indexes.read(first, stop), tally)
    )


def is_table(path: Path) -> bool:
    """Whether this is a splayed table's folder, or a file that holds a table, keyed or not."""
    if not path.is_file():
        return (path / ".d").is_file()
    head = HdbFile(path).head(4)
    keyed = [bytes([kind, types.TABLE]) for kind in (types.DICTIONARY, types.SORTED_DICTIONARY)]
    return head[:2] == SERIALISED and (head[2:3] == bytes([types.TABLE]) or head[2:] in keyed)


def _serialised(file: HdbFile) -> Column:
    counts: Counter[str] = Counter()
    if file.head(len(SYMBOLS)) == SYMBOLS:
        return held(types.to_text(read_names(file), counts).dictionary_encode(), counts)
    try:
        return held(decode_column(read_serialised(file), counts), counts)
    except MalformedError as error:
        raise damaged(file.path, str(error)) from None


def held(column: pa.Array, counts: Counter[str]) -> Column:
    """A column that is already in memory, with what its decoding counted."""

    def read(first: int, stop: int, tally: Counter[str]) -> pa.Array:
        if not first:
            tally.update(counts)
        return column.slice(first, stop - first)

    return Column(len(column), column.nbytes, read)
