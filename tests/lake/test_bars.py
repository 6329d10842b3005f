import polars as pl
import pyarrow as pa
import pytest
from deltalake import DeltaTable
from hypothesis import given, settings
from hypothesis import strategies as st

from lake import Lake, LakeError
from tests.support.lake_rows import DAY, MINUTE_NS, NEXT_DAY, OPEN_NS, bars, commits, ticks


def open_bars(folder, window="1m", key=("sym", "start")):
    return Lake(folder).bars("trade_1m", {"window": window}, key, "UTC")


def stored(folder):
    rows = pl.read_delta(str(folder / "trade_1m"))
    return sorted(rows.select("sym", (pl.col("start_ns") - OPEN_NS) // MINUTE_NS, "close", "trades").rows())


def changes(folder, version):
    feed = pl.DataFrame(pa.table(DeltaTable(folder / "trade_1m").load_cdf(version)))
    return sorted(feed.select("_change_type", "sym", "close").rows())


def test_new_bars_are_a_plain_append_and_a_repeat_is_nothing(tmp_path):
    table = open_bars(tmp_path)
    table.upsert(bars(("A", 1, 1.0, 1), ("B", 1, None, 0), ("C", 1, float("nan"), 1)))
    table.upsert(bars(("A", 2, 2.0, 1), ("A", 0, 3.0, 1)))
    log = commits(tmp_path / "trade_1m")
    assert {kind for commit in log[1:] for action in commit for kind in action} == {"commitInfo", "add"}
    for again in (table, open_bars(tmp_path)):
        again.upsert(bars(("A", 1, 1.0, 1), ("B", 1, None, 0), ("C", 1, float("nan"), 1)))
    assert commits(tmp_path / "trade_1m") == log


def test_a_revision_reaches_the_change_feed_alone(tmp_path):
    table = open_bars(tmp_path)
    table.upsert(bars(("A", 0, 1.0, 1), ("B", 0, 2.0, 1)))
    table.upsert(bars(("A", 0, 1.5, 2), ("A", 1, 3.0, 1)))
    assert changes(tmp_path, 1)[:2] == [("insert", "A", 1.0), ("insert", "A", 3.0)]
    assert changes(tmp_path, 2) == [("insert", "A", 3.0), ("update_postimage", "A", 1.5), ("update_preimage", "A", 1.0)]
    table.compact(DAY)
    table.compact(DAY)
    assert len(commits(tmp_path / "trade_1m")) == 4
    assert len(changes(tmp_path, 2)) == 3
    assert len(DeltaTable(tmp_path / "trade_1m").file_uris()) == 1


BAR = st.tuples(st.sampled_from(["A", "it's", ""]), st.integers(0, 3), st.sampled_from([1.0, 2.0]), st.integers(1, 3))


@settings(max_examples=12)
@given(st.lists(st.tuples(st.booleans(), st.lists(BAR, min_size=1, max_size=6)), min_size=2, max_size=5))
def test_two_writers_upserts_agree_with_a_dictionary(tmp_path_factory, upserts):
    folder, expected = tmp_path_factory.mktemp("lake"), {}
    writers = open_bars(folder), open_bars(folder)
    for writer, rows in upserts:
        writers[writer].upsert(bars(*rows))
        for row in rows:
            if row[3] >= expected.get(row[:2], row)[3]:
                expected[row[:2]] = row
    assert stored(folder) == sorted(expected.values())


def test_open_bars_stay_out_and_dates_stay_apart(tmp_path):
    table = open_bars(tmp_path)
    both = pa.concat_tables([bars(("A", 0, 1.0, 1), ("B", 0, 2.0, 1)), bars(("A", 1440, 3.0, 1), date=NEXT_DAY)])
    table.upsert(both.append_column("final", [[True, False, True]]))
    assert table.read(DAY)["close"].to_pylist() == [1.0]
    assert table.read(NEXT_DAY, "A").column_names == both.column_names
    assert len(table.read(NEXT_DAY, "B")) == 0


def test_activity_bars_are_keyed_by_their_number(tmp_path):
    table = open_bars(tmp_path, key=("date", "sym", "bar"))
    table.upsert(bars(("A", 0, 1.0, 1), ("A", 0, 2.0, 1)).append_column("bar", [[0, 1]]))
    table.upsert(bars(("A", 5, 2.5, 2)).append_column("bar", [[1]]))
    assert stored(tmp_path) == [("A", 0, 1.0, 1), ("A", 5, 2.5, 2)]


def test_replacing_a_date(tmp_path):
    table = open_bars(tmp_path)
    table.upsert(bars(("A", 1440, 9.0, 1), date=NEXT_DAY))
    first = bars(("same", 0, 1.0, 1), ("less", 0, 2.0, 5), ("gone", 0, 3.0, 1), ("kept", 0, 4.0, 1))
    assert len(table.replace_date(DAY, first)) == 4
    second = bars(("same", 0, 1.0, 1), ("less", 0, 2.5, 4), ("new", 0, 5.0, 1), ("open", 0, 6.0, 1))
    keep = bars(("kept", 0, 0.0, 0), ("open", 0, 0.0, 0)).select(["sym", "start"])
    assert table.replace_date(DAY, second, keep)["sym"].to_pylist() == ["new", "less"]
    assert len(table.replace_date(DAY, second, keep)) == 0
    assert len(commits(tmp_path / "trade_1m")) == 4
    assert changes(tmp_path, 3) == [
        ("delete", "gone", 3.0),
        ("insert", "new", 5.0),
        ("update_postimage", "less", 2.5),
        ("update_preimage", "less", 2.0),
    ]
    assert table.read(DAY)["sym"].to_pylist() == ["kept", "less", "new", "same"]
    table.replace_date(DAY, second[:0])
    assert stored(tmp_path) == [("A", 1440, 9.0, 1)]


def test_a_table_keeps_its_settings_and_its_kind(tmp_path):
    open_bars(tmp_path).upsert(bars(("A", 0, 1.0, 1)))
    with pytest.raises(LakeError, match="window is '1m', not '5m'"):
        open_bars(tmp_path, "5m").check()
    with pytest.raises(LakeError, match="holds bars, not ticks"):
        Lake(tmp_path).ticks("trade_1m", "UTC").append(DAY, [ticks(0, 1)], 1, 1)
