"""Bars as the JSON rows that the live page and Grafana draw. NaN and infinity become null."""

import polars as pl
import pyarrow as pa


def bars_json(bars: pa.Table, from_ms: int | None, to_ms: int | None) -> str:
    """The bars that touch a span, oldest first, with times in milliseconds since 1970."""
    if not bars.num_rows:
        return "[]"
    rows = pl.DataFrame(bars).sort("date", "bar" if "bar" in bars.schema.names else "start")
    rows = rows.with_columns(pl.col("start", "end").dt.epoch("ms"))
    if from_ms is not None:
        rows = rows.filter(pl.col("end") >= from_ms)
    if to_ms is not None:
        rows = rows.filter(pl.col("start") <= to_ms)
    return rows.drop("sym").write_json()


def symbols_json(bars: pa.Table) -> str:
    """Each symbol with its last price, busiest first."""
    if not bars.num_rows:
        return "[]"
    symbols = (
        pl.DataFrame(bars.select(["sym", "start", "close", "trades"]))
        .group_by(pl.col("sym").cast(pl.String))
        .agg(pl.col("close").sort_by("start", maintain_order=True).last(), pl.col("trades").sum())
    )
    return symbols.sort("trades", "sym", descending=[True, False]).write_json()
