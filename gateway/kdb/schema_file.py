"""Finds the empty tables that a tickerplant's `sym.q` defines. The q is read, never run."""

import re
from collections.abc import Iterator

import pyarrow as pa

from gateway.kdb import types

_LETTERS = dict(zip("bg xhijefcspmdznuvt", range(1, 20), strict=True))
_WORDS = (
    "boolean guid - byte short int long real float char symbol "
    "timestamp month date datetime timespan minute second time"
)
_TYPES = {**_LETTERS, **dict(zip(_WORDS.split(), range(1, 20), strict=True)), "": types.SYMBOL}
_NAME = r"[A-Za-z][A-Za-z0-9_]*"
_STRING = r'"(?:[^"\\\n]|\\.)*"'
_OPENING, _CLOSING = "([{", ")]}"


def parse_schemas(text: str) -> dict[str, pa.Schema]:
    """Tables written as ``t:([]a:`float$();...)`` or ``t:flip `a`b!"fj"$\\:()``. A type not spelt out is null."""
    schemas = {}
    for statement in (part for line in _logical_lines(text) for part in _split(line)):
        assignment = re.fullmatch(rf"\s*({_NAME})\s*::?([^{{]*)", statement)
        if assignment and (columns := _table_literal(assignment[2]) or _flipped_dictionary(assignment[2])):
            schemas[assignment[1]] = pa.schema(columns)
    return schemas


def _logical_lines(text: str) -> list[str]:
    """Without comments. A line that starts with a space continues the one before."""
    text = re.sub(r"(?ms)^/[ \t]*$.*?(^\\[ \t]*$|\Z)", "", "\n".join(text.splitlines()))
    text = re.split(r"(?m)^\\[ \t]*$", text)[0]  # A lone backslash ends the script.
    text = re.sub(rf"(?m)({_STRING})|(?:^|[ \t])/.*", lambda found: found[1] or "", text)
    return re.sub(r"\n+[ \t]", " ", text).splitlines()


def _split(text: str) -> Iterator[str]:
    """At each semicolon outside brackets and strings, up to a bracket that closes one opened before `text`."""
    depth = start = 0
    for found in re.finditer(rf"{_STRING}|[][(){{}};]", text):
        depth += (found[0] in _OPENING) - (found[0] in _CLOSING)
        if depth < 0 or (depth == 0 and found[0] == ";"):
            yield text[start : found.start()]
            start = found.end()
        if depth < 0:
            return
    yield text[start:]


def _table_literal(expression: str) -> list[tuple[str, pa.DataType]]:
    opening = re.match(r"\s*(?:0#|update\s[^(]*\sfrom)?\s*\(\s*\[", expression)
    if not opening:
        return []
    keys = list(_split(expression[opening.end() :]))
    rest = _split(expression[opening.end() + len(";".join(keys)) + 1 :])
    columns = [re.fullmatch(rf"\s*({_NAME})\s*:(.*)", part) for part in [*keys, *rest] if part.strip()]
    # One column that we cannot name would shift all the rest, so then the table is not understood.
    return [(found[1], _cast_type(found[2])) for found in columns if found] if all(columns) else []


def _flipped_dictionary(expression: str) -> list[tuple[str, pa.DataType]]:
    found = re.fullmatch(rf"\s*flip\s*\(?\s*((?:`{_NAME})+)\s*\)?\s*!(.*)", expression)
    if not found:
        return []
    names = found[1].split("`")[1:]
    casts = re.fullmatch(r'\s*(?:"([A-Za-z *]+)"|((?:`\w+)+))\s*\$\\:\s*\(\)\s*', found[2])
    spellings = [] if not casts else list(casts[1].lower()) if casts[1] else casts[2].split("`")[1:]
    if len(spellings) != len(names):
        spellings = ["*"] * len(names)
    return [(name, _arrow_type(spelling)) for name, spelling in zip(names, spellings, strict=True)]


def _cast_type(expression: str) -> pa.DataType:
    cast = re.fullmatch(r'\s*(?:`[sgpu]#)?\s*(?:`(\w*)|"(\w)")\s*\$\s*\(\s*\)\s*', expression)
    return _arrow_type(cast[1] if cast[2] is None else cast[2].lower()) if cast else pa.null()


def _arrow_type(spelling: str) -> pa.DataType:
    qtype = _TYPES.get(spelling)
    return types.arrow_type(qtype) if qtype in (*types.DTYPES, types.SYMBOL) and qtype else pa.null()
