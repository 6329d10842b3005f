"""Socket to Zerobus, journal on: ticks per CPU-second of a real `tickgate run` process, beside the best pipeline of
qroissant, Polars and the same SDK. The service is a stand-in on loopback. `python -m benchmarks.zerobus [--full]`

The peer is spared what the gateway must do: its messages are already in memory, it keeps no journal, and it waits for
one acknowledgement.
"""

import argparse
import multiprocessing
import os
import subprocess
import sys
import tempfile
from concurrent.futures import ProcessPoolExecutor
from functools import partial
from pathlib import Path

import polars as pl
import pyarrow as pa
from polars.testing import assert_frame_equal

from benchmarks.harness import best_of, heading, row
from benchmarks.kinesis import COMPARED, MIDNIGHT_NS, peer_frame
from benchmarks.live import WARM_UP, Case, after_warm_up, encode, gateway_cpu_s, make_ticks, split_messages
from benchmarks.live_peer import Gather, via_lists, via_polars, via_pyarrow
from benchmarks.running_gateway import running_gateway
from gateway.simulator.synthetic import SCHEMAS
from tests.support.gateway import to_toml
from tests.support.tickerplant import DATE, RunningTickerplant
from tests.support.zerobus import Workspace

CASES = [
    Case("1 row a message", 1, 1_000_000),
    Case("10 rows a message", 10, 3_000_000),
    Case("100 rows a message", 100, 3_000_000),
    Case("10,000 rows a message", 10_000, 3_000_000),
]
PEER_MESSAGES = 50_000


def send_as_peer(gather: Gather, messages: list[bytes], table: str, settings: dict[str, str]) -> None:
    """The same columns as ours, in one batch."""
    os.environ["RUST_LOG"] = "off"
    from zerobus import ZerobusSdk

    time = (pl.col("time_ns") // 1000).cast(pl.Datetime("us", "UTC"))
    frame = peer_frame(gather, messages, table).select(
        time.alias("time"),
        "time_ns",
        pl.col("sym").cast(pl.String),
        "price",
        "size",
        date=DATE,
        _seq=pl.int_range(pl.len()),
    )
    rows = frame.to_arrow(compat_level=pl.CompatLevel.oldest())
    sdk, name = ZerobusSdk(settings["endpoint"], settings["workspace_url"]), f"{settings['schema']}.{table}_received"
    stream = sdk.create_arrow_stream(name, rows.schema, settings["client_id"], settings["client_secret"])
    stream.ingest_batch(rows)
    stream.close()


def peer_cpu_s(messages: list[bytes], table: str, settings: dict[str, str]) -> float:
    """In its best form."""
    forms, sample = (via_lists, via_pyarrow, via_polars), messages[: max(len(messages) // 25, 2)]
    best = min(forms, key=lambda gather: best_of(2, partial(peer_frame, gather, sample, table))[0].cpu_s)
    return best_of(2, partial(send_as_peer, best, messages, table, settings))[0].cpu_s


def check_received(workspace: Workspace, table: str, ticks: pa.RecordBatch) -> None:
    time_ns = pl.col("time").cast(pl.Int64) + MIDNIGHT_NS
    expected = pl.DataFrame(ticks).with_columns(pl.col("sym").cast(pl.String), time_ns=time_ns).select(COMPARED)
    assert_frame_equal(pl.DataFrame(workspace.received(table)).select(COMPARED), expected, check_exact=True)


def main(folder: Path, scale: int) -> None:
    heading("Socket to Zerobus, ticks per CPU-second", "Case", "tickgate", "Peer", "Ratio")
    cases = after_warm_up(CASES)
    with (
        Workspace() as workspace,
        RunningTickerplant(folder / "tplog", {f"{prefix}_0": SCHEMAS["trade"] for prefix in cases}) as plant,
        # So that the stand-in's work does not count as the peer's.
        ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as apart,
    ):
        settings = to_toml({"zerobus": workspace.settings})
        (folder / "setup.toml").write_text(to_toml({"feed": {"address": plant.address}}) + settings)
        command = [sys.executable, "-m", "gateway", "schemas", "--sql", str(folder / "setup.toml")]
        workspace.execute(subprocess.check_output(command, text=True))
        with running_gateway(folder, plant.address, settings) as gateway:
            for prefix, case in cases.items():
                ticks = make_ticks(case, prefix, case.rows * scale)
                ((table, batch),) = ticks.items()
                steps = encode(plant, case, ticks)
                ours = len(batch) / gateway_cpu_s(gateway, plant, ticks, steps)
                check_received(workspace, table, batch)
                messages = [message for _, data in steps for message in split_messages(data)][:PEER_MESSAGES]
                peer_s = apart.submit(peer_cpu_s, messages, table, workspace.settings).result()
                peer = len(messages) * case.rows_per_message / peer_s
                if case.name != WARM_UP:
                    row(case.name, f"{ours:,.0f}", f"{peer:,.0f}", f"{ours / peer:.1f}x")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="three times the rows")
    with tempfile.TemporaryDirectory() as scratch:
        main(Path(scratch), 3 if parser.parse_args().full else 1)
