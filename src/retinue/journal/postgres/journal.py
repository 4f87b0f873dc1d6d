"""The journal's operations in SQL. Each takes the session's row lock before it changes anything."""

import os
import threading
import time
from collections import deque
from collections.abc import Collection, Sequence
from contextlib import AbstractContextManager
from typing import Any, NamedTuple, cast
from weakref import WeakValueDictionary, finalize

import msgspec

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
    Watcher,
    Write,
    decode_info,
    renews_origin,
    token_digest,
    unknown_session,
)
from retinue.journal.blobs import Blobs
from retinue.journal.codec import Cursor, decode_events, decode_post, encode
from retinue.journal.postgres.connection import Db, Link
from retinue.journal.postgres.notices import CHANNEL, notices

LEASE = 8
"""Seconds after its last renewal at which a lease is free, though its holder lives."""
RENEW = 2.0

# A restart drops every holder's advisory lock, so those who held a lease get time to come back.
HELD = f"""(status = 'running' AND CASE
    WHEN renewed BETWEEN 'epoch' AND pg_postmaster_start_time()
    THEN pg_postmaster_start_time() > clock_timestamp() - interval '{LEASE}s'
    ELSE renewed > clock_timestamp() - interval '{LEASE}s'
        AND NOT pg_try_advisory_xact_lock_shared(holder) END)"""
STANDING = f"""CASE WHEN {HELD} THEN 'running'
    WHEN EXISTS (SELECT FROM retinue.inbox WHERE inbox.key = sessions.key) THEN 'queued'
    WHEN status = 'running' THEN 'interrupted' ELSE status END"""
INFO = f"""SELECT id, {STANDING}, title, date_part('epoch', created), date_part('epoch', updated),
    profile FROM retinue.sessions"""
UNFINISHED = """key = ANY(ARRAY(SELECT key FROM retinue.inbox UNION
    SELECT key FROM retinue.sessions WHERE status IN ('running', 'interrupted')))"""
APPEND = f"""
    WITH held AS (
        UPDATE retinue.sessions s SET length = w.length, status = 'running', renewed = now(),
            updated = CASE WHEN s.length = w.length THEN s.updated ELSE now() END
        FROM unnest(%b::bigint[], %b::bigint[], %b::bigint[], %b::bigint[])
            WITH ORDINALITY w (key, epoch, length, taken, place)
        WHERE s.key = w.key AND s.epoch = w.epoch RETURNING s.key, w.taken, w.place
    ), stored AS (
        INSERT INTO retinue.events SELECT key, seq, body
        FROM unnest(%b::bigint[], %b::bigint[], %b::bytea[]) e (place, seq, body)
        JOIN held USING (place) ON CONFLICT DO NOTHING
    ), taken AS (
        DELETE FROM retinue.inbox i USING held WHERE i.key = held.key AND number <= held.taken
    )
    SELECT place FROM held, (
        SELECT count(pg_notify('{CHANNEL}', notice))
        FROM unnest(%b::bigint[], %b::text[]) n (place, notice)
        WHERE place = ANY(ARRAY(SELECT place FROM held))
    ) told"""
RELEASE = """
    UPDATE retinue.sessions s SET status = r.status
    FROM unnest(%b::bigint[], %b::text[], %b::boolean[]) r (key, status, force)
    WHERE s.key = r.key AND (force OR NOT EXISTS (SELECT FROM retinue.inbox WHERE key = r.key))
    RETURNING s.key"""

_opening = threading.Lock()
_open: WeakValueDictionary[tuple[int, str], PostgresJournal] = WeakValueDictionary()
_recent: deque[PostgresJournal] = deque(maxlen=4)


class _Row(NamedTuple):
    """The columns of a session's row that are read when it is locked."""

    key: int
    status: str
    held: bool
    profile: bytes
    epoch: int


class PostgresJournal(Journal):
    """A journal in a PostgreSQL database, which several machines can share."""

    spans_machines = True

    def __init__(self, url: str) -> None:
        self._link = Link(url)
        self._renewed: dict[Holding, float] = {}
        """When each lease that this process holds was last renewed."""
        finalize(self, _close, self._link, os.getpid())

    @classmethod
    def shared(cls, url: str) -> PostgresJournal:
        """This process's journal on a database, whose tables are created if they are missing."""
        with _opening:
            if (journal := _open.get((os.getpid(), url))) is None:
                journal = _open[os.getpid(), url] = cls(url)
                _recent.append(journal)
            return journal

    async def acquire(
        self, session: str, profile: Profile, after: Cursor, post: Command | None
    ) -> tuple[Holding | None, list[Event], Inbox]:
        holding: Holding | None = None

        def work(db: Db) -> tuple[Holding | None, list[Event], Inbox]:
            nonlocal holding
            with db.transaction():
                row = self._enter(db, session, profile, after, post)
                if (
                    holding and holding.epoch != row.epoch
                ):  # An earlier try that was never committed.
                    del self._renewed[holding]
                    holding = None
                if not row.held:
                    ((epoch,),) = db.execute(
                        "UPDATE retinue.sessions SET status = 'running', "
                        "epoch = nextval('retinue.epochs'), "
                        "holder = %s, renewed = clock_timestamp() WHERE key = %s RETURNING epoch",
                        (self._link.holder, row.key),
                    )
                    holding = Holding(row.key, epoch, row.status == "paused")
                    self._renewed[holding] = time.monotonic()
                elif post and not holding:
                    _post(db, row.key, post)
            # Read with no lock held, lest a reader that freezes stop the server in mid-answer.
            events = self._read(db, session, None, after, ALL)
            return holding, events, _mail(db, [row.key]).get(row.key, []) if holding else []

        try:
            return await self._link.run(work)
        except BaseException:
            if holding:
                self.forget(holding)
            raise

    async def submit(
        self, session: str, profile: Profile, after: Cursor, post: Command | None, queue: str
    ) -> None:
        """Leave a post, and the session's unfinished work, to the workers of a queue."""

        def work(db: Db) -> None:
            with db.transaction():
                key = self._enter(db, session, profile, after, post).key
                if post:
                    _post(db, key, post)
                db.execute(
                    "UPDATE retinue.sessions SET queue = %s, reminded = now(), "
                    "updated = CASE WHEN %s THEN now() ELSE updated END WHERE key = %s",
                    (queue, post is not None, key),
                )

        await self._link.run(work)

    async def neglected(self, queue: str) -> list[str]:
        """Sessions with work that nobody has taken up. Each is named less often as it waits."""
        query = f"""
            UPDATE retinue.sessions SET reminded = now() WHERE key IN (
                SELECT key FROM retinue.sessions WHERE {UNFINISHED} AND queue = %s AND NOT {HELD}
                AND reminded < now() - greatest('3s', least((now() - updated) / 2, '60s'))
                ORDER BY reminded LIMIT 200 FOR UPDATE SKIP LOCKED
            ) RETURNING id"""
        return await self._link.run(lambda db: [name for (name,) in db.execute(query, (queue,))])

    async def write(self, writes: Sequence[Write], sync: bool) -> list[Inbox | None]:
        """Store the writes in one transaction.

        Every commit is synced, since others may already have read it.
        """
        numbered = list(enumerate(writes, 1))
        heads = [
            (w.holding.key, w.holding.epoch, w.first - 1 + len(w.bodies), w.taken) for w in writes
        ]
        events = [(n, *event) for n, w in numbered for event in enumerate(w.bodies, w.first)]
        told = [(n, notice) for n, w in numbered for notice in notices(w.session, w.deltas)]
        values = [*_columns(heads, 4), *_columns(events, 3), *_columns(told, 2)]

        def append(db: Db) -> set[int]:
            return {place for (place,) in db.execute(APPEND, values)}

        def work(db: Db) -> tuple[set[int], set[int], dict[int, Inbox]]:
            if not any(write.release or write.blobs or write.snapshot for write in writes):
                return append(db), set(), {}
            with db.transaction():  # A second statement sees what was posted before the lock.
                held = append(db)
                for write in (write for n, write in numbered if n in held):
                    _add_blobs(db, write.holding.key, write.blobs)
                    if write.snapshot:
                        _add_snapshot(db, write.holding.key, write.snapshot)
                ends = [
                    (w.holding.key, w.release, w.force)
                    for n, w in numbered
                    if w.release and n in held
                ]
                released = {key for (key,) in db.execute(RELEASE, _columns(ends, 3))}
            return held, released, _mail(db, [key for key, *_ in ends if key not in released])

        held, released, mail = await self._link.run(work)
        for place, write in numbered:
            if place not in held or write.holding.key in released:
                self._renewed.pop(write.holding, None)
        return [mail.get(w.holding.key, []) if n in held else None for n, w in numbered]

    async def inbox(self, holdings: Sequence[Holding]) -> dict[int, Inbox]:
        """Return the waiting posts, and renew the leases.

        They therefore lapse if their event loop stops turning.
        """
        now = time.monotonic()
        due = [holding for holding in holdings if now - self._renewed.get(holding, now) > RENEW]
        self._renewed.update(dict.fromkeys(due, now))

        def work(db: Db) -> dict[int, Inbox]:
            if due:
                _renew(db, due, "now")
            return _mail(db, [holding.key for holding in holdings])

        return await self._link.run(work)

    def forget(self, holding: Holding) -> None:
        if self._renewed.pop(holding, None):
            self._link.attempt(lambda db: _renew(db, [holding], "-infinity"))

    def watch(self, session: str, hear: Watcher) -> AbstractContextManager[None]:
        return self._link.watchers.watch(session, hear)

    async def read(self, session: str, owner: str | None, after: Cursor, limit: int) -> list[Event]:
        return await self._link.run(lambda db: self._read(db, session, owner, after, limit))

    async def snapshot(self, session: str, owner: str | None) -> bytes | None:
        select = "SELECT body FROM retinue.sessions LEFT JOIN retinue.snapshots USING (key)"
        rows = await self._link.run(lambda db: self._find(db, select, session, owner))
        return cast(bytes | None, rows[0][0])

    async def past_turn(self, session: str, which: str | int) -> PastTurn | None:
        column, value = (
            ("token", token_digest(which)) if isinstance(which, str) else ("number", which)
        )
        select = (
            "SELECT number, first, last FROM retinue.sessions LEFT JOIN retinue.past_turns "
            f"ON past_turns.key = sessions.key AND {column} = %(which)s"
        )
        rows = await self._link.run(lambda db: self._find(db, select, session, None, which=value))
        number, first, last = rows[0]
        return PastTurn(number, "", first, last) if number else None

    async def blobs(self, session: str, digests: Collection[str]) -> Blobs:
        select = (
            "SELECT digest, body FROM retinue.sessions LEFT JOIN retinue.blobs "
            "ON blobs.key = sessions.key AND digest = ANY(%(digests)s)"
        )
        rows = await self._link.run(
            lambda db: self._find(db, select, session, None, digests=list(digests))
        )
        return {digest: body for digest, body in rows if digest}

    async def posts(self, session: str) -> list[Command]:
        def work(db: Db) -> list[Command]:
            ((key,),) = self._find(db, "SELECT key FROM retinue.sessions", session, None)
            return [post for _, post in _mail(db, [key]).get(key, [])]

        return await self._link.run(work)

    async def info(self, session: str, owner: str | None) -> SessionInfo:
        return _info((await self._link.run(lambda db: self._find(db, INFO, session, owner)))[0])

    async def sessions(
        self, owner: str | None, status: StoredStatus | None, limit: int
    ) -> list[SessionInfo]:
        filters = ["owner = %(owner)s"] if owner is not None else ["true"]
        if status:
            is_stored = status not in ("running", "interrupted", "queued")
            filters += [
                f"{STANDING} = %(status)s",
                "status = %(status)s" if is_stored else UNFINISHED,
            ]
        query = f"{INFO} WHERE {' AND '.join(filters)} ORDER BY updated DESC LIMIT %(limit)s"
        values = {"owner": owner, "status": status, "limit": max(limit, 0)}
        return await self._link.run(
            lambda db: list(map(_info, db.execute(query, values, prepare=False)))
        )

    async def restore(
        self, info: SessionInfo, bodies: Sequence[bytes], blobs: Blobs, posts: Sequence[Command]
    ) -> bool:
        def work(db: Db) -> bool:
            with db.transaction():
                added = db.execute(
                    "INSERT INTO retinue.sessions (id, owner, status, length, title, profile, "
                    "created, updated) VALUES (%s, %s, %s, %s, %s, %s, to_timestamp(%s), "
                    "to_timestamp(%s)) ON CONFLICT DO NOTHING RETURNING key",
                    (
                        *(info.id, info.owner, info.status, len(bodies), info.title.encode()),
                        *(encode(info.profile), info.created, info.updated),
                    ),
                ).fetchall()
                for (key,) in added:
                    db.execute(
                        "INSERT INTO retinue.events SELECT %s, seq, body "
                        "FROM unnest(%b::bytea[]) WITH ORDINALITY e (body, seq)",
                        (key, list(bodies)),
                    )
                    _add_blobs(db, key, blobs)
                    for post in posts:
                        _post(db, key, post)
            return bool(added)

        return await self._link.run(work)

    async def delete(self, session: str, owner: str | None) -> None:
        select = "SELECT key FROM retinue.sessions"
        ((key,),) = await self._link.run(lambda db: self._find(db, select, session, owner))
        await self._link.run(
            lambda db: db.execute("DELETE FROM retinue.sessions WHERE key = %s", (key,))
        )

    async def prune(self, before: float) -> int:
        query = f"""
            DELETE FROM retinue.sessions WHERE key IN (
                SELECT key FROM retinue.sessions WHERE updated < to_timestamp(%s)
                AND status != 'paused' AND NOT {UNFINISHED} LIMIT 1000 FOR UPDATE SKIP LOCKED)"""
        total = 0
        while count := await self._link.run(lambda db: db.execute(query, (before,)).rowcount):
            total += count
        return total

    def _enter(
        self, db: Db, session: str, profile: Profile, after: Cursor, post: Command | None
    ) -> _Row:
        """Lock a session's row. A message creates the session, or brings its origin up to date."""
        if isinstance(post, Send) and not after.seq:
            db.execute(
                "INSERT INTO retinue.sessions (id, owner, status, length, title, profile, created, "
                "updated) VALUES (%s, %s, 'interrupted', 0, %s, %s, now(), now()) "
                "ON CONFLICT DO NOTHING",
                (session, profile.owner, post.prompt[:TITLE].encode(), encode(profile)),
            )
        select = f"SELECT key, status, {HELD}, profile, epoch FROM retinue.sessions"
        row = _Row(*self._find(db, select, session, profile.owner, "FOR UPDATE")[0])
        if after.time is not None:  # Before anything is posted to what may be another session.
            query = "SELECT body FROM retinue.events WHERE key = %s AND seq = %s"
            last = db.execute(query, (row.key, after.seq), binary=True)
            decode_events(session, [body for (body,) in last], after, 0)
        if renews_origin(profile, post, row.held):
            stored = msgspec.json.decode(row.profile)
            if stored["origin"] != profile.origin:
                db.execute(
                    "UPDATE retinue.sessions SET profile = %s WHERE key = %s",
                    (encode(stored | {"origin": profile.origin}), row.key),
                )
        return row

    def _read(
        self, db: Db, session: str, owner: str | None, after: Cursor, limit: int
    ) -> list[Event]:
        select = (
            "SELECT length, body FROM retinue.sessions "
            "LEFT JOIN retinue.events ON events.key = sessions.key "
            "AND seq BETWEEN %(start)s AND %(end)s"
        )
        rows = self._find(
            db, select, session, owner, "ORDER BY seq", start=after.start, end=after.seq + limit
        )
        least = after.least(rows[0][0], limit)
        return decode_events(session, [body for _, body in rows if body], after, least)

    def _find(
        self, db: Db, select: str, session: str, owner: str | None, tail: str = "", **values: Any
    ) -> list[Any]:
        theirs = "" if owner is None else "AND owner = %(owner)s"
        query = f"{select} WHERE id = %(id)s {theirs} {tail}"
        given = {"id": session, "owner": owner, **values}
        if session.isprintable() and (rows := db.execute(query, given, binary=True).fetchall()):
            return rows
        raise unknown_session(session, self._link.location)


def _close(link: Link, opener: int) -> None:
    if os.getpid() == opener:  # A forked child must leave its parent's connections alone.
        link.close()


def _columns(rows: Sequence[Sequence[Any]], width: int) -> list[list[Any]]:
    return [[row[column] for row in rows] for column in range(width)]


def _info(row: Any) -> SessionInfo:
    session, status, title, *rest = row
    return decode_info(session, status, title.decode(), *rest)


def _add_blobs(db: Db, key: int, blobs: Blobs) -> None:
    for digest, body in blobs.items():
        query = "INSERT INTO retinue.blobs VALUES (%s, %s, %b) ON CONFLICT DO NOTHING"
        db.execute(query, (key, digest, body))


def _add_snapshot(db: Db, key: int, snapshot: Snapshot) -> None:
    db.execute(
        "INSERT INTO retinue.snapshots VALUES (%s, %b) "
        "ON CONFLICT (key) DO UPDATE SET body = excluded.body",
        (key, snapshot.data),
    )
    rows = [(one.number, token_digest(one.token), one.first, one.last) for one in snapshot.turns]
    db.execute(
        "INSERT INTO retinue.past_turns SELECT %s, * "
        "FROM unnest(%b::bigint[], %b::bytea[], %b::bigint[], %b::bigint[]) ON CONFLICT DO NOTHING",
        (key, *_columns(rows, 4)),
    )


def _post(db: Db, key: int, post: Command) -> None:
    db.execute("INSERT INTO retinue.inbox (key, body) VALUES (%s, %s)", (key, encode(post)))


def _mail(db: Db, keys: list[int]) -> dict[int, Inbox]:
    query = "SELECT key, number, body FROM retinue.inbox WHERE key = ANY(%b::bigint[]) ORDER BY 2"
    mail: dict[int, Inbox] = {}
    for key, number, body in db.execute(query, (keys,), binary=True) if keys else ():
        mail.setdefault(key, []).append((number, decode_post(body)))
    return mail


def _renew(db: Db, holdings: Sequence[Holding], when: str) -> None:
    db.execute(
        "UPDATE retinue.sessions SET renewed = %s::text::timestamptz "
        "WHERE (key, epoch) IN (SELECT * FROM unnest(%b::bigint[], %b::bigint[]))",
        (when, [holding.key for holding in holdings], [holding.epoch for holding in holdings]),
    )
