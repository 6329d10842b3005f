"""A table saved whole in one file. It is an IPC body, except that a column may be enumerated."""

from collections import Counter
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from gateway.kdb import kernels, types, values
from gateway.kdb.decode import decode_table
from gateway.kdb.hdb.columns import ENUM_TYPES, Column, find_domain, held, is_table, read_serialised
from gateway.kdb.hdb.file import HdbFile
from gateway.kdb.hdb.symbols import load_domain
from gateway.kdb.values import MalformedError

_TABLE_HEAD_BYTES = 3  # its type, its attribute, and the type of the dictionary in it


def flat_columns(path: Path, roots: Sequence[Path]) -> dict[str, Column]:
    body, domains = _with_plain_indexes(read_serialised(HdbFile(path)))
    columns = serialised_columns(body)
    for name, domain in zip(list(columns), domains, strict=False):
        if domain is not None and not is_table(target := find_domain(path, domain, roots)):
            counts: Counter[str] = Counter()
            indexes = columns[name].read(0, columns[name].rows, counts).fill_null(np.iinfo(np.int32).min)
            columns[name] = held(load_domain(target).lookup(indexes.to_numpy(), path, counts), counts)
    return columns


def serialised_columns(body: bytes) -> dict[str, Column]:
    counts: Counter[str] = Counter()
    batch = decode_table(body, counts)
    names = enumerate(batch.schema.names)
    return {name: held(batch.column(index), Counter() if index else counts) for index, name in names}


def _with_plain_indexes(body: bytes) -> tuple[bytes, list[bytes | None]]:
    """The table with each enumerated column as the ints that it holds, and each column's sym file if it has one."""
    buffer = np.frombuffer(bytearray(body), np.uint8)
    is_keyed = body[0] != types.TABLE
    at, copied_to = int(is_keyed), 0
    pieces: list[bytes] = []
    domains: list[bytes | None] = []
    for _ in range(1 + is_keyed):
        names, at = values.decode(body, at + _TABLE_HEAD_BYTES)
        at += values.LIST_HEADER_BYTES
        for _ in values.items(names):
            domain = None
            if at < len(body) and body[at] in ENUM_TYPES and (name_end := body.find(b"\0", at)) > 0:
                domain = body[at + 1 : name_end]
                pieces.append(buffer[copied_to:at].tobytes())
                at = copied_to = name_end
                buffer[at] = types.INT  # what follows the name is laid out as a vector of ints is
            domains.append(domain)
            if (at := kernels.skip(buffer, at, len(buffer))) < 0:
                raise MalformedError("a column runs past the end")
    if pieces and at != len(body):
        raise MalformedError("its enumerated columns do not add up to its size")
    return b"".join([*pieces, buffer[copied_to:].tobytes()]), domains
