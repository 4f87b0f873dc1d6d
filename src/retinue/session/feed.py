"""The one way to follow a session: its stored events, and its text as that is written."""

import asyncio
from collections.abc import AsyncGenerator, Awaitable
from contextlib import suppress
from typing import Any

from msgspec import Struct

from retinue.errors import UnknownSession
from retinue.events import Event, ModelReplied, Retrying, Submitted, TextDelta
from retinue.session.follow import Follower
from retinue.session.session import Session
from retinue.session.store import Label, Store

POLL = 0.25
"""Seconds between a reader's looks for what other processes have stored."""
BACKLOG = 1000
"""The most events that wait for one reader.

Past that it misses deltas, and reads on from the store.
"""


class _Relayed(Struct):
    """A session that this process is running."""

    relays: list[object] = []
    """A token for each action being relayed.

    They all see the same events, so only the first passes them on.
    """
    writing: dict[str, list[TextDelta]] = {}
    """By path: the text so far of a reply that is being written."""


class Feed:
    """Gives any number of readers the events of a store's sessions, wherever those run."""

    def __init__(self, store: Store) -> None:
        self._store = store
        self._readers: dict[str, set[asyncio.Queue[Event | None]]] = {}
        self._relayed: dict[str, _Relayed] = {}

    def is_relaying(self, session: str) -> bool:
        return session in self._relayed

    async def relay(self, session: Session[Any], action: Awaitable[Any]) -> AsyncGenerator[Event]:
        """Yield the events of `session.stream(action)`, and pass each to the session's readers."""
        relayed = self._relayed.setdefault(session.id, _Relayed())
        relayed.relays.append(own := object())
        try:
            async for event in session.stream(action):
                if relayed.relays[0] is own and not isinstance(event, Submitted):
                    self._pass_on(session.id, relayed, event)
                yield event
        finally:
            relayed.relays.remove(own)
            if not relayed.relays:
                del self._relayed[session.id]

    async def follow(
        self, session: str, after: int = 0, owner: Label | None = None, *, may_be_new: bool = False
    ) -> AsyncGenerator[Event]:
        """The events above `after`, the text that is being written, and all that follows.

        With `may_be_new`, a session that does not exist yet is waited for.
        """
        live: asyncio.Queue[Event | None] = asyncio.Queue()
        for deltas in self._relayed.get(session, _Relayed()).writing.values():
            last = deltas[-1]
            text = "".join(delta.text for delta in deltas)
            live.put_nowait(TextDelta(text, last.message_id, path=last.path, time=last.time))

        def hear(delta: Event | None) -> None:
            if not self.is_relaying(session) and live.qsize() < BACKLOG:
                live.put_nowait(None)  # What was stored before it comes first.
                if delta:
                    live.put_nowait(delta)

        async def stored_after(seq: int) -> list[Event]:
            try:
                return await self._store.events(session, after=seq, owner=owner)
            except UnknownSession:
                if may_be_new:
                    return []
                raise

        readers = self._readers.setdefault(session, set())
        readers.add(live)
        told: list[Event] = []
        follower = Follower([told.append])
        try:
            with self._store.journal.watch(session, hear):
                told += await stored_after(after)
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
                        follower.tell(await stored_after(follower.told), [])
                    else:
                        follower.tell([event], [])
        finally:
            readers.discard(live)
            if not readers:
                del self._readers[session]

    def _pass_on(self, session: str, relayed: _Relayed, event: Event) -> None:
        if isinstance(event, TextDelta):
            relayed.writing.setdefault(event.path, []).append(event)
        elif isinstance(event, ModelReplied | Retrying):
            relayed.writing.pop(event.path, None)
        for reader in self._readers.get(session, ()):
            if reader.qsize() < BACKLOG:
                reader.put_nowait(event)
