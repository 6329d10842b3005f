"""One request to a running gateway, with each way that it can fail as a one-line error."""

import json
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from http import HTTPStatus
from http.client import HTTPConnection, HTTPException, HTTPResponse, HTTPSConnection
from urllib.parse import urlencode, urlsplit

from gateway.errors import TickgateError, UsageError
from gateway.web.address import Address
from gateway.web.report import Report

TIMEOUT_S = 10  # a subscription's heartbeat comes several times in this


def fetch_report(address: Address) -> Report:
    with get(address, "/api/status", {}, "application/json") as response, explaining_failures(address):
        found: Report = json.load(response)
    return found


def get(address: Address, path: str, query: Mapping[str, str | Sequence[str]], content_type: str) -> HTTPResponse:
    """An open response. http.client follows no redirect and uses no proxy, so the token goes nowhere else."""
    url = urlsplit(address.url)
    headers = {"Connection": b"close"} | (
        {"Authorization": f"Bearer {address.token}".encode()} if address.token else {}
    )
    with explaining_failures(address):
        connection = (HTTPSConnection if url.scheme == "https" else HTTPConnection)(url.netloc, timeout=TIMEOUT_S)
        try:
            connection.request("GET", f"{url.path}{path}?{urlencode(query, doseq=True)}", headers=headers)
            response = connection.getresponse()
        except BaseException:
            connection.close()
            raise
        if response.status == HTTPStatus.OK and response.headers.get_content_type() == content_type:
            return response
        with response:
            raise _refusal(address, response)


@contextmanager
def explaining_failures(address: Address) -> Iterator[None]:
    try:
        yield
    except (OSError, HTTPException) as error:
        why = getattr(error, "strerror", None) or type(error).__name__
        raise TickgateError(
            f"no answer from a gateway at {address.url} ({why}); check that it is running, and its URL or settings file"
        ) from None


def _refusal(address: Address, response: HTTPResponse) -> TickgateError:
    if response.status == HTTPStatus.UNAUTHORIZED:
        return TickgateError(f"{address.url} needs its token; set TICKGATE_HTTP__TOKEN to the gateway's http.token")
    if response.status == HTTPStatus.OK or response.headers.get_content_type() != "text/plain":
        return TickgateError(f"{address.url} does not answer as this version of tickgate does; check the URL")
    reason = " ".join(response.read(2000).decode(errors="replace").split())
    return (UsageError if response.status == HTTPStatus.NOT_FOUND else TickgateError)(f"{address.url}: {reason}")
