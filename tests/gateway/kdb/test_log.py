import datetime as dt
import gzip
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pytest

from gateway.errors import UsageError
from gateway.kdb import log, types
from gateway.kdb.log import LOG_HEADER, LogError, LogReader, count_messages, log_date, read_log
from gateway.kdb.values import Symbol, Vector, encode

SCHEMA = pa.schema([("sym", pa.null()), ("size", pa.null())])
MESSAGES = [
    encode([Symbol("upd"), Symbol("t"), [Vector(types.SYMBOL, ["A", "B"]), Vector(types.LONG, [2 * n, 2 * n + 1])]])
    for n in range(5)
]
WHOLE = LOG_HEADER + b"".join(MESSAGES)


def sizes(path, notes=None):
    batches = read_log(path, "t", SCHEMA, Counter(), None if notes is None else notes.append)
    return [size for batch in batches for size in batch["size"].to_pylist()]


@pytest.mark.parametrize("block_bytes", [7, 2**22])
def test_a_log_cut_anywhere_gives_its_whole_messages_and_says_what_is_left(tmp_path, monkeypatch, block_bytes):
    monkeypatch.setattr(log, "_BLOCK_BYTES", block_bytes)
    for end in range(len(LOG_HEADER), len(WHOLE) + 1):
        (tmp_path / "log").write_bytes(WHOLE[:end])
        whole, torn = divmod(end - len(LOG_HEADER), len(MESSAGES[0]))
        notes = []
        assert sizes(tmp_path / "log", notes) == list(range(2 * whole))
        assert [f"{torn} bytes" in note for note in notes] == [True] * bool(torn)


def test_zeros_left_by_a_power_cut_are_a_torn_tail(tmp_path):
    (tmp_path / "log").write_bytes(WHOLE + bytes(10**7))
    assert count_messages(tmp_path / "log") == (5, len(WHOLE))


@pytest.mark.parametrize(
    "damage", [b"\x55\x55", b"\x07\x00\xff\xff\xff\x00", bytes(4096)], ids=["type", "count", "zeros"]
)
def test_damage_in_mid_file_is_an_error_with_its_offset(tmp_path, damage):
    (tmp_path / "log").write_bytes(WHOLE + damage + MESSAGES[0])
    with pytest.raises(LogError, match=f"byte {len(WHOLE)}, after 5 messages"):
        sizes(tmp_path / "log")


def test_gzip_is_read_and_a_cut_one_is_refused(tmp_path):
    (tmp_path / "log.gz").write_bytes(gzip.compress(WHOLE))
    assert sizes(tmp_path / "log.gz") == list(range(10))
    (tmp_path / "log.gz").write_bytes(gzip.compress(WHOLE)[:-12])
    with pytest.raises(LogError, match="gzip"):
        sizes(tmp_path / "log.gz")


def test_a_reader_stops_at_a_count_and_goes_on_as_the_log_grows(tmp_path):
    (tmp_path / "log").write_bytes(WHOLE[:-3])
    with LogReader(tmp_path / "log") as reader:
        assert sum(update.num_rows for block in reader.blocks(3) for update in block) == 6
        assert sum(update.num_rows for block in reader.blocks() for update in block) == 2
        with (tmp_path / "log").open("ab") as file:
            file.write(WHOLE[-3:])
        assert sum(update.num_rows for block in reader.blocks() for update in block) == 2


@pytest.mark.parametrize("schema", [None, pa.schema([("sym", pa.null())])])
def test_without_enough_names_it_says_how_to_give_them(tmp_path, schema):
    (tmp_path / "log").write_bytes(WHOLE)
    with pytest.raises(UsageError, match="--columns"):
        list(read_log(tmp_path / "log", "t", schema, Counter()))


def test_dates_in_names():
    names = ["sym2024.01.29", "tp_2024.01.29", "2024.01.29", "tp2024.01.29.log", "stp1_trade20240129122504"]
    assert {log_date(Path(name)) for name in [*names, "tp50102024.01.29.gz"]} == {dt.date(2024, 1, 29)}
    assert [log_date(Path(name)) for name in ("testoldlog", "sym2024.13.45")] == [None, None]
