import datetime as dt

import pyarrow as pa
import pytest

from tests.support.hdb_writer import HdbWriter
from tests.support.tickerplant import trades


@pytest.fixture(scope="package")
def hdb(tmp_path_factory):
    """Three dates of 500 trades, sorted by symbol. The last has a column that the others lack."""
    writer = HdbWriter(tmp_path_factory.mktemp("hdb"))
    for day in range(3):
        rows = pa.table(trades(500 * day, 500))
        rows = rows.take(rows["sym"].cast(pa.string()).combine_chunks().to_numpy(False).argsort(kind="stable"))
        if day == 2:
            rows = rows.append_column("venue", pa.repeat("N", 500))
        writer.write(f"{dt.date(2024, 1, 29 + day):%Y.%m.%d}", "trade", rows)
    return writer.root
