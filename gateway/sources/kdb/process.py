"""A table in a running kdb+ process, RDB or HDB: `kdb://[user:password@]host:port/table`."""

import datetime as dt
import os
from collections import Counter
from collections.abc import Callable, Sequence
from dataclasses import dataclass, field
from functools import partial
from types import ModuleType
from typing import Any
from urllib.parse import unquote, urlsplit

import pyarrow as pa

from gateway.common.passwords import without_password
from gateway.errors import TickgateError, UsageError
from gateway.kdb import types, values
from gateway.kdb.control_tables import CONTROL_TABLES
from gateway.kdb.decode import decode_table
from gateway.kdb.hdb.tables import OpenTable, serialised_table
from gateway.sources.kdb.partitioned import PartitionedSource
from gateway.sources.options import SourceOptions
from gateway.sources.source import Source

SCHEME = "kdb://"

# All the q that is sent. It changes nothing, and its arguments travel as values. A partition is :: where there is none.
# Selecting a whole partition only maps its files, so each chunk costs the server no more than its own rows.
TABLES = "{[unused] tables `.}"
PARTITIONS = "{[t] $[1b~.Q.qp get t;.Q.pv;(::)]}"
_ROWS = "$[p~(::);c#0!get t;?[t;enlist(=;.Q.pf;p);0b;c!c]]"
DESCRIBE = "{[t;p] c:$[p~(::);cols t;1_cols t]; (c;count " + _ROWS + ")}"
CHUNK = "{[t;p;c;span] span sublist " + _ROWS + "}"

CHUNK_CELLS = 2**21
_TIMEOUT_S = 600.0
_CONNECT_TIMEOUT_S = 120.0  # kdb+ answers no login while it runs someone else's query.
_KDB_EPOCH = dt.date(2000, 1, 1)


@dataclass(frozen=True)
class _Server:
    host: str
    port: int
    user: str
    password: str = field(repr=False)

    def __str__(self) -> str:
        return f"{SCHEME}{self.host}:{self.port}"

    def ask(self, query: str, *arguments: object) -> bytes:
        """The answer's IPC body. A connection a query, so that nothing is held open on a production process."""
        kx = _import_pykx()
        given = [kx.deserialize(values.frame(values.encode(argument))) for argument in arguments]
        try:
            with kx.SyncQConnection(
                self.host,
                self.port,
                username=self.user,
                password=self.password,
                timeout=_TIMEOUT_S,
                connection_timeout=_CONNECT_TIMEOUT_S,
                no_ctx=True,
            ) as connection:
                return _serialise(connection(query, *given))
        except (kx.PyKXException, OSError, RuntimeError) as error:
            raise TickgateError(
                f"{self}: {str(error).strip().partition(chr(10))[0] or type(error).__name__}; "
                "check that the process is up, and that this user may log in and run lambdas"
            ) from None

    def value(self, query: str, *arguments: object) -> Any:
        return values.decode(self.ask(query, *arguments))[0]


@dataclass(frozen=True)
class _Partition:
    server: _Server
    table: values.Symbol
    key: values.Atom | None

    def __str__(self) -> str:
        return f"{self.server}/{self.table}" + (f" ({values.to_text(self.key)})" if self.key else "")

    @property
    def date(self) -> dt.date | None:
        return _KDB_EPOCH + dt.timedelta(self.key.value) if self.key and self.key.qtype == types.DATE else None

    @property
    def spans_days(self) -> bool:
        return self.key is not None and self.key.qtype == types.MONTH

    def count_rows(self) -> int:
        return self.open().rows

    def open(self) -> "_OpenPartition":
        match self.server.value(DESCRIBE, self.table, self.key):
            case [values.Vector(types.SYMBOL, names), values.Atom(types.LONG | types.INT, rows)] if names:
                return _OpenPartition(self, names, rows)
        raise TickgateError(f"{self} did not give its columns and count; is it a gateway? Name the RDB or HDB itself")


class _OpenPartition:
    def __init__(self, partition: _Partition, names: list[str], rows: int) -> None:
        self._partition = partition
        self.names, self.rows = names, rows
        self.block_rows = max(1, CHUNK_CELLS // len(names))

    def fetch(self, rows: range, names: Sequence[str]) -> Callable[[Counter[str]], pa.RecordBatch]:
        partition, span = self._partition, values.Vector(types.LONG, [rows.start, len(rows)])
        body = partition.server.ask(CHUNK, partition.table, partition.key, values.Vector(types.SYMBOL, names), span)
        return partial(self._decode, body, len(rows))

    def _decode(self, body: bytes, rows: int, tally: Counter[str]) -> pa.RecordBatch:
        batch = decode_table(body, tally)
        if batch.num_rows != rows:
            raise TickgateError(f"{self._partition} shrank while being read, as at an end of day; try again")
        return batch


@dataclass(frozen=True)
class _Answer:
    """A table that the caller has already fetched."""

    body: bytes
    date = None
    spans_days = False

    def __str__(self) -> str:
        return "the PyKX table"

    def count_rows(self) -> int:
        return self.open().rows

    def open(self) -> OpenTable:
        return serialised_table(self.body)


def open_process(url: str, options: SourceOptions) -> Source:
    server, named = _parse(url)
    present = [values.to_text(name) for name in values.items(server.value(TABLES, None)) if name not in CONTROL_TABLES]
    if named and named not in present:
        raise UsageError(f"{server} has no table {named!r}; it has: {', '.join(present) or 'none'}")
    tables = {}
    for table in [named] if named else [table for table in present if table in (options.tables or present)]:
        symbol = values.Symbol(table)
        # A date is listed once for each segment that holds it, and selecting it gives the rows of them all.
        keys = dict.fromkeys(values.items(server.value(PARTITIONS, symbol)))
        tables[table] = [_Partition(server, symbol, key) for key in keys]
    return PartitionedSource(f"{server}/{named}", tables, options)


def open_pykx_table(table: Any, options: SourceOptions) -> Source:
    return PartitionedSource("the PyKX table", {options.file_table: [_Answer(_serialise(table))]}, options)


def _serialise(pykx_value: Any) -> bytes:
    """As an IPC body for our own decoder. PyKX's conversions turn an infinite timestamp into the year 1707."""
    return bytes(_import_pykx().serialize(pykx_value, mode=3).copy())[values.HEADER_BYTES :]


def _parse(url: str) -> tuple[_Server, str]:
    login = url.removeprefix(SCHEME).rpartition("@")[0]
    user, _, password = (unquote(part) for part in login.partition(":"))
    try:
        parts = urlsplit(without_password(url))
        host, port = parts.hostname, parts.port
    except ValueError:
        host = port = None
    if not host or not port or parts.query:
        # Not echoed: a password that is out of its place would not be found in it.
        raise UsageError(f"a {SCHEME} source is not of the form {SCHEME}[user:password@]host:port/table")
    password = password or (os.environ.get("KDB_PASSWORD", "") if user else "")
    return _Server(host, port, user, password), unquote(parts.path.strip("/"))


def _import_pykx() -> ModuleType:
    # Queries need no licence, and without this PyKX stops to offer one.
    os.environ.setdefault("PYKX_UNLICENSED", "true")
    # Its replacement for NumPy's allocator corrupts the heap when an array is freed on another thread.
    os.environ.setdefault("PYKX_NO_ALLOCATOR", "true")
    try:
        import pykx
    except ImportError:
        raise UsageError(f"{SCHEME} sources need PyKX: pip install 'pykx>=4.2,<5'") from None
    module: ModuleType = pykx
    return module
