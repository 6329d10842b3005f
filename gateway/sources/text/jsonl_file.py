"""JSON Lines files: an object a line."""

import codecs
import json
import re
from collections import Counter
from collections.abc import Iterator
from contextlib import suppress
from functools import cached_property
from typing import Any

import polars as pl
import pyarrow as pa

from gateway.errors import TickgateError
from gateway.sources.arrow_columns import to_raw
from gateway.sources.cells import BadValue
from gateway.sources.source import Columns
from gateway.sources.text.file import FIRST_BLOCK_BYTES, MAX_LINE_BYTES, TextFile


class JsonLinesFile(TextFile):
    @cached_property
    def _first_keys(self) -> list[str]:
        head = self._location.head(FIRST_BLOCK_BYTES)
        if len(head) == FIRST_BLOCK_BYTES:
            head = head if self._cut(head) else self._location.head(MAX_LINE_BYTES)
            head = head[: self._cut(head) or None]
        head = head.removeprefix(codecs.BOM_UTF8)
        try:
            return list(dict.fromkeys(key for row in _objects(head) for key in row))
        except BadValue as error:
            raise TickgateError(f"{self.name}, {self._locate(0, head, error.row)}: {error}") from None

    def names(self) -> list[str]:
        return self._first_keys

    def _start(self) -> int:
        return len(codecs.BOM_UTF8) if self._location.begins_with(codecs.BOM_UTF8) else 0

    def _parse(self, block: memoryview, columns: Columns, tally: Counter[str]) -> pa.RecordBatch:
        content = bytes(block)
        if not content.strip():
            return pa.record_batch([], [])
        frame = _to_frame(self._with_exact_times(content))
        arrays = {}
        for name in dict.fromkeys([*self.names(), *frame.columns]):
            if columns is None or name in columns:
                parsed = to_raw(frame[name].to_arrow(), tally) if name in frame.columns else pa.nulls(len(frame))
                arrays[name] = self._types.convert(name, parsed, self._roles, ".", tally, quoted=True)
        return pa.RecordBatch.from_arrays(list(arrays.values()), list(arrays))

    def _with_exact_times(self, content: bytes) -> bytes:
        """Quotes a time such as 1536000000.123456789, which has more digits than a float."""
        key = re.escape(json.dumps(self._roles.time, ensure_ascii=False).encode())
        return re.sub(rb"(%s\s*:\s*)(\d+\.\d+)(?=\s*[,}])" % key, rb'\1"\2"', content)

    def _line_of_row(self, content: bytes, row: int) -> int:
        filled = [number for number, line in enumerate(content.splitlines()) if line.strip()]
        return filled[row] if row < len(filled) else 0


def _to_frame(content: bytes) -> pl.DataFrame:
    with suppress(pl.exceptions.PolarsError):
        return pl.read_ndjson(content, infer_schema_length=None)
    # Python's parser names the line to blame, and reads the bare NaN and Infinity that Python itself writes.
    strict = "\n".join(map(json.dumps, _objects(content)))
    try:
        return pl.read_ndjson(strict.encode(), infer_schema_length=None)
    except pl.exceptions.PolarsError as error:
        fault = f"and the lines after it make no table ({str(error).splitlines()[0]}); give each key one kind of value"
        raise BadValue(0, strict.partition("\n")[0], fault) from None


def _objects(content: bytes) -> Iterator[dict[str, Any]]:
    for row, line in enumerate(filter(bytes.strip, content.splitlines())):
        try:
            value = json.loads(line.decode(), parse_constant=lambda word: None if word == "NaN" else word)
        except (ValueError, RecursionError) as error:
            raise BadValue(row, line, f"is not JSON in UTF-8 ({error}); write one whole object a line") from None
        if not isinstance(value, dict):
            raise BadValue(row, line, "is not a JSON object; write one object a line")
        yield value
