"""Viewers get a fixed share of one core, however many they are: each piece of work is followed by a rest."""

import asyncio
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor

CORE_SHARE = 0.02
_MAX_REST_S = 3.0  # or a garbage collection, charged to whichever thread it strikes, would freeze the chart


def rest_s(cost_s: float) -> float:
    return min(_MAX_REST_S, cost_s / CORE_SHARE)


class PacedReader:
    """Runs reads one at a time, on a thread of its own."""

    def __init__(self, name: str, prepare: Callable[[], object]) -> None:
        self._thread = ThreadPoolExecutor(1, name, initializer=prepare)
        self._turn = asyncio.Lock()
        self._rested_at_s = 0.0

    async def run(self, read: Callable[[], str]) -> str:
        async with self._turn:
            await asyncio.sleep(self._rested_at_s - time.monotonic())
            return await asyncio.wrap_future(self._thread.submit(self._timed, read))

    def close(self) -> None:
        self._thread.shutdown(wait=False, cancel_futures=True)

    def _timed(self, read: Callable[[], str]) -> str:
        started_s = time.thread_time()
        try:
            return read()
        finally:
            self._rested_at_s = time.monotonic() + rest_s(time.thread_time() - started_s)
