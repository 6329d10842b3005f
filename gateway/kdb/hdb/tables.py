"""An HDB on disk: where its tables are, and their rows in blocks."""

import datetime as dt
import re
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path

import pyarrow as pa

from gateway.kdb import types
from gateway.kdb.decode import decode_table
from gateway.kdb.hdb.columns import Column, held, is_table, open_column, read_serialised
from gateway.kdb.hdb.file import HdbError, HdbFile, damaged
from gateway.kdb.hdb.symbols import read_names
from gateway.kdb.limits import MAX_COLUMNS
from gateway.kdb.values import MalformedError

BLOCK_ROWS = 2**18
_BLOCK_BYTES = 2**24
TORQ_METADATA = "stpmeta"
"""A table, but one that describes a folder of logs."""
_PARTITION = re.compile(r"\d{4}\.\d\d(\.\d\d)?|-?\d+", re.ASCII)


@dataclass(frozen=True)
class StoredTable:
    """A table that is not partitioned, or one partition of a table that is."""

    path: Path
    roots: tuple[Path, ...]
    """Where its sym file may be."""

    def __str__(self) -> str:
        return str(self.path)

    @property
    def partitioned(self) -> bool:
        return _is_partition(self.path.parent)

    @property
    def date(self) -> dt.date | None:
        """None unless it is in a partition by date."""
        try:
            return dt.datetime.strptime(self.path.parent.name, "%Y.%m.%d").date()
        except ValueError:
            return None

    def open(self) -> "OpenTable":
        try:
            if self.path.is_file():
                return serialised_table(read_serialised(HdbFile(self.path)))
            return OpenTable(self._splayed_columns())
        except MalformedError as error:
            raise damaged(self.path, str(error)) from None

    def _splayed_columns(self) -> dict[str, Column]:
        listed = read_names(HdbFile(self.path / ".d"))
        if not 0 < len(listed) <= MAX_COLUMNS:
            raise damaged(self.path / ".d", f"it lists {len(listed)} columns")
        files = [name.decode(errors="surrogateescape") for name in listed.to_pylist()]
        if len(set(files)) < len(files) or any("/" in name or name in ("", ".", "..") for name in files):
            raise damaged(self.path / ".d", "a column's name is repeated, or is no file name")
        names = types.to_text(listed, Counter()).to_pylist()
        columns = {name: open_column(self.path / file, self.roots) for name, file in zip(names, files, strict=True)}
        lengths = {column.rows: name for name, column in columns.items()}
        if len(lengths) > 1:
            raise damaged(self.path, ", ".join(f"{name} has {rows} rows" for rows, name in lengths.items()))
        return columns


class OpenTable:
    def __init__(self, columns: dict[str, Column]) -> None:
        self._columns = columns
        self.names = list(columns)
        self.rows = max((column.rows for column in columns.values()), default=0)
        size_bytes = sum(column.size_bytes for column in columns.values())
        fitting = max(1, self.rows * _BLOCK_BYTES // max(size_bytes, 1))
        self.block_rows = min(BLOCK_ROWS, 1 << fitting.bit_length() - 1)
        """As many as are comfortable in memory. A power of two, like kdb+'s compressed blocks."""

    def fetch(self, rows: range, names: Sequence[str]) -> Callable[[Counter[str]], pa.RecordBatch]:
        """What reads these rows, on any thread."""
        return lambda tally: pa.RecordBatch.from_arrays(
            [self._columns[name].read(rows.start, rows.stop, tally) for name in names], list(names)
        )


def serialised_table(body: bytes) -> OpenTable:
    counts: Counter[str] = Counter()
    batch = decode_table(body, counts)
    names = enumerate(batch.schema.names)
    return OpenTable({name: held(batch.column(index), Counter() if index else counts) for index, name in names})


def find_tables(path: Path) -> dict[str, list[StoredTable]]:
    """The tables of an HDB's root, of one partition, or the one table at `path`; each in partition order."""
    path = path.resolve()
    if _holds_table(path):
        return {path.name: [StoredTable(path, _roots(path.parent))]}
    if not path.is_dir():
        return {}
    roots = _roots(path)
    partitions = [entry for segment in _segments(path) for entry in segment.iterdir() if _is_partition(entry)]
    partitions.sort(key=lambda partition: [int(part) for part in partition.name.split(".")])
    tables: dict[str, list[StoredTable]] = {}
    for partition in partitions:
        for entry in sorted(partition.iterdir()):
            # A folder that has no `.d` yet is still a table: reading it must fail, not pass for an empty day.
            if not entry.name.startswith(".") and (_holds_table(entry) or _holds_columns(entry)):
                tables.setdefault(entry.name, []).append(StoredTable(entry, roots))
    for entry in sorted(path.iterdir()):
        if entry.name not in tables and _holds_table(entry):
            tables[entry.name] = [StoredTable(entry, roots)]
    return tables


def _holds_table(path: Path) -> bool:
    try:
        return path.name != TORQ_METADATA and is_table(path)
    except HdbError:  # Such as an encrypted sym file. The first column that needs it says so.
        return False


def _holds_columns(path: Path) -> bool:
    return path.is_dir() and any((path / name).is_file() for name in ("time", "sym"))


def _is_partition(path: Path) -> bool:
    return bool(_PARTITION.fullmatch(path.name)) and path.is_dir()


def _roots(folder: Path) -> tuple[Path, ...]:
    return (folder, folder.parent) if _is_partition(folder) else (folder,)


def _segments(root: Path) -> Sequence[Path]:
    listing = root / "par.txt"
    if not listing.is_file():
        return [root]
    lines = [line.strip() for line in listing.read_text("utf-8-sig", "surrogateescape").splitlines()]
    for line in filter(None, lines):
        if "\0" in line or not (root / line).is_dir():
            raise HdbError(f"{listing} lists {line!r}, which is no folder here; mount it, or correct the line")
    return list(dict.fromkeys((root / line).resolve() for line in lines if line))
