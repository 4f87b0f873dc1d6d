"""Sessions that run in the background of a server, whoever is or is not watching."""

import asyncio
import time
from collections.abc import AsyncGenerator, Awaitable, Callable
from contextlib import suppress
from typing import Any, Self

from retinue.errors import InvalidAnswer, StoreError, UnknownSession
from retinue.events import (
    Answered,
    AnswerRejected,
    Event,
    Request,
    StateChanged,
    Submitted,
)
from retinue.journal import UNFINISHED, SessionInfo, StoredStatus
from retinue.runtime.masking import log_failure
from retinue.session.feed import Feed
from retinue.session.result import Result
from retinue.session.session import Session, runner_of
from retinue.session.store import Label, Location, Store

CHECK = 2.0
"""Seconds after which an answer counts as taken, if its call has said nothing."""
SWEEP, RETRY = 1.0, 60.0
"""Seconds between looks for sessions that nobody runs, and between tries of one that fails."""
REMEMBERED = 10_000
"""Sessions whose requests are kept, beyond those of the last inbox that was read."""
EVERY = 10**9


class Host:
    """Runs a store's sessions in the background of a server.

    Enter it with `async with`. It takes over interrupted sessions, and leaving suspends its own.
    `reopen` rebuilds a stored session, or returns None for one that is not this application's.
    """

    def __init__(
        self, reopen: Callable[[SessionInfo], Session[Any] | None], store: Store | Location = None
    ) -> None:
        self._reopen = reopen
        self.store = store if isinstance(store, Store) else Store(store)
        self._running: dict[asyncio.Task[None], Session[Any]] = {}
        self._feed = Feed(self.store)
        self._pending: dict[str, tuple[float, list[Request]]] = {}
        """The requests of paused sessions, cached since an inbox is read again and again.

        Each entry is as of its session's last change.
        """
        self._tried: dict[str, float] = {}
        """When this host last tried to run each interrupted session, if it could not."""

    async def __aenter__(self) -> Self:
        await asyncio.gather(*await self._take_over())
        self._sweeping = asyncio.create_task(self._sweep())
        return self

    async def __aexit__(self, *_: object) -> None:
        self._sweeping.cancel()
        await asyncio.wait([self._sweeping])
        suspends = [session.suspend() for session in self._running.values()]
        await asyncio.gather(*suspends, return_exceptions=True)  # One may have been deleted.
        await asyncio.gather(*self._running)

    async def open(self, session: str, *, owner: Label | None = None) -> Session[Any]:
        if (found := self._reopen(await self.store.info(session, owner=owner))) is None:
            raise UnknownSession(f"There is no session {session} here.")
        return found

    async def start(
        self, session: Session[Any], action: Awaitable[Result[Any]]
    ) -> asyncio.Future[Result[Any]]:
        """Start an action, and return its future once it is stored; or raise why it was refused."""
        work, stored = self._launch(session, action)
        if rejection := await stored:
            raise InvalidAnswer(rejection)
        if work.done():
            work.result()
        return work

    async def requests(
        self, *, owner: Label | None = None, where: Callable[[SessionInfo], bool] | None = None
    ) -> list[tuple[SessionInfo, Request]]:
        """Every open request, or those of the sessions for which `where` is true."""
        found = {}
        statuses: list[StoredStatus] = [*UNFINISHED, "paused"]
        for status in statuses:
            for info in await self.store.sessions(owner=owner, status=status, limit=EVERY):
                if where is None or where(info):
                    with suppress(UnknownSession):  # It has just been deleted.
                        found[info.id] = info, await self._pending_in(info)
        if len(self._pending) > len(found) + REMEMBERED:
            self._pending = {key: self._pending[key] for key in self._pending.keys() & found}
        latest = sorted(found.values(), key=lambda pair: pair[0].updated, reverse=True)
        return [(info, request) for info, pending in latest for request in pending]

    def events(
        self, session: str, *, after: int = 0, owner: Label | None = None
    ) -> AsyncGenerator[Event]:
        """The events above `after`, the text that is being written, and all that follows."""
        return self._feed.follow(session, after, owner)

    async def _pending_in(self, info: SessionInfo) -> list[Request]:
        updated, pending = self._pending.get(info.id, (None, []))
        if updated != info.updated or info.status != "paused":
            await asyncio.sleep(0)  # A long inbox must not hold the event loop.
            try:
                pending = await self.store.pending(info.id)
            except StoreError as error:  # One damaged session must not hide the others.
                log_failure(f"Session {info.id} is left out of the inbox. {error}")
                return []
        if info.status == "paused":
            self._pending[info.id] = info.updated, pending
        return pending

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(SWEEP)
            with suppress(StoreError):  # The next look may find the store again.
                await self._take_over()

    async def _take_over(self) -> list[asyncio.Future[str]]:
        """Start the sessions that nobody runs. Each future is done once its session has begun."""
        left = await self.store.sessions(status="interrupted", limit=EVERY)
        left += await self.store.sessions(status="queued", limit=EVERY)
        now = time.monotonic()
        ids = {info.id for info in left}
        self._tried = {id: at for id, at in self._tried.items() if id in ids and at > now - RETRY}
        begun = []
        for info in left:
            if info.id in self._tried or self._feed.is_relaying(info.id):
                continue
            self._tried[info.id] = now
            try:
                if (session := self._reopen(info)) and not session.cluster:
                    begun.append(self._launch(session, self._go_on(session))[1])
            except Exception as error:
                log_failure(f"Session {info.id} was not resumed: {error!r}")
        return begun

    async def _go_on(self, session: Session[Any]) -> None:
        """Finish an interrupted session's work, and log any failure.

        Unlike `resume`, it does not try again what has failed under another host meanwhile.
        """
        try:
            await runner_of(session).work()
        except Exception as error:
            self._tried[session.id] = time.monotonic()
            log_failure(f"Session {session.id} was not resumed: {error!r}")
        else:
            self._tried.pop(session.id, None)

    def _launch[T](
        self, session: Session[Any], action: Awaitable[T]
    ) -> tuple[asyncio.Future[T], asyncio.Future[str]]:
        """Start an action.

        Returns its future, and one that is done once it is stored, with any rejection.
        """
        stored: asyncio.Future[str] = asyncio.get_running_loop().create_future()
        # The relay is scheduled first, so it listens before the work's first step.
        relay = asyncio.create_task(self._relay(session, lambda: work, stored))
        work = asyncio.ensure_future(action)
        self._running[relay] = session
        relay.add_done_callback(self._running.pop)
        return work, stored

    async def _relay(
        self,
        session: Session[Any],
        work: Callable[[], Awaitable[Any]],
        stored: asyncio.Future[str],
    ) -> None:
        answered = ""

        def settle(rejection: str = "") -> None:
            if not stored.done():
                stored.set_result(rejection)

        try:
            async for event in self._feed.relay(session, work()):
                if isinstance(event, Submitted):  # It is stored, though every worker may be busy.
                    asyncio.get_running_loop().call_later(CHECK, settle)
                    continue
                if isinstance(event, Answered):  # Its call checks it, and may yet reject it.
                    answered = event.path
                    asyncio.get_running_loop().call_later(CHECK, settle)
                elif event.path.startswith(answered) and not isinstance(event, StateChanged):
                    settle(event.reason if isinstance(event, AnswerRejected) else "")
        except Exception as error:
            if stored.done() and not isinstance(error, InvalidAnswer):
                log_failure(f"Session {session.id}: {error}")
        finally:
            settle()
