"""A moto server on loopback, in its own process, and a consumer written with boto3 and the standard library alone.

with moto_server() as aws:
    stream, bucket = aws.create_stream(shards=2), aws.create_bucket()
    ...  # point the gateway at aws.url, or at a FaultProxy in front of it
    rows = aws.read_rows(stream)
"""

import gzip
import json
import subprocess
import sys
import threading
import uuid
from contextlib import contextmanager

REGION = "us-east-1"
DUMMY_KEYS = {"aws_access_key_id": "testing", "aws_secret_access_key": "testing"}


class Aws:
    """Kinesis and S3 at one loopback URL."""

    def __init__(self, url):
        self.url = url
        self._clients = {}

    def client(self, service):
        import boto3

        if service not in self._clients:
            session = boto3.Session(region_name=REGION, **DUMMY_KEYS)
            self._clients[service] = session.client(service, endpoint_url=self.url)
        return self._clients[service]

    @property
    def env(self):
        """Environment variables that send a child process's AWS calls here."""
        return {"AWS_ENDPOINT_URL": self.url, "AWS_ALLOW_HTTP": "true"}

    @property
    def storage_options(self):
        """For deltalake, Polars and `[lake] storage_options`."""
        keys = {name.upper(): value for name, value in DUMMY_KEYS.items()}
        return {**self.env, **keys, "AWS_REGION": REGION}

    def create_stream(self, name=None, shards=1):
        name = name or f"stream-{uuid.uuid4().hex[:8]}"
        self.client("kinesis").create_stream(StreamName=name, ShardCount=shards)
        return name

    def create_bucket(self, name=None):
        name = name or f"bucket-{uuid.uuid4().hex[:8]}"
        self.client("s3").create_bucket(Bucket=name)
        return name

    def read_records(self, stream):
        """Every record, with its `ShardId`: shard after shard, parents before their children."""
        kinesis, records = self.client("kinesis"), []
        for shard_id in sorted(shard["ShardId"] for shard in kinesis.list_shards(StreamName=stream)["Shards"]):
            start = kinesis.get_shard_iterator(StreamName=stream, ShardId=shard_id, ShardIteratorType="TRIM_HORIZON")
            iterator = start["ShardIterator"]
            while iterator and (page := kinesis.get_records(ShardIterator=iterator, Limit=1000))["Records"]:
                records += [{**record, "ShardId": shard_id} for record in page["Records"]]
                iterator = page.get("NextShardIterator")
        return records

    def read_rows(self, stream, table=None):
        """Every row as a dict, in any of the three formats, duplicates included."""
        rows = (row for record in self.read_records(stream) for row in rows_of(record["Data"]))
        return [row for row in rows if table in (None, row["_table"])]


def plain(data):
    return gzip.decompress(data) if data.startswith(b"\x1f\x8b") else data


def rows_of(data):
    """The rows of one record. Python's extensions to JSON, such as a bare Infinity, are refused."""
    return [json.loads(line, parse_constant=_refuse_constant) for line in plain(data).splitlines()]


def first_deliveries(ticks):
    """Ticks without their repeats, in the order given."""
    first = {}
    for tick in ticks:
        first.setdefault((tick["_table"], tick["date"], tick["_seq"]), tick)
    return list(first.values())


def _refuse_constant(name):
    raise ValueError(f"{name} is not JSON")


@contextmanager
def moto_server():
    """Yields an `Aws`. Starting takes a second or two, so share one across a module."""
    command = [sys.executable, "-P", __file__]
    with subprocess.Popen(command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True) as process:
        try:
            yield Aws(f"http://127.0.0.1:{int(process.stdout.readline())}")
        finally:
            process.kill()


def _serve():
    import hashlib
    import logging

    from moto.kinesis.exceptions import InvalidArgumentError
    from moto.kinesis.models import Shard, Stream
    from moto.moto_server.werkzeug_app import DomainDispatcherApplication, MotoRequestHandler, create_backend_app
    from werkzeug.serving import make_server

    def open_shard_for_key(stream, partition_key, explicit_hash_key):
        key = int(explicit_hash_key or int(hashlib.md5(partition_key.encode()).hexdigest(), 16))
        if key >= 2**128:
            raise InvalidArgumentError("explicit_hash_key")
        return next(s for s in stream.shards.values() if s.is_open and s.starting_hash <= key <= s.ending_hash)

    def leaving_records_in_place(reshard):
        def resharded(stream, *args, **kwargs):
            held = [(shard, shard.records) for shard in stream.shards.values()]
            for shard, _ in held:
                shard.records = {}
            try:
                reshard(stream, *args, **kwargs)
            finally:
                for shard, records in held:
                    shard.records = records

        return resharded

    # After a reshard, Kinesis leaves old records in the closed parents and writes to their children. moto does neither.
    Stream.split_shard = leaving_records_in_place(Stream.split_shard)
    Stream.merge_shards = leaving_records_in_place(Stream.merge_shards)
    Stream.get_shard_for_key = open_shard_for_key
    Shard.get_max_sequence_number = lambda shard: next(reversed(shard.records), 0)  # moto copies every number for this
    moto, lock = DomainDispatcherApplication(create_backend_app), threading.Lock()

    def one_at_a_time(environ, start_response):
        # moto's shards and conditional puts are not safe under concurrent calls.
        with lock:
            return moto(environ, start_response)

    logging.getLogger("werkzeug").setLevel(logging.ERROR)
    server = make_server("127.0.0.1", 0, one_at_a_time, threaded=True, request_handler=MotoRequestHandler)
    threading.Thread(target=server.serve_forever, daemon=True).start()
    print(server.port, flush=True)
    sys.stdin.read()  # ends with the parent, however that ends


if __name__ == "__main__":
    _serve()
