"""How a command is told of a gateway: by its settings file, or by where it is running."""

from pathlib import Path
from typing import Annotated

import typer

ConfigArgument = Annotated[Path | None, typer.Argument(help="The settings file.", show_default="tickgate.toml")]
ConfigAsFlag = Annotated[Path | None, typer.Option("--config", hidden=True)]  # as every other command takes it
GatewayConfig = Annotated[
    Path | None, typer.Option("--config", help="The gateway's settings file. By default ./tickgate.toml, if it exists.")
]
GatewayUrl = Annotated[
    str | None, typer.Option("--url", help="The gateway's address. Its token, if any, goes in TICKGATE_HTTP__TOKEN.")
]
