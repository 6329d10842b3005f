import csv
import json

import pyarrow.parquet as pq
import pytest

from lake import split_nanoseconds
from lake.files import FORMATS, DatedFiles
from tests.support.lake_rows import DAY, every_type, ticks


def export(folder, file_format, *batches):
    files = DatedFiles(folder, file_format)
    assert files.write("trade", DAY, batches).rows == sum(map(len, batches))
    return folder / "trade" / f"2024-03-01.{file_format}"


def csv_rows(path):
    with path.open(newline="", encoding="utf-8") as file:
        return list(csv.DictReader(file))


def test_parquet_has_the_lakes_columns(tmp_path):
    path = export(tmp_path, "parquet", every_type())
    assert pq.read_table(path).to_pylist() == split_nanoseconds(every_type()).to_pylist()


def test_text_formats_lose_nothing(tmp_path):
    lines = export(tmp_path, "jsonl", every_type()).read_text(encoding="utf-8").splitlines()
    objects, cells = [json.loads(line) for line in lines], csv_rows(export(tmp_path, "csv", every_type()))
    expected = {
        "seen": ["1969-12-31T23:59:59.999999Z", "2199-12-31T23:59:59.999999Z", None, "1970-01-01T00:00:00.000000Z"],
        "seen_ns": [-1, 7_258_118_399_999_999_999, None, 1],
        "long": [2**63 - 1, 1 - 2**63, None, 0],
        "float": ["Infinity", "-Infinity", None, 0.1],
        "text": ['a,"b"\n', "", None, "é"],
        "venue": ["", "N", None, "N"],
        "raw": ["AP8=", "", None, "YQ=="],
        "date": ["2024-03-01"] * 4,
    }
    for name, values in expected.items():
        assert [row[name] for row in objects] == values
        assert [row[name] for row in cells] == ["" if value is None else str(value) for value in values]
    levels = [[1.5, None, "Infinity"], [], None, [2.0]]
    assert [row["levels"] for row in objects] == [json.loads(row["levels"] or "null") for row in cells] == levels


def test_a_csv_cell_is_never_a_formula_but_market_codes_are_kept(tmp_path):
    formulas, codes = ["=1+1", "@SUM(A1)", "-2+3+cmd|' /C calc'!A0", "\t=A1"], ["@F", "+", "-", "EUR="]
    rows = csv_rows(export(tmp_path, "csv", ticks(0, 8, **{"=A1": formulas + codes})))
    assert [row["'=A1"] for row in rows] == ["'" + text for text in formulas] + codes


def test_a_column_added_late_in_the_day_is_in_the_header(tmp_path):
    rows = csv_rows(export(tmp_path, "csv", ticks(0, 2), ticks(2, 3, venue=["N"])))
    assert [(row["_seq"], row["venue"]) for row in rows] == [("0", ""), ("1", ""), ("2", "N")]


@pytest.mark.parametrize("file_format", FORMATS)
def test_a_file_is_replaced_only_on_request_and_only_by_a_whole_one(tmp_path, file_format):
    def failing():
        yield ticks(0, 9)
        raise OSError("unreadable")

    path, files = export(tmp_path, file_format, ticks(0, 4)), DatedFiles(tmp_path, file_format)
    content = path.read_bytes()
    assert files.write("trade", DAY, [ticks(0, 4)]).outcome == "same"
    assert files.write("trade", DAY, [ticks(0, 5)]).outcome == "different"
    with pytest.raises(OSError, match="unreadable"):
        files.write("trade", DAY, failing(), replace=True)
    assert list(path.parent.iterdir()) == [path] and path.read_bytes() == content
    assert files.write("trade", DAY, [ticks(0, 0)], replace=True).outcome == "written"
    assert path.read_bytes() != content
