"""One SQLite file as a process sees it: its connections, its format and its live leases."""

import asyncio
import fcntl
import os
import sqlite3
import threading
import time
from collections.abc import Callable

from retinue.errors import StoreError
from retinue.journal.base import refuse_newer

MEMORY = ":memory:"
FORMAT = 2
APPLICATION_ID = int.from_bytes(b"rtnu")
BUSY_SECONDS = 30
CHECKPOINTS = 3

SCHEMA = (
    """CREATE TABLE sessions (
        key INTEGER PRIMARY KEY AUTOINCREMENT, id TEXT NOT NULL UNIQUE, owner TEXT,
        status TEXT NOT NULL, epoch INTEGER NOT NULL, length INTEGER NOT NULL,
        created REAL NOT NULL, updated REAL NOT NULL, title TEXT NOT NULL,
        profile TEXT NOT NULL)""",
    "CREATE INDEX sessions_by_time ON sessions (updated)",
    "CREATE INDEX sessions_by_owner ON sessions (owner, updated) WHERE owner IS NOT NULL",
    "CREATE INDEX sessions_unfinished ON sessions (status) WHERE status != 'done'",
    # A place is the session's key times 2**32 plus the sequence number, so no index is needed.
    "CREATE TABLE events (place INTEGER PRIMARY KEY, body BLOB NOT NULL)",
    """CREATE TABLE inbox (
        number INTEGER PRIMARY KEY AUTOINCREMENT, key INTEGER NOT NULL, body BLOB NOT NULL)""",
    f"PRAGMA application_id = {APPLICATION_ID}",
    "PRAGMA user_version = 1",
)
MIGRATIONS = {
    2: (
        "ALTER TABLE sessions ADD COLUMN wake_at REAL",
        "ALTER TABLE sessions ADD COLUMN parent INTEGER",
        "ALTER TABLE sessions ADD COLUMN parent_length INTEGER",
        "CREATE TABLE snapshots (key INTEGER PRIMARY KEY, body BLOB NOT NULL)",
        """CREATE TABLE past_turns (
            key INTEGER, number INTEGER, token BLOB NOT NULL, first INTEGER NOT NULL,
            last INTEGER NOT NULL, PRIMARY KEY (key, number)) WITHOUT ROWID""",
        "CREATE INDEX past_turns_by_token ON past_turns (key, token)",
        """CREATE TABLE blobs (
            key INTEGER NOT NULL, digest TEXT NOT NULL, body BLOB NOT NULL,
            UNIQUE (key, digest))""",
    ),
}
"""The statements that upgrade a store, by the format that they give.

`SCHEMA` is that of format 1.
"""
MENDS = {
    sqlite3.SQLITE_BUSY: "Another program keeps it locked; stop that program and try again.",
    sqlite3.SQLITE_FULL: "Free some disk space, then resume the session.",
    sqlite3.SQLITE_READONLY: "Make the file and its folder writable.",
    sqlite3.SQLITE_CANTOPEN: "Make the file and its folder writable.",
    sqlite3.SQLITE_NOTADB: "It is not a retinue store; choose another path.",
    sqlite3.SQLITE_CORRUPT: "Restore it from a backup, or try `sqlite3 FILE .recover`.",
}


def store_error(path: str, error: sqlite3.Error | OSError) -> StoreError:
    mend = MENDS.get(_code(error), "Check that the path is writable, and that its disk has space.")
    return StoreError(f"The store {path} cannot be used: {error}. {mend}")


def _code(error: Exception) -> int:
    return getattr(error, "sqlite_errorcode", 0) & 0xFF


def _version(db: sqlite3.Connection) -> int:
    return int(db.execute("PRAGMA user_version").fetchone()[0])


def _migrate(db: sqlite3.Connection) -> None:
    """Bring a store up to date. It runs in one transaction, so a kill leaves the old format."""
    for version in range(_version(db) + 1, FORMAT + 1):
        for statement in MIGRATIONS[version]:
            db.execute(statement)
        db.execute(f"PRAGMA user_version = {version}")


class _Connection:
    """One SQLite connection, with a lock so that threads can share it."""

    def __init__(self, path: str, timeout: float, synchronous: str) -> None:
        self.lock = threading.Lock()
        self.db = sqlite3.connect(
            path, timeout=BUSY_SECONDS, isolation_level=None, check_same_thread=False
        )
        self.db.execute(f"PRAGMA synchronous = {synchronous}")
        self.db.execute("PRAGMA secure_delete = ON")
        self.db.execute(f"PRAGMA busy_timeout = {timeout * 1000}")

    def __del__(self) -> None:
        if hasattr(self, "db"):
            self.db.close()

    def transact[T](self, work: Callable[[sqlite3.Connection], T], write: bool) -> T:
        with self.lock:
            self.db.execute("BEGIN IMMEDIATE" if write else "BEGIN")
            try:
                result = work(self.db)
                self.db.execute("COMMIT")
            except BaseException:
                self.db.rollback()
                raise
            return result


class Database:
    """One SQLite file, with its connections and its lease locks.

    Transactions run on the event loop if they need not wait, and else in a thread. A commit to the
    write-ahead log takes less CPU than the hop to a thread would.
    """

    def __init__(self, path: str) -> None:
        self.path = path
        self._held: set[tuple[int, int]] = set()
        self._locks: int | None = None
        self._patient = self._quick = _Connection(path, BUSY_SECONDS, "FULL")
        if self._patient.transact(self._is_blank, write=False):
            self._create()
        self.is_current = self._upgrade()
        """Whether it has the latest format.

        An older store that is read-only lacks the later tables.
        """
        if path != MEMORY:
            self._quick = _Connection(path, 0, "NORMAL")
            self._locks = os.open(f"{path}-leases", os.O_RDWR | os.O_CREAT, os.stat(path).st_mode)

    def __del__(self) -> None:
        if self._locks is not None:
            os.close(self._locks)

    async def run[T](
        self, work: Callable[[sqlite3.Connection], T], *, write: bool = False, slow: bool = False
    ) -> T:
        """Run a transaction. A `slow` one runs in a thread, and its commit is synced to disk."""
        try:
            if not slow:
                try:
                    return self._quick.transact(work, write)
                except sqlite3.OperationalError as error:
                    if _code(error) != sqlite3.SQLITE_BUSY:
                        raise
            loop = asyncio.get_running_loop()
            done = loop.run_in_executor(None, self._patient.transact, work, write)
            try:
                return await asyncio.shield(done)
            except asyncio.CancelledError:
                await asyncio.wait([done])  # The caller can then undo what the thread did.
                raise
        except (sqlite3.Error, OSError) as error:
            raise store_error(self.path, error) from error

    async def empty_log(self) -> None:
        """Empty the write-ahead log, which still holds the text of deleted rows."""

        def checkpoint() -> bool:
            with self._patient.lock:
                return bool(
                    self._patient.db.execute("PRAGMA wal_checkpoint(TRUNCATE)").fetchone()[0]
                )

        try:
            for _ in range(CHECKPOINTS):  # It does not wait for another process's checkpoint.
                if not await asyncio.to_thread(checkpoint):
                    return
                await asyncio.sleep(0.1)
        except sqlite3.Error as error:
            raise store_error(self.path, error) from error
        raise StoreError(
            f"The rows are deleted, but their text stays in {self.path}-wal while another program "
            "keeps reading the store. Stop that program, then run: retinue sessions prune"
        )

    # A lease is alive while its holder locks one byte of a side file. The system drops that lock
    # when the process dies, so no clock or process id is involved.

    def hold(self, key: int, epoch: int) -> None:
        self._lock(key, epoch, fcntl.LOCK_EX)
        self._held.add((key, epoch))

    def let_go(self, key: int, epoch: int) -> None:
        self._held.discard((key, epoch))
        self._lock(key, epoch, fcntl.LOCK_UN)

    def is_held(self, key: int, epoch: int) -> bool:
        if (key, epoch) in self._held:
            return True
        try:
            self._lock(key, epoch, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError, PermissionError:
            return True
        self._lock(key, epoch, fcntl.LOCK_UN)
        return False

    def _lock(self, key: int, epoch: int, how: int) -> None:
        if self._locks is not None:
            fcntl.lockf(self._locks, how, 1, (epoch % 2**20 << 40) + key)

    def _is_blank(self, db: sqlite3.Connection) -> bool:
        (application,) = db.execute("PRAGMA application_id").fetchone()
        if application != APPLICATION_ID:
            if db.execute("SELECT 1 FROM sqlite_master").fetchone():
                raise StoreError(f"{self.path} is another program's database. Choose another path.")
            return True
        refuse_newer(self.path, _version(db), FORMAT)
        return False

    def _upgrade(self) -> bool:
        try:
            if _version(self._patient.db) < FORMAT:
                self._patient.transact(_migrate, write=True)
        except sqlite3.OperationalError as error:
            if _code(error) != sqlite3.SQLITE_READONLY:
                raise
            return False
        return True

    def _create(self) -> None:
        def create(db: sqlite3.Connection) -> None:
            if self._is_blank(db):  # Another process may have got there first.
                for statement in SCHEMA:
                    db.execute(statement)
                _migrate(db)

        # This pragma does not wait for a lock, as statements do.
        for _ in range(BUSY_SECONDS * 100):
            try:
                self._patient.db.execute("PRAGMA journal_mode = WAL")
                break
            except sqlite3.OperationalError as error:
                if _code(error) != sqlite3.SQLITE_BUSY:
                    raise
                time.sleep(0.01)
        self._patient.transact(create, write=True)
