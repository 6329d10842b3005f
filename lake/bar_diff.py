"""Which bars are new, revised or gone. Pure functions on tables of one date, whose symbols are plain strings."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TRADES = "trades"


def latest_versions(bars: pa.Table, key: Sequence[str]) -> pa.Table:
    """One row a key: the version with most trades, and of those the last."""
    order = pc.sort_indices(bars[TRADES])  # stable
    versions = bars.select(key).take(order).append_column("_row", order)
    winners = versions.group_by(key, use_threads=False).aggregate([("_row", "last")])["_row_last"]
    return bars if len(winners) == len(bars) else bars.take(np.sort(winners.to_numpy()))


def positions(bars: pa.Table, among: pa.Table, key: Sequence[str]) -> pa.ChunkedArray:
    """For each bar, the row of `among` that has its key, or null. Keys are unique in `among`."""
    left = bars.select(key).append_column("_row", pa.array(np.arange(len(bars))))
    right = among.select(key).cast(left.select(key).schema).append_column("_match", pa.array(np.arange(len(among))))
    return left.join(right, list(key), use_threads=False).sort_by("_row")["_match"]


def without(bars: pa.Table, others: pa.Table, key: Sequence[str]) -> pa.Table:
    return bars.filter(positions(bars, others, key).is_null())


def new_and_revised(
    bars: pa.Table, stored: pa.Table, key: Sequence[str], *, may_shrink: bool
) -> tuple[pa.Table, pa.Table]:
    """The bars whose key is not stored, and those stored with other values. Both tables have the same columns."""
    if not len(stored):
        return bars, bars[:0]
    matches = positions(bars, stored, key)
    again, before = bars.filter(matches.is_valid()), stored.take(matches.drop_null())
    revised = np.zeros(len(again), bool)
    for name in bars.column_names:
        revised |= _differs(again[name], before[name])
    if not may_shrink:
        revised &= again[TRADES].to_numpy() >= before[TRADES].to_numpy()
    return bars.filter(matches.is_null()), again.filter(revised)


def _differs(left: pa.ChunkedArray, right: pa.ChunkedArray) -> np.ndarray:
    same = pc.equal(left, right)
    if pa.types.is_floating(left.type):
        same = pc.or_(same, pc.and_(pc.is_nan(left), pc.is_nan(right)))
    return np.asarray(pc.invert(pc.coalesce(same, pc.and_(left.is_null(), right.is_null()))))


class Frontier:
    """Each symbol's latest stored bar of one date. A bar past it is new, which is known without reading the table."""

    def __init__(self, symbol: str, order: str) -> None:
        self._symbol = symbol
        self._order = order
        self._latest: pa.Table | None = None

    def is_past(self, bars: pa.Table) -> pa.ChunkedArray:
        if self._latest is None:
            return pa.chunked_array([np.ones(len(bars), bool)])
        reached = self._latest[self._order].take(pc.index_in(bars[self._symbol], self._latest[self._symbol]))
        return pc.greater(bars[self._order], reached).fill_null(True)

    def advance(self, bars: pa.Table) -> None:
        keys = bars.select([self._symbol, self._order])
        both = keys if self._latest is None else pa.concat_tables([self._latest, keys])
        latest = both.group_by(self._symbol, use_threads=False).aggregate([(self._order, "max")])
        self._latest = latest.rename_columns(keys.column_names)
