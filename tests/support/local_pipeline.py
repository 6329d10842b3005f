"""A pipeline's definitions for `spark-pipelines`: those of infra/databricks, with what only Databricks has filled in.

That is its `kinesis` source, here a reader of a mock's stream, and AUTO CDC, which needs Delta tables to merge into.
"""

import json
import runpy
import sys
from pathlib import Path

from pyspark import pipelines
from pyspark.sql import SparkSession
from pyspark.sql.datasource import DataSource, SimpleDataSourceStreamReader

spark = SparkSession.active()
SOURCES = Path(spark.conf.get("test.sources"))
AWS_URL = spark.conf.get("test.aws_url")
FIELDS = ("PartitionKey", "Data", "Stream", "ShardId", "SequenceNumber", "ApproximateArrivalTimestamp")


class Kinesis(DataSource):
    """Databricks' columns and options, and its default of skipping what is already in the stream."""

    @classmethod
    def name(cls):
        return "kinesis"

    def schema(self):
        return (
            "partitionKey string, data binary, stream string, shardId string, sequenceNumber string, "
            "approximateArrivalTimestamp timestamp"
        )

    def simpleStreamReader(self, schema):
        assert (self.options["serviceCredential"], self.options["region"]) == ("market-reader", "us-east-1")
        return Reader(self.options["streamName"], self.options.get("initialPosition", "latest") == "latest")


class Reader(SimpleDataSourceStreamReader):
    def __init__(self, stream, from_latest):
        self.stream, self.from_latest = stream, from_latest

    def initialOffset(self):
        return {"done": self.from_latest}

    def read(self, start):
        return self.readBetweenOffsets(start, {"done": True}), {"done": True}

    def readBetweenOffsets(self, start, end):
        sys.path.append(str(SOURCES.parents[2]))
        from tests.support.aws import Aws

        records = [] if start == end else Aws(AWS_URL).read_records(self.stream)
        # Backwards, since Spark promises no order.
        return iter([tuple(map((record | {"Stream": self.stream}).get, FIELDS)) for record in records[::-1]])


def auto_cdc_flow(*, target, source, **arguments):
    """Keeps every change, and the flow's arguments as the table's comment, for the test to apply."""
    pipelines.table(name=target, comment=json.dumps(arguments))(lambda: spark.readStream.table(source))


spark.dataSource.register(Kinesis)
if spark.conf.get("test.auto_cdc") == "filled in":
    pipelines.create_streaming_table = lambda **_: None
    pipelines.create_auto_cdc_flow = auto_cdc_flow
sys.path.append(str(SOURCES))
runpy.run_path(str(SOURCES / "kinesis_pipeline.py"))
