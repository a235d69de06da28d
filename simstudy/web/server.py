"""Serving the calculator."""

import socket
from collections.abc import Callable
from ipaddress import ip_address

import uvicorn
from starlette.datastructures import Headers
from starlette.responses import PlainTextResponse
from starlette.types import ASGIApp, Receive, Scope, Send

from simstudy.core.errors import InputError


def run_server(app: ASGIApp, host: str, port: int, on_listen: Callable[[str, bool], None]) -> None:
    """Serve until Ctrl-C. `on_listen` receives the URL, and whether the address is loopback."""
    try:
        family = socket.AF_INET6 if ":" in host else socket.AF_INET
        listener = socket.create_server((host, port), family=family)
    except (OSError, OverflowError) as error:
        raise InputError(
            f"Cannot listen on {host}, port {port}: {error}. Choose another --port, or 0 for any."
        ) from None
    with listener:
        address, port = listener.getsockname()[:2]
        is_loopback = ip_address(address).is_loopback
        url_host = f"[{address}]" if ":" in address else address
        if is_loopback:
            app = _require_same_origin(app, {url_host, "localhost"})
        on_listen(f"http://{url_host}:{port}", is_loopback)
        config = uvicorn.Config(app, log_level="warning", access_log=False)
        uvicorn.Server(config).run([listener])


def _require_same_origin(app: ASGIApp, allowed_hosts: set[str]) -> ASGIApp:
    """Reject cross-origin requests: any site in the user's browser can reach loopback."""

    async def filter_request(scope: Scope, receive: Receive, send: Send) -> None:
        if scope["type"] == "lifespan" or _is_same_origin(Headers(scope=scope), allowed_hosts):
            await app(scope, receive, send)
        elif scope["type"] == "websocket":
            await send({"type": "websocket.close"})
        else:
            response = PlainTextResponse("Open the address that simstudy printed.", 403)
            await response(scope, receive, send)

    return filter_request


def _is_same_origin(headers: Headers, allowed_hosts: set[str]) -> bool:
    host = headers.get("host", "")
    # The port is ignored, as a tunnel may change it.
    is_allowed = host in allowed_hosts or host.rpartition(":")[0] in allowed_hosts
    return is_allowed and headers.get("origin", f"http://{host}") == f"http://{host}"
