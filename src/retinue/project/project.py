"""A project folder, and the sessions that it starts."""

import logging
import os
from copy import copy
from functools import cached_property
from typing import Any, Self

import msgspec
from msgspec.structs import asdict, replace

from retinue.definitions.discovery import (
    HOME_FOLDERS,
    MANIFEST,
    PROJECT_FOLDERS,
    Finder,
    is_inside,
    locate,
    up_to_git_root,
    warn_of_unusable,
)
from retinue.errors import ConfigError, RetinueError
from retinue.journal import SessionInfo
from retinue.messages import Json
from retinue.permissions import Mode, Permissions
from retinue.project import trust as trusting
from retinue.project.claude import ClaudeSettings
from retinue.project.intact import Intact
from retinue.project.launch import Launch, as_given, is_same_folder
from retinue.project.modules import Code, declared_names, default_modules, load_code
from retinue.project.remotes import servers_in, servers_of_plugin, start_servers
from retinue.project.settings import (
    FILE,
    Rules,
    Settings,
    read_settings,
    settings_file,
    user_folder,
)
from retinue.project.team import BUILT_IN, Team
from retinue.runtime.agent import Agent
from retinue.runtime.extension import Tool
from retinue.runtime.limits import Limits
from retinue.session.session import Session
from retinue.session.store import Store
from retinue.skills.agents import mode_of
from retinue.skills.selection import pool_of
from retinue.workspace import Sandbox
from retinue.workspace.command_hooks import scripts_in
from retinue.workspace.workspace import TOOLS, Workspace

log = logging.getLogger("retinue")


class Project:
    """The skills, agents, tools and settings that a folder has, with the user's own.

    Args:
        trust: Let the folder run its code and widen settings. Without it, only what narrows counts.
        flags: The other fields of `Launch`, which come over the settings: `limits`, `allow`,
            `deny`, `mode`, `sandbox`, `cluster`.
    """

    def __init__(
        self,
        folder: str | os.PathLike[str] = ".",
        *,
        trust: bool = False,
        **flags: Any,
    ) -> None:
        given = as_given(folder)
        self.folder = os.path.realpath(given)
        if not os.path.isdir(self.folder):
            raise ConfigError(f"The project folder {given} does not exist.")
        self._root = self.folder
        self._chain = up_to_git_root(self.folder)
        with_settings = (place for place in self._chain if settings_file(place))
        self.base = next(with_settings, self.folder)
        """The folder of retinue.toml, to which its paths are relative."""
        self.trusted = trust or trusting.is_trusted(self.base)
        self.ignored: list[str] = []
        """What would take effect if the folder were trusted."""
        self.user = read_settings(user_folder())
        self.settings = own = read_settings(self.base)
        self.name = own.name
        if own.tools is None:
            own.tools = default_modules(self.base)
        self.modules = [os.path.join(self.base, module) for module in own.tools]
        if not self.trusted:
            ceiling = Limits(**self.user.limits)
            self.settings = trusting.restrict(
                own, self.base, self._chain[-1], ceiling, self.ignored
            )
        self.launch = replace(Launch(given, **flags), trust=self.trusted, name=self.name)
        self._claude = ClaudeSettings(self.base, self.trusted, self.ignored)
        self.limits = Limits(**self.user.limits | self.settings.limits | self.launch.limits)
        self.aliases = self.user.models | self.settings.models
        self.cluster = self.launch.cluster or self.settings.cluster
        self._variants: dict[bytes, Project] = {}

    @classmethod
    def reopen(cls, launch: Launch) -> Self:
        return cls(**asdict(launch))

    @property
    def is_gone(self) -> bool:
        return not os.path.isdir(self.folder)

    def owns(self, info: SessionInfo) -> bool:
        """Whether a stored session is this project's: by its name, its folder or its pool."""
        if self.is_other_team(info):
            return False
        origin = info.origin
        # Any folder can claim a name, so that alone gets it no trusted session.
        may_claim = self.trusted or not origin.get("trust")
        if self.name and self.name == origin.get("name") and may_claim:
            return True
        if self.cluster and self.cluster.queue == origin.get("cluster", {}).get("queue"):
            return True
        folder = origin.get("folder", "")
        return folder in (self.launch.folder, self.folder) or is_same_folder(folder, self.folder)

    def is_other_team(self, info: SessionInfo) -> bool:
        """Whether the session and this project both have a name, and the two differ."""
        return self.name is not None and info.origin.get("name") not in (None, self.name)

    @cached_property
    def files(self) -> Finder:
        """Every skill and agent file. The project's come first, so they beat the user's."""
        finder = Finder(confined_to=None if self.trusted else self._chain[-1])
        home = os.path.realpath(os.path.expanduser("~"))
        _add_configured(finder, self.settings, self.base)
        for place in self._chain:
            if os.path.isfile(os.path.join(place, MANIFEST)):
                finder.add_plugin(place)
            if place != home or place == self.folder:
                finder.add_usual(place, PROJECT_FOLDERS)
        self.ignored += [f"the link {path}" for path in dict.fromkeys(finder.escapes)]
        finder.confined_to, finder.scope = None, "user"
        _add_configured(finder, self.user, user_folder())
        finder.add_usual(user_folder(), {"skills": ("skills",), "agents": ("agents",)})
        finder.add_usual(home, HOME_FOLDERS)
        own = [
            self.base,
            *(plugin for plugin, scope in finder.plugins.items() if scope == "project"),
        ]
        if not self.trusted and any(os.path.exists(f"{place}/.mcp.json") for place in own):
            self.ignored.append("the MCP servers of .mcp.json")
        finder.scope = "built-in"
        finder.add(BUILT_IN, "agents")
        for plugin in finder.plugins:
            self._claude.add_plugin(plugin, self.trusted or finder.plugins[plugin] == "user")
        for definition in finder.found if not self.trusted else ():
            if definition.scope == "project":
                trusting.restrict_file(definition, self.ignored)
        return finder

    @cached_property
    def code(self) -> Code:
        own = [os.path.join(user_folder(), os.path.expanduser(p)) for p in self.user.tools or ()]
        return load_code([*own, *(self.modules if self.trusted else ())])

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

    def _under(self, launch: Launch) -> Self:
        """The same files, code and servers, under other flags."""
        other = self.reopen(replace(launch, folder=self.folder))  # A link may have moved on.
        other.launch = replace(other.launch, folder=self.launch.folder)
        if other.trusted == self.trusted:
            other.files, other.code, other._served = self.files, self.code, self._served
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
    def servers(self) -> Json:
        """The MCP servers that may be started."""
        servers = servers_in(user_folder())
        for plugin, scope in self.files.plugins.items():
            servers |= servers_of_plugin(plugin) if self.trusted or scope == "user" else {}
        return servers | (servers_in(self.base) if self.trusted else {})

    @cached_property
    def workspace(self) -> Workspace:
        own, users = self.settings.sandbox, self.user.sandbox
        enabled = (
            own.enabled and users.enabled if self.launch.sandbox is None else self.launch.sandbox
        )
        modules = [*self.modules, *self.code.files]
        sources = [*self.settings.skills, *self.settings.agents, *self.settings.plugins]
        files = [file for file in self.files.found if file.scope != "built-in"]
        skills = {os.path.dirname(f.path) for f in files if f.kind == "skill" and not f.command}
        return Workspace(
            self._root,
            sandbox=Sandbox(enabled, own.network or users.network, [*own.env, *users.env]),
            readable=[
                *(
                    folder
                    for folder in skills
                    if not is_inside(folder, self._root) or os.path.islink(folder)
                ),
                *self.files.plugins,
                *(os.path.join(self.base, os.path.expanduser(path)) for path in own.readable),
                *users.readable,
            ],
            writable=[
                *(os.path.join(self.base, os.path.expanduser(path)) for path in own.writable),
                *users.writable,
                *self._claude.folders,
            ],
            protected=[
                *modules,
                *(os.path.join(os.path.dirname(module), "__pycache__") for module in modules),
                *(locate(source, self.base) for source in sources),
                *self._claude.scripts,
                *scripts_in([self.servers, [f.fields.get("mcpServers") for f in files]], self.base),
                *(
                    path
                    for f in files
                    if "hooks" in f.fields
                    for path in scripts_in(f.fields["hooks"], self.folder)
                ),
                *(
                    f"{plugin}/{name}"
                    for plugin in self.files.plugins
                    for name in ("hooks", "commands", "agents", "skills")
                ),
            ],
            trusted=self.trusted,
        )

    def permissions(self, agent: str) -> list[Permissions]:
        """The first holds the session's mode, which the others can only narrow."""
        own, users, launch = self.settings.permissions, self.user.permissions, self.launch
        layers = [
            (Rules(launch.mode, launch.allow, [], launch.deny), self.folder),
            (own, self.base),
        ]
        layers += [*self._claude.rules, (users, user_folder())]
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

    def tool_names(self) -> list[str]:
        """What a tool list can name. An untrusted project's code is read for this, not run."""
        unrun = [] if self.trusted else self.modules
        declared = [name for path in unrun for name in declared_names(path)]
        return [
            *pool_of(self.code.tools),
            *declared,
            *(tool.__name__ for tool in TOOLS),
            "Skill",
            "Task",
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
            hooks=[Intact(self.files, self.team), *hooks, *self._claude.hooks],
            **{"models": self.aliases, "origin": msgspec.to_builtins(launch)} | options,
        )

    def resume(self, info: SessionInfo, store: Store) -> Session[Any]:
        """A stored session, under the flags that it was started with, on this folder's files."""
        launch = Launch.of(info) if info.origin else replace(self.launch, agent=info.agent)
        if launch.cluster or self.cluster:  # Whether its sender trusted a folder is no matter here.
            launch = replace(launch, trust=self.trusted)
        own, flags = _flags(self.launch), _flags(launch)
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


def _flags(launch: Launch) -> bytes:
    """What of a launch changes the project itself."""
    same: Any = dict.fromkeys(("folder", "name", "agent", "model", "chosen_model", "cluster"))
    return msgspec.json.encode(replace(launch, **same))


def _add_configured(finder: Finder, settings: Settings, base: str) -> None:
    try:
        for source in settings.skills:
            finder.add(locate(source, base), "skills")
        for source in settings.agents:
            finder.add(locate(source, base), "agents")
        for source in settings.plugins:
            finder.add_plugin(locate(source, base))
    except ConfigError as error:
        raise ConfigError(f"{os.path.join(base, FILE)}: {error}") from None
