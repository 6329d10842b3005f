import subprocess
import sys

import pyarrow as pa
from hypothesis import given
from hypothesis import strategies as st

from lake import join_nanoseconds, split_nanoseconds
from tests.support.lake_rows import NANOS

TIME = st.none() | st.integers(-(2**63), 2**63 - 1)


@given(st.lists(st.tuples(TIME, st.none() | st.lists(TIME, max_size=3)), max_size=12), st.integers(0, 9))
def test_split_floors_and_join_undoes_it(rows, skip):
    def floor(time):
        return time and time // 1000

    schema = pa.schema({"t": NANOS, "ts": pa.list_(NANOS)})
    batch = pa.record_batch([[row[0] for row in rows], [row[1] for row in rows]], schema)[skip:]
    stored = split_nanoseconds(batch)
    assert stored.schema.names == ["t", "t_ns", "ts", "ts_ns"]
    assert stored["t"].cast(pa.int64()).to_pylist() == [floor(time) for time, _ in rows[skip:]]
    floored = [times and [floor(time) for time in times] for _, times in rows[skip:]]
    assert stored["ts"].cast(pa.list_(pa.int64())).to_pylist() == floored
    assert join_nanoseconds(stored) == batch
    assert split_nanoseconds(pa.Table.from_batches([batch, batch])) == pa.Table.from_batches([stored, stored])


def test_records_and_errors_load_no_arrow():
    subprocess.run(
        [sys.executable, "-c", "import lake, sys; lake.Gap; assert 'pyarrow' not in sys.modules"], check=True
    )
