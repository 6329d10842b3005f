"""What the stream sinks share: reporting trouble, putting a table on hold, calls side by side, and rows' keys."""

import itertools
import logging
import math
import threading
import time
from collections.abc import Callable, Collection, Iterable, Sequence
from concurrent.futures import FIRST_EXCEPTION, wait
from dataclasses import dataclass, field
from functools import partial

import pyarrow as pa

from gateway.common.backoff import Backoff
from gateway.common.status import SinkStatus
from gateway.common.stopping import Stopped, StopSignal
from gateway.common.threads import start_detached
from gateway.errors import TickgateError, Unavailable
from gateway.sinks.sink import Sink
from lake.columns import DATE
from lake.definition import TableDefinition
from lake.nanoseconds import SUFFIX

FIRST_HOLD_S = 0.25
LONGEST_HOLD_S = 10.0
_GIVE_UP_CHECK_S = 0.05
_LOG_EVERY_S = 30.0

Task = Callable[[threading.Event], None]  # should return soon after its event is set

log = logging.getLogger(__name__)


class Throttled(Unavailable):
    """The call came too fast."""


@dataclass
class _Hold:
    reason: str = ""
    backoff: Backoff = field(default_factory=lambda: Backoff(FIRST_HOLD_S))
    until_s: float | None = None
    """None until the delivery has been told of it. It must not end sooner, or its rows would count as delivered."""


class StreamSink(Sink):
    """Its tasks may call the `note_` methods, `hold` and `release` from any thread."""

    def __init__(self, name: str, gather_s: float, status: SinkStatus | None = None) -> None:
        super().__init__(name, gather_s, status)
        self._lock = threading.RLock()
        self._holds: dict[str, _Hold] = {}
        self._logged_s: dict[str | None, float] = {}

    def note_taken(self, rows: int) -> None:
        with self._lock:
            super().note_taken(rows)
            self._show_holds()

    def note_trouble(self, message: str, *, errors: int = 0, throttles: int = 0, table: str | None = None) -> None:
        """Logs sparingly, but one table's trouble never hides another's."""
        with self._lock:
            self.status.errors += errors
            self.status.throttles += throttles
            self.status.last_error = message
            if time.monotonic() - self._logged_s.get(table, -math.inf) > _LOG_EVERY_S:
                self._logged_s[table] = time.monotonic()
                log.warning("%s (retrying)", message)

    def note_failure(self, error: TickgateError, records: int = 1) -> None:
        is_throttle = isinstance(error, Throttled)
        self.note_trouble(str(error), errors=int(not is_throttle), throttles=records * is_throttle)

    def hold(self, table: str, error: TickgateError) -> None:
        """Leaves all the table's entries of this delivery in the journal, to be offered again after a pause."""
        with self._lock:
            hold = self._holds.setdefault(table, _Hold())
            hold.reason, hold.until_s = f"the rows of {table} wait: {error}", None
            self.note_trouble(hold.reason, errors=1, table=table)

    def release(self, table: str) -> None:
        """Call it once a table's entries have all been taken."""
        with self._lock:
            if self._holds.pop(table, None):
                self._show_holds()

    def tables_on_hold(self) -> Collection[str]:
        with self._lock:
            now_s, held = time.monotonic(), []
            for table, hold in self._holds.items():
                if hold.until_s is None:
                    hold.until_s = now_s + hold.backoff.next_s(LONGEST_HOLD_S)
                if now_s < hold.until_s:
                    held.append(table)
            return held

    def _show_holds(self) -> None:
        self.status.last_error = next((hold.reason for hold in self._holds.values()), None)


def run_tasks(tasks: Sequence[Task], give_up: StopSignal) -> None:
    """Runs them side by side. Raises Stopped if `give_up` is set first: a call in flight is then left to itself."""
    give_up.check()
    stop = threading.Event()
    running = {start_detached("sink-call", partial(task, stop)) for task in tasks}
    try:
        while running:
            ended, running = wait(running, _GIVE_UP_CHECK_S, FIRST_EXCEPTION)
            for future in ended:
                future.result()
            if running and give_up.is_set():
                raise Stopped
    finally:
        stop.set()


def stored_key(table: TableDefinition) -> list[str]:
    """The columns that tell a stream's rows apart: `date` first, and times by their nanoseconds."""
    assert table.schema is not None
    exact = (name + SUFFIX if pa.types.is_timestamp(table.schema.field(name).type) else name for name in table.key)
    return list(dict.fromkeys([DATE, *exact]))


def join_alike(batches: Iterable[pa.RecordBatch]) -> list[pa.RecordBatch]:
    """Makes one batch of each run that has the same columns."""
    return [pa.concat_batches(list(alike)) for _, alike in itertools.groupby(batches, lambda batch: batch.schema)]
