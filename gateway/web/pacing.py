"""Viewers get a small share of one core, however many they are: each piece of work is paid for by a rest."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Result = TypeVar("Result")

CORE_SHARE = 0.02
_BUSY_CORES = 0.4
_PART_WHILE_BUSY = 0.4
_SAMPLE_S = 0.1
_MAX_REST_S = 3.0  # or a garbage collection, charged to whichever thread it strikes, would freeze the chart


def rest_s(cost_s: float, share: float | None = None) -> float:
    return min(_MAX_REST_S, cost_s / (share or CORE_SHARE))


class PagesShare:
    """Called, it gives the share of a core that pages may have now: less while the process is busy."""

    def __init__(self) -> None:
        self._sample = time.monotonic(), time.process_time(), False

    def __call__(self) -> float:
        sampled_s, sampled_cpu_s, is_busy = self._sample
        now_s, cpu_s = time.monotonic(), time.process_time()
        if now_s - sampled_s >= _SAMPLE_S:
            is_busy = cpu_s - sampled_cpu_s > _BUSY_CORES * (now_s - sampled_s)
            self._sample = now_s, cpu_s, is_busy
        return CORE_SHARE * (_PART_WHILE_BUSY if is_busy else 1)


class PacedReader:
    """Runs reads one at a time, on a thread of its own. Up to `savings_s` of idle time counts as rest already taken."""

    def __init__(self, name: str, share: Callable[[], float], savings_s: float) -> None:
        self._thread = ThreadPoolExecutor(1, name)
        self._turn = asyncio.Lock()
        self._share = share
        self._savings_s = savings_s
        self._rested_at_s = time.monotonic() - savings_s

    async def run(self, read: Callable[[], Result], cost_elsewhere_s: float = 0.0) -> Result:
        """`cost_elsewhere_s` is an estimate of the read's work on other threads, which is not measured."""
        async with self._turn:
            await asyncio.sleep(self._rested_at_s - time.monotonic())
            return await asyncio.wrap_future(self._thread.submit(self._timed, read, cost_elsewhere_s))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _timed(self, read: Callable[[], Result], cost_elsewhere_s: float) -> Result:
        started_s = time.thread_time()
        try:
            return read()
        finally:
            resting_from_s = max(self._rested_at_s, time.monotonic() - self._savings_s)
            cost_s = time.thread_time() - started_s + cost_elsewhere_s
            self._rested_at_s = resting_from_s + rest_s(cost_s, self._share())
