"""The flags that every command reading a SOURCE shares. Each is optional: give it the default None."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

if TYPE_CHECKING:
    from gateway.config import Settings
    from gateway.sources import SourceOptions

SOURCE_HELP = (
    "A tickerplant log or a folder of them, an HDB, a CSV, JSON Lines or Parquet file, a Delta table, "
    "or kdb://host:port/table."
)


def _flag(name: str, metavar: str, text: str) -> Any:
    return typer.Option(name, metavar=metavar, help=text, rich_help_panel="Source", show_default=False)


SourcesArgument = Annotated[list[str], typer.Argument(metavar="SOURCE...", help=SOURCE_HELP, show_default=False)]
ConfigFlag = Annotated[Path | None, _flag("--config", "FILE", "Take the zone, tables and lake from a tickgate.toml.")]
TimezoneFlag = Annotated[str | None, _flag("--timezone", "ZONE", "The zone of zoneless times: America/New_York.")]
TableFlag = Annotated[
    list[str] | None, _flag("--table", "NAME", "Read this table (repeatable), or name a file's table (default: trade).")
]
FromFlag = Annotated[str | None, _flag("--from", "DATE", "The first date to read.")]
ToFlag = Annotated[str | None, _flag("--to", "DATE", "The last date to read.")]
DateFlag = Annotated[str | None, _flag("--date", "DATE", "The one date to read, or the date of a source with none.")]
SchemaFlag = Annotated[str | None, _flag("--schema", "PATH", "A sym.q or an HDB that names a log's columns.")]
ColumnsFlag = Annotated[
    str | None, _flag("--columns", "A,B,...", "The column names of one table in a log, or of a CSV with no header.")
]
SymbolFlag = Annotated[str | None, _flag("--symbol", "SYM", "The symbol of a file that has no symbol column.")]


def source_options(
    settings: Settings | None = None,
    *,
    timezone: str | None = None,
    table: list[str] | None = None,
    first_date: str | None = None,
    last_date: str | None = None,
    date: str | None = None,
    schema: str | None = None,
    columns: str | None = None,
    symbol: str | None = None,
    time_column: str | None = None,
    sym_column: str | None = None,
) -> SourceOptions:
    """The flags' values over `settings` (from --config), whose lake, if any, can name a log's columns."""
    from gateway.sources.options import SourceOptions, StoredSchemas, parse_date

    lake = settings.lake if settings else None
    return SourceOptions(
        timezone=timezone or (settings.feed.timezone if settings else None),
        tables=tuple(table or ()),
        first_date=parse_date(first_date, "--from") if first_date else None,
        last_date=parse_date(last_date, "--to") if last_date else None,
        date=parse_date(date, "--date") if date else None,
        schema=schema,
        columns=tuple(name.strip() for name in columns.split(",")) if columns else (),
        symbol=symbol,
        time_column=time_column,
        sym_column=sym_column,
        storage_options=lake.storage_options if lake else {},
        stored_schema=StoredSchemas(lake.uri, lake.storage_options) if lake else None,
    )
