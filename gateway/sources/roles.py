"""Which of a file's columns is the time, the symbol and so on: by the same names as bars go by."""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from aggregations import BarError, BarSpec
from gateway.sources.options import SourceOptions

_BAR_COLUMNS = {"date", "start", "start_ns", "end", "end_ns", "open", "close", "partial"}
_DATE_NAMES = ("date", "trade_date", "trading_date", "trading_day")


@dataclass(frozen=True)
class Roles:
    time: str | None
    date: str | None
    sym: str | None
    price: str | None
    size: str | None

    @classmethod
    def find(cls, names: Sequence[str], options: SourceOptions) -> "Roles":
        spec = BarSpec(window="1d", time=options.time_column, sym=options.sym_column)
        dates = (_column(BarSpec(window="1d", time=name), "time", names) for name in _DATE_NAMES)
        time, sym, price, size = (_column(spec, role, names) for role in ("time", "sym", "price", "size"))
        return cls(time, next((name for name in dates if name and name != time), None), sym, price, size)

    def found(self) -> list[str]:
        return [name for name in (self.time, self.date, self.sym, self.price, self.size) if name]


def are_stored_bars(names: Iterable[str]) -> bool:
    """Whether these are the columns of a lake's bar table, or of a file of bars that `export` wrote."""
    return _BAR_COLUMNS.issubset(names)


def _column(spec: BarSpec, role: str, names: Sequence[str]) -> str | None:
    try:
        return spec.column(role, names)
    except BarError:
        return None
