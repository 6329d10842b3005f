"""Kinesis: ticks per CPU-second of a real `tickgate run` process beside two boto3 loops, the ticks that one shard
carries, and the time from tick to acknowledgement. `python -m benchmarks.kinesis [--full] [cpu|shard|latency]...`
"""

import argparse
import datetime as dt
import json
import socket
import subprocess
import sys
import tempfile
import time
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import boto3
import numpy as np
import polars as pl
import pyarrow as pa
from botocore.config import Config
from polars.testing import assert_frame_equal

from benchmarks.harness import best_of, heading, row
from benchmarks.kinesis_endpoint import Endpoint, acknowledging_endpoint
from benchmarks.live import WARM_UP, Case, after_warm_up, encode, gateway_cpu_s, make_ticks, split_messages
from benchmarks.live_peer import Gather, via_lists, via_polars, via_pyarrow
from benchmarks.market import ShapedMarket
from benchmarks.running_gateway import running_gateway
from gateway.common.status import SinkStatus
from gateway.config import KinesisSettings, TableSettings
from gateway.simulator.synthetic import SCHEMAS
from gateway.sinks.kinesis import KinesisSink
from gateway.tables.stamp import Stamper
from tests.support.aws import moto_server
from tests.support.entries import NEVER, entry_of
from tests.support.fault_proxy import SHARD_BYTES_PER_S, SHARD_RECORDS_PER_S, FaultProxy
from tests.support.tickerplant import DATE, OPEN_NS, RunningTickerplant

SYMBOLS = 5_000
LINGER_S = KinesisSettings(stream="market").linger_s
LATENCY_RATE = 100_000
CASES = [
    Case("1 row a message", 1, 500_000),
    Case("100 rows a message", 100, 500_000),
    Case("10,000 rows a message", 10_000, 500_000),
]
BATCHED_PEER_ROWS, LOOPING_PEER_ROWS = 50_000, 1_000
MIDNIGHT_NS = (DATE - dt.date(1970, 1, 1)).days * 86_400 * 10**9
COMPARED = ["time_ns", "sym", "price", "size"]


def peer_frame(gather: Gather, messages: Sequence[bytes], table: str) -> pl.DataFrame:
    """The peers send only the tick's own four columns: no id, no table name and no readable time."""
    frame = gather(messages, {table: SCHEMAS["trade"]})[table]
    return frame.select("sym", "price", "size", time_ns=pl.col("time").cast(pl.Int64) + MIDNIGHT_NS)


def put_500_a_call(kinesis: Any, gather: Gather, messages: Sequence[bytes], table: str) -> None:
    frame = peer_frame(gather, messages, table)
    rows = zip(frame.write_ndjson().encode().splitlines(), frame["sym"].to_list(), strict=True)
    records = [{"Data": data, "PartitionKey": sym} for data, sym in rows]
    for first in range(0, len(records), 500):
        assert not kinesis.put_records(StreamName="market", Records=records[first : first + 500])["FailedRecordCount"]


def put_each_row(kinesis: Any, frame: Any) -> None:
    for tick in frame.to_dict("records"):
        kinesis.put_record(StreamName="market", Data=json.dumps(tick), PartitionKey=tick["sym"])


def check_received(endpoint: Endpoint, ticks: pa.RecordBatch) -> None:
    time_ns = pl.col("time").cast(pl.Int64) + MIDNIGHT_NS
    expected = pl.DataFrame(ticks).with_columns(pl.col("sym").cast(pl.String), time_ns=time_ns).select(COMPARED)
    assert_frame_equal(endpoint.take_rows().select(COMPARED).sort(COMPARED), expected.sort(COMPARED), check_exact=True)


def peer_rates(endpoint: Endpoint, case: Case, table: str, ticks: pa.RecordBatch, data: bytes) -> tuple[float, float]:
    """Ticks per CPU-second with 500 rows a call, in its best form, and with a call a row from a ready pandas frame."""
    kinesis = boto3.client("kinesis", endpoint_url=endpoint.url, config=Config(parameter_validation=False))
    messages = split_messages(data)[: BATCHED_PEER_ROWS // case.rows_per_message]
    forms = (via_lists, via_pyarrow, via_polars)
    sample = messages[: max(len(messages) // 25, 2)]
    best = min(forms, key=lambda gather: best_of(2, partial(peer_frame, gather, sample, table))[0].cpu_s)
    batched, _ = best_of(1, partial(put_500_a_call, kinesis, best, messages, table))
    check_received(endpoint, ticks[:BATCHED_PEER_ROWS])
    frame = peer_frame(best, sample, table).head(LOOPING_PEER_ROWS).to_pandas()
    looping, _ = best_of(1, partial(put_each_row, kinesis, frame))
    check_received(endpoint, ticks[:LOOPING_PEER_ROWS])
    return BATCHED_PEER_ROWS / batched.cpu_s, LOOPING_PEER_ROWS / looping.cpu_s


def sink_settings(endpoint: Endpoint, form: str = "jsonl") -> str:
    return f'kinesis = {{stream = "market", format = "{form}", endpoint_url = "{endpoint.url}"}}'


def cpu(folder: Path, scale: int) -> None:
    columns = ("tickgate", "put_records, 500 rows", "Ratio", "put_record a row", "Ratio")
    heading("Socket to Kinesis in jsonl, ticks per CPU-second", "Case", *columns)
    cases = after_warm_up(CASES)
    with (
        acknowledging_endpoint(folder) as endpoint,
        RunningTickerplant(folder / "tplog", {f"{prefix}_0": SCHEMAS["trade"] for prefix in cases}) as plant,
        running_gateway(folder, plant.address, sink_settings(endpoint)) as gateway,
    ):
        for prefix, case in cases.items():
            ticks = make_ticks(case, prefix, case.rows * scale)
            ((table, batch),) = ticks.items()
            steps = encode(plant, case, ticks)
            ours = len(batch) / gateway_cpu_s(gateway, plant, ticks, steps)
            check_received(endpoint, batch)
            batched, looping = peer_rates(endpoint, case, table, batch, steps[0][1])
            if case.name != WARM_UP:
                peers = [cell for peer in (batched, looping) for cell in (f"{peer:,.0f}", f"{ours / peer:.1f}x")]
                row(case.name, f"{ours:,.0f}", *peers)


def live_sends(rate: int) -> Iterator[pa.RecordBatch]:
    """What a feed at that rate gathers in each linger, some way into a day."""
    market, random = ShapedMarket(SYMBOLS), np.random.default_rng(0)
    stamper = Stamper("trade", "UTC", TableSettings(), None, Counter())
    now_ns, seq, count = OPEN_NS, 1_000_000, int(rate * LINGER_S)
    while True:
        times_ns = now_ns + random.exponential(1e9 / rate, count).astype(np.int64).cumsum()
        yield stamper.stamp(market.ticks("trade", times_ns), DATE, seq)
        now_ns, seq = int(times_ns[-1]), seq + count


def shard(_: Path, scale: int) -> None:
    """The limit follows from the records' sizes. What is carried also loses to pauses after being throttled."""
    columns = ("Bytes a tick", "Ticks a second at the limit", "Ratio", "Carried while throttled")
    heading("Ticks that one shard carries", "Format", *columns)
    with moto_server() as aws, FaultProxy(aws.url) as proxy:
        proxy.shard_limits = True
        for form, rate in (("json", 1_000), ("jsonl", 6_000), ("jsonl.gz", 35_000)):
            stream, status = aws.create_stream(), SinkStatus()
            sink = KinesisSink(KinesisSettings(stream=stream, format=form, endpoint_url=proxy.url), status)
            sink.open(["trade"])
            started_s, sends = time.monotonic(), live_sends(rate)
            while time.monotonic() - started_s < 4 * scale:
                sink.deliver([entry_of("trade", next(sends))], NEVER)
            allowed_s = time.monotonic() - started_s + 1  # an idle shard has a second's allowance in hand
            records = aws.read_records(stream)
            assert len({tick["_seq"] for tick in aws.read_rows(stream)}) == status.rows
            size_bytes = sum(len(record["Data"]) + len(record["PartitionKey"]) for record in records)
            limit = status.rows * min(SHARD_RECORDS_PER_S / len(records), SHARD_BYTES_PER_S / size_bytes)
            carried = f"{status.rows / allowed_s:,.0f}" + ("" if status.throttles else " (never throttled)")
            ratio = f"{limit / SHARD_RECORDS_PER_S:.1f}x"
            row(form, f"{size_bytes / status.rows:.1f}", f"{limit:,.0f}", ratio, carried)


@contextmanager
def paced_feed(folder: Path, rows: int) -> Iterator[str]:
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    flags = f"--port {port} --rate {LATENCY_RATE} --batch 10 --rows {rows} --symbols {SYMBOLS} --table trade --wait"
    command = [sys.executable, "-m", "gateway", "simulate", *flags.split(), "--log-dir", str(folder / "tplog")]
    with subprocess.Popen(command, stdout=subprocess.DEVNULL, stderr=subprocess.PIPE) as process:
        try:
            assert process.stderr and process.stderr.readline()  # it is listening
            yield f"127.0.0.1:{port}"
        finally:
            process.terminate()


def latency(folder: Path, scale: int) -> None:
    """From each tick's own time, so the simulator's delay counts against us. The first two seconds are left out."""
    title = f"Tick to Kinesis acknowledgement at {LATENCY_RATE:,} ticks a second, ms"
    heading(title, "Format", "linger", "Median", "p99", "Most", "p99 / linger")
    rows = LATENCY_RATE * (2 + 6 * scale)
    for form in ("jsonl", "jsonl.gz"):
        (home := folder / form).mkdir()
        with (
            acknowledging_endpoint(home) as endpoint,
            paced_feed(home, rows) as address,
            running_gateway(home, address, sink_settings(endpoint, form)) as gateway,
        ):
            gateway.wait_until_delivered({"trade": rows}, poll_s=0.5)
            ticks = endpoint.take_rows().sort("time_ns")
        assert len(ticks) == rows
        delays_ms = (ticks["acknowledged_ns"] - ticks["time_ns"]).to_numpy()[2 * LATENCY_RATE :] / 1e6
        median, p99, most = np.percentile(delays_ms, [50, 99, 100])
        row(form, *(f"{ms:.0f}" for ms in (LINGER_S * 1e3, median, p99, most)), f"{p99 / 1e3 / LINGER_S:.2f}")


def main() -> None:
    parts = {"cpu": cpu, "shard": shard, "latency": latency}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="three times the rows")
    parser.add_argument("parts", nargs="*", help=", ".join(parts))
    arguments = parser.parse_args()
    if unknown := set(arguments.parts) - set(parts):
        parser.error(f"there is no part {unknown.pop()!r}")
    for name in arguments.parts or parts:
        with tempfile.TemporaryDirectory() as folder:
            parts[name](Path(folder), 3 if arguments.full else 1)


if __name__ == "__main__":
    main()
