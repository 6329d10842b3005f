"""A new state folder takes up where the lake left off."""

import datetime as dt
import logging
from typing import Any

import pyarrow as pa

from gateway.live.bound import wait_for_room
from gateway.live.context import Context
from gateway.live.entries import KINESIS, Entry, Label, time_column, time_span_ns
from gateway.live.intake import OPEN_DATE
from gateway.live.position import Position, position_state
from gateway.stamp import SEQ
from lake import Lake, TickTable

_ADOPTED = "adopted"
log = logging.getLogger(__name__)


def adopt_lake(context: Context) -> None:
    """Call it before subscribing: read afterwards, the lake could be ahead of the log, if another daemon is writing."""
    lake = context.lake
    if lake is not None and context.journal.get(_ADOPTED) != lake.uri and context.journal.get(OPEN_DATE) is None:
        context.with_lake(lambda: _adopt(context, lake))


def _adopt(context: Context, lake: Lake) -> None:
    state: dict[str, Any] = {_ADOPTED: lake.uri}
    unsealed_dates, written_dates = [], []
    wanted = context.settings.feed.tables
    for name in lake.tick_table_names():
        table = context.tick_table(name)
        if table is None or (wanted and name not in wanted) or not (dates := table.dates()):
            continue
        unsealed = [date for date in dates if not table.is_sealed(date)]
        last_times_ns = _last_times_ns(table)
        # A sealed date may have come from an HDB, in another order, so its rows are not taken for the log's.
        for date in [date for date in dates if date not in unsealed][-1:]:
            state |= position_state(
                name, date, Position(exported_seq=table.cursor(date), last_time_ns=last_times_ns.get(date))
            )
        for date in unsealed:
            cursor = table.cursor(date)
            gaps_ns = [(gap.start_ns, gap.end_ns) for gap in lake.gaps(name) if (gap.date, gap.sink) == (date, "all")]
            position = Position(
                cursor, None if gaps_ns else cursor, last_time_ns=last_times_ns.get(date), gaps_ns=gaps_ns
            )
            state |= position_state(name, date, position)
            log.info("%s on %s goes on from the lake's %d rows", name, date, cursor)
            _send_again(context, name, date, cursor)
        unsealed_dates += unsealed
        written_dates += dates[-1:] if table.writer_epoch() else []
    # Bars that the lake lacks are made again, so a lake of bars alone starts with its last date.
    bar_tables = (context.bar_table(name) for name in context.settings.bars if not written_dates)
    bar_dates = [date for table in bar_tables if table and not lake.tick_table_names() for date in table.dates()[-1:]]
    if unsealed_dates or bar_dates:
        state[OPEN_DATE] = str(min(unsealed_dates or bar_dates))
    elif written_dates:
        state[OPEN_DATE] = str(max(written_dates) + dt.timedelta(days=1))
    context.journal.write([], state)


def _last_times_ns(table: TickTable) -> dict[dt.date, int]:
    column = time_column(table.schema() or pa.schema([]))
    spans = table.time_spans(column) if column else {}
    return {date: last_ns for date, (_, last_ns) in spans.items()}


def _send_again(context: Context, table: str, date: dt.date, cursor: int) -> None:
    """Nothing says how much of an unsealed date Kinesis had. The lake's rows have the ids that it knows."""
    lake_table = context.tick_table(table)
    if lake_table is None or KINESIS not in context.sinks_for(table):
        return
    for batch in lake_table.read(date):
        ticks = batch[: int(batch[SEQ].to_numpy().searchsorted(cursor))]
        if ticks.num_rows:
            seqs = ticks[SEQ][0].as_py(), ticks[SEQ][-1].as_py() + 1
            context.journal.write(
                [Entry(Label("ticks", table, date, (KINESIS,), time_span_ns(ticks), *seqs), ticks)], {}
            )
            wait_for_room(context)
