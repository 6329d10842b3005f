"""The reduce step: where an export's results go. Only the driver calls these."""

import datetime as dt
from collections.abc import Sequence
from dataclasses import astuple, replace
from typing import Protocol

import pyarrow as pa

from gateway.backfill.bars import BarMaker, DateBars, open_bar_table, store_bars
from gateway.backfill.plan import Request, TablePlan
from gateway.backfill.results import DateResult, Outcome
from gateway.backfill.tasks import REPLACE_HINT, Held, Survey, TickOutput, TickTask, WriteDelta, WriteFile, file_outcome
from lake import Gap, LakeError, Reject, RivalWriter
from lake.files import DatedFiles
from lake.ledgers import REJECT_COLUMNS


class Outdated(Exception):
    """The table's columns changed after this task was made. A new one will convert to them."""


class Target(Protocol):
    def tick_task(self, plan: TablePlan, date: dt.date) -> TickTask: ...

    def commit_ticks(self, task: TickTask, output: TickOutput) -> None: ...

    def commit_bars(self, name: str, maker: BarMaker, made: DateBars) -> DateResult: ...

    def stale_dates(self, name: str, maker: BarMaker, date: dt.date) -> set[dt.date]:
        """The bar dates in which ticks that this date once had may have left bars."""

    def gaps(self, table: str) -> Sequence[Gap]: ...


class DeltaTarget:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._lake = request.lake

    def tick_task(self, plan: TablePlan, date: dt.date) -> TickTask:
        if not plan.keeps_ticks:
            return Survey(table=plan.table, date=date, time_columns=plan.time_columns)
        ticks = self._lake.ticks(plan.table.name, plan.table.timezone)
        # The cursor is read first: whatever is written after it moves it, and so fails our commit.
        held = Held(ticks.cursor(date), ticks.row_count(date), ticks.is_sealed(date))
        writer = ticks.date_writer()
        return WriteDelta(
            table=replace(plan.table, stored_schema=writer.known or plan.table.stored_schema),
            date=date,
            lake=self._lake,
            held=held,
            replace=self._request.replace,
            writer=None if self._request.dry_run else writer,
        )

    def commit_ticks(self, task: TickTask, output: TickOutput) -> None:
        if not isinstance(task, WriteDelta):
            self._lake.add_rejects(output.result.rejects)
            return
        ticks = self._lake.ticks(task.table.name, task.table.timezone)
        if task.writer and output.written:
            try:
                ticks.commit_date(output.written, output.next_seq, task.held.cursor)
            except LakeError as error:
                task.writer.discard(output.written)
                if not isinstance(error, RivalWriter) and ticks.schema() != task.writer.known:
                    raise Outdated from error
                raise
        # The rest is done for a skipped date too: the last run may have died here.
        if filled_to_seq := ticks.filled_to_seq(task.date):  # It has the rows that the daemon could not get.
            self._lake.remove_gaps(task.table.name, task.date, filled_to_seq)
        self._lake.add_rejects(output.result.rejects)

    def commit_bars(self, name: str, maker: BarMaker, made: DateBars) -> DateResult:
        table = open_bar_table(self._lake, name, maker.spec, maker.timezone)
        held = table.row_count(made.date)
        changed = len(store_bars(table, maker, made))
        rows = table.row_count(made.date)
        if changed or rows != held:
            outcome = Outcome.REPLACED if held else Outcome.WRITTEN
        else:
            outcome = Outcome.SAME if rows else Outcome.EMPTY
        return DateResult(name, made.date, outcome, rows)

    def stale_dates(self, name: str, maker: BarMaker, date: dt.date) -> set[dt.date]:
        ticks, column = self._lake.ticks(maker.history.table, None), maker.spec.time_column(maker.column_names)
        if not (span := maker.history.is_stored and ticks.replaced_span(date, column)):
            return set()
        held = open_bar_table(self._lake, name, maker.spec, maker.timezone).dates()
        return maker.dates_overlapping((span[0], span[1] + 1), held)

    def gaps(self, table: str) -> Sequence[Gap]:
        return self._lake.gaps(table)


class FileTarget:
    def __init__(self, request: Request) -> None:
        self._request = request
        self._files = DatedFiles(request.lake_settings.uri, request.file_format, request.lake_settings.storage_options)

    def tick_task(self, plan: TablePlan, date: dt.date) -> TickTask:
        if not plan.keeps_ticks:
            return Survey(table=plan.table, date=date, time_columns=plan.time_columns)
        return WriteFile(
            table=plan.table,
            date=date,
            time_columns=plan.time_columns,
            files=self._files,
            replace=self._request.replace,
            dry_run=self._request.dry_run,
        )

    def commit_ticks(self, task: TickTask, output: TickOutput) -> None:
        if output.result.rejects:
            self._files.write(f"_rejects_{task.table.name}", task.date, [_as_rows(output.result.rejects)], replace=True)

    def commit_bars(self, name: str, maker: BarMaker, made: DateBars) -> DateResult:
        existed = self._files.exists(name, made.date)
        # Bars that lack a date's ticks must not displace a file that may have had them.
        may_replace = self._request.replace or not made.missing
        written = self._files.write(name, made.date, made.bars.to_batches() if len(made.bars) else [], may_replace)
        outcome = file_outcome(written.outcome, existed)
        reason = f"its file has other bars, and these lack a neighbouring date: export both together, or {REPLACE_HINT}"
        return DateResult(name, made.date, outcome, written.rows, reason if outcome.is_problem else "")

    def stale_dates(self, name: str, maker: BarMaker, date: dt.date) -> set[dt.date]:
        return set()

    def gaps(self, table: str) -> Sequence[Gap]:
        return ()


def _as_rows(rejects: Sequence[Reject]) -> pa.RecordBatch:
    return pa.record_batch(list(zip(*map(astuple, rejects), strict=True)), schema=pa.schema(REJECT_COLUMNS))
