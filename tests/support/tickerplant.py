"""The simulator on a thread of its own, for synchronous tests, with the faults that real tickerplants have.

    with RunningTickerplant(tmp_path / "tplog", timer_s=0.01) as plant:
        plant.publish("trade", trades(0, 100), rows_per_message=1)
        plant.end_of_day()

Every call returns once the tickerplant has done it.
"""

import asyncio
import datetime as dt
import threading
import time
from contextlib import AsyncExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pyarrow as pa

from gateway.kdb.values import decode, encode, frame
from gateway.simulator.columns import back_to_back
from gateway.simulator.logs import EMPTY_LOG
from gateway.simulator.server import Listen, serve
from gateway.simulator.synthetic import SCHEMAS
from gateway.simulator.tickerplant import Behaviour, Tickerplant
from gateway.simulator.updates import Update

DATE = dt.date(2024, 1, 29)
MANUAL_TIMER_S = 1e9  # batching, where only `fire_timer` publishes
OPEN_NS = (9 * 60 + 30) * 60 * 10**9


def trades(first, count, *, symbols=("AAA", "BBB", "CCC"), start_ns=OPEN_NS, step_ns=10**9 + 1):
    """Rows `first` onward of an endless trade table. Row n has size n + 1, so a lost or doubled row shows."""
    n = np.arange(first, first + count)
    sym = pa.DictionaryArray.from_arrays((n % len(symbols)).astype(np.int32), list(symbols))
    columns = [pa.array(start_ns + n * step_ns, pa.duration("ns")), sym, 100 + n * 7 % 13 / 4, n + 1]
    return pa.record_batch(columns, schema=SCHEMAS["trade"])


def upto(count):
    """The sizes of the first `count` trades."""
    return list(range(1, count + 1))


def wait_until(condition, what="the condition", timeout_s=120):
    deadline = time.monotonic() + timeout_s
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting for {what}"
        time.sleep(0.02)
    return result


class RunningTickerplant:
    """`schemas` maps tables to Arrow schemas (default: trade and quote). `flavour` is standard, segmented or chained;
    segmented with no `log_dir` is TorQ's chained tickerplant. `listen` takes Listen's fields: port, unix, tls, login.
    """

    def __init__(self, log_dir, schemas=None, *, date=DATE, flavour="standard", timer_s=None, compress=False, **listen):
        self.log_dir = log_dir
        self._schemas = dict(schemas or SCHEMAS)
        self._behaviour = Behaviour(flavour, log_dir, timer_s, compress)
        self._listen = Listen(**listen)
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, name="tickerplant", daemon=True)
        self._thread.start()
        self._awake = threading.Event()
        self._serving = None
        self.start(date)

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self.close()

    @property
    def port(self):
        return self.server.port

    @property
    def address(self):
        return self.server.address

    @property
    def date(self):
        return self.plant.date

    def log_path(self, table=None):
        """The log now being written. Only a segmented tickerplant needs the table."""
        return self.plant.logs[table or next(iter(self.plant.logs))].path

    def call(self, function, *arguments):
        """Runs a function between two of the tickerplant's messages."""

        async def call():
            return function(*arguments)

        return self._run(call())

    # Its ordinary work

    def publish(self, table, batch, rows_per_message=None):
        """By default one message. One row a message is logged as atoms. New columns redefine the table."""
        self.publish_interleaved({table: batch}, rows_per_message)

    def publish_interleaved(self, batches, rows_per_message=None):
        updates = [Update.from_batch(table, batch, rows_per_message) for table, batch in batches.items()]
        self._schemas |= {table: batch.schema for table, batch in batches.items()}

        def publish():
            for update in updates:
                self.plant.redefine(update)
            self.plant.publish(*updates)

        self.call(publish)

    def fire_timer(self):
        self.call(self.plant.on_timer)

    def end_of_day(self):
        self.call(self.plant.end_day)

    def end_of_period(self):
        self.call(self.plant.end_period)

    def unsent_bytes(self):
        """One figure for each subscriber."""
        return self.call(self.plant.unsent_bytes)

    def subscribers(self):
        return len(self.unsent_bytes())

    def wait_for_subscribers(self, count=1, timeout_s=120):
        wait_until(lambda: self.subscribers() >= count, f"{count} subscriber(s)", timeout_s)

    def wait_until_sent(self, timeout_s=120):
        wait_until(lambda: not any(self.unsent_bytes()), "subscribers to read everything", timeout_s)

    def close(self):
        if not self._loop.is_closed():
            self.crash()
            self._loop.call_soon_threadsafe(self._loop.stop)
            self._thread.join()
            self._loop.close()

    # Faults

    def crash(self):
        """As `kill -9`: unsent and unpublished data is lost, and `stpmeta` is left as it was."""
        self.resume()
        if self._serving:
            self._run(self._serving.aclose())
            self._serving = None
            for log in self.plant.logs.values():
                log.close()

    def start(self, date=None):
        """After a crash: the same port and logs, on the same date unless given another. A torn log is refused."""

        async def start():
            self.plant = Tickerplant(self._schemas, date or self.date, self._behaviour)
            serving = AsyncExitStack()
            self.server = await serving.enter_async_context(serve(self.plant, self._listen))
            self._serving, self._listen = serving, replace(self._listen, port=self.server.port)

        self._run(start())

    def restart(self, date=None):
        self.crash()
        self.start(date)

    def disconnect(self):
        """Cuts every connection, and carries on."""
        self.call(self._close_connections, "abort")

    def hang(self):
        """Stops dead, with its sockets open, until `resume`. Until then, call nothing else but `crash`."""
        self._awake.clear()
        hung = threading.Event()
        self._loop.call_soon_threadsafe(lambda: (hung.set(), self._awake.wait()))
        hung.wait()

    def resume(self):
        self._awake.set()

    @contextmanager
    def hung(self):
        self.hang()
        try:
            yield
        finally:
            self.resume()

    def cut_mid_message(self, table, batch, fraction=0.5):
        """Logs the batch as one message, but closes each subscriber's socket part of the way through sending it."""
        update = Update.from_batch(table, batch)
        message = back_to_back(update.wire_messages())

        def cut():
            self.plant.on_timer()
            self.plant.log(update)
            self.plant.on_timer()
            self._send(message[: max(1, int(len(message) * fraction))])
            self._close_connections("close")

        self.call(cut)

    def publish_without_logging(self, table, batch, rows_per_message=None):
        """What subscribers see if tick.q dies between publishing and logging. Follow it with `restart`."""
        self.call(self.plant.send, Update.from_batch(table, batch, rows_per_message))

    def log_without_publishing(self, table, batch, rows_per_message=None):
        """What TorQ, or a batching tick.q, leaves if it dies before publishing. Follow it with `restart`."""
        self.call(self.plant.log, Update.from_batch(table, batch, rows_per_message))

    def truncate_log(self, drop_messages, table=None):
        """Crashes, loses the last messages of the current log, and restarts. It reads a small log only."""
        self.crash()
        path = self.log_path(table)
        data, ends = path.read_bytes(), [len(EMPTY_LOG)]
        while ends[-1] < len(data):
            ends.append(decode(data, ends[-1])[1])
        self._restart_with_log_of(ends[max(0, len(ends) - 1 - drop_messages)], path)

    def log_size(self, table=None):
        return self.call(lambda: self.log_path(table).stat().st_size)

    def truncate_log_to(self, size, table=None):
        """The same for a log of any size, back to an earlier `log_size()`."""
        self.crash()
        self._restart_with_log_of(size, self.log_path(table))

    def send_raw(self, message):
        """Sends subscribers a q value as an asynchronous message, or bytes exactly as they are."""
        self.call(self._send, message if isinstance(message, bytes) else frame(encode(message)))

    def log_raw(self, message, table=None):
        """Logs and counts one message: a q value, or bytes exactly as they are."""

        def log():
            self.plant.logs[table or next(iter(self.plant.logs))].append(
                message if isinstance(message, bytes) else encode(message), 1
            )
            self.plant.on_timer()

        self.call(log)

    def publish_raw(self, message, logged=None, table=None):
        """Sends a q value and logs it, or `logged` in its place, with no subscription falling in between."""

        def publish():
            self.plant.on_timer()
            self._send(frame(encode(message)))
            if self.plant.logs:
                self.plant.logs[table or next(iter(self.plant.logs))].append(encode(logged or message), 1)
            self.plant.on_timer()

        self.call(publish)

    def _restart_with_log_of(self, size, path):
        with path.open("r+b") as log:
            log.truncate(size)
        self.start()

    def _send(self, data):
        for client in self.plant.subscriptions:
            client.send(data)

    def _close_connections(self, how):
        for connection in list(self.server.connections):
            getattr(connection.transport, how)()
        self.plant.subscriptions.clear()

    def _run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
