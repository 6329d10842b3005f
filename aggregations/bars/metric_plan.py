"""The metrics matched to the types of a table's columns: what each aggregate reads, keeps and gives."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from aggregations.arrays import flags_of, stored_values, validity_of
from aggregations.bars.metrics import PARAMETERS, Aggregate
from aggregations.bars.recipe import Recipe
from aggregations.bars.spec import REPLACEABLE
from aggregations.bars.terms import Term
from aggregations.bars.tick_values import BOOL, FLOAT64, INT64, as_numbers, number_type, plain
from aggregations.errors import BarError
from aggregations.expressions import evaluate, result_types

PICKING = ("first", "last", "min", "max", "min_by", "max_by")


class Planned(NamedTuple):
    function: str
    value: Term | None
    other: Term | None
    """The weight, or the key that picks. None for `first` and `last`, which pick by time."""
    condition: Term | None
    value_type: pa.DataType
    """As it is read, and also that of the result."""
    other_type: pa.DataType


class Inputs(NamedTuple):
    """One aggregate's part of a batch. Numbers are 64-bit, as their bits; other values stay in Arrow."""

    values: Any
    others: Any
    passes: NDArray[np.bool_] | None


class MetricPlan:
    """Raises `BarError` if a metric does not fit its columns' types."""

    def __init__(self, recipe: Recipe, type_of: Callable[[Term], pa.DataType]) -> None:
        self._metrics, self._names = recipe.metrics, [aggregate.column for aggregate in recipe.aggregates]
        self.aggregates = [_planned(aggregate, type_of) for aggregate in recipe.aggregates]
        schema = pa.schema(zip(self._names, (each.value_type for each in self.aggregates), strict=True))
        self._formulas = [metric.formula for metric in self._metrics if metric.formula]
        self.types: dict[str, pa.DataType] = {}
        for metric in self._metrics:
            kind = schema.field(metric.aggregates[0].column).type
            if metric.formula:
                kind = plain(pa.nulls(0, result_types([metric.formula], schema)[0])).type
            if metric.name in REPLACEABLE:
                kind = number_type(kind, f"metrics.{metric.name}", "this column")
            is_price = metric.name in REPLACEABLE and metric.name != "volume"
            self.types[metric.name] = FLOAT64 if is_price or kind == pa.null() else kind

    def inputs(self, values: dict[Term, pa.Array]) -> list[Inputs]:
        """Aggregates that take the same ticks share one `passes`."""
        words: dict[tuple[Term, pa.DataType], Any] = {}
        masks: dict[tuple[Term | None, ...], NDArray[np.bool_] | None] = {}

        def read(term: Term | None, kind: pa.DataType) -> Any:
            if term and (term, kind) not in words:
                words[term, kind] = _as_words(values[term], kind) if is_in_words(kind) else values[term]
            return words[term, kind] if term else None

        inputs = []
        for each in self.aggregates:
            gappy = [term for term in (each.value, each.other) if term and values[term].null_count]
            if (key := (each.condition, *gappy)) not in masks:
                parts = [validity_of(values[term]) for term in gappy]
                parts += [_holds(values[each.condition])] if each.condition else []
                masks[key] = np.logical_and.reduce(parts) if len(parts) > 1 else next(iter(parts), None)
            value = None if each.function == "count" else read(each.value, each.value_type)
            inputs.append(Inputs(value, read(each.other, each.other_type), masks[key]))
        return inputs

    def columns(self, aggregates: list[pa.Array]) -> dict[str, pa.Array]:
        """The metrics of some bars, from their aggregates. Where arithmetic has no answer, as for 0 / 0, it is null."""
        results = dict(zip(self._names, aggregates, strict=True))
        answers = iter(evaluate(self._formulas, pa.record_batch(results)).values if self._formulas else ())
        columns = {}
        for metric in self._metrics:
            column = plain(next(answers)) if metric.formula else results[metric.aggregates[0].column]
            kind = self.types[metric.name]
            columns[metric.name] = column if column.type == kind else column.cast(kind, safe=False)
        return columns


def is_in_words(kind: pa.DataType) -> bool:
    """Whether values of this plain type fit a cell's state, in an order that means something."""
    return kind in (INT64, FLOAT64, BOOL, pa.date32()) or pa.types.is_timestamp(kind)


def _planned(aggregate: Aggregate, type_of: Callable[[Term], pa.DataType]) -> Planned:
    function, condition, setting = aggregate.function, aggregate.condition, aggregate.setting
    if condition and (kind := type_of(condition)) not in (BOOL, pa.null()):
        raise BarError(f"{setting}: the filter {condition.text!r} gives {kind}, not true or false")
    terms = dict(zip(PARAMETERS[function], aggregate.arguments, strict=False))
    value, other = terms.get("x"), terms.get("weight") or terms.get("key")
    other = value if function in ("min", "max") else other
    types = [type_of(term) if term else INT64 for term in (value, other)]
    value_type, other_type = (FLOAT64 if kind == pa.null() else kind for kind in types)
    if function == "count":
        value_type = INT64
    elif function not in PICKING:
        value_type, _ = (number_type(kind, setting, function) for kind in (value_type, other_type))
        value_type, other_type = value_type if function == "sum" else FLOAT64, FLOAT64
    elif not is_in_words(other_type):
        raise BarError(f"{setting}: {function} compares numbers, dates or times, not {other_type}")
    return Planned(function, value, other, condition, value_type, other_type)


def _holds(condition: pa.Array) -> NDArray[np.bool_]:
    return flags_of(condition if isinstance(condition, pa.BooleanArray) else condition.cast(BOOL))


def _as_words(column: pa.Array, kind: pa.DataType) -> Any:
    if column.type == pa.date32():
        column = column.view(pa.int32())
    return stored_values(
        column if column.type == kind != BOOL else as_numbers(column, kind if kind == FLOAT64 else INT64)
    )
