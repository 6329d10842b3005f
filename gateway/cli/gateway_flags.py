"""How `tail` and `status` are told where the running gateway is."""

from pathlib import Path
from typing import Annotated

import typer

GatewayConfig = Annotated[
    Path | None, typer.Option("--config", help="The gateway's settings file. By default ./tickgate.toml, if it exists.")
]
GatewayUrl = Annotated[
    str | None, typer.Option("--url", help="The gateway's address. Its token, if any, goes in TICKGATE_HTTP__TOKEN.")
]
