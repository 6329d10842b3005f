"""A blocking kdb+ client whose codec is PyKX's, so that it checks our messages independently."""

import socket
import struct

import pykx as kx


class QClient:
    def __init__(self, address, login="", tls=None):
        """`address` is a port on loopback, or a Unix socket's path."""
        self.socket = socket.socket(socket.AF_INET if isinstance(address, int) else socket.AF_UNIX)
        self.socket.settimeout(120)
        self.socket.connect(("127.0.0.1", address) if isinstance(address, int) else address)
        if tls:
            self.socket = tls.wrap_socket(self.socket, server_hostname="localhost")
        self._stream = self.socket.makefile("rb")
        self.socket.sendall(login.encode() + b"\3\0")
        self.accepted = self._stream.read(1) == b"\3"
        self.updates = []

    def __enter__(self):
        return self

    def __exit__(self, *_):
        self._stream.close()
        self.socket.close()

    def read_raw(self):
        """One message with its header; less if the connection closes."""
        header = self._stream.read(8)
        return header + self._stream.read(struct.unpack("<I", header[4:])[0] - 8) if len(header) == 8 else header

    def send(self, text, *arguments, sync=False):
        request = [text.encode(), *arguments] if arguments else text.encode()
        message = bytearray(kx.serialize(kx.toq(request), mode=3).copy())
        message[1] = sync
        self.socket.sendall(message)

    def __call__(self, text, *arguments):
        """The reply, as Python values. Messages that arrive ahead of it go to `updates`."""
        self.send(text, *arguments, sync=True)
        while (message := self.read_raw())[1] != 2:
            self.updates.append(kx.deserialize(message).py())
        if message[8] == 128:
            raise kx.QError(message[9:-1].decode())
        return kx.deserialize(message).py()

    def drain(self):
        """Everything published since the last call."""
        self("::")
        updates, self.updates = self.updates, []
        return updates


def deserialize_body(body):
    return kx.deserialize(struct.pack("<BxxxI", 1, len(body) + 8) + body)
