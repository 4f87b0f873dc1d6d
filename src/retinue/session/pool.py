"""Handing sessions to a pool. Temporal is imported on first use, and is only ever told ids."""

import asyncio
import logging
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from datetime import timedelta
from typing import TYPE_CHECKING, Annotated

from msgspec import Meta, Struct

from retinue.errors import ConfigError, needs
from retinue.events import Command
from retinue.journal import Cursor, Profile
from retinue.session.store import Store

if TYPE_CHECKING:
    from temporalio.client import Client

    from retinue.journal.postgres import PostgresJournal

log = logging.getLogger("retinue")

WORKFLOW, SIGNAL = "retinue.session", "wake"
TASK_TIMEOUT = timedelta(seconds=4)
"""The timeout of a workflow's task, which waits this long if a frozen worker was given it."""
PATIENCE = 5.0
"""Seconds that a call to Temporal may take."""

_clients: dict[Cluster, Client] = {}


class Cluster(Struct, frozen=True, omit_defaults=True):
    """A pool of workers. Temporal's own variables give the TLS settings and the API key."""

    queue: Annotated[str, Meta(min_length=1)]
    """The task queue of one team's workers. Another team, or another store, needs another name."""
    address: str | None = None
    """Temporal's address. The default is `$TEMPORAL_ADDRESS`, else `localhost:7233`."""
    namespace: str | None = None
    """Temporal's namespace. The default is `$TEMPORAL_NAMESPACE`, else `default`."""

    def journal(self, store: Store) -> PostgresJournal:
        with needs("cluster"):
            import temporalio  # noqa: F401

            from retinue.journal.postgres import PostgresJournal
        if not isinstance(store.journal, PostgresJournal):
            raise ConfigError(
                f"Workers cannot share the store {store.location}. Give a postgresql:// URL, "
                "as the store or in RETINUE_STORE."
            )
        return store.journal

    async def connect(self) -> Client:
        """Return the shared Temporal client, connecting on first use. Raises `ConnectionError`."""
        from temporalio.client import Client
        from temporalio.envconfig import ClientConfig

        if self not in _clients:
            try:
                options = ClientConfig.load_client_connect_config()
            except (OSError, RuntimeError, ValueError) as error:
                raise ConfigError(f"Temporal's settings cannot be read: {error}.") from None
            address = self.address or options.get("target_host") or "localhost:7233"
            namespace = self.namespace or options.get("namespace") or "default"
            options.update({"target_host": address, "namespace": namespace})
            async with _calling(f" at {address}"):
                _clients[self] = await Client.connect(**options)
        return _clients[self]

    async def submit(
        self, store: Store, session: str, profile: Profile, after: Cursor, post: Command | None
    ) -> None:
        """Store a post for the pool, and wake the session's workflow.

        The journal comes first, so a wake-up that fails loses nothing.
        """
        await self.journal(store).submit(session, profile, after, post, self.queue)
        try:
            await self.wake(session)
        except ConnectionError as error:
            log.warning(f"{error} Session {session} is stored, and waits for a worker to find it.")

    async def wake(self, session: str) -> None:
        """Signal the session's workflow, which starts it if need be."""

        client = await self.connect()
        async with _calling():
            await client.start_workflow(
                WORKFLOW,
                session,
                id=self.workflow_id(session),
                task_queue=self.queue,
                start_signal=SIGNAL,
                task_timeout=TASK_TIMEOUT,
            )

    async def has_workers(self) -> bool:
        from temporalio.api.taskqueue.v1 import TaskQueue
        from temporalio.api.workflowservice.v1 import DescribeTaskQueueRequest

        client = await self.connect()
        asked = DescribeTaskQueueRequest(
            namespace=client.namespace, task_queue=TaskQueue(name=self.queue)
        )
        async with _calling():
            return bool((await client.workflow_service.describe_task_queue(asked)).pollers)

    async def obstacle(self, session: str) -> str:
        """Why no worker has taken a session, unless they are only busy."""
        try:
            if not await self.has_workers():
                return f"No worker serves the queue {self.queue!r}. Start one: retinue worker"
            handle = (await self.connect()).get_workflow_handle(self.workflow_id(session))
            async with _calling():
                found = await handle.describe()
        except ConnectionError as error:
            return str(error)
        for activity in found.raw_description.pending_activities:
            if kind := activity.last_failure.application_failure_info.type:
                return f"A worker could not run it ({kind}). The worker's log has the cause."
        return ""

    def workflow_id(self, session: str) -> str:
        return f"retinue/{self.queue}/{session}"


@asynccontextmanager
async def _calling(where: str = "") -> AsyncIterator[None]:
    from temporalio.service import RPCError

    try:
        async with asyncio.timeout(PATIENCE):
            yield
    except (RPCError, RuntimeError, ValueError, TimeoutError) as error:
        raise ConnectionError(
            f"Temporal{where} cannot be used: {str(error) or 'it does not answer'}. Check its "
            "address, the namespace and the TEMPORAL_ variables."
        ) from None
