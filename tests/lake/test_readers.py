"""Other engines read what we write, and skip no file that they should not."""

import datetime as dt

import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from deltalake import DeltaTable

from lake import Lake, split_nanoseconds
from tests.support.lake_rows import DAY, every_type, plain, ticks


@pytest.fixture(params=["appended", "sealed", "exported"])
def table(request, tmp_path):
    table, rows = Lake(tmp_path).ticks("trade", "UTC"), every_type()
    if request.param == "exported":
        table.commit_date(table.date_writer().write(DAY, [rows[:1], rows[1:]]), 4, 0)
    else:
        table.append(DAY, [rows[:2]], 2, 1)
        table.append(DAY, [rows[2:]], 4, 1)
    if request.param == "sealed":
        table.seal(DAY)
    return table


def test_every_type_comes_back(table):
    expected = split_nanoseconds(every_type()).to_pylist()
    assert table.schema() == every_type().schema
    assert split_nanoseconds(pa.Table.from_batches(table.read(DAY))).to_pylist() == expected
    assert pl.read_delta(table.uri).sort("_seq").to_dicts() == expected
    assert sorted(pa.table(DeltaTable(table.uri).scan()).to_pylist(), key=lambda row: row["_seq"]) == expected
    assert DeltaTable(table.uri).protocol()[:2] == (1, 2)


def test_statistics_hide_no_row(table):
    for row in split_nanoseconds(every_type()).to_pylist():
        for name in ("time", "time_ns", "seen", "sym", "_seq", "price", "long"):
            matches = pl.col(name).is_null() if row[name] is None else pl.col(name) == row[name]
            assert pl.scan_delta(table.uri).filter(matches).collect()["_seq"].to_list() == [row["_seq"]]
        instant = row["time"].astimezone(dt.UTC).isoformat()
        assert pa.table(DeltaTable(table.uri).scan(["_seq"], f"time = '{instant}'"))[0].to_pylist() == [row["_seq"]]


def test_a_wide_table_keeps_the_bounds_of_its_last_column(tmp_path):
    table = Lake(tmp_path).ticks("quote", "UTC")
    table.append(DAY, [ticks(3, 5, **{f"c{number}": [1, 2] for number in range(40)})], 5, 1)
    assert pa.table(DeltaTable(table.uri).get_add_actions(flatten=True))["max._seq"].to_pylist() == [4]


def test_a_commit_holds_only_its_own_symbols(tmp_path):
    everything = pa.array([f"S{number}" for number in range(50_000)])
    rows = ticks(0, 2, sym=pa.DictionaryArray.from_arrays(pa.array([7, 9], pa.int32()), everything))
    table = Lake(tmp_path).ticks("trade", "UTC")
    table.append(DAY, [rows], 2, 1)
    (path,) = DeltaTable(table.uri).file_uris()
    assert pq.read_table(path, read_dictionary=["sym"])["sym"].chunk(0).dictionary.to_pylist() == ["S7", "S9"]
    assert plain(table.read(DAY)) == plain([rows])
