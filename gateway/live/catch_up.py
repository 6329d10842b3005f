"""Takes from the logs whatever lies between the journal's positions and a new subscription."""

import datetime as dt
import logging
import time
from collections.abc import Iterator
from dataclasses import replace

from gateway.kdb.decode import Update
from gateway.kdb.log import LogError
from gateway.live.alignment import Hashed, find_resume, hashed
from gateway.live.history import LogWalk, ends_as, held_ticks, logged_ticks, split_after
from gateway.live.intake import OPEN_DATE, Intake
from gateway.live.restore import restore_bars
from gateway.live.subscription import Subscription, describe_log_error

ONE_DAY = dt.timedelta(days=1)
_RETRY_EVERY_S = 0.25
log = logging.getLogger(__name__)


class CatchUp:
    """Lives as long as its intake, over many connections."""

    def __init__(self, intake: Intake) -> None:
        self._intake = intake
        self._context = intake.context
        self._bars_date: dt.date | None = None  # how far the bar engines have been fed
        self._expects_logs = not intake.context.settings.feed.allow_gaps
        self._walk = LogWalk(self._context)
        self._subscription: Subscription

    def run(self, subscription: Subscription) -> None:
        intake, self._subscription = self._intake, subscription
        for table, schema in subscription.schemas.items():
            intake.declare(table, schema)
        self._expects_logs |= subscription.log_problem() is None
        retry_until_s = time.monotonic() + self._context.settings.feed.timeout_s * self._expects_logs
        for index, date in enumerate(self._dates_to_replay()):
            (intake.end_date if index else intake.open_date)(date)
            if self._bars_date is None or date < self._bars_date or (date > self._bars_date and intake.has_rows):
                restore_bars(intake, as_saved=self._bars_date is None)
            self._bars_date = date
            self._replay(retry_until_s)
        intake.commit()

    def follow(self) -> None:
        """Takes what has been logged since. For a chained tickerplant, whose messages have no place in any log."""
        for block in self._walk.blocks(self._subscription.logs_for(self._intake.date)):
            self._take(block, set(), trusted=set(self._intake.positions))

    def end_date(self, next_date: dt.date) -> None:
        self._intake.end_date(next_date)
        self._bars_date = next_date
        self._restart_walk()

    def close(self) -> None:
        self._walk.close()

    def _restart_walk(self) -> None:
        self._walk.close()
        self._walk = LogWalk(self._context)

    def _dates_to_replay(self) -> list[dt.date]:
        today = self._subscription.date
        first = dt.date.fromisoformat(self._context.journal.get(OPEN_DATE, str(today)))
        if first <= today:
            return [first + ONE_DAY * days for days in range((today - first).days + 1)]
        # The tickerplant has gone back, as it does when restarted after an end of day called by hand.
        self._intake.open_date(first)
        return [first, today] if self._intake.has_rows else [today]

    def _replay(self, retry_until_s: float) -> None:
        while True:
            try:
                return self._replay_once()
            except (LogError, OSError) as error:
                if time.monotonic() >= retry_until_s:
                    return self._do_without_log(describe_log_error(error))
                self._context.stopping.wait(_RETRY_EVERY_S)
                self._context.check_running()

    def _do_without_log(self, reason: str) -> None:
        intake, subscription = self._intake, self._subscription
        logged = sum(part.messages for part in subscription.logs) if subscription.logs else None
        if intake.date == subscription.date and logged == 0 and not intake.has_rows:
            return  # nothing has been published yet
        for table in intake.positions:
            intake.open_gap(table, reason)
            intake.move(table, replace(intake.positions[table], log_rows=None))

    def _replay_once(self) -> None:
        intake = self._intake
        logs = self._subscription.logs_for(intake.date)
        trusted: set[str] = set()
        suspects = {t for t, p in intake.positions.items() if p.log_rows is None or (p.log_rows and not p.last_row)}
        while True:
            for table in sorted(suspects):
                self._realign(table)
            trusted |= suspects
            suspects = set()
            self._restart_walk()
            for block in self._walk.blocks(logs):
                self._take(block, suspects, trusted)
            for table, position in intake.positions.items():
                if self._walk.rows[table] < (position.log_rows or 0):
                    if table in trusted:
                        intake.move(table, replace(position, log_rows=self._walk.rows[table]))
                    else:
                        suspects.add(table)
            if not suspects:
                break
        if intake.date != self._subscription.date and (torn := self._walk.torn()):
            log.warning("%s ends in a torn message, which was left out", torn)
        if self._subscription.upstream_log_dir is None:
            self._restart_walk()  # lets go of the files

    def _take(self, block: list[tuple[Update, int]], suspects: set[str], trusted: set[str]) -> None:
        """Takes the rows past each table's position, unless the row just before is not the one that we took last."""
        intake = self._intake
        for update, first_row in block:
            table, position = update.table, intake.positions.get(update.table)
            if not update.num_rows:
                intake.take_update(update)
            if not update.num_rows or position is None or position.log_rows is None or table in suspects:
                continue
            held_rows = position.log_rows - first_row
            if held_rows <= update.num_rows:
                held, new = split_after(intake.pieces_of(update), held_rows)
                if held and table not in trusted and not ends_as(held, position):
                    suspects.add(table)
                else:
                    intake.take(table, new)
        intake.commit()

    def _realign(self, table: str) -> None:
        """Compares the log with the rows held, row by row."""
        intake, context = self._intake, self._context
        intake.commit()
        position, schema = intake.positions[table], intake.schema(table)

        def held() -> Iterator[Hashed]:
            return hashed(
                held_ticks(context, table, intake.date, range(position.whole_from[1], position.next_seq)), schema
            )

        def logged() -> Iterator[Hashed]:
            try:
                yield from hashed(logged_ticks(context, intake.scratch_stamper(table), intake.date), schema)
            except OSError as error:  # not to be taken for the lake's, which is tried for ever
                raise LogError(describe_log_error(error)) from None

        holds_all = context.tick_table(table) is not None or next(held(), ((-1,),))[0][0] == position.whole_from[1]
        resume = context.with_lake(lambda: find_resume(position, held, logged, holds_all))
        if resume.log_rows is None:
            return intake.open_gap(table, "after an earlier gap, the place in the log cannot be found")
        if position.log_rows is None:
            position = replace(position, whole_from=(resume.log_rows, position.next_seq), open_gap=None)
        elif resume.log_rows != position.log_rows:
            log.warning(
                "the log of %s has lost rows of %s; going on from its row %d", intake.date, table, resume.log_rows
            )
        intake.move(table, replace(position, log_rows=resume.log_rows, last_row=None))
        if resume.maybe_skipped:
            intake.open_gap(table, "the log changed further back than the rows held to compare it with")
        return None
