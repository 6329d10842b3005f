"""What ten metrics cost a real `tickgate run`, socket to Delta: `python -m benchmarks.live_metrics`.

One gateway takes the same ticks into tables with plain one-minute bars, and into tables whose bars have the metrics.
"""

import json
import tempfile
from pathlib import Path

import polars as pl
import pyarrow as pa
import pyarrow.compute as pc

from benchmarks.bar_kinds import KINDS, METRICS
from benchmarks.harness import heading, row
from benchmarks.live import COMMIT_EVERY, WARM_UP, Case, after_warm_up, encode, gateway_cpu_s, make_ticks
from benchmarks.running_gateway import running_gateway
from tests.support.tickerplant import RunningTickerplant

CASES = [Case("1 row a message", 1, 1_000_000), Case("1,000 rows a message", 1_000, 3_000_000)]
BARS = ("plain", "metrics")


def quoted_trades(case: Case, rows: int) -> pa.RecordBatch:
    (trades,) = make_ticks(case, "trade", rows).values()
    lean = pc.multiply(pc.bit_wise_and(pc.divide(trades["size"], 100), 1), 0.01)
    bids = pc.subtract(trades["price"], lean)
    return trades.append_column("bid", bids).append_column("ask", pc.add(bids, 0.01))


def main() -> None:
    cases = after_warm_up(CASES)
    tables = [f"{kind}_{prefix}" for prefix in cases for kind in BARS]
    metrics = ", ".join(f"{name} = {json.dumps(text)}" for name, text in KINDS["metrics"]["metrics"].items())
    settings = f'lake = {{uri = "lake", commit_every = "{COMMIT_EVERY}"}}\n'
    for table in tables:
        more = f", metrics = {{{metrics}}}" * table.startswith("metrics")
        settings += f'bars.{table}_1m = {{table = "{table}", window = "1m"{more}}}\n'
    heading("Socket to Delta, M ticks per CPU-second", "Case", "Plain bars", "With ten metrics", "Share kept")
    with (
        tempfile.TemporaryDirectory() as name,
        RunningTickerplant(Path(name, "tplog"), dict.fromkeys(tables, quoted_trades(CASES[0], 3).schema)) as plant,
        running_gateway(folder := Path(name), plant.address, settings) as gateway,
    ):
        for prefix, case in cases.items():
            trades, rates = quoted_trades(case, case.rows), []
            for kind in BARS:
                ticks = {f"{kind}_{prefix}": trades}
                rates.append(case.rows / gateway_cpu_s(gateway, plant, ticks, encode(plant, case, ticks)) / 1e6)
            assert all(pl.read_delta(folder / "lake" / f"metrics_{prefix}_1m", columns=list(METRICS)).count().row(0))
            if case.name != WARM_UP:
                row(case.name, *(f"{rate:.2f}" for rate in rates), f"{rates[1] / rates[0]:.0%}")


if __name__ == "__main__":
    main()
