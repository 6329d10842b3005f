import json
import tomllib

import pytest

from lake import Gap, Lake
from tests.support.command_line import say
from tests.support.exports import MONDAY, TUESDAY, WEDNESDAY, write_log
from tests.support.tickerplant import RunningTickerplant, trades


@pytest.fixture
def plant(tmp_path):
    with RunningTickerplant(tmp_path / "tplog") as running:
        yield running


def test_a_lake_in_a_bucket_is_listed_from_its_logs(bucket_site, proxy):
    for date in MONDAY, WEDNESDAY:
        bucket_site.export("--date", date, "--bars", "1m")
    proxy.calls.clear()
    found = json.loads(say("inspect", bucket_site.lake, "--json"))
    assert [(table["name"], table["rows"]) for table in found["tables"]] == [("trade", 200), ("trade_1m", 12)]
    assert [day["state"] for day in found["tables"][0]["dates"]] == ["sealed", "missing", "sealed"]
    assert proxy.calls and not [call for call in proxy.calls if "/date=" in call.resource]


def test_a_lake_for_people(site):
    site.export()
    Lake(site.lake).add_gaps([Gap(MONDAY, "trade", "all", 0, 1, "no log")])
    said = say("inspect", site.lake)
    assert "trade: ticks, 300 rows" in said and "gapped: 2024-01-08" in said and "UTC: no log" in said
    assert "trade: ticks, 100 rows" in say("inspect", site.lake, "--date", TUESDAY)


def test_a_source_says_what_it_needs(site):
    said = say("inspect", site.hdb)
    assert "300 rows, 3 dates from 2024-01-08 to 2024-01-10" in said and "sym (symbol)" in said and "--timezone" in said
    log = write_log(site.folder / "logs", MONDAY, trades(0, 7))
    (table,) = json.loads(say("inspect", log, "--json"))["tables"]
    assert table["dates"] == [{"date": str(MONDAY), "rows": 7}] and "--columns" in table["problem"]
    assert "does not exist" in say("inspect", "nowhere", code=2)


def test_a_tickerplant_is_shown_and_gets_settings_that_check(site, plant):
    found = json.loads(say("inspect", "--feed", plant.address, "--json"))
    assert found["tables"]["trade"]["roles"]["price"] == "price" and found["logs"] == [str(plant.log_path())]
    init = "init", "--feed", plant.address, "--lake", 'la"ke'
    assert "--timezone" in say(*init, code=2) and not (site.folder / "tickgate.toml").exists()
    assert "Next: tickgate run" in say(*init, "--timezone", "UTC")
    text = (site.folder / "tickgate.toml").read_text()
    assert tomllib.loads(text)["bars"] == {"trade_1m": {"table": "trade", "window": "1m"}}
    assert "is there already" in say(*init, "--timezone", "UTC", code=2)
    assert "trade_5m" in say("check", "--bars", "5m")

    suggestions = [
        line[2:] for line in text.splitlines() if line.startswith("# [") or (" = " in line[:24] and line[0] == "#")
    ]
    assert len(suggestions) > 10
    for line in suggestions:
        text = text.replace(f"# {line}\n", f"{line}\n")
    (site.folder / "all.toml").write_text(text.replace('\ntable = "trade"', '\ntable = "venue_trade"'))
    say("check", "all.toml", "--offline")


def test_settings_that_would_not_run_say_so(site, plant):
    init = "init", "--feed", plant.address, "--lake", "lake", "--timezone", "UTC", "--log-dir", "nowhere"
    assert "will not run yet" in say(*init, code=78)
    say(*init, "--allow-gaps", "--config", "gaps.toml")


def test_a_source_gets_settings_that_export_it(site):
    (site.folder / "t.csv").write_text('when,sym,"pr\nice",paid,size\n2024-01-08 09:30:00,A,x,1.5,100\n')
    for source, flags in (site.hdb, ()), ("t.csv", ("--time", "when", "--price", "paid")):
        name = f"of_{len(flags)}"
        said = say("init", source, *flags, "--timezone", "UTC", "--lake", name, "--config", f"{name}.toml")
        say(*said.partition("Next: tickgate ")[2].split())
        assert Lake(site.folder / name).table_names() == ["trade", "trade_1m"]


def test_an_at_sign_in_a_lakes_place_is_no_login(site):
    site.lake = site.folder / "ann@example.com" / "lake"
    site.export()
    assert json.loads(say("inspect", site.lake, "--json"))["kind"] == "lake"
