"""`asof` beside pandas, Polars, DuckDB and chDB: `python -m benchmarks.joins [--full]`.

Each starts from its own kind of frame, made untimed. The peers get every advantage that still gives our answer: they
may assume the order that the ticks are in, and need not keep the trades' order, nor give the quote's time.
`--full` has ten times the rows, and needs 20 GB.
"""

import argparse
import warnings
from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import pandas as pd
import polars as pl
import pyarrow as pa

from aggregations import asof
from benchmarks.harness import best_of, heading, row
from benchmarks.market import draw_symbols

OPEN_NS, SESSION_NS = 1_709_303_400 * 10**9, 390 * 60 * 10**9
ORDERS, KEYS = ("time", "HDB", "1% late"), ("integers", "categories", "text")
PEERS = ("pandas", "Polars", "DuckDB", "chDB")
_SQL = "select t.*, q.bid, q.ask from {trades} t asof left join {quotes} q on t.sym = q.sym and t.time >= q.time"


def make_ticks(rows: int, symbols: int, order: str, values: tuple[str, ...]) -> pa.Table:
    """A day in which the n-th busiest symbol is 1/n as busy as the first. No times are tied."""
    random, spacing_ns = np.random.default_rng(rows), SESSION_NS // rows
    times = np.arange(OPEN_NS, OPEN_NS + rows * spacing_ns, spacing_ns)
    times += random.integers(0, spacing_ns, rows, np.int32)
    by_rank = random.permutation(symbols).astype(np.int16 if symbols < 2**15 else np.int32)
    codes = by_rank[draw_symbols(random, symbols, rows, "ordered")]
    if order == "HDB":
        times, codes = times[np.argsort(codes, kind="stable")], np.sort(codes, kind="stable")
    elif order == "1% late":
        times[random.integers(0, rows, rows // 100)] -= random.integers(0, 10**9, rows // 100)
    return pa.table({"time": times.view("M8[ns]"), "sym": codes, **{name: random.random(rows) for name in values}})


def with_keys(ticks: pa.Table, symbols: int, keys: str) -> pa.Table:
    names = pa.array([np.base_repr(36**3 + 13 * code, 36) for code in range(symbols)])
    encoded = pa.DictionaryArray.from_arrays(ticks["sym"].chunk(0), names)
    return (
        ticks
        if keys == "integers"
        else ticks.set_column(1, "sym", encoded.cast("string") if keys == "text" else encoded)
    )


def as_pandas(ticks: pa.Table) -> pd.DataFrame:
    return ticks.to_pandas(split_blocks=True)


def by_pandas(trades: pd.DataFrame, quotes: pd.DataFrame, order: str) -> pd.DataFrame:
    if order != "time":
        trades, quotes = trades.sort_values("time"), quotes.sort_values("time")
    return pd.merge_asof(trades, quotes, on="time", by="sym")


def by_polars(trades: pl.DataFrame, quotes: pl.DataFrame, order: str, engine: Any) -> pl.DataFrame:
    left, right = (ticks.lazy().sort("time") if order == "1% late" else ticks.lazy() for ticks in (trades, quotes))
    return left.join_asof(right, on="time", by="sym", check_sortedness=False).collect(engine=engine)


def by_duckdb(trades: pa.Table, quotes: pa.Table) -> pa.Table:
    import duckdb

    return duckdb.sql(_SQL.format(trades="trades", quotes="quotes")).to_arrow_table()


def by_chdb(trades: pa.Table, quotes: pa.Table) -> pa.Table:
    """chDB finds the tables among its caller's variables."""
    import chdb

    return chdb.query(_SQL.format(trades="Python(trades)", quotes="Python(quotes)"), "ArrowTable")


def fingerprint(joined: Any) -> float:
    price, bid = (np.nan_to_num(joined[name].to_numpy().astype(float, copy=False)) for name in ("price", "bid"))
    return float(price @ bid)


def seconds(work: Callable[[], Any], expected: float) -> float:
    """The best of several runs, the fewer the longer it takes. The first is checked."""
    first, joined = best_of(1, work)
    assert np.isclose(fingerprint(joined), expected, rtol=1e-11), "the answers differ"
    del joined
    return min([first.wall_s, *(best_of(1, work)[0].wall_s for _ in range(min(int(2 / first.wall_s), 5)))])


def compare(trades: pa.Table, quotes: pa.Table, order: str, peers: list[str]) -> list[str]:
    expected = fingerprint(asof(trades, quotes))
    ours, theirs = [seconds(partial(asof, trades, quotes), expected)], {}
    frames = as_pandas(trades), as_pandas(quotes)
    ours.append(seconds(partial(asof, *frames), expected))
    if "pandas" in peers:
        theirs["pandas"] = seconds(partial(by_pandas, *frames, order), expected)
    frames = pl.DataFrame(trades), pl.DataFrame(quotes)
    ours.append(seconds(partial(asof, *frames), expected))
    if "Polars" in peers:
        engines = ("in-memory", "streaming") if order == "time" else ("in-memory",)
        theirs["Polars"] = min(seconds(partial(by_polars, *frames, order, engine), expected) for engine in engines)
    for name, join in ("DuckDB", by_duckdb), ("chDB", by_chdb):
        if name in peers:
            theirs[name] = seconds(partial(join, trades, quotes), expected)
    cells = [f"{1000 * each:,.0f}" if each else "" for each in (*ours, *map(theirs.get, PEERS))]
    if not theirs:
        return [*cells, ""]
    # Each peer is held against our time on its own kind of frame.
    on_arrow, on_pandas, on_polars = ours
    ratio = min(
        taken / {"pandas": on_pandas, "Polars": on_polars}.get(name, on_arrow) for name, taken in theirs.items()
    )
    return [*cells, f"{ratio:.1f}x"]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--full", action="store_true", help="20 M trades and 120 M quotes")
    parser.add_argument("--trades", type=int, default=2_000_000, help="there are six times as many quotes")
    parser.add_argument("--symbols", type=int, default=5000)
    parser.add_argument("--orders", nargs="*", default=ORDERS, choices=ORDERS)
    parser.add_argument("--keys", nargs="*", default=KEYS, choices=KEYS)
    parser.add_argument("--peers", nargs="*", default=PEERS, choices=PEERS)
    arguments = parser.parse_args()
    rows, symbols = arguments.trades * (10 if arguments.full else 1), arguments.symbols
    warnings.simplefilter("ignore", FutureWarning)
    heading(
        f"asof on {rows:,} trades and {6 * rows:,} quotes in {symbols:,} symbols, ms",
        *("Order", "Keys", "tickgate on Arrow", "on pandas", "on Polars", *PEERS, "Least ratio, on one kind of frame"),
    )
    for order in arguments.orders:
        tables = make_ticks(rows, symbols, order, ("price",)), make_ticks(6 * rows, symbols, order, ("bid", "ask"))
        for keys in arguments.keys:
            row(order, keys, *compare(*(with_keys(ticks, symbols, keys) for ticks in tables), order, arguments.peers))
        del tables


if __name__ == "__main__":
    main()
