"""`tickgate export`."""

from contextlib import ExitStack
from enum import StrEnum
from typing import Annotated

import typer

from gateway.cli.bar_flags import StoredBarFlags
from gateway.cli.flag_groups import with_flag_groups
from gateway.cli.source_flags import SourceFlags, SourcesArgument
from gateway.errors import UsageError

LakeFlag = Annotated[
    str | None, typer.Option("--lake", metavar="URI", help="A folder or s3:// URI, with one table a name.")
]
JobsFlag = Annotated[
    int | None,
    typer.Option("--jobs", "-j", min=1, metavar="N", help="Dates at a time. Default: one a core, up to 8."),
]


class Format(StrEnum):
    DELTA = "delta"
    PARQUET = "parquet"
    CSV = "csv"
    JSONL = "jsonl"


class EngineName(StrEnum):
    LOCAL = "local"
    SPARK = "spark"


@with_flag_groups
def export(
    sources: SourcesArgument,
    lake: LakeFlag = None,
    no_ticks: Annotated[bool, typer.Option("--no-ticks", help="Store the bars only.")] = False,
    replace: Annotated[
        bool, typer.Option("--replace", help="Overwrite dates that hold other rows, or that a daemon has not sealed.")
    ] = False,
    file_format: Annotated[
        Format, typer.Option("--format", help="Delta tables, or a file for each table and date.")
    ] = Format.DELTA,
    jobs: JobsFlag = None,
    engine: Annotated[EngineName, typer.Option("--engine", help="Where the dates are read.")] = EngineName.LOCAL,
    master: Annotated[
        str | None, typer.Option("--master", metavar="URL", help="Spark's master, with --engine spark.")
    ] = None,
    dry_run: Annotated[bool, typer.Option("--dry-run", help="Read and compare everything, and write nothing.")] = False,
    *,
    flags: SourceFlags,
    bar_kinds: StoredBarFlags,
) -> None:
    """Backfill a lake with ticks and bars. Safe to run again: dates that are already there are skipped."""
    from gateway.backfill import driver
    from gateway.backfill.progress import StderrWatcher
    from gateway.backfill.request import Request
    from gateway.backfill.summary import export_summary
    from gateway.config import load_settings

    if master and engine != EngineName.SPARK:
        raise UsageError("--master is Spark's: add --engine spark")
    settings = load_settings(flags.config, {"lake": {"uri": lake}})
    options = flags.options(settings)
    bars = bar_kinds.bar_flags()
    request = Request(sources, options, settings, bars, not no_ticks, replace, file_format.value, jobs, dry_run)
    with ExitStack() as stack:
        cluster = None
        if engine == EngineName.SPARK:
            from gateway.spark.engine import spark_engine

            cluster = stack.enter_context(spark_engine(master, jobs, None if dry_run else request.lake.uri))
        report = driver.export(request, cluster, stack.enter_context(StderrWatcher(dry_run)))
    print(export_summary(report, dry_run))
    if report.problems:
        raise typer.Exit(1)
