"""History, wherever a site keeps it: logs, HDBs, a running kdb+, and CSV, JSON Lines, Parquet and Delta."""

from typing import TYPE_CHECKING

from gateway.sources.locate import open_sources
from gateway.sources.options import SourceOptions
from gateway.sources.source import ReadAgain, Source

if TYPE_CHECKING:
    from gateway.sources.reading import read

__all__ = ["ReadAgain", "Source", "SourceOptions", "open_sources", "read"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "read":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from gateway.sources.reading import read

        return read
