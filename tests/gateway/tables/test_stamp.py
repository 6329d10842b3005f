import datetime as dt
import json
from collections import Counter
from zoneinfo import ZoneInfo

import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.config import TableSettings
from gateway.errors import ConfigError
from gateway.tables.raw_batches import Unreadable
from gateway.tables.stamp import WITHHELD, Stamper
from lake import split_nanoseconds

DATE = dt.date(2024, 11, 3)  # clocks go back in New York
HOUR_NS = 3600 * 10**9


def stamper(zone="UTC", stored=None, tally=None, **selection):
    return Stamper("t", zone, TableSettings(**selection), stored, Counter() if tally is None else tally)


@given(
    st.sampled_from(["America/New_York", "Australia/Lord_Howe", "Asia/Kathmandu", "Europe/London"]),
    st.sampled_from([DATE, dt.date(2024, 3, 10), dt.date(2024, 3, 31), dt.date(2024, 10, 6), dt.date(2050, 7, 1)]),
    st.lists(st.none() | st.integers(-HOUR_NS, 26 * HOUR_NS) | st.integers(0, 9000 * HOUR_NS), min_size=1, max_size=8),
)
def test_times_of_day_agree_with_zoneinfo_to_the_nanosecond(zone, date, times_ns):
    def expected(time_ns):
        local = dt.datetime.combine(date, dt.time(), ZoneInfo(zone)) + dt.timedelta(seconds=time_ns // 10**9)
        return int(local.timestamp()) * 10**9 + time_ns % 10**9

    times_ns.sort(key=lambda time_ns: time_ns or 0)  # so that none is in the second pass of a repeated hour
    ticks = stamper(zone).stamp(pa.record_batch({"time": pa.array(times_ns, pa.duration("ns"))}), date, 0)
    assert ticks["time"].cast(pa.int64()).to_pylist() == [None if t is None else expected(t) for t in times_ns]


def test_a_repeated_hour_takes_the_earlier_offset_and_is_counted():
    tally = Counter()
    times = pa.array([HOUR_NS // 2, 3 * HOUR_NS // 2, None, 5 * HOUR_NS // 2], pa.duration("ns"))
    ticks = stamper("America/New_York", tally=tally).stamp(pa.record_batch({"time": times}), DATE, 0)
    assert [time and f"{time:%H:%M}" for time in ticks["time"].to_pylist()] == ["04:30", "05:30", None, "07:30"]
    assert tally == {"repeated_local_time": 1}


def test_a_time_past_what_nanoseconds_can_hold_is_null_and_counted():
    tally = Counter()
    times = pa.array([2**63 - 2, 0], pa.duration("ns"))
    assert stamper(tally=tally).stamp(pa.record_batch({"time": times}), DATE, 0)["time"].null_count == 1
    assert tally == {"temporal_infinity": 1}


def test_names_that_clash_with_ours_or_each_other_are_kept_and_stable_after_a_restart():
    stamp = pa.array([1], pa.timestamp("ns"))
    names = ["time_ns", "time", "date", "_seq", "_table", "px", "PX", "lag"]
    raw = pa.RecordBatch.from_arrays([[7], stamp, [1], [2], [3], [4], [5], pa.array([6], pa.duration("ns"))], names)
    first = stamper().stamp(raw, DATE, 0)
    assert split_nanoseconds(first).schema.names == [
        "time_ns_", "time", "time_ns", "date_", "_seq_", "_table_", "px", "PX_", "lag", "date", "_seq",
    ]  # fmt: skip
    assert first["lag"].type == pa.int64() and stamper(stored=first.schema).stamp(raw, DATE, 0).equals(first)


@pytest.mark.parametrize(
    ("stored", "given", "kept"),
    [
        (pa.int64(), pa.array([1, None], pa.int32()), [1, None]),
        (pa.int32(), pa.array([1, 2**31, -5]), [1, -5]),
        (pa.int64(), pa.array([2.0, 2.5, float("inf"), 2.0**63, None]), [2, None]),
        (pa.float64(), pa.array([2**53, 2**53 + 1, 2**63 - 1]), [2.0**53]),
        (pa.float32(), pa.array([0.5, 0.1]), [0.5]),
        (pa.float64(), pa.array(["1", None]), [None]),
        (pa.string(), pa.array([[]], pa.list_(pa.null())), [""]),
        (pa.list_(pa.int32()), pa.array([[1], [2**40], []]), [[1], []]),
        (pa.list_(pa.float32()), pa.array([[0.5], [0.1]]), [[0.5]]),
    ],
)
def test_values_convert_only_without_loss_and_the_rest_are_rejected_by_row(stored, given, kept):
    table = stamper(stored=pa.schema([("x", stored)]))
    ticks = table.stamp(pa.record_batch({"x": given}), DATE, 10)
    assert ticks["x"].to_pylist() == kept and ticks["x"].type == stored
    assert sorted(ticks["_seq"].to_pylist() + [r.seq for r in table.rejects]) == list(range(10, 10 + len(given)))


def test_a_column_left_out_reaches_no_reject():
    table = stamper(columns=["sym"])
    table.stamp(Unreadable("ragged", json.dumps({"sym": ["A"], "trader": "ann"}), 1), DATE, 0)
    table.stamp(Unreadable("ragged", json.dumps([["A"], "ann"]), 1), DATE, 1)
    assert [reject.content for reject in table.rejects] == ['{"sym":["A"]}', WITHHELD]


def test_a_misspelt_selection_is_refused():
    with pytest.raises(ConfigError, match=r"no column 'prize'; there are sym, price"):
        list(stamper(columns=["sym", "prize"]).stamp_all([pa.record_batch({"sym": ["A"], "price": [1.0]})], DATE))


def test_columns_are_renamed_and_given_their_own_zones():
    raw = pa.record_batch(
        {
            "time": pa.array([2 * HOUR_NS], pa.duration("ns")),
            "ric": ["A"],
            "sent": pa.array([dt.datetime(2024, 3, 5, 9)], pa.timestamp("ns")),
            "px": [1.5],
        }
    )
    settings = {
        "rename": {"time": "ts", "px": "price", "ric": "px"},
        "timezones": {"sent": "Asia/Tokyo", "time": "UTC"},
        "sym": "ric",
        "symbols": ["A"],
    }
    (ticks,) = stamper("America/New_York", **settings).stamp_all([raw], dt.date(2024, 3, 5))
    assert ticks.drop_columns(["date", "_seq"]).to_pylist() == [
        {
            "ts": dt.datetime(2024, 3, 6, 2, tzinfo=dt.UTC),  # 21:00 on New York's 5 March
            "px": "A",
            "sent": dt.datetime(2024, 3, 5, 0, tzinfo=dt.UTC),
            "price": 1.5,
        }
    ]
    assert stamper("America/New_York", ticks.schema, **settings).stamp(raw, dt.date(2024, 3, 5), 0).equals(ticks)


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"rename": {"prize": "px"}}, "rename: there is no column 'prize'"),
        ({"rename": {"price": "Sym"}}, "rename: there is a column 'Sym' already"),
        ({"timezones": {"sent": "UTC"}}, "timezones: there is no column 'sent'"),
    ],
)
def test_a_rename_or_zone_that_cannot_apply_is_refused(settings, message):
    with pytest.raises(ConfigError, match=message):
        list(stamper(**settings).stamp_all([pa.record_batch({"sym": ["A"], "price": [1.0]})], DATE))


def test_keep_is_whole_days_and_names_and_zones_are_checked():
    assert TableSettings(keep="90d").keep_days == 90
    wrong = [{"keep": "36h"}, {"keep": 90}, {"keep": "0"}, {"name": "../x"}, {"timezones": {"a": "Mars"}}]
    for settings in [*wrong, {"rename": {"a": "date"}}, {"rename": {"a": "x", "b": "X"}}]:
        with pytest.raises(ValueError, match=next(iter(settings))):
            TableSettings(**settings)


@pytest.mark.parametrize("name", ["day", "date"])
def test_the_date_column_dates_times_of_day_whatever_its_name(name):
    times = pa.array([23 * HOUR_NS, 23 * HOUR_NS], pa.duration("ns"))
    raw = pa.record_batch({"time": times, name: [dt.date(2024, 11, 2), None]})
    ticks = stamper(date_column=name).stamp(raw, DATE, 0)
    assert [f"{time:%d %H}" for time in ticks["time"].to_pylist()] == ["02 23", "03 23"]


def test_only_a_partitions_own_date_column_may_be_absent_from_its_rows():
    raw = pa.record_batch({"time": pa.array([0], pa.duration("ns"))})
    assert stamper(date_column="date").stamp(raw, DATE, 0)["time"][0].as_py().date() == DATE
    with pytest.raises(ConfigError, match="no column 'day'"):
        stamper(date_column="day").stamp(raw, DATE, 0)
