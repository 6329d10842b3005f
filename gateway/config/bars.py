"""The `[bars.NAME]` sections, and `--bars`."""

from collections.abc import Mapping, Sequence
from typing import Any, NamedTuple, Self, TypeAlias

from pydantic import model_validator

from aggregations.bars.spec import BarSpec
from gateway.common.table_names import DEFAULT_TABLE, default_table
from gateway.config.section import Section, TableName, with_spec
from gateway.errors import UsageError


class FlaggedBars(NamedTuple):
    """A bar table that flags ask for. Its name is its source's and then `suffix`."""

    table: str | None
    suffix: str
    spec: BarSpec

    @classmethod
    def of(cls, table: str | None, kind: Mapping[str, Any], spec: BarSpec) -> Self:
        """`kind` is the one setting that says how long a bar is, as the user spelt it."""
        spec.refuse_periods()
        (name,) = kind
        return cls(table, kind[name] if name == "window" else f"{name}_{getattr(spec, name)}".replace(".", "_"), spec)


BarFlag: TypeAlias = str | FlaggedBars
"""As text: `1m`, or `bid:1m`."""


class BarSettings(Section):
    """`table` is the source of the ticks; None means `trade`, or the only table."""

    table: TableName | None = None
    spec: Any  # a BarSpec

    @model_validator(mode="before")
    @classmethod
    def _gather_spec(cls, given: Any) -> Any:
        gathered = with_spec(given, ("table",), BarSpec)
        if gathered is not given:
            gathered["spec"].refuse_periods()
        return gathered

    def source(self, tables: Sequence[str]) -> str:
        """Which of `tables` these bars are made from."""
        return _bar_source(self.table, tables)


def bars_from_flag(flag: BarFlag, tables: Sequence[str]) -> tuple[str, BarSettings]:
    """A bar table's name and settings."""
    if isinstance(flag, str):
        table, _, window = flag.rpartition(":")
        flag = FlaggedBars.of(table or None, {"window": window}, BarSpec(window=window))
    source = _bar_source(flag.table, tables)
    return f"{source}_{flag.suffix}", BarSettings(table=source, spec=flag.spec)


def _bar_source(table: str | None, tables: Sequence[str]) -> str:
    source = table or default_table(tables) or DEFAULT_TABLE
    if source not in tables:
        raise UsageError(
            f"there is no table {source!r} to make bars from; name one of {', '.join(tables)}, as in --bars TABLE:1m"
        )
    return source
