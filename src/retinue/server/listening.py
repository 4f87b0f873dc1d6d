"""An HTTP listener: on loopback unless told otherwise, and closed to whoever lacks the token."""

import asyncio
import hmac
import logging
import os
import re
import secrets
import signal
import socket
import sys
from collections.abc import Mapping
from urllib.parse import urlsplit

from retinue.errors import needs

with needs("server"):
    import uvicorn
    from starlette.datastructures import Headers
    from starlette.middleware.body_limit import RequestBodyLimitMiddleware
    from starlette.responses import PlainTextResponse
    from starlette.types import ASGIApp, Message, Receive, Scope, Send

log = logging.getLogger("retinue")

MAX_BODY = 4 * 2**20


_LOOPBACK = ("127.0.0.1", "localhost", "::1")
_POLICY = (
    "default-src 'self'; img-src data:; base-uri 'none'; form-action 'none'; frame-ancestors 'none'"
)
_HEADERS = [
    (b"content-security-policy", _POLICY.encode()),
    (b"x-content-type-options", b"nosniff"),
    (b"referrer-policy", b"no-referrer"),
]


def token_from(variable: str, label: str) -> str:
    """Take a token from a variable, or else make one and print it.

    The variable leaves the environment, so no child process gets it.
    """
    if not (token := os.environ.pop(variable, "").strip()):
        log.warning(f"{label}: {(token := secrets.token_urlsafe(24))}")
    return token


def guarded(
    app: ASGIApp, url: str, token: str, lesser: Mapping[str, str | None] | None = None
) -> ASGIApp:
    """Wrap an app with checks of the host, the origin, the bearer token and the body's size.

    `lesser` maps a path to another token that opens it, or to None if it needs none.
    """
    limited = RequestBodyLimitMiddleware(app, max_body_size=MAX_BODY)
    own = urlsplit(url)

    def refusal(path: str, headers: Headers) -> tuple[str, int] | None:
        host = headers.get("host", "")
        if own.hostname in _LOOPBACK and re.sub(r":\d+$|[][]", "", host) not in _LOOPBACK:
            return "That Host is not this server's. Behind a proxy, give --url.", 421
        if (origin := headers.get("origin")) and origin.partition("//")[2] not in (
            host,
            own.netloc,
        ):
            return "Requests from other sites are refused.", 403
        if (other := (lesser or {}).get(path, token)) is None:
            return None
        given = headers.get("authorization", "").encode()
        if any(hmac.compare_digest(given, f"Bearer {one}".encode()) for one in (token, other)):
            return None
        return "A bearer token is needed.", 401

    async def guard(scope: Scope, receive: Receive, send: Send) -> None:
        started = False

        async def with_headers(message: Message) -> None:
            nonlocal started
            if message["type"] == "http.response.start":
                started = True
                message["headers"] = [*message.get("headers", ()), *_HEADERS]
            await send(message)

        if scope["type"] != "lifespan" and (why := refusal(scope["path"], Headers(scope=scope))):
            refused = PlainTextResponse(*why, {"WWW-Authenticate": "Bearer"})
            return await refused(scope, receive, send)
        try:
            await limited(scope, receive, with_headers)
        except asyncio.CancelledError:  # The server is stopping, and this request would never end.
            if scope["type"] != "http":
                raise
            if started:
                return await send({"type": "http.response.body"})
            await PlainTextResponse("The server is stopping.", 503)(scope, receive, send)

    return guard


def listen(app: ASGIApp, listener: socket.socket, url: str) -> None:
    log.warning(f"Listening on {url}")
    config = uvicorn.Config(app, log_level="warning", timeout_graceful_shutdown=2)
    # uvicorn raises the signal again once it has stopped. An exit lets child processes be ended.
    signal.signal(signal.SIGTERM, lambda *_: sys.exit(0))
    uvicorn.Server(config).run([listener])
