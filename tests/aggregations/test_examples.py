"""Bars with known answers: figures printed in DolphinDB's documentation, and a real day from Shenzhen."""

from itertools import count

import pandas as pd
import pyarrow as pa
import pytest

from aggregations import BarEngine, BarSpec, ohlc
from tests.support.bar_oracle import Tick, as_batch, as_rows, latest, ns

SECOND, MILLISECOND = 10**9, 10**6
SHENZHEN = ["09:30-11:30", "13:00-15:00"]


@pytest.fixture(params=["batch", "live"])
def make_bars(request):
    def batch(ticks, **settings):
        return as_rows(ohlc(ticks, **settings))

    def live(ticks, **settings):
        engine, size = BarEngine(BarSpec(**settings)), len(ticks) // 100 + 1
        tables = [engine.push(ticks.slice(start, size)) for start in range(0, len(ticks), size)]
        return latest(row for table in [*tables, engine.flush()] for row in as_rows(table))

    return batch if request.param == "batch" else live


def sized(*pairs, sym="A"):
    return [Tick(ns(time), sym, 1.0, size) for time, size in pairs]


def each_second(*spans):
    return as_batch([Tick(t, "A", 1.0, 1) for first, last in spans for t in range(ns(first), ns(last) + 1, SECOND)])


def volumes(bars):
    return {f"{pd.Timestamp(bar['start']):%H:%M}": bar["volume"] for bar in bars}


def test_plain_windows(make_bars):
    ticks = as_batch([Tick(ns("10:00") + n * SECOND, "A", 1.0, n + 1) for n in range(360)])
    assert volumes(make_bars(ticks, window="2m")) == {"10:00": 7260, "10:02": 21660, "10:04": 36060}


def test_closing_prints_merge_or_stand_alone(make_bars):
    ticks, hourly = each_second(("09:30", "11:30"), ("13:00", "15:00")), {"window": "60m", "sessions": SHENZHEN}
    assert volumes(make_bars(ticks, **hourly)) == {"09:30": 3600, "10:30": 3601, "13:00": 3600, "14:00": 3601}
    whole_hours = dict.fromkeys(["09:30", "10:30", "13:00", "14:00"], 3600)
    assert volumes(make_bars(ticks, **hourly, close_print="own_bar")) == whole_hours | {"11:30": 1, "15:00": 1}


def test_overnight_session(make_bars):
    ticks = each_second(("13:30", "15:00"), ("21:00", "2024-01-03 02:30"))
    bars = make_bars(ticks, window="7m", sessions=["13:30-15:00", "21:00-02:30"])
    assert volumes(bars).items() >= {"13:30": 420, "14:47": 420, "14:54": 361, "21:00": 420}.items()
    assert {str(bar["date"]) for bar in bars} == {"2024-01-02"}


@pytest.mark.parametrize(("window", "expected"), [("6ms", [1, 4, 6, 6, 6, 6, 6]), ("12ms", [1, 4, 7, 10, 12, 12, 12])])
def test_overlapping_windows(make_bars, window, expected):
    ticks = as_batch([Tick(ns("01:01") + n * MILLISECOND, "A", 1.0, 1) for n in range(2, 22)])
    bars = make_bars(ticks, window=window, step="3ms")[:7]
    assert [(bar["end"], bar["volume"]) for bar in bars] == list(
        zip(count(ns("01:01:00.003"), 3 * MILLISECOND), expected)
    )


def test_closed_sides(make_bars):
    ticks = as_batch(sized(("10:00:10", 10), ("10:01:00", 20), ("10:01:10", 1)))
    assert volumes(make_bars(ticks, window="1m", closed="right")) == {"10:00": 30, "10:01": 1}
    assert volumes(make_bars(ticks, window="1m")) == {"10:00": 10, "10:01": 21}


def test_ticks_before_the_open_join_the_first_bar(make_bars):
    morning = sized(("09:25:31", 8), ("09:30:02", 26), ("11:29:46", 30), ("11:30:00", 14))
    ticks = as_batch(morning + sized(("13:00:10", 16), ("14:59:56", 20), ("15:00:00", 10)))
    bars = make_bars(ticks, window="1m", sessions=SHENZHEN, outside="next")
    assert volumes(bars) == {"09:30": 34, "11:29": 44, "13:00": 16, "14:59": 30}


def test_the_last_bar_stops_at_the_close(make_bars):
    ticks = as_batch(sized(("14:00:12.458", 9), ("14:22:12.090", 15), ("14:29:58.537", 20), ("14:57:00", 29)))
    bars = make_bars(ticks, window="10m", sessions=["13:00-14:57"])
    assert volumes(bars) == {"14:00": 9, "14:20": 35, "14:50": 29}
    assert bars[-1]["end"] == ns("14:57")


@pytest.mark.parametrize(("crossing", "expected"), [("closes", [1550, 1630, 1350]), (None, [1250, 1500, 1430, 350])])
def test_volume_bars(make_bars, crossing, expected):
    sizes = [200, 800, 250, 300, 1200, 250, 180, 400, 600, 350]
    ticks = as_batch([Tick(ns("10:00") + n * SECOND, "A", 1.0, size) for n, size in enumerate(sizes)])
    assert [bar["volume"] for bar in make_bars(ticks, volume=1500, crossing=crossing)] == expected


def test_grace_waits_for_a_straggler():
    engine = BarEngine(BarSpec(window="1m", grace="5s"))
    ticks = sized(("10:00:10", 10), ("10:00:40", 20), ("10:01:02", 1), ("10:00:55", 30), ("10:01:06", 2))
    assert [volumes(as_rows(engine.push(as_batch([tick])))) for tick in ticks] == [{}, {}, {}, {}, {"10:00": 60}]


def test_updates_have_two_triggers():
    a = sized(("01:01:01.785", 10), ("01:01:12.457", 28), ("01:02:10.789", 15), ("01:02:30.021", 10))
    a += sized(("01:04:02.236", 29))
    b = sized(("01:01:02.125", 26), ("01:01:10.263", 14), ("01:02:12.005", 9), ("01:04:04.412", 32), sym="B")
    b += sized(("01:04:05.152", 23), sym="B")
    ticks = {tick.time: tick for tick in a + b}
    moments = {time + wait for time in ticks for wait in (0, 2 * SECOND - 1, 2 * SECOND)}
    engine, sent = BarEngine(BarSpec(window="1m", update_every="1s")), []
    for now in sorted(moments | set(range(ns("01:01"), ns("01:04:59"), SECOND))):
        bars = engine.push(as_batch([ticks[now]]), now) if now in ticks else engine.advance(now, now)
        sent += [(now, bar) for bar in as_rows(bars)]
    finals = [(bar["start"], bar["sym"], bar["volume"]) for _, bar in sent if bar["final"]]
    assert finals == [(ns("01:01"), "A", 38), (ns("01:01"), "B", 40), (ns("01:02"), "A", 25), (ns("01:02"), "B", 9)]
    updates = [(now, bar["sym"], bar["volume"]) for now, bar in sent if bar["start"] == ns("01:04")]
    assert updates == [(ns("01:04:04.236"), "A", 29), (ns("01:04:05.152"), "B", 32), (ns("01:04:07.152"), "B", 55)]


CLOSING = (10.19, 10.19, 10.19, 10.19, 1684800, 148)


@pytest.mark.parametrize(
    ("settings", "bar_count", "first", "last"),
    [
        ({"window": "5m"}, 49, ("09:30", 10.13, 10.21, 10.10, 10.20, 3783660, 1110), ("15:00", *CLOSING)),
        (
            {"window": "7m", "sessions": SHENZHEN},
            36,
            ("09:30", 10.13, 10.21, 10.10, 10.18, 4895560, 1511),
            ("14:59", *CLOSING),
        ),
        (
            {"window": "30m", "step": "5m", "closed": "both", "sessions": SHENZHEN},
            48,
            ("09:30", 10.13, 10.30, 10.10, 10.28, 24366158, 7534),
            ("14:55", 10.18, 10.20, 10.17, 10.19, 2354394, 423),
        ),
        ({"window": "5m", "step": "1m"}, 249, ("09:26", 10.13, 10.15, 10.10, 10.14, 586160, 150), ("15:00", *CLOSING)),
        ({"volume": 10**6}, 71, (0, 10.13, 10.16, 10.10, 10.15, 989660, 295), (70, *CLOSING[:4], 198900, 17)),
    ],
)
def test_a_real_day(samples, make_bars, settings, bar_count, first, last):
    frame = pd.read_csv(samples / "csv/shenzhen-trades.csv", dtype={"Symbol": str})
    frame["Datetime"] = pd.to_datetime(frame["Datetime"], format="%Y.%m.%dT%H:%M:%S")
    bars = make_bars(pa.table(frame), **settings)

    def figures(bar):
        label = bar.get("bar", f"{pd.Timestamp(bar['start']):%H:%M}")
        return label, *(bar[name] for name in ("open", "high", "low", "close", "volume", "trades"))

    assert (len(bars), figures(bars[0]), figures(bars[-1])) == (bar_count, first, last)
