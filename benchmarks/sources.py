"""Reading less than a whole source: one symbol's hour of a lake and of an HDB, and a CSV whose dates are shuffled.

The hour is beside the best of Polars and DuckDB, on the same rows as `write_deltalake` stores them by default. Each
reader opens its table anew. Sizes are a tenth; with --full, the whole too. --folder keeps the data for another run.
"""

import argparse
import datetime as dt
import shutil
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from functools import partial
from pathlib import Path

import duckdb
import numpy as np
import polars as pl
import pyarrow as pa
from deltalake import DeltaTable, write_deltalake

import tickgate
from aggregations.durations import HOUR_NS
from aggregations.zones import midnight_ns
from benchmarks.harness import best_of, heading, row
from benchmarks.market import draw_symbols
from tests.support.hdb_writer import HdbWriter

DATE, ZONE = dt.date(2024, 3, 5), "America/New_York"
SYMBOLS = pa.array([f"S{number:04}" for number in range(5000)])
BY_RANK = np.random.default_rng(0).permutation(len(SYMBOLS)).argsort().astype(np.int32)
"""The symbols' numbers, from the busiest."""
COLUMNS = ["time", "sym", "price", "size"]
OPEN_NS, SESSION_NS = 19 * HOUR_NS // 2, 13 * HOUR_NS // 2
TICKS, CSV_ROWS, CSV_DATES = 100_000_000, 10_000_000, 100
_BATCH_ROWS = 1_000_000

Totals = tuple[int, int]
"""Rows, and the sum of their sizes."""


def session(rows: int) -> Iterator[pa.RecordBatch]:
    """In time order, with times of day."""
    chance, batches = np.random.default_rng(1), rows // _BATCH_ROWS
    for number in range(batches):
        offsets_ns = np.sort(chance.integers(0, SESSION_NS // batches, _BATCH_ROWS))
        codes = BY_RANK[draw_symbols(chance, len(SYMBOLS), _BATCH_ROWS, "ordered")]
        times = pa.array(OPEN_NS + number * (SESSION_NS // batches) + offsets_ns, pa.duration("ns"))
        prices = (2000 + 7 * codes + chance.integers(0, 40, _BATCH_ROWS)) / 100
        sizes = chance.geometric(0.02, _BATCH_ROWS)
        yield pa.record_batch([times, pa.DictionaryArray.from_arrays(codes, SYMBOLS), prices, sizes], COLUMNS)


def in_utc(batch: pa.RecordBatch) -> pa.RecordBatch:
    micros = (batch["time"].cast(pa.int64()).to_numpy() + midnight_ns(DATE, ZONE)) // 1000
    columns = [pa.array(micros, pa.timestamp("us", "UTC")), batch["sym"].cast(pa.string()), *batch.columns[2:]]
    return pa.record_batch(columns, COLUMNS)


def by_symbol(rows: int) -> pa.RecordBatch:
    """Filled in place, so that the day is in memory only once."""
    counts = sum(np.bincount(batch["sym"].indices, minlength=len(SYMBOLS)) for batch in session(rows))
    next_rows = np.cumsum(counts) - counts
    columns = {name: np.empty(rows, kind) for name, kind in (("time", "m8[ns]"), ("price", "f8"), ("size", "i8"))}
    for batch in session(rows):
        codes = batch["sym"].indices.to_numpy()
        order, here = np.argsort(codes, kind="stable"), np.bincount(codes, minlength=len(SYMBOLS))
        places = np.repeat(next_rows - (np.cumsum(here) - here), here) + np.arange(len(codes))
        for name, column in columns.items():
            column[places] = batch[name].to_numpy()[order]
        next_rows += here
    symbols = pa.DictionaryArray.from_arrays(np.repeat(np.arange(len(SYMBOLS), dtype=np.int16), counts), SYMBOLS)
    return pa.record_batch({"sym": symbols} | columns)


def make_day(folder: Path, rows: int) -> None:
    if (folder / "made").exists():
        return
    HdbWriter(folder / "hdb").write(f"{DATE:%Y.%m.%d}", "trade", by_symbol(rows), parted="sym")
    schema = in_utc(next(session(rows))).schema
    write_deltalake(folder / "delta", pa.RecordBatchReader.from_batches(schema, map(in_utc, session(rows))))
    export(folder / "hdb", folder / "lake")
    (folder / "made").touch()


def export(source: Path, lake: Path) -> float:
    """Gives the seconds that the command took."""
    shutil.rmtree(lake, ignore_errors=True)
    began_s = time.perf_counter()
    command = [sys.executable, "-m", "gateway", "export", source, "--lake", lake, "--timezone", ZONE]
    subprocess.run(command, check=True, capture_output=True)
    return time.perf_counter() - began_s


def totals(rows: pa.Table | pl.DataFrame) -> Totals:
    return len(rows), int(rows["size"].to_numpy().sum())


def hour_by_tickgate(source: Path, symbol: str) -> Totals:
    span = {"start": f"{DATE} 12:00", "end": f"{DATE} 13:00"}
    return totals(tickgate.read(source, "trade", symbols=[symbol], select=COLUMNS, timezone=ZONE, **span))


def hour_in_utc() -> list[dt.datetime]:
    return [dt.datetime.fromtimestamp(midnight_ns(DATE, ZONE) // 10**9 + 3600 * hour, dt.UTC) for hour in (12, 13)]


def hour_by_polars(table: Path, symbol: str) -> Totals:
    wanted = (pl.col("sym") == symbol) & pl.col("time").is_between(*hour_in_utc(), "left")
    return totals(pl.scan_delta(str(table)).filter(wanted).select(COLUMNS).collect())


def hour_by_duckdb(connection: duckdb.DuckDBPyConnection, table: Path, symbol: str) -> Totals:
    """From the table's Parquet files, since its Delta extension is a download."""
    start, end = hour_in_utc()
    query = f"select * from read_parquet(?) where sym = '{symbol}' and time >= '{start}' and time < '{end}'"
    return totals(connection.sql(query, params=[DeltaTable(table).file_uris()]).to_arrow_table())


def compare_hours(folder: Path, rows: int) -> None:
    for rank in (0, 99):
        symbol = SYMBOLS[int(BY_RANK[rank])].as_py()
        polars, expected = best_of(5, partial(hour_by_polars, folder / "delta", symbol))
        duck, by_duckdb = best_of(5, partial(hour_by_duckdb, duckdb.connect(), folder / "delta", symbol))
        for source in ("lake", "hdb"):
            ours, found = best_of(5, partial(hour_by_tickgate, folder / source, symbol))
            if not found == expected == by_duckdb:
                raise SystemExit(f"{source}: tickgate read {found}, Polars {expected} and DuckDB {by_duckdb}")
            times = (f"{timing.wall_s * 1000:.0f} ms" for timing in (ours, polars, duck))
            ratio = min(polars.wall_s, duck.wall_s) / ours.wall_s
            row(source, f"{rows:,}", rank + 1, f"{found[0]:,}", *times, f"{ratio:.1f}x")


def make_csvs(folder: Path, rows: int) -> None:
    if (folder / "sorted.csv").exists():
        return
    folder.mkdir(parents=True, exist_ok=True)
    ticks = pl.from_arrow(pa.Table.from_batches(session(rows)))
    days = pl.Series(np.random.default_rng(2).integers(0, CSV_DATES, rows))
    ticks = ticks.with_columns(time=pl.lit(DATE).cast(pl.Datetime("ns")) + pl.duration(days=days) + pl.col("time"))
    ticks.write_csv(folder / "shuffled.csv")
    ticks.sort("time").write_csv(folder / "sorted.csv")


def compare_csvs(folder: Path, rows: int) -> None:
    in_order_s, shuffled_s = (export(folder / f"{name}.csv", folder / name) for name in ("sorted", "shuffled"))
    found = [totals(pl.read_delta(str(folder / name / "trade"), columns=["size"])) for name in ("sorted", "shuffled")]
    if found[0] != found[1] or found[0][0] != rows:
        raise SystemExit(f"the lakes of {rows:,} rows hold {found}")
    row(f"{rows:,}", CSV_DATES, f"{in_order_s:.1f} s", f"{shuffled_s:.1f} s", f"{shuffled_s / in_order_s:.2f}x")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true")
    parser.add_argument("--folder", type=Path)
    given = parser.parse_args()
    divisors = (10, 1) if given.full else (10,)
    with tempfile.TemporaryDirectory() as temporary:
        folder = given.folder or Path(temporary)
        heading(
            "One symbol's hour", "Source", "Ticks", "Symbol's rank", "Rows", "tickgate", "Polars", "DuckDB", "Ratio"
        )
        for rows in (TICKS // divisor for divisor in divisors):
            make_day(folder / f"day-{rows}", rows)
            compare_hours(folder / f"day-{rows}", rows)
        heading("Exporting a CSV with shuffled dates", "Rows", "Dates", "Sorted", "Shuffled", "Shuffled / sorted")
        for rows in (CSV_ROWS // divisor for divisor in divisors):
            make_csvs(folder / f"csv-{rows}", rows)
            compare_csvs(folder / f"csv-{rows}", rows)


if __name__ == "__main__":
    main()
