"""A date's symbols, each with its last price and its number of trades, in a form that is quick to search. No I/O."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np
import polars as pl
import pyarrow as pa
from numpy.typing import NDArray

from gateway.web.series import BarShape, as_frame, is_ahead

SYMBOLS_LISTED = 10_000
_GATHERED_ROWS = 2**21  # so that a date of any size is summed in bounded memory
_TOTALS = {"sym": pl.String, "through": pl.Int64, "close": pl.Float64, "trades": pl.Int64}
_NEVER = np.iinfo(np.int64).min


def needed_columns(shape: BarShape) -> list[str]:
    return [shape.symbol, "start", "close", "trades"]


def stored_totals(shape: BarShape, batches: Iterable[pa.RecordBatch]) -> pl.DataFrame:
    """A row for each symbol. `through` is the start of its last bar, in nanoseconds."""
    totals = pl.DataFrame(schema=_TOTALS)
    gathered: list[pa.RecordBatch] = []
    room = _GATHERED_ROWS
    for batch in batches:
        gathered.append(batch)
        if (room := room - len(batch)) <= 0:
            totals = _summed([pl.concat([totals, _as_totals(shape, as_frame(gathered))])])
            gathered, room = [], _GATHERED_ROWS
    return _summed([pl.concat([totals, _as_totals(shape, as_frame(gathered))])])


@dataclass(frozen=True)
class Matches:
    best: str | None
    text: str
    """The matches as JSON rows."""
    matching: int
    symbols: int


class SymbolIndex:
    """Sorting every name would cost more than all the rest, so only those that are listed are put in order."""

    def __init__(
        self, shape: BarShape, stored: pl.DataFrame | None, recent: Sequence[pl.DataFrame], clock_ns: int
    ) -> None:
        """`recent` are bars from memory, the older sources first. They may repeat the stored ones, and each other."""
        priced = pl.when(~is_ahead(clock_ns)).then("close")
        layers = [_as_totals(shape, bars.with_columns(close=priced)) for bars in recent if bars.height]
        totals = stored if stored is not None else pl.DataFrame(schema=_TOTALS)
        totals = _summed([totals, *layers]) if layers else totals
        self._rows = totals.drop("through").rechunk()
        self._listed = _busiest(self._rows.with_row_index("place"), SYMBOLS_LISTED)
        self._listed_places = self._listed.drop_in_place("place")
        self._lower = self._rows["sym"].str.to_lowercase()

    def search(self, typed: str, limit: int) -> Matches:
        """The exact name, then those that start so, then those that hold it, in any letter case and busiest first."""
        rows, wanted = self._rows, typed.lower()
        if typed:
            holds, starts = self._lower.str.contains(wanted, literal=True), self._lower.str.starts_with(wanted)
            equals = self._lower == wanted
            best = _busiest(rows.filter(equals), rows.height).sort(pl.col("sym") != typed, maintain_order=True)
            for rank in (starts & ~equals, holds & ~starts):
                if best.height < limit:
                    best = pl.concat([best, self._busiest_of(rank, limit - best.height)])
            matching = int(holds.sum())
        else:
            best, matching = self._listed if limit <= SYMBOLS_LISTED else self._all_in_order, rows.height
        return Matches(next(iter(best["sym"].head(1)), None), best.head(limit).write_json(), matching, rows.height)

    def _busiest_of(self, is_match: pl.Series, count: int) -> pl.DataFrame:
        """Where many match, enough of them are among those that are in order already."""
        listed = self._listed.filter(is_match.gather(self._listed_places))
        return listed.head(count) if listed.height >= count else _busiest(self._rows.filter(is_match), count)

    @cached_property
    def _all_in_order(self) -> pl.DataFrame:
        return _busiest(self._rows, self._rows.height)


def _busiest(rows: pl.DataFrame, count: int) -> pl.DataFrame:
    """In order, and by name where they tie."""
    if rows.height > count:
        rows = rows.top_k(count, by=["trades", "sym"], reverse=[False, True])
    return rows.sort("trades", "sym", descending=[True, False])


def _as_totals(shape: BarShape, bars: pl.DataFrame) -> pl.DataFrame:
    if not bars.height:
        return pl.DataFrame(schema=_TOTALS)
    through = pl.col("start").dt.epoch("ns")
    return bars.select(sym=shape.symbol, through=through, close=pl.col("close").cast(pl.Float64), trades="trades")


def _summed(layers: Sequence[pl.DataFrame]) -> pl.DataFrame:
    """Each layer adds only the rows that are later than all which their symbol has in the layers before."""
    names, all_codes = _numbered(pl.concat([layer["sym"] for layer in layers], rechunk=True))
    count = len(names)
    through, priced_at = np.full(count, _NEVER), np.full(count, _NEVER)
    close, trades = np.full(count, np.nan), np.zeros(count, np.int64)
    for layer, codes in zip(layers, np.split(all_codes, np.cumsum([len(each) for each in layers])[:-1]), strict=True):
        starts, closes = layer["through"].to_numpy(), layer["close"].to_numpy()
        is_later = starts > through[codes]
        np.add.at(trades, codes, layer["trades"].to_numpy() * is_later)
        np.maximum.at(through, codes, starts)
        np.maximum.at(priced_at, codes, np.where(np.isnan(closes), _NEVER, starts))
        is_last = (starts == priced_at[codes]) & ~np.isnan(closes)
        close[codes[is_last]] = closes[is_last]
    columns = {"sym": names, "through": through, "close": close, "trades": trades}
    return pl.DataFrame(columns, schema=_TOTALS)


def _numbered(names: pl.Series) -> tuple[pl.Series, NDArray[np.int64]]:
    """The distinct names, and each row's place among them. Of many names, in half the time of `dictionary_encode`.

    Every row is written to the slot of its name's hash, and takes the row that stays there as its name's spokesman.
    Those that find another name there try again with another hash.
    """
    all_rows = np.arange(len(names), dtype=np.uint32)
    spokesmen, rows, waiting = np.empty_like(all_rows), all_rows, names
    while len(rows):
        table = np.empty(1 << len(rows).bit_length(), np.uint32)
        slots = waiting.hash(seed=len(rows)).to_numpy().view(np.int64) & (len(table) - 1)
        table[slots] = rows
        spokesmen[rows] = found = table.take(slots)
        differs = names.gather(found) != waiting
        rows, waiting = rows[differs.to_numpy()], waiting.filter(differs)
    is_spokesman = spokesmen == all_rows
    return names.filter(is_spokesman), (np.cumsum(is_spokesman) - 1).take(spokesmen)
