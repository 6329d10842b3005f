"""The little q that clients send a tickerplant as text: names, symbols, calls and lists. Nothing is ever executed."""

import re
from collections.abc import Callable
from typing import Any

from gateway.kdb import types as q
from gateway.kdb.limits import MAX_NESTING
from gateway.kdb.values import Symbol, Vector

_TOKEN = re.compile(r"(?:`[\w.:/]*)+|[A-Za-z.][\w.]*|::|\S")


class Signal(Exception):
    """A q error, which the caller receives."""


def evaluate(text: str, look_up: Callable[[str], Any]) -> Any:
    """The value of the last of the statements in `text`. `look_up` gives a name's value or Python function."""
    tokens = [*_TOKEN.findall(text), ""][::-1]
    return _sequence(tokens, "", look_up, 0)[-1]


def apply(function: Any, arguments: list[Any]) -> Any:
    if not callable(function):
        raise Signal("type")
    if len(arguments) != function.__code__.co_argcount - hasattr(function, "__self__"):
        raise Signal("rank")
    return function(*arguments)


def _sequence(tokens: list[str], closer: str, look_up: Callable[[str], Any], depth: int) -> list[Any]:
    values = [_expression(tokens, look_up, depth)]
    while (token := tokens.pop()) == ";":
        values.append(_expression(tokens, look_up, depth))
    if token != closer:
        raise Signal("parse")
    return values


def _expression(tokens: list[str], look_up: Callable[[str], Any], depth: int) -> Any:
    if depth > MAX_NESTING:
        raise Signal("stack")
    if _at_end(tokens):
        return None
    value = _term(tokens, look_up, depth + 1)
    if isinstance(value, Symbol) and not _at_end(tokens):  # a symbol stands for what it names, as in `.u `i`L
        value = look_up(value)
    if tokens[-1] == "[":
        tokens.pop()
        return apply(value, _sequence(tokens, "]", look_up, depth + 1))
    return value if _at_end(tokens) else apply(value, [_expression(tokens, look_up, depth + 1)])


def _term(tokens: list[str], look_up: Callable[[str], Any], depth: int) -> Any:
    token = tokens.pop()
    if token == "(":
        values = _sequence(tokens, ")", look_up, depth)
        return values[0] if len(values) == 1 else values
    if token.startswith("`"):
        names = token.split("`")[1:]
        return Symbol(names[0]) if len(names) == 1 else Vector(q.SYMBOL, names)
    return None if token == "::" else look_up(token)


def _at_end(tokens: list[str]) -> bool:
    return tokens[-1] in ("", ";", ")", "]")
