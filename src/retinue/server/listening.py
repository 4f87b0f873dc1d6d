"""An HTTP listener: on loopback unless told otherwise, and closed to whoever lacks the token."""

import hmac
import logging
import os
import secrets
import signal
import socket
import sys
from typing import Any

from retinue.errors import ConfigError
from retinue.extras import needs

with needs("server"):
    import uvicorn
    from starlette.middleware.body_limit import RequestBodyLimitMiddleware
    from starlette.responses import PlainTextResponse
    from starlette.types import ASGIApp, Receive, Scope, Send

log = logging.getLogger("retinue")

MAX_BODY = 4 * 2**20


def guarded(app: ASGIApp, token: str) -> ASGIApp:
    """No page can send the token unless it knows it, so this also stops cross-site requests."""
    expected = f"Bearer {token}".encode()
    limited = RequestBodyLimitMiddleware(app, max_body_size=MAX_BODY)

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        given = dict(scope.get("headers", ())).get(b"authorization", b"")
        if scope["type"] == "lifespan" or hmac.compare_digest(given, expected):
            return await limited(scope, receive, send)
        refusal = PlainTextResponse(
            "A bearer token is needed.", 401, {"WWW-Authenticate": "Bearer"}
        )
        await refusal(scope, receive, send)

    return guard


def bind(host: str, port: int) -> tuple[socket.socket, str]:
    try:
        listener = socket.create_server(
            (host, port), family=socket.AF_INET6 if ":" in host else socket.AF_INET
        )
    except (OSError, OverflowError) as error:
        raise ConfigError(
            f"Cannot listen on {host}:{port}: {error}. Choose another --port."
        ) from None
    return listener, f"http://{f'[{host}]' if ':' in host else host}:{listener.getsockname()[1]}"


def listen(app: Any, listener: socket.socket, url: str) -> None:
    """The token is `$RETINUE_TOKEN`, else a new one, which is printed."""
    if not (token := os.environ.pop("RETINUE_TOKEN", "").strip()):
        log.warning(f"Token: {(token := secrets.token_urlsafe(24))}")
    log.warning(f"Listening on {url}")
    config = uvicorn.Config(guarded(app, token), log_level="warning", timeout_graceful_shutdown=2)
    # uvicorn raises the signal again once it has stopped. An exit lets child processes be ended.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    uvicorn.Server(config).run([listener])
