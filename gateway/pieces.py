"""What every reader yields: a table's rows in source order, and the messages that could not become rows."""

from dataclasses import dataclass
from typing import TypeAlias

import pyarrow as pa


@dataclass(frozen=True)
class Unreadable:
    """A message or line that cannot become rows. Its `num_rows` rows still use up their `_seq` numbers."""

    reason: str
    content: str
    num_rows: int = 0


Piece: TypeAlias = pa.RecordBatch | Unreadable
