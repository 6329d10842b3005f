"""What a tickerplant does with an update: log it and publish it, in tick.q's order or TorQ's. No sockets here."""

import datetime as dt
from collections import Counter, defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Literal, Protocol, TypeAlias

import numpy as np
import pyarrow as pa

from aggregations.zones import day_offset_ns
from gateway.kdb import types as q
from gateway.kdb.values import Atom, Dictionary, Symbol, Table, Vector, encode, frame
from gateway.simulator.columns import back_to_back, offsets_and_data
from gateway.simulator.logs import STOCK_LOG_NAME, TORQ_PROCESS, LogFile, Segments, stock_log_path, to_timestamp
from gateway.simulator.updates import Update, interleave

Flavour: TypeAlias = Literal["standard", "segmented", "chained", "pykx-chained"]
Ending: TypeAlias = Literal["date", "timestamp", "null", "bare", "silent"]
"""How subscribers hear of an end of day: by a call with that argument, by the name `endofday` alone, or not at all."""


class Client(Protocol):
    @property
    def unsent_bytes(self) -> int: ...

    def send(self, data: bytes | memoryview) -> None: ...


@dataclass(frozen=True)
class Behaviour:
    flavour: Flavour = "standard"
    log_dir: Path | None = None  # a chained tickerplant keeps no log, whatever this says
    timer_s: float | None = None  # tick.q's -t: log at once, but publish merged messages on this timer
    compress: bool = False  # treat every subscriber as if it were on another host
    clock: Callable[[], dt.datetime] | None = None  # with none, days and periods end only when told to
    day_start: dt.time | None = None  # when its day begins: from noon on, on the eve of its date
    ending: Ending = "date"
    log_name: str = STOCK_LOG_NAME  # may have folders. With {part}, the log rolls each period, counting from 0
    log_function: str = "upd"  # enterprise-components logs `jUpd`, and publishes `upd`
    log_extra: tuple[object, ...] = ()  # q values that follow the data in each logged call
    process: str = TORQ_PROCESS  # what TorQ names its logs after
    grants: frozenset[str] | None = None  # turns TorQ's access control on, and lets these through


class Tickerplant:
    def __init__(self, schemas: Mapping[str, pa.Schema], date: dt.date, behaviour: Behaviour) -> None:
        self.behaviour = behaviour
        self.date = self.first_date = date
        self.schemas = {name: Update.from_batch(name, schemas[name].empty_table()) for name in sorted(schemas)}
        self.subscriptions: dict[Client, dict[str, frozenset[str] | None]] = {}
        self.published_rows: Counter[str] = Counter()  # today, by this process
        self.logs: dict[str, LogFile] = {}
        self.segments: Segments | None = None
        self._pending: defaultdict[str, list[Update]] = defaultdict(list)
        self._open_day()

    def now(self) -> dt.datetime:
        """The clock's time of day, within the tickerplant's day."""
        clock = self.behaviour.clock
        moment = dt.datetime.combine(self.date, (clock() if clock else dt.datetime.now(dt.UTC)).time())
        return moment - (date_at(moment, self.behaviour.day_start) - self.date)

    def keep_time(self) -> None:
        """Ends the day when the next starts, and a period on the hour."""
        if clock := self.behaviour.clock:
            self.advance_to(date_at(clock(), self.behaviour.day_start))
            if (self.segments or self._rolls_stock_log) and self.now().hour != self._period_hour:
                self.end_period()

    def unsent_bytes(self) -> list[int]:
        """What waits in this process for each subscriber: q's `.z.W`."""
        return [client.unsent_bytes for client in self.subscriptions]

    def publish(self, *updates: Update) -> None:
        """Takes updates of different tables, whose messages are interleaved."""
        if self.behaviour.timer_s is not None:
            if any(self._pending[u.table][0].shape != u.shape for u in updates if u.table in self._pending):
                self.on_timer()  # rows of two shapes cannot share a message
            self.log(*updates)
            for update in updates:
                if update.num_rows:
                    self._pending[update.table].append(update)
            return
        steps = (self.log, self.send) if self.behaviour.flavour == "segmented" else (self.send, self.log)
        for step in steps:
            step(*updates)
        self._count_as_published()

    def redefine(self, update: Update) -> None:
        """Gives a table the columns of this update, as an operator might in the middle of the day."""
        if update.shape != self.schemas[update.table].shape:
            self.on_timer()
            self.schemas[update.table] = update.without_rows()

    def on_timer(self) -> None:
        """Publishes what has gathered, in one message a table."""
        for table in sorted(self._pending):
            self.send(Update.merge(self._pending.pop(table)))
        self._count_as_published()

    def log(self, *updates: Update) -> None:
        function, extra = self.behaviour.log_function, self.behaviour.log_extra
        for log in set(self.logs.values()):
            if parts := [update.log_messages(function, extra) for update in updates if self.logs[update.table] is log]:
                messages = interleave(parts)
                log.append(back_to_back(messages), len(messages))

    def send(self, *updates: Update) -> None:
        encoded: dict[object, memoryview] = {}  # subscribers that asked for the same share one encoding
        for client, filters in list(self.subscriptions.items()):
            key = frozenset(filters.items())
            if key not in encoded:
                encoded[key] = self.wire_bytes([u.select(filters[u.table]) for u in updates if u.table in filters])
            client.send(encoded[key])
        self.published_rows.update({update.table: update.num_rows for update in updates})

    def wire_bytes(self, updates: Sequence[Update]) -> memoryview:
        parts = [update.wire_messages() for update in updates if update.num_messages]
        if not parts:
            return memoryview(b"")
        messages = interleave(parts)
        if not self.behaviour.compress:
            return back_to_back(messages)
        from gateway.simulator.compression import compress_messages  # only this needs compiling

        offsets, data = offsets_and_data(messages)
        return memoryview(compress_messages(np.frombuffer(data, np.uint8), offsets))

    def end_period(self) -> None:
        """Starts new logs. TorQ says `endofperiod`; elsewhere only `.u.L` and `.u.i` show it."""
        self.on_timer()
        if self.behaviour.flavour == "segmented":
            hour = dt.datetime.combine(self.date, dt.time(self._period_hour))
            current, following = (Atom(q.TIMESTAMP, to_timestamp(hour + dt.timedelta(hours=n))) for n in (0, 1))
            self._call_subscribers([Symbol("endofperiod"), current, following, self._process_details()])
        self.close()
        self._part += 1
        self._open_logs()

    def end_day(self, *, flush: bool = True) -> None:
        """Without `flush`, as when a feed calls `.u.endofday[]`, batched rows of the ended date follow the news."""
        if flush:
            self.on_timer()
        if (call := self._end_of_day_call()) is not None:
            self._call_subscribers(call)
        self.close()
        self.date += dt.timedelta(days=1)
        self._open_day()

    def advance_to(self, date: dt.date) -> None:
        """Ends each day before `date`. Like a real one, it leaves an empty log for a day with no ticks."""
        while self.date < date:
            self.end_day()

    def close(self) -> None:
        if self.segments:
            self.segments.close_period(self.now(), self.logs)
        for log in self.logs.values():
            log.close()

    @property
    def _rolls_stock_log(self) -> bool:
        return bool(self.logs) and "{part" in self.behaviour.log_name

    def _end_of_day_call(self) -> object:
        ending, flavour = self.behaviour.ending, self.behaviour.flavour
        if ending == "silent" or flavour == "pykx-chained":
            return None
        if ending == "bare":
            return Symbol("endofday")
        arguments = {"date": date_atom(self.date), "timestamp": Atom(q.TIMESTAMP, to_timestamp(self.now()))}
        if flavour == "segmented":
            return [Symbol("endofday"), arguments.get(ending), self._process_details()]
        return [Symbol(".u.end"), arguments.get(ending)]

    def _stock_log(self, part: int) -> Path:
        assert self.behaviour.log_dir
        return stock_log_path(self.behaviour.log_dir.resolve(), self.date, self.behaviour.log_name, part)

    def _open_day(self) -> None:
        self.published_rows.clear()
        self._part = 0
        if self.behaviour.flavour == "segmented" and self.behaviour.log_dir:
            self.segments = Segments(self.behaviour.log_dir.resolve(), self.date, self.behaviour.process)
        elif self.behaviour.log_dir and "{part" in self.behaviour.log_name:
            while self._stock_log(self._part + 1).exists():  # a restart goes on with the latest
                self._part += 1
        self._open_logs()

    def _open_logs(self) -> None:
        self._period_hour = self.now().hour
        if self.segments:
            tables: dict[str, Table] = {name: schema.empty_table() for name, schema in self.schemas.items()}
            self.logs = self.segments.open_period(self.now(), tables)
        elif self.behaviour.flavour == "standard" and self.behaviour.log_dir:
            self.logs = dict.fromkeys(self.schemas, LogFile(self._stock_log(self._part)))

    def _count_as_published(self) -> None:
        for log in self.logs.values():
            log.published = log.logged

    def _call_subscribers(self, call: object) -> None:
        for client in list(self.subscriptions):
            client.send(frame(encode(call)))

    def _process_details(self) -> Dictionary:
        tables, now = Vector(q.SYMBOL, list(self.schemas)), Atom(q.TIMESTAMP, to_timestamp(self.now()))
        keys = Vector(q.SYMBOL, ["proctype", "procname", "tables", "p"])
        return Dictionary(keys, [Symbol("segmentedtickerplant"), Symbol(self.behaviour.process), tables, now])


def date_at(moment: dt.datetime, day_start: dt.time | None) -> dt.date:
    """A tickerplant's date at a local time."""
    return (moment - dt.timedelta(microseconds=day_offset_ns(day_start) // 1000)).date()


def date_atom(date: dt.date) -> Atom:
    return Atom(q.DATE, (date - dt.date(2000, 1, 1)).days)
