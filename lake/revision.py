"""Revises keyed rows by rewriting only the files that hold them, and writes what changed for the change data feed."""

import datetime as dt
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from lake.changes import DELETED
from lake.columns import DATE
from lake.differences import rows_differ
from lake.filters import Between, OneOf, keep_wanted
from lake.keys import ABSENT, KeyIndex, distinct, last_of_each_key
from lake.parquet import CHANGE_FEED_FOLDER, DataFile, Layout, Stage, contiguous, discard, write_files
from lake.scan import may_hold, read_all, scan
from lake.store import Store

CHANGE_TYPE = "_change_type"
_ROW = "tickgate/row"


@dataclass(frozen=True)
class Revised:
    """Files that are written, and not yet committed."""

    new: pa.Table
    """The rows that no file holds. Storing them is left to the caller, but `change_feed` has them."""
    added: Sequence[DataFile] = ()
    removed: Sequence[DataFile] = ()
    change_feed: Sequence[DataFile] = ()


@dataclass(frozen=True)
class DateFiles:
    """One date of a keyed table. `changes` always have its schema, then `_deleted`, and one row a key."""

    store: Store
    date: dt.date
    files: Sequence[DataFile]
    schema: pa.Schema
    key: Sequence[str]
    layout: Layout

    def may_hold(self, changes: pa.Table) -> np.ndarray:
        """For each change, false if the last column of its key is past every file's, as for most new rows."""
        counter = changes[self.key[-1]]
        highs = [span[1] for file in self.files if (span := file.span(self.key[-1]))]
        is_numeric = pa.types.is_integer(counter.type) or pa.types.is_timestamp(counter.type)
        if len(highs) < len(self.files) or not is_numeric:
            return np.full(len(changes), bool(self.files))
        if not highs:
            return np.zeros(len(changes), bool)
        return np.array(pc.less_equal(counter.cast(pa.int64()), max(highs)).fill_null(True))

    def holds(self, changes: pa.Table) -> np.ndarray:
        """For each change, whether a row with its key is stored."""
        is_stored = np.zeros(len(changes), bool)
        for _, _, found in self._matches(changes, pa.schema(map(self.schema.field, self.key))):
            is_stored[found] = True
        return is_stored

    def revise(self, changes: pa.Table, may_be_stored: np.ndarray) -> Revised:
        suspects = changes.filter(may_be_stored)
        is_removal = suspects[DELETED].to_numpy()
        is_stored = np.zeros(len(suspects), bool)
        added: list[DataFile] = []
        removed, feed = [], []
        try:
            for file, stored, found in self._matches(suspects, self.schema):
                is_stored[found] = True
                is_gone = is_removal[found]
                is_updated = ~is_gone & rows_differ(suspects, found, stored, np.arange(len(stored)))
                if (is_gone | is_updated).any():
                    added += self._rewrite(file, suspects.take(found[is_gone | is_updated]))
                    removed.append(file)
                    after = suspects.take(found[is_updated]).drop_columns(DELETED)
                    feed += [_typed(stored.filter(is_gone), "delete")]
                    feed += [_typed(stored.filter(is_updated), "update_preimage"), _typed(after, "update_postimage")]
            is_new = ~changes[DELETED].to_numpy()
            is_new[np.flatnonzero(may_be_stored)[is_stored]] = False
            new = (changes if is_new.all() else changes.filter(is_new)).drop_columns(DELETED)
            if not removed:  # readers of the change data feed take a commit that only adds files as inserts
                return Revised(new)
            fed = contiguous(pa.concat_tables([*feed, _typed(new, "insert")]))
            return Revised(new, added, removed, write_files(self.store, self.date, [fed], Stage.CHANGES))
        except BaseException:
            discard(self.store, added)
            raise

    def removed(self) -> pa.Table:
        """The last values of the rows that the change data feed shows as removed, and that are not here now."""
        folder = f"{CHANGE_FEED_FOLDER}/{DATE}={self.date.isoformat()}"
        written = sorted(replace(self.store, uri=self.store.locate(folder)).written_times(), key=lambda file: file[1])
        files = [DataFile(f"{folder}/{name}", self.date, 0, "{}") for name, _ in written if name.endswith(".parquet")]
        schema, wanted = self.schema.append(pa.field(CHANGE_TYPE, pa.string())), Between("delete", "delete")
        rows = read_all(self.store, files, schema, {CHANGE_TYPE: wanted}).drop_columns(CHANGE_TYPE)
        rows = last_of_each_key(rows, self.key)
        return rows.filter(~self.holds(rows))

    def _matches(self, changes: pa.Table, schema: pa.Schema) -> Iterator[tuple[DataFile, pa.Table, np.ndarray]]:
        """Each file that has some of these keys, with those rows and, for each, its row in `changes`.

        Most revisions are of recent rows, so it looks at the newest files first, and stops once it has every key.
        """
        if not (left := len(changes)):
            return
        keys, counter = changes.select(self.key).append_column(_ROW, pa.array(np.arange(left))), self.key[-1]
        wanted = self._wanted(keys)
        least = wanted[counter].least if counter in wanted else None
        for file in reversed(self.files):
            span = None if least is None else file.span(counter)
            # The first test rules out most files, and is far quicker than the second.
            if (span and span[1] < least) or not may_hold(file, wanted):
                continue
            # Each search hashes all of its keys anew, so a file is searched only for those within its span.
            near = keep_wanted(keys, {counter: Between(*span)}) if span else keys
            rows = read_all(self.store, [file], schema, wanted if len(near) == len(keys) else self._wanted(near))
            found = KeyIndex(near, self.key).find(rows) if len(rows) else np.empty(0, np.int64)
            if count := np.count_nonzero(is_found := found != ABSENT):
                yield file, rows.filter(is_found), near[_ROW].to_numpy()[found[is_found]]
                if (left := left - int(count)) <= 0:
                    return

    def _wanted(self, keys: pa.Table) -> dict[str, OneOf]:
        """The keys' values, in the columns that files have statistics of."""
        indexed = [name for name in self.key if name in (self.key[-1], self.layout.symbol)]
        return {name: OneOf(distinct(keys[name])) for name in indexed if not keys[name].null_count}

    def _rewrite(self, file: DataFile, changes: pa.Table) -> list[DataFile]:
        """One file for one, with each row in its place: files that were joined would be rewritten ever larger."""
        index, is_removal = KeyIndex(changes, self.key), changes[DELETED].to_numpy()
        values = changes.drop_columns(DELETED)

        def groups() -> Iterator[pa.Table]:
            for rows in map(pa.table, scan(self.store, [file], self.schema)):
                found = index.find(rows)
                if len(hits := np.flatnonzero(found != ABSENT)):
                    order = np.arange(len(rows))
                    order[hits] = len(rows) + np.arange(len(hits))
                    order = np.delete(order, hits[is_removal[found[hits]]])
                    rows = pa.concat_tables([rows, values.take(found[hits])]).take(order)
                if len(rows):
                    yield contiguous(rows)

        stage = next((stage for stage in (Stage.SEALED, Stage.MERGED) if file.is_at(stage)), Stage.REVISED)
        return write_files(self.store, self.date, groups(), stage, self.layout, file_bytes=math.inf)


def _typed(rows: pa.Table, change_type: str) -> pa.Table:
    return rows.append_column(CHANGE_TYPE, pa.repeat(change_type, len(rows)))
