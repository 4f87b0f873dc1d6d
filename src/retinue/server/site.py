"""One project's part of a store, which is all that its server shows or runs."""

import os
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from hashlib import sha256
from typing import Any

from retinue.errors import ConfigError, UnknownSession
from retinue.host import Host
from retinue.journal import SessionInfo, StoredStatus
from retinue.messages import Json
from retinue.project import Project
from retinue.project.check import cross_check, row_of
from retinue.project.listing import latest_sessions
from retinue.session.session import Session
from retinue.session.store import Location, Store


class Site:
    """A project with the host that runs its sessions, as a server uses them."""

    def __init__(
        self,
        project: Project,
        store: Store | Location = None,
        *,
        agent: str | None = None,
        model: str | None = None,
    ) -> None:
        self.project = project
        self._agent = agent
        self._model = model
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
        return self.project.owns(info)

    async def id_for(self, key: str) -> str:
        """The session that an idempotency key has started, or else is to start."""
        project = self.project
        free = []
        # The most lasting comes first. The key may have come before the team had a name or a link.
        scopes = (
            project.cluster and project.cluster.queue,
            project.name and f"name={project.name}",
            project.launch.folder,
            project.folder,
        )
        for scope in dict.fromkeys(filter(None, scopes)):
            session = sha256(os.fsencode(f"{scope} {key}")).hexdigest()[:16]
            try:
                if self.has(await self.host.store.info(session)):
                    return session
            except UnknownSession:
                free.append(session)
        if not free:
            raise ConfigError("That key started another team's session. Use a new one.")
        return free[0]

    async def info(self, session: str) -> SessionInfo:
        if not self.has(info := await self.host.store.info(session)):
            raise UnknownSession(f"There is no session {session} here.")
        return info

    async def sessions(self, status: StoredStatus | None, limit: int) -> list[SessionInfo]:
        return await latest_sessions(self.host.store, self.has, status=status, limit=limit)

    @cached_property
    def files(self) -> list[Json]:
        found = [file for file in self.project.files.found if file.scope != "built-in"]
        cross_check(self.project, found)
        return list(map(row_of, found))

    def _reopen(self, info: SessionInfo) -> Session[Any] | None:
        return self.project.resume(info, self.host.store) if self.has(info) else None
