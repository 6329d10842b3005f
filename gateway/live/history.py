"""Ticks already taken, read again: from the tickerplant's log, or from the lake and the journal."""

import datetime as dt
from collections import Counter
from collections.abc import Iterator, Sequence
from contextlib import ExitStack
from itertools import chain
from pathlib import Path
from typing import Self

import numpy as np
import pyarrow as pa

from gateway.kdb.decode import Update
from gateway.kdb.log import LogError, LogReader
from gateway.live.context import Context
from gateway.live.position import Position, row_digest
from gateway.live.subscription import WHOLE_LOG, LogPart
from gateway.pieces import Piece, Unreadable
from gateway.stamp import SEQ, Stamper


class LogWalk(ExitStack):
    """Walks one date's logs, counting each table's rows. Asked again, it goes on from where it stopped."""

    def __init__(self, context: Context) -> None:
        super().__init__()
        self.rows: Counter[str] = Counter()
        self._context = context
        self._readers: dict[Path, LogReader] = {}

    def __enter__(self) -> Self:
        return self

    def blocks(self, logs: Sequence[LogPart]) -> Iterator[list[tuple[Update, int]]]:
        """Updates, each with the number of its first row in its table."""
        for path, messages in logs:
            if path not in self._readers:
                self._readers[path] = self.enter_context(LogReader(path))
            reader = self._readers[path]
            for block in reader.blocks(messages):
                self._context.check_running()
                yield [(update, self._count(update)) for update in block]
            if reader.messages < messages != WHOLE_LOG:
                raise LogError(f"{path} holds {reader.messages:,} messages, not the tickerplant's {messages:,}")

    def torn(self) -> Path | None:
        return next((path for path, reader in self._readers.items() if reader.torn_bytes), None)

    def _count(self, update: Update) -> int:
        self.rows[update.table] += update.num_rows
        return self.rows[update.table] - update.num_rows


def split_after(pieces: list[Piece], rows: int) -> tuple[list[Piece], list[Piece]]:
    """The first `rows` rows, and the rest. A message that cannot be read stays whole, with its first row."""
    before: list[Piece] = []
    after: list[Piece] = []
    for piece in pieces:
        if rows <= 0 or rows >= piece.num_rows or isinstance(piece, Unreadable):
            (after if rows <= 0 else before).append(piece)
        else:
            before.append(piece[:rows])
            after.append(piece[rows:])
        rows -= piece.num_rows
    return before, after


def ends_as(pieces: list[Piece], position: Position) -> bool:
    """Whether these log rows end in the row that we took last."""
    return row_digest(pieces[-1], pieces[-1].num_rows - 1) == position.last_row


def logged_ticks(
    context: Context, stamper: Stamper, date: dt.date, until: Position | None = None
) -> Iterator[pa.RecordBatch]:
    """A table's ticks from the log, with `_seq` as the log's row number: all, or those that a position has taken.

    Raises LogError, perhaps only after the last batch, if the log does not reach that position or disagrees with it.
    """
    assert context.subscription is not None
    table, schema = stamper.table, context.subscription.schemas.get(stamper.table)
    stamper.next_seq = 0
    with LogWalk(context) as walk:
        for block in walk.blocks(context.subscription.logs_for(date)):
            for update, first_row in block:
                if update.table != table or not update.num_rows:
                    continue
                pieces = update.pieces(schema, Counter())
                if until is not None and (wanted := (until.log_rows or 0) - first_row) <= update.num_rows:
                    pieces, _ = split_after(pieces, wanted)
                    if not pieces or not ends_as(pieces, until):
                        raise LogError(f"the log of {date} no longer holds the rows of {table} that it did")
                for piece in pieces:
                    ticks = stamper.stamp(piece, date, stamper.next_seq)
                    stamper.rejects.clear()
                    yield ticks
                if until is not None and stamper.next_seq >= (until.log_rows or 0):
                    return
    if until is not None:
        raise LogError(f"the log of {date} has fewer rows of {table} than it did")


def held_ticks(context: Context, table: str, date: dt.date, seqs: range) -> Iterator[pa.RecordBatch]:
    """A table's ticks in `_seq` order: the lake's, then the journal's. With no lake, only the latest remain."""
    with context.journal.pinned() as entries:
        lake_table = context.tick_table(table)
        in_lake = lake_table.read(date, from_seq=seqs.start) if lake_table else ()
        in_journal = (e.rows for e in entries if (e.label.kind, e.label.table, e.label.date) == ("ticks", table, date))
        for batch in chain(in_lake, in_journal):
            context.check_running()
            first, end = np.searchsorted(batch[SEQ].to_numpy(), [seqs.start, seqs.stop]).tolist()
            if first < end:
                seqs = range(batch[SEQ][end - 1].as_py() + 1, seqs.stop)
                yield batch[first:end]
