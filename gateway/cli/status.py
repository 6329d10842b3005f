"""`tickgate status`: a running gateway's positions, lags and counts."""

import json
from typing import Annotated

import typer

from gateway.cli.gateway_flags import GatewayConfig, GatewayUrl


def status(
    config: GatewayConfig = None,
    url: GatewayUrl = None,
    as_json: Annotated[bool, typer.Option("--json", help="Print one JSON object.")] = False,
) -> None:
    """Show a running gateway's positions, lags and counts."""
    from gateway.web.address import find_gateway
    from gateway.web.remote import fetch_report
    from gateway.web.summary import summarise

    report = fetch_report(find_gateway(url, config))
    print(json.dumps(report, indent=2) if as_json else summarise(report))
