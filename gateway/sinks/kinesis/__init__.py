"""Ticks and bars to Kinesis, each at least once: `lines` writes JSON, `records` packs it, `delivery` puts it."""

from gateway.sinks.kinesis.client import KinesisUnavailable
from gateway.sinks.kinesis.sink import KinesisSink

__all__ = ["KinesisSink", "KinesisUnavailable"]
