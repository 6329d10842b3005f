"""tickgate on Spark: `export --engine spark`, and `spark.read.format("kdb")`. Importing this loads no PySpark."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway.spark.datasource import KdbDataSource

__all__ = ["KdbDataSource"]

if not TYPE_CHECKING:

    def __getattr__(name: str) -> object:
        if name != "KdbDataSource":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        from gateway.spark.datasource import KdbDataSource

        return KdbDataSource
