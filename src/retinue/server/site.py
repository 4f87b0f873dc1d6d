"""One project's part of a store, which is all that its server shows or runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any

from retinue.errors import UnknownSession
from retinue.host import Host
from retinue.journal import SessionInfo, StoredStatus
from retinue.messages import Json
from retinue.project import Project
from retinue.project.check import cross_check, row_of
from retinue.session import Session
from retinue.store import Location, Store


class Site:
    def __init__(
        self,
        project: Project,
        store: Store | Location = None,
        *,
        agent: str | None = None,
        model: str | None = None,
    ) -> None:
        self.project, self.folder = project, project.launch.folder
        self.name = project.cluster.queue if project.cluster else self.folder
        """The same on every server that shares its sessions."""
        self._agent, self._model = agent, model
        self.host = Host(self._reopen, store)

    @asynccontextmanager
    async def lifespan(self, app: object) -> AsyncIterator[None]:
        async with self.host:
            yield

    def new(self, id: str | None = None, owner: str | None = None) -> Session[Any]:
        return self.project.session(
            id=id, store=self.host.store, owner=owner, agent=self._agent, model=self._model
        )

    def has(self, info: SessionInfo) -> bool:
        """On a pool, the folder has another path on each machine, and the queue names the team."""
        cluster, queue = self.project.cluster, info.origin.get("cluster", {}).get("queue")
        return info.origin.get("folder") == self.folder or bool(cluster and cluster.queue == queue)

    async def info(self, session: str) -> SessionInfo:
        if not self.has(info := await self.host.store.info(session)):
            raise UnknownSession(f"There is no session {session} here.")
        return info

    async def sessions(self, status: StoredStatus | None, limit: int) -> list[SessionInfo]:
        """From among the store's latest ten thousand."""
        for reach in (limit, 10_000):
            found = await self.host.store.sessions(status=status, limit=reach)
            if len(ours := list(filter(self.has, found))) >= limit or len(found) < reach:
                break
        return ours[:limit]

    @cached_property
    def files(self) -> list[Json]:
        found = [file for file in self.project.files.found if file.scope != "built-in"]
        cross_check(self.project, found)
        return list(map(row_of, found))

    def _reopen(self, info: SessionInfo) -> Session[Any] | None:
        return self.project.resume(info, self.host.store) if self.has(info) else None
