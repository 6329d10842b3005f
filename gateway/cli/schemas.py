"""`tickgate schemas`: the file that tells the Databricks pipeline which tables to build."""

from typing import Annotated

import typer

from gateway.cli.gateway_flags import ConfigArgument, ConfigAsFlag


def schemas(
    config: ConfigArgument = None,
    offline: Annotated[bool, typer.Option("--offline", help="Read the lake only, and leave the feed alone.")] = False,
    config_flag: ConfigAsFlag = None,
) -> None:
    """Print the stream's tables and their columns as JSON, for the Databricks pipeline."""
    import json

    from gateway.config import DEFAULT_CONFIG, load_settings
    from gateway.spark.schemas import describe_streams

    settings = load_settings(config or config_flag or DEFAULT_CONFIG)
    print(json.dumps(describe_streams(settings, ask_feed=not offline), indent=2))
