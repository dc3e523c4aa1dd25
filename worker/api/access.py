"""Access control for the read API and the console."""

import hmac
import ipaddress
from base64 import b64decode

from aiohttp import web

from warmstart.schemas.settings import Settings
from warmstart.worker.api.schema import HttpError

_PROXY_HEADERS = ("Forwarded", "X-Forwarded-For", "X-Real-IP")


def check_access(request: web.Request, settings: Settings) -> None:
    """Raise `HttpError` (401 or 403) unless `request` is authorised.

    If `settings.token` is set, every request must carry it. Otherwise only direct loopback requests pass.
    """
    headers = request.headers
    if headers.get("Sec-Fetch-Site") in ("cross-site", "same-site") and headers.get("Sec-Fetch-Mode") != "navigate":
        raise HttpError(403, "Pages of other sites may not call this API. Call it from your own server.")
    if settings.token:
        if not hmac.compare_digest(_extract_token(request), settings.token.encode()):
            raise HttpError(401, "Send the token as `Authorization: Bearer TOKEN`, or in a browser as the password.")
    elif not (
        _is_loopback(settings.http)
        and _is_loopback(request.host)  # prevents DNS rebinding of another host name to 127.0.0.1
        and not any(header in headers for header in _PROXY_HEADERS)
    ):
        raise HttpError(403, "The API and the console serve only loopback requests unless WARMSTART_TOKEN is set.")


def _extract_token(request: web.Request) -> bytes:
    """Return the Bearer token or Basic password of `request`, or b"" if it has neither."""
    scheme, _, credentials = request.headers.get("Authorization", "").partition(" ")
    if scheme.lower() == "bearer":
        return credentials.strip().encode(errors="surrogateescape")
    if scheme.lower() == "basic":  # the only scheme for which browsers show a login prompt
        try:
            return b64decode(credentials).partition(b":")[2]
        except ValueError:
            pass
    return b""


def _is_loopback(address: str) -> bool:
    """Return whether `address` (HOST or HOST:PORT) is a loopback address or "localhost"."""
    host, _, port = address.rpartition(":")
    host = (host if port.isdigit() else address).strip("[]").lower()
    try:
        return ipaddress.ip_address(host).is_loopback
    except ValueError:
        return host == "localhost"
