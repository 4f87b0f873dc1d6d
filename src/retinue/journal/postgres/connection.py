"""A process's connections to one database: a pool for queries, and one that listens."""

import asyncio
import secrets
import threading
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from typing import Any

import psycopg
from psycopg.conninfo import conninfo_to_dict
from psycopg_pool import ConnectionPool

from retinue.errors import ConfigError, StoreError
from retinue.journal.base import without_password
from retinue.journal.postgres.notices import CHANNEL, Watchers
from retinue.journal.postgres.schema import migrate

Db = psycopg.Connection[Any]

POOL = 8
OUTAGE = 30.0
"""Seconds for which a query is tried again, as while the server restarts."""
_DEFAULTS = {
    "application_name": "retinue",
    "client_encoding": "UTF8",
    "connect_timeout": 10,
    "keepalives_idle": 10,
    "keepalives_interval": 3,
    "tcp_user_timeout": 20_000,
}
_PASSING = ("08", "40", "57P", "25P03", "53300")
"""The SQL states that are worth a retry.

They are a lost connection, a deadlock, a shutdown, an idle transaction and too many connections.
"""


class Link:
    """A process's connections to one database.

    Queries run in threads, so one link serves every event loop and outlives each.
    """

    def __init__(self, url: str) -> None:
        self.location = without_password(url)
        self.holder = secrets.randbits(63)
        """An advisory lock that shows this process to be alive. The server drops it if it dies."""
        self.watchers = Watchers()
        self._closed = threading.Event()
        try:
            self._options: dict[str, Any] = _DEFAULTS | conninfo_to_dict(url) | {"autocommit": True}
            # An @ or a / in a password moves part of it into one of these.
            if any("@" in str(self._options.get(part)) for part in ("host", "port", "dbname")):
                raise psycopg.Error
        except psycopg.Error:  # Its message may quote the password.
            raise ConfigError(
                "The store's URL cannot be read. Write postgresql://user@host:port/database, and "
                "give a password in PGPASSWORD, or percent-encoded."
            ) from None
        try:
            listener = self._listener()
        except psycopg.Error as error:
            raise self._error(error) from None
        self._pool = ConnectionPool(
            kwargs=self._options,
            min_size=0,
            max_size=POOL,
            open=True,
            configure=_configure,
            timeout=2,
            reconnect_timeout=1,
            num_workers=1,
        )
        self._threads = ThreadPoolExecutor(POOL, "retinue-postgres")
        threading.Thread(target=self._listen, args=(listener,), daemon=True).start()

    def close(self) -> None:
        self._closed.set()
        self._threads.shutdown(wait=False)
        self._pool.close(timeout=1)

    async def run[T](self, work: Callable[[Db], T]) -> T:
        """Run `work` on a pooled connection, retrying through an outage.

        It must be safe to repeat, since a commit may succeed and its reply be lost.
        """
        loop = asyncio.get_running_loop()
        deadline = 0.0
        while True:
            done = loop.run_in_executor(self._threads, self._run, work)
            try:
                return await asyncio.shield(done)
            except asyncio.CancelledError:
                await asyncio.gather(done, return_exceptions=True)  # The caller can then undo it.
                raise
            except psycopg.Error as error:
                deadline = deadline or time.monotonic() + OUTAGE
                if not _is_passing(error) or time.monotonic() > deadline:
                    raise self._error(error) from error
            await asyncio.sleep(0.05)

    def attempt(self, work: Callable[[Db], object]) -> None:
        """Run `work` once in the background, and ignore any failure."""
        with suppress(RuntimeError):  # The interpreter is stopping.
            self._threads.submit(self._run, work)

    def _run[T](self, work: Callable[[Db], T]) -> T:
        with self._pool.connection() as db:
            return work(db)

    def _listener(self) -> Db:
        db = psycopg.connect(**self._options)
        try:
            migrate(db, self.location)
            db.execute("SET idle_session_timeout = 0; SET tcp_user_timeout = '20s'")
            db.execute("SELECT pg_advisory_lock(%s)", (self.holder,))
            db.execute(f"LISTEN {CHANNEL}")
        except BaseException:
            db.close()
            raise
        return db

    def _listen(self, first: Db) -> None:
        db: Db | None = first
        while not self._closed.is_set():
            with suppress(psycopg.Error, StoreError), db or self._listener() as listener:
                while not self._closed.is_set():
                    for notice in listener.notifies(timeout=0.5):
                        self.watchers.tell(notice.payload)
            db = None
            self._closed.wait(0.2)
        first.close()

    def _error(self, error: psycopg.Error) -> StoreError:
        if isinstance(error, psycopg.errors.DiskFull):
            mend = "Free some space on the server, then resume the session."
        elif error.sqlstate:
            mend = "It needs PostgreSQL 14 or later, a primary, and rights on the schema `retinue`."
        else:
            mend = "Check that the server runs, that the database exists, and the password."
        cause = str(error).partition("\n")[0].rstrip(".")
        return StoreError(f"The store {self.location} cannot be used: {cause}. {mend}")


def _is_passing(error: psycopg.Error) -> bool:
    state = error.sqlstate
    return state.startswith(_PASSING) if state else isinstance(error, psycopg.OperationalError)


def _configure(db: Db) -> None:
    """Set up a pooled connection.

    A frozen process must not keep its row locks, and a commit must be on disk.
    """
    db.execute(
        "SET idle_in_transaction_session_timeout = '5s'; SET jit = off; "
        "SET default_transaction_isolation = 'read committed'; "
        "SELECT set_config('synchronous_commit', 'on', false) "
        "WHERE current_setting('synchronous_commit') = 'off'"
    )
