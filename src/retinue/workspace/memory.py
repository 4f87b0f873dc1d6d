"""An agent's `memory`: a folder of notes that lasts across sessions."""

import os
from collections.abc import Sequence
from contextlib import suppress

from retinue.errors import ConfigError
from retinue.messages import wrapped
from retinue.permissions import Permissions
from retinue.permissions.rules import path_specifier
from retinue.runtime.extension import Hook, Tool, Toolset
from retinue.runtime.names import legal_name
from retinue.workspace.workspace import Workspace

FOLDERS = {
    "user": "~/.claude/agent-memory",
    "project": ".claude/agent-memory",
    "local": ".claude/agent-memory-local",
}
TOOLS = ("Read", "Write", "Edit")
LINES, CHARACTERS = 200, 25_000


class Memory(Toolset):
    """An agent's folder of notes, with the rules and the guidance for using it.

    The file tools that the agent lacks are added, for that folder alone.
    """

    def __init__(
        self, workspace: Workspace, agent: str, scope: str, has: Sequence[str] = ()
    ) -> None:
        if scope not in FOLDERS:
            raise ConfigError(f"memory is user, project or local, not {scope!r}.")
        base = os.path.realpath(os.path.expanduser("~")) if scope == "user" else workspace.root
        self.folder = os.path.join(base, FOLDERS[scope].removeprefix("~/"), legal_name(agent))
        within = f"{path_specifier(self.folder)}/**"
        self._tools = [workspace[name].narrowed([within]) for name in TOOLS if name not in has]
        self._rules = Permissions(allow=[f"Read({within})", f"Edit({within})"])

    def tools(self) -> Sequence[Tool]:
        return self._tools

    def hooks(self) -> Sequence[Hook]:
        return [self._rules]

    def guidance(self) -> str:
        path = os.path.join(self.folder, "MEMORY.md")
        index = "(empty so far)"
        if os.path.realpath(path) == path:  # A link could bring any file into the prompt.
            with suppress(OSError), open(path, encoding="utf-8-sig", errors="replace") as file:
                index = "\n".join(file.read(CHARACTERS).splitlines()[:LINES])
        return (
            f"Your notes in {self.folder} last between sessions. Write down what will help next "
            f"time, and keep MEMORY.md there as their short index:\n{wrapped('memory', '', index)}"
        )
