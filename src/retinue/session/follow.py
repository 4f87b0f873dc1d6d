"""Following a session that another holder runs, so that its listeners hear what that one's do."""

import asyncio
import heapq
from collections.abc import Awaitable, Callable, Iterator
from contextlib import contextmanager, suppress

from retinue.events import Event, ModelReplied, Retrying, TextDelta
from retinue.journal import Journal
from retinue.runtime.run import Listener

POLL = 0.05
"""Seconds between looks at a journal that gives no notice of a change."""
RECHECK = 1.0
"""Seconds between looks at a journal that gives notices.

A notice can be lost, and a process that dies gives none.
"""


class Follower:
    """Passes another holder's events and deltas to listeners, in order and once each.

    Each `Session` has one, since its operations may follow side by side.
    """

    def __init__(self, listeners: list[Listener]) -> None:
        self._listeners = listeners
        self.told = 0
        """The number of the last event that the listeners have heard."""
        self._watching: list[asyncio.Event] = []
        self._heard: list[Event] = []
        self._text: dict[str, list[str]] = {}
        self._replied: dict[str, float] = {}

    @contextmanager
    def watching(self, journal: Journal, session: str) -> Iterator[Callable[[], Awaitable[None]]]:
        """Gives a function that waits until the session may have changed."""
        changed = asyncio.Event()

        def hear(delta: Event | None) -> None:
            changed.set()
            if delta and self._listeners and self._watching[:1] == [changed]:
                self._heard.append(delta)

        async def wait() -> None:
            with suppress(TimeoutError):
                async with asyncio.timeout(RECHECK if journal.spans_machines else POLL):
                    await changed.wait()
            changed.clear()

        self._watching.append(changed)
        try:
            with journal.watch(session, hear):
                yield wait
        finally:
            self._watching.remove(changed)
            if not self._watching:
                self._heard = []
                self._text = {}
                self._replied = {}

    def start_after(self, cursor: int, backlog: list[Event]) -> None:
        """Start after a cursor and a backlog of events, which the reader is given as they are."""
        self.told = backlog[-1].seq if backlog else cursor
        self._replied = {e.path: e.time for e in backlog if isinstance(e, ModelReplied)}

    def take_deltas(self) -> list[Event]:
        """Return and clear the deltas heard so far.

        Call it before reading the journal, which then holds all that came before them.
        """
        heard = self._heard
        self._heard = []
        return heard

    def tell(self, stored: list[Event], deltas: list[Event]) -> None:
        for event in heapq.merge(deltas, stored, key=lambda event: event.time):
            if event.seq <= self.told and (event.seq or self._is_late(event)):
                continue
            self.told = event.seq or self.told
            if isinstance(event, TextDelta):
                self._text.setdefault(event.path, []).append(event.text)
            elif isinstance(event, Retrying):
                self._text.pop(event.path, None)
            elif isinstance(event, ModelReplied):
                self._finish_text(event)
            self._say(event)

    def _is_late(self, delta: Event) -> bool:
        return delta.time <= self._replied.get(delta.path, 0)

    def _finish_text(self, event: ModelReplied) -> None:
        """Send the rest of a reply's text as one delta.

        A reply can be read before its last deltas come, and SQLite carries none.
        """
        self._replied[event.path] = event.time
        seen = "".join(self._text.pop(event.path, ()))
        whole = event.reply.text
        if whole != seen and whole.startswith(seen):
            self._say(
                TextDelta(whole[len(seen) :], event.message_id, path=event.path, time=event.time)
            )

    def _say(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)
