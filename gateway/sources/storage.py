"""A file on local disk or in a bucket, reached with the same settings as the lake."""

import datetime as dt
import os
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import PurePosixPath
from urllib.parse import unquote

import pyarrow as pa

from gateway.errors import TickgateError
from lake.store import Store

_COMPRESSIONS = {".gz": "gzip", ".bz2": "bz2", ".zst": "zstd"}
_HIVE_NULL = "__HIVE_DEFAULT_PARTITION__"
_SKIP_BYTES = 2**22


@dataclass(frozen=True)
class Location:
    store: Store
    path: str
    """Relative to the store."""

    def __str__(self) -> str:
        whole = self.store.locate(self.path)
        return whole.removeprefix(os.getcwd() + os.sep)

    @property
    def folder_date(self) -> dt.date | None:
        """From a Hive partition's folder: `date=2024-01-31`."""
        found = re.search(r"/date=(\d{4}-\d\d-\d\d)/", self.store.locate(self.path))
        try:
            return dt.date.fromisoformat(found[1]) if found else None
        except ValueError:
            raise TickgateError(f"{self} is in a folder whose date does not exist; rename the folder") from None

    @property
    def folder_values(self) -> dict[str, str]:
        """The other columns that Hive's folders hold, such as `sym=AAPL`, as text."""
        pairs = (unquote(part).partition("=") for part in self.path.split("/")[:-1] if "=" in part)
        return {name: "" if value == _HIVE_NULL else value for name, _, value in pairs if name != "date"}

    def open_file(self) -> pa.NativeFile:
        """The bytes as stored, for random access."""
        file = self.store.open(self.path)
        return file if isinstance(file, pa.NativeFile) else pa.PythonFile(file, "r")

    def open(self) -> pa.NativeFile:
        """The bytes from the start, decompressed if the name says so."""
        return pa.input_stream(self.open_file(), compression=self._compression)

    def head(self, size_bytes: int) -> bytes:
        try:
            with self.open() as stream:
                return bytes(stream.read(size_bytes))
        except (pa.ArrowException, OSError) as error:
            raise unreadable(str(self), error) from None

    def read_ranges(self, ranges: Iterable[tuple[int, int]]) -> Iterator[tuple[int, memoryview]]:
        """For each offset and size, ascending, that offset and its decompressed bytes."""
        at = 0
        with self.open() if self._compression else self.open_file() as stream:
            for offset, size_bytes in ranges:
                while self._compression and at < offset and (skipped := stream.read(min(offset - at, _SKIP_BYTES))):
                    at += len(skipped)
                if not self._compression:
                    stream.seek(offset)
                content = stream.read(size_bytes)
                if len(content) < size_bytes:
                    raise TickgateError(f"{self} shrank while being read; try again once it is written")
                at = offset + size_bytes
                yield offset, memoryview(content)

    @property
    def _compression(self) -> str | None:
        return _COMPRESSIONS.get(PurePosixPath(self.path).suffix.lower())


def unreadable(name: str, error: Exception) -> TickgateError:
    return TickgateError(f"cannot read {name}: {' '.join(str(error).split())[:300]}")
