"""Which paths are free, which are secret, and which are never written unasked."""

import os
import re
import sys
from dataclasses import dataclass
from functools import cached_property
from typing import Literal

import platformdirs

from retinue.definitions.discovery import is_inside
from retinue.errors import ToolError
from retinue.permissions.rules import Access
from retinue.permissions.secrets import SECRET_ENDINGS, SECRET_NAME

PROTECTED_NAMES = (
    "retinue.toml", ".mcp.json", "opencode.json", "AGENTS.md", "CLAUDE.md", ".claude", ".agents",
    ".claude-plugin", ".gemini", ".codex", ".opencode", ".github", ".vscode", ".idea", ".husky",
    ".githooks", ".pre-commit-config.yaml", ".envrc", ".gitconfig", ".gitmodules", ".bashrc",
    ".bash_profile", ".profile", ".zshrc", ".zshenv", ".zprofile",
)  # fmt: skip
"""The names, at any depth, of what other programs run or obey, and what configures agents."""
GIT_CONTROLS = ("hooks", "config", "config.worktree", "commondir", "gitdir", "modules", "worktrees")
_PROTECTED = {name.lower() for name in (*PROTECTED_NAMES, ".git", "SKILL.md")}
_AGENT_FILES = (".md", ".toml")
_MEMORY = re.compile(r"/\.claude/agent-memory(-local)?/[^/]+/[^/.][^/]*$")


@dataclass(frozen=True)
class Places:
    """A workspace's paths, by which each read and edit is judged.

    Every path here has its links resolved.
    """

    root: str
    readable: tuple[str, ...]
    writable: tuple[str, ...]
    protected: tuple[str, ...]
    store: str

    @cached_property
    def guarded(self) -> tuple[str, ...]:
        """Files and folders that later run outside the sandbox, or widen access."""
        own = [f"{self.root}/tools.py", f"{self.root}/skills"]
        if not os.path.exists(f"{self.root}/agents/__init__.py"):
            own.append(f"{self.root}/agents")
        ours = [sys.prefix, platformdirs.user_config_dir("retinue")]
        paths = [*own, *map(os.path.realpath, (*own, *ours)), *self.protected]
        return tuple(path for path in dict.fromkeys(paths) if not is_inside(self.root, path))

    def agent_files(self) -> set[str]:
        """Find the agent files and links to folders in `agents`, if it is a Python package.

        Only these are guarded there.
        """
        found: set[str] = set()
        if (folder := f"{self.root}/agents") not in self.guarded:
            for at, folders, names in os.walk(folder):
                found.update(f"{at}/{n}" for n in names if n.lower().endswith(_AGENT_FILES))
                found.update(filter(os.path.islink, (f"{at}/{name}" for name in folders)))
        return found

    def spelt(self, path: str) -> str:
        if "\0" in path or not path:
            raise ToolError(f"{path!r} is not a path.")
        return os.path.join(self.root, os.path.expanduser(path))

    def resolve(self, path: str) -> str:
        return os.path.realpath(self.spelt(path))

    def access(self, kind: Literal["read", "edit"], path: str) -> Access:
        return self.judged(kind, self.resolve(path), os.path.normpath(self.spelt(path)))

    def judged(self, kind: Literal["read", "edit"], real: str, spelt: str = "") -> Access:
        aliases = (spelt,) if spelt and spelt != real else ()
        if self.is_store(real) or (
            kind == "edit" and any(map(self.is_protected, (real, *aliases)))
        ):
            why = f"{real} can run code outside the sandbox, or change what agents may do."
            return Access(kind, real, aliases, self.root, needs="operator", why=why, insist=True)
        if any(map(self.is_secret, (real, *aliases))):
            why = f"{real} may hold secrets."
            return Access(kind, real, aliases, self.root, needs="specific", why=why)
        folders = (self.root, *self.writable, *(self.readable if kind == "read" else ()))
        inside = any(is_inside(real, folder) for folder in folders)
        why = "" if inside else f"{real} is outside the workspace."
        return Access(kind, real, aliases, self.root, free=inside and kind == "read", why=why)

    def is_store(self, path: str) -> bool:
        return path == self.store or path.startswith(f"{self.store}-")

    def is_secret(self, path: str) -> bool:
        if path.startswith("/proc/") or path.endswith(SECRET_ENDINGS):
            return True
        return any(map(SECRET_NAME.fullmatch, self._parts(path)))

    def is_protected(self, path: str) -> bool:
        if _MEMORY.search(path):
            return False
        lower = path.lower()  # On macOS, case does not tell files apart.
        in_agents = lower.startswith(f"{self.root}/agents/".lower())
        return (
            (in_agents and lower.endswith(_AGENT_FILES))
            or any(part.lower() in _PROTECTED for part in self._parts(path))
            or any(is_inside(lower, guarded.lower()) for guarded in self.guarded)
        )  # fmt: skip

    def _parts(self, path: str) -> list[str]:
        """Split a path into names, without the folders above the workspace.

        Those say nothing about a file in it.
        """
        return path.removeprefix(self.root + "/").split("/") if path != self.root else []
