"""Batches as aligned columns of text, for a person to watch."""

import polars as pl
import pyarrow as pa


class Columns:
    """A column only ever widens, and the header is printed again when one does."""

    def __init__(self) -> None:
        self._widths: dict[str, int] = {}

    def lines(self, batch: pa.RecordBatch) -> str:
        cells = pl.DataFrame([_as_text(column) for column in pl.DataFrame(batch) if column.name != "date"])
        widths = {column.name: self._width(column) for column in cells}
        header = [] if widths == self._widths else ["  ".join(map(str.rjust, widths, widths.values()))]
        self._widths = widths
        padded = pl.DataFrame([column.str.pad_start(widths[column.name]) for column in cells])
        rows = padded.select(pl.concat_str(pl.all(), separator="  ")).to_series()
        # The feed's text must not be able to move the cursor or retitle the terminal.
        printable = pl.concat([pl.Series(header, dtype=pl.String), rows]).str.replace_all(r"\p{Cc}", "\ufffd")
        return str(printable.str.join("\n").item()) + "\n"

    def _width(self, column: pl.Series) -> int:
        widest: int = column.str.len_chars().to_numpy().max(initial=len(column.name)).item()
        held = self._widths.get(column.name, 0)
        return held if widest <= held else widest + 1


def _as_text(column: pl.Series) -> pl.Series:
    if isinstance(column.dtype, pl.Datetime):
        column = column.dt.to_string("%H:%M:%S%.3fZ")
    elif isinstance(column.dtype, pl.Duration):
        column = column.dt.to_string("polars")
    elif column.dtype.is_float():
        column = column.round_sig_figs(10)
    elif column.dtype == pl.Binary:
        column = column.bin.encode("hex")
    elif column.dtype.is_nested():
        column = pl.Series(column.name, ["" if items is None else str(items) for items in column.to_list()])
    return column.cast(pl.String).fill_null("")
