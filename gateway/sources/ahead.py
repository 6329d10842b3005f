"""Reads the next blocks on other cores while the caller works on this one."""

import os
from collections import deque
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from typing import TypeVar

from numpy._core.multiarray import get_handler_name

Item = TypeVar("Item")
Result = TypeVar("Result")

_THREADS = min(4, os.cpu_count() or 1)


def map_ahead(work: Callable[[Item], Result], items: Iterable[Item]) -> Iterator[Result]:
    """`map`, in order, with only a few results in memory. `work` should release the GIL."""
    if get_handler_name() != "default_allocator":  # PyKX installs one that is not safe across threads.
        yield from map(work, items)
        return
    pool = ThreadPoolExecutor(_THREADS, thread_name_prefix="read")
    pending: deque[Future[Result]] = deque()
    try:
        for item in items:
            pending.append(pool.submit(work, item))
            if len(pending) > _THREADS:
                yield pending.popleft().result()
        while pending:
            yield pending.popleft().result()
    finally:
        pool.shutdown(wait=False, cancel_futures=True)
