"""The team that a project folder defines, and the sessions that it starts."""

import logging
import os
from copy import copy
from functools import cached_property
from typing import Any, Self

import msgspec
from msgspec.structs import asdict, replace

from retinue.definitions.discovery import (
    warn_of_unusable,
)
from retinue.errors import ConfigError, RetinueError
from retinue.journal import SessionInfo
from retinue.permissions import Mode, Permissions
from retinue.project.folder import Folder
from retinue.project.intact import Intact
from retinue.project.launch import LaunchOptions
from retinue.project.remotes import start_servers
from retinue.project.settings import (
    Rules,
    settings_file,
    user_folder,
)
from retinue.project.team import Team
from retinue.project.workspaces import workspace_for
from retinue.runtime.agent import Agent
from retinue.runtime.extension import Tool
from retinue.session.session import Session
from retinue.session.store import Store
from retinue.skills.agents import mode_of
from retinue.workspace.workspace import Workspace

log = logging.getLogger("retinue")


class Project(Folder):
    """Builds a team and its sessions from a folder's files and the user's own.

    Args:
        trust: Let the folder run its code and widen settings. Without it, only what narrows counts.
        flags: The other fields of `LaunchOptions`, which come over the settings: `limits`, `allow`,
            `deny`, `mode`, `sandbox`, `cluster`.
    """

    def __init__(
        self, folder: str | os.PathLike[str] = ".", *, trust: bool = False, **flags: Any
    ) -> None:
        super().__init__(folder, trust=trust, **flags)
        self._root = self.folder
        self._variants: dict[bytes, Project] = {}

    @classmethod
    def reopen(cls, launch: LaunchOptions) -> Self:
        return cls(**asdict(launch))

    @cached_property
    def team(self) -> Team:
        warn_of_unusable(self.files.found)
        if self.user.name:
            log.warning(
                f"`name` in {settings_file(user_folder())} is ignored. Set it in a project."
            )
        if self.ignored:
            more = f" and {len(self.ignored) - 5} more" if len(self.ignored) > 5 else ""
            log.warning(
                f"{self.base} is not trusted, so these were ignored: "
                f"{', '.join(self.ignored[:5])}{more}. Add --trust to use them."
            )
        return self._build_team()

    def working_in(self, root: str | os.PathLike[str]) -> Self:
        """The same team, with another folder as the root of its workspace tools."""
        _ = self.team  # Its files, code and servers are loaded once, and shared.
        other = copy(self)
        other._root = os.fspath(root)
        del other.workspace
        other.workspace.instructions = self.workspace.instructions
        other.team = other._build_team()
        return other

    def _under(self, launch: LaunchOptions) -> Self:
        """The same files, code and servers, under other flags."""
        other = self.reopen(replace(launch, folder=self.folder))  # A link may have moved on.
        other.launch = replace(other.launch, folder=self.launch.folder)
        if other.trusted == self.trusted:
            other.files = self.files
            other.code = self.code
            other._served = self._served
        return other

    def _build_team(self) -> Team:
        semantic = self.settings.semantic_search or self.user.semantic_search
        return Team(
            self.files,
            self.code,
            self.workspace,
            semantic=semantic,
            trusted=self.trusted,
            served=self._served,
        )

    @cached_property
    def _served(self) -> list[Tool]:
        return start_servers(self.servers, self.base)

    @cached_property
    def workspace(self) -> Workspace:
        return workspace_for(self, self._root)

    def permissions(self, agent: str) -> list[Permissions]:
        """Return the layers of permissions for a session of this agent.

        The first holds the session's mode, which the others can only narrow.
        """
        own = self.settings.permissions
        users = self.user.permissions
        launch = self.launch
        layers = [
            (Rules(launch.mode, launch.allow, [], launch.deny), self.folder),
            (own, self.base),
        ]
        layers += [*self.claude.rules, (users, user_folder())]
        file = self.team.agent_files.get(agent)
        modes: list[Mode | None] = [
            *(rules.mode for rules, _ in layers),
            mode_of(file) if file else None,
            "default",
        ]
        # An untrusted folder's mode adds to the user's own, and cannot take its place.
        kept = () if self.trusted or launch.mode else ("plan", "dontAsk")
        return [
            Permissions(mode=next(filter(None, modes))),
            *(Permissions(mode=mode) for mode in modes if mode in kept),
            *(
                Permissions(allow=r.allow, ask=r.ask, deny=r.deny, source=base)
                for r, base in layers
            ),
        ]

    def agent(self, name: str | None = None) -> Agent[Any]:
        """The named agent or skill; else the one that the settings name; else the built-in one."""
        return self.team.main(name or self.settings.agent or self.user.agent)

    def session(
        self,
        *,
        agent: str | None = None,
        model: str | None = None,
        default_model: str | None = None,
        **options: Any,
    ) -> Session[Any]:
        """A session that the command line can take up by its id. `options` are `Session`'s."""
        if self.is_gone:  # Its tools would fail, and so use approvals up.
            raise ConfigError(
                f"{self.folder}, which this process loaded, has been removed. Restart the process."
            )
        main = self.agent(agent)
        default = self.settings.model or default_model or self.user.model
        launch = replace(
            self.launch,
            agent=agent or self.settings.agent or self.user.agent,
            model=model,
            cluster=options.setdefault("cluster", self.cluster),
        )
        hooks = [*self.permissions(main.name), *self.code.hooks, *options.pop("hooks", ())]
        if self.code.deps and "deps" not in options:
            try:
                options["deps"] = self.code.deps(options.get("owner"))
            except Exception as error:
                raise RetinueError(f"DEPS raised {type(error).__name__}: {error}") from error
        return Session(
            main,
            model=model,
            default_model=default,
            limits=self.limits,
            hooks=[Intact(self.files, self.team), *hooks, *self.claude.hooks],
            **{"models": self.aliases, "origin": msgspec.to_builtins(launch)} | options,
        )

    def resume(self, info: SessionInfo, store: Store) -> Session[Any]:
        """A stored session, under the flags that it was started with, on this folder's files."""
        launch = LaunchOptions.of(info) if info.origin else replace(self.launch, agent=info.agent)
        if launch.cluster or self.cluster:  # Whether its sender trusted a folder is no matter here.
            launch = replace(launch, trust=self.trusted)
        own = _flags(self.launch)
        flags = _flags(launch)
        if flags != own and flags not in self._variants:
            if len(self._variants) >= 100:
                self._variants.clear()
            self._variants[flags] = self._under(launch)
        return self._variants.get(flags, self).session(
            id=info.id,
            store=store,
            owner=info.owner,
            agent=launch.agent,
            model=launch.model,
            default_model=launch.chosen_model,
            cluster=self.cluster or launch.cluster,
        )


def _flags(launch: LaunchOptions) -> bytes:
    """What of a launch changes the project itself."""
    same: Any = dict.fromkeys(("folder", "name", "agent", "model", "chosen_model", "cluster"))
    return msgspec.json.encode(replace(launch, **same))
