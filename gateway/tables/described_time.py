"""`time_format` and `date_column` for rows of a feed, log or HDB. A file's reader has already gone by them."""

import datetime as dt

import pyarrow as pa
import pyarrow.compute as pc

from aggregations.columns import find_column
from gateway.common.time_format import NO_COLUMN, read_times
from gateway.config import TableSettings
from gateway.errors import ConfigError
from gateway.tables.raw_batches import TIME_OF_DAY
from lake.columns import DATE


def with_described_time(
    batch: pa.RecordBatch, time: str | None, settings: TableSettings, date: dt.date
) -> tuple[pa.RecordBatch, dict[str, pa.Array]]:
    """The rows with their time column as the settings describe it; and, by reason, those that do not fit."""
    unfit: dict[str, pa.Array] = {}
    if time is None or not (settings.time_format or settings.date_column):
        return batch, unfit
    index = batch.schema.names.index(time)
    times = batch.column(index)
    if TIME_OF_DAY in (batch.schema.field(index).metadata or ()) or pa.types.is_null(times.type):
        return batch, unfit
    if settings.time_format and not (pa.types.is_temporal(times.type) or pa.types.is_nested(times.type)):
        times, unfit[f"{time} does not fit the time format"] = read_times(times, settings.time_format)
    is_partition_column = settings.date_column == DATE and DATE not in batch.schema.names  # an HDB's rows lack it
    if pa.types.is_duration(times.type) and settings.date_column not in (None, NO_COLUMN) and not is_partition_column:
        if (name := find_column("time", batch.schema.names, settings.date_column)) is None:
            raise ConfigError(
                f"there is no column {settings.date_column!r}; set --date-column, or date_column, "
                f"to one of {', '.join(batch.schema.names)}"
            )
        dates = batch[name]
        if not pa.types.is_temporal(dates.type):
            digits = pc.replace_substring_regex(dates.cast(pa.string()), "[-./]", "")
            dates, unfit[f"{name} is not a date"] = read_times(digits, "%Y%m%d")
        midnights = dates.cast(pa.date32(), safe=False).fill_null(date).cast(pa.timestamp("ns"))
        times = pc.add_checked(midnights, times.cast(pa.duration("ns")))
    return batch.set_column(index, time, times), {reason: rows for reason, rows in unfit.items() if rows.true_count}
