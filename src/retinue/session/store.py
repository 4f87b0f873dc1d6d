"""Looking into a store without running anything."""

import asyncio
import os
import time
from contextlib import suppress
from datetime import timedelta
from uuid import UUID

from retinue.errors import ConfigError, StoreError
from retinue.events import Cancel, Event, Request
from retinue.journal import (
    Profile,
    SessionInfo,
    StoredStatus,
    acquire,
    default_location,
    open_journal,
)
from retinue.journal.base import without_password
from retinue.messages import well_formed
from retinue.runtime.history.reader import Reader

Location = str | os.PathLike[str] | None
Label = str | int | UUID
"""An owner or a key, as an application has it. It is stored as text."""
STOPPING = 5.0
"""Seconds that a running session gets to stop before it is deleted."""


def label_text(label: Label | None, what: str) -> str | None:
    """Convert an owner or a key to text.

    Raises `ConfigError` for a value whose text might differ the next time.
    """
    if label is None:
        return None
    if isinstance(label, Label) and not isinstance(label, bool):
        text = label if isinstance(label, str) else str(label)
        if "\0" not in text and text == well_formed(text):
            return text
    raise ConfigError(f"The {what} must be text, a whole number or a UUID, not {label!r:.100}.")


class Store:
    """Where sessions are kept: a SQLite file, a `postgresql://` URL or `":memory:"`.

    The default is `$RETINUE_STORE`, else the user's own file.
    Where a method is given an `owner`, another owner's session raises `UnknownSession`.
    """

    def __init__(self, location: Location = None) -> None:
        given = os.fspath(location or default_location())
        if given != ":memory:" and "://" not in given:
            given = os.path.realpath(os.path.expanduser(given))
        self.journal = open_journal(given)
        self.location = without_password(given) if "://" in given else given

    async def sessions(
        self, *, owner: Label | None = None, status: StoredStatus | None = None, limit: int = 100
    ) -> list[SessionInfo]:
        """List sessions, the most recently changed first."""
        return await self.journal.sessions(label_text(owner, "owner"), status, limit)

    async def info(self, session: str, *, owner: Label | None = None) -> SessionInfo:
        return await self.journal.info(session, label_text(owner, "owner"))

    async def events(
        self, session: str, *, after: int = 0, owner: Label | None = None
    ) -> list[Event]:
        """The stored events whose `seq` is above `after`."""
        return await self.reader(session, owner).events(max(after, 0))

    async def pending(self, session: str, *, owner: Label | None = None) -> list[Request]:
        return list((await self.reader(session, owner).open()).pending.values())

    def reader(self, session: str, owner: Label | None = None) -> Reader:
        """Return a `Reader` of a session, for retinue's own views of it."""
        return Reader(self.journal, session, label_text(owner, "owner"))

    async def delete(self, session: str, *, owner: Label | None = None) -> None:
        """Delete a session and its text. One that runs is cancelled first."""
        with suppress(StoreError, TimeoutError):  # A damaged or frozen session goes too.
            async with asyncio.timeout(STOPPING):
                await self._stop(session, owner)
        await self.journal.delete(session, label_text(owner, "owner"))

    async def prune(self, older_than: timedelta) -> int:
        """Delete finished sessions, and count them. Paused and interrupted ones are kept."""
        return await self.journal.prune(time.time() - older_than.total_seconds())

    async def _stop(self, session: str, owner: Label | None) -> None:
        if (await self.info(session, owner=owner)).status != "running":
            return
        cursor = (await self.reader(session).open()).cursor
        lease, _ = await acquire(self.journal, session, Profile(""), cursor, Cancel())
        if lease:  # It has just come to rest.
            await lease.release("cancelled", force=True)
        while (await self.info(session)).status == "running":
            await asyncio.sleep(0.02)
        await asyncio.sleep(0.1)  # Those who follow it read how it ended.
