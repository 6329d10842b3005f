"""kdb+'s message compression, as a tickerplant applies it for subscribers on other hosts."""

import numpy as np
from numba import njit
from numpy.typing import NDArray

Bytes = NDArray[np.uint8]

_SMALLEST_BYTES = 2_000  # kdb+ compresses only larger messages, and only to under half their size
_HEADER_BYTES = 8
_LONGEST_COPY = 257


@njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def compress_messages(data: Bytes, offsets: NDArray[np.int64]) -> Bytes:
    """The messages back to back, each compressed where kdb+ would."""
    out = np.empty(offsets[-1] - offsets[0], np.uint8)
    end = 0
    for index in range(len(offsets) - 1):
        message = data[offsets[index] : offsets[index + 1]]
        size = _compress(message, out[end : end + len(message) // 2]) if len(message) > _SMALLEST_BYTES else 0
        if size == 0:
            size = len(message)
            for position in range(size):
                out[end + position] = message[position]
        end += size
    return out[:end]


@njit(cache=True, nogil=True)  # type: ignore[untyped-decorator]
def _compress(message: Bytes, out: Bytes) -> int:
    """Writes the compressed message and gives its size, or 0 if `out` is too small."""
    pair_at = np.zeros(256, np.int64)  # by the XOR of two adjacent bytes, where the reader last saw them
    read = unindexed = _HEADER_BYTES
    write = flags_at = _HEADER_BYTES + 4
    tokens = 0
    while read < len(message):
        if write + 3 > len(out):
            return 0
        if tokens % 8 == 0:
            flags_at = write
            out[flags_at] = 0
            write += 1
        slot = length = 0
        if read + 1 < len(message):
            slot = message[read] ^ message[read + 1]
            earlier, longest = pair_at[slot], min(_LONGEST_COPY, len(message) - read)
            while earlier and length < longest and message[earlier + length] == message[read + length]:
                length += 1
        is_copy = length >= 2
        if is_copy:
            out[flags_at] |= 1 << (tokens % 8)
            out[write], out[write + 1] = slot, length - 2
        else:
            out[write] = message[read]
        while unindexed < read + is_copy:
            pair_at[message[unindexed] ^ message[unindexed + 1]] = unindexed
            unindexed += 1
        write += 1 + is_copy
        read += length if is_copy else 1
        if is_copy:
            unindexed = read
        tokens += 1
    out[0], out[1], out[2], out[3] = message[0], message[1], 1, 0
    for byte in range(4):
        out[4 + byte] = (write >> 8 * byte) & 0xFF
        out[8 + byte] = (len(message) >> 8 * byte) & 0xFF
    return write
