"""Takes from the logs whatever lies between the journal's positions and a new subscription, or the end of a date."""

import datetime as dt
import logging
import time
from collections.abc import Callable
from enum import Enum, auto

from gateway.config import FeedSettings
from gateway.feed.echoes import Echoes
from gateway.feed.intake import Intake
from gateway.feed.log_set import describe_log_error
from gateway.feed.log_walk import LogWalk
from gateway.feed.recovery.calendar import Need, Step, steps_to
from gateway.feed.recovery.replay import Replay
from gateway.feed.recovery.rereading import HeldRows
from gateway.feed.recovery.taken import Taken
from gateway.feed.subscription import Subscription
from gateway.journal.position import GapCause
from gateway.journal.state import OPEN_DATE, POSITION, UNSURE
from gateway.kdb.log import LogError
from gateway.sinks.outbox import Outbox

_RETRY_EVERY_S = 0.25
log = logging.getLogger(__name__)


class Disconnect(Enum):
    """How the last connection ended."""

    BY_TICKERPLANT = auto()  # so we have all that it published
    BUFFER_FULL = auto()
    UNKNOWN = auto()


class CatchUp:
    """Lives as long as its intake, over many connections."""

    def __init__(
        self, feed: FeedSettings, intake: Intake, held: HeldRows, outbox: Outbox, on_restored: Callable[[], None]
    ) -> None:
        self._feed, self._intake, self._held, self._outbox = feed, intake, held, outbox
        self._positions, self._journal, self._on_restored = intake.positions, outbox.journal, on_restored
        self._derived_date: dt.date | None = None  # how far the derivations have been fed
        self._expects_logs = not feed.allow_gaps
        self._subscription: Subscription | None = None
        self._replay: Replay

    def run(self, subscription: Subscription, disconnect: Disconnect, echoes: Echoes) -> LogWalk:
        """Gives a walk that has reached every table's position."""
        intake, before, self._subscription = self._intake, self._subscription, subscription
        intake.commit()  # the last connection may have ended in mid-round
        for table, schema in subscription.schemas.items():
            intake.tables.declare(table, schema)
        reselected = list(filter(intake.tables.has_new_symbols, subscription.schemas))
        self._expects_logs |= subscription.logs.problem() is None
        is_same_plant = before is not None and before.address == subscription.address
        if before is None:
            self._replay = Replay(intake, self._held, subscription)
        # Scanning a long log from its start could take longer than the buffer lasts, again and again.
        is_same_log = is_same_plant and disconnect is Disconnect.BUFFER_FULL and intake.date == subscription.date
        self._replay.begin(
            subscription, from_start=not is_same_log, echoes=echoes if subscription.logs.is_unsynced else None
        )
        followed = [table for table in subscription.schemas if self._journal.items(POSITION, table)]
        for index, step in enumerate(self._steps(subscription)):
            self._open_date(step.date, is_first=index == 0)
            for table in reselected if index == 0 else ():
                if self._positions[table].next_seq:
                    self._positions.open_gap(table, GapCause.SELECTION, "the symbols selected have changed")
            if step.need is Need.GAP:
                self._record_missing_dates(step, followed)
            elif step.need is Need.REPLAY:
                self._replay_date(subscription, saw_the_end=is_same_plant and disconnect is Disconnect.BY_TICKERPLANT)
        intake.commit()
        return self._replay.walk.fork()

    def end_date(self, next_date: dt.date, echoes: Echoes) -> None:
        """The audit of a date that has ended while we were subscribed: its logs are read to their very end.

        What they have and we lack is taken. The socket may yet send those rows, so they go into `echoes`.
        """
        assert self._subscription is not None
        try:
            self._replay.audit(self._subscription.logs.whole(self._intake.date), echoes)
        except (LogError, OSError) as error:
            if self._expects_logs:  # The socket has brought all that it announced, so this is no gap.
                log.warning("%s could not be checked against its log: %s", self._intake.date, describe_log_error(error))
        self._open_date(next_date, is_first=False)

    def _steps(self, subscription: Subscription) -> list[Step]:
        was_open = self._journal.get(OPEN_DATE) or subscription.date
        positions = (self._journal.by_date(POSITION, table) for table in subscription.schemas)
        with_rows = {date for by_date in positions for date, position in by_date.items() if position.next_seq}
        unfinished = self._journal.by_date(UNSURE)  # taken over from the lake, wherever it had got to
        wait_until_s = time.monotonic() + self._feed.timeout_s
        while True:
            steps = steps_to(subscription.date, was_open, with_rows, subscription.logs.dates(), unfinished)
            # If even today's log cannot be read, their folder may be away for a moment.
            may_pass = self._expects_logs and time.monotonic() < wait_until_s and subscription.logs.problem()
            if not (may_pass and any(step.need is Need.GAP for step in steps)):
                return steps
            self._held.stop.sleep(_RETRY_EVERY_S)

    def _open_date(self, date: dt.date, *, is_first: bool) -> None:
        assert self._subscription is not None
        if is_first:
            self._intake.open_date(date, self._subscription.date)
        else:
            self._intake.end_date(date, self._subscription.date)
            self._replay.walk.rewind()
        # The derivations are brought back unless they have been fed every tick so far, in order.
        fed, taken = self._derived_date, Taken(self._intake, self._journal, self._held, self._replay.logged_rows)
        if fed is None:
            taken.fill_working_copy(self._outbox)
        if fed != date:
            is_behind = fed is None or date < fed or self._positions.has_rows
            taken.restore_derivations(as_saved=fed is None, only_stopped=not is_behind)
        self._derived_date = date
        self._on_restored()

    def _record_missing_dates(self, step: Step, tables: list[str]) -> None:
        days = self._intake.tables.days
        span_ns = days.span_ns(step.date)[0], days.span_ns(step.last_date)[1]
        dates = step.date if step.date == step.last_date else f"{step.date} to {step.last_date}"
        for table in tables:
            if not self._positions[table].exported_seq or step.date != step.last_date:
                self._positions.record_gap(table, span_ns, GapCause.NO_LOGS, f"there is no log for {dates}")

    def _replay_date(self, subscription: Subscription, *, saw_the_end: bool) -> None:
        """The logs may show rows of a table that we once followed, and that the tickerplant no longer names."""
        self._leave_exported_tables(subscription)
        self._replay_patiently(subscription, saw_the_end=saw_the_end)
        if self._feed.tables or subscription.logs.is_upstream:  # then the logs have tables that are not meant for us
            return
        unnamed = [table for table, rows in self._replay.walk.rows.items() if rows and table not in self._positions]
        declared = [table for table in unnamed if self._intake.declare_again(table, subscription.date)]
        if declared:
            self._replay_date(subscription, saw_the_end=saw_the_end)

    def _leave_exported_tables(self, subscription: Subscription) -> None:
        """A past date that an export stored whole may be in another order, so the log's rows must not follow it."""
        for table, position in self._positions.items():
            if self._intake.date < subscription.date and position.exported_seq > position.next_seq:
                try:
                    is_whole = self._replay.logged_rows(table, self._intake.date).count() <= position.exported_seq
                except (LogError, OSError):
                    is_whole = True
                if is_whole:
                    lakes = [lake.name for lake in self._held.lakes.all]
                    self._positions.leave_to_export(table, set(self._outbox.sinks_for(table)).difference(lakes))

    def _replay_patiently(self, subscription: Subscription, *, saw_the_end: bool) -> None:
        """If the open date's logs cannot be read within `feed.timeout`, the tables go on without them, after a gap."""
        positions, logs = self._positions, subscription.logs
        retry_until_s, retry_for_s = None, self._feed.timeout_s if self._expects_logs else 0
        while True:
            try:
                parts = logs.until_subscribed(positions.date)
                return self._replay.take(parts, saw_the_end=saw_the_end, patience_s=self._feed.timeout_s)
            except (LogError, OSError) as error:
                self._replay.walk.rewind()
                retry_until_s = retry_until_s or time.monotonic() + retry_for_s
                if time.monotonic() < retry_until_s:
                    self._held.stop.sleep(_RETRY_EVERY_S)
                    continue
                if not (positions.date == subscription.date and logs.is_unstarted and not positions.has_rows):
                    for table in (table for table in positions if not positions[table].is_left_to_export):
                        positions.leave_log(table, GapCause.NO_LOG, describe_log_error(error))
                return None
