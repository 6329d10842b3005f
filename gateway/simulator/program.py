"""The simulator as a program: one feed, one tickerplant and its sockets, until a signal stops it."""

import asyncio
import datetime as dt
import logging
import tempfile
from collections.abc import Callable, Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

from aggregations.bars.spec import check_zone
from gateway.common.signals import on_stop_signal
from gateway.errors import UsageError
from gateway.simulator.feeds import EmptyFeed, Feed, Pace, play, wait_for_subscriber
from gateway.simulator.logs import holds_messages
from gateway.simulator.replay import Replay
from gateway.simulator.server import Listen, serve
from gateway.simulator.synthetic import SCHEMAS, Market, SyntheticFeed
from gateway.simulator.tickerplant import Behaviour, Tickerplant, date_at
from gateway.sources import SourceOptions, open_sources
from gateway.sources.kdb.schemas import read_schemas

logger = logging.getLogger(__name__)

Clock = Callable[[], dt.datetime]


def zoned_clock(timezone: str, date: dt.date | None = None, day_start: dt.time | None = None) -> Clock:
    """The wall clock in a zone, moved by whole days to start on `date`."""
    zone = check_zone("--timezone", timezone)
    shift = date - date_at(dt.datetime.now(zone), day_start) if date else dt.timedelta()
    return lambda: dt.datetime.now(zone) + shift


def choose_feed(sources: Sequence[str], options: SourceOptions, market: Market, clock: Clock) -> Feed:
    if sources:
        return Replay(open_sources(sources, options), options)
    if options.columns or options.symbol or options.first_date or options.last_date:
        raise UsageError("--columns, --symbol, --from and --to describe a SOURCE; give one, or drop them")
    schemas = read_schemas(options.schema) if options.schema else SCHEMAS
    tables = list(dict.fromkeys(options.tables or schemas))
    if unknown := [table for table in tables if table not in schemas]:
        raise UsageError(f"there is no table {unknown[0]!r} to simulate; choose from {', '.join(schemas)}")
    if options.schema:
        return EmptyFeed({table: schemas[table] for table in tables}, date_at(clock(), options.day_start))
    return SyntheticFeed(market, tables, clock, options.day_start)


def run_simulator(feed: Feed, pace: Pace, behaviour: Behaviour, listen: Listen, *, wait: bool) -> None:
    with ExitStack() as stack:
        if behaviour.log_dir is None:
            folder = stack.enter_context(tempfile.TemporaryDirectory(prefix="tickgate-tplog-"))
            behaviour = replace(behaviour, log_dir=Path(folder))
        elif isinstance(feed, Replay):
            _refuse_used_logs(behaviour.log_dir, feed.dates)
        plant = stack.enter_context(closing(Tickerplant(feed.schemas, feed.first_date, behaviour)))
        with suppress(asyncio.CancelledError):
            asyncio.run(_serve_until_signal(plant, feed, pace, listen, wait))


def _refuse_used_logs(log_dir: Path, dates: Sequence[dt.date]) -> None:
    """Replaying into a day's log would double its rows, and that log may be the source itself."""
    if used := next((date for date in dates if holds_messages(log_dir, date)), None):
        raise UsageError(f"{log_dir} already holds a log of {used}; replay into an empty --log-dir")


async def _serve_until_signal(plant: Tickerplant, feed: Feed, pace: Pace, listen: Listen, wait: bool) -> None:
    task = asyncio.current_task()
    assert task is not None
    on_stop_signal(asyncio.get_running_loop(), task.cancel)
    async with serve(plant, listen) as server:
        logs = f"logs in {plant.behaviour.log_dir}" if plant.logs else "no log"
        times = f"times in {clock().tzinfo}" if (clock := plant.behaviour.clock) else "the source's times"
        logger.info(
            "listening on %s: %s on %s, %s, %s", server.address, ", ".join(plant.schemas), plant.date, times, logs
        )
        if wait:
            logger.info("waiting for a subscriber")
            await wait_for_subscriber(plant)
        logger.info("published %d rows; serving until stopped", await play(plant, feed, pace))
        await asyncio.Event().wait()
