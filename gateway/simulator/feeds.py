"""Feeds a tickerplant at a set pace, ending its day whenever the feed's date moves on."""

import asyncio
import datetime as dt
import math
import time
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Protocol

import pyarrow as pa

from gateway.simulator.tickerplant import Tickerplant
from gateway.simulator.updates import Update

_STEP_ROWS = 100_000
_PAUSE_S = 0.002
_FLAT_OUT_UNSENT_BYTES = 32 * 2**20


@dataclass(frozen=True)
class Step:
    date: dt.date
    batches: Mapping[str, pa.RecordBatch]


class Feed(Protocol):
    @property
    def schemas(self) -> Mapping[str, pa.Schema]: ...

    @property
    def first_date(self) -> dt.date: ...

    async def take(self, messages: int, rows_per_message: int) -> Step | None:
        """At most that many messages' rows, or None at the end."""


@dataclass(frozen=True)
class EmptyFeed:
    """Tables that only feed handlers fill."""

    schemas: Mapping[str, pa.Schema]
    first_date: dt.date

    async def take(self, messages: int, rows_per_message: int) -> None:
        return None


@dataclass(frozen=True)
class Pace:
    rows_per_s: float  # 0: as fast as the subscribers read
    rows_per_message: int = 1
    max_rows: int | None = None


async def play(plant: Tickerplant, feed: Feed, pace: Pace) -> int:
    """Publishes until the feed ends or `max_rows` is reached, and gives the number of rows."""
    started, sent = time.monotonic(), 0
    limit = math.inf if pace.max_rows is None else pace.max_rows
    while sent < limit:
        size = int(min(pace.rows_per_message, limit - sent))
        if pace.rows_per_s:
            due = (time.monotonic() - started) * pace.rows_per_s - sent
        else:
            due = 0 if any(unsent > _FLAT_OUT_UNSENT_BYTES for unsent in plant.unsent_bytes()) else math.inf
        messages = int(min(due, limit - sent, max(_STEP_ROWS, size)) // size)
        if messages < 1:
            await asyncio.sleep(_PAUSE_S)
            continue
        step = await feed.take(messages, size)
        if step is None:
            break
        sent += _publish(plant, step, size)
        await asyncio.sleep(_PAUSE_S if due < _STEP_ROWS else 0)
    return sent


async def wait_for_subscriber(plant: Tickerplant) -> None:
    while not plant.subscriptions:
        await asyncio.sleep(0.02)


def _publish(plant: Tickerplant, step: Step, rows_per_message: int) -> int:
    plant.advance_to(step.date)
    updates = [Update.from_batch(table, batch, rows_per_message) for table, batch in step.batches.items()]
    for update in updates:
        plant.redefine(update)
    plant.publish(*updates)
    return sum(update.num_rows for update in updates)
