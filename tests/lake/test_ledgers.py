from dataclasses import replace

import polars as pl

from lake import Gap, Lake, Reject
from tests.support.lake_rows import DAY, NEXT_DAY, commits


def test_each_reject_is_stored_once(tmp_path):
    row, message = Reject(DAY, "trade", 4, 1, "type", "4.5"), Reject(NEXT_DAY, "", None, 0, "garbled", "\udcff")
    Lake(tmp_path).add_rejects([row, row, message])
    Lake(tmp_path).add_rejects([row, replace(row, seq=5)])
    count = len(commits(tmp_path / "_rejects"))
    Lake(tmp_path).add_rejects([message, row])
    assert len(commits(tmp_path / "_rejects")) == count
    assert pl.read_delta(str(tmp_path / "_rejects")).drop("_id").sort("seq").rows() == [
        (NEXT_DAY, "", None, 0, "garbled", "\\udcff"),
        (DAY, "trade", 4, 1, "type", "4.5"),
        (DAY, "trade", 5, 1, "type", "4.5"),
    ]


def test_gaps_come_back_exactly_until_their_date_is_filled(tmp_path):
    lake = Lake(tmp_path)
    lake.add_gaps([])
    lake.remove_gaps("trade", DAY, 1000)
    assert lake.gaps("trade") == [] and not list(tmp_path.iterdir())
    lost = Gap(DAY, "trade", "all", 1_709_285_400_000_000_001, 2**63 - 1, "no log")
    skipped = Gap(DAY, "trade", "kinesis", -5, 7, "journal full", 10, 20)
    later, quote = replace(lost, date=NEXT_DAY), replace(lost, table="quote")
    for _ in range(2):
        lake.add_gaps([later, lost, skipped, quote])
    assert lake.gaps("trade") == [skipped, lost, later]
    lake.remove_gaps("trade", DAY, 1000)
    assert (lake.gaps("trade"), lake.gaps("quote")) == ([skipped, later], [quote])
    assert lake.tick_table_names() == []
