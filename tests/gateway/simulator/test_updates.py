import datetime as dt
import uuid

import numpy as np
import pyarrow as pa
import pykx as kx
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.errors import TickgateError
from gateway.simulator.columns import back_to_back
from gateway.simulator.compression import compress_messages
from gateway.simulator.updates import Update, interleave
from tests.support.q_client import deserialize_body
from tests.support.tickerplant import trades

GUID = uuid.UUID("8c680a01-5a49-5aab-5a65-d4bfddb6a661")


def serialized(value):
    return kx.serialize(kx.toq(value), mode=3).copy()


def column_bytes(array):
    call = b"\0\0\3\0\0\0\xf5upd\0\xf5t\0\0\0\1\0\0\0"
    [message] = Update.from_batch("t", pa.record_batch({"c": array})).log_messages().to_pylist()
    assert message.startswith(call)
    return message[len(call) :]


@pytest.mark.parametrize(
    ("array", "same_in_pykx"),
    [
        (pa.array([True, False]), np.array([True, False])),
        (pa.array([1, 255], pa.uint8()), np.array([1, 255], np.uint8)),
        (pa.array([1, None], pa.int16()), np.array([1, -(2**15)], np.int16)),
        (pa.array([1, None], pa.int32()), np.array([1, -(2**31)], np.int32)),
        (pa.array([9, 1, None])[1:], np.array([1, -(2**63)])),
        (pa.array([1.5, None], pa.float32()), np.array([1.5, np.nan], np.float32)),
        (pa.array([1.5, None]), np.array([1.5, np.nan])),
        (pa.array(["x", "平安", None, "x"]).dictionary_encode()[1:], np.array(["平安", "", "x"])),
        (pa.array(["skip", "ab", None, "cde"])[1:], [b"ab", b"", b"cde"]),
        (pa.array([b"B", None], pa.binary(1)), b"B "),
        (pa.array([1_700_000_000_123_456_789], pa.timestamp("ns")), np.array([1_700_000_000_123_456_789], "M8[ns]")),
        (pa.array([dt.date(1999, 12, 31)]), np.array(["1999-12-31"], "M8[D]")),
        (pa.array([5, 7], pa.duration("us")), np.array([5000, 7000], "m8[ns]")),
        (pa.array([5, 7], pa.time32("ms")), np.array([5, 7], "m8[ms]")),
        (pa.array([[9], [1, 2], None, [3]])[1:], [np.array([1, 2]), np.array([], np.int64), np.array([3])]),
    ],
    ids=lambda value: str(getattr(value, "type", "")),
)
def test_columns_are_the_bytes_that_pykx_writes(array, same_in_pykx):
    assert column_bytes(array) == serialized(same_in_pykx)[8:]


def test_guids_reach_pykx():
    column = column_bytes(pa.array([GUID.bytes, None], pa.binary(16)))
    assert deserialize_body(column).py() == [GUID, uuid.UUID(int=0)]


@pytest.mark.parametrize("array", [pa.array([{"a": 1}]), pa.array(["a\0b"]).dictionary_encode()])
def test_what_kdb_cannot_hold_is_refused_by_name(array):
    with pytest.raises(TickgateError, match="column 'c' of t"):
        column_bytes(array)


@given(st.integers(1, 30), st.integers(1, 12), st.none() | st.frozensets(st.sampled_from(["AAA", "BBB", "ZZZ"])))
def test_subscribers_get_each_message_as_a_table_of_their_symbols(rows, rows_per_message, symbols):
    messages = Update.from_batch("trade", trades(0, rows), rows_per_message).select(symbols)
    received = [kx.deserialize(m).py() for m in messages.wire_messages().to_pylist()] if messages.num_messages else []
    wanted = [
        [
            n + 1
            for n in range(start, min(start + rows_per_message, rows))
            if symbols is None or "ABC"[n % 3] * 3 in symbols
        ]
        for start in range(0, rows, rows_per_message)
    ]
    assert [(f, t, table["size"]) for f, t, table in received] == [("upd", "trade", sizes) for sizes in wanted if sizes]


def test_one_row_is_logged_as_atoms_and_more_as_columns():
    batch = trades(0, 2, start_ns=0, step_ns=1000).append_column("note", pa.array(["ab", "cd"]))
    times = [dt.timedelta(0), dt.timedelta(microseconds=1)]

    def logged(rows):
        return [deserialize_body(m).py()[2] for m in Update.from_batch("t", batch, rows).log_messages().to_pylist()]

    assert logged(1) == [[times[0], "AAA", 100.0, 1, b"ab"], [times[1], "BBB", 101.75, 2, b"cd"]]
    assert logged(2) == [[times, ["AAA", "BBB"], [100.0, 101.75], [1, 2], [b"ab", b"cd"]]]


def test_tables_are_spread_evenly_and_keep_their_order():
    parts = [pa.array(list(map(str.encode, letters)), pa.large_binary()) for letters in ("abcd", "XY")]
    assert bytes(back_to_back(interleave(parts))) == b"aXbcYd"


@given(st.lists(st.tuples(st.binary(min_size=1, max_size=9), st.integers(1, 400)), min_size=1, max_size=20))
def test_pykx_inflates_what_we_compress(runs):
    text = b"".join(run * count for run, count in runs) + b"end" * 700
    message = np.frombuffer(serialized(text), np.uint8)
    compressed = compress_messages(message, np.array([0, len(message)])).tobytes()
    assert compressed[2] == 1
    assert int.from_bytes(compressed[4:8], "little") == len(compressed) < len(message) / 2
    assert kx.deserialize(compressed).py() == text


@pytest.mark.parametrize("text", [b"a" * 1900, np.random.default_rng(0).bytes(5000)], ids=["small", "noise"])
def test_messages_that_kdb_would_not_compress_are_left_alone(text):
    message = np.frombuffer(serialized(text), np.uint8)
    assert compress_messages(message, np.array([0, len(message)])).tobytes() == message.tobytes()
