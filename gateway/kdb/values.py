"""Any q value to and from its IPC body, in plain Python. For control messages and odd values, not for ticks."""

import json
import struct
from collections import Counter
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
import pyarrow as pa

from gateway.errors import TickgateError
from gateway.kdb import types
from gateway.kdb.limits import MAX_NESTING

ASYNC, SYNC, RESPONSE = 0, 1, 2
HEADER_BYTES = 8  # of an IPC message
LIST_HEADER_BYTES = 6  # a type, an attribute and a count
_LAMBDA, _LAST_PRIMITIVE, _LAST_COMPOSITION, _LAST_ADVERB = 100, 103, 105, 111


class MalformedError(TickgateError):
    """Bytes that are no q value."""


class Symbol(str):
    """A q symbol. A plain `str` is a q string."""

    __slots__ = ()


@dataclass(frozen=True)
class Atom:
    """`value` is as stored: a date is days from 2000, a char is its code, a guid is 16 bytes."""

    qtype: int
    value: Any


@dataclass(frozen=True, eq=False)
class Vector:
    """`items` is a NumPy array as stored, or for symbols a list of str."""

    qtype: int
    items: Any

    def __len__(self) -> int:
        return len(self.items)


@dataclass(frozen=True)
class Dictionary:
    keys: Any
    values: Any


@dataclass(frozen=True)
class Table:
    names: Sequence[str]
    columns: Sequence[Any]


@dataclass(frozen=True)
class QError:
    text: str


@dataclass(frozen=True)
class Function:
    """Code, which we never run. It is sent as a lambda of the root context."""

    text: str


def decode(buffer: bytes, offset: int = 0) -> tuple[Any, int]:
    """The value at `offset`, and where it ends."""
    reader = _Reader(bytes(buffer), offset)
    return reader.value(0), reader.offset


def encode(value: Any) -> bytes:
    match value:
        case None:
            return bytes([types.GENERIC_NULL, 0])
        case bool():
            return encode(Atom(types.BOOLEAN, value))
        case int():
            return encode(Atom(types.LONG, value))
        case float():
            return encode(Atom(types.FLOAT, value))
        case Symbol():
            return struct.pack("b", -types.SYMBOL) + _terminated(value)
        case str():
            return _counted(types.CHAR, len(_bytes(value))) + _bytes(value)
        case Atom(qtype, stored):
            return struct.pack("b", -qtype) + np.array(stored, types.DTYPES[qtype]).tobytes()
        case Vector(types.SYMBOL, names):
            return _counted(types.SYMBOL, len(names)) + b"".join(map(_terminated, names))
        case Vector(qtype, stored):
            return _counted(qtype, len(stored)) + np.asarray(stored, types.DTYPES[qtype]).tobytes()
        case list() | tuple():
            return _counted(types.LIST, len(value)) + b"".join(map(encode, value))
        case Dictionary(keys, values):
            return bytes([types.DICTIONARY]) + encode(keys) + encode(values)
        case Table(names, columns):
            return bytes([types.TABLE, 0]) + encode(Dictionary(Vector(types.SYMBOL, names), list(columns)))
        case Function(text):
            return bytes([_LAMBDA]) + _terminated("") + encode(text)
        case QError(text):
            return struct.pack("b", types.ERROR) + _terminated(text)
    raise TypeError(f"{type(value).__name__} has no q form")


def frame(body: bytes, kind: int = ASYNC) -> bytes:
    """A whole IPC message."""
    return struct.pack("<BBxxI", 1, kind, HEADER_BYTES + len(body)) + body


def items(value: Any) -> list[Any]:
    """The items of any list. q turns a list of like atoms into a vector, so callers cannot know which they have."""
    match value:
        case Vector(types.SYMBOL, names):
            return [Symbol(name) for name in names]
        case Vector(qtype, stored):
            return [Atom(qtype, item) for item in stored.tolist()]
        case list():
            return value
    return [value]


def to_text(value: Any) -> str:
    """Text as it is, and anything else as JSON."""
    plain = to_plain(value)
    return plain if isinstance(plain, str) else json.dumps(plain, ensure_ascii=False, separators=(",", ":"))


def to_plain(value: Any) -> Any:
    """The value as JSON's types. Dates and timestamps become ISO 8601, and timespans nanoseconds."""
    match value:
        case str():
            return _bytes(value).decode(errors="backslashreplace")
        case Atom(qtype, stored):
            return to_plain(Vector(qtype, np.array([stored], types.DTYPES[qtype])))[0]
        case Vector(qtype, stored) if qtype != types.SYMBOL:
            array = types.to_arrow(qtype, stored, Counter())
            if pa.types.is_temporal(array.type):
                array = array.cast(pa.int64() if pa.types.is_duration(array.type) else pa.string())
            return array.to_pylist()
        case Vector() | list():
            return [to_plain(item) for item in items(value)]
        case Dictionary(Vector(types.SYMBOL, names), Vector() | list() as values) if len(names) == len(values):
            return dict(zip(map(to_plain, names), to_plain(values), strict=True))
        case Dictionary(keys, values):
            return {"keys": to_plain(keys), "values": to_plain(values)}
        case Table(names, columns):
            return dict(zip(map(to_plain, names), map(to_plain, columns), strict=True))
        case QError(text) | Function(text):
            return to_plain(text)
    return None


def _bytes(text: str) -> bytes:
    return text.encode(errors="surrogateescape")


def _terminated(text: str) -> bytes:
    if "\0" in text:
        raise ValueError(f"a q symbol cannot hold NUL: {text!r}")
    return _bytes(text) + b"\0"


def _counted(qtype: int, count: int) -> bytes:
    return struct.pack("<bxI", qtype, count)


class _Reader:
    def __init__(self, buffer: bytes, offset: int) -> None:
        self._buffer = buffer
        self.offset = offset

    def value(self, depth: int) -> Any:
        if depth > MAX_NESTING:
            raise MalformedError(f"a value is nested more than {MAX_NESTING} deep")
        (qtype,) = struct.unpack("b", self._take(1))
        if qtype == -types.SYMBOL:
            return Symbol(self._symbol())
        if qtype == types.ERROR:
            return QError(self._symbol())
        if -qtype in types.DTYPES:
            return Atom(-qtype, self._stored(-qtype, 1)[0].item())
        if qtype in (types.LIST, types.SYMBOL) or qtype in types.DTYPES:
            return self._list(qtype, depth)
        if qtype in (types.DICTIONARY, types.SORTED_DICTIONARY):
            return Dictionary(self.value(depth + 1), self.value(depth + 1))
        if qtype == types.TABLE:
            self._take(1)
            match self.value(depth + 1):
                case Dictionary(Vector(types.SYMBOL, names), list() as columns) if len(names) == len(columns):
                    return Table(names, columns)
            raise MalformedError("a table's names do not match its columns")
        return self._function(qtype, depth)

    def _list(self, qtype: int, depth: int) -> Any:
        (count,) = struct.unpack("<xI", self._take(5))
        if qtype == types.LIST:
            return [self.value(depth + 1) for _ in range(count)]
        if qtype == types.SYMBOL:
            return Vector(qtype, [self._symbol() for _ in range(count)])
        if qtype == types.CHAR:
            return self._take(count).decode(errors="surrogateescape")
        return Vector(qtype, self._stored(qtype, count))

    def _function(self, qtype: int, depth: int) -> Function | None:
        if not _LAMBDA <= qtype <= _LAST_ADVERB:
            raise MalformedError(f"unknown q type {qtype} at byte {self.offset - 1}")
        if qtype == _LAMBDA:
            self._symbol()
            return Function(to_text(self.value(depth + 1)))
        if qtype <= _LAST_PRIMITIVE:
            code = self._take(1)[0]
            return None if (qtype, code) == (types.GENERIC_NULL, 0) else Function(f"primitive {qtype}/{code}")
        count = struct.unpack("<I", self._take(4))[0] if qtype <= _LAST_COMPOSITION else 1
        return Function(" ".join(to_text(self.value(depth + 1)) for _ in range(count)))

    def _stored(self, qtype: int, count: int) -> Any:
        dtype = types.DTYPES[qtype]
        return np.frombuffer(self._take(count * dtype.itemsize), dtype)

    def _symbol(self) -> str:
        end = self._buffer.find(b"\0", self.offset)
        if end < 0:
            raise MalformedError(f"the symbol at byte {self.offset} has no end")
        return self._take(end + 1 - self.offset)[:-1].decode(errors="surrogateescape")

    def _take(self, count: int) -> bytes:
        start, self.offset = self.offset, self.offset + count
        if self.offset > len(self._buffer):
            raise MalformedError(f"the value at byte {start} runs past the end")
        return self._buffer[start : self.offset]
