import pytest

from aggregations import ohlc
from gateway.errors import UsageError
from gateway.sources import SourceOptions, open_sources, read
from lake.files import DatedFiles
from tests.support.lake_rows import DAY, ticks


@pytest.mark.parametrize(
    ("name", "message"),
    [
        ("hdb1:5012", "name a running kdb+ process as kdb://hdb1:5012/TABLE"),
        ("`::5012:me:secret", "name a running kdb+ process as kdb://localhost:5012/TABLE"),
        (":hdb", ":hdb does not exist; write it as hdb, without q's colon"),
        ("-", "- is a pipe or device; save it to a file first"),
        ("other", "other does not exist"),
    ],
)
def test_a_source_named_as_in_q_or_a_pipeline_gets_our_spelling(name, message, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "hdb").mkdir()
    with pytest.raises(UsageError) as error:
        read(name)
    assert str(error.value) == message


def test_exported_bars_are_no_ticks(tmp_path):
    files = DatedFiles(tmp_path, "parquet")
    files.write("trade", DAY, [ticks(0, 3)])
    files.write("trade_1m", DAY, ohlc(ticks(1, 3), window="1m").to_batches())
    assert open_sources([tmp_path], SourceOptions()).tables() == ["trade"]
    assert sum(read(tmp_path, "trade_1m")["trades"].to_pylist()) == 2
