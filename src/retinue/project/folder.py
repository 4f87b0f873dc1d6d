"""Reading a project folder: its settings, files and code, as far as it is trusted."""

import os
from functools import cached_property
from typing import Any

from msgspec.structs import replace

from retinue.definitions.discovery import (
    HOME_FOLDERS,
    MANIFEST,
    PROJECT_FOLDERS,
    Finder,
    locate,
    up_to_git_root,
)
from retinue.errors import ConfigError
from retinue.journal import SessionInfo
from retinue.messages import Json
from retinue.project import trust as trusting
from retinue.project.claude import ClaudeSettings
from retinue.project.launch import LaunchOptions, as_given, is_same_folder
from retinue.project.modules import Code, declared_names, default_modules, load_code
from retinue.project.remotes import servers_in, servers_of_plugin
from retinue.project.settings import (
    FILE,
    Settings,
    read_settings,
    settings_file,
    user_folder,
)
from retinue.project.team import BUILT_IN
from retinue.runtime.limits import Limits
from retinue.skills.selection import pool_of
from retinue.workspace.workspace import TOOLS


class Folder:
    """What a folder and the user's own settings hold. It builds nothing from them."""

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
        self.launch = replace(LaunchOptions(given, **flags), trust=self.trusted, name=self.name)
        self.claude = ClaudeSettings(self.base, self.trusted, self.ignored)
        self.limits = Limits(**self.user.limits | self.settings.limits | self.launch.limits)
        self.aliases = self.user.models | self.settings.models
        self.cluster = self.launch.cluster or self.settings.cluster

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
        finder.confined_to = None
        finder.scope = "user"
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
            self.claude.add_plugin(plugin, self.trusted or finder.plugins[plugin] == "user")
        for definition in finder.found if not self.trusted else ():
            if definition.scope == "project":
                trusting.restrict_file(definition, self.ignored)
        return finder

    @cached_property
    def code(self) -> Code:
        own = [os.path.join(user_folder(), os.path.expanduser(p)) for p in self.user.tools or ()]
        return load_code([*own, *(self.modules if self.trusted else ())])

    @cached_property
    def servers(self) -> Json:
        """The MCP servers that may be started."""
        servers = servers_in(user_folder())
        for plugin, scope in self.files.plugins.items():
            servers |= servers_of_plugin(plugin) if self.trusted or scope == "user" else {}
        return servers | (servers_in(self.base) if self.trusted else {})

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
