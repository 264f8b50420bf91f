"""Who may call the API. Any web page can make a browser send requests to loopback."""

import hmac
import ipaddress
from collections.abc import Sequence
from contextlib import suppress
from urllib.parse import urlsplit

from starlette.datastructures import Headers

from dssd.serving.openai.errors import ApiError


def is_loopback(host: str) -> bool:
    with suppress(ValueError):
        return ipaddress.ip_address(host).is_loopback
    return host.lower() == "localhost"


def check_origin(headers: Headers, has_keys: bool) -> None:
    """A page's own name may have been pointed at loopback, and then only the Host shows it."""
    host, origin, name = headers.get("host", ""), headers.get("origin"), ""
    with suppress(ValueError):
        name = urlsplit(f"//{host}").hostname or ""
    if not (has_keys or is_loopback(name)):
        raise ApiError("Without --api-key, this server answers only under localhost.", 403)
    if origin is not None and origin.partition("://")[2] != host:
        raise ApiError("A web page from elsewhere may not call this server.", 403)


def caller(headers: Headers, keys: Sequence[str]) -> str:
    """A name that is the same for all requests with one key."""
    scheme, _, given = headers.get("authorization", "").partition(" ")
    sent = given.strip().encode("latin-1") if scheme.lower() == "bearer" else b""
    matches = [hmac.compare_digest(sent, key.encode()) for key in keys]
    if keys and not any(matches):
        raise ApiError("The API key is missing or wrong.", 401, code="invalid_api_key")
    return f"key {matches.index(True)}" if keys else "anyone"
