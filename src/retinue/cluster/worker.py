"""A worker: it takes sessions from a queue, and advances each until it is at rest."""

import asyncio
import logging
import time
from collections.abc import Callable
from datetime import timedelta
from typing import Any

from retinue.errors import ConfigError, LeaseLost, RetinueError, StoreError, UnknownSession, needs
from retinue.journal import UNFINISHED, SessionInfo
from retinue.messages import Json
from retinue.runtime.masking import log_failure
from retinue.session.pool import Cluster
from retinue.session.session import Session, runner_of
from retinue.session.store import Location, Store

with needs("cluster"):
    from temporalio import activity, worker
    from temporalio.exceptions import ApplicationError

    from retinue.cluster.workflow import ADVANCE, SessionWorkflow

log = logging.getLogger("retinue")

BEAT = 1.0
SWEEP = 2.0
"""Seconds between looks for sessions whose wake-up was lost."""
CONCURRENCY = 100


class Worker:
    """Takes sessions from a pool's queue, and advances each until it is at rest.

    `reopen` rebuilds a stored session. `concurrency` is how many may run here at once.
    """

    def __init__(
        self,
        reopen: Callable[[SessionInfo], Session[Any]],
        cluster: Cluster,
        store: Store | Location = None,
        *,
        concurrency: int = CONCURRENCY,
    ) -> None:
        if concurrency < 1:
            raise ConfigError(f"A worker's concurrency is 1 or more, not {concurrency}.")
        self._reopen = reopen
        self._cluster = cluster
        self._concurrency = concurrency
        self._store = store if isinstance(store, Store) else Store(store)
        self._journal = cluster.journal(self._store)
        self._draining = asyncio.Event()
        self._running = 0
        self._reached = 0.0

    def drain(self) -> None:
        """Take no more, let the effects in flight end, and leave the sessions to other workers."""
        self._draining.set()

    def health(self) -> Json:
        """Report the worker's health, which is `ok` while both the store and Temporal answer."""
        status = "ok" if time.monotonic() - self._reached < 5 * SWEEP else "unreachable"
        return {
            "status": "draining" if self._draining.is_set() else status,
            "sessions": self._running,
            "concurrency": self._concurrency,
        }

    async def run(self) -> None:
        """Serve the queue, and return once the worker is drained."""
        try:
            client = await self._cluster.connect()
        except ConnectionError as error:
            raise RetinueError(str(error)) from None
        # Few polls, since each that a frozen worker left open swallows a task for some seconds.
        polls = worker.PollerBehaviorSimpleMaximum(2)
        running = worker.Worker(
            client,
            task_queue=self._cluster.queue,
            workflows=[SessionWorkflow],
            activities=[self._advance],
            max_concurrent_activities=self._concurrency,
            max_cached_workflows=0,  # So that no workflow is tied to a worker, or held in memory.
            max_heartbeat_throttle_interval=timedelta(seconds=BEAT),
            activity_task_poller_behavior=polls,
            workflow_task_poller_behavior=polls,
        )
        serving = asyncio.create_task(running.run())
        serving.add_done_callback(lambda _: self.drain())
        sweeping = asyncio.create_task(self._sweep())
        try:
            await self._draining.wait()
        finally:
            sweeping.cancel()
            if not serving.done():
                await running.shutdown()
        try:
            await serving
        except RuntimeError as error:
            raise RetinueError(f"Temporal refused this worker: {error}") from None

    @activity.defn(name=ADVANCE)
    async def _advance(self, session_id: str) -> None:
        session: Session[Any] | None = None
        stopping = False

        async def advance() -> None:
            nonlocal session
            if (info := await self._store.info(session_id)).status in UNFINISHED and not stopping:
                session = self._reopen(info)
                await runner_of(session).work()

        self._running += 1
        work = asyncio.create_task(advance())
        suspending = None
        while not work.done():
            try:
                if not (await asyncio.wait([work], timeout=BEAT))[0]:
                    activity.heartbeat()
            except asyncio.CancelledError:  # This worker drains, or Temporal has given it up.
                stopping = True
                suspending = suspending or (session and asyncio.create_task(session.suspend()))
        self._running -= 1
        if suspending:
            await asyncio.gather(suspending, return_exceptions=True)
        error = work.exception()
        if error and not isinstance(error, UnknownSession):
            message = f"Session {session_id}: {error}"
            if isinstance(error, LeaseLost):
                log.info(message)
            else:
                log_failure(message, None if isinstance(error, RetinueError) else error)
            # Its kind alone, since a message may quote the session.
            raise ApplicationError("See the worker's log.", type=type(error).__name__)
        if stopping:
            raise ApplicationError("It was suspended, for another worker to go on.")

    async def _sweep(self) -> None:
        while True:
            try:
                await self._cluster.has_workers()  # For the health report.
                for session in await self._journal.neglected(self._cluster.queue):
                    await self._cluster.wake(session)
                self._reached = time.monotonic()
            except (ConnectionError, StoreError) as error:
                log.info(error)
            await asyncio.sleep(SWEEP)
