"""What every table of ours shares: recorded settings, growing columns, compaction and upkeep."""

import datetime as dt
import threading
import time
from collections import defaultdict
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import TypeVar

import pyarrow as pa
from deltalake import DeltaTable

from lake.columns import require_same_types, to_stored, widen
from lake.compaction import rewrite
from lake.errors import LakeError
from lake.log import Change, Log
from lake.parquet import DataFile, Stage, discard, is_ours
from lake.store import Store

Result = TypeVar("Result")

FORMAT_VERSION = 1
FORMAT = "tickgate.format"
KIND = "tickgate.kind"
TIMEZONE = "tickgate.timezone"

MERGE_AT_FILES = 200
SMALL_FILE_BYTES = 64 << 10  # larger ones wait for sealing: rewriting a row costs more than ingesting it
VACUUM_EVERY_S = 6 * 3600
DRAFT_LIFETIME_S = 7 * 86400  # Delta's default retention, which vacuum applies to every other file


class Table:
    """A Delta table partitioned by date, created at its first write. Threads may share one."""

    def __init__(self, store: Store, kind: str, timezone: str | None = None) -> None:
        self.uri = store.uri
        self._store = store
        self._kind = kind
        self._timezone = timezone
        self._log = Log(store)
        self._compacting = threading.Lock()
        self._vacuum_due_s = 0.0

    def check(self) -> None:
        """Raises LakeError if its folder holds a table made for something else, or other files. Writes nothing."""
        if self.schema() is None:
            self._check_vacant()

    def schema(self) -> pa.Schema | None:
        """The columns with their nanoseconds joined, or None if there is no table yet."""
        return self._transact(lambda: self._log.schema)

    def timezone(self) -> str | None:
        """The zone that the table records, or None if there is no table yet."""
        return self._transact(lambda: self._log.properties.get(TIMEZONE))

    def dates(self) -> list[dt.date]:
        return sorted({file.date for file in self._transact(self._log.files)})

    def row_count(self, date: dt.date) -> int:
        return sum(file.rows for file in self._transact(lambda: self._log.files(date)))

    def upkeep(self) -> None:
        """Merges heaps of small files and, every few hours, deletes what has outlived its retention."""
        loose = defaultdict(list)
        for file in self._transact(self._log.files):
            if not file.is_at(Stage.MERGED, Stage.SEALED):
                loose[file.date].append(file.size_bytes)
        for date, sizes in loose.items():
            if len(sizes) >= MERGE_AT_FILES and sum(sizes) < SMALL_FILE_BYTES * len(sizes):
                self._compact(date, Stage.MERGED)
        if self._log.schema is not None and time.monotonic() >= self._vacuum_due_s:
            self._vacuum()
            self._vacuum_due_s = time.monotonic() + VACUUM_EVERY_S

    def _vacuum(self) -> None:
        delta = DeltaTable(self.uri, storage_options=dict(self._store.options))  # its own, so that writes go on
        delta.vacuum(dry_run=False, full=True)  # full: also files whose writer died before committing them
        delta.cleanup_metadata()
        self._store.delete_drafts(time.time() - DRAFT_LIFETIME_S)

    def _transact(self, step: Callable[[], Result]) -> Result:
        def checked() -> Result:
            if self._log.schema is not None:
                self._check(self._log.properties)
            return step()

        return self._log.transact(checked)

    def _snapshot(self, date: dt.date) -> tuple[pa.Schema | None, list[DataFile]]:
        return self._transact(lambda: (self._log.schema, self._log.files(date)))

    def _properties(self) -> dict[str, str]:
        return {
            FORMAT: str(FORMAT_VERSION),
            KIND: self._kind,
            TIMEZONE: self._timezone or "UTC",
            "delta.dataSkippingNumIndexedCols": "-1",  # `_seq` comes last, often past the default 32 columns
        }

    def _check(self, recorded: Mapping[str, str]) -> None:
        if FORMAT not in recorded:
            raise LakeError(f"{self.uri} is a Delta table that tickgate did not make: use another name or lake")
        if recorded[FORMAT] != str(FORMAT_VERSION):
            raise LakeError(f"{self.uri} has format {recorded[FORMAT]}, not {FORMAT_VERSION}: upgrade tickgate")
        if recorded[KIND] != self._kind:
            raise LakeError(f"{self.uri} holds {recorded[KIND]}, not {self._kind}: use another name or lake")
        if self._timezone not in (None, recorded.get(TIMEZONE)):
            raise LakeError(
                f"{self.uri} was written with timezone {recorded.get(TIMEZONE)}, not {self._timezone}: "
                "give that one, or use another lake"
            )

    def _check_vacant(self) -> None:
        """Vacuum deletes whatever lies in a table's folder and is not in its log."""
        lake = replace(self._store, uri=self.uri.rpartition("/")[0])
        if lake.is_delta_table():
            raise LakeError(f"{lake.uri} is a Delta table, and no lake: give the folder that holds the tables")
        other = next((path for path in self._store.files() if not is_ours(path)), None)
        if other and not self._store.is_delta_table():  # another writer may have just made it
            raise LakeError(
                f"{self.uri} holds other files, such as {other}, which a Delta table there would in time delete: "
                "use another lake"
            )

    def _admit(self, schema: pa.Schema) -> None:
        """Creates the table or adds columns, so that files written with `schema` can be committed."""
        if self._log.schema is None:
            self._check_vacant()
            self._log.create(schema, self._properties())
            self._check(self._log.properties)
        known = self._log.schema
        assert known is not None
        if schema != known:
            require_same_types(known, schema, self.uri)
            wider = widen(known, schema, self.uri)
            if len(wider) > len(known):
                to_stored(wider)  # refuses a new column whose name is taken by an old one's nanoseconds
                self._log.add_columns(pa.schema(list(wider)[len(known) :]))

    def _compact(self, date: dt.date, stage: Stage, marks: Callable[[], Mapping[str, int]] = dict) -> None:
        """Rewrites the date's files that are short of `stage`, in a commit that streaming readers skip.

        `marks` is evaluated on the version whose files are rewritten. Writers carry on meanwhile.
        """
        with self._compacting:
            done = False
            while not done:
                schema, files, marked = self._transact(lambda: (self._log.schema, self._log.files(date), marks()))
                old = [file for file in files if not file.is_at(stage, Stage.SEALED)]
                if schema is None or not (old or marked):
                    return
                change = Change(rewrite(self._store, date, old, schema, stage), old, marked, changes_data=False)
                done = self._transact(partial(self._swap, date, change))

    def _swap(self, date: dt.date, change: Change) -> bool:
        """False if someone replaced the old files while we were rewriting them."""
        active = {file.path for file in self._log.files(date)}
        if any(file.path in active for file in change.add):
            return True  # an earlier attempt was stored, though its answer was lost
        if not all(file.path in active for file in change.remove):
            discard(self._store, change.add)
            return False
        self._log.commit(change)
        return True
