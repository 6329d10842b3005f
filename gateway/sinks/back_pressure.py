"""What happens when the journal reaches `journal_max`."""

import datetime as dt
import logging
import time
from collections import defaultdict

from gateway.common.stopping import StopSignal
from gateway.journal.entries import Label
from gateway.journal.position import GapCause
from gateway.sinks.outbox import Outbox
from gateway.tables.feed_days import FeedDays
from lake import Gap

log = logging.getLogger(__name__)


class BackPressure:
    def __init__(self, outbox: Outbox, days: FeedDays, stall_s: float) -> None:
        self._outbox, self._journal, self._days, self._stall_s = outbox, outbox.journal, days, stall_s

    def wait_for_room(self, give_up: StopSignal) -> None:
        """Holds the calling thread, which must hold no lock that a sink needs, until the sinks have made room.

        A stalled stream does not hold up a working lake: it skips what it lacks, and `_gaps` says so.
        """
        journal, sinks = self._journal, self._outbox.sinks
        progress = {sink.name: (sink.rows_taken, time.monotonic()) for sink in sinks}
        while journal.is_full:
            give_up.check()
            for name in set(journal.sinks_with_entries()).difference(progress):
                self._skip(name, f"{name} was no longer in the settings when the journal filled")
            for sink in sinks:
                rows_taken, since_s = progress[sink.name]
                if sink.rows_taken != rows_taken:
                    progress[sink.name] = sink.rows_taken, time.monotonic()
                elif sink.may_skip and time.monotonic() - since_s > self._stall_s and self._is_lake_keeping_up():
                    self._skip(sink.name, f"{sink.name} was stalled with the journal full, and skipped ahead")
            if not journal.wait(0.1, lambda: not journal.is_full):
                journal.write([], {})  # deletes the entries that were kept for a snapshot

    def _is_lake_keeping_up(self) -> bool:
        """With no lake, skipped rows would be nowhere. With a lake that is behind too, skipping would free nothing."""
        lakes = [sink for sink in self._outbox.sinks if sink.keeps_ledgers and sink.is_users]
        return any(self._journal.backlog(lake.name).size_bytes < self._journal.max_bytes // 2 for lake in lakes)

    def _skip(self, sink: str, reason: str) -> None:
        with self._outbox.lock:
            labels, last_ids = self._journal.labels(sink)
            groups: dict[tuple[dt.date, str], list[Label]] = defaultdict(list)
            for label in labels:
                if not label.is_ledger:
                    groups[label.date, label.table].append(label)
            gaps = [self._gap(sink, group, reason) for group in groups.values()]
            if labels:
                self._outbox.write([], {}, gaps)
                self._journal.acknowledge(sink, last_ids)
                log.warning("%s; the spans are in _gaps", reason)

    def _gap(self, sink: str, labels: list[Label], reason: str) -> Gap:
        """For skipped entries of one table and date."""
        date, table = labels[0].date, labels[0].table
        times_ns = [end for label in labels for end in label.span_ns or ()] or [self._days.span_ns(date)[0]]
        firsts, nexts = [label.first_seq or 0 for label in labels], [label.next_seq or 0 for label in labels]
        first_seq, next_seq = (min(firsts), max(nexts)) if labels[0].is_ticks else (None, None)
        return Gap(date, table, sink, min(times_ns), max(times_ns) + 1, reason, first_seq, next_seq, GapCause.SKIPPED)
