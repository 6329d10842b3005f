"""The derived tables' sections: `[bars.NAME]`, `[joins.NAME]`, and the `[corrections.NAME]` that both are made with."""

from graphlib import CycleError, TopologicalSorter
from typing import Any, Self

from pydantic import Field, model_validator

from aggregations.corrections.spec import CorrectionSpec
from aggregations.joins.spec import JoinSpec
from gateway.config.bars import BarSettings
from gateway.config.section import Section, TableName, with_spec


class JoinSettings(Section):
    left: TableName
    right: TableName
    spec: Any  # a JoinSpec

    @model_validator(mode="before")
    @classmethod
    def _gather_spec(cls, given: Any) -> Any:
        return with_spec(given, ("left", "right"), JoinSpec)


class CorrectionSettings(Section):
    table: TableName
    """Where the corrections are. The section's own name is the table that they correct."""
    spec: Any  # a CorrectionSpec

    @model_validator(mode="before")
    @classmethod
    def _gather_spec(cls, given: Any) -> Any:
        return with_spec(given, ("table",), CorrectionSpec)


class DerivedSections(Section):
    bars: dict[TableName, BarSettings] = Field(default_factory=dict)
    joins: dict[TableName, JoinSettings] = Field(default_factory=dict)
    corrections: dict[TableName, CorrectionSettings] = Field(default_factory=dict)

    @property
    def derived_tables(self) -> dict[str, str]:
        """The kind of each, by name."""
        return dict.fromkeys(self.joins, "joins") | dict.fromkeys(self.bars, "bars")

    @property
    def named_sources(self) -> dict[str, str]:
        """The tables that these sections read, by the setting that names each."""
        named = {f"bars.{name}.table": bars.table for name, bars in self.bars.items() if bars.table}
        for name, join in self.joins.items():
            named |= {f"joins.{name}.left": join.left, f"joins.{name}.right": join.right}
        for name, corrections in self.corrections.items():
            named |= {f"corrections.{name}": name, f"corrections.{name}.table": corrections.table}
        return named

    @model_validator(mode="after")
    def _sources_can_be_read(self) -> Self:
        if twice := self.joins.keys() & self.bars.keys():
            raise ValueError(f"joins.{min(twice)}: there are bars of that name too; give one of them another")
        for setting, table in self.named_sources.items():
            if setting.startswith("corrections.") and table in self.derived_tables:
                raise ValueError(f"{setting}: {table} is made by tickgate; name a table of the feed's")
            if setting.startswith("joins.") and table in self.bars:
                raise ValueError(f"{setting}: {table} is a table of bars; name a table of ticks, or another join")
        for name, corrections in self.corrections.items():
            if corrections.table != name and corrections.table in self.corrections:
                raise ValueError(
                    f"corrections.{name}.table: {corrections.table} is itself corrected, which it may not be"
                )
        try:
            TopologicalSorter({name: (join.left, join.right) for name, join in self.joins.items()}).prepare()
        except CycleError as error:
            cycle = error.args[1][::-1]
            raise ValueError(f"joins.{cycle[0]}: it would be made from itself: {' reads '.join(cycle)}") from None
        return self
