"""The kinds of bar that are measured, and each in Polars."""

from typing import Any

import polars as pl

MINUTE_NS, DAY_NS = 60 * 10**9, 86_400 * 10**9
OPEN_NS, LUNCH_NS, RESUME_NS, CLOSE_NS = (minutes * MINUTE_NS for minutes in (570, 690, 780, 900))
VOLUME = 50_000
KINDS: dict[str, dict[str, Any]] = {
    "plain": {"window": "1m"},
    "session": {"window": "7m", "sessions": "09:30-11:30,13:00-15:00"},
    "overlapping": {"window": "5m", "step": "1m"},
    "volume": {"volume": VOLUME},
}


def polars_bars(ticks: pl.LazyFrame, kind: str) -> pl.LazyFrame:
    time, price, size = pl.col("time"), pl.col("price"), pl.col("size")
    ticks, key, spans = ticks.set_sorted("time"), time.dt.truncate("1m"), []
    if kind == "session":
        time_ns = time.cast(pl.Int64)
        of_day = time_ns % DAY_NS
        ticks = ticks.filter(of_day.is_between(OPEN_NS, LUNCH_NS) | of_day.is_between(RESUME_NS, CLOSE_NS))
        since_open = of_day - pl.when(of_day <= LUNCH_NS).then(OPEN_NS).otherwise(RESUME_NS)
        key = (time_ns - since_open % (7 * MINUTE_NS)).cast(pl.Datetime("ns"))
    elif kind == "volume":
        key, spans = size.cum_sum().over("sym") // VOLUME, [time.first().alias("start"), time.last().alias("end")]
    bars = (
        ticks.with_columns(key=key, turnover=price * size)
        .group_by("sym", "key")
        .agg(
            *spans,
            open=price.first(),
            high=price.max(),
            low=price.min(),
            close=price.last(),
            volume=size.sum(),
            turnover=pl.col("turnover").sum(),
            trades=pl.len(),
        )
    )
    if kind == "overlapping":
        bars = (
            bars.sort("sym", "key")
            .group_by_dynamic("key", every="1m", period="5m", offset="-4m", group_by="sym")
            .agg(
                pl.col("open").first(),
                pl.col("high").max(),
                pl.col("low").min(),
                pl.col("close").last(),
                pl.col("volume", "turnover", "trades").sum(),
            )
        )
    return bars.with_columns(vwap=pl.col("turnover") / pl.col("volume")).drop("turnover")
