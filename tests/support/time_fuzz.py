"""Damaged times through the time kernel, and wild ones through the day's: `python -m tests.support.time_fuzz SEED N`.

Run it with NUMBA_BOUNDSCHECK=1. Prints how many damaged texts were still times.
"""

import datetime as dt
import random
import re
import sys
from collections import Counter
from contextlib import suppress

import numpy as np
import pyarrow as pa

from gateway.config import TableSettings
from gateway.sources import time_kernel
from gateway.tables.falls import DayError
from gateway.tables.stamp import Stamper

WHOLE = [
    *("2024-01-31T09:30:06.123456789", "2024.02.29D23:59:59.5", "20240131-09:30:06,25", "31/12/2024 9:30:06.5 PM"),
    *("2024-01-31 09:30:06.25+08:00", "2024-01-31t093006 UTC", "-0D00:00:01.000000001", "9:30", "20240131"),
    *("1706693406.123456789", "1706693406123456789", "20240131093006123"),
]
PIECES = [*"0123456789 .,:-+/DTZAPM\0\xff", "", "", "9" * 19, "UTC", ":00", ".000"]
ISO = re.compile(rb"\d{4}-\d\d-\d\dT\d\d:\d\d:\d\d(\.\d{1,9})?")


def damaged(chance, text):
    for _ in range(chance.randrange(3)):
        at = chance.randrange(len(text) + 1)
        text = text[:at] + chance.choice(PIECES) + text[at + chance.choice([0, 1, 1, 3, 40]) :]
    return text.encode("latin-1")


def parse(cells, order):
    """The text ends with the last cell, so a read past that is out of bounds."""
    offsets = np.cumsum([0, *map(len, cells)]).astype(np.int32)
    times_ns, forms = np.empty(len(cells), np.int64), np.empty(len(cells), np.uint8)
    time_kernel.parse_times(np.frombuffer(b"".join(cells), np.uint8), offsets, order, times_ns, forms)
    return list(zip(forms.tolist(), times_ns.tolist(), strict=True))


def fuzz_texts(chance, count):
    read = 0
    for _ in range(count // 2):
        whole, order = chance.choice(WHOLE), chance.randrange(3)
        cells = [damaged(chance, whole), damaged(chance, whole)]
        found = parse(cells, order)
        assert found[1:] == parse(cells[1:], order), cells  # A neighbour changes nothing.
        form, time_ns = found[1]
        read += form > time_kernel.BAD and cells[1] != whole.encode()
        if form == time_kernel.ZONELESS and ISO.fullmatch(cells[1]) and b"T24" not in cells[1]:
            assert time_ns == np.datetime64(cells[1].decode(), "ns").astype(np.int64), cells
    return read


def fuzz_days(chance, count):
    for _ in range(count):
        start = chance.choice([None, dt.time(17), dt.time(1, 30)])
        stamper = Stamper("t", "America/New_York", TableSettings(), None, Counter(), day_start=start)
        with suppress(DayError):
            for rows in (chance.randrange(40) for _ in range(4)):
                wild = [None, 2**63 - 1, -(2**63) + 1, -1, *(chance.randrange(86_400 * 10**9) for _ in range(20))]
                symbols = [chance.choice([None, *map(str, range(rows * 9))]) for _ in range(rows)]
                columns = {"time": pa.array(chance.choices(wild, k=rows), "duration[ns]")}
                batch = pa.record_batch(columns | {"sym": pa.array(symbols, pa.string())})
                assert len(stamper.stamp(batch, dt.date(2024, 11, 3), 0)) == rows


if __name__ == "__main__":
    seeded, texts = random.Random(int(sys.argv[1])), int(sys.argv[2])
    fuzz_days(seeded, texts // 1000)
    print(fuzz_texts(seeded, texts))
