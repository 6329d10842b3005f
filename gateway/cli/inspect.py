"""`tickgate inspect`."""

import json
import re
from collections.abc import Iterable
from contextlib import suppress
from dataclasses import asdict, replace
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from gateway.cli.flag_groups import with_flag_groups
from gateway.cli.lake_flags import JsonFlag
from gateway.cli.source_flags import SOURCE_HELP, SourceFlags
from gateway.errors import UsageError

if TYPE_CHECKING:
    from gateway.config import Settings
    from gateway.inventory.lake import LakeInventory
    from gateway.sources import SourceOptions

_WITH_PASSWORD = re.compile(r"\w+://[^/]*:.*@", re.DOTALL)  # an @ alone is no login: abfss://container@account

Found = tuple[dict[str, Any], Iterable[str]]
"""For programs, and for people."""


@with_flag_groups
def inspect(
    what: Annotated[
        list[str] | None, Argument(metavar="[WHAT]...", help=f"A lake; by default the settings'. Or: {SOURCE_HELP}")
    ] = None,
    feed: Annotated[str | None, Option(metavar="HOST:PORT", help="A tickerplant.")] = None,
    log_dir: Annotated[
        str | None, Option(metavar="PATH", help="Where its logs are here, if not where it says.")
    ] = None,
    lake: Annotated[str | None, Option(hidden=True)] = None,  # as every other command takes it
    as_json: JsonFlag = False,
    *,
    flags: SourceFlags,
) -> None:
    """Show what a lake, a source or a tickerplant holds: tables, columns, dates and rows. It reads little."""
    from gateway.config import default_config, load_settings

    places = [*(what or ()), *filter(None, [lake])]
    if places and feed:
        raise UsageError("give a lake, a source or --feed, and only one of them")
    config = flags.config or (None if places or feed else default_config())
    settings = load_settings(config, {"feed": {"address": feed, "log_dir": log_dir, "timezone": flags.timezone}})
    options = flags.options(settings)
    if feed:
        found = _feed(settings)
    elif not places and settings.lake:
        found = _lake(settings.lake.uri, options)
    elif not places:
        raise UsageError("say what to inspect: a lake, a source such as /data/hdb, or --feed HOST:PORT")
    else:
        found = _lake(places[0], options) if _is_lake(places, options) else _source(places, options)
    print(json.dumps(found[0], indent=2, default=str) if as_json else "\n".join(found[1]))


def _is_lake(places: list[str], options: "SourceOptions") -> bool:
    from lake import Lake, LakeError

    if len(places) > 1 or _WITH_PASSWORD.match(places[0]):
        return False
    with suppress(LakeError, NotADirectoryError):  # a source says better what is wrong with the place
        return bool(Lake(places[0], options.storage_options).table_names())
    return False


def _lake(uri: str, options: "SourceOptions") -> Found:
    from gateway.inventory.lake import open_lake, take_inventory
    from gateway.inventory.text import lake_lines

    lake = open_lake(uri, options.storage_options)
    for name in options.tables:
        lake.table(name)  # which refuses one that is not there
    inventory = _narrowed(take_inventory(lake), options)
    return {"kind": "lake", **inventory.as_json()}, lake_lines(inventory)


def _narrowed(inventory: "LakeInventory", options: "SourceOptions") -> "LakeInventory":
    """To the tables and dates asked for. The gaps and rejects stay those of the whole lake."""
    tables = []
    for table in (table for table in inventory.tables if table.name in options.tables or not options.tables):
        dates = [day for day in table.dates if options.wants(day.date)]
        rows, size_bytes = sum(day.rows for day in dates), sum(day.size_bytes for day in dates)
        tables.append(replace(table, dates=dates, rows=rows, size_bytes=size_bytes))
    return replace(inventory, tables=tables)


def _source(places: list[str], options: "SourceOptions") -> Found:
    from gateway.inventory.source import take_source_inventory
    from gateway.inventory.text import source_lines
    from gateway.sources import open_sources

    inventory = take_source_inventory(open_sources(places, options), options)
    return {"kind": "source", **asdict(inventory)}, source_lines(inventory)


def _feed(settings: "Settings") -> Found:
    from gateway.daemon.first_contact import take_feed_inventory

    inventory = take_feed_inventory(settings)
    return {"kind": "feed", **asdict(inventory)}, inventory.lines()
