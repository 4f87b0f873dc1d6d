"""The workspace as one value."""

import logging
import os
from collections.abc import Iterable, Sequence
from contextlib import suppress
from functools import cached_property

from msgspec.structs import replace

from retinue.definitions.discovery import is_inside, up_to_git_root
from retinue.errors import ConfigError, ToolError
from retinue.messages import Reply, well_formed, wrapped
from retinue.models import ModelRequest
from retinue.permissions import Mode, Permissions
from retinue.permissions.governed import HasRoot
from retinue.permissions.policy import Rules
from retinue.permissions.secrets import SECRET_NAME
from retinue.runtime.context import Context
from retinue.runtime.conversation import Conversation
from retinue.runtime.extension import Hook, NextRequest, Tool, Toolset
from retinue.runtime.frame import frame_of
from retinue.runtime.functions import in_thread
from retinue.runtime.slots import Slot
from retinue.workspace.git import git, refuse_filters
from retinue.workspace.places import Places
from retinue.workspace.sandbox.plan import Sandbox
from retinue.workspace.tools.base import WorkspaceTool
from retinue.workspace.tools.commands import Bash, BashOutput, KillShell
from retinue.workspace.tools.questions import AskUserQuestion
from retinue.workspace.tools.reading import Read
from retinue.workspace.tools.searching import Glob, Grep
from retinue.workspace.tools.todos import TodoWrite
from retinue.workspace.tools.web import WebFetch, WebSearch, has_search_service
from retinue.workspace.tools.writing import Edit, Write

log = logging.getLogger("retinue")

TOOLS = (
    Read, Write, Edit, Glob, Grep, Bash, BashOutput, KillShell, WebFetch, WebSearch, TodoWrite,
    AskUserQuestion,
)  # fmt: skip
MAX_INSTRUCTIONS = 40_000
Paths = Iterable[str | os.PathLike[str]]
ROOTS = Slot("roots", tuple[str, ...], "below")
"""Another folder to work in, followed by any more that may be written."""
SURROUNDINGS = Slot("surroundings", str)
"""What an agent was first told of its folder. It is stored, so that the prefix stays the same."""


class Workspace(Toolset):
    """A folder with the built-in tools. Put it, or some of its tools, in an agent's `tools`.

    Args:
        allow, ask, deny, mode: As for `Permissions`.
        sandbox: False runs commands with none.
        readable: More folders that are free to read, such as those of skills.
        writable: More folders that commands may write.
        protected: More paths that are never written unasked.
        trusted: Whether git may run the filters that the repository defines.
    """

    def __init__(
        self,
        root: str | os.PathLike[str] = ".",
        *,
        allow: Rules = (),
        ask: Rules = (),
        deny: Rules = (),
        mode: Mode | None = None,
        sandbox: Sandbox | bool = True,
        readable: Paths = (),
        writable: Paths = (),
        protected: Paths = (),
        trusted: bool = False,
    ) -> None:
        self.root = os.path.realpath(os.path.expanduser(root))
        if not os.path.isdir(self.root):
            raise ConfigError(f"The workspace {self.root} is not a folder.")
        self.sandbox = sandbox if isinstance(sandbox, Sandbox) else Sandbox(sandbox)
        self.trusted = trusted
        self._paths = [self._resolved(paths) for paths in (readable, writable, protected)]
        self._places: dict[tuple[str, str], Places] = {}
        permissions = Permissions(allow=allow, ask=ask, deny=deny, mode=mode, source=self.root)
        self.instructions = ProjectInstructions(self.root)
        self.companion = _Companion(self, permissions)
        self._tools = {tool.__name__: tool(self) for tool in TOOLS}

    def __getitem__(self, name: str) -> WorkspaceTool:
        return self._tools[name]

    def tools(self) -> Sequence[Tool]:
        return list(self._tools.values())

    def places(self, ctx: Context) -> Places:
        """Return the paths that hold for a call.

        A sub-agent in a worktree has that as its root, and may write git's own folders.
        """
        root, *also = ROOTS.get(ctx) or (self.root,)
        key = root, frame_of(ctx).run.setup.store
        if key not in self._places:
            readable, writable, protected = self._paths
            places = Places(root, readable, (*writable, *also), protected, os.path.realpath(key[1]))
            if also:
                return places
            self._places[key] = places
        return self._places[key]

    def _resolved(self, paths: Paths) -> tuple[str, ...]:
        joined = (os.path.join(self.root, os.path.expanduser(path)) for path in paths)
        return tuple(dict.fromkeys(map(os.path.realpath, joined)))


class ProjectInstructions(Toolset):
    """AGENTS.md, or else CLAUDE.md, from each folder between the git root and this one."""

    def __init__(self, folder: str) -> None:
        self._folder = folder

    def tools(self) -> Sequence[Tool]:
        return ()

    def guidance(self) -> str:
        return self._text

    @cached_property
    def _text(self) -> str:
        chain = up_to_git_root(self._folder)
        texts = []
        for folder in reversed(chain):
            for name in ("AGENTS.md", "CLAUDE.md"):
                path = os.path.realpath(os.path.join(folder, name))
                parts = path.removeprefix(chain[-1]).split("/")
                safe = is_inside(path, chain[-1]) and not any(map(SECRET_NAME.fullmatch, parts))
                if safe and os.path.isfile(path):
                    with open(path, encoding="utf-8-sig", errors="replace") as file:
                        text = file.read(MAX_INSTRUCTIONS)
                        if file.read(1):
                            log.warning(
                                f"Only the first {len(text)} characters of {path} are used."
                            )
                    texts.append(wrapped("project_instructions", f'file="{name}"', text.strip()))
                    break
        return "\n\n".join(texts)


class _Companion(Toolset, HasRoot):
    """What comes with any of the tools: the rules, and word of where the agent is."""

    def __init__(self, workspace: Workspace, permissions: Permissions) -> None:
        self._workspace = workspace
        self._permissions = permissions
        self.root = workspace.root
        self._warned = False

    def tools(self) -> Sequence[Tool]:
        return ()

    def hooks(self) -> Sequence[Hook]:
        return (self._permissions, self)

    def guidance(self) -> str:
        return self._workspace.instructions.guidance()

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        own = Conversation(ctx).tools.values()
        if request.aside or not any(
            isinstance(t, WorkspaceTool) and t.companion is self for t in own
        ):
            return await proceed(ctx, request)
        if not SURROUNDINGS.get(ctx):
            SURROUNDINGS.set(ctx, await self._surroundings(ctx))
        tools = request.tools
        if "WebSearch" in Conversation(ctx).tools and not (
            has_search_service() or ctx.model.searches
        ):
            tools = tuple(tool for tool in tools if tool.name != "WebSearch")
            inherited = all(tool.__name__ in Conversation(ctx).tools for tool in TOOLS)
            if not self._warned:  # It is worth a warning only if the agent asked for it by name.
                self._warned = not inherited
                log.log(
                    logging.INFO if inherited else logging.WARNING,
                    "WebSearch is left out: set BRAVE_API_KEY or SEARXNG_URL to have it.",
                )
        system = f"{request.system}\n\n{SURROUNDINGS.get(ctx)}".lstrip()
        return await proceed(ctx, replace(request, system=system, tools=tools))

    async def _surroundings(self, ctx: Context) -> str:
        root = self._workspace.places(ctx).root
        text = well_formed(f"The working folder is {root}.")
        if not Conversation(ctx).is_main and os.path.exists(f"{up_to_git_root(root)[-1]}/.git"):
            with suppress(ToolError):
                status = await in_thread(lambda: self._status(root))
                text += f"\n{wrapped('git_status', '', status[:2000])}"
        return text

    def _status(self, root: str) -> str:
        if not self._workspace.trusted:
            refuse_filters(root)
        return git(root, "status", "--short", "--branch", "--ignore-submodules")
