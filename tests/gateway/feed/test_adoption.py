import datetime as dt
from contextlib import closing
from unittest.mock import Mock

import pytest

from gateway.feed.recovery.adoption import plan_adoption
from gateway.feed.recovery.survey import StoredTable, Survey
from gateway.journal.journal import Journal
from gateway.journal.position import Position
from gateway.journal.state import OPEN_DATE, POSITION
from lake.definition import TableDefinition
from lake.table import DateSummary

DATES = [dt.date(2024, 1, 1) + dt.timedelta(days) for days in range(100)]
OURS, NOT_OURS, LAST_SEALED, OPEN = DATES[10], DATES[20], DATES[-2], DATES[-1]


@pytest.mark.parametrize(("was_open", "adopted"), [(OPEN, {OURS, OPEN}), (None, {OURS, NOT_OURS, LAST_SEALED, OPEN})])
def test_only_recent_and_unsealed_dates_are_looked_up(tmp_path, was_open, adopted):
    trade, unsealed = TableDefinition("trade"), {OURS, NOT_OURS, OPEN}
    dates = {date: DateSummary(date, 5, 0, False, {}, cursor=5, is_sealed=date not in unsealed) for date in DATES}
    survey = Survey({"trade": StoredTable(trade, dates, frozenset(), [])}, {}, 0)
    with closing(Journal(tmp_path, 2**20)) as journal:
        if was_open:
            journal.write([], OPEN_DATE.set(was_open) | POSITION.set(Position(next_seq=2), "trade", OURS))
        watched = Mock(wraps=journal)
        adoption = plan_adoption(survey, watched, {"trade": trade}, ())
    assert {date for _, date in adoption.positions} == adopted
    assert {call.args[2] for call in watched.get.call_args_list if call.args[0] is POSITION} == unsealed | adopted
