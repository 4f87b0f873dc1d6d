"""Picking sessions out of a store that many projects share."""

from collections.abc import Callable

from retinue.journal import SessionInfo, StoredStatus
from retinue.session.store import Store


async def latest_sessions(
    store: Store,
    wanted: Callable[[SessionInfo], bool],
    *,
    owner: str | None = None,
    status: StoredStatus | None = None,
    limit: int = 10**9,
) -> list[SessionInfo]:
    """The wanted sessions, latest first. The limit counts only those, however far back they are."""
    reach = limit
    while True:
        found = await store.sessions(owner=owner, status=status, limit=reach)
        kept = [info for info in found if wanted(info)]
        if len(kept) >= limit or len(found) < reach:
            return kept[:limit]
        reach *= 20
