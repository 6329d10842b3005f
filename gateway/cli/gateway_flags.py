"""How a command is told of a gateway: by its settings file, by flags, or by where it is running."""

import os
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Argument, Option

from gateway.cli.bar_flags import StoredBarFlags
from gateway.errors import UsageError

if TYPE_CHECKING:
    from gateway.config import BarFlag, Settings

ConfigArgument = Annotated[Path | None, Argument(help="The settings file.", show_default="tickgate.toml")]
ConfigAsFlag = Annotated[Path | None, Option("--config", hidden=True)]  # as every other command takes it
GatewayConfig = Annotated[
    Path | None, Option("--config", help="The gateway's settings file. By default ./tickgate.toml, if it exists.")
]
GatewayUrl = Annotated[
    str | None, Option("--url", help="The gateway's address. Its token, if any, goes in TICKGATE_HTTP__TOKEN.")
]


def _column_flag(name: str, text: str) -> Any:
    return Option(name, metavar="COLUMN", help=text, rich_help_panel="Bars", show_default=False)


@dataclass(frozen=True, kw_only=True)
class GatewayFlags(StoredBarFlags):
    """Those of `run` and `check`. They override the settings file."""

    feed: Annotated[str | None, Option(metavar="HOST:PORT", help="The tickerplant.")] = None
    timezone: Annotated[str | None, Option(metavar="ZONE", help="The zone of its times, such as UTC.")] = None
    lake: Annotated[str | None, Option(metavar="URI", help="A folder or s3:// prefix for Delta tables.")] = None
    kinesis: Annotated[str | None, Option(metavar="STREAM", help="A Kinesis stream.")] = None
    log_dir: Annotated[Path | None, Option(help="Where its logs are here, if not where it says.")] = None
    time: Annotated[str | None, _column_flag("--time", "The bars' column of times.")] = None
    sym: Annotated[str | None, _column_flag("--sym", "The bars' column of symbols.")] = None
    price: Annotated[str | None, _column_flag("--price", "The bars' price: a column, or SQL like (bid+ask)/2.")] = None
    size: Annotated[str | None, _column_flag("--size", "The bars' size: a column, or SQL.")] = None

    def settings(self, config: Path | None) -> "Settings":
        """These flags over `config`, or else over ./tickgate.toml."""
        from gateway.config import DEFAULT_CONFIG, default_config, load_settings

        config = config or default_config()
        if config is None and self.feed is None and "TICKGATE_FEED__ADDRESS" not in os.environ:
            raise UsageError(f"there is no {DEFAULT_CONFIG} here: name a settings file, or give --feed HOST:PORT")
        overrides: dict[str, Any] = {
            "feed": {"address": self.feed, "timezone": self.timezone, "log_dir": self.log_dir},
            "lake": {"uri": self.lake},
            "kinesis": {"stream": self.kinesis},
        }
        return load_settings(config, overrides)

    def bar_flags(self, **columns: str | None) -> "list[BarFlag]":
        return super().bar_flags(time=self.time, sym=self.sym, price=self.price, size=self.size, **columns)
