"""Bars beside Polars, DuckDB and chDB: `python -m benchmarks.bars [--full]`.

For 100 M ticks: `--only arrow --rows 100000000 --symbols 10 3000 100000`, which needs 20 GB and half an hour.
"""

import argparse
import io
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import redirect_stderr
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
import polars as pl
import pyarrow as pa
import pyarrow.parquet as pq

from aggregations import BarEngine, BarSpec, ohlc
from benchmarks import bar_peers
from benchmarks.bar_kinds import KINDS, MINUTE_NS, OPEN_NS
from benchmarks.harness import best_of, heading, row
from gateway.cli.bars import bars as bars_command

PARTS = ("arrow", "inputs", "files", "live")
DATE_NS = int(np.datetime64("2024-01-02", "ns").astype(np.int64))
COLUMNS = ("kind", "ticks", "bars", "tickgate, ms", "Polars", "DuckDB", "chDB", "ratio to the fastest")


def make_ticks(rows: int, symbols: int, minutes: int = 390) -> pa.Table:
    """One day's trades in time order, with no tied times. Symbols are equally likely, which is hardest on caches."""
    random, spacing_ns = np.random.default_rng(1), minutes * MINUTE_NS // rows
    times = DATE_NS + OPEN_NS + np.arange(rows) * spacing_ns + random.integers(0, spacing_ns, rows)
    names = pa.array([np.base_repr(36**3 + 13 * code, 36) for code in random.permutation(symbols)])
    syms = pa.DictionaryArray.from_arrays(random.integers(0, symbols, rows, np.int32), names)
    prices, sizes = random.integers(9_000, 11_000, rows) / 100, random.integers(1, 1_000, rows)
    return pa.table({"time": times.view("M8[ns]"), "sym": syms, "price": prices, "size": sizes})


def fingerprint(bars: Any, key: str) -> tuple[Any, ...]:
    """The same for the same bars in any order: a sum of row hashes, and of VWAPs, whose last digit may differ."""
    frame = pl.DataFrame(bars)
    whole = pl.col(key).cast(pl.Int64).alias("key"), pl.col("volume", "trades").cast(pl.Int64)
    exact = frame.select(pl.col("sym").cast(pl.String), *whole, "open", "high", "low", "close")
    return len(frame), exact.hash_rows().sum(), frame["vwap"].sum()


def best_seconds(first_s: float, work: Callable[[], Any]) -> float:
    """Runs the work again, more often the shorter it is, dropping each result before the next run."""
    repeats = 0 if first_s > 5 else min(int(0.3 / first_s) + 3, 50)
    return min([first_s, *(best_of(1, work)[0].wall_s for _ in range(repeats))])


def compare(
    label: str,
    kind: str,
    ours: Callable[[], Any],
    peers: dict[str, Callable[[], Any]],
    load: Callable[[Any], Any] = lambda result: result,
) -> None:
    """Prints one row. A peer's first run, which is also checked, is repeated only if it is near the fastest."""
    expected = fingerprint(load(ours()), "bar" if kind == "volume" else "start")
    our_s = best_seconds(best_of(1, ours)[0].wall_s, ours)
    seconds = {}
    for name, peer in peers.items():
        first, bars = best_of(1, peer)
        got = fingerprint(load(bars), "key")
        assert got[:2] == expected[:2] and np.isclose(got[2], expected[2], rtol=1e-9), f"{name} differs: {label}"
        seconds[name] = first.wall_s
        del bars
    for name, first_s in seconds.items():
        if first_s < 1.5 * min(seconds.values()) + 0.1:
            seconds[name] = best_seconds(first_s, peers[name])
    best_s = [min((s for name, s in seconds.items() if name.startswith(peer)), default=0) for peer in COLUMNS[4:7]]
    cells = [f"{s * 1000:,.{2 if s < 0.01 else 0}f}" if s else "" for s in (our_s, *best_s)]
    row(kind, label, f"{expected[0]:,}", *cells, f"{min(seconds.values()) / our_s:.1f}x")


def in_memory(label: str, ticks: Any, kinds: list[str]) -> None:
    for kind in kinds:
        compare(label, kind, partial(ohlc, ticks, **KINDS[kind]), bar_peers.in_memory(ticks, kind))


def other_inputs(rows: int, kinds: list[str]) -> None:
    heading("ohlc() on other inputs, 3,000 symbols (10 for 1,000 ticks)", *COLUMNS)
    ticks = make_ticks(rows, 3_000)
    strings = ticks.set_column(1, "sym", ticks["sym"].cast(pa.string()))
    in_memory(f"{rows:,}, string symbols", strings, kinds[:2])
    in_memory(f"{rows:,}, pandas", strings.to_pandas(), kinds[:1])
    in_memory("200,000", make_ticks(200_000, 3_000), kinds)
    in_memory("1,000", make_ticks(1_000, 10, minutes=10), kinds)


def from_files(rows: int, kinds: list[str]) -> None:
    heading("tickgate bars, file to Parquet, 3,000 symbols, start-up aside", *COLUMNS)
    ticks = pl.DataFrame(make_ticks(rows, 3_000)).cast({"sym": pl.String})
    with tempfile.TemporaryDirectory() as folder:
        parquet, csv, output = (Path(folder, name) for name in ("ticks.parquet", "ticks.csv", "bars.parquet"))
        pq.write_table(ticks.to_arrow(), parquet)
        ticks.write_csv(csv)
        for path in parquet, csv:
            for kind in kinds:
                ours = partial(quietly, partial(bars_command, [str(path)], output, **KINDS[kind]))
                peers = bar_peers.from_file(path, kind, output)
                compare(f"{rows:,}, {path.suffix[1:]}", kind, ours, peers, load=lambda _: pq.read_table(output))


def start_up() -> None:
    heading("Start-up: a whole process", "command", "ms")
    with tempfile.TemporaryDirectory() as folder:
        pq.write_table(make_ticks(1_000, 10), source := Path(folder, "ticks.parquet"))
        ours = ["-m", "gateway", "bars", str(source), "--window", "1m", "-o", str(Path(folder, "bars.parquet"))]
        commands = {"tickgate --help": ["-m", "gateway", "--help"], "tickgate bars, 1,000 ticks": ours}
        commands |= {f"import {peer}": ["-c", f"import {peer}"] for peer in ("polars", "duckdb", "chdb")}
        for name, words in commands.items():
            timing, _ = best_of(3, partial(subprocess.run, [sys.executable, *words], check=True, capture_output=True))
            row(name, f"{timing.wall_s * 1000:,.0f}")


def quietly(work: Callable[[], None]) -> None:
    with redirect_stderr(io.StringIO()):
        work()


def live(kinds: list[str]) -> None:
    heading("BarEngine.push, 3,000 symbols", "kind", "ticks a push", "µs a push", "ticks a CPU-second")
    for kind in kinds:
        for rows, pushes in (1, 5_000), (100, 5_000), (10_000, 200):
            ticks = make_ticks(rows * pushes, 3_000, minutes=10)
            batches = ticks.set_column(1, "sym", ticks["sym"].cast(pa.string())).to_batches(rows)
            timing, _ = best_of(2, partial(push_all, BarSpec(**KINDS[kind]), batches))
            row(kind, f"{rows:,}", f"{timing.cpu_s / pushes * 1e6:,.0f}", f"{rows * pushes / timing.cpu_s:,.0f}")


def push_all(spec: BarSpec, batches: list[pa.RecordBatch]) -> None:
    engine = BarEngine(spec)
    for batch in batches:
        engine.push(batch)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="10 M ticks, and 100,000 symbols too")
    parser.add_argument("--rows", type=int, help="ticks a case (default 2 M)")
    parser.add_argument("--symbols", type=int, nargs="+", help="default 10 and 3,000; with --full, 100,000 too")
    parser.add_argument("--kinds", choices=KINDS, nargs="+", default=list(KINDS))
    parser.add_argument("--only", choices=PARTS, nargs="+")
    flags = parser.parse_args()
    rows, parts = flags.rows or (10**7 if flags.full else 2 * 10**6), flags.only or PARTS
    if "arrow" in parts:
        heading("ohlc() on Arrow ticks with dictionary symbols", *COLUMNS)
        for symbols in flags.symbols or [10, 3_000, *[100_000] * flags.full]:
            in_memory(f"{rows:,} of {symbols:,} symbols", make_ticks(rows, symbols), flags.kinds)
    if "inputs" in parts:
        other_inputs(rows, flags.kinds)
    if "files" in parts:
        from_files(rows, flags.kinds)
        start_up()
    if "live" in parts:
        live(flags.kinds)


if __name__ == "__main__":
    main()
