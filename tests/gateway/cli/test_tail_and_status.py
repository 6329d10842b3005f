import json
import socket
import subprocess
import sys

import pyarrow as pa
import pytest

from gateway.cli.tail_output import Columns
from tests.support.web import RunningServer, ticks


@pytest.fixture
def server():
    with RunningServer() as running:
        yield running


def start(*arguments):
    command = [sys.executable, "-m", "gateway", *arguments]
    return subprocess.Popen(command, stdout=subprocess.PIPE, stderr=subprocess.PIPE, text=True)


def test_tail_prints_the_chosen_symbols_as_json_lines(server):
    tail = start("tail", "--url", server.url, "--symbol", "AAA,CCC", "-n", "3")
    assert tail.stderr.readline() == f"tickgate: following trade at {server.url}\n"
    server.hub.publish("trade", ticks(0, 9))
    rows = [json.loads(line) for line in tail.communicate()[0].splitlines()]
    assert [(row["sym"], row["_seq"], row["time_ns"] % 1000) for row in rows] == [
        ("AAA", 0, 0),
        ("CCC", 2, 2),
        ("AAA", 3, 3),
    ]
    assert tail.returncode == 0


def test_tail_ends_quietly_when_its_reader_does(server):
    with start("tail", "trade", "--url", server.url) as tail:
        tail.stderr.readline()
        tail.stdout.close()
        server.hub.publish("trade", ticks(0, 9))
        assert (tail.stderr.read(), tail.wait()) == ("", 0)


def test_tail_lists_the_tables_when_given_a_wrong_one(server):
    tail = start("tail", "trades", "--url", server.url)
    assert tail.communicate()[1].endswith("no table 'trades'; choose from trade, trade_1m\n")
    assert tail.returncode == 2


def test_columns_line_up_and_hold_no_control_character():
    columns = Columns()
    first = ticks(0, 2, ("A", "\x1b[2J")).append_column("bids", pa.array([[1.5], None]))
    assert columns.lines(first).splitlines() == [
        "          time    sym    price   _seq    bids",
        " 14:30:00.000Z      A    100.0      0   [1.5]",
        " 14:30:00.000Z   \ufffd[2J   100.25      1        ",
    ]
    assert columns.lines(first[:1]) == " 14:30:00.000Z      A    100.0      0   [1.5]\n"


def test_status_shows_what_is_wrong(server):
    server.status.tables["trade"].skew_s = 5 * 3600
    server.status.tables["trade"].tally["too_late"] = 1234
    server.status.sinks["lake"].last_error = "the bucket refused"
    server.status.tables["trade_1m"].error = "the column price is gone"
    text = start("status", "--url", server.url).communicate()[0]
    for words in ("not ready: the lake sink is failing", "lake: the bucket refused", "1,234 too_late", "5.00 h"):
        assert words in text
    assert "trade_1m: the column price is gone" in text
    report = json.loads(start("status", "--json", "--url", server.url).communicate()[0])
    assert (report["version"], report["tables"]["trade"]["tally"]) == (1, {"too_late": 1234})


def test_status_with_no_gateway_is_one_line():
    with socket.socket() as unheard:
        unheard.bind(("127.0.0.1", 0))
        status = start("status", "--url", f"127.0.0.1:{unheard.getsockname()[1]}")
        [line] = status.communicate()[1].splitlines()
    assert "no answer from a gateway at http://127.0.0.1:" in line and status.returncode == 1


def test_status_does_not_blame_the_zone_for_a_replay(server):
    server.status.tables["trade"].skew_s = 400 * 86400
    text = start("status", "--url", server.url).communicate()[0]
    assert "trade: ticks are 400.0 days from the clock; unless this is a replay" in text
