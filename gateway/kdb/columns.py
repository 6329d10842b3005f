"""One column of a scanned run, as Arrow."""

from collections import Counter
from itertools import accumulate

import numpy as np
import pyarrow as pa

from aggregations.arrays import allocate, from_values
from gateway.kdb import kernels, types, values
from gateway.kdb.kernels import COUNT, MIXED, NESTED, OFFSET, QTYPE, Bytes, Cells, Ints

_FIRST_GUESS_SYMBOLS = 2**14


def build_column(buffer: Bytes, kind: int, spans: Ints, tally: Counter[str]) -> pa.Array:
    """`spans` is what `kernels.find_spans` found for a column of this kind."""
    offsets, counts, qtypes = spans[OFFSET], spans[COUNT], spans[QTYPE]
    if kind == MIXED:
        return _mixed(buffer, offsets)
    if kind >= NESTED:
        return _nested(buffer, kind - NESTED, offsets, counts, tally)
    if qtypes.min() == kind:  # a run takes only narrower types, and those have lower numbers
        return _flat(buffer, kind, offsets, counts, tally)
    parts = [
        _flat(buffer, qtype, offsets[qtypes == qtype], counts[qtypes == qtype], tally).cast(types.arrow_type(kind))
        for qtype in np.unique(qtypes).tolist()
    ]
    grouped_order = np.argsort(np.repeat(qtypes, counts), kind="stable")
    return pa.concat_arrays(parts).take(np.argsort(grouped_order))


def fixed_columns(
    buffer: Bytes, messages: Ints, cells: Cells, first: int, kinds: list[int], rows: int, tally: Counter[str]
) -> dict[int, pa.Array]:
    """By their places, a run's columns of fixed-width items. Empty unless every message has the same types."""
    dtypes = {place: types.DTYPES[kind] for place, kind in enumerate(kinds) if kind in types.DTYPES}
    starts = [0, *accumulate(-(-rows * dtype.itemsize // 64) * 64 for dtype in dtypes.values())]
    wanted = np.array([(place, kinds[place], start) for place, start in zip(dtypes, starts, strict=False)], np.int64)
    out = allocate(starts[-1])
    if not (dtypes and kernels.gather_fixed(buffer, messages, cells, first, wanted, out)):
        return {}
    return {
        place: types.to_arrow(kinds[place], np.frombuffer(out, dtype, rows, start), tally)
        for (place, dtype), start in zip(dtypes.items(), starts, strict=False)
    }


def _flat(buffer: Bytes, qtype: int, offsets: Ints, counts: Ints, tally: Counter[str]) -> pa.Array:
    if qtype == types.SYMBOL:
        return _symbols(buffer, offsets, counts, tally)
    dtype = types.DTYPES[qtype]
    return types.to_arrow(qtype, _gather(buffer, offsets, counts, dtype.itemsize).view(dtype), tally)


def _nested(buffer: Bytes, qtype: int, offsets: Ints, counts: Ints, tally: Counter[str]) -> pa.Array:
    if qtype in (types.CHAR, types.BYTE):
        binary = _binary(buffer, offsets, counts)
        return types.to_text(binary, tally) if qtype == types.CHAR else binary
    items = pa.nulls(0) if qtype == types.LIST else _flat(buffer, qtype, offsets, counts, tally)
    return pa.ListArray.from_arrays(_boundaries(counts), items.cast(pa.string()) if qtype == types.SYMBOL else items)


def _mixed(buffer: Bytes, offsets: Ints) -> pa.Array:
    content = buffer.tobytes()
    cells = (values.decode(content, offset)[0] for offset in offsets.tolist())
    return pa.array(
        [None if cell is None else "" if cell == [] else values.to_text(cell) for cell in cells], pa.string()
    )


def _symbols(buffer: Bytes, offsets: Ints, counts: Ints, tally: Counter[str]) -> pa.Array:
    codes = allocate(int(counts.sum()), np.int32)
    room, distinct = _FIRST_GUESS_SYMBOLS, -1
    while distinct < 0:
        room = min(room, 1 << len(codes).bit_length())
        words, slots = np.empty((2, room), np.int32), np.zeros((2 * room, 2), np.int64)
        distinct = kernels.intern(buffer, offsets, counts, slots, codes, words)
        room *= 8
    names = types.to_text(_binary(buffer, words[OFFSET, :distinct], words[COUNT, :distinct]), tally)
    return pa.DictionaryArray.from_arrays(from_values(pa.int32(), codes), names, safe=False)


def _binary(buffer: Bytes, offsets: Ints, counts: Ints) -> pa.Array:
    return types.binary_array(_boundaries(counts), _gather(buffer, offsets, counts, 1))


def _gather(buffer: Bytes, offsets: Ints, counts: Ints, width: int) -> Bytes:
    out = allocate(int(counts.sum()) * width)
    kernels.gather(buffer, offsets, counts, width, out)
    return out


def _boundaries(counts: Ints) -> Ints:
    boundaries = np.zeros(len(counts) + 1, np.int32)
    np.cumsum(counts, out=boundaries[1:])
    return boundaries
