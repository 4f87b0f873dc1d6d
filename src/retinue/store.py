"""Looking into a store without running anything."""

import os
import time
from datetime import timedelta

from retinue.events import Event, Request
from retinue.journal import SessionInfo, StoredStatus, default_location, open_journal
from retinue.journal.base import without_password
from retinue.runtime.history import History

Location = str | os.PathLike[str] | None


class Store:
    """A SQLite file, a `postgresql://` URL or `":memory:"`.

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
        self, *, owner: str | None = None, status: StoredStatus | None = None, limit: int = 100
    ) -> list[SessionInfo]:
        """The most recently changed first."""
        return await self.journal.sessions(owner, status, limit)

    async def info(self, session: str, *, owner: str | None = None) -> SessionInfo:
        return await self.journal.info(session, owner)

    async def events(
        self, session: str, *, after: int = 0, owner: str | None = None
    ) -> list[Event]:
        """The stored events whose `seq` is above `after`."""
        return await self.journal.read(session, owner, max(after, 0))

    async def pending(self, session: str, *, owner: str | None = None) -> list[Request]:
        history = History()
        history.extend(await self.events(session, owner=owner))
        return list(history.pending.values())

    async def delete(self, session: str) -> None:
        await self.journal.delete(session)

    async def prune(self, older_than: timedelta) -> int:
        """Delete finished sessions, and count them. Paused and interrupted ones are kept."""
        return await self.journal.prune(time.time() - older_than.total_seconds())
