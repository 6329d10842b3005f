"""`tickgate schemas`: the file that tells the Databricks pipeline which tables to build."""

from pathlib import Path
from typing import Annotated

import typer


def schemas(
    config: Annotated[Path | None, typer.Argument(help="The settings file.", show_default="tickgate.toml")] = None,
    offline: Annotated[bool, typer.Option("--offline", help="Read the lake only, and leave the feed alone.")] = False,
) -> None:
    """Print the stream's tables and their columns as JSON, for the Databricks pipeline."""
    import json

    from gateway.config import DEFAULT_CONFIG, load_settings
    from gateway.spark.schemas import describe_streams

    print(json.dumps(describe_streams(load_settings(config or DEFAULT_CONFIG), ask_feed=not offline), indent=2))
