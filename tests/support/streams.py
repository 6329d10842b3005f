"""A stream's rows as a consumer keeps them, held against the lake's."""

import tempfile
from contextlib import contextmanager

import polars as pl

from tests.support.aws import plain

_VERSION = {"_revision": pl.Int64, "_deleted": pl.Boolean, "final": pl.Boolean}
_TICK_ID = {"date": pl.String, "_seq": pl.Int64}
_RECORDS_AT_A_TIME = 400


def latest_rows(aws, stream, table, key):
    """By the manual's rule: of each key the highest revision, unless that is a removal."""
    latest = {}
    for row in aws.read_rows(stream, table):
        id_ = tuple(row[name] for name in key)
        if id_ not in latest or row["_revision"] >= latest[id_]["_revision"]:
            latest[id_] = row
    return {id_: row for id_, row in latest.items() if not row["_deleted"]}


@contextmanager
def sent_frames(aws, stream, schemas):
    """Lazy frames of those tables' rows, repeats included. They lie on disk: a long chaos run sends over 100 M."""
    records = aws.read_records(stream)
    with tempfile.TemporaryDirectory() as folder:
        for first in range(0, len(records), _RECORDS_AT_A_TIME):
            datas = (plain(record["Data"]).strip() for record in records[first : first + _RECORDS_AT_A_TIME])
            lines = pl.read_lines(b"\n".join(datas)).to_series()
            for table, schema in schemas.items():
                of_table = lines.filter(lines.str.contains(f'"_table":"{table}"', literal=True))
                rows = of_table.str.json_decode(pl.Struct(schema)).struct.unnest()
                rows.write_parquet(f"{folder}/{table}-{first:09}.parquet", compression="lz4")
        del records
        yield {table: pl.scan_parquet(f"{folder}/{table}-*.parquet") for table in schemas}


def assert_stream_has_the_lakes_rows(aws, gateway, *tables, among=True, ticks=None):
    """Each derived table's latest rows, or those `among` them, and every id of the table `ticks`."""
    stored = {table: gateway.read(table).drop(pl.selectors.datetime()).cast({"date": str}) for table in tables}
    schemas = {table: {**rows.schema, **_VERSION} for table, rows in stored.items()}
    with sent_frames(
        aws, gateway.settings["kinesis"]["stream"], schemas | ({ticks: _TICK_ID} if ticks else {})
    ) as sent:
        for table in tables:
            rows = stored.pop(table).filter(among)
            assert len(rows), f"the lake has no rows of {table}"
            for date in {
                *rows["date"].unique(),
                *sent[table].select("date").unique().collect(engine="streaming")["date"],
            }:
                _assert_same_rows(table, sent[table].filter(date=date), rows.filter(date=date), among)
        if ticks:
            ids = gateway.read(ticks).select(*_TICK_ID).cast(_TICK_ID)
            got = sent[ticks].unique().collect(engine="streaming")
            assert ids.join(got, on=list(_TICK_ID), how="anti").is_empty(), "the stream lacks ids"


def _assert_same_rows(table, versions, stored, among):
    """Of one date."""
    numbered = [name for name in ("_seq", "bar") if name in stored.columns]
    key = [*(["sym"] if "_seq" not in numbered else []), *(numbered or ["start_ns"])]
    highest = versions.group_by(key).agg(pl.max("_revision")).collect(engine="streaming")
    latest = versions.join(highest.lazy(), on=highest.columns, how="semi", nulls_equal=True).unique()
    sent = latest.filter(~pl.col("_deleted"), "final", among).select(stored.columns).collect(engine="streaming")
    sent, stored = sent.sort(key), stored.sort(key)
    if not sent.equals(stored):
        both = pl.concat([sent, stored])
        odd = both.filter(both.is_unique()).select("date", *key).unique().sort(key)
        first = odd.row(0, named=True)
        history = "\n".join(map(str, versions.filter(**first).collect().to_dicts()))
        kept = stored.filter(**first).to_dicts()
        raise AssertionError(
            f"{table} differs at {odd}\nOf the first, the lake has {kept}, and these were sent:\n{history}"
        )
