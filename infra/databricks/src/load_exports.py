"""Loads what `tickgate export --format parquet` writes into Delta tables: load_exports.py FOLDER CATALOG SCHEMA.

Each file is a whole date of one table, and replaces that date in one commit. So a run can be repeated or killed, and a
file that was exported again doubles nothing, as it would with Auto Loader or COPY INTO.
"""

import datetime as dt
import re
import sys
from typing import NamedTuple

from pyspark.errors import PySparkException
from pyspark.sql import DataFrame, SparkSession
from pyspark.sql import functions as f

LOADED = "tickgate_loaded_files"
_EXPORTED = re.compile(r"/([A-Za-z][\w.]*)/(\d{4}-\d\d-\d\d)\.parquet$")


class Export(NamedTuple):
    table: str
    date: dt.date
    modified_us: int
    size_bytes: int


def find_exports(spark: SparkSession, folder: str) -> set[Export]:
    """Lists the files, and reads none."""
    files = spark.read.format("binaryFile").load(f"{folder.rstrip('/')}/[A-Za-z]*/*.parquet")
    return {
        Export(named[1], dt.date.fromisoformat(named[2]), modified_us, size_bytes)
        for path, modified_us, size_bytes in files.select("path", f.unix_micros("modificationTime"), "length").collect()
        if (named := _EXPORTED.search(path))
    }


def load(spark: SparkSession, folder: str, exports: set[Export], *namespace: str) -> list[Export]:
    """Loads those that are new or have changed, newest first, and gives them. One that fails stops no other."""
    ledger, loaded, failures = _qualified(*namespace, LOADED), [], []
    known = {Export(*row) for row in spark.table(ledger).collect()} if spark.catalog.tableExists(ledger) else set()
    for export in sorted(exports - known, reverse=True):
        path = f"{folder.rstrip('/')}/{export.table}/{export.date}.parquet"
        try:
            _replace_date(spark, path, _qualified(*namespace, export.table.replace(".", "_")), export.date)
        except (PySparkException, ValueError) as error:
            failures.append(f"{path}: {str(error).partition(chr(10))[0]}")
            continue
        entry = spark.createDataFrame([tuple(export)], "table string, date date, modified_us long, size_bytes long")
        entry.write.format("delta").mode("append").saveAsTable(ledger)
        loaded.append(export)
    if failures:
        raise RuntimeError("\n".join([f"{len(loaded):,} files were loaded, and these were not:", *failures]))
    return loaded


def _replace_date(spark: SparkSession, path: str, table: str, date: dt.date) -> None:
    rows = spark.read.parquet(path)
    if not spark.catalog.tableExists(table):
        rows.writeTo(table).using("delta").partitionedBy(f.col("date")).create()
        return
    stored = spark.table(table)
    rows = fitted(rows, stored)
    if len(rows.columns) > len(stored.columns):
        rows.limit(0).write.format("delta").mode("append").option("mergeSchema", "true").saveAsTable(table)
    rows.writeTo(table).overwrite(f.expr(f"date = date'{date}'"))


def fitted(rows: DataFrame, stored: DataFrame) -> DataFrame:
    """The rows with the stored table's columns and types, and then any columns of their own."""
    rows = stored.limit(0).unionByName(rows, allowMissingColumns=True)
    for (name, held), (_, needed) in zip(stored.dtypes, rows.dtypes, strict=False):
        if held != needed:  # Writing would cast it, and turn a size of 0.5 into 0.
            raise ValueError(f"{name} needs the type {needed}, and the table's is {held}: change the table's")
    return rows


def _qualified(*names: str) -> str:
    return ".".join("`" + name.replace("`", "``") + "`" for name in names)


def main(folder: str, catalog: str, schema: str) -> None:
    spark = SparkSession.builder.getOrCreate()
    print(f"{len(load(spark, folder, find_exports(spark, folder), catalog, schema)):,} files were loaded")


if __name__ == "__main__":
    main(*sys.argv[1:])
