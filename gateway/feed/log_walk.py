"""Walks one date's logs, counting each table's rows."""

import copy
import os
from collections import Counter
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple, Self

from gateway.common.stopping import StopSignal
from gateway.feed.log_set import WHOLE_LOG, LogPart
from gateway.feed.table_names import TableNames
from gateway.kdb.decode import Update
from gateway.kdb.log import LogError, LogReader

_NEAR_END_BYTES = 2**25


class _Place(NamedTuple):
    messages: int
    offset: int
    file_bytes: int | None  # the file's size, if it was then read to its end
    is_torn: bool


class LogWalk:
    """Asked again, it goes on from where it stopped.

    It keeps no file open in between, which on NFS is also what makes it see all that has been written.
    """

    def __init__(self, names: TableNames, stop: StopSignal) -> None:
        self.rows: Counter[str] = Counter()
        self.is_near_end = False
        """Whether the latest block is among the last of its file."""
        self.is_paused = False
        self._names, self._stop = names, stop
        self._places: dict[Path, _Place] = {}

    def rewind(self) -> None:
        self.rows, self._places = Counter(), {}

    def pause(self) -> None:
        """Ends `blocks` after the block in hand, with its place kept."""
        self.is_paused = True

    def fork(self) -> Self:
        other = copy.copy(self)
        other.rows, other._places = self.rows.copy(), dict(self._places)
        return other

    def blocks(self, logs: Sequence[LogPart]) -> Iterator[list[tuple[Update, int]]]:
        """Updates, each with the number of its first row in its table."""
        self.is_paused = False
        for path, messages, about_bytes in logs:
            if self.is_paused:
                return
            with path.open("rb") as file:
                file_bytes = os.fstat(file.fileno()).st_size
            place = self._places.get(path)
            if place and place.file_bytes == file_bytes:
                continue
            if place and (file_bytes < (place.file_bytes or place.offset) or messages < place.messages):
                raise LogError(f"{path} has shrunk")
            to_end = messages == WHOLE_LOG
            with LogReader(path) as reader:
                if place:
                    reader.seek(place.messages, place.offset)
                for block in reader.blocks(messages):
                    self._stop.check()
                    self.is_near_end = reader.offset > min(file_bytes, about_bytes) - _NEAR_END_BYTES
                    yield [(update, self._count(update)) for update in filter(None, map(self._names.ours, block))]
                    # An archived log's size is not that of its messages, but then it does not grow either.
                    if self.is_paused or (reader.offset >= about_bytes and path.stat().st_size > about_bytes):
                        to_end = False
                        break
            if messages != WHOLE_LOG and reader.messages < messages:
                raise LogError(f"{path} holds {reader.messages:,} messages, not the tickerplant's {messages:,}")
            is_torn = to_end and reader.torn_bytes > 0
            self._places[path] = _Place(reader.messages, reader.offset, file_bytes if to_end else None, is_torn)

    def torn(self) -> Path | None:
        return next((path for path, place in self._places.items() if place.is_torn), None)

    def _count(self, update: Update) -> int:
        self.rows[update.table] += update.num_rows
        return self.rows[update.table] - update.num_rows
