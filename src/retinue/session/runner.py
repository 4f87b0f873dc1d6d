"""Getting a session's post acted on: here, by the process that holds the session, or by a pool."""

import asyncio
import logging
import time
from collections.abc import Sequence
from typing import Any

from retinue.errors import KeyReused, StoreError, UnknownSession
from retinue.events import Answer, Cancel, Command, Event, Resume, Send, Submitted
from retinue.journal import UNFINISHED, Lease, Profile, acquire
from retinue.runtime.agent import Agent
from retinue.runtime.approvals import check_taken
from retinue.runtime.driver import Driver
from retinue.runtime.history import History
from retinue.runtime.history.reader import Reader
from retinue.runtime.run import Run, Setup
from retinue.session.follow import Follower
from retinue.session.pool import Cluster
from retinue.session.store import Store

log = logging.getLogger("retinue")

EXPLAIN = 5.0
"""Seconds in a pool's queue after which the reason is looked for."""


class Runner:
    """The part of a `Session` that takes the lease and runs, or else posts and follows."""

    def __init__(
        self, agent: Agent[Any], store: Store, profile: Profile, setup: Setup, *, is_new: bool
    ) -> None:
        self._agent = agent
        self._store = store
        self._profile = profile
        self._setup = setup
        self._id = setup.session
        self._journal = store.journal
        self.reader = Reader(store.journal, setup.session, profile.owner)
        self.listeners = setup.listeners
        self._follower = Follower(setup.listeners)
        self._history: History | None = None
        """The fold so far. An operation takes it while it runs, so none is ever shared."""
        self._is_new = is_new
        """Whether the id was just made up, so there is nothing to read before the first message."""
        self.driver: Driver | None = None
        self.suspends = 0

    async def read(self) -> History:
        self._history = await self._take_history()
        return self._history

    async def check_identity(self) -> None:
        """Raises `UnknownSession` if the session that it has read has since been deleted."""
        if self._history and self._history.length:
            await self.read()

    async def advance(self, post: Command | None, cluster: Cluster | None) -> History:
        """Act on a post, and return once the session is at rest or this process is suspended."""
        history = History()
        suspends = self.suspends
        is_new = self._is_new
        self._is_new = False
        try:
            if not is_new:
                history = await self._take_history()
        except UnknownSession:
            if self._history or not isinstance(post, Send):  # A message creates the session.
                raise
        try:
            if cluster and post:
                await self._run_on(cluster, history, post, suspends)
            else:
                await self._run_here(history, post, suspends)
        except UnknownSession:
            self._history = history
            raise
        self._history = history
        if isinstance(post, Answer):
            check_taken(history, post)
        return history

    def check_model(self) -> None:
        """Report a missing key before anything is stored. A flow may need no model itself."""
        if self._agent.kind == "agent":
            name = self._setup.models.main.name
            if self._profile.origin:
                self._profile.origin["chosen_model"] = name

    async def work(self) -> None:
        """Do in this process whatever is left to do, and nothing new. Hosts and workers call it."""
        suspends = self.suspends
        if (await self.read()).open_turns:
            self.check_model()  # A worker that lacks a key must not end a turn half done.
        if suspends == self.suspends:
            await self.advance(None, None)

    async def suspend(self) -> None:
        self.suspends += 1
        if driver := self.driver:
            driver.suspend()
            while self.driver is driver:
                await asyncio.sleep(0.005)

    async def drive(
        self, lease: Lease, history: History, post: Command | None, *, suspended: bool
    ) -> None:
        listeners = self._setup.listeners
        driver = self.driver = Driver(Run(self._setup, lease, history), self._agent)
        if suspended:
            driver.suspend()
        if lease.may_lapse:
            listeners.append(lease.publish)
        try:
            await driver.advance(post)
        finally:
            self._follower.told = lease.committed
            if lease.may_lapse:
                listeners.remove(lease.publish)
            if self.driver is driver:
                self.driver = None
        if lease.error:
            raise lease.error

    async def _run_here(self, history: History, post: Command | None, suspends: int) -> None:
        """Run the session if its lease is free. Else leave the post for the holder, and follow."""
        # A `Resume` must not outlast the run that is under way, and try it again if it fails.
        mailed = None if isinstance(post, Resume) else post
        lease, _ = await self._acquire(history, mailed, post)
        if lease:
            return await self.drive(lease, history, post, suspended=suspends != self.suspends)
        if isinstance(post, Send):
            await self._check_key(history, post, await self._journal.posts(self._id))
        with self._follower.watching(self._journal, self._id) as change:
            while not lease:
                if isinstance(post, Answer):
                    check_taken(history, post)
                if suspends != self.suspends:
                    return
                await change()
                deltas = self._follower.take_deltas()
                lease, events = await self._acquire(history, None, post)
                self._retell(events, deltas)
        await self.drive(lease, history, None, suspended=suspends != self.suspends)

    async def _run_on(
        self, cluster: Cluster, history: History, post: Command, suspends: int
    ) -> None:
        """Leave the post for the pool, and follow until the session is at rest."""
        with self._follower.watching(self._journal, self._id) as change:
            events = await self._submit(cluster, history, post)
            self._follower.tell([], [Submitted(path="", time=time.time())])
            self._retell(events, [])
            explain_at = time.monotonic() + EXPLAIN
            while suspends == self.suspends:
                deltas = self._follower.take_deltas()
                status = (await self._journal.info(self._id, self._profile.owner)).status
                self._retell(await self.reader.catch_up(history), deltas)
                if status not in UNFINISHED:
                    return
                if isinstance(post, Answer):
                    check_taken(history, post)
                if status != "running" and time.monotonic() > explain_at:
                    explain_at += 12 * EXPLAIN
                    if obstacle := await cluster.obstacle(self._id):
                        log.warning(f"Session {self._id} waits. {obstacle}")
                await change()

    async def _submit(self, cluster: Cluster, history: History, post: Command) -> list[Event]:
        """Hand a post to the pool.

        Returns the events that were read on the way, and that nobody has heard yet.
        """
        if isinstance(post, Cancel):  # It needs no worker, unless one holds the session.
            lease, events = await self._acquire(history, post, post)
            self._retell(events, [])
            if lease:
                await self.drive(lease, history, post, suspended=True)
            return []
        mailed = None if isinstance(post, Resume) and not history.is_stalled else post
        await cluster.submit(self._store, self._id, self._profile, history.cursor, mailed)
        if not isinstance(post, Send):
            return []
        waiting = await self._journal.posts(self._id)  # First, since a worker may be taking them.
        events = await self.reader.catch_up(history)
        await self._check_key(history, post, waiting)
        return events

    async def _take_history(self) -> History:
        history = self._history
        self._history = None
        if not (history and history.length):
            return await self.reader.open()
        try:
            await self.reader.catch_up(history)
        except UnknownSession:
            self._history = history  # So that it is never taken for a later session with its id.
            raise
        return history

    async def _acquire(
        self, history: History, mailed: Command | None, post: Command | None
    ) -> tuple[Lease | None, list[Event]]:
        lease, events = await acquire(
            self._journal, self._id, self._profile, history.cursor, mailed
        )
        try:
            await self.reader.fold(history, events)
            if isinstance(post, Send):
                await self._check_key(history, post, lease.mail if lease else ())
        except BaseException as error:
            if lease:
                status = "failed" if isinstance(error, StoreError) else history.status_if_stopped
                await lease.release("paused" if lease.holding.was_paused else status, force=True)
            raise
        return lease, events

    def _retell(self, events: list[Event], deltas: list[Event]) -> None:
        if not self.driver:  # Else the listeners hear it all at first hand.
            self._follower.tell(events, deltas)

    async def _check_key(self, history: History, sent: Send, waiting: Sequence[Command]) -> None:
        """Raise `KeyReused` if the message differs from the first one with its key.

        Only the first counts, so this one would be lost.
        """
        turn = await self.reader.turn(history, sent.token)
        first = turn.turn.message if turn else history.queue.get(sent.token)
        rivals = (post for post in waiting if isinstance(post, Send) and post.token == sent.token)
        if (first or next(rivals, sent)) != sent:
            raise KeyReused(f"The key {sent.token!r} came with another message. Use a new one.")
