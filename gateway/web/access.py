"""Who may read what. Pure: the server passes in what it knows of each request."""

import hmac
import ipaddress
from dataclasses import dataclass
from http import HTTPStatus


@dataclass(frozen=True)
class Refusal:
    status: HTTPStatus
    reason: str


def is_loopback(host: str) -> bool:
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host.lower() == "localhost"


def refusal(*, token: str, on_loopback: bool, host_header: str, authorization: str, private: bool) -> Refusal | None:
    """Why a request is refused, if it is. `private` says that it asks for more than health, metrics or the page."""
    scheme, _, offered = authorization.partition(" ")
    if token and scheme.lower() == "bearer" and hmac.compare_digest(_bytes(offered.strip()), _bytes(token)):
        return None
    # A web page can point its own name at 127.0.0.1 and read us through the user's browser, but not hide that name.
    # On other addresses any name may be ours, and the token does this job.
    if on_loopback and not is_loopback(_without_port(host_header)):
        return Refusal(HTTPStatus.FORBIDDEN, "the Host header must be localhost or a loopback address")
    if private and token:
        return Refusal(HTTPStatus.UNAUTHORIZED, "this needs the gateway's http.token, as 'Authorization: Bearer TOKEN'")
    if private and not on_loopback:
        return Refusal(HTTPStatus.FORBIDDEN, "the gateway listens beyond loopback: set its http.token to serve data")
    return None


def _without_port(host_header: str) -> str:
    host, _, port = host_header.rpartition(":")
    return (host if port.isdecimal() else host_header).strip("[]")


def _bytes(text: str) -> bytes:
    return text.encode("utf-8", "surrogateescape")
