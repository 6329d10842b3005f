"""Where a running gateway is, and the token that opens it."""

import os
from dataclasses import dataclass, field
from pathlib import Path
from urllib.parse import urlsplit

from gateway.errors import UsageError

_WILDCARDS = {"0.0.0.0": "127.0.0.1", "::": "::1"}


@dataclass(frozen=True)
class Address:
    url: str
    token: str = field(repr=False)


def url_of(host: str, port: int) -> str:
    """The URL at which a server that listens there is reached from its own machine."""
    host = _WILDCARDS.get(host, host)
    return f"http://[{host}]:{port}" if ":" in host else f"http://{host}:{port}"


def find_gateway(url: str | None = None, config: Path | str | None = None, token: str | None = None) -> Address:
    """At `url`, else where `config` listens, else where ./tickgate.toml does, else at the default address."""
    if url and not config:
        found = Address(_checked_url(url), os.environ.get("TICKGATE_HTTP__TOKEN", ""))
    else:
        from gateway.config import default_config, load_settings, split_address

        http = load_settings(Path(config) if config else default_config()).http
        host, port = split_address(http.listen)
        if not url and not port:
            raise UsageError("http.listen takes any free port, so give the URL that the gateway printed, with --url")
        url = _checked_url(url) if url else url_of(host, port)
        found = Address(url, http.token.get_secret_value() if http.token else "")
    token = (token or found.token).strip()
    if not token.isprintable():
        raise UsageError("the token holds a line break or another control character; remove it")
    return Address(found.url, token)


def _checked_url(url: str) -> str:
    try:
        parts = urlsplit(url if "://" in url else f"http://{url}")
        if parts.scheme in ("http", "https") and parts.hostname and parts.port != 0 and "@" not in parts.netloc:
            return f"{parts.scheme}://{parts.netloc}{parts.path.rstrip('/')}"
    except ValueError:
        pass
    raise UsageError("the gateway's URL must look like http://127.0.0.1:9870")  # not echoed: it may hold a secret
