"""What the worker thread does with the tickerplant's live messages."""

import datetime as dt
import time
from contextlib import suppress

from gateway.kdb import values
from gateway.kdb.decode import Call, Update, frame_events, unknown_call
from gateway.kdb.kernels import Bytes
from gateway.kdb.log import LogError
from gateway.live.bars import LiveBars
from gateway.live.catch_up import ONE_DAY, CatchUp
from gateway.live.connection import FeedError
from gateway.live.context import Context
from gateway.live.intake import Intake
from gateway.live.subscription import Subscription, describe_log_error, ended_date

_GAP_OPEN_S = 10.0  # how long a quiet table's gap waits for a tick to end it


class Session:
    """It outlives connections, and is replaced only if the journal cannot be written."""

    def __init__(self, context: Context) -> None:
        self.intake = Intake(context, LiveBars(context))
        self._catch_up = CatchUp(self.intake)
        self._follows_log = False
        self._live_since_s = 0.0

    def begin(self, subscription: Subscription) -> None:
        self._catch_up.run(subscription)
        self._follows_log, self._live_since_s = subscription.upstream_log_dir is not None, time.monotonic()

    def take(self, frames: Bytes, pinged_at_s: float) -> list[int]:
        """Journals these messages. Gives the IPC kinds of those that were not updates."""
        kinds, is_logged_ahead = [], False
        for events in frame_events(frames):
            for event in events:
                if not isinstance(event, Call):
                    is_logged_ahead |= not self._take_update(event)
                    continue
                kinds.append(event.kind)
                if event.kind == values.RESPONSE:
                    self._run_clocks_on(pinged_at_s)
                elif ended := ended_date(event.value):
                    self._end_date(ended)
                    is_logged_ahead = False
                elif event.kind == values.ASYNC and values.items(event.value)[:1] != ["endofperiod"]:
                    self.intake.take_update(unknown_call(event))
            self.intake.commit()
        if is_logged_ahead:
            self._follow_log()
        return kinds

    def finish(self) -> None:
        self.intake.close_gaps()
        self.intake.commit()
        self._catch_up.close()

    def _take_update(self, update: Update) -> bool:
        """False if its rows are to be taken from the log instead."""
        intake, position = self.intake, self.intake.positions.get(update.table)
        if self._follows_log and position and position.log_rows is not None and update.num_rows:
            return False
        if position is None and update.num_rows:
            if intake.context.settings.feed.tables:
                return True  # sent to every subscriber, though we did not ask for it
            intake.take_undeclared(update)
        else:
            intake.take_update(update)
        return True

    def _follow_log(self) -> None:
        try:
            self._catch_up.follow()
        except (LogError, OSError) as error:
            raise FeedError(describe_log_error(error)) from None

    def _end_date(self, ended: dt.date) -> None:
        if ended >= self.intake.date:
            if self._follows_log and any(position.log_rows is not None for position in self.intake.positions.values()):
                self._follow_log()
            self._catch_up.end_date(ended + ONE_DAY)

    def _run_clocks_on(self, pinged_at_s: float) -> None:
        """The reply comes in its turn, so all that was published before the ping has been taken."""
        intake = self.intake
        if self._follows_log:
            with suppress(FeedError):  # a new day's log may not be there yet
                self._follow_log()
        if pinged_at_s - self._live_since_s > _GAP_OPEN_S:
            self.intake.close_gaps()
        whole = [table for table, position in intake.positions.items() if position.open_gap is None]
        intake.add(intake.bars.run_on(whole, pinged_at_s))
