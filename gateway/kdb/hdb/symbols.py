"""Files of names (`sym`, `.d`, `column##`), and the enumerations that point into them."""

from collections import Counter
from collections.abc import Collection
from functools import lru_cache
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from aggregations.arrays import flags_of
from gateway.kdb import types
from gateway.kdb.hdb import kernels
from gateway.kdb.hdb.file import HdbError, HdbFile, damaged
from gateway.kdb.limits import MAX_MESSAGE_BYTES

SERIALISED = b"\xff\x01"
SYMBOLS = SERIALISED + bytes([types.SYMBOL])
_NAMES_AT = 8


def read_names(file: HdbFile) -> pa.Array:
    """As binary. The header's count goes stale as kdb+ appends, so the names run to the end of the file."""
    if file.head(len(SYMBOLS)) != SYMBOLS or file.size > MAX_MESSAGE_BYTES:
        raise damaged(file.path, "it is no list of symbols")
    content = file.read(_NAMES_AT, file.size)
    terminators = np.flatnonzero(content == 0)
    offsets = np.zeros(len(terminators) + 1, np.int32)
    offsets[1:] = terminators - np.arange(len(terminators))
    return types.binary_array(offsets, content[content != 0])


class Domain:
    """The symbols that an enumerated column's numbers stand for."""

    def __init__(self, path: Path) -> None:
        self._path = path
        names = read_names(HdbFile(path))
        # A null index reads as the empty symbol. If the domain has none, a spare one at the end serves.
        spare = types.binary_array(np.zeros(2, np.int32), np.empty(0, np.uint8))
        self._names = pa.concat_arrays([names, spare])
        offsets = np.frombuffer(self._names.buffers()[1], np.int32, len(self._names) + 1)
        self._empty = int(np.argmin(np.diff(offsets)))

    def lookup(self, indexes: NDArray[Any], column: Path, tally: Counter[str]) -> pa.Array:
        """A dictionary array that holds only the symbols in use."""
        slots, codes = np.zeros(len(self._names), np.int32), np.empty(len(indexes), np.int32)
        wide = np.require(indexes, np.int64, ["C", "A", "W"])
        if kernels.compact(wide, np.iinfo(indexes.dtype).min, self._empty, slots, codes):
            raise self._lacking(column)
        used = np.flatnonzero(slots)
        names = self._names.take(types.to_arrow(types.LONG, used[np.argsort(slots[used])], tally))
        return pa.DictionaryArray.from_arrays(
            types.to_arrow(types.INT, codes, tally), types.to_text(names, tally), safe=False
        )

    def require(self, indexes: NDArray[Any], column: Path) -> None:
        if len(indexes) and indexes.max() >= len(self._names) - 1:
            raise self._lacking(column)

    def _lacking(self, column: Path) -> HdbError:
        """kdb+ shows such symbols as empty, but the ticks would then be of no symbol."""
        return HdbError(
            f"{column} has symbols that {self._path} lacks: that file is older than the column, or is another HDB's. "
            "Restore the one that was saved with it"
        )

    def indexes_of(self, symbols: Collection[str], dtype: np.dtype[Any]) -> NDArray[Any]:
        """Every index that reads as one of these symbols."""
        spelt = [symbol.encode(errors="backslashreplace") for symbol in symbols]
        offsets = np.cumsum([0, *map(len, spelt)]).astype(np.int32)
        wanted = types.binary_array(offsets, np.frombuffer(b"".join(spelt), np.uint8)).cast(pa.string())
        found = np.flatnonzero(flags_of(pc.is_in(types.to_text(self._names, Counter()), wanted)))
        return np.append(found, np.iinfo(dtype).min) if "" in symbols else found


def load_domain(path: Path) -> Domain:
    """Years of partitions share one sym file, which can be large: read it once, and again if it changes."""
    status = path.stat()
    return _load_domain(path, (status.st_ino, status.st_size, status.st_ctime_ns))


@lru_cache(maxsize=4)
def _load_domain(path: Path, _version: tuple[int, ...]) -> Domain:
    return Domain(path)
