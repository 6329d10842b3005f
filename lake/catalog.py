"""A lake: a folder or bucket prefix with one Delta table a name."""

import datetime as dt
import json
import os
import re
from collections.abc import Callable, Iterable, Mapping, Sequence
from pathlib import Path
from typing import Any, TypeVar, cast

from deltalake import DeltaTable
from deltalake.exceptions import TableNotFoundError

from lake.bars import BarTable
from lake.errors import LakeError
from lake.ledgers import REJECT_COLUMNS, GapLedger, Ledger
from lake.records import Gap, Reject
from lake.store import Store, is_writable_folder, nearest_existing
from lake.table import KIND, Table
from lake.ticks import TICKS, TickTable

SomeTable = TypeVar("SomeTable", bound=Table)

REJECTS = "_rejects"
GAPS = "_gaps"
BUCKET_SCHEMES = ("s3", "s3a", "gs", "az", "abfs", "abfss")
# delta-rs gives every storage failure one exception type, so only the text tells these from an outage.
REFUSALS = {
    r"NoSuchBucket": "the bucket does not exist: create it, or correct the URI",
    r"AccessDenied|InvalidAccessKeyId|SignatureDoesNotMatch": "access is denied: check the keys and their policy",
    r"redirect without LOCATION|PermanentRedirect": "the bucket is in another region: set AWS_REGION",
}


class Lake:
    """Opening a lake or a table does no I/O. Threads may share one; pickling gives a fresh one."""

    def __init__(self, uri: str | os.PathLike[str], storage_options: Mapping[str, str] | None = None) -> None:
        self._store = Store.at(uri, storage_options)
        self.uri = self._store.uri
        if not self._store.is_local and self.uri.partition("://")[0] not in BUCKET_SCHEMES:
            raise LakeError(f"a lake cannot be at {self.uri.partition('://')[0]}://: give a folder or an s3:// URI")
        self._rejects = Ledger(self._store.child(REJECTS), "rejects", REJECT_COLUMNS)
        self._gaps = GapLedger(self._store.child(GAPS))
        self._tables: dict[tuple[str | None, ...], Table] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Lake, (self.uri, dict(self._store.options))

    def ticks(self, name: str, timezone: str | None) -> TickTable:
        """With `timezone` None, whatever zone the table records is accepted, and a new table records UTC."""
        return self._table(name, (timezone,), lambda store: TickTable(store, timezone))

    def bars(self, name: str, identity: Mapping[str, Any], key: Sequence[str], timezone: str | None) -> BarTable:
        settings = (timezone, json.dumps(identity, sort_keys=True))
        return self._table(name, settings, lambda store: BarTable(store, identity, key, timezone))

    def tick_table_names(self) -> list[str]:
        return [name for name in self._store.folders() if self._kind(name) == TICKS]

    def add_rejects(self, rejects: Iterable[Reject]) -> None:
        self._rejects.add(rejects)

    def add_gaps(self, gaps: Iterable[Gap]) -> None:
        self._gaps.add(gaps)

    def gaps(self, table: str) -> list[Gap]:
        return self._gaps.of_table(table)

    def remove_gaps(self, table: str, date: dt.date, before_seq: int) -> None:
        """For a date filled that far from another source. What Kinesis alone missed stays on record."""
        self._gaps.remove(table, date, before_seq)

    def upkeep(self) -> None:
        """Looks after the ledgers and every table opened so far. Cheap when there is nothing to do."""
        for table in (*self._tables.values(), self._rejects, self._gaps):
            table.upkeep()

    def probe(self) -> None:
        """Raises LakeError if the lake cannot be used as given, and anything else if it is out of reach for now."""
        if self._store.is_local:
            if not is_writable_folder(nearest := nearest_existing(Path(self.uri))):
                raise LakeError(f"lake {self.uri}: {nearest} is not a folder that this user can write to")
            return
        try:
            self._store.folders()
        except Exception as error:
            for pattern, advice in REFUSALS.items():
                if re.search(pattern, str(error)):
                    raise LakeError(f"lake {self.uri}: {advice}") from error
            raise

    def _table(self, name: str, settings: tuple[str | None, ...], make: Callable[[Store], SomeTable]) -> SomeTable:
        if name in (REJECTS, GAPS, "_delta_log"):
            raise LakeError(f"{name!r} is a name that the lake keeps for itself: give the table another")
        if (name, *settings) not in self._tables:
            self._tables.setdefault((name, *settings), make(self._store.child(name)))
        return cast(SomeTable, self._tables[name, *settings])

    def _kind(self, name: str) -> str | None:
        try:
            table = DeltaTable(self._store.locate(name), storage_options=dict(self._store.options))
        except TableNotFoundError:
            return None
        return table.metadata().configuration.get(KIND)
