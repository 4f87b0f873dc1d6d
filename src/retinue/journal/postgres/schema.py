"""The tables, and bringing a database up to date."""

from typing import Any

from psycopg import Connection

from retinue.journal.base import refuse_newer

_MIGRATING = int.from_bytes(b"rtnu")

# The nth brings a database to format n. What users wrote is bytea, since text cannot hold a NUL.
MIGRATIONS = [
    """
    CREATE TABLE retinue.format (version integer NOT NULL);
    INSERT INTO retinue.format VALUES (0);
    CREATE SEQUENCE retinue.epochs;  -- So that not even a rollback lets one be given out twice.
    CREATE TABLE retinue.sessions (
        key bigint GENERATED ALWAYS AS IDENTITY PRIMARY KEY, id text NOT NULL UNIQUE, owner text,
        status text NOT NULL, length bigint NOT NULL, title bytea NOT NULL, profile bytea NOT NULL,
        created timestamptz NOT NULL, updated timestamptz NOT NULL,
        epoch bigint NOT NULL DEFAULT 0, holder bigint NOT NULL DEFAULT 0,
        renewed timestamptz NOT NULL DEFAULT '-infinity',
        queue text, reminded timestamptz NOT NULL DEFAULT '-infinity');
    CREATE INDEX ON retinue.sessions (updated);
    CREATE INDEX ON retinue.sessions (owner, updated) WHERE owner IS NOT NULL;
    CREATE INDEX ON retinue.sessions (status, updated) WHERE status != 'done';
    CREATE TABLE retinue.events (
        key bigint REFERENCES retinue.sessions ON DELETE CASCADE, seq bigint, body bytea NOT NULL,
        PRIMARY KEY (key, seq));
    CREATE TABLE retinue.inbox (
        key bigint REFERENCES retinue.sessions ON DELETE CASCADE,
        number bigint GENERATED ALWAYS AS IDENTITY, body bytea NOT NULL, PRIMARY KEY (key, number));
    """,
    """
    ALTER TABLE retinue.sessions
        ADD COLUMN wake_at timestamptz, ADD COLUMN parent bigint, ADD COLUMN parent_length bigint;
    CREATE TABLE retinue.snapshots (
        key bigint PRIMARY KEY REFERENCES retinue.sessions ON DELETE CASCADE, body bytea NOT NULL);
    CREATE TABLE retinue.past_turns (
        key bigint REFERENCES retinue.sessions ON DELETE CASCADE, number bigint,
        token bytea NOT NULL, first bigint NOT NULL, last bigint NOT NULL,
        PRIMARY KEY (key, number));
    CREATE INDEX ON retinue.past_turns (key, token);
    CREATE TABLE retinue.blobs (
        key bigint REFERENCES retinue.sessions ON DELETE CASCADE, digest text,
        body bytea NOT NULL, PRIMARY KEY (key, digest));
    """,
]


def migrate(db: Connection[Any], location: str) -> None:
    """Bring a database's tables up to date.

    One that already is needs no right to create anything.
    """
    if _version(db, location) == len(MIGRATIONS):
        return
    # Locked before the transaction begins, so that it sees what the last locker created.
    db.execute("SELECT pg_advisory_lock(%s)", (_MIGRATING,))
    with db.transaction():
        if not db.execute("SELECT FROM pg_namespace WHERE nspname = 'retinue'").rowcount:
            db.execute("CREATE SCHEMA retinue")
        for script in MIGRATIONS[_version(db, location) :]:
            db.execute(script)
        db.execute("UPDATE retinue.format SET version = %s", (len(MIGRATIONS),))
    db.execute("SELECT pg_advisory_unlock(%s)", (_MIGRATING,))


def _version(db: Connection[Any], location: str) -> int:
    if not db.execute("SELECT WHERE to_regclass('retinue.format') IS NOT NULL").rowcount:
        return 0
    ((version,),) = db.execute("SELECT version FROM retinue.format")
    refuse_newer(location, version, len(MIGRATIONS))
    return int(version)
