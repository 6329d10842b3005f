"""`tickgate tail`: a running gateway's rows as they arrive."""

import os
import sys
from typing import TYPE_CHECKING, Annotated

import typer

from gateway.cli.gateway_flags import GatewayConfig, GatewayUrl
from gateway.common.table_names import DEFAULT_TABLE, default_table
from gateway.errors import UsageError

if TYPE_CHECKING:
    from gateway.web.report import Report


def tail(
    table: Annotated[
        str | None, typer.Argument(help="Ticks, bars or a join. By default trade, or the only table of ticks.")
    ] = None,
    symbol: Annotated[
        list[str] | None, typer.Option("--symbol", "--symbols", "-s", help="Only these: repeated, or comma-separated.")
    ] = None,
    rows: Annotated[int | None, typer.Option("--rows", "-n", min=1, help="Stop after this many rows.")] = None,
    as_json: Annotated[bool, typer.Option("--json", help="JSON lines even on a terminal.")] = False,
    config: GatewayConfig = None,
    url: GatewayUrl = None,
) -> None:
    """Print a running gateway's rows as they arrive: in columns on a terminal, else as JSON lines."""
    from gateway.cli.tail_output import Columns
    from gateway.sinks.kinesis.records import json_lines
    from gateway.web.address import find_gateway
    from gateway.web.client import Subscription
    from gateway.web.remote import fetch_report

    address = find_gateway(url, config)
    table = table or _default_table(fetch_report(address))
    # A symbol may itself hold a comma, so each flag is also taken whole.
    symbols = sorted({name for given in symbol or [] for name in (given, *map(str.strip, given.split(",")))})
    columns = Columns() if sys.stdout.isatty() and not as_json else None
    try:
        with Subscription(address, table, symbols, _note_skip) as batches:
            _note(f"following {table} at {address.url}")
            for batch in batches:
                shown = batch[:rows]
                sys.stdout.buffer.write(columns.lines(shown).encode() if columns else json_lines(table, shown).text)
                sys.stdout.buffer.flush()
                if rows is not None and not (rows := rows - len(shown)):
                    return
        _note("the gateway has stopped")
    except KeyboardInterrupt:
        pass
    except BrokenPipeError:  # as under `head`; Python would complain again at its last flush
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())


def _default_table(report: "Report") -> str:
    ticks = [name for name, table in report["tables"].items() if table["kind"] == "ticks"]
    if (table := default_table(ticks or [DEFAULT_TABLE])) is None:
        raise UsageError(f"name a table: one of {', '.join(report['tables'])}")
    return table


def _note_skip(rows: int) -> None:
    _note(f"fell behind and skipped {rows:,} of the table's rows")


def _note(text: str) -> None:
    print(f"tickgate: {text}", file=sys.stderr)
