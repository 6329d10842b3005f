"""Numbers as people and spreadsheets write them."""

import re
from collections.abc import Iterable

import pyarrow as pa
import pyarrow.compute as pc

from gateway.sources.cells import NO_VALUE, BadValue, refuse_any

_SPACERS = " '\N{NO-BREAK SPACE}\N{NARROW NO-BREAK SPACE}\N{RIGHT SINGLE QUOTATION MARK}"
_PLAIN = r"^[-+]?((\d+\.?\d*|\.\d+)(e[-+]?\d+)?|inf|infinity)$"
_IDENTIFIER = r"^(0\d|\d{20}|\d+e\d+$)"
"""Digits that a number would spoil: a leading zero, more than 64 bits, or a code such as a CUSIP."""


def find_decimal_mark(cells: Iterable[str]) -> str | None:
    """The mark that these prices and sizes show, or None: 1,234 alone could be a thousand or a little over one."""
    marks = set()
    for cell in cells:
        found = re.fullmatch(rf"[-+]?[\d.,{_SPACERS}]*([.,])\d+", cell.strip())
        if found and not re.fullmatch(r"[-+]?[1-9]\d{0,2}[.,]\d{3}", cell.strip()):
            repeated = cell.count(found[1]) > 1  # Then it separates thousands.
            marks.add(found[1] if not repeated else {",": ".", ".": ","}[found[1]])
    return "." if "." in marks else "," if marks else None


def to_numbers(text: pa.Array, mark: str | None, *, whole: bool, identifiers: bool) -> pa.Array:
    """int64 if `whole` and all are whole, else float64. With `identifiers`, digits such as 007 are refused."""
    cells = pc.ascii_lower(pc.utf8_trim_whitespace(text))
    cells = pc.if_else(pc.is_in(cells, pa.array(NO_VALUE)), None, cells)
    if identifiers:
        refuse_any(text, pc.match_substring_regex(cells, _IDENTIFIER), "is not a number")
    if mark == "," or not _all_match(cells, _PLAIN):
        cells = _plain(text, cells, mark)
    if whole and _all_match(cells, r"^[-+]?\d+$"):
        try:
            return pc.utf8_ltrim(cells, "+").cast(pa.int64())
        except pa.ArrowInvalid:
            raise BadValue(0, text[0].as_py(), "is followed by a whole number too large for 64 bits") from None
    return cells.cast(pa.float64())


def _plain(text: pa.Array, cells: pa.Array, mark: str | None) -> pa.Array:
    if mark is None:
        refuse_any(
            text,
            pc.match_substring_regex(cells, r"^[-+]?[1-9]\d{0,2},\d{3}$"),
            "could have a decimal comma or a thousands separator; save numbers as 1234.5",
        )
    point, grouping = (",", f"[.{_SPACERS}]") if mark == "," else (r"\.", f"[,{_SPACERS}]")
    grouped = pc.match_substring_regex(cells, rf"^[-+]?[1-9]\d{{0,2}}({grouping}\d{{3}})+({point}\d*)?$")
    cells = pc.if_else(grouped, pc.replace_substring_regex(cells, grouping, ""), cells)
    if mark == ",":
        refuse_any(text, pc.match_substring(cells, "."), "has a decimal point, among numbers with a decimal comma")
        cells = pc.replace_substring(cells, ",", ".")
    cells = pc.replace_substring(cells, "\N{MINUS SIGN}", "-")
    cells = pc.replace_substring_regex(cells, "^(-?)0w$", r"\1inf")  # q's infinity
    refuse_any(text, pc.invert(pc.match_substring_regex(cells, _PLAIN)), "is not a number; write numbers as 1234.5")
    return cells


def _all_match(cells: pa.Array, pattern: str) -> bool:
    return bool(pc.all(pc.match_substring_regex(cells, pattern), min_count=0).as_py())
