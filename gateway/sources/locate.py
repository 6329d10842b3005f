"""Tells what kind of source each location is."""

import os
from collections.abc import Iterable

from gateway.sources.joined import JoinedSource
from gateway.sources.options import SourceOptions
from gateway.sources.source import Source


def open_sources(locations: Iterable[str | os.PathLike[str]], options: SourceOptions) -> Source:
    names = sorted({os.fspath(location) for location in locations})
    return JoinedSource(", ".join(names), [], options)
