"""`export`, `verify` and `derive`: hands out the tasks, and alone commits what they return."""

import datetime as dt
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import Future
from contextlib import closing, contextmanager
from dataclasses import replace

from aggregations.bars.report import nothing_left
from aggregations.derivation import Part
from gateway.backfill.derived_plan import DerivedPlan
from gateway.backfill.plan import NoRows, Planner, RunPlan, TablePlan
from gateway.backfill.progress import Watcher
from gateway.backfill.request import Request
from gateway.backfill.results import DateResult, Outcome, Report
from gateway.backfill.source_ticks import SourceTicks
from gateway.backfill.targets import DeltaTarget, FileTarget, Outdated, Target
from gateway.backfill.tasks import TickOutput, TickTask
from gateway.backfill.workers import LocalWorkers, Workers, in_order
from gateway.derive.remake import Remake
from gateway.derive.stored_ticks import LakeTicks, StoredTicks
from gateway.tables.feed_days import FeedDays


def export(request: Request, workers: Workers | None = None, watcher: Watcher | None = None) -> Report:
    """Raises only before anything is written. After that, a date that fails is in the report and the rest go on."""
    planner = Planner(request)
    target = DeltaTarget(request) if request.is_delta else FileTarget(request)
    return _run(request, planner, planner.for_export(), target, workers, watcher)


def derive(request: Request, workers: Workers | None = None, watcher: Watcher | None = None) -> Report:
    """Like `export`, for derived tables alone, from the ticks that the lake has. `options.tables` names which."""
    planner = Planner(request)
    return _run(request, planner, planner.for_derive(), DeltaTarget(request), workers, watcher)


def verify(request: Request, workers: Workers | None = None, watcher: Watcher | None = None) -> Report:
    """Compares each of the source's tables and dates with the lake's files, and then what is derived from them."""
    from gateway.backfill.comparing import VerifyTarget

    planner = Planner(request)
    try:
        plans = planner.for_verify()
    except NoRows:
        if not (request.may_be_day_off and request.options.date):
            raise
        return _verify_day_off(request, planner, request.options.date)
    report = _run(request, planner, plans, VerifyTarget(request), workers, watcher)
    for plan in (plan for plan in plans.ticks if plan.keeps_ticks):
        held = request.lake.ticks(plan.name, None).dates()
        if plan.table.stored_schema is None and report.tables[plan.name].dates[Outcome.DIFFERENT]:
            report.note(f"{request.lake.uri} has no Delta table {plan.name}, and verify reads no dated files")
        elif others := set(filter(request.options.wants, held)).difference(plan.estimates):
            report.note(f"{plan.name}: dates in the lake but not in the source, and so not compared: {len(others):,}")
    return report


def _verify_day_off(request: Request, planner: Planner, date: dt.date) -> Report:
    report = Report()
    for name in planner.stored_tick_tables():
        if rows := request.lake.ticks(name, None).row_count(date):
            report.add(DateResult(name, date, Outcome.DIFFERENT, reason=f"the source has 0 rows and the lake {rows:,}"))
    if not report.problems:
        report.note(f"neither the source nor the lake has rows of {date}, so nothing was compared")
    return report


def _run(
    request: Request, planner: Planner, plans: RunPlan, target: Target, workers: Workers | None, watcher: Watcher | None
) -> Report:
    with _running(request, plans, workers) as workers:
        run = _Run(request, planner, target, workers, watcher or Watcher())
        for plan in plans.ticks:
            run.do_ticks(plan)
        for name, rows_by_date in plans.stored.items():
            run.take_as_stored(name, rows_by_date)
        # Derived rows are made for skipped dates too, which mends an export that was killed between the two.
        for derived in plans.derived:
            run.do_derived(derived)
    run.report.note(*planner.notes)
    return run.report


@contextmanager
def _running(request: Request, plans: RunPlan, workers: Workers | None) -> Iterator[Workers]:
    if workers is not None:
        yield workers
        return
    sizes = [*(plan.estimates for plan in plans.ticks), *plans.stored.values()]
    rows = sum(sum(by_date.values()) for by_date in sizes)
    with closing(LocalWorkers(request.jobs, max(map(len, sizes)), rows)) as local:
        yield local


class _Run:
    def __init__(self, request: Request, planner: Planner, target: Target, workers: Workers, watcher: Watcher) -> None:
        self.report = Report()
        self._request, self._planner, self._target = request, planner, target
        self._workers, self._watcher = workers, watcher
        self._plans: dict[str, TablePlan] = {}
        self._outputs: dict[str, dict[dt.date, TickOutput]] = {}
        self._sources: dict[str, SourceTicks] = {}

    def do_ticks(self, plan: TablePlan) -> None:
        self._plans[plan.name], self._outputs[plan.name] = plan, {}
        try:
            for date, output in self._do_ticks(plan):
                self._outputs[plan.name][date] = output
        except Exception as error:  # the lake is out of reach, say, when a task is made
            self._finish(DateResult.failure(plan.name, None, error), 0)

    def take_as_stored(self, table: str, rows_by_date: dict[dt.date, int]) -> None:
        self._outputs[table] = {
            date: TickOutput(DateResult(table, date, Outcome.SAME, rows)) for date, rows in rows_by_date.items()
        }

    def do_derived(self, plan: DerivedPlan) -> None:
        name, tables = plan.definition.name, [wanted.table for wanted in plan.derivation.inputs]
        try:
            if self._request.dry_run:
                self.report.note(f"{name} would be brought up to date from {', '.join(tables)}")
            elif any(map(self._done, tables)):
                self._do_derived(plan)
        except Exception as error:
            self._finish(DateResult.failure(name, None, error), 0)

    def _do_ticks(self, plan: TablePlan) -> Iterator[tuple[dt.date, TickOutput]]:
        self._watcher.begin(self._workers, plan.name, sum(plan.estimates.values()), "rows")
        tasks = ((date, self._target.tick_task(plan, date)) for date in plan.estimates)
        for date, task, future in in_order(self._workers, tasks):
            try:
                try:
                    output = self._commit(task, future)
                except Outdated:
                    task = self._target.tick_task(plan, date)
                    output = self._commit(task, self._workers.submit(task))
            except Exception as error:
                output = TickOutput(DateResult.failure(plan.name, date, error))
            self._finish(output.result, plan.estimates[date])
            yield date, TickOutput(replace(output.result, rejects=()), output.spans)

    def _commit(self, task: TickTask, future: Future[TickOutput]) -> TickOutput:
        output = future.result()
        if not (self._request.dry_run or output.result.outcome.is_problem):
            self._target.commit_ticks(task, output)
        return output

    def _done(self, table: str) -> dict[dt.date, DateResult]:
        """The dates whose ticks are now known to be the source's."""
        results = {date: output.result for date, output in self._outputs.get(table, {}).items()}
        return {
            date: result
            for date, result in results.items()
            if not (result.outcome.is_problem or result.outcome == Outcome.EXPIRED)
        }

    def _stored_ticks(self, table: str) -> StoredTicks:
        plan = self._plans.get(table)
        if plan is None or (plan.keeps_ticks and self._request.is_delta):
            return LakeTicks(self._request.lake, table)
        if table not in self._sources:
            ticks = self._sources[table] = SourceTicks(self._planner.with_neighbours(plan))
            for date, output in self._outputs[table].items():
                if output.result.outcome.is_problem or not output.result.rows:
                    ticks.forget(date)
                for column in plan.time_columns:
                    ticks.learn(column, date, output.spans.get(column))
        return self._sources[table]

    def _remake(self, plan: DerivedPlan) -> Remake:
        *looked_up, main = (wanted.table for wanted in plan.derivation.inputs)
        # A date replaced with nothing looks like a missing one, but its old rows must go.
        emptied = frozenset(
            date for date, result in self._done(main).items() if self._request.replace and not result.rows
        )
        # A source that has a date of the main table, and none of another, has no rows of that one then.
        complete = {
            table: frozenset(self._done(main).keys() - (self._plans[table].estimates.keys() - self._done(table)))
            for table in looked_up
            if table in self._plans
        }
        for table, first_date in plan.quiet_from.items():
            stored, dates = self._request.lake.ticks(table, None), self._done(main)
            complete[table] = frozenset(date for date in dates if date >= first_date and not stored.is_dropped(date))
        tables = [*looked_up, main]
        return Remake(
            plan.derivation,
            FeedDays(plan.definition.timezone or "UTC", self._request.options.day_start),
            {table: self._stored_ticks(table) for table in tables},
            [gap for table in tables for gap in self._target.gaps(table)],
            complete | {main: emptied},
        )

    def _do_derived(self, plan: DerivedPlan) -> None:
        definition, remake, target = plan.definition, self._remake(plan), self._target
        main_dates = self._done(remake.main.table)
        tick_dates = {date for table in remake.ticks for date in self._done(table)}
        dates = target.derived_dates(definition, remake, tick_dates)

        self._watcher.begin(self._workers, definition.name, len(dates), "dates")
        has_rows, left_out = False, Counter[str]()
        tasks = ((date, target.derived_task(definition, remake.plan(Part(date)))) for date in sorted(dates)[::-1])
        for date, task, future in in_order(self._workers, tasks):
            try:
                result = target.commit_derived(task, future.result())
            except Exception as error:
                result = DateResult.failure(definition.name, date, error)
            result = result if date in main_dates else replace(result, tally=Counter())
            has_rows |= result.outcome != Outcome.EMPTY
            left_out += result.tally
            self._finish(result, 1)
        if target.must_derive_rows and not has_rows and any(result.rows for result in main_dates.values()):
            self._finish(DateResult.failure(definition.name, None, nothing_left(left_out)), 0)

    def _finish(self, result: DateResult, amount: int) -> None:
        self.report.add(result)
        self._watcher.finish(result, amount)
