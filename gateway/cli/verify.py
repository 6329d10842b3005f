"""`tickgate verify`."""

import typer

from gateway.cli import source_flags as flags
from gateway.cli.export import JobsFlag, LakeFlag


def verify(
    sources: flags.SourcesArgument,
    lake: LakeFlag = None,
    jobs: JobsFlag = None,
    config: flags.ConfigFlag = None,
    timezone: flags.TimezoneFlag = None,
    table: flags.TableFlag = None,
    first_date: flags.FromFlag = None,
    last_date: flags.ToFlag = None,
    date: flags.DateFlag = None,
    schema: flags.SchemaFlag = None,
    columns: flags.ColumnsFlag = None,
    symbol: flags.SymbolFlag = None,
) -> None:
    """Check that a lake holds exactly the source's rows, value by value. If not, list the dates and exit with 1."""
    from gateway.backfill import driver
    from gateway.backfill.plan import Request
    from gateway.backfill.progress import StderrWatcher
    from gateway.backfill.summary import verify_summary
    from gateway.config import load_settings

    settings = load_settings(config, {"lake": {"uri": lake}})
    options = flags.source_options(
        settings,
        timezone=timezone,
        table=table,
        first_date=first_date,
        last_date=last_date,
        date=date,
        schema=schema,
        columns=columns,
        symbol=symbol,
    )
    with StderrWatcher() as watcher:
        report = driver.verify(Request(sources, options, settings, jobs=jobs), watcher=watcher)
    print(verify_summary(report))
    if report.problems:
        raise typer.Exit(1)
