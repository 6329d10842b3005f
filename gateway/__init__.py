"""The kdb+ side of tickgate: reading feeds and history, and delivering them."""

from importlib import import_module
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from gateway.sources.reading import read
    from gateway.web.client import subscribe

__all__ = ["read", "subscribe"]

if not TYPE_CHECKING:
    # Loaded on first use, so that `tickgate --help` imports nothing heavy.
    _MODULES = {"read": "gateway.sources.reading", "subscribe": "gateway.web.client"}

    def __getattr__(name: str) -> object:
        if name not in _MODULES:
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        return getattr(import_module(_MODULES[name]), name)
