"""`tickgate status`: a running gateway's positions, lags and counts."""

import json

from gateway.cli.gateway_flags import GatewayConfig, GatewayUrl
from gateway.cli.lake_flags import JsonFlag


def status(config: GatewayConfig = None, url: GatewayUrl = None, as_json: JsonFlag = False) -> None:
    """Show a running gateway's positions, lags and counts."""
    from gateway.cli.status_output import summarise
    from gateway.web.address import find_gateway
    from gateway.web.remote import fetch_report

    report = fetch_report(find_gateway(url, config))
    print(json.dumps(report, indent=2) if as_json else summarise(report))
