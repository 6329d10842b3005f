"""Places where a lake must not be made."""

import pytest

from lake import Lake, LakeError
from lake.files import DatedFiles
from tests.support.lake_rows import DAY, stored_seqs, ticks


def append(uri):
    Lake(uri).ticks("trade", "UTC").append(DAY, [ticks(0, 3)], 3, 0)


@pytest.mark.parametrize("uri", ["s3:/bucket/market", "s3:bucket", "dbfs:/mnt/market", "settings/s3:/bucket"])
def test_a_mistyped_uri_is_no_local_folder(uri, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    with pytest.raises(LakeError, match="write s3://bucket/path"):
        Lake(uri)


@pytest.mark.parametrize("path", ["price", "2024-03-01.csv", "date=2024-03-01/part-0.parquet"])
def test_a_table_is_not_made_over_files_that_vacuum_would_delete(path, tmp_path):
    (theirs := tmp_path / "trade" / path).parent.mkdir(parents=True)
    theirs.write_text("theirs")
    with pytest.raises(LakeError, match=f"holds other files, such as {path}"):
        Lake(tmp_path).ticks("trade", "UTC").check()
    with pytest.raises(LakeError, match="holds other files"):
        append(tmp_path)
    assert not (tmp_path / "trade" / "_delta_log").exists()


def test_what_a_killed_first_write_left_is_no_obstacle(tmp_path):
    Lake(tmp_path).ticks("trade", "UTC").date_writer().write(DAY, [ticks(0, 3)])
    (tmp_path / "trade" / ".DS_Store").touch()
    append(tmp_path)
    assert stored_seqs(tmp_path / "trade") == [0, 1, 2]


def test_nothing_is_written_inside_a_delta_table(tmp_path):
    append(tmp_path)
    with pytest.raises(LakeError, match="is a Delta table, and no lake"):
        append(tmp_path / "trade")
    for folder in tmp_path, tmp_path / "trade":
        with pytest.raises(LakeError, match="trade is a Delta table"):
            DatedFiles(folder, "csv").write("trade", DAY, [ticks(0, 3)])
    assert not list(tmp_path.rglob("*.csv"))
