"""The cells of a file that hold no value, or one that cannot be read."""

import pyarrow as pa

from aggregations.arrays import flags_of

NO_VALUE = ("", "0n", "0np", "0nn", "0nd", "0nt", "0nz", "na", "n/a", "#n/a", "nan", "nat", "none", "null", "\\n")
"""How programs write a missing number or time, in lower case."""


class BadValue(Exception):
    """A value that its column cannot hold. Whoever knows the file turns `row` into a place in it."""

    def __init__(self, row: int, value: object, fault: str) -> None:
        shown = value.decode(errors="backslashreplace") if isinstance(value, bytes) else str(value)
        super().__init__(f"{shown[:80]!r} {fault}")
        self.row = row


def refuse_any(column: pa.Array, is_wrong: pa.Array, fault: str) -> None:
    """Raises BadValue for the first cell that is wrong, if one is."""
    if is_wrong.true_count:
        row = int(flags_of(is_wrong).argmax())
        raise BadValue(row, column[row].as_py(), fault)
