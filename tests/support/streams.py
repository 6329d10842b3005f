"""A stream's derived rows as a consumer keeps them, held against the lake's."""

import gzip
import json

import polars as pl


def sent_rows(aws, stream, table):
    mark = f'"_table":"{table}"'.encode()
    for record in aws.read_records(stream):
        data = gzip.decompress(record["Data"]) if record["Data"].startswith(b"\x1f\x8b") else record["Data"]
        yield from (json.loads(line) for line in data.splitlines() if mark in line)


def latest_rows(aws, stream, table, key):
    """By the manual's rule: of each key the highest revision, unless that is a removal."""
    latest = {}
    for row in sent_rows(aws, stream, table):
        id_ = tuple(row[name] for name in key)
        if id_ not in latest or row["_revision"] >= latest[id_]["_revision"]:
            latest[id_] = row
    return {id_: row for id_, row in latest.items() if not row["_deleted"]}


def assert_stream_has_the_lakes_rows(aws, gateway, table, among=None):
    stored = gateway.read(table).drop(pl.selectors.datetime()).with_columns(pl.col("date").cast(str))
    numbered = [name for name in ("_seq", "bar") if name in stored.columns]
    key = ["date", *(["sym"] if "_seq" not in numbered else []), *(numbered or ["start_ns"])]
    stream = gateway.settings["kinesis"]["stream"]
    sent = latest_rows(aws, stream, table, key).values()
    sent = pl.DataFrame([{name: row[name] for name in stored.columns} for row in sent if row["final"]], stored.schema)
    sent, stored = (rows.filter(True if among is None else among).sort(key) for rows in (sent, stored))
    assert len(stored), f"the lake has no rows of {table}"
    if not sent.equals(stored):
        both = pl.concat([sent, stored])
        odd = both.filter(both.is_unique()).select(key).unique().sort(key)
        first = odd.row(0, named=True)
        history = "\n".join(str(row) for row in sent_rows(aws, stream, table) if first.items() <= row.items())
        kept = stored.filter(**first).to_dicts()
        raise AssertionError(
            f"{table} differs at {odd}\nOf the first, the lake has {kept}, and these were sent:\n{history}"
        )
