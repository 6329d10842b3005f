"""`ohlc`: bars from a pandas, Polars or Arrow frame, as a frame of the same kind."""

import sys
import warnings
from collections import Counter
from contextlib import suppress
from functools import lru_cache
from itertools import islice
from typing import Any

import pyarrow as pa

from aggregations.bars.report import describe, nothing_left
from aggregations.bars.rollup import Rollup
from aggregations.bars.shards import table_bars
from aggregations.bars.spec import BarSpec, check_zone
from aggregations.bars.stored_rows import check_zone_is_known, in_row_order, with_nanoseconds
from aggregations.errors import BarError, BarWarning

_SMALL_CHUNK_ROWS = 8192


def ohlc(
    ticks: Any,
    /,
    spec: BarSpec | None = None,
    *,
    timezone: str | None = None,
    tally: Counter[str] | None = None,
    **settings: Any,
) -> Any:
    """The bars of `ticks`, by symbol and then time: pandas from pandas, Polars from Polars, else an Arrow table.

    A table of bars, given instead of ticks, is rolled up into longer ones.

    Give a `BarSpec`, or its settings: `ohlc(frame, window="5m")`. `timezone` is that of zoneless times; without it
    they give zoneless bars. Ticks left out are counted in `tally`; with none given, faulty ones raise a `BarWarning`.
    Raises `BarError` if a setting or column cannot work, or if every tick is left out.
    """
    spec = chosen_spec(spec, timezone, settings)
    # A library that is not yet imported cannot have made the frame.
    pandas, polars = sys.modules.get("pandas"), sys.modules.get("polars")
    is_pandas = pandas is not None and isinstance(ticks, pandas.DataFrame)
    is_polars = polars is not None and isinstance(ticks, (polars.DataFrame, polars.LazyFrame))
    table = _from_pandas(ticks, spec) if is_pandas else _from_polars(ticks, spec) if is_polars else _from_arrow(ticks)

    counts = Counter[str]()
    bars = _bars(table, spec, timezone, counts)
    if table.num_rows and not bars.num_rows:
        raise nothing_left(counts)
    if tally is not None:
        tally.update(counts)
    elif counts and (faults := describe(counts, faults_only=True)):
        warnings.warn("; ".join(faults), BarWarning, stacklevel=2)
    if is_pandas:
        return bars.to_pandas(date_as_object=False)
    return polars.from_arrow(bars, rechunk=False) if polars and is_polars else bars


def chosen_spec(spec: BarSpec | None, timezone: str | None, settings: dict[str, Any]) -> BarSpec:
    """The spec that a call gave, whole or as settings. Checks the call's zone too."""
    if spec is None:
        spec = _spec_of(settings)
    elif settings or not isinstance(spec, BarSpec):
        raise BarError("give either a BarSpec or settings by name, like ohlc(frame, window='1m')")
    if timezone is not None:
        check_zone("timezone", timezone)
    return spec


def _spec_of(settings: dict[str, Any]) -> BarSpec:
    with suppress(TypeError):
        return _cached_spec(**{name: _hashable(value) for name, value in settings.items()})
    if unknown := settings.keys() - BarSpec.__dataclass_fields__.keys():
        raise BarError(f"{min(unknown)}: no such setting; the settings are {', '.join(BarSpec.__dataclass_fields__)}")
    return BarSpec(**settings)


def _hashable(setting: Any) -> Any:
    if isinstance(setting, dict):
        return tuple(setting.items())
    return tuple(setting) if isinstance(setting, list) else setting


_cached_spec = lru_cache(maxsize=64, typed=True)(BarSpec)


def _bars(table: pa.Table | pa.RecordBatch, spec: BarSpec, timezone: str | None, tally: Counter[str]) -> pa.Table:
    rollup, wanted = _reading(spec, tuple(table.column_names))
    table = table if len(wanted) == table.num_columns else table.select(wanted)
    if isinstance(table, pa.Table) and table.column(0).num_chunks > max(1, len(table) / _SMALL_CHUNK_ROWS):
        table = table.combine_chunks()
    if (rollup and "date" in wanted) or {"_seq", f"{wanted[0]}_ns"}.issubset(wanted):
        check_zone_is_known(table, wanted[0], spec, timezone)
    if rollup:
        short = rollup.in_time_order(pa.table(with_nanoseconds(table)))
        return rollup.finished(table_bars(short, rollup.spec, timezone, tally, rollup.partial))
    return table_bars(in_row_order(with_nanoseconds(table)) if "_seq" in wanted else table, spec, timezone, tally)


@lru_cache(maxsize=64)
def _reading(spec: BarSpec, names: tuple[str, ...]) -> tuple[Rollup | None, list[str]]:
    """How to roll these up, if they are bars; and the columns worth converting, the time first."""
    rollup = Rollup.of(spec, names)
    needed = rollup.columns if rollup else spec.needed_columns(names)
    twins = {f"{name}_ns" for name in needed}
    dating = [name for name in names if name.lower() in ("date", "_seq") or name in twins]
    return rollup, list(dict.fromkeys(needed + dating))


def _from_pandas(frame: Any, spec: BarSpec) -> pa.Table:
    index, labels = frame.index, frame.columns.tolist()
    names = [str(label) for label in labels]
    levels = {str(name): level for level, name in enumerate(index.names) if name is not None and name not in names}
    if index.name is None and index.dtype.kind == "M":
        try:
            spec.time_column(names)
        except BarError:
            levels["time"] = 0
    columns, all_names = {}, (*names, *levels)
    rollup, wanted = _reading(spec, all_names)
    # The kernel reads a NaN price itself. Turning them to nulls would cost a pass, and another to turn them back.
    price = None if spec.where or rollup else spec.recipe(all_names).price.column
    for name in wanted:
        values = index.get_level_values(levels[name]) if name in levels else frame[labels[names.index(name)]]
        try:
            keeps_nan = name == price and values.dtype == "float64"
            columns[name] = pa.array(values.to_numpy(), from_pandas=False) if keeps_nan else pa.array(values)
        except (pa.ArrowException, OverflowError) as error:
            raise BarError(f"column {name!r} mixes kinds of value ({error}); give it one type") from None
    return pa.table(columns)


def _from_polars(frame: Any, spec: BarSpec) -> pa.Table:
    _, names = _reading(spec, tuple(frame.collect_schema().names()))
    frame = frame.select(names).collect() if hasattr(frame, "collect") else frame
    return pa.table({name: _polars_column(frame[name]) for name in names})


def _polars_column(column: Any) -> pa.ChunkedArray:
    """Polars renumbers a categorical column to hand it over, which takes longer than making the bars."""
    categories: Any = getattr(column.dtype, "categories", None)
    if hasattr(categories, "to_series") and len(column) > _SMALL_CHUNK_ROWS:
        codes = column.to_physical()
        if (count := (codes.max() or 0) + 1) < len(column) // 32:  # other frames may have added a great many
            names = pa.array(list(islice(categories, count)), pa.string())
            chunks = pa.chunked_array(codes).chunks
            return pa.chunked_array([pa.DictionaryArray.from_arrays(chunk, names, safe=False) for chunk in chunks])
    return pa.chunked_array(column)


def _from_arrow(ticks: Any) -> pa.Table | pa.RecordBatch:
    if isinstance(ticks, (pa.Table, pa.RecordBatch)):
        return ticks
    if not hasattr(ticks, "__arrow_c_stream__"):
        raise BarError(f"ticks must be a pandas, Polars or Arrow frame, not {type(ticks).__name__}")
    return pa.table(ticks)
