"""Finds a table's place in its log again, by comparing the log with the rows held, and takes any that we missed."""

import logging
from dataclasses import dataclass
from functools import partial

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from gateway.feed.connection import FeedError
from gateway.feed.intake import Intake
from gateway.feed.recovery.alignment import Resume, find_resume, hashed
from gateway.feed.recovery.comparison import Comparison
from gateway.feed.recovery.contents import ends, match_ignoring_stamps, overlap
from gateway.feed.recovery.rereading import HeldRows, LoggedRows
from gateway.journal.position import GapCause, Position, Standing
from lake.columns import SEQ

log = logging.getLogger(__name__)


class LogIsBehind(FeedError):
    """It stops among the rows that we hold, so what it logs next may be rows that we have."""


@dataclass(frozen=True)
class _Place:
    resume: Resume
    is_by_values: bool = False
    """Whether our rows and the log's are no longer in step before it."""
    missed: NDArray[np.int64] | None = None
    """The numbers of earlier logged rows that never came on the socket."""


def realign(intake: Intake, held: HeldRows, logged: LoggedRows, *, saw_the_end: bool, may_wait: bool) -> None:
    """`saw_the_end` says that we were subscribed until the log's end, so we have all that it has lost."""
    intake.commit()
    table, positions, position = logged.table, intake.positions, intake.positions[logged.table]
    stamper, time = partial(intake.tables.scratch_stamper, table), intake.tables.definition(table).time
    rows, keeper = Comparison(held, range(position.next_seq), logged, stamper, time), held.lakes.keeping(table)
    is_in_lake = keeper is not None and keeper.is_users
    place = held.retrying(partial(_find_place, rows, position, is_in_lake, may_wait))
    resume = place.resume
    if place.is_by_values:
        positions.lose_place(table)
    if resume.log_rows is None:
        positions.open_gap(table, GapCause.LOST_PLACE, "after an earlier gap, the place in the log cannot be found")
        return
    if place.missed is not None and len(place.missed):
        log.warning(
            "taking %d rows of %s from the log of %s: they were never sent", len(place.missed), table, intake.date
        )
        _take_missed(intake, logged, place.missed)
    positions.place(table, resume.log_rows, keeps_gap=resume.has_lost_rows)  # else the log is about to fill the gap
    if resume.has_lost_rows:
        log.warning("the log of %s has lost rows of %s; going on from its row %d", intake.date, table, resume.log_rows)
    if resume.maybe_skipped:
        positions.open_gap(table, GapCause.LOST_PLACE, "the log is not the one that the rows held came from")
    elif resume.has_lost_rows and not saw_the_end:
        positions.open_gap(table, GapCause.LOST_END, "the log lost its end while tickgate was away")
    elif is_in_lake and not (
        place.is_by_values or resume.has_lost_rows or position.gaps_ns or any(position.whole_from)
    ):
        may_differ = position.left_out_rows or intake.tables.selected_symbols(table)
        if may_differ and held.retrying(partial(_has_other_symbols, rows, resume.log_rows)):
            positions.open_gap(table, GapCause.SELECTION, "the symbols selected have changed")


def _find_place(rows: Comparison, position: Position, is_in_lake: bool, may_wait: bool) -> _Place:
    place = _place_by_order(rows, position, is_in_lake)
    resume = place.resume
    if resume.log_rows is not None and resume.log_rows == position.log_rows and not resume.has_lost_rows:
        return place
    # Order alone misleads where the log has rows that we lack, or is a standby's. Going on from there doubles rows.
    shared, from_row = overlap(rows.held_prints(), rows.logged_prints()), resume.log_rows or 0
    tail = ends(rows.held_prints())[1]
    match = match_ignoring_stamps(tail, rows.logged_prints(all_symbols=True)) if len(tail) else None
    match = match if match and match.is_certain else match_ignoring_stamps(tail, rows.logged_prints())
    if match and match.log_rows > max(from_row, shared.log_rows):
        if match.ends_among_ours and may_wait:
            raise LogIsBehind("the tickerplant's log does not have the last rows taken yet")
        return _Place(Resume(match.log_rows, not match.has_our_last_row, not match.is_certain), is_by_values=True)
    if shared.log_rows <= from_row:
        return place
    has_lost_rows, missed = not (match and match.has_our_last_row), shared.unheld[shared.unheld >= from_row]
    is_listed = shared.all_listed_from <= from_row
    is_sure = is_listed and not (place.is_by_values or resume.maybe_skipped)  # else they may lie in an earlier gap
    found = Resume(shared.log_rows, has_lost_rows, maybe_skipped=not is_listed or (len(missed) > 0 and not is_sure))
    return _Place(found, is_by_values=True, missed=missed if is_sure else None)


def _place_by_order(rows: Comparison, position: Position, is_in_lake: bool) -> _Place:
    def resume(position: Position) -> Resume:
        from_seq = position.whole_from[1]
        first = next(rows.held(from_seq), None)
        return find_resume(
            position,
            lambda: hashed(rows.held(from_seq), rows.fields),
            lambda: hashed(rows.logged(), rows.fields),
            lambda: hashed(rows.logged(all_symbols=True), rows.fields),
            holds_all=is_in_lake or (first is not None and first[SEQ][0].as_py() == from_seq),
        )

    if position.standing is not Standing.OFF_LOG:
        found = resume(position)
        if not 0 < position.whole_from[0] == found.log_rows:  # else the log may have been cut back into an earlier gap
            return _Place(found)
    return _Place(resume(position.left_log()), is_by_values=True)


def _has_other_symbols(rows: Comparison, log_rows: int) -> bool:
    selected = sum(int(np.searchsorted(ticks[SEQ].to_numpy(), log_rows)) for ticks in rows.logged())
    return selected != sum(map(len, rows.held()))


def _take_missed(intake: Intake, logged: LoggedRows, numbers: NDArray[np.int64]) -> None:
    for raw, first_row in logged.raw():
        first, end = np.searchsorted(numbers, [first_row, first_row + raw.num_rows])
        if first < end and isinstance(raw, pa.RecordBatch):
            intake.take(logged.table, [raw.take(numbers[first:end] - first_row)])
