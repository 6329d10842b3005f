"""The simulator's sockets: kdb+'s handshake and message framing over TCP, TLS and Unix sockets."""

import asyncio
import hmac
import logging
import os
import ssl
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field
from typing import cast

from gateway.errors import TickgateError
from gateway.kdb.decode import frame_size, inflate
from gateway.kdb.values import HEADER_BYTES, RESPONSE, SYNC, MalformedError, QError, decode, encode, frame
from gateway.simulator.expressions import Signal
from gateway.simulator.requests import Requests
from gateway.simulator.tickerplant import Tickerplant

logger = logging.getLogger(__name__)

_CAPABILITY = 3  # timestamps, guids and compression, but no message over 2 GB
_MAX_LOGIN_BYTES = 4096


@dataclass(frozen=True)
class Listen:
    host: str = "127.0.0.1"
    port: int = 0  # 0: any free one
    unix: str | None = None  # a socket to listen on as well; "@name" is in Linux's abstract namespace
    tls: ssl.SSLContext | None = None
    login: str | None = field(default=None, repr=False)  # "user:password"; None lets anyone in


class Connection(asyncio.Protocol):
    def __init__(self, server: "Server") -> None:
        self._server = server
        self._requests = Requests(server.plant, self)
        self._received = bytearray()
        self._logged_in = False

    @property
    def unsent_bytes(self) -> int:
        return self.transport.get_write_buffer_size()

    def send(self, data: bytes | memoryview) -> None:
        """Never blocks: as in kdb+, what a subscriber does not read gathers in this process."""
        if not self.transport.is_closing():
            self.transport.write(data)

    def connection_made(self, transport: asyncio.BaseTransport) -> None:
        self.transport = cast(asyncio.Transport, transport)
        self._server.connections.add(self)

    def connection_lost(self, exc: Exception | None) -> None:
        self._server.connections.discard(self)
        self._server.plant.subscriptions.pop(self, None)

    def data_received(self, data: bytes) -> None:
        self._received += data
        if not self._logged_in:
            self._log_in()
        try:
            while self._logged_in and (message := self._take_message()):
                self._respond(*message)
        except MalformedError as error:
            logger.warning("closing a connection that sent a bad message: %s", error)
            self.transport.abort()

    def _log_in(self) -> None:
        greeting, whole, rest = bytes(self._received).partition(b"\0")
        if not whole and len(greeting) <= _MAX_LOGIN_BYTES:
            return
        capability = greeting[-1] if greeting and greeting[-1] < ord(" ") else 0
        credentials, expected = greeting[:-1] if capability else greeting, self._server.listen.login
        if not whole or not (expected is None or hmac.compare_digest(credentials, expected.encode())):
            self.transport.close()  # kdb+ gives no reason
            return
        self._logged_in, self._received = True, bytearray(rest)
        self.send(bytes([min(capability, _CAPABILITY)]))

    def _take_message(self) -> tuple[int, bytes] | None:
        if len(self._received) < HEADER_BYTES:
            return None
        header = bytes(self._received[:HEADER_BYTES])
        size, kind, compressed = frame_size(header), header[1], header[2]
        if len(self._received) < size:
            return None
        body = bytes(self._received[HEADER_BYTES:size])
        del self._received[:size]
        if compressed:
            body = inflate(body[4:], int.from_bytes(body[:4], "little") - HEADER_BYTES)
        return kind, body

    def _respond(self, kind: int, body: bytes) -> None:
        request, _ = decode(body)
        try:
            reply = encode(self._requests.answer(request))
        except (Signal, TypeError) as error:  # TypeError: a function, which has no form on the wire here
            reply = encode(QError(str(error).partition("\0")[0] if isinstance(error, Signal) else "type"))
            if kind != SYNC:
                logger.warning("an asynchronous call failed with the q error %r", str(error)[:100])
        if kind == SYNC:
            self.send(frame(reply, RESPONSE))


class Server:
    def __init__(self, plant: Tickerplant, listen: Listen) -> None:
        self.plant = plant
        self.listen = listen
        self.port = listen.port
        self.connections: set[Connection] = set()

    @property
    def address(self) -> str:
        host = self.listen.host
        return f"[{host}]:{self.port}" if ":" in host else f"{host}:{self.port}"


@asynccontextmanager
async def serve(plant: Tickerplant, listen: Listen) -> AsyncIterator[Server]:
    """Listens, and runs the timer. On leaving, connections are cut, as they are when q exits."""
    loop, server = asyncio.get_running_loop(), Server(plant, listen)
    listeners: list[asyncio.Server] = []
    timer = asyncio.create_task(_run_timer(plant))
    try:
        place = server.address
        try:
            listeners.append(
                await loop.create_server(lambda: Connection(server), listen.host, listen.port, ssl=listen.tls)
            )
            server.port = listeners[0].sockets[0].getsockname()[1]
            if listen.unix:
                place = listen.unix
                path = "\0" + place[1:] if place.startswith("@") else place
                listeners.append(await loop.create_unix_server(lambda: Connection(server), path))
        except OSError as error:
            reason = os.strerror(error.errno) if error.errno and error.errno > 0 else error
            raise TickgateError(f"cannot listen on {place}: {reason}; choose another address") from error
        yield server
    finally:
        timer.cancel()
        for listener in listeners:
            listener.close()
        for connection in list(server.connections):
            connection.transport.abort()
        await asyncio.sleep(0)  # the sockets close on the loop's next turn


async def _run_timer(plant: Tickerplant) -> None:
    while plant.behaviour.timer_s or plant.behaviour.clock:
        await asyncio.sleep(plant.behaviour.timer_s or 1)
        plant.on_timer()
        plant.keep_time()
