"""TorQ's access control, as its controlaccess.q treats a user who is no superuser."""

from collections.abc import Collection, Iterator
from typing import Any

from gateway.kdb import types as q
from gateway.kdb.values import Function, Vector, items
from gateway.simulator.expressions import Signal

_NO_TOKEN = "::"


def check_access(request: Any, grants: Collection[str]) -> None:
    """`grants` are spelt as in the `func` column of TorQ's functions.csv: `` `name``, or a lambda's text."""
    # TorQ parses a request that is all text, and refuses primitives such as @ in it. Here the text is one token.
    tokens = [request] if type(request) is str else _tokens(request)
    if refused := [token.removeprefix("`") for token in dict.fromkeys(tokens) if token not in grants]:
        raise Signal("invalid parse token(s): " + " ".join(refused))


def _tokens(call: Any) -> Iterator[str]:
    """The first item of every list is taken for a function: so is the first of a list of tables."""
    parts = items(call)
    if len(parts) < 2:
        yield _NO_TOKEN
        return
    head = parts[0]
    yield head.text if isinstance(head, Function) else f"`{head}" if isinstance(head, str) else _NO_TOKEN
    for part in parts:
        if isinstance(part, list) or (isinstance(part, Vector) and part.qtype == q.SYMBOL):
            yield from _tokens(part)
