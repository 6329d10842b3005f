import numpy as np
import pyarrow as pa
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gateway.sources.cells import BadValue
from gateway.sources.times import to_times

ZONELESS, UTC, SPAN = pa.timestamp("ns"), pa.timestamp("ns", "UTC"), pa.duration("ns")


def instant(text):
    return int(np.datetime64(text, "ns").astype(np.int64))


def parsed(*cells):
    times = to_times(pa.array(cells))
    return times.type, times.cast(pa.int64()).to_pylist()


@pytest.mark.parametrize(
    ("cell", "kind", "expected"),
    [
        ("2018.09.03T09:30:06", ZONELESS, "2018-09-03T09:30:06"),
        ("2019-08-25D18:15:08.313998001", ZONELESS, "2019-08-25T18:15:08.313998001"),
        (" 2024/2/29 9:30 ", ZONELESS, "2024-02-29T09:30"),
        ("20180903-09:30:06.123", ZONELESS, "2018-09-03T09:30:06.123"),
        ("20180903T093006,5", ZONELESS, "2018-09-03T09:30:06.5"),
        ("20180903093006123", ZONELESS, "2018-09-03T09:30:06.123"),
        ("9/13/2018 12:30:06 AM", ZONELESS, "2018-09-13T00:30:06"),
        ("03-Sep-2018 09:30", ZONELESS, "2018-09-03T09:30"),
        ("03.09.2018 1:30 pm", ZONELESS, "2018-09-03T13:30"),
        ("2018-09-03t09:30:06z", UTC, "2018-09-03T09:30:06"),
        ("2018-09-03 09:30:06+08:00", UTC, "2018-09-03T01:30:06"),
        ("2018-09-03 09:30:06 -0330", UTC, "2018-09-03T13:00:06"),
        ("1535967006", UTC, "2018-09-03T09:30:06"),
        ("1535967006.123456789", UTC, "2018-09-03T09:30:06.123456789"),
        ("1535967006123.5", UTC, "2018-09-03T09:30:06.1235"),
        ("1535967006123456", UTC, "2018-09-03T09:30:06.123456"),
        ("1046684800000000001", UTC, "2003-03-03T09:46:40.000000001"),
        ("946684800000001", UTC, "2000-01-01T00:00:00.000001"),
        ("0 days 09:30:00.123456789", SPAN, "1970-01-01T09:30:00.123456789"),
        ("093000123456789", SPAN, "1970-01-01T09:30:00.123456789"),
        ("201010103000123", SPAN, "1970-01-01T20:10:10.103000123"),
        (1535967006123, UTC, "2018-09-03T09:30:06.123"),
        (1535967006.1, UTC, "2018-09-03T09:30:06.1"),
        ("0D16:57:01.669076000", SPAN, "1970-01-01T16:57:01.669076"),
        ("1D00:00:00.000000001", SPAN, "1970-01-02T00:00:00.000000001"),
        ("-0D00:00:01.000000000", SPAN, "1969-12-31T23:59:59"),
        ("08:00:00.022239000", SPAN, "1970-01-01T08:00:00.022239"),
    ],
)
def test_spellings(cell, kind, expected):
    assert parsed(cell) == (kind, [instant(expected)])


@pytest.mark.parametrize(
    "cell",
    [
        *["2023-02-29 00:00", "2100-02-29", "2018-13-01", "2018-09-03 25:00:00", "2018-09-03T09:30:60", "9999-12-31"],
        *["09:30:06.1234567891", "30:06.0", "43346.39590", "130000000", "1.54E+09", "9" * 19, "9/3/18", "09:30Z", "-"],
    ],
)
def test_what_is_no_time_is_refused_at_its_row(cell):
    with pytest.raises(BadValue, match="is not a time") as refusal:
        parsed("", cell)
    assert refusal.value.row == 1


def test_day_and_month_are_never_guessed():
    with pytest.raises(BadValue, match="day or the month first"):
        parsed("01/02/2024 09:30")
    assert parsed("01/02/2024 09:30", "13/02/2024 09:30")[1][0] == instant("2024-02-01T09:30")


@pytest.mark.parametrize("cell", [759835800000000000, "759835800000000000"])
def test_a_q_timestamp_cast_to_a_long_is_not_read_as_1994(cell):
    with pytest.raises(BadValue, match="or from 2000 as kdb"):
        parsed(cell)


def test_a_list_is_no_time():
    with pytest.raises(BadValue, match="for each tick"):
        parsed(["2024-01-29T09:30:00"])


def test_zoned_and_zoneless_times_do_not_mix():
    with pytest.raises(BadValue, match="a zone or none"):
        parsed("2024-01-02T09:30Z", "2024-01-02T09:30")


def test_words_for_null():
    assert parsed("NaT", "0Np", "", None, "00:00:01")[1] == [None, None, None, None, 10**9]


@given(st.lists(st.integers(instant("1678-01-01"), instant("2261-12-31")), min_size=1))
def test_any_instant_that_numpy_writes_is_read_back(instants):
    assert parsed(*np.array(instants, "M8[ns]").astype(str).tolist()) == (ZONELESS, instants)


@pytest.mark.parametrize(
    "form",
    [
        "2024-01-31T09:30:06.{}",
        "1969-12-31T23:59:58.{}",
        "2024-01-31 09:30:06.{}+08:00",
        "9:30:06.{} PM",
        "-0D00:00:01.{}",
    ],
)
def test_a_time_reads_the_same_after_others_of_its_second(form):
    cells = [form.format(decimals) for decimals in ("250", "750", "000", "001", "5", "123456789", "987654321")]
    cells += [cell.translate(str.maketrans("68P", "79A")) for cell in cells[::-1]]
    assert to_times(pa.array(cells)).equals(pa.concat_arrays([to_times(pa.array([cell])) for cell in cells]))
    with pytest.raises(BadValue) as raised:
        to_times(pa.array([form.format("250"), form.format("2x0")]))
    assert raised.value.row == 1
