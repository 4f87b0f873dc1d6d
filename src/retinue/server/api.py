"""The HTTP API. It has no guard of its own: `listening.guarded` or your own service adds that."""

import asyncio
import re
from collections.abc import AsyncIterator, Awaitable
from contextlib import suppress
from typing import Annotated, Any
from urllib.parse import unquote

import msgspec
from msgspec.structs import asdict

from retinue import __version__, errors
from retinue.errors import needs
from retinue.graph import draw
from retinue.journal import StoredStatus
from retinue.messages import Json, well_formed
from retinue.server.site import Site
from retinue.server.views import call_view, session_view
from retinue.session.pages import TURNS, read_page
from retinue.session.session import Session

with needs("server"):
    from fastapi import FastAPI, Header, HTTPException, Query, Request
    from fastapi.exceptions import RequestValidationError
    from fastapi.responses import Response
    from pydantic import BaseModel
    from sse_starlette import EventSourceResponse, ServerSentEvent
    from starlette.convertors import Convertor, register_url_convertor
    from starlette.types import ASGIApp, Receive, Scope, Send

MAX_STREAMS = 1000
KEEP_ALIVE = 15.0
"""Seconds between the comments that keep a proxy from closing a quiet stream."""
SESSIONS = "/api/sessions/"
SESSION = SESSIONS + "{id:retinue_session}"
Key = Annotated[str | None, Header(alias="Idempotency-Key", max_length=200)]
Position = Annotated[int, Header(alias="Last-Event-ID", ge=0, le=2**40)]
_STATUSES = (
    (errors.UnknownSession | errors.UnknownRequest, 404),
    (errors.AlreadyAnswered | errors.KeyReused, 409),
    (errors.ConfigError | errors.RequestError, 422),
    (Exception, 503),
)


class Message(BaseModel, extra="forbid"):
    prompt: str


class Approval(BaseModel, extra="forbid"):
    arguments: Json | None = None
    always: bool = False


class Denial(BaseModel, extra="forbid"):
    reason: str = ""


class Answer(BaseModel, extra="forbid"):
    text: str


class _SessionId(Convertor[str]):
    """A session's id in a path that `_keep_escapes` has prepared. It may hold slashes."""

    regex = ".+"

    def convert(self, value: str) -> str:
        return unquote(value)

    def to_string(self, value: str) -> str:
        return _escaped(value)


register_url_convertor("retinue_session", _SessionId())


def _escaped(segment: str) -> str:
    return segment.replace("%", "%25").replace("/", "%2F")


def _keep_escapes(app: ASGIApp) -> ASGIApp:
    """Middleware that keeps `%2F` in a session's path, so that `a%2Fevents` is not a's stream."""

    async def route(scope: Scope, receive: Receive, send: Send) -> None:
        prefix, found, rest = scope.get("path", "").partition(SESSIONS)
        if found:
            raw = (scope.get("raw_path") or b"").decode(errors="replace").partition(SESSIONS)[2]
            # A server may give no raw path, and a middleware may have changed only the other.
            segments = map(unquote, raw.split("/")) if unquote(raw) == rest else rest.split("/")
            scope = {**scope, "path": prefix + SESSIONS + "/".join(map(_escaped, segments))}
        await app(scope, receive, send)

    return route


def api(site: Site) -> FastAPI:
    """Build the app of the HTTP API.

    Mounted in another app, its lifespan does not run, so enter `site.host` in that app's.
    """
    app = FastAPI(title="retinue", version=__version__, docs_url=None, redoc_url=None)
    app.router.lifespan_context = site.lifespan
    app.add_middleware(_keep_escapes)
    _add_errors(app)
    _add_actions(app, site)
    _add_stream(app, site)
    _add_views(app, site)
    return app


def _json(value: Any, status: int = 200) -> Response:
    return Response(msgspec.json.encode(value), status, media_type="application/json")


def _add_errors(app: FastAPI) -> None:
    @app.exception_handler(errors.RetinueError)
    async def refuse(request: Request, error: Exception) -> Response:
        status = next(status for kind, status in _STATUSES if isinstance(error, kind))
        return _json({"detail": str(error)}, status)

    @app.exception_handler(RequestValidationError)
    async def reject(request: Request, error: RequestValidationError) -> Response:
        problems = (f"{'.'.join(map(ascii, e['loc']))}: {e['msg']}" for e in error.errors())
        return _json({"detail": "; ".join(problems).replace("'", "")}, 422)


def _add_actions(app: FastAPI, site: Site) -> None:
    host = site.host
    settling = f"{SESSION}/requests/{{request}}"

    async def carry_out(session: Session[Any], action: Awaitable[Any], wait: bool) -> Response:
        work = await host.start(session, action)
        if wait:
            return _json((await asyncio.shield(work)).to_json())
        return _json({"session": session.id}, 202)

    async def send_once(
        session: Session[Any], prompt: str, key: str | None, wait: bool
    ) -> Response:
        with suppress(errors.UnknownSession):
            if key and not wait and await _prompt_under(session, key) == well_formed(prompt):
                return _json({"session": session.id}, 202)  # A repeat stores nothing to wait for.
        return await carry_out(session, session.send(prompt, key=key), wait)

    @app.post("/api/sessions", status_code=202)
    async def start(message: Message, key: Key = None, wait: bool = False) -> Response:
        """Start a session. With `wait`, any action answers 200 with its result, once at rest."""
        session = site.new(await site.id_for(key) if key else None)
        return await send_once(session, message.prompt, key, wait)

    @app.post(f"{SESSION}/messages", status_code=202)
    async def send(id: str, message: Message, key: Key = None, wait: bool = False) -> Response:
        session = await host.open(id)
        return await send_once(session, message.prompt, key, wait)

    @app.post(f"{settling}/approve", status_code=202)
    async def approve(id: str, request: str, how: Approval, wait: bool = False) -> Response:
        """`arguments`, if given, replace the call's."""
        session = await host.open(id)
        action = session.approve(request, how.arguments, always=how.always)
        return await carry_out(session, action, wait)

    @app.post(f"{settling}/deny", status_code=202)
    async def deny(id: str, request: str, why: Denial, wait: bool = False) -> Response:
        session = await host.open(id)
        return await carry_out(session, session.deny(request, why.reason), wait)

    @app.post(f"{settling}/answer", status_code=202)
    async def answer(id: str, request: str, given: Answer, wait: bool = False) -> Response:
        session = await host.open(id)
        return await carry_out(session, session.answer(request, given.text), wait)

    @app.post(f"{SESSION}/cancel", status_code=202)
    async def cancel(id: str, wait: bool = False) -> Response:
        session = await host.open(id)
        return await carry_out(session, session.cancel(), wait)

    @app.post(f"{SESSION}/resume", status_code=202)
    async def resume(id: str, wait: bool = False) -> Response:
        session = await host.open(id)
        return await carry_out(session, session.resume(), wait)


async def _prompt_under(session: Session[Any], key: str) -> str | None:
    reader = session.store.reader(session.id)
    history = await reader.open()
    turn = await reader.turn(history, key)
    sent = turn.turn.message if turn else history.queue.get(key)
    return sent.prompt if sent else None


def _add_views(app: FastAPI, site: Site) -> None:
    @app.get("/health")
    async def health() -> Response:
        if site.project.is_gone:
            return _json({"status": "Its folder has been removed. Restart it."}, 503)
        return _json({"status": "ok"})

    @app.get("/api/sessions")
    async def sessions(
        status: StoredStatus | None = None, limit: Annotated[int, Query(ge=1, le=1000)] = 50
    ) -> Response:
        """The latest first."""
        return _json(await site.sessions(status, limit))

    @app.get(f"{SESSION}/call")
    async def call(id: str, path: str) -> Response:
        """One call's arguments, result, tokens and cost."""
        await site.info(id)
        reader = site.host.store.reader(id)
        view = None
        if number := re.match(r"turn\.([1-9][0-9]{0,8})(/|$)", path):
            page = await read_page(reader, int(number[1]) + 1, 1)
            own = iter(await reader.whole([one for one in page.events if one.path == path]))
            events = [next(own) if one.path == path else one for one in page.events]
            view = await asyncio.to_thread(call_view, events, path)
        if view is None:
            raise HTTPException(404, "There is no such call.")
        return _json(view)

    @app.get(SESSION)  # It matches whatever follows an id too, so it is the last of a session's.
    async def show(
        id: str,
        before: Annotated[int | None, Query(ge=1, le=10**9)] = None,
        limit: Annotated[int, Query(ge=1, le=200)] = TURNS,
    ) -> Response:
        """Its latest result, and the replies and calls of its latest turns or those before one."""
        info = await site.info(id)
        page = await read_page(site.host.store.reader(id), before, limit)
        return _json(await asyncio.to_thread(session_view, info, page))

    @app.get("/api/requests")
    async def requests() -> Response:
        """What waits for a person."""
        return _json(
            [
                asdict(request) | {"session": info.id, "title": info.title}
                for info, request in await site.host.requests(where=site.has)
            ]
        )

    @app.get("/api/team")
    async def team() -> Response:
        main = site.new().agent
        diagram = draw(main, "tree", site.project.permissions(main.name))
        return _json({"name": main.name, "diagram": diagram, "files": site.files})


def _add_stream(app: FastAPI, site: Site) -> None:
    streams = 0

    async def frames(id: str, after: int) -> AsyncIterator[ServerSentEvent]:
        nonlocal streams
        streams += 1
        try:
            yield ServerSentEvent(comment="open", sep="\n")
            async for event in site.host.events(id, after=after):
                data = msgspec.json.encode(event).decode()
                yield ServerSentEvent(data, id=str(event.seq) if event.seq else None, sep="\n")
        finally:
            streams -= 1

    @app.get(f"{SESSION}/events")
    async def events(id: str, after: Position = 0) -> Response:
        """Server-sent events, until the client leaves."""
        await site.info(id)
        if streams >= MAX_STREAMS:
            raise HTTPException(429, f"{MAX_STREAMS} streams are open. Close one.")
        return EventSourceResponse(frames(id, after), ping=KEEP_ALIVE, sep="\n")
