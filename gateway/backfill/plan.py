"""What a run will do, settled before anything is written, so that a wrong flag costs no time and leaves no trace."""

import datetime as dt
import difflib
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

import pyarrow as pa

import aggregations
from aggregations import BarSpec
from gateway.backfill.bars import open_bar_table
from gateway.backfill.reading import SourceTable
from gateway.config import LakeSettings, Settings, bars_from_flag
from gateway.errors import ConfigError, TickgateError, UsageError
from gateway.sources import Source, SourceOptions, open_sources
from gateway.sources.source import Columns
from lake import Lake
from lake.nanoseconds import leaf_type
from lake.table import Table

DELTA = "delta"
_SAMPLED_DATES = 16
_NEIGHBOURS = dt.timedelta(3)  # as far as the ticks of a touched bar date can lie from the date that touched it


@dataclass(frozen=True)
class Request:
    """`settings` has the lake, the selections and any bars of a settings file. The rest are the flags of `export`."""

    locations: Sequence[str]
    options: SourceOptions
    settings: Settings
    bars: Sequence[str] = ()
    ticks: bool = True
    replace: bool = False
    file_format: str = DELTA
    jobs: int | None = None
    dry_run: bool = False

    @property
    def lake_settings(self) -> LakeSettings:
        if self.settings.lake is None:
            raise UsageError("give the lake, as --lake URI or under [lake] in --config")
        return self.settings.lake

    @cached_property
    def lake(self) -> Lake:
        return Lake(self.lake_settings.uri, self.lake_settings.storage_options)


@dataclass(frozen=True)
class TablePlan:
    table: SourceTable
    estimates: dict[dt.date, int]
    """The rows expected of each date, newest first: the order in which they are committed."""
    schema: pa.Schema
    """The stamped columns, as far as they are known."""
    keeps_ticks: bool
    bars: dict[str, BarSpec] = field(default_factory=dict)

    @property
    def time_columns(self) -> tuple[str, ...]:
        return tuple({spec.time_column(self.schema) for spec in self.bars.values()})


class Planner:
    def __init__(self, request: Request) -> None:
        self.notes: list[str] = []
        self._request = request
        self._lake = request.lake
        self._is_delta = request.file_format == DELTA
        self._sources: dict[str | None, Source] = {}

    def for_export(self) -> list[TablePlan]:
        self._check_lake()
        request, tables = self._request, self._tables()
        self._check_selections(tables)
        bars = self._bars(tables)
        if not request.ticks and not any(bars.values()):
            raise UsageError("--no-ticks leaves nothing to export: add --bars 1m")
        kept = [name for name in tables if request.ticks and request.lake_settings.takes(name)]
        plans = [self._plan(name, name in kept, bars[name]) for name in tables if name in kept or bars[name]]
        for plan in plans if self._is_delta else ():
            for table in self._lake_tables(plan.table.name, plan.bars)[0 if plan.keeps_ticks else 1 :]:
                table.check()
        return self._not_empty([self._checked(self._sampled(plan)) for plan in plans if plan.estimates], plans)

    def for_verify(self) -> list[TablePlan]:
        plans = [self._plan(name, True, {}) for name in self._tables() if self._request.lake_settings.takes(name)]
        return self._not_empty([plan for plan in plans if plan.estimates], plans)

    def with_neighbours(self, plan: TablePlan) -> SourceTable:
        """The table with the dates beside those asked for, which their bars may need."""
        options = self._options(plan.table.timezone)
        if not (options.date or options.first_date or options.last_date):
            return plan.table
        first_date, last_date = min(plan.estimates) - _NEIGHBOURS, max(plan.estimates) + _NEIGHBOURS
        with suppress(TickgateError):  # --date may be the only date that the source has
            wider = replace(options, date=None, first_date=first_date, last_date=last_date)
            source = open_sources(self._request.locations, wider)
            source.dates(plan.table.name)
            return replace(plan.table, source=source)
        return plan.table

    def _check_lake(self) -> None:
        self._lake.probe()
        for location in self._request.locations:
            if "://" not in self._lake.uri and Path(self._lake.uri).is_relative_to(Path(location).resolve()):
                raise UsageError(f"the lake {self._lake.uri} is inside the source {location}: put it elsewhere")

    def _check_selections(self, tables: list[str]) -> None:
        """A misspelt [tables.NAME] would store the columns that it was meant to leave out."""
        settings = self._request.settings
        if others := set(settings.tables).difference(tables, settings.feed.tables or ()):
            unselected = {name.lower(): name for name in tables if name not in settings.tables}
            for name in sorted(others.difference(self._lake.tick_table_names())):
                if meant := difflib.get_close_matches(name.lower(), unselected, n=1):
                    raise ConfigError(
                        f"tables.{name}: there is no such table; did you mean {unselected[meant[0]]}? "
                        "If it is another of the feed's, list it in feed.tables"
                    )
                self.notes.append(f"tables.{name} was not used, since this export has no such table")

    def _lake_tables(self, name: str, bars: dict[str, BarSpec]) -> list[Table]:
        """The table of ticks, then those of its bars."""
        timezone = self._request.options.timezone
        bar_tables = [open_bar_table(self._lake, bar, spec, timezone) for bar, spec in bars.items()]
        return [self._lake.ticks(name, timezone), *bar_tables]

    def _options(self, timezone: str | None) -> SourceOptions:
        options = self._request.options
        return replace(options, timezone=timezone, stored_schema=options.stored_schema if self._is_delta else None)

    def _source(self, timezone: str | None) -> Source:
        """The zone decides which date a file's row belongs to, so each zone needs its own source."""
        if timezone not in self._sources:
            self._sources[timezone] = open_sources(self._request.locations, self._options(timezone))
        return self._sources[timezone]

    def _tables(self) -> list[str]:
        options, of_feed = self._request.options, self._request.settings.feed.tables
        source = self._source(options.timezone)
        if not (tables := source.tables()):
            raise TickgateError(f"{source.name} holds no rows")
        return [name for name in tables if options.tables or of_feed is None or name in of_feed]

    def _bars(self, tables: list[str]) -> dict[str, dict[str, BarSpec]]:
        """Each table's bar tables, by name."""
        request, settings = self._request, self._request.settings
        bars: dict[str, dict[str, BarSpec]] = {name: {} for name in tables}
        flagged = dict(bars_from_flag(flag, tables) for flag in request.bars)
        for name in flagged.keys() & settings.bars.keys():
            if flagged[name].spec.identity() != settings.bars[name].spec.identity():
                raise UsageError(f"--bars and --config both define {name}, in different ways: leave one out")
        for name, bar in (flagged | {n: b for n, b in settings.bars.items() if request.lake_settings.takes(n)}).items():
            # "The only table" is the feed's, not this run's: one table's ticks must not replace another's bars.
            table = bar.table or bar.source(settings.feed.tables or sorted({*tables, *self._lake.tick_table_names()}))
            if name in tables:
                raise UsageError(f"the bar table {name} has the name of a table of ticks: give it another in --config")
            if table in tables:
                bars[table][name] = bar.spec
            else:
                self.notes.append(f"{name} is left as it is, since this export has no {table}")
        return bars

    def _plan(self, name: str, keeps_ticks: bool, bars: dict[str, BarSpec]) -> TablePlan:
        timezone = self._request.options.timezone
        stored = None
        if self._is_delta:
            tables = self._lake_tables(name, bars)
            recorded = [table.timezone() for table in tables]  # each refuses another zone or spec
            timezone, stored = timezone or next(filter(None, recorded), None), tables[0].schema()
        timezone = timezone or self._source(None).timezone
        source = self._source(timezone)
        estimates = {date: source.estimate_rows(name, date) for date in reversed(source.dates(name))}
        table = SourceTable(source, name, timezone, self._request.settings.selection(name), stored)
        return TablePlan(table, estimates, stored or pa.schema([]), keeps_ticks, bars)

    def _sampled(self, plan: TablePlan) -> TablePlan:
        """A new table gets types that hold all of its years, whichever date happens to be committed first."""
        is_new = plan.table.stored_schema is None
        dates = list(plan.estimates)
        schema = sampled_schema(plan.table, dates if is_new else dates[:1]) or plan.schema
        if is_new and self._is_delta and len(schema):
            plan = replace(plan, table=replace(plan.table, stored_schema=schema))
        return replace(plan, schema=schema)

    def _checked(self, plan: TablePlan) -> TablePlan:
        table = plan.table
        if not len(plan.schema):  # No sampled date could be read. Each will say why.
            return plan
        if table.timezone is None:
            for column in plan.schema:
                if pa.types.is_timestamp(kind := leaf_type(column.type)) and kind.tz is None:
                    raise UsageError(
                        f"the times in {table.name}.{column.name} carry no zone: "
                        "give the feed's, as in --timezone America/New_York"
                    )
            plan = replace(plan, table=replace(table, timezone="UTC"))
        for spec in plan.bars.values():
            nulls = [pa.nulls(1, kind) for kind in plan.schema.types]
            engine = aggregations.BarEngine(spec, plan.table.timezone, live=False)
            engine.dates_of(pa.record_batch(nulls, schema=plan.schema))
        return plan

    def _not_empty(self, plans: list[TablePlan], candidates: list[TablePlan]) -> list[TablePlan]:
        if not candidates:
            raise UsageError("feed.tables or lake.tables in --config leave out every table of the source: add one")
        if not plans:
            raise TickgateError(f"{candidates[0].table.source.name} has no rows on the dates asked for")
        return plans


def sampled_schema(table: SourceTable, dates: Sequence[dt.date], columns: Columns = None) -> pa.Schema:
    """Stamped columns wide enough for some dates spread over these. None at all, if no such date can be read."""
    sample = [*dates[: -1 : len(dates) // _SAMPLED_DATES + 1], *dates[-1:]]
    return _widest(list(_first_schemas(table, sample, columns)))


def _first_schemas(table: SourceTable, dates: Sequence[dt.date], columns: Columns) -> Iterator[pa.Schema]:
    """The stamped columns of each date's first rows. A mistake that spoils them all is the user's, and is raised."""
    mistakes = []
    for date in dates:
        stamper = table.stamper(Counter())
        try:
            if next(stamper.stamp_all(table.source.read(table.name, date, Counter(), columns), date), None) is not None:
                yield stamper.schema
        except (UsageError, ConfigError) as error:
            mistakes.append(error)
        except (TickgateError, OSError):
            pass  # Its task will meet it again, and only that date fails.
    if mistakes and len(mistakes) == len(dates):
        raise mistakes[0]


def _widest(schemas: list[pa.Schema]) -> pa.Schema:
    """Every column, with a type that holds all of its others; where there is none, with the first schema's."""
    columns: dict[str, pa.Field] = {}
    for column in (column for schema in schemas for column in schema):
        known = columns.setdefault(column.name.lower(), column)
        with suppress(pa.ArrowException):
            both = [pa.schema([known]), pa.schema([column.with_name(known.name)])]
            columns[column.name.lower()] = pa.unify_schemas(both, promote_options="permissive").field(0)
    return pa.schema(columns.values())
