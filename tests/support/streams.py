"""A stream's rows as a consumer keeps them, held against the lake's."""

import gzip
from collections import defaultdict

import polars as pl

_VERSION = {"_revision": pl.Int64, "_deleted": pl.Boolean, "final": pl.Boolean}
_RECORDS_AT_A_TIME = 400


def latest_rows(aws, stream, table, key):
    """By the manual's rule: of each key the highest revision, unless that is a removal."""
    latest = {}
    for row in aws.read_rows(stream, table):
        id_ = tuple(row[name] for name in key)
        if id_ not in latest or row["_revision"] >= latest[id_]["_revision"]:
            latest[id_] = row
    return {id_: row for id_, row in latest.items() if not row["_deleted"]}


def sent_frames(records, schemas):
    """Those tables' rows, repeats included, in one pass. A long chaos run sends too many to parse one by one."""
    frames = defaultdict(list)
    for first in range(0, len(records), _RECORDS_AT_A_TIME):
        datas = (record["Data"] for record in records[first : first + _RECORDS_AT_A_TIME])
        text = b"\n".join((gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data).strip() for data in datas)
        lines = pl.read_lines(text).to_series()
        for table, schema in schemas.items():
            of_table = lines.filter(lines.str.contains(f'"_table":"{table}"', literal=True))
            frames[table].append(of_table.str.json_decode(pl.Struct(schema)).struct.unnest())
    return {table: pl.concat([pl.DataFrame(schema=schemas[table]), *frames[table]]) for table in schemas}


def assert_stream_has_the_lakes_rows(aws, gateway, *tables, among=None):
    records = aws.read_records(gateway.settings["kinesis"]["stream"])
    stored = {
        table: gateway.read(table).drop(pl.selectors.datetime()).with_columns(pl.col("date").cast(str))
        for table in tables
    }
    sent = sent_frames(records, {table: {**rows.schema, **_VERSION} for table, rows in stored.items()})
    for table in tables:
        _assert_same_rows(table, sent.pop(table), stored.pop(table), True if among is None else among)


def _assert_same_rows(table, versions, stored, among):
    numbered = [name for name in ("_seq", "bar") if name in stored.columns]
    key = ["date", *(["sym"] if "_seq" not in numbered else []), *(numbered or ["start_ns"])]
    places = versions.select(*key, "_revision").with_row_index().sort("_revision", maintain_order=True)
    latest = versions[places.unique(key, keep="last")["index"]]
    sent = latest.filter(~pl.col("_deleted"), "final").select(stored.columns)
    sent, stored = (rows.filter(among).sort(key) for rows in (sent, stored))
    assert len(stored), f"the lake has no rows of {table}"
    if not sent.equals(stored):
        both = pl.concat([sent, stored])
        odd = both.filter(both.is_unique()).select(key).unique().sort(key)
        first = odd.row(0, named=True)
        history = "\n".join(map(str, versions.filter(**first).to_dicts()))
        kept = stored.filter(**first).to_dicts()
        raise AssertionError(
            f"{table} differs at {odd}\nOf the first, the lake has {kept}, and these were sent:\n{history}"
        )
