"""The per-row loops of the HDB reader. Numba checks no bounds, so every index from a file is checked here."""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from aggregations.compiled import lazy_kernel

OFFSET_MASK = 2**56 - 1
SHORT_TAG_BIAS = 127
FULL_TAG = 0xFB
FULL_HEADER_BYTES = 16
_CHAR = 10
_FAR = 2**62 - 1  # stands for an infinite time, and can be subtracted from


@lazy_kernel
def compact(
    indexes: NDArray[np.int64], null: int, empty: int, slots: NDArray[np.int32], codes: NDArray[np.int32]
) -> int:
    """Renumbers indexes into a domain from 1, in `slots` (all zero), and writes each row's number less 1 to `codes`.

    An index that is null or outside the domain becomes `empty`. Returns how many were outside.
    """
    used = outside = 0
    for row in range(len(indexes)):
        index = indexes[row]
        if index < 0 or index >= len(slots) - 1:  # The last slot is the spare for `empty`.
            outside += index != null
            index = empty
        if slots[index] == 0:
            used += 1
            slots[index] = used
        codes[row] = slots[index] - 1
    return outside


@lazy_kernel
def locate_vectors(
    heap: NDArray[np.uint8],
    offsets: NDArray[np.int64],
    qtype: int,
    width: int,
    starts: NDArray[np.int64],
    ends: NDArray[np.int64],
) -> bool:
    """Fills in where the data of each anymap item starts, and their running total of bytes in `ends[1:]`.

    False if an item is no whole vector of `qtype`. Among strings, a char counts as one.
    """
    for row in range(len(offsets)):
        at = offsets[row]
        if at < 0 or at + 2 > len(heap):
            return False
        tag = np.int64(heap[at])
        if tag == SHORT_TAG_BIAS + qtype:
            start, count = at + 2, np.int64(heap[at + 1])
        elif qtype == _CHAR and tag == SHORT_TAG_BIAS - _CHAR:
            start, count = at + 1, np.int64(1)
        elif tag == FULL_TAG and at + FULL_HEADER_BYTES <= len(heap) and heap[at + 2] == qtype:
            start, count = at + FULL_HEADER_BYTES, np.int64(0)
            for place in range(8):
                count |= np.int64(heap[at + 8 + place]) << (8 * place)
        else:
            return False
        if count < 0 or count > (len(heap) - start) // width:
            return False
        starts[row] = start
        ends[row + 1] = ends[row] + count * width
    return True


@lazy_kernel
def gather(
    heap: NDArray[np.uint8], starts: NDArray[np.int64], ends: NDArray[np.int64], data: NDArray[np.uint8]
) -> None:
    """Copies the data that `locate_vectors` found, back to back."""
    for row in range(len(starts)):
        for place in range(ends[row + 1] - ends[row]):
            data[ends[row] + place] = heap[starts[row] + place]


@lazy_kernel
def find_span(times: NDArray[Any], null: int, start: int, end: int) -> tuple[int, int, int, int, int]:
    """The first and the last row from `start` and before `end` (-1 if none), the least and the greatest time, and the
    most by which one lies behind an earlier one. Nulls are passed over; with only those, the least is the greater.
    """
    first = last = -1
    least, greatest, fall = _FAR, -_FAR, 0
    for row in range(len(times)):
        time = int(times[row])
        if time == null:
            continue
        time = max(-_FAR, min(time, _FAR))
        if time >= greatest:
            greatest = time
        else:
            fall = max(fall, greatest - time)
        least = min(least, time)
        if start <= time < end:
            first, last = row if first < 0 else first, row
    return first, last, least, greatest, fall
