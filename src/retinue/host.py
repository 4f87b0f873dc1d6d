"""Sessions that run in the background of a server, whoever is or is not watching."""

import asyncio
import logging
from collections.abc import AsyncIterator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

from retinue.errors import InvalidAnswer, UnknownSession
from retinue.events import (
    Answered,
    AnswerRejected,
    Event,
    ModelReplied,
    Request,
    Retrying,
    Submitted,
    TextDelta,
)
from retinue.following import Follower
from retinue.journal import SessionInfo
from retinue.result import Result
from retinue.session import Session
from retinue.store import Location, Store

log = logging.getLogger("retinue")

POLL = 0.25
"""Seconds between a reader's looks for what other processes have stored."""
BACKLOG = 1000
"""Events that wait for one reader. Past that it misses deltas, and reads on from the store."""
CHECK = 2.0
"""Seconds after which an answer counts as taken, if its call has said nothing."""
EVERY = 10**9


class Host:
    """Enter it with `async with`: that resumes interrupted sessions, and leaving suspends them.

    `reopen` rebuilds a stored session, or returns None for one that is not this application's.
    """

    def __init__(
        self, reopen: Callable[[SessionInfo], Session[Any] | None], store: Store | Location = None
    ) -> None:
        self._reopen = reopen
        self.store = store if isinstance(store, Store) else Store(store)
        self._running: dict[asyncio.Task[None], Session[Any]] = {}
        self._readers: dict[str, set[asyncio.Queue[Event | None]]] = {}
        self._pending: dict[str, tuple[float, list[Request]]] = {}
        """Of paused sessions, as of their last change, since an inbox is read again and again."""
        self._writing: dict[str, dict[str, list[Event]]] = {}
        """By session and path: the text so far of the replies that are being written."""
        self._relays: dict[str, list[object]] = {}

    async def __aenter__(self) -> Self:
        for info in await self.store.sessions(status="interrupted", limit=EVERY):
            try:
                if (session := self._reopen(info)) and not session.cluster:
                    await self.start(session, session.resume())
            except Exception as error:
                log.warning(f"Session {info.id} was not resumed: {error!r}")
        return self

    async def __aexit__(self, *_: object) -> None:
        await asyncio.gather(*(session.suspend() for session in self._running.values()))
        await asyncio.gather(*self._running)

    async def open(self, session: str, *, owner: str | None = None) -> Session[Any]:
        if (found := self._reopen(await self.store.info(session, owner=owner))) is None:
            raise UnknownSession(f"There is no session {session} here.")
        return found

    async def start(
        self, session: Session[Any], action: Awaitable[Result[Any]]
    ) -> "asyncio.Future[Result[Any]]":
        """Return once the action is stored, with its future; or raise why it was refused."""
        stored: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        # The relay is scheduled first, so it listens before the work's first step.
        relay = asyncio.create_task(self._relay(session, lambda: work, stored))
        work = asyncio.ensure_future(action)
        self._running[relay] = session
        relay.add_done_callback(self._running.pop)
        if rejection := await stored:
            raise InvalidAnswer(rejection)
        if work.done():
            work.result()
        return work

    async def requests(self, *, owner: str | None = None) -> list[tuple[SessionInfo, Request]]:
        """The open requests of the latest thousand sessions that wait, and of those that run."""
        found = []
        for status in ("paused", "running"):
            for info in await self.store.sessions(owner=owner, status=status, limit=1000):
                updated, pending = self._pending.get(info.id, (None, []))
                if updated != info.updated or status == "running":
                    pending = await self.store.pending(info.id)
                if status == "paused":
                    self._pending[info.id] = info.updated, pending
                found += [(info, request) for request in pending]
        if len(self._pending) > 10_000:
            self._pending.clear()
        return found

    async def events(
        self, session: str, *, after: int = 0, owner: str | None = None
    ) -> AsyncIterator[Event]:
        """The events above `after`, the text that is being written, and all that follows."""
        live: asyncio.Queue[Event | None] = asyncio.Queue()
        for path, deltas in self._writing.get(session, {}).items():
            text = "".join(getattr(delta, "text", "") for delta in deltas)
            live.put_nowait(TextDelta(text, path=path, time=deltas[-1].time))

        def hear(delta: Event | None) -> None:
            if session not in self._relays and live.qsize() < BACKLOG:
                live.put_nowait(None)  # What was stored before it comes first.
                if delta:
                    live.put_nowait(delta)

        readers = self._readers.setdefault(session, set())
        readers.add(live)
        told: list[Event] = []
        follower = Follower([told.append])
        try:
            with self.store.journal.watch(session, hear):
                told += await self.store.events(session, after=after, owner=owner)
                follower.start_after(after, told)
                while True:
                    for one in told:
                        yield one
                    told.clear()
                    event = None
                    with suppress(TimeoutError):
                        async with asyncio.timeout(POLL):
                            event = await live.get()
                    if event is None or event.seq > follower.told + 1:
                        follower.tell(await self.store.events(session, after=follower.told), [])
                    else:
                        follower.tell([event], [])
        finally:
            readers.discard(live)
            if not readers:
                del self._readers[session]

    async def _relay(
        self,
        session: Session[Any],
        work: Callable[[], Awaitable[Result[Any]]],
        stored: "asyncio.Future[str]",
    ) -> None:
        writing, answered = self._writing.setdefault(session.id, {}), ""
        relays = self._relays.setdefault(session.id, [])
        relays.append(stored)

        def settle(rejection: str = "") -> None:
            if not stored.done():
                stored.set_result(rejection)

        try:
            async for event in session.stream(work()):
                if isinstance(event, Submitted):  # It is stored, though every worker may be busy.
                    asyncio.get_running_loop().call_later(CHECK, settle)
                    continue
                if isinstance(event, Answered):  # Its call checks it, and may yet reject it.
                    answered = event.path
                    asyncio.get_running_loop().call_later(CHECK, settle)
                elif event.path.startswith(answered):
                    settle(event.reason if isinstance(event, AnswerRejected) else "")
                if relays[0] is not stored:  # It follows what an earlier one already relays.
                    continue
                if isinstance(event, TextDelta):
                    writing.setdefault(event.path, []).append(event)
                elif isinstance(event, ModelReplied | Retrying):
                    writing.pop(event.path, None)
                for reader in self._readers.get(session.id, ()):
                    if reader.qsize() < BACKLOG:
                        reader.put_nowait(event)
        except Exception as error:
            if stored.done() and not isinstance(error, InvalidAnswer):
                log.warning(f"Session {session.id}: {error}")
        finally:
            settle()
            relays.remove(stored)
            if not relays:
                del self._relays[session.id], self._writing[session.id]
