"""Storage: one append-only journal for each session."""

import os

from retinue.errors import ConfigError
from retinue.journal.base import (
    UNFINISHED,
    Journal,
    PastTurn,
    Profile,
    SessionInfo,
    Snapshot,
    StoredStatus,
)
from retinue.journal.codec import Cursor
from retinue.journal.lease import Lease, acquire
from retinue.journal.sqlite.journal import SqliteJournal

__all__ = [
    "UNFINISHED",
    "Cursor",
    "Journal",
    "Lease",
    "PastTurn",
    "Profile",
    "SessionInfo",
    "Snapshot",
    "StoredStatus",
    "acquire",
    "default_location",
    "open_journal",
]


def default_location() -> str:
    """The default store: `$RETINUE_STORE`, else a file in the user's state folder."""
    if location := os.environ.get("RETINUE_STORE"):
        return location
    import platformdirs

    return os.path.join(platformdirs.user_state_dir("retinue"), "sessions.sqlite")


def open_journal(location: str) -> Journal:
    scheme, is_url, _ = location.partition("://")
    if is_url and scheme in ("postgresql", "postgres"):
        from retinue.journal.postgres import PostgresJournal

        return PostgresJournal.shared(location)
    if is_url:
        raise ConfigError(
            f"A {scheme}:// store is not supported. Give the path of a SQLite file, "
            "a postgresql:// URL, or :memory:."
        )
    return SqliteJournal.shared(location)
