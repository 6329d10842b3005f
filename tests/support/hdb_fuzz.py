"""Damages the HDBs in a folder, a file at a time, and reads them: `python -m tests.support.hdb_fuzz FOLDER ROUNDS`.

It is its own process, so that a crash fails one test, and the peak of memory is its own.
"""

import json
import random
import sys
import tracemalloc
from collections import Counter
from pathlib import Path

import numba
import pyarrow as pa

from gateway.errors import TickgateError
from gateway.kdb.hdb import kernels
from gateway.kdb.hdb.tables import find_tables

EXTREMES = [0, 1, 255, 2**20, 2**28, 2**31 - 1, 2**32, 2**56 - 1, 2**63 - 1, 2**63, 2**64 - 1]


def damage(content, chance):
    # Headers, the start of the data and trailers decide the most.
    near = chance.choice([0, 0, 4080, 4096, len(content) - 64, chance.randrange(len(content) + 1)])
    at = min(max(near, 0) + chance.randrange(chance.choice([16, 64])), max(len(content) - 1, 0))
    match chance.randrange(5):
        case 0:
            return content[:at]
        case 1:
            return content[:at] + chance.randbytes(chance.randrange(1, 9)) + content[at:]
        case 2:
            at -= (len(content) - at) % 8 * (at > 8) if chance.randrange(2) else at % 8
            return content[:at] + chance.choice(EXTREMES).to_bytes(8, "little") + content[at + 8 :]
    return content[:at] + chance.randbytes(1) + content[at + 1 :]


def read_all(root):
    for partitions in find_tables(root).values():
        opened = partitions[0].open()
        for first in range(0, opened.rows, 64):
            opened.fetch(range(first, min(first + 64, opened.rows)), opened.names)(Counter()).validate(full=True)


def main(folder, rounds):
    for name in ("compact", "locate_vectors", "gather"):
        setattr(kernels, name, numba.njit(boundscheck=True)(getattr(kernels, name).py_func))
    roots = sorted(folder.iterdir())
    for root in roots:
        read_all(root)
    chance, outcome = random.Random(0), Counter()
    tracemalloc.start()
    for _ in range(rounds):
        root = chance.choice(roots)
        path = chance.choice(sorted(path for path in root.rglob("*") if path.is_file()))
        whole = path.read_bytes()
        path.write_bytes(damage(whole, chance))
        try:
            read_all(root)
            outcome["read"] += 1
        except TickgateError:
            outcome["refused"] += 1
        path.write_bytes(whole)
    outcome["peak_bytes"] = tracemalloc.get_traced_memory()[1] + pa.default_memory_pool().max_memory()
    print(json.dumps(outcome))


if __name__ == "__main__":
    main(Path(sys.argv[1]), int(sys.argv[2]))
