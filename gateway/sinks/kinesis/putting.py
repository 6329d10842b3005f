"""Puts records until each is acknowledged, with at most one record of a queue in flight."""

import math
import threading
from collections.abc import Callable
from functools import partial

import numpy as np
from numpy.typing import NDArray

from gateway.common.backoff import Backoff
from gateway.errors import ConfigError, TickgateError
from gateway.sinks.kinesis.client import MAX_CONNECTIONS, THROTTLE_ADVICE, THROTTLE_CODES, KinesisClient
from gateway.sinks.kinesis.records import Records
from gateway.sinks.stream import StreamSink, Task

MAX_CALL_RECORDS = 500
MAX_CALL_BYTES = 4 * 2**20  # Kinesis takes 10 MiB, but a smaller call is cheaper to repeat. One record may exceed it
FIRST_PAUSE_S = 0.05
MAX_PAUSE_WHILE_PROGRESSING_S = 0.25
_LOOK_AHEAD_RECORDS = 4 * MAX_CALL_RECORDS

OnRefusal = Callable[[TickgateError], None] | None
"""What a task calls before it ends, if its stream is gone or closed to us. With None, it goes on trying."""


class Putter:
    """One stream's share of a delivery."""

    def __init__(
        self, client: KinesisClient, stream: str, records: Records, sink: StreamSink, on_refusal: OnRefusal
    ) -> None:
        self._client, self._stream, self._records = client, stream, records
        self._sink, self._on_refusal = sink, on_refusal
        self._queues = np.array(records.queues, np.int64)
        self._sizes_bytes = records.sizes_bytes()

    def tasks(self) -> list[Task]:
        """As many as it takes to have every queue in flight. Each owns whole queues, so they may run side by side."""
        _, heads, queue_numbers = np.unique(self._queues, return_index=True, return_inverse=True)
        calls = max(len(heads) / MAX_CALL_RECORDS, self._sizes_bytes[heads].sum() / MAX_CALL_BYTES)
        count = min(math.ceil(calls), MAX_CONNECTIONS)
        return [partial(self._put_all, np.flatnonzero(queue_numbers % count == task)) for task in range(count)]

    def _put_all(self, pending: NDArray[np.intp], stop: threading.Event) -> None:
        backoff = Backoff(FIRST_PAUSE_S)
        while len(pending) and not stop.is_set():
            places = self._next_call(pending)
            try:
                stored = self._put(pending[places].tolist())
            except TickgateError as error:  # even a deleted stream may come back, and the rows must not be dropped
                if self._on_refusal and isinstance(error, ConfigError):
                    self._on_refusal(error)
                    return
                self._sink.note_failure(error, len(places))
                stored = np.zeros(len(places), np.bool_)
            pending = np.delete(pending, places[stored])
            if stored.all():
                backoff = Backoff(FIRST_PAUSE_S)
            else:
                stop.wait(backoff.next_s(MAX_PAUSE_WHILE_PROGRESSING_S) if stored.any() else backoff.next_s())

    def _next_call(self, pending: NDArray[np.intp]) -> NDArray[np.intp]:
        """The places in `pending` of the first record of each queue, as many as one call takes."""
        _, heads = np.unique(self._queues[pending[:_LOOK_AHEAD_RECORDS]], return_index=True)
        heads = np.sort(heads)[:MAX_CALL_RECORDS]
        fitting = int(self._sizes_bytes[pending[heads]].cumsum().searchsorted(MAX_CALL_BYTES, "right"))
        return heads[: max(fitting, 1)]

    def _put(self, indexes: list[int]) -> NDArray[np.bool_]:
        """Which of these records Kinesis acknowledged."""
        data = [self._records.data[index] for index in indexes]
        addresses = [self._records.addresses[index] for index in indexes]
        codes = self._client.put(self._stream, data, addresses)
        if failures := [code for code in codes if code is not None]:
            throttles = sum(code in THROTTLE_CODES for code in failures)
            advice = f"; {THROTTLE_ADVICE}" if throttles else ""
            message = f"Kinesis stream {self._stream} refused records: {', '.join(sorted(set(failures)))}{advice}"
            self._sink.note_trouble(message, errors=int(throttles < len(failures)), throttles=throttles)
        return np.array([code is None for code in codes])
