"""One-minute bars on Spark: `aggregations.spark.ohlc` beside Spark's own `groupBy(window)` and Tempo's `calc_bars`.

Each reads the same Parquet files, in the lake's form, and makes every bar. Needs the extra `bench-spark`, and Java.
"""

import argparse
import os
import tempfile
from collections.abc import Iterable, Iterator
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
from pyspark.sql import DataFrame
from pyspark.sql import functions as f

from aggregations.spark import ohlc
from benchmarks.harness import heading, median_of, row
from benchmarks.market import draw_symbols
from gateway.spark.cluster import spark_session
from lake import split_nanoseconds

OPEN_NS = 1_709_303_400 * 10**9
SESSION_NS = 390 * 60 * 10**9
WARM_UP_ROWS = 200_000
PRICES = ("open", "high", "low", "close")


def write_ticks(folder: Path, rows: int, symbols: int, files: int) -> None:
    """A day in time order, where the n-th symbol is 1/n as busy as the first.

    No two ticks share a microsecond, since Tempo would then choose an open or close by its price.
    """
    random, names = np.random.default_rng(0), pa.array([f"S{number:04}" for number in range(symbols)])
    folder.mkdir()
    for number, seq in enumerate(np.array_split(np.arange(rows), files)):
        ticks = {
            "time": pa.array(OPEN_NS + seq * (SESSION_NS // rows), pa.timestamp("ns", "UTC")),
            "sym": names.take(draw_symbols(random, symbols, len(seq), "ordered")),
            "price": random.integers(9_000, 11_000, len(seq)) / 100,
            "size": random.integers(1, 10, len(seq)) * 100,
            "date": pa.array(np.full(len(seq), np.datetime64("2024-03-01"))),
            "_seq": seq,
        }
        pq.write_table(split_nanoseconds(pa.table(ticks)), folder / f"{number}.parquet")


def ours(ticks: DataFrame) -> DataFrame:
    return ohlc(ticks, window="1m", timezone="UTC")


def by_window(ticks: DataFrame) -> DataFrame:
    """Its fastest form: ordering by a struct that also broke ties would turn the hash aggregate into a sort."""
    bars = ticks.groupBy("sym", f.window("time", "1 minute")).agg(
        f.min_by("price", "time_ns").alias("open"),
        f.max("price").alias("high"),
        f.min("price").alias("low"),
        f.max_by("price", "time_ns").alias("close"),
        f.sum("size").alias("volume"),
        (f.sum(f.col("price") * f.col("size")) / f.sum("size")).alias("vwap"),
        f.count("*").alias("trades"),
    )
    return bars.withColumn("start", f.col("window.start")).drop("window")


def by_tempo(ticks: DataFrame) -> DataFrame:
    """It makes the four prices only."""
    from tempo import TSDF

    bars = TSDF(ticks.select("time", "sym", "price"), "time", ["sym"]).calc_bars("1 minute", ["price"]).df
    return bars.select("sym", f.col("time").alias("start"), *(f.col(f"{name}_price").alias(name) for name in PRICES))


def handing_over(ticks: DataFrame) -> None:
    """Gives Python the columns that we read, and makes nothing of them: the least that any Python engine costs."""

    def drop(batches: Iterable[pa.RecordBatch]) -> Iterator[pa.RecordBatch]:
        yield pa.record_batch({"rows": [sum(map(len, batches))]})

    ticks.select("time_ns", "sym", "price", "size", "date", "_seq").mapInArrow(drop, "rows long").collect()


def checksums(bars: DataFrame) -> tuple[int, int]:
    """The count and a hash of what all three make. The other columns are hashed too, or Spark would skip them."""
    sums = [f.bit_xor(f.xxhash64(*names)) for names in (("sym", "start", *PRICES), bars.columns)]
    return tuple(bars.agg(f.count("*"), *sums).collect()[0])[:2]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="20 M ticks, not 4 M")
    parser.add_argument("--symbols", type=int, default=5000)
    parser.add_argument("--no-tempo", action="store_true", help="leave out the slowest")
    arguments = parser.parse_args()
    rows, cores = 20_000_000 if arguments.full else 4_000_000, os.cpu_count() or 1
    settings = {"spark.driver.memory": "4g", "spark.sql.shuffle.partitions": str(2 * cores)}
    methods = {"aggregations.spark.ohlc": ours, "groupBy(window)": by_window}
    methods |= {} if arguments.no_tempo else {"Tempo calc_bars": by_tempo}

    with tempfile.TemporaryDirectory() as scratch, spark_session(f"local[{cores}]", settings) as spark:
        spark.sparkContext.setLogLevel("ERROR")
        for name, count in (("few", WARM_UP_ROWS), ("all", rows)):
            write_ticks(Path(scratch, name), count, arguments.symbols, 2 * cores)
        few, ticks = (spark.read.parquet(f"{scratch}/{name}") for name in ("few", "all"))
        title = (
            f"1-minute bars of {rows:,} ticks in {arguments.symbols:,} symbols, Spark {spark.version}, {cores} cores"
        )
        heading(title, "Method", "Seconds", "M ticks/s", "Time, as a multiple of ours")
        sums = {name: (checksums(method(few)), checksums(method(ticks)))[1] for name, method in methods.items()}
        assert len(set(sums.values())) == 1, f"they made other bars: {sums}"
        works = {name: lambda method=method: checksums(method(ticks)) for name, method in methods.items()}
        works["Only handing the ticks to Python"] = lambda: handing_over(ticks)
        seconds = {name: median_of(3, work).wall_s for name, work in works.items()}
        for name, wall_s in seconds.items():
            row(name, f"{wall_s:.1f}", f"{rows / wall_s / 1e6:.2f}", f"{wall_s / next(iter(seconds.values())):.2f}")
        print(f"\nAll made the same {next(iter(sums.values()))[0]:,} bars.")


if __name__ == "__main__":
    main()
