"""Faults that other bar builders have shipped."""

import pytest

from aggregations import BarEngine, BarSpec, BarWarning, ohlc
from tests.support.bar_oracle import Tick, as_batch, as_rows, ns

HOUR, NEW_YORK = 3600 * 10**9, "America/New_York"


def bars_of(ticks, zone=None, **settings):
    return as_rows(ohlc(as_batch(ticks, zone), timezone=zone, **settings))


def test_a_25_hour_day_is_one_bar_from_midnight_to_midnight():
    midnight = ns("2024-11-03", NEW_YORK)
    ticks = [Tick(midnight + hour * HOUR + 1, "A", 1.0, 1) for hour in range(26)]
    first, second = bars_of(ticks, NEW_YORK, window="1d")
    assert (str(first["date"]), first["start"], first["end"]) == ("2024-11-03", midnight, midnight + 25 * HOUR)
    assert (first["trades"], str(second["date"]), second["start"]) == (25, "2024-11-04", ns("2024-11-04", NEW_YORK))


def test_a_closing_print_is_in_the_last_bar():
    ticks = [Tick(ns("15:59:30", NEW_YORK), "A", 1.0, 1), Tick(ns("16:00", NEW_YORK), "A", 2.0, 500)]
    (bar,) = bars_of(ticks, NEW_YORK, window="1m", calendar="XNYS")
    assert (bar["start"], bar["close"], bar["volume"]) == (ns("15:59", NEW_YORK), 2.0, 501)


@pytest.mark.parametrize("kind", [{"window": "1m"}, {"window": "1d"}, {"volume": 100}])
def test_the_days_last_bar_closes_with_no_later_tick(kind):
    engine = BarEngine(BarSpec(**kind, sessions="09:30-16:00"))
    assert engine.push(as_batch([Tick(ns("15:59:30"), "A", 1.0, 7)])).num_rows == 0
    assert engine.advance(ns("16:00:00.999")).num_rows == 0
    assert engine.advance(ns("16:00:01"))["volume"].to_pylist() == [7]


@pytest.mark.parametrize("kind", [{"sessions": "21:00-03:00", "window": "7m"}, {"window": "3m", "step": "1m"}])
def test_no_bar_is_written_twice_across_midnight(kind):
    engine, ticks = BarEngine(BarSpec(**kind)), [Tick(ns("23:50") + n * HOUR // 120, "A", 1.0, 1) for n in range(40)]
    bars = [bar for tick in ticks for bar in as_rows(engine.push(as_batch([tick])))] + as_rows(engine.flush())
    assert len({bar["start"] for bar in bars}) == len(bars)
    spanning = [bar for bar in bars if bar["start"] < ns("2024-01-03") < bar["end"]]
    assert {(str(bar["date"]), bar["trades"]) for bar in spanning} == {("2024-01-02", 6 if "step" in kind else 14)}


@pytest.mark.parametrize("live", [True, False])
def test_no_flat_bars_are_invented_during_an_outage(live):
    engine = BarEngine(BarSpec(window="1m", fill="previous"), live=live)
    bars = as_rows(engine.push(as_batch([Tick(ns("10:00:10"), "A", 1.0, 1)]))) + as_rows(engine.advance(ns("10:30")))
    engine.mark_gap(ns("10:02:30"), ns("10:30:30"))
    bars += as_rows(engine.push(as_batch([Tick(ns("10:32:10"), "A", 2.0, 1)]))) + as_rows(engine.flush())
    expected = [("10:00", 1), ("10:01", 0), ("10:31", 0), ("10:32", 1)]
    assert [(bar["start"], bar["trades"]) for bar in bars] == [(ns(start), trades) for start, trades in expected]


def test_tied_times_keep_their_row_order():
    (bar,) = bars_of([Tick(ns("10:00"), "A", price, 1) for price in (2.0, 9.0, 1.0, 3.0)], window="1m")
    assert (bar["open"], bar["close"]) == (2.0, 3.0)


def test_a_nan_price_reaches_no_bar():
    prices = [float("nan"), 2.0, float("nan"), 4.0, float("nan")]
    with pytest.warns(BarWarning, match="3 ticks left out with no price"):
        (bar,) = bars_of([Tick(ns("10:00"), "A", price, 1) for price in prices], window="1m")
    assert [bar[name] for name in ("open", "high", "low", "close", "vwap", "volume")] == [2, 4, 2, 4, 3, 2]


def test_zero_sizes_and_negative_and_zero_prices_count():
    ticks = [Tick(ns("10:00"), "CL", -37.5, 2), Tick(ns("10:00"), "CL", 0.0, 2), Tick(ns("10:00"), "CL", 5.0, 0)]
    with pytest.warns(BarWarning, match="1 tick kept with a price of zero"):
        (bar,) = bars_of(ticks, window="1m")
    assert [bar[name] for name in ("low", "high", "close", "vwap", "trades")] == [-37.5, 5.0, 5.0, -18.75, 3]


@pytest.mark.parametrize(
    ("size", "volume"), [(2**31 - 1, 3 * (2**31 - 1)), (2**53 + 1, 3 * 2**53 + 3), (2**62, 2**63 - 1)]
)
@pytest.mark.parametrize("step", ["3m", "1m"])
def test_volume_does_not_wrap_or_round(size, volume, step):
    ticks = [Tick(ns(time), "A", 1.0, size) for time in ("10:00", "10:01", "10:01")]
    assert max(bar["volume"] for bar in bars_of(ticks, window="3m", step=step)) == volume


def test_the_minute_in_which_the_feed_was_joined_is_partial():
    engine = BarEngine(BarSpec(window="1m"))
    engine.mark_gap(ns("00:00"), ns("10:00:55"))
    bars = engine.push(as_batch([Tick(ns(time), "A", 1.0, 1) for time in ("10:00:56", "10:01:30", "10:02:30")]))
    assert bars["partial"].to_pylist() == [True, False]


def test_a_symbol_of_digits_keeps_its_zeros():
    ticks = [Tick(ns("10:00"), sym, 1.0, 1) for sym in ("000973", "973")]
    assert [bar["sym"] for bar in bars_of(ticks, window="1m")] == ["000973", "973"]
