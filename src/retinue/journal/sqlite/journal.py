"""The journal on SQLite."""

import os
import sqlite3
import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from typing import Any
from weakref import WeakValueDictionary

from retinue.events import Command, Event, Send
from retinue.journal.base import (
    ALL,
    TITLE,
    Holding,
    Inbox,
    Journal,
    PastTurn,
    Profile,
    SessionInfo,
    Snapshot,
    StoredStatus,
    Write,
    decode_info,
    renews_origin,
    token_digest,
    unknown_session,
)
from retinue.journal.blobs import Blobs
from retinue.journal.codec import Cursor, decode_events, decode_post, encode
from retinue.journal.sqlite.connection import MEMORY, Database, store_error

SPAN = 2**32
"""The places in the events table that belong to one session."""
INFO = "SELECT key, epoch, status, id, title, created, updated, profile FROM sessions"
ADD = """INSERT OR IGNORE INTO sessions
    (id, owner, status, epoch, length, created, updated, title, profile)"""

# A process opens a file once, since closing any descriptor of it would drop all its locks.
_opening = threading.Lock()
_open: WeakValueDictionary[tuple[int, ...], SqliteJournal] = WeakValueDictionary()
_recent: deque[SqliteJournal] = deque(maxlen=4)
_in_memory: list[SqliteJournal] = []


def _identity(location: str) -> tuple[int, ...]:
    """Return a key for a store's file, creating the file if it is missing.

    The key tells a file from one that replaced it, and a forked process from its parent.
    """
    try:
        stat = os.stat(location)
    except FileNotFoundError:
        os.makedirs(os.path.dirname(location) or ".", mode=0o700, exist_ok=True)
        os.close(os.open(location, os.O_WRONLY | os.O_CREAT, 0o600))
        stat = os.stat(location)
    return os.getpid(), stat.st_dev, stat.st_ino


class SqliteJournal(Journal):
    """A journal in a SQLite file, or in memory."""

    def __init__(self, path: str) -> None:
        self._database = Database(path)

    @classmethod
    def shared(cls, location: str) -> SqliteJournal:
        """This process's journal on a file, which is created, private to its user, if missing."""
        with _opening:
            if location == MEMORY:
                if not _in_memory:
                    _in_memory.append(cls(MEMORY))
                return _in_memory[0]
            location = os.path.expanduser(location)
            try:
                identity = _identity(location)
                if (journal := _open.get(identity)) is None:
                    journal = _open[identity] = cls(os.path.realpath(location))
                    _recent.append(journal)
            except (sqlite3.Error, OSError) as error:
                raise store_error(location, error) from error
            return journal

    async def acquire(
        self, session: str, profile: Profile, after: Cursor, post: Command | None
    ) -> tuple[Holding | None, list[Event], Inbox]:
        held_here: list[Holding] = []

        def hold(holding: Holding) -> Holding:
            self._database.hold(holding.key, holding.epoch)
            held_here.append(holding)
            return holding

        def work(db: sqlite3.Connection) -> tuple[Holding | None, list[Event], Inbox]:
            now = time.time()
            if isinstance(post, Send) and not after.seq:
                added = db.execute(
                    f"{ADD} VALUES (?, ?, 'running', 1, 0, ?, ?, ?, ?)",
                    (
                        session,
                        profile.owner,
                        now,
                        now,
                        post.prompt[:TITLE],
                        encode(profile).decode(),
                    ),
                )
                if added.rowcount and added.lastrowid:
                    return hold(Holding(added.lastrowid, 1)), [], []
            key, epoch, status, length = self._find(db, session, profile.owner)
            events = _events(db, session, key, after, length, ALL)
            is_held = status == "running" and self._database.is_held(key, epoch)
            if renews_origin(profile, post, is_held):
                db.execute(
                    "UPDATE sessions SET profile = json_set(profile, '$.origin', json(?)) "
                    "WHERE key = ?",
                    (encode(profile.origin).decode(), key),
                )
            if is_held:
                if post:
                    db.execute("INSERT INTO inbox VALUES (NULL, ?, ?)", (key, encode(post)))
                return None, events, []
            db.execute(
                "UPDATE sessions SET status = 'running', epoch = ? WHERE key = ?", (epoch + 1, key)
            )
            return hold(Holding(key, epoch + 1, status == "paused")), events, _mail(db, key)

        try:
            return await self._database.run(work, write=True)
        except BaseException:
            for holding in held_here:
                self.forget(holding)
            raise

    async def write(self, writes: Sequence[Write], sync: bool) -> list[Inbox | None]:
        return await self._database.run(
            lambda db: [_write(db, write) for write in writes], write=True, slow=sync
        )

    async def inbox(self, holdings: Sequence[Holding]) -> dict[int, Inbox]:
        def work(db: sqlite3.Connection) -> dict[int, Inbox]:
            posted = {key for (key,) in db.execute("SELECT key FROM inbox")}
            return {
                holding.key: _mail(db, holding.key) for holding in holdings if holding.key in posted
            }

        return await self._database.run(work)

    def forget(self, holding: Holding) -> None:
        self._database.let_go(holding.key, holding.epoch)

    async def read(self, session: str, owner: str | None, after: Cursor, limit: int) -> list[Event]:
        def work(db: sqlite3.Connection) -> list[Event]:
            key, _, _, length = self._find(db, session, owner)
            return _events(db, session, key, after, length, limit)

        return await self._database.run(work)

    async def snapshot(self, session: str, owner: str | None) -> bytes | None:
        def work(db: sqlite3.Connection) -> bytes | None:
            key = self._find(db, session, owner)[0]
            row = db.execute("SELECT body FROM snapshots WHERE key = ?", (key,)).fetchone()
            return row[0] if row else None

        return await self._database.run(work) if self._database.is_current else None

    async def past_turn(self, session: str, which: str | int) -> PastTurn | None:
        column, value = (
            ("token", token_digest(which)) if isinstance(which, str) else ("number", which)
        )

        def work(db: sqlite3.Connection) -> PastTurn | None:
            query = f"SELECT number, '', first, last FROM past_turns WHERE key = ? AND {column} = ?"
            row = db.execute(query, (self._find(db, session, None)[0], value)).fetchone()
            return PastTurn(*row) if row else None

        return await self._database.run(work)

    async def blobs(self, session: str, digests: Collection[str]) -> Blobs:
        def work(db: sqlite3.Connection) -> Blobs:
            key = self._find(db, session, None)[0]
            query = "SELECT digest, body FROM blobs WHERE key = ? AND digest = ?"
            return dict(row for digest in digests for row in db.execute(query, (key, digest)))

        return await self._database.run(work, slow=True)

    async def posts(self, session: str) -> list[Command]:
        mail = await self._database.run(lambda db: _mail(db, self._find(db, session, None)[0]))
        return [post for _, post in mail]

    async def info(self, session: str, owner: str | None) -> SessionInfo:
        def work(db: sqlite3.Connection) -> SessionInfo:
            key = self._find(db, session, owner)[0]
            return self._info(db.execute(f"{INFO} WHERE key = ?", (key,)).fetchone())

        return await self._database.run(work)

    async def sessions(
        self, owner: str | None, status: StoredStatus | None, limit: int
    ) -> list[SessionInfo]:
        filters = ["owner = :owner"] if owner is not None else ["1"]
        if status == "interrupted":
            filters.append("status IN ('running', 'interrupted')")
        elif status:
            filters.append("status = :status")
        if status not in (None, "done"):
            filters.append("status != 'done'")  # Said outright, so that the index is used.
        query = f"{INFO} WHERE {' AND '.join(filters)} ORDER BY updated DESC"

        def work(db: sqlite3.Connection) -> list[SessionInfo]:
            found: list[SessionInfo] = []
            for row in db.execute(query, {"owner": owner, "status": status}):
                if len(found) >= limit:
                    break
                info = self._info(row)
                if status in (None, info.status):
                    found.append(info)
            return found

        return await self._database.run(work)

    async def restore(
        self, info: SessionInfo, bodies: Sequence[bytes], blobs: Blobs, posts: Sequence[Command]
    ) -> bool:
        def work(db: sqlite3.Connection) -> bool:
            added = db.execute(
                f"{ADD} VALUES (?, ?, ?, 0, ?, ?, ?, ?, ?)",
                (
                    *(info.id, info.owner, info.status, len(bodies), info.created, info.updated),
                    *(info.title, encode(info.profile).decode()),
                ),
            )
            if key := added.rowcount and added.lastrowid:
                db.executemany(
                    "INSERT INTO events VALUES (?, ?)", enumerate(bodies, key * SPAN + 1)
                )
                _add_blobs(db, key, blobs)
                for post in posts:
                    db.execute("INSERT INTO inbox VALUES (NULL, ?, ?)", (key, encode(post)))
            return bool(key)

        return await self._database.run(work, write=True, slow=True)

    async def delete(self, session: str, owner: str | None) -> None:
        await self._database.run(
            lambda db: _delete(db, [self._find(db, session, owner)[0]]), write=True, slow=True
        )
        await self._database.empty_log()

    async def prune(self, before: float) -> int:
        def work(db: sqlite3.Connection) -> int:
            rows = db.execute(
                "SELECT key FROM sessions WHERE updated < ? "
                "AND status NOT IN ('running', 'interrupted', 'paused') LIMIT 1000",
                (before,),
            ).fetchall()
            _delete(db, [key for (key,) in rows])
            return len(rows)

        total = 0  # In batches, so that running sessions get the write lock in between.
        while count := await self._database.run(work, write=True, slow=True):
            total += count
        await self._database.empty_log()
        return total

    def _find(
        self, db: sqlite3.Connection, session: str, owner: str | None
    ) -> tuple[int, int, str, int]:
        row = db.execute(
            "SELECT key, epoch, status, length, owner FROM sessions WHERE id = ?", (session,)
        ).fetchone()
        if row is None or owner not in (None, row[4]):
            raise unknown_session(session, self._database.path)
        return row[0], row[1], row[2], row[3]

    def _info(self, row: Any) -> SessionInfo:
        key, epoch, status, session, title, created, updated, profile = row
        if status == "running" and not self._database.is_held(key, epoch):
            status = "interrupted"
        return decode_info(session, status, title, created, updated, profile)


def _events(
    db: sqlite3.Connection, session: str, key: int, after: Cursor, length: int, limit: int
) -> list[Event]:
    rows = db.execute(
        "SELECT body FROM events WHERE place >= ? AND place < ? ORDER BY place LIMIT ?",
        (key * SPAN + after.start, (key + 1) * SPAN, after.rows(limit)),
    )
    return decode_events(session, [body for (body,) in rows], after, after.least(length, limit))


def _add_blobs(db: sqlite3.Connection, key: int, blobs: Blobs) -> None:
    rows = [(key, digest, body) for digest, body in blobs.items()]
    db.executemany("INSERT OR IGNORE INTO blobs VALUES (?, ?, ?)", rows)


def _add_snapshot(db: sqlite3.Connection, key: int, snapshot: Snapshot) -> None:
    db.execute("REPLACE INTO snapshots VALUES (?, ?)", (key, snapshot.data))
    rows = [
        (key, one.number, token_digest(one.token), one.first, one.last) for one in snapshot.turns
    ]
    db.executemany("REPLACE INTO past_turns VALUES (?, ?, ?, ?, ?)", rows)


def _mail(db: sqlite3.Connection, key: int) -> Inbox:
    rows = db.execute("SELECT number, body FROM inbox WHERE key = ? ORDER BY number", (key,))
    return [(number, decode_post(body)) for number, body in rows]


def _write(db: sqlite3.Connection, write: Write) -> Inbox | None:
    key = write.holding.key
    row = db.execute("SELECT epoch FROM sessions WHERE key = ?", (key,)).fetchone()
    if row is None or row[0] != write.holding.epoch:
        return None
    places = enumerate(write.bodies, key * SPAN + write.first)
    db.executemany("INSERT INTO events VALUES (?, ?)", places)
    if write.blobs:
        _add_blobs(db, key, write.blobs)
    if write.snapshot:
        _add_snapshot(db, key, write.snapshot)
    if write.taken:
        db.execute("DELETE FROM inbox WHERE key = ? AND number <= ?", (key, write.taken))
    if write.release:
        mail = _mail(db, key)
        if mail and not write.force:
            return mail
        status = "interrupted" if mail else write.release  # So that a host takes the posts up.
        db.execute(  # A holder that stored nothing leaves the time as it was.
            "UPDATE sessions SET status = ?1, updated = iif(length = ?2, updated, ?3), length = ?2 "
            "WHERE key = ?4",
            (status, write.first - 1 + len(write.bodies), time.time(), key),
        )
    return []


def _delete(db: sqlite3.Connection, keys: Sequence[int]) -> None:
    spans = [(key * SPAN, (key + 1) * SPAN) for key in keys]
    db.executemany("DELETE FROM events WHERE place > ? AND place < ?", spans)
    for table in ("inbox", "blobs", "snapshots", "past_turns", "sessions"):
        db.executemany(f"DELETE FROM {table} WHERE key = ?", [(key,) for key in keys])
