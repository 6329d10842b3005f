import base64
import datetime as dt
import math

import pyarrow as pa
from hypothesis import given, settings
from hypothesis import strategies as st

from gateway.sinks.kinesis.records import json_lines
from tests.support.aws import rows_of

NANOSECONDS = pa.timestamp("ns", "UTC")
EPOCH = dt.datetime(1970, 1, 1)


def written(batch):
    lines = json_lines("t", batch)
    assert len(lines.offsets) == len(batch) + 1
    return [rows_of(bytes(lines.text[a:b]))[0] for a, b in zip(lines.offsets, lines.offsets[1:], strict=False)]


def test_a_tick_is_one_compact_line():
    tick = pa.record_batch(
        {
            "time": pa.array([1_420_641_000_000_000_789], NANOSECONDS),
            "sym": pa.array(["AAPL"]).dictionary_encode(),
            "price": [107.0],
            "yield": pa.array([0.1], pa.float32()),
            "date": [dt.date(2015, 1, 7)],
            "_seq": [2**53 + 1],
        }
    )
    assert bytes(json_lines("trade", tick).text) == (
        b'{"time":"2015-01-07T14:30:00.000000Z","time_ns":1420641000000000789,"sym":"AAPL","price":107.0,"yield":0.1,'
        b'"date":"2015-01-07","_seq":9007199254740993,"_table":"trade"}\n'
    )


def test_text_that_looks_like_a_wrapped_float_stays_text():
    texts = ['{"":"1.5"}', '{"":"Infinity"}', "{", '\\"', "a\nb\r\u2028\x00"]
    rows = written(pa.record_batch({"*": texts, "^.*$": texts, "ask": [math.inf, -math.inf, 1e300, None, math.nan]}))
    assert [row["*"] for row in rows] == [row["^.*$"] for row in rows] == texts
    assert [row["ask"] for row in rows] == ["Infinity", "-Infinity", 1e300, None, None]


def test_a_date_beyond_any_calendar_does_not_stop_the_batch():
    rows = written(pa.record_batch({"expiry": pa.array([2**31 - 2, 0], pa.date32())}))
    assert str(2**31 - 2) in rows[0]["expiry"]
    assert rows[1]["expiry"] == "1970-01-01"


def float_as_json(value):
    return {math.inf: "Infinity", -math.inf: "-Infinity"}.get(value, value)


def time_as_json(ns):
    return (EPOCH + dt.timedelta(microseconds=ns // 1000)).isoformat(timespec="microseconds") + "Z"


INT64 = st.integers(-(2**63) + 1000, 2**63 - 1)
LEAVES = [
    (pa.bool_(), st.booleans(), bool),
    (pa.int64(), INT64, int),
    (pa.float64(), st.floats(allow_nan=False) | st.just(math.inf), float_as_json),
    (pa.string(), st.text(), str),
    (pa.binary(), st.binary(), lambda value: base64.b64encode(value).decode()),
    (pa.date32(), st.dates(), dt.date.isoformat),
    (NANOSECONDS, INT64, time_as_json),
    (pa.null(), st.none(), None),
]


def on_leaves(convert, value):
    if isinstance(value, list):
        return [on_leaves(convert, item) for item in value]
    return None if value is None else convert(value)


@settings(max_examples=300)
@given(st.sampled_from(LEAVES), st.integers(0, 2), st.data())
def test_every_type_at_every_depth_reads_back(leaf, depth, data):
    kind, values, as_json = leaf
    for _ in range(depth):
        kind, values = pa.list_(kind), st.lists(st.none() | values, max_size=3)
    column = data.draw(st.lists(st.none() | values, min_size=2, max_size=6))
    rows = written(pa.record_batch({"c": pa.array(column, kind)}).slice(1))
    assert [row["c"] for row in rows] == on_leaves(as_json, column[1:])
    if leaf[0] == NANOSECONDS:
        assert [row["c_ns"] for row in rows] == column[1:]
