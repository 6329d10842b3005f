"""The flags of the commands that look after a lake: which lake, and which of its dates."""

from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from gateway.errors import UsageError

if TYPE_CHECKING:
    from gateway.config import LakeSettings, Settings
    from gateway.sources import SourceOptions
    from lake import Lake

JsonFlag = Annotated[bool, Option("--json", help="Print one JSON object.")]


@dataclass(frozen=True, kw_only=True)
class LakeFlags:
    lake: Annotated[str | None, Option(metavar="URI", help="A folder or s3:// prefix. Default: the settings'.")] = None
    config: Annotated[
        Path | None, Option(metavar="FILE", help="The settings file. With no --lake, ./tickgate.toml by default.")
    ] = None
    date: Annotated[str | None, Option(metavar="DATE", help="One date, or `yesterday`.")] = None
    first_date: Annotated[str | None, Option("--from", metavar="DATE", help="The first date.")] = None
    last_date: Annotated[str | None, Option("--to", metavar="DATE", help="The last date.")] = None

    @property
    def names_dates(self) -> bool:
        return any(text is not None for text in (self.date, self.first_date, self.last_date))

    def open(self, **overrides: Any) -> "tuple[Settings, LakeSettings, Lake]":
        from gateway.config import default_config, load_settings
        from gateway.inventory.lake import open_lake

        config = self.config or (default_config() if self.lake is None else None)
        settings = load_settings(config, {"lake": {"uri": self.lake}, **overrides})
        if settings.lake is None:
            raise UsageError("give the lake, as --lake URI or under [lake] in --config")
        return settings, settings.lake, open_lake(settings.lake.uri, settings.lake.storage_options)

    def options(self, settings: "Settings", tables: list[str] | None = None) -> "SourceOptions":
        """The dates, which `wants` then tells."""
        from gateway.housekeeping.yesterday import resolve_date
        from gateway.sources.options import source_options

        date, first, last = (resolve_date(text, settings) for text in (self.date, self.first_date, self.last_date))
        return source_options(tables or (), settings, date=date, first_date=first, last_date=last)
