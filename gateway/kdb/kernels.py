"""The compiled half of the decoder. One file, because Numba's cache misses edits to kernels imported from another.

`scan` walks a buffer of messages, checks every length, and groups each table's updates into runs of one shape. The
other kernels then gather a run's columns, and read only what `scan` has checked. None allocates: callers pass arrays.
"""

from collections.abc import Callable
from typing import Any

import numba
import numpy as np
from llvmlite import ir
from numba.core import cgutils
from numba.extending import intrinsic
from numpy.typing import NDArray

from aggregations.compiled import helper, lazy_kernel, prefetch
from gateway.kdb.limits import MAX_COLUMNS, MAX_MESSAGE_BYTES
from gateway.kdb.types import (
    CHAR,
    DICTIONARY,
    DTYPES,
    FLOAT,
    INT,
    LIST,
    LONG,
    REAL,
    SHORT,
    SYMBOL,
    TABLE,
    TIME,
    TIMESTAMP,
)

Bytes = NDArray[np.uint8]
Ints = NDArray[np.int32]
Cells = NDArray[np.int64]  # where a column is, times 256, plus its type byte: so gathering need not fetch that again

# Why a walk stopped.
DONE, INCOMPLETE, MALFORMED, COMPRESSED = 0, -1, -2, -3

# A column's kind is a q type, or NESTED plus its items' type, or MIXED. NESTED alone means that every item is ().
NESTED, MIXED = 32, 64
STRING = NESTED + CHAR

# The fields of a row of `messages`, of `runs` and of `spans`. From START to END is what a run's messages all begin
# with, up to their first column. A run with no COLUMNS is one message of another sort, from START to END.
MESSAGE_FIELDS = ROWS, CELLS, NEXT = 0, 1, 2
RUN_FIELDS = START, END, TABLE_AT, TABLE_END, NAMES_AT, COLUMNS, KINDS, FIRST, LAST, TOTAL_ROWS, IS_OPEN = range(11)
SPAN_FIELDS = OFFSET, COUNT, QTYPE = 0, 1, 2

_WIDTHS = np.array([DTYPES[qtype].itemsize if qtype in DTYPES else 0 for qtype in range(TIME + 1)])
_SYMBOL_ATOM, _ERROR, _SORTED_DICTIONARY, _LAMBDA = 256 - SYMBOL, 128, 127, 100
_MOST_REPEATED_ATOMS = 16  # or a small message could stand for a huge table
_MOST_CALL_ITEMS = 8  # a function, a table, its data, and what a site logs beside them
_IPC_HEADER_BYTES = 8
_SEARCHED_SPAN = 512
_BYTES_AHEAD = 2048
_LOW_BITS, _ONES, _MIX = np.uint64(0x7F7F7F7F7F7F7F7F), np.uint64(0x0101010101010101), np.uint64(0x9E3779B97F4A7C15)


def _address(context: Any, builder: Any, array_type: Any, array: Any, index: Any, size: Any) -> Any:
    view = context.make_array(array_type)(context, builder, array)
    if numba.config.BOUNDSCHECK:  # so that fuzzing sees these reads too
        for byte in (index, builder.sub(builder.add(index, size), index.type(1))):
            cgutils.do_boundscheck(context, builder, byte, view.nitems)
    return builder.gep(view.data, [index])


def _loader(size: int) -> Any:
    """An unaligned load of `size` bytes, as an unsigned little-endian number."""

    def load(typing_context: Any, buffer: Any, index: Any) -> Any:
        def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
            address = _address(context, builder, buffer, args[0], args[1], args[1].type(size))
            value = builder.load(builder.bitcast(address, ir.IntType(8 * size).as_pointer()), align=1)
            return builder.zext(value, ir.IntType(64))

        return numba.int64(buffer, numba.int64), generate

    return intrinsic(load)


def _copy_intrinsic(typing_context: Any, target: Any, target_at: Any, source: Any, source_at: Any, size: Any) -> Any:
    def generate(context: Any, builder: Any, signature: Any, args: Any) -> Any:
        to = _address(context, builder, target, args[0], args[1], args[4])
        origin = _address(context, builder, source, args[2], args[3], args[4])
        cgutils.raw_memcpy(builder, to, origin, args[4], 1)
        return context.get_dummy_value()

    return numba.void(target, numba.int64, source, numba.int64, numba.int64), generate


def _trailing_zeros_intrinsic(typing_context: Any, word: Any) -> Any:
    return numba.int64(word), lambda context, builder, signature, args: builder.cttz(args[0], cgutils.false_bit)


_u8: Callable[[Bytes, int], int] = _loader(1)
_u16: Callable[[Bytes, int], int] = _loader(2)
_u32: Callable[[Bytes, int], int] = _loader(4)
_u64: Callable[[Bytes, int], int] = _loader(8)
_copy: Callable[[Bytes, int, Bytes, int, int], None] = intrinsic(_copy_intrinsic)
_trailing_zeros: Callable[[np.uint64], int] = intrinsic(_trailing_zeros_intrinsic)


@helper
def _zero_bytes(word: int) -> np.uint64:
    """The top bit of each byte of `word` that is zero."""
    bits = np.uint64(word)
    return ~(((bits & _LOW_BITS) + _LOW_BITS) | bits | _LOW_BITS)


@helper
def _skip_symbol(buffer: Bytes, at: int, end: int) -> int:
    while at + 8 <= end:
        zeros = _zero_bytes(_u64(buffer, at))
        if zeros:
            return at + (_trailing_zeros(zeros) >> 3) + 1
        at += 8
    while at < end:
        at += 1
        if _u8(buffer, at - 1) == 0:
            return at
    return INCOMPLETE


@helper
def _skip_symbols(buffer: Bytes, at: int, end: int, count: int) -> int:
    while count > 8 and at + 8 <= end:
        count -= np.int64(((_zero_bytes(_u64(buffer, at)) >> np.uint64(7)) * _ONES) >> np.uint64(56))  # type: ignore[assignment]
        at += 8
    while count > 0 and at >= 0:
        at = _skip_symbol(buffer, at, end)
        count -= 1
    return at


@helper
def _skip_items(buffer: Bytes, at: int, end: int, qtype: int, count: int) -> int:
    if qtype == SYMBOL:
        return _skip_symbols(buffer, at, end, count)
    size: int = _WIDTHS[qtype] * count if qtype <= TIME else 0
    if size > MAX_MESSAGE_BYTES or (size == 0 and (count > 0 or qtype > TIME or qtype == 3)):
        return MALFORMED
    return at + size if at + size <= end else INCOMPLETE


@lazy_kernel
def skip(buffer: Bytes, at: int, end: int) -> int:
    """Where the q value at `at` ends, or why that cannot be said."""
    pending = 1
    while pending > 0 and at >= 0:
        if at + 2 > end:
            return INCOMPLETE
        pending -= 1
        tag = _u8(buffer, at)
        if tag >= _ERROR:
            at = _skip_items(buffer, at + 1, end, SYMBOL if tag == _ERROR else 256 - tag, 1)
        elif tag <= TIME or tag in (104, 105):  # a list, or a projection or composition
            header = 6 if tag <= TIME else 5
            if at + header > end:
                return INCOMPLETE
            count = _u32(buffer, at + header - 4)
            if tag == LIST or tag > TIME:
                at, pending = at + header, pending + count
            else:
                at = _skip_items(buffer, at + header, end, tag, count)
        elif tag == TABLE:
            at, pending = at + 2, pending + 1
        elif tag in (DICTIONARY, _SORTED_DICTIONARY):
            at, pending = at + 1, pending + 2
        elif tag == _LAMBDA:
            at, pending = _skip_symbol(buffer, at + 1, end), pending + 1
        elif 101 <= tag <= 103:  # a primitive
            at += 2
        elif 106 <= tag <= 111:  # an adverb and its function
            at, pending = at + 1, pending + 1
        else:
            return MALFORMED
        if 2 * pending > MAX_MESSAGE_BYTES:
            return MALFORMED
    return at


@helper
def _same_bytes(buffer: Bytes, left: int, right: int, size: int) -> bool:
    if size < 8:
        while size > 0 and _u8(buffer, left + size - 1) == _u8(buffer, right + size - 1):
            size -= 1
        return size == 0
    at = 0
    while at < size - 8 and _u64(buffer, left + at) == _u64(buffer, right + at):
        at += 8
    return at >= size - 8 and _u64(buffer, left + size - 8) == _u64(buffer, right + size - 8)


@helper
def _item_kind(buffer: Bytes, at: int) -> int:
    """The kind of a column that holds only the value at `at`."""
    tag = _u8(buffer, at)
    if tag > _ERROR:
        return 256 - tag
    return NESTED + tag if LIST < tag <= TIME or (tag == LIST and _u32(buffer, at + 2) == 0) else MIXED


@helper
def _holds(wide: int, narrow: int) -> bool:
    """Whether a column of kind `wide` takes values of kind `narrow` without loss."""
    if narrow in (SHORT, INT):
        return narrow <= wide <= LONG or wide == FLOAT
    return (
        wide == narrow
        or (narrow == REAL and wide == FLOAT)
        or (narrow == CHAR and wide == STRING)
        or (narrow == NESTED and wide > NESTED)
    )


@lazy_kernel
def _general_list(buffer: Bytes, at: int, end: int, count: int) -> tuple[int, int]:
    """The end and the kind of `count` items, each with its own type byte."""
    kind = NESTED
    for index in range(count):
        after = skip(buffer, at, end)
        if after < 0:
            return after, kind
        item = _item_kind(buffer, at)
        item = STRING if item == CHAR else item
        if index == 0 or _holds(item, kind):
            kind = item
        elif not _holds(kind, item):
            kind = MIXED
        at = after
    return at, kind


@helper
def _update_head(buffer: Bytes, at: int, end: int) -> int:
    """Where the table's name starts, if (function; `table; ...) is at `at`."""
    if at + 21 > end or _u8(buffer, at) != LIST or not 3 <= _u32(buffer, at + 2) <= _MOST_CALL_ITEMS:
        return MALFORMED
    if _u8(buffer, at + 6) == _SYMBOL_ATOM:
        after = _skip_symbol(buffer, at + 7, end)
    elif _u8(buffer, at + 6) == CHAR:
        after = at + 12 + _u32(buffer, at + 8)
    else:
        return MALFORMED
    return after + 1 if 0 <= after < end and _u8(buffer, after) == _SYMBOL_ATOM else MALFORMED


@helper
def _column_names(buffer: Bytes, at: int, end: int) -> tuple[int, int, int]:
    """For an update's data: where its names start, where its first column starts, and how many columns it has."""
    names_at, named = at, -1
    if 0 <= at <= end - 9 and _u8(buffer, at) in (TABLE, DICTIONARY):
        at += 2 if _u8(buffer, at) == TABLE else 0
        if _u8(buffer, at) not in (DICTIONARY, _SORTED_DICTIONARY) or _u8(buffer, at + 1) != SYMBOL:
            return 0, 0, 0
        names_at, named = at + 7, _u32(buffer, at + 3)
        at = _skip_symbols(buffer, names_at, end, named)
    if not 0 <= at <= end - 6 or _u8(buffer, at) != LIST:
        return 0, 0, 0
    count = _u32(buffer, at + 2)
    return names_at, at + 6, count if count <= MAX_COLUMNS and named in (-1, count) else 0


@helper
def _is_time_atom(cell: int) -> bool:
    """One time, followed by a vector of symbols, is the time of each: a batching tick.q inserts and logs it so."""
    return TIMESTAMP <= 256 - (cell & 255) <= TIME


@helper
def _columns(
    buffer: Bytes, at: int, end: int, count: int, cells: Cells, first_cell: int, kinds: Ints
) -> tuple[int, int]:
    """Notes where each column is, and its kind. Gives the end and the row count, which is -1 for a row of atoms."""
    rows, repeated = -1, 0
    for column in range(count):
        if at + 2 > end:
            return INCOMPLETE, 0
        tag = _u8(buffer, at)
        cells[np.uint64(first_cell + column)] = at << 8 | tag
        if tag > _ERROR:  # beside vectors, an atom stands for every row
            repeated += rows > 1
            if repeated > _MOST_REPEATED_ATOMS:
                return MALFORMED, 0
            at, kind = _skip_items(buffer, at + 1, end, 256 - tag, 1), 256 - tag
        elif column > 0 and rows < 0 and not (column == 1 and tag == SYMBOL and _is_time_atom(cells[first_cell])):
            after = skip(buffer, at, end)
            at, kind = after, _item_kind(buffer, at) if after >= 0 else MIXED
        elif tag > TIME or at + 6 > end or (rows >= 0 and _u32(buffer, at + 2) != rows):
            return MALFORMED, 0
        else:
            rows = _u32(buffer, at + 2)
            if tag == LIST:
                at, kind = _general_list(buffer, at + 6, end, rows)
            else:
                at, kind = _skip_items(buffer, at + 6, end, tag, rows), tag
        if at < 0:
            return at, 0
        kinds[np.uint64(column)] = kind
    return at, rows


@helper
def _run_that_begins_so(buffer: Bytes, at: int, end: int, runs: Ints, oldest: int, count: int) -> int:
    """The open run, if any, whose messages have the same function, table and column names as the one at `at`."""
    for run in range(count - 1, oldest - 1, -1):
        size = runs[run, END] - runs[run, START]
        if runs[run, IS_OPEN] and at + size <= end and _same_bytes(buffer, runs[run, START], at, size):
            return run
    return -1


@helper
def _takes(kinds: Ints, first_kind: int, count: int) -> bool:
    """Whether a run's kinds hold those of the latest message, which are at the start of `kinds`."""
    for column in range(count):
        held, new = kinds[np.uint64(first_kind + column)], kinds[np.uint64(column)]
        if held != new and not _holds(held, new):
            return False
    return True


@lazy_kernel
def _open_run(buffer: Bytes, at: int, end: int, runs: Ints, run: int) -> None:
    """Notes where the parts of a new run's first message are, and closes its table's earlier run."""
    table_at = _update_head(buffer, at, end)
    data_at = _skip_symbol(buffer, table_at, end)
    names_at, columns_at, count = _column_names(buffer, data_at, end)
    runs[run, START], runs[run, END], runs[run, COLUMNS] = at, columns_at, count
    runs[run, TABLE_AT], runs[run, TABLE_END], runs[run, NAMES_AT] = table_at, data_at - 1, names_at
    for earlier in range(run):
        if runs[earlier, IS_OPEN] and _same_bytes(buffer, runs[earlier, TABLE_AT], table_at, data_at - table_at):
            runs[earlier, IS_OPEN] = False
    runs[run, TOTAL_ROWS], runs[run, IS_OPEN] = 0, True


@helper
def _frame_end(buffer: Bytes, at: int) -> int:
    if at + 8 > len(buffer):
        return INCOMPLETE
    size = _u32(buffer, at + 4) + (_u8(buffer, at + 3) << 32)
    if _u8(buffer, at) != 1 or _u8(buffer, at + 1) > 2 or not 10 <= size <= MAX_MESSAGE_BYTES:
        return MALFORMED
    return at + size if at + size <= len(buffer) else INCOMPLETE


@lazy_kernel
def whole_frames(buffer: Bytes, most: int) -> int:
    """Where the first `most` IPC messages end, or as many as are whole."""
    at = 0
    for _ in range(most):
        prefetch(buffer, at + _BYTES_AHEAD)
        end = _frame_end(buffer, at)
        if end < 0:
            break
        at = end
    return at


@lazy_kernel
def scan(
    buffer: Bytes, framed: bool, starts: Ints, messages: Ints, runs: Ints, cells: Cells, kinds: Ints
) -> tuple[int, int, int, int]:
    """Reads as many messages as `starts` can note, with IPC headers if `framed`.

    Gives bytes, messages, runs and why it stopped.
    """
    at = seen = kept = run_count = oldest_open = cell_count = 0
    kind_count = MAX_COLUMNS
    while seen < len(starts) and kept < len(messages) and run_count < len(runs):
        if cell_count + MAX_COLUMNS > len(cells) or kind_count + MAX_COLUMNS > len(kinds):
            break
        prefetch(buffer, at + _BYTES_AHEAD)
        prefetch(buffer, at + _BYTES_AHEAD + 64)
        body, end = (at + 8, _frame_end(buffer, at)) if framed else (at, len(buffer))
        if end < 0:
            return at, seen, run_count, end
        if framed and _u8(buffer, at + 2) != 0:
            return at, seen, run_count, COMPRESSED

        after, columns_at, count, rows = MALFORMED, 0, 0, 0
        run = _run_that_begins_so(buffer, body, end, runs, oldest_open, run_count)
        if run >= 0:
            columns_at, count = body + runs[run, END] - runs[run, START], runs[run, COLUMNS]
        else:
            table_at = _update_head(buffer, body, end)
            if table_at >= 0:
                _, columns_at, count = _column_names(buffer, _skip_symbol(buffer, table_at, end), end)
        if count > 0:
            after, rows = _columns(buffer, columns_at, end, count, cells, cell_count, kinds)
            for _ in range(_u8(buffer, body + 2) - 3):  # the items after the data
                after = skip(buffer, after, end)

        if after < 0 or (framed and after != end):
            after = end if framed else skip(buffer, at, end)
            if after < 0:
                return at, seen, run_count, after
            if not framed and after == at + 6 and _u8(buffer, at) == LIST:  # zeros, as a power cut leaves
                return at, seen, run_count, MALFORMED
            runs[run_count, START], runs[run_count, END] = at, after
            runs[run_count, COLUMNS], runs[run_count, IS_OPEN] = 0, False
            run_count += 1
            oldest_open = run_count  # nothing later may be grouped ahead of, say, an end of day
        elif rows != 0:
            if run >= 0 and _takes(kinds, runs[run, KINDS], count):
                messages[runs[run, LAST], NEXT] = kept
            else:
                run = run_count
                _open_run(buffer, body, end, runs, run)
                runs[run, KINDS], runs[run, FIRST] = kind_count, kept
                for column in range(count):
                    kinds[kind_count + column] = kinds[column]
                run_count, kind_count = run_count + 1, kind_count + count
            runs[run, LAST] = kept
            runs[run, TOTAL_ROWS] += abs(rows)
            messages[kept, ROWS], messages[kept, CELLS], messages[kept, NEXT] = rows, cell_count, -1
            kept, cell_count = kept + 1, cell_count + count
        starts[seen] = at
        at, seen = after, seen + 1
    return at, seen, run_count, DONE


@helper
def _starts_with(buffer: Bytes, at: int, head: Bytes) -> bool:
    if at + len(head) > len(buffer) or _u64(buffer, at) != _u64(head, 0):
        return False
    size = len(head)
    while size > 0 and buffer[at + size - 1] == head[size - 1]:
        size -= 1
    return size == 0


@helper
def _is_serialised(buffer: Bytes, at: int) -> bool:
    """Whether the value at `at` is a whole IPC message's body, as in a column of bytes that `-8!` made."""
    start = at - _IPC_HEADER_BYTES
    return start >= 0 and _frame_end(buffer, start) == skip(buffer, at, len(buffer)) > 0


@helper
def _count_pairs(buffer: Bytes, at: int, words: int, even: np.uint16, odd: np.uint16) -> int:
    """Narrow types let this compile to vector instructions."""
    found = np.uint16(0)
    for index in range(words):
        word = np.uint16(_u16(buffer, at + 2 * index))
        found = np.uint16(found + ((word == even) | (word == odd)))
    return int(found)


@lazy_kernel
def first_torn(buffer: Bytes, end: int, starts: Ints, head: Bytes) -> int:
    """Where the first message starts inside which another does, with `head`; `end` if none before it has.

    Looking at every byte would be slow. Of the first three bytes of a function's name, two lie at an even offset, so
    such pairs are counted, a span at a time. Only a span with more of them than it has messages is searched.
    """
    name_at = 6 if head[6] == _SYMBOL_ATOM else min(12, len(head) - 3)
    even, odd = np.uint16(_u16(head, name_at)), np.uint16(_u16(head, name_at + 1))
    message = 0
    for span_at in range(0, end + 1, _SEARCHED_SPAN):
        first_word = (span_at + name_at) & ~1
        words = min(_SEARCHED_SPAN, len(buffer) - first_word) // 2
        pairs = _count_pairs(buffer, first_word, words, even, odd)
        before = message
        while message < len(starts):
            word_at = (starts[message] + name_at + 1) & ~1
            if word_at >= first_word + 2 * words:
                break
            word = _u16(buffer, word_at)
            pairs, message = pairs - ((word == even) | (word == odd)), message + 1
        for at in range(max(span_at - 2, 0), min(span_at + _SEARCHED_SPAN, end) if pairs > 0 else 0):
            if _starts_with(buffer, at, head) and not _is_serialised(buffer, at):
                holder = max(before - 2, 0)
                while holder + 1 < len(starts) and starts[holder + 1] <= at:
                    holder += 1
                if starts[holder] != at:
                    return int(starts[holder])
    return end


@helper
def _put_span(spans: Ints, index: int, offset: int, count: int, qtype: int) -> int:
    spans[OFFSET, index], spans[COUNT, index], spans[QTYPE, index] = offset, count, qtype
    return index + 1


@helper
def _put_atom(buffer: Bytes, spans: Ints, index: int, at: int, qtype: int, kind: int) -> int:
    # A blank char is an empty string, in a column of strings as in one of chars.
    return _put_span(spans, index, at, 0 if kind == STRING and _u8(buffer, at) == 32 else 1, qtype)


@helper
def _put_item(buffer: Bytes, spans: Ints, index: int, at: int, tag: int, kind: int) -> int:
    if kind == MIXED:
        return _put_span(spans, index, at, 1, LIST)
    if tag > _ERROR:
        return _put_atom(buffer, spans, index, at + 1, 256 - tag, kind)
    return _put_span(spans, index, at + 6, _u32(buffer, at + 2), kind - NESTED)


@lazy_kernel
def find_spans(buffer: Bytes, messages: Ints, cells: Cells, message: int, column: int, kind: int, spans: Ints) -> int:
    """Where a run keeps one column's values. A nested or mixed column gets one span a row. Gives the span count."""
    count = 0
    while message >= 0:
        cell, rows = cells[messages[message, CELLS] + column], messages[message, ROWS]
        at, tag = cell >> 8, cell & 255
        if rows < 0 or tag > _ERROR:
            for _ in range(abs(rows)):
                count = _put_item(buffer, spans, count, at, tag, kind)
        elif tag == LIST:
            at += 6
            for _ in range(rows):
                count = _put_item(buffer, spans, count, at, _u8(buffer, at), kind)
                at = skip(buffer, at, len(buffer))
        elif kind == STRING:
            for row in range(rows):
                count = _put_atom(buffer, spans, count, at + 6 + row, CHAR, kind)
        else:
            count = _put_span(spans, count, at + 6, rows, tag)
        message = messages[message, NEXT]
    return count


@lazy_kernel
def gather(buffer: Bytes, offsets: Ints, counts: Ints, width: int, out: Bytes) -> None:
    """Joins spans of fixed-width items."""
    filled = 0
    for span in range(len(offsets)):
        size = counts[span] * width
        if size == 8:  # a constant size compiles to one move
            _copy(out, filled, buffer, offsets[span], 8)
        elif size > 0:
            _copy(out, filled, buffer, offsets[span], size)
        filled += size


@lazy_kernel
def gather_fixed(buffer: Bytes, messages: Ints, cells: Cells, message: int, wanted: Cells, out: Bytes) -> bool:
    """Joins several columns of fixed-width items in one walk, since fetching each message costs more than copying.

    `wanted` has a row for each: its place in the message, its type, and where it starts in `out`. False if some
    message has one as another type, or as a general list.
    """
    done = 0
    while message >= 0:
        first_cell, rows = messages[np.uint32(message), CELLS], messages[np.uint32(message), ROWS]
        for place in range(len(wanted)):
            cell, qtype = cells[np.uint64(first_cell + wanted[place, 0])], wanted[place, 1]
            at, tag, width = cell >> 8, cell & 255, _WIDTHS[np.uint64(qtype)]
            if tag == qtype and rows > 0:
                at += 6
            elif tag == 256 - qtype and abs(rows) == 1:
                at += 1
            else:
                return False
            size, to = abs(rows) * width, wanted[place, 2] + done * width
            if size == 8:  # a constant size compiles to one move
                _copy(out, to, buffer, at, 8)
            else:
                _copy(out, to, buffer, at, size)
        done, message = done + abs(rows), messages[np.uint32(message), NEXT]
    return True


@helper
def _symbol_key(buffer: Bytes, at: int) -> tuple[int, int]:
    """A symbol's size and key. Under eight bytes it is its own key; a longer one gets a negative hash."""
    if at + 8 <= len(buffer):
        word = _u64(buffer, at)
        zeros = _zero_bytes(word)
        if zeros:
            size = _trailing_zeros(zeros) >> 3
            return size, word & ((1 << 8 * size) - 1)
    size = _skip_symbol(buffer, at, len(buffer)) - at - 1
    key = 0
    if size < 8:
        for index in range(size):
            key |= _u8(buffer, at + index) << 8 * index
        return size, key
    for index in range(0, size, 8):
        key = (key ^ (key >> 29) ^ _u64(buffer, at + min(index, size - 8))) * 0x2545F4914F6CDD1D
    return size, key | (-1 << 63)


@lazy_kernel
def intern(buffer: Bytes, offsets: Ints, counts: Ints, slots: NDArray[np.int64], codes: Ints, words: Ints) -> int:
    """Numbers the distinct symbols in these spans, and notes where each is in `words`. Gives how many; -1 if too many.

    `slots` is a zeroed hash table of (key, code + 1), a power of two long and at least twice as long as `words`.
    """
    mask = len(slots) - 1
    shift = np.uint64(64 - _trailing_zeros(np.uint64(len(slots))))
    filled = distinct = 0
    for span in range(len(offsets)):
        at: Any = np.int64(offsets[span])
        prefetch(buffer, at + _BYTES_AHEAD)
        for _ in range(counts[span]):
            size, key = _symbol_key(buffer, at)
            slot = np.int64((np.uint64(key) * _MIX) >> shift)
            while slots[slot, 1] != 0:
                if slots[slot, 0] == key and (
                    key >= 0 or _same_bytes(buffer, words[OFFSET, slots[slot, 1] - 1], at, size + 1)
                ):
                    break
                slot = (slot + 1) & mask
            if slots[slot, 1] == 0:
                if distinct == words.shape[1]:
                    return -1
                words[OFFSET, distinct], words[COUNT, distinct] = at, size
                distinct += 1
                slots[slot, 0], slots[slot, 1] = key, distinct
            codes[filled] = slots[slot, 1] - 1
            filled, at = filled + 1, at + size + 1
    return distinct


@lazy_kernel
def inflate(stream: Bytes, out: Bytes, recent: Ints) -> bool:
    """Undoes kdb+'s IPC compression, filling `out`. `recent` is 256 scratch slots. False if the stream is damaged."""
    recent[:] = 0
    read = written = indexed = 0
    flags = 1  # a marker bit above the flags shows when they have run out
    while written < len(out):
        if flags == 1 and read < len(stream):
            flags, read = _u8(stream, read) | 256, read + 1
        is_copy, flags = flags & 1, flags >> 1
        if read + 1 + is_copy > len(stream):
            return False
        if is_copy:
            origin, size = recent[_u8(stream, read)], _u8(stream, read + 1) + 2
            if origin >= written or written + size > len(out):
                return False
            for index in range(size):  # one at a time, since the two ranges can overlap
                out[np.uint64(written + index)] = _u8(out, origin + index)
        else:
            out[np.uint64(written)], size = _u8(stream, read), 1
        while indexed < written + is_copy:
            recent[np.uint64(_u8(out, indexed) ^ _u8(out, indexed + 1))] = indexed
            indexed += 1
        read, written = read + 1 + is_copy, written + size
        if is_copy:
            indexed = written
    return True


@lazy_kernel
def expand(buffer: Bytes, out: Bytes, recent: Ints) -> tuple[int, int]:
    """Copies IPC messages into `out`, uncompressed, until one is damaged or too large. Gives bytes in and out."""
    at = filled = 0
    while True:
        end = _frame_end(buffer, at)
        if end < 0 or _u8(buffer, at + 2) > 1 or (_u8(buffer, at + 2) == 1 and end < at + 12):
            return at, filled
        size = _u32(buffer, at + 8) if _u8(buffer, at + 2) else end - at
        if size < 10 or filled + size > len(out):
            return at, filled
        if _u8(buffer, at + 2) == 0:
            _copy(out, filled, buffer, at, size)
        elif inflate(buffer[at + 12 : end], out[filled + 8 : filled + size], recent):
            out[filled], out[filled + 1], out[filled + 2], out[filled + 3] = 1, _u8(buffer, at + 1), 0, 0
            _copy(out, filled + 4, buffer, at + 8, 4)
        else:
            return at, filled
        at, filled = end, filled + size
