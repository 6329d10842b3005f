"""Which bars are new, revised or gone. Pure functions on tables of one date, whose symbols are plain strings."""

from collections.abc import Sequence

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

TRADES = "trades"


def latest_versions(bars: pa.Table, key: Sequence[str]) -> pa.Table:
    """One row a key: the version with most trades, and of those the last."""
    numbers = _key_numbers(bars, bars, key)
    if np.all(np.diff(np.sort(numbers))):
        return bars
    order = np.lexsort((bars[TRADES].to_numpy(), numbers))  # stable
    is_last = np.append(np.diff(numbers[order]) != 0, True)
    return bars.take(np.sort(order[is_last]))


def positions(bars: pa.Table, among: pa.Table, key: Sequence[str]) -> pa.ChunkedArray:
    """For each bar, the row of `among` that has its key, or null."""
    if not (len(bars) and len(among)):
        return pa.chunked_array([pa.nulls(len(bars), pa.int64())])
    wanted, held = _key_numbers(bars, among, key), _key_numbers(among, among, key)
    order = np.argsort(held)
    nearest = order[np.searchsorted(held[order], wanted).clip(max=len(held) - 1)]
    return pa.chunked_array([pa.array(nearest, mask=held[nearest] != wanted)])


def without(bars: pa.Table, others: pa.Table, key: Sequence[str]) -> pa.Table:
    return bars.filter(positions(bars, others, key).is_null())


def new_and_revised(
    bars: pa.Table, stored: pa.Table, key: Sequence[str], *, may_shrink: bool
) -> tuple[pa.Table, pa.Table]:
    """The bars whose key is not stored, and those stored with other values. Both tables have the same columns."""
    if not len(stored):
        return bars, bars[:0]
    matches = positions(bars, stored, key)
    differs = np.zeros(len(bars), bool)
    for name in set(bars.column_names).difference(key):  # a column at a time: a date may have millions of bars
        differs |= _differs(bars[name], stored[name].take(matches))
    revised = pc.and_(matches.is_valid(), differs)
    if not may_shrink:
        revised = pc.and_(revised, pc.greater_equal(bars[TRADES], stored[TRADES].take(matches)))
    return bars.filter(matches.is_null()), bars.filter(revised)


def _key_numbers(bars: pa.Table, among: pa.Table, key: Sequence[str]) -> np.ndarray:
    """Each key as one integer, in a fraction of a hash join's memory. Negative if `among` lacks a part of it."""
    numbers = np.zeros(len(bars), np.int64)
    for name in key:
        values = among[name].unique()
        values = values.dictionary_decode() if pa.types.is_dictionary(values.type) else values
        digits = pc.index_in(bars[name], values).fill_null(-1).to_numpy()
        numbers = np.where(digits < 0, -1, numbers * len(values) + digits)
    return numbers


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
