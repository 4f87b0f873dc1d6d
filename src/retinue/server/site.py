"""One project's part of a store, which is all that its server shows or runs."""

from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from functools import cached_property
from typing import Any

import msgspec
from msgspec.structs import replace

from retinue.errors import UnknownSession
from retinue.host import Host
from retinue.journal import SessionInfo, StoredStatus
from retinue.messages import Json
from retinue.project import Launch, Project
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
        self._agent, self._model = agent, model
        self._projects = {_flags(project.launch): project}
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
        return info.origin.get("folder") == self.folder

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
        """Under the rules that it was started with, which need not be the server's."""
        if not self.has(info):
            return None
        launch = Launch.of(info)
        if (flags := _flags(launch)) not in self._projects:
            self._projects[flags] = Project.reopen(launch)
        return self._projects[flags].session(
            id=info.id,
            store=self.host.store,
            owner=info.owner,
            agent=launch.agent,
            model=launch.model,
            default_model=launch.chosen_model,
        )


def _flags(launch: Launch) -> bytes:
    return msgspec.json.encode(replace(launch, agent=None, model=None, chosen_model=None))
