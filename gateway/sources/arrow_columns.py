"""Any Arrow column, from Parquet, Delta or JSON, as one of the raw types that readers yield."""

import json
from collections import Counter

import pyarrow as pa
import pyarrow.compute as pc

from gateway.kdb.types import SYMBOL_TYPE
from gateway.sources.times import to_times

_WIDENED = {
    pa.int8(): pa.int16(),
    pa.uint8(): pa.int16(),
    pa.uint16(): pa.int32(),
    pa.uint32(): pa.int64(),
    pa.uint64(): pa.int64(),
    pa.float16(): pa.float32(),
    pa.large_string(): pa.string(),
    pa.string_view(): pa.string(),
    pa.large_binary(): pa.binary(),
    pa.binary_view(): pa.binary(),
}
_LISTS = (pa.ListType, pa.LargeListType, pa.FixedSizeListType)


def to_raw(column: pa.Array, tally: Counter[str]) -> pa.Array:
    kind = column.type
    if kind in _WIDENED:
        return to_raw(column.cast(_WIDENED[kind]), tally)
    if pa.types.is_floating(kind):
        nan = pc.is_nan(column)
        return pc.if_else(nan, None, column) if nan.true_count else column
    if pa.types.is_temporal(kind) and not pa.types.is_interval(kind):
        return to_times(_finite(column, tally))
    if pa.types.is_decimal(kind):  # By way of text, which rounds correctly where Arrow's direct cast may not.
        return column.cast(pa.string()).cast(pa.int64() if kind.scale == 0 and kind.precision < 19 else pa.float64())
    if pa.types.is_dictionary(kind):
        is_text = _WIDENED.get(kind.value_type, kind.value_type) == pa.string()
        return column.cast(SYMBOL_TYPE) if is_text else to_raw(column.dictionary_decode(), tally)
    if pa.types.is_fixed_size_binary(kind):
        return column.cast(pa.binary())
    if isinstance(kind, _LISTS) and not pa.types.is_map(kind):
        lists = pa.concat_arrays([column.cast(pa.list_(kind.value_type))])  # so that its offsets start at 0
        items = to_raw(lists.values, tally)
        return pa.ListArray.from_arrays(lists.offsets, items, mask=lists.is_null() if lists.null_count else None)
    if pa.types.is_nested(kind) or isinstance(kind, pa.BaseExtensionType):
        return pa.array([None if cell is None else _as_text(cell) for cell in column.to_pylist()], pa.string())
    return column


def to_symbols(column: pa.Array) -> pa.Array:
    """Symbols are text, even if stored as numbers, and a missing one is empty, as in q."""
    if column.type == SYMBOL_TYPE and not column.null_count:
        return column
    text = column.cast(pa.string())
    return (text.fill_null("") if text.null_count else text).dictionary_encode()


def _finite(column: pa.Array, tally: Counter[str]) -> pa.Array:
    """A timestamp that nanoseconds cannot hold, such as 9999-12-31, stands for infinity."""
    if not pa.types.is_timestamp(column.type) or column.type.unit == "ns":
        return column
    limit = (2**63 - 1) // {"s": 10**9, "ms": 10**6, "us": 10**3}[column.type.unit]
    if all(abs(bound.value or 0) <= limit for bound in pc.min_max(column).values()):
        return column
    infinite = pc.greater(pc.abs(column.view(pa.int64())), limit)
    tally["temporal_infinity"] += infinite.true_count
    return pc.if_else(infinite, None, column)


def _as_text(cell: object) -> str:
    if isinstance(cell, dict | list):
        return json.dumps(cell, ensure_ascii=False, separators=(",", ":"), default=str)
    return str(cell)
