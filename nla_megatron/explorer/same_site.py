"""Keeping other sites' pages out. A browser lets any page send requests to loopback."""

import contextlib
import ipaddress
import socket
from urllib.parse import urlsplit

from quart import Quart, Response, request

from nla_megatron.serving.client import API_KEY_VARIABLE
from nla_megatron.serving.gate import refusal

_HEADERS = {
    "Content-Security-Policy": "default-src 'self'; img-src data:; frame-ancestors 'none'",
    "Cross-Origin-Resource-Policy": "same-origin",
    "X-Content-Type-Options": "nosniff",
    "Cache-Control": "no-cache",  # or an upgrade would meet the scripts of the release before
}


def keep_other_sites_out(app: Quart, host: str, *, has_key: bool) -> None:
    own_names = {"localhost", host.lower(), socket.gethostname().lower()}

    @app.before_request
    async def check_sender() -> Response | None:
        # A site can point its own name at this machine, and is then of the page's own origin.
        name = urlsplit(f"//{request.host}").hostname or ""
        if not (has_key or name in own_names or _is_address(name)):
            return refusal(403, f"to be reached as {name}, this server needs {API_KEY_VARIABLE}.")
        if request.method == "POST" and _is_from_another_site():
            return refusal(403, "only this server's own page may call it.")
        return None

    @app.after_request
    async def add_headers(response: Response) -> Response:
        response.headers.update(_HEADERS)
        return response


def _is_from_another_site() -> bool:
    # The first also holds behind a proxy, but browsers send it only to loopback and over TLS.
    if site := request.headers.get("Sec-Fetch-Site"):
        return site != "same-origin"
    origin = request.headers.get("Origin")
    return origin is not None and origin.partition("://")[2] != request.host


def _is_address(name: str) -> bool:
    with contextlib.suppress(ValueError):
        ipaddress.ip_address(name)
        return True
    return False
