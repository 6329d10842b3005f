"""Reads a stream on a second thread, so that reading and writing each have a core."""

from collections import deque
from collections.abc import Generator, Iterable
from concurrent.futures import ThreadPoolExecutor
from typing import TypeVar

Item = TypeVar("Item")

_DEPTH = 3


def read_ahead(items: Iterable[Item]) -> Generator[Item, None, None]:
    """The same items, none of which may be None, and the same exception. Holds a few at most."""
    stream = iter(items)
    reader = ThreadPoolExecutor(1, "read-ahead")
    try:
        coming = deque(reader.submit(next, stream, None) for _ in range(_DEPTH))
        while (item := coming.popleft().result()) is not None:
            coming.append(reader.submit(next, stream, None))
            yield item
    finally:
        reader.shutdown(cancel_futures=True)
