"""What the worker thread does with the tickerplant's live messages."""

import datetime as dt
import time
from contextlib import suppress
from pathlib import Path

import pyarrow as pa

from gateway.common.status import Status
from gateway.config import FeedSettings
from gateway.feed.connection import FeedError, Resubscribe
from gateway.feed.echoes import Echoes
from gateway.feed.follower import Follower
from gateway.feed.intake import Intake
from gateway.feed.recovery.catch_up import CatchUp, Disconnect
from gateway.feed.subscription import Subscription
from gateway.journal.entries import Entry
from gateway.journal.position import GapCause
from gateway.kdb import queries, values
from gateway.kdb.decode import Call, Update, frame_events, unknown_call
from gateway.kdb.kernels import Bytes
from gateway.tables.feed_days import ONE_DAY
from gateway.tables.raw_batches import RawBatch

_GAP_OPEN_S = 10.0  # how long a quiet table's gap waits for a tick to end it


class LiveMessages:
    """It outlives connections, and is replaced only if the journal cannot be written.

    The tickerplant's date is asked for, not assumed. After an end of day, and while a later date's log shows that one
    may have passed unannounced, updates are held back until a ping's answer says which date they are of.
    """

    def __init__(self, feed: FeedSettings, intake: Intake, catch_up: CatchUp, status: Status) -> None:
        self.intake = intake
        self.disconnect = Disconnect.UNKNOWN
        self._feed, self._catch_up, self._status = feed, catch_up, status
        self._subscription: Subscription
        self._follower: Follower | None = None
        self._echoes = Echoes()
        self._live_since_s = 0.0
        self._undated: list[Update] | None = None
        self._likely_next_date: dt.date | None = None  # set while an end of day waits for a ping's answer

    @property
    def awaits_date(self) -> bool:
        return bool(self._undated or self._likely_next_date)

    def begin(self, subscription: Subscription) -> None:
        disconnect, self.disconnect, self._subscription = self.disconnect, Disconnect.UNKNOWN, subscription
        self._follower, self._undated, self._likely_next_date, self._echoes = None, None, None, Echoes()
        self.intake.on_ticks = lambda entry: None
        walk = self._catch_up.run(subscription, disconnect, self._echoes)
        self.intake.on_ticks = self._report_skew
        self._live_since_s = time.monotonic()
        if subscription.logs.is_unsynced:
            self._follower = Follower(self.intake, subscription, walk, self._feed.timeout_s)

    def take(self, frames: Bytes, pinged_at_s: float) -> list[int]:
        """Journals these messages. Gives the IPC kinds of those that were not updates."""
        kinds = []
        # A tickerplant opens a date's log before it sends a row of that date.
        if not self._follower and self._undated is None and self._subscription.logs.date_after(self.intake.date):
            self._undated = []
        for events in frame_events(frames):
            for event in events:
                if isinstance(event, Call):
                    kinds.append(event.kind)
                    self._take_call(event, pinged_at_s)
                elif update := self._subscription.names.ours(event):
                    self._take_update(update)
            self._follow()
            self.intake.commit()
        return kinds

    def end(self, disconnect: Disconnect) -> None:
        """The connection is over. Rows that wait for nothing but their date are left to the logs, if there are any."""
        if self._likely_next_date and self._subscription.logs.problem():
            self._end_date(self._likely_next_date)
        if self._follower and not self._undated:
            with suppress(FeedError):  # the next subscription reads the log again
                self._follow()
                self._follower.wait_for_log()
        self.disconnect = (
            Disconnect.UNKNOWN if self._undated and disconnect is Disconnect.BY_TICKERPLANT else disconnect
        )
        self.intake.commit()

    def stop(self) -> None:
        if self._likely_next_date:
            self._end_date(self._likely_next_date)
        self.end(Disconnect.UNKNOWN)
        self.intake.positions.close_gaps()
        self.intake.commit()

    def _take_update(self, update: Update) -> None:
        intake, table = self.intake, update.table
        if self._undated is not None:
            self._undated.append(update)
        elif not update.num_rows:
            intake.take_update(update)
        elif table in intake.positions:
            self._take_rows(table, intake.raw_batches_of(update))
        elif not self._feed.tables:  # else it was sent to everyone, though we did not ask
            raw_batches = intake.declare_from(update)
            if table not in intake.positions:
                intake.take(table, raw_batches)  # as rejects
                return
            if self._follower:
                self._follower.add_table(table)
            self._take_rows(table, raw_batches)

    def _take_rows(self, table: str, raw_batches: list[RawBatch]) -> None:
        if not self._follower:
            self.intake.take(table, self._echoes.new_rows(table, raw_batches))
            return
        for raw in raw_batches:
            if isinstance(raw, pa.RecordBatch):
                self.intake.tables.learn_columns(table, raw.schema)
        self._follower.note_sent(table, raw_batches)
        self._follower.add_sent(table, self._echoes.new_rows(table, raw_batches))

    def _take_call(self, call: Call, pinged_at_s: float) -> None:
        if call.kind == values.RESPONSE:
            self._take_pong(queries.read_pong(call.value))
            self._run_clocks_on(pinged_at_s)
        elif queries.is_end_of_day(call.value):
            self._take_end_of_day(next(filter(None, map(queries.as_date, values.items(call.value)[1:2])), None))
        elif call.kind == values.ASYNC and values.items(call.value)[:1] != ["endofperiod"]:
            self._take_update(unknown_call(call))

    def _take_end_of_day(self, ended: dt.date | None) -> None:
        if self._likely_next_date:  # two of them before one ping's answer
            self._end_date(self._likely_next_date)
        self._release_undated()
        if self._follower:
            self._follow()
        if (ended or self.intake.date) >= self.intake.date and (ended or not self._follower):
            self._likely_next_date, self._undated = (ended or self.intake.date) + ONE_DAY, []

    def _take_pong(self, pong: queries.Pong) -> None:
        """The answer comes in its turn, so it is true of every message before it."""
        logs, date = self._subscription.logs, self.intake.date
        said = None if logs.is_upstream else pong.date  # a chain's own date may never change
        if self._likely_next_date and (said != date or self._follower):
            self._end_date(said if said and said > date else self._likely_next_date)
        elif said and said > date and not self._follower:
            if not logs.problem():
                raise Resubscribe(f"the tickerplant has gone on to {said} without a word")
            for table in self.intake.positions:
                self.intake.positions.open_gap(table, GapCause.NO_LOG, "the day ended unannounced, and there is no log")
            self._end_date(said)
        self._likely_next_date = None  # an end of day that changed no date was only a call to its subscribers
        self._release_undated()
        if said == self.intake.date:
            logs.note_named(said, [self._subscription.directory / Path(path) for path in pong.logs])

    def _follow(self) -> None:
        if not self._follower or self._undated is not None:
            return
        while later := self._subscription.logs.date_after(self.intake.date):
            if not self._follower.finish_date(later):
                return
            self._catch_up.end_date(later, self._echoes)
            self._follower.open_date()
        self._follower.take_matched()
        self._follower.take_unlogged()

    def _end_date(self, next_date: dt.date) -> None:
        if self._follower:
            self._follower.wait_for_log()
        self._catch_up.end_date(next_date, self._echoes)
        if self._follower:
            self._follower.open_date()
        self._likely_next_date = None
        self._release_undated()

    def _release_undated(self) -> None:
        undated, self._undated = self._undated or [], None
        for update in undated:
            self._take_update(update)

    def _run_clocks_on(self, pinged_at_s: float) -> None:
        """All that was published before the ping has been taken, unless it waits for the log."""
        positions = self.intake.positions
        self._follow()
        if self._follower:
            self._follower.check_socket_keeps_up()
        if pinged_at_s - self._live_since_s > _GAP_OPEN_S:
            positions.close_gaps()
        whole = {table for table, position in positions.items() if position.open_gap is None}
        self.intake.runner.run_clocks_on(
            whole - (self._follower.unsettled_tables() if self._follower else set()), pinged_at_s
        )

    def _report_skew(self, entry: Entry) -> None:
        if span_ns := entry.label.span_ns:
            self._status.tables[entry.label.table].skew_s = (time.time_ns() - span_ns[1]) / 1e9
