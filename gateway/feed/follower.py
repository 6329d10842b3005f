"""Where live messages have no known place in the logs, a row is taken once the socket and the log have both shown it.

So the position stays a place in the log, and a chain that changes or filters its primary's rows is found out.
"""

import datetime as dt
import time
from collections import Counter, deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from functools import partial

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from gateway.errors import ConfigError
from gateway.feed.connection import FeedError, Resubscribe
from gateway.feed.intake import Intake
from gateway.feed.log_set import LogPart, describe_log_error
from gateway.feed.log_walk import LogWalk
from gateway.feed.raw_rows import Hashes, row_hashes, split_after
from gateway.feed.subscription import Subscription
from gateway.journal.position import GapCause, Standing
from gateway.kdb.decode import Update
from gateway.kdb.log import LogError
from gateway.tables.raw_batches import RawBatch

PATIENCE_S = 3.0  # for a row that has been sent to show in the log
_LIST_EVERY_S = 1.0
_MOST_WAITING_ROWS = 2**22  # of one table, on either side


class _Waiting:
    """Rows that one side has shown and the other has not. A logged row is decoded only if it must be taken."""

    def __init__(self) -> None:
        self.hashes: Hashes = np.empty(0, np.uint64)
        self._parts: deque[tuple[int, int, float, Callable[[], list[RawBatch]]]] = deque()  # first, end, since, rows

    def __len__(self) -> int:
        return len(self.hashes)

    @property
    def waited_s(self) -> float:
        return time.monotonic() - self._parts[0][2] if self._parts else 0.0

    def add(self, hashes: Hashes, rows: Callable[[], list[RawBatch]]) -> None:
        if len(hashes):
            self.hashes = np.concatenate([self.hashes, hashes])
            self._parts.append((0, len(hashes), time.monotonic(), rows))

    def pop(self, count: int, *, decode: bool = True) -> list[RawBatch]:
        self.hashes, popped = self.hashes[count:], []
        while count:
            first, end, since_s, rows = self._parts.popleft()
            step = min(count, end - first)
            popped += split_after(split_after(rows(), first)[1], step)[0] if decode else []
            if first + step < end:
                self._parts.appendleft((first + step, end, since_s, rows))
            count -= step
        return popped


@dataclass
class _Table:
    sent: _Waiting = field(default_factory=_Waiting)
    logged: _Waiting = field(default_factory=_Waiting)
    is_in_step: bool = False
    """Whether the socket is known to go on from the last row taken."""
    is_socket_only: bool = False


class Follower:
    """For one connection."""

    def __init__(self, intake: Intake, subscription: Subscription, walk: LogWalk, timeout_s: float) -> None:
        """`walk` has reached every table's position."""
        self._intake, self._subscription, self._walk, self._timeout_s = intake, subscription, walk, timeout_s
        self._tables: dict[str, _Table] = {}
        self._logs: list[LogPart] = []
        self._listed_at_s = 0.0
        self._sent_symbols: dict[str, set[str]] = {}
        self._sent_at_s = time.monotonic()

    def unsettled_tables(self) -> set[str]:
        return {name for name, table in self._tables.items() if table.sent}

    def add_table(self, name: str) -> None:
        """One that the subscription did not name. The walk may be past its rows, so today's come from the socket."""
        self._tables[name] = _Table(is_in_step=True, is_socket_only=True)

    def note_sent(self, name: str, raw_batches: list[RawBatch]) -> None:
        """For every row of the socket's, echoes too."""
        self._sent_at_s = time.monotonic()
        self._sent_symbols.setdefault(name, set()).update(self._symbols(name, raw_batches))

    def add_sent(self, name: str, raw_batches: list[RawBatch]) -> None:
        self._tables.setdefault(name, _Table()).sent.add(row_hashes(raw_batches), lambda: raw_batches)

    def finish_date(self, later: dt.date) -> bool:
        """For when a later date's log has begun. True once the socket has no more rows of the open date to send."""
        self.take_matched(look_again=True)
        firsts = self._first_sent_rows_in(later)
        for name, table in self._tables.items():
            if name in firsts or table.sent.waited_s >= PATIENCE_S or (firsts and table.is_socket_only):
                self._take_from_socket(name, table, firsts.get(name, len(table.sent)))
        is_in_doubt = self._walk.is_paused or any(t.logged or t.is_socket_only for t in self._tables.values())
        is_quiet = time.monotonic() - self._sent_at_s > PATIENCE_S
        return bool(firsts) or (not self.unsettled_tables() and (is_quiet or not is_in_doubt))

    def take_matched(self, *, look_again: bool = False) -> None:
        """With `look_again`, logs that have only just been opened are read too."""
        if look_again:
            self._listed_at_s = 0.0
        self._read_logs()
        for name, table in self._tables.items():
            while table.sent and table.logged and not table.is_socket_only:
                count = min(len(table.sent), len(table.logged))
                differing = np.flatnonzero(table.sent.hashes[:count] != table.logged.hashes[:count])
                if same := int(differing[0]) if len(differing) else count:
                    table.logged.pop(same, decode=False)
                    self._intake.take(name, table.sent.pop(same))
                    table.is_in_step = True
                elif len(later := np.flatnonzero(table.logged.hashes == table.sent.hashes[0])):
                    self._take_unsent(name, table.logged.pop(int(later[0])))
                else:
                    break

    def take_unlogged(self) -> None:
        """Sent rows that are slow to reach the log are taken from the socket, as their table's later ones then are."""
        for name, table in self._tables.items():
            table.is_socket_only |= self._intake.positions[name].standing is Standing.OFF_LOG
            if table.is_socket_only or table.sent.waited_s >= PATIENCE_S or len(table.sent) > _MOST_WAITING_ROWS:
                self._take_from_socket(name, table, len(table.sent))

    def check_socket_keeps_up(self) -> None:
        is_silent = time.monotonic() - self._sent_at_s > self._timeout_s
        for name, table in self._tables.items():
            if (is_silent and table.logged.waited_s > self._timeout_s) or len(table.logged) > _MOST_WAITING_ROWS:
                raise Resubscribe(f"the log has rows of {name} that {self._subscription.address} has not sent")

    def wait_for_log(self) -> None:
        """Before the date or the connection ends."""
        while True:
            self.take_matched(look_again=True)
            self.take_unlogged()
            if not self.unsettled_tables():
                return
            time.sleep(0.05)

    def open_date(self) -> None:
        """Rows that still wait for the log are the new date's."""
        self._walk.rewind()
        self._listed_at_s = 0.0
        self._tables = {name: _Table(table.sent, is_in_step=table.is_in_step) for name, table in self._tables.items()}

    def _take_from_socket(self, name: str, table: _Table, count: int) -> None:
        if count and not table.is_socket_only:
            if table.logged and table.logged.hashes[0] not in table.sent.hashes:
                raise self._refusal(f"sends rows of {name} that differ from the log's, as when it adds a column")
            if not table.is_in_step:
                self._intake.positions.leave_log(name, GapCause.NO_LOG, "rows that were sent are not in the log")
            table.is_socket_only = table.is_in_step = True
        if table.is_socket_only:
            table.logged = _Waiting()
        self._intake.take(name, table.sent.pop(count))

    def _first_sent_rows_in(self, date: dt.date) -> dict[str, int]:
        """For each table, the place of the first waiting row that this date's logs have."""
        firsts: dict[str, int] = {}
        unsettled, walk = self.unsettled_tables(), self._walk.fork()
        walk.rewind()
        with suppress(LogError, OSError):
            for block in walk.blocks(self._subscription.logs.whole(date) if unsettled else []):
                for update, _ in block:
                    if update.table in unsettled and update.table not in firsts and update.num_rows:
                        found = np.flatnonzero(np.isin(self._tables[update.table].sent.hashes, _hashes_of(update)))
                        firsts |= {update.table: int(found[0])} if len(found) else {}
                if unsettled.issubset(firsts):
                    break
        return firsts

    def _read_logs(self) -> None:
        positions = self._intake.positions
        followed = {name for name in positions if positions[name].standing is not Standing.OFF_LOG}
        followed -= {name for name, table in self._tables.items() if table.is_socket_only}
        try:
            if followed and (self._is_stuck() or time.monotonic() - self._listed_at_s > _LIST_EVERY_S):
                self._listed_at_s, self._logs = time.monotonic(), []
                if positions.date in self._subscription.logs.dates():
                    self._logs = self._subscription.logs.whole(positions.date)
            for block in self._walk.blocks(self._logs if followed else []):
                for update, _ in block:
                    if update.table in followed and update.num_rows:
                        self._add_logged(update)
                    elif not update.num_rows:
                        self._intake.take_update(update)
                if self._has_read_enough():
                    self._walk.pause()
        except (LogError, OSError) as error:
            raise FeedError(describe_log_error(error)) from None

    def _is_stuck(self) -> bool:
        """Rows have waited a round already, so they may be in a log that has just been opened."""
        return any(table.sent.waited_s > 0.02 for table in self._tables.values())

    def _has_read_enough(self) -> bool:
        """After a backlog the log is far ahead of the socket's rows, and reading it all would take memory."""
        is_far_ahead = any(
            len(table.logged) - len(table.sent) > _MOST_WAITING_ROWS // 8 for table in self._tables.values()
        )
        return is_far_ahead and all(len(table.logged) >= len(table.sent) for table in self._tables.values())

    def _add_logged(self, update: Update) -> None:
        logged = self._tables.setdefault(update.table, _Table()).logged
        logged.add(_hashes_of(update), partial(self._intake.raw_batches_of, update))

    def _take_unsent(self, name: str, raw_batches: list[RawBatch]) -> None:
        """Logged rows that the socket has passed over: a lost message, or the work of a filter."""
        selected, symbols = self._intake.tables.selected_symbols(name), self._symbols(name, raw_batches)
        wanted = symbols if selected is None else symbols.intersection(selected)
        if wanted and wanted.isdisjoint(self._sent_symbols[name]) and self._subscription.logs.is_upstream:
            raise self._refusal(
                f"sends only some of the log's rows of {name}, and none of {min(wanted)}",
                f", or set tables.{name}.symbols to those that it sends",
            )
        if self._intake.positions[name].standing is Standing.UNCONFIRMED:  # they may be rows that the log had lost
            raise Resubscribe(f"the log has rows of {name} that {self._subscription.address} did not send")
        self._intake.take(name, raw_batches)

    def _symbols(self, name: str, raw_batches: list[RawBatch]) -> set[str]:
        columns = (self._intake.tables.symbols_in(name, raw) for raw in raw_batches if isinstance(raw, pa.RecordBatch))
        return {
            symbol
            for column in columns
            if column is not None
            for symbol in pc.unique(column).cast(pa.string()).to_pylist()
        }

    def _refusal(self, what: str, or_else: str = "") -> ConfigError:
        return ConfigError(
            f"{self._subscription.address} {what}, so the log cannot stand in for it. Subscribe to the "
            f"tickerplant that writes the log, or leave out feed.log_dir and set feed.allow_gaps = true{or_else}"
        )


def _hashes_of(logged: Update) -> Hashes:
    """Its columns go by number: the log may be ahead of the socket, which is what names a new one."""
    numbered = pa.schema((str(at), pa.null()) for at in range(logged.num_columns))
    return row_hashes(logged.raw_batches(numbered, Counter()))
