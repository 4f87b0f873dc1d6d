"""Reading a session from its journal: a snapshot and what follows it, and older parts on demand."""

import asyncio
import re
from collections.abc import AsyncIterator, Iterable, Sequence
from contextlib import suppress

from msgspec.structs import replace

from retinue.errors import StoreError, UnknownSession
from retinue.events import Event, Outcome
from retinue.journal import Cursor, Journal, PastTurn
from retinue.journal.blobs import fill, names_blob, parts_of, unloaded
from retinue.journal.codec import damaged, round_trip
from retinue.messages import Media, json_copy
from retinue.runtime.history.forgetting import past_turn
from retinue.runtime.history.history import History
from retinue.runtime.history.partial import PartialHistory
from retinue.runtime.history.records import CallRecord, turn_path
from retinue.runtime.history.snapshots import restored

PAGE = 200
"""Events that are read and folded at a time, between which other tasks get the event loop."""


class Reader:
    """One session of a journal, for reading. Given an owner, another owner's is missing."""

    def __init__(self, journal: Journal, session: str, owner: str | None = None) -> None:
        self._journal = journal
        self._session = session
        self._owner = owner

    async def open(self) -> History:
        """Load the session's history, from its snapshot if that can be used."""
        snapshot = await self._journal.snapshot(self._session, self._owner)
        if snapshot and (history := restored(snapshot)):
            with suppress(UnknownSession):  # The snapshot is not of these events.
                async for page in self.pages(history.cursor):
                    await self.fold(history, page)
                return history
        return await self.replay()

    async def replay(self) -> History:
        """Fold the session's history from all its events, with no turn forgotten."""
        history = History()
        async for page in self.pages(Cursor()):
            history.extend(page)
        return history

    async def catch_up(self, history: History) -> list[Event]:
        """Fold the events that a history lacks, and return them."""
        fresh = [event async for page in self.pages(history.cursor) for event in page]
        await self.fold(history, fresh)
        return fresh

    async def fold(self, history: History, fresh: Sequence[Event]) -> None:
        """Fold events that follow a history's. One of them may name a call that it forgot."""
        fresh = [event for event in fresh if event.seq > history.length]
        try:
            history.extend(fresh)
        except StoreError:
            if not history.forgotten:
                raise
            whole = History()
            async for page in self.pages(Cursor(), fresh[-1].seq):
                whole.extend(page)
            vars(history).update(vars(whole))

    async def pages(self, after: Cursor, last: int | None = None) -> AsyncIterator[list[Event]]:
        """The events after a cursor, up to `last` if that is given. No blob is loaded."""
        while True:
            size = PAGE if last is None else min(PAGE, last - after.seq)
            page = await self._journal.read(self._session, self._owner, after, size)
            yield page
            if len(page) < PAGE or page[-1].seq == last:
                return
            after = Cursor(page[-1].seq, page[-1].time)
            await asyncio.sleep(0)

    async def events(self, after: int = 0, last: int | None = None) -> list[Event]:
        """The events after one, with their attachments and results."""
        found: list[Event] = []
        async for page in self.pages(Cursor(after), last):
            found += await self.whole(page)
        return found

    async def whole(self, stored: Sequence[Event]) -> list[Event]:
        """These events with their blobs loaded, as copies where they have any."""
        found = [_copied(event) if names_blob(event) else event for event in stored]
        await self.load([part for event in found for part in parts_of(event)], keep_names=False)
        return found

    async def outcome(self, stored: Outcome) -> Outcome:
        """A whole copy of a history's outcome, for code that may change its value."""
        outcome = replace(stored, value=json_copy(stored.value))
        await self.load(outcome.media, keep_names=True)
        await self.load([outcome], keep_names=False)
        return outcome

    async def find_turn(self, history: History, which: str | int) -> PastTurn | None:
        """Where a turn's events are, by its message's token or by its number."""
        if record := _turn_in(history, which):
            place = past_turn(record)
            return place if record.outcome else place._replace(last=history.length)
        if history.forgotten:
            return await self._journal.past_turn(self._session, which)
        return None

    async def turn(self, history: History, which: str | int) -> CallRecord | None:
        """A turn, by its message's token or its number. A forgotten one is folded on its own."""
        if record := _turn_in(history, which):
            return record
        place = await self.find_turn(history, which)
        return await self._call_in(place, f"turn.{place.number}") if place else None

    async def past_call(self, history: History, path: str) -> CallRecord | None:
        """A call of a forgotten turn, which is folded on its own. Any text may be the path."""
        named = re.match(r"turn\.([0-9]{1,9})/", path)
        place = await self.find_turn(history, int(named[1])) if named else None
        return await self._call_in(place, path) if place else None

    async def _call_in(self, place: PastTurn, path: str) -> CallRecord | None:
        alone = PartialHistory()
        async for page in self.pages(Cursor(place.first - 1), place.last):
            for event in page:
                if turn_path(event.path) == turn_path(path):
                    alone.apply(event)
        return alone.calls.get(path)

    async def load(self, parts: Iterable[Media | Outcome], *, keep_names: bool) -> None:
        """Load the blobs that these name, in place."""
        if not (missing := unloaded(parts)):
            return
        names = {part.blob for part in missing}
        blobs = await self._journal.blobs(self._session, names)
        if len(blobs) < len(names):
            raise damaged(f"Session {self._session}", "an attachment or a result is gone")
        for part in unloaded(missing):  # Another task may have loaded some meanwhile.
            fill(part, blobs, keep_name=keep_names)


def _turn_in(history: History, which: str | int) -> CallRecord | None:
    return (
        history.turns.get(which) if isinstance(which, str) else history.calls.get(f"turn.{which}")
    )


def _copied(event: Event) -> Event:
    """Copy an event before its blobs are loaded.

    A history shares the parts of the events that it has folded, and must not get their blobs.
    """
    return round_trip(event)[1]
