"""Writing a session: buffered appends under a lease, committed in groups."""

import asyncio
from collections.abc import Callable

from retinue.errors import LeaseLost, StoreError
from retinue.events import Command, Event
from retinue.journal.base import Holding, Inbox, Journal, Profile, Snapshot, StoredStatus, Write
from retinue.journal.codec import Cursor, round_trip

TICK = 0.05
"""Seconds between looks at the inbox, and the longest that an append stays unwritten."""

_writers: dict[tuple[Journal, asyncio.AbstractEventLoop], _Writer] = {}


async def acquire(
    journal: Journal, session: str, profile: Profile, after: Cursor, post: Command | None
) -> tuple[Lease | None, list[Event]]:
    """Take a session's lease, and read the events after a cursor.

    If the lease is held, it gives None in its place and leaves `post` for the holder.
    """
    holding, events, mail = await journal.acquire(session, profile, after, post)
    if holding is None:
        return None, events
    place = (journal, asyncio.get_running_loop())
    writer = _writers.get(place) or _writers.setdefault(place, _Writer(*place))
    lease = writer.leases[holding] = Lease(writer, session, holding, after.seq + len(events))
    lease.receive(mail)
    return lease, events


class Lease:
    """The right to write one session."""

    def __init__(self, writer: _Writer, session: str, holding: Holding, length: int) -> None:
        self._writer = writer
        self.session = session
        self.holding = holding
        self.journal = writer.journal
        self.length = self.committed = length
        self.held = True
        self.may_lapse = writer.journal.spans_machines
        self.error: StoreError | None = None
        self.mail: list[Command] = []
        self.on_change: Callable[[], None] = lambda: None
        """A callback for when mail comes or the lease breaks."""
        self._read = self._taken = 0

    def append(self, event: Event) -> Event:
        """Buffer an event, and return it as it will read back.

        One that would not read back raises `ToolError`.
        """
        if not self.held:
            raise self._loss()
        event.seq = self.length + 1
        write = self._next_write()
        body, stored = round_trip(event, write.blobs)
        write.bodies.append(body)
        self.length += 1
        return stored

    def keep(self, snapshot: Snapshot) -> None:
        """Store a snapshot of all that has been appended, with the next commit."""
        write = self._next_write()
        earlier = write.snapshot.turns if write.snapshot else []
        write.snapshot = Snapshot(snapshot.data, earlier + snapshot.turns)

    def publish(self, event: Event) -> None:
        """Pass a delta on to other machines, with the next commit."""
        if self.held and not event.seq:
            self._next_write().deltas.append(event)

    async def commit(self, *, sync: bool = False, alone: bool = False) -> None:
        """Store what was appended.

        Args:
            sync: It must also survive a power cut.
            alone: Nothing else in the session is running, so there is no group to wait for.
        """
        length = self.length
        if self.held and self.committed < length:
            await self._writer.flush(sync, alone)
        if self.committed < length:
            raise self._loss()

    async def release(self, status: StoredStatus, *, force: bool = False) -> bool:
        """Commit and let go. Unless forced, it keeps the lease if the inbox holds more."""
        if self.held:
            write = self._next_write()
            write.release = status
            write.force = force
            await self._writer.flush(sync=False, alone=False)
        if self.error:
            raise self.error
        return not self.held

    def receive(self, mail: Inbox) -> None:
        for number, post in mail:
            if number > self._read:
                self._read = number
                self.mail.append(post)
                self.on_change()

    def take_mail(self) -> list[Command]:
        """Return and clear the posts received.

        The caller must append what they cause before it awaits anything.
        """
        mail = self.mail
        self.mail = []
        self._next_write().taken = self._taken = self._read
        return mail

    def _loss(self) -> StoreError:
        return self.error or LeaseLost(f"This process has let session {self.session} go.")

    def _next_write(self) -> Write:
        writes = self._writer.writes
        if (write := writes.get(self)) is None:
            write = writes[self] = Write(
                self.session, self.holding, self.length + 1, [], self._taken
            )
        return write


class _Writer:
    """Group commit and inbox polling for the leases of one event loop. It ends with the last."""

    def __init__(self, journal: Journal, loop: asyncio.AbstractEventLoop) -> None:
        self.journal = journal
        self._loop = loop
        self.leases: dict[Holding, Lease] = {}
        self.writes: dict[Lease, Write] = {}
        self._waiters: list[asyncio.Future[None]] = []
        self._sync = self._due = False
        self._committing = asyncio.Lock()
        self._wake: asyncio.Future[None] = loop.create_future()
        self._timer = loop.call_later(TICK, self._tick)
        self._task = loop.create_task(self._serve())

    def flush(self, sync: bool, alone: bool) -> asyncio.Future[None]:
        """Ask for a commit, and return a future for it. It follows any that is under way."""
        self._sync |= sync
        # This may not yield to the loop at all, so it stands back whenever a tick is due.
        if alone and len(self.leases) == 1 and self._loop.time() < self._timer.when():
            return asyncio.shield(asyncio.Task(self._commit(), loop=self._loop, eager_start=True))
        self._waiters.append(done := self._loop.create_future())
        if not self._wake.done():
            self._wake.set_result(None)
        return done

    def _tick(self) -> None:
        self._due = True
        self._timer = self._loop.call_later(TICK, self._tick)
        if not self._wake.done():
            self._wake.set_result(None)

    async def _serve(self) -> None:
        waiters: list[asyncio.Future[None]] = []
        try:
            while self.leases:
                await self._wake
                self._wake = self._loop.create_future()
                waiters = self._waiters
                self._waiters = []
                await self._commit()
                _settle(waiters)
                if self._due:
                    self._due = False
                    await self._poll()
        finally:
            del _writers[self.journal, self._loop]
            self._timer.cancel()
            for lease in list(self.leases.values()):  # Only if the loop is shutting down.
                self._drop(lease, StoreError("The event loop closed while the session ran."))
            _settle(waiters + self._waiters)

    async def _commit(self) -> None:
        async with self._committing:
            await self._write_batch()

    async def _write_batch(self) -> None:
        batch = {lease: write for lease, write in self.writes.items() if lease.held}
        sync = self._sync
        self._sync = False
        self.writes = {}
        if not batch:
            return
        try:
            receipts = await self.journal.write(list(batch.values()), sync)
        except StoreError as error:
            for lease in batch:
                self._drop(lease, error)
            return
        for (lease, write), mail in zip(batch.items(), receipts, strict=True):
            if mail is None:
                self._drop(lease, LeaseLost(f"Another process took session {lease.session} over."))
                continue
            lease.committed += len(write.bodies)
            if mail:
                lease.receive(mail)
            elif write.release:
                self._drop(lease, None)

    async def _poll(self) -> None:
        try:
            inbox = await self.journal.inbox(list(self.leases))
        except StoreError:
            return  # The next commit reports a store that stays broken.
        if inbox:
            for holding, lease in self.leases.items():
                lease.receive(inbox.get(holding.key, []))

    def _drop(self, lease: Lease, error: StoreError | None) -> None:
        del self.leases[lease.holding]
        self.journal.forget(lease.holding)
        lease.held = False
        lease.error = error
        if error:
            lease.on_change()


def _settle(waiters: list[asyncio.Future[None]]) -> None:
    for waiter in waiters:
        if not waiter.done():
            waiter.set_result(None)
