"""History, wherever a site keeps it: logs, HDBs, a running kdb+, and CSV, JSON Lines, Parquet and Delta."""

from gateway.sources.locate import open_sources
from gateway.sources.options import SourceOptions
from gateway.sources.source import ReadAgain, Source

__all__ = ["ReadAgain", "Source", "SourceOptions", "open_sources"]
