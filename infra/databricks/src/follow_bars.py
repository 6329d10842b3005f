"""An example: follow a bar table of the lake as its bars arrive and are revised.

    def handle(bars, batch_id):
        bars.where("not _deleted").write.mode("append").saveAsTable("main.signals.bar_updates")

    follow(spark, "main.market.trade_1m", handle, "/Volumes/main/signals/checkpoints/trade_1m")

A plain stream of the table stops at the first revised bar, and with `skipChangeCommits` it never hears of it.
"""

from collections.abc import Callable

from pyspark.sql import DataFrame, SparkSession, Window
from pyspark.sql import functions as f
from pyspark.sql.streaming import StreamingQuery


def follow(
    spark: SparkSession, table: str, handle: Callable[[DataFrame, int], None], checkpoint: str
) -> StreamingQuery:
    """Calls `handle` with the whole table, and then with each batch of changes. After a failure a batch may repeat."""
    changes = spark.readStream.option("readChangeFeed", "true").table(table)
    writer = changes.writeStream.foreachBatch(lambda batch, batch_id: handle(newest_bars(batch), batch_id))
    return writer.option("checkpointLocation", checkpoint).start()


def newest_bars(changes: DataFrame) -> DataFrame:
    """One row for each bar that changed. `_deleted` marks one that is gone, as can happen after `export --replace`."""
    key = ["date", "sym", "bar" if "bar" in changes.columns else "start_ns"]
    rank = f.row_number().over(Window.partitionBy(*key).orderBy(f.desc("_commit_version")))
    newest = changes.where("_change_type != 'update_preimage'").withColumn("_rank", rank).where("_rank = 1")
    bars = newest.withColumn("_deleted", f.col("_change_type") == "delete")
    return bars.drop("_rank", "_change_type", "_commit_version", "_commit_timestamp")
