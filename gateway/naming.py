"""Which table or column is meant when the user names none."""

from collections.abc import Iterable, Sequence

from aggregations.spec import USUAL_NAMES

DEFAULT_TABLE = "trade"


def default_table(tables: Sequence[str]) -> str | None:
    """The only table, or else `trade` if it is among them."""
    return tables[0] if len(tables) == 1 else DEFAULT_TABLE if DEFAULT_TABLE in tables else None


def symbol_column(names: Iterable[str]) -> str | None:
    """The one with the most usual name for a symbol, in any letter case."""
    by_lower_case = {name.lower(): name for name in reversed(list(names))}
    return next((by_lower_case[usual] for usual in USUAL_NAMES["sym"] if usual in by_lower_case), None)
