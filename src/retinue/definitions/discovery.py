"""Finding skill and agent files."""

import atexit
import logging
import os
from collections.abc import Iterable, Iterator, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, field
from importlib import resources
from typing import Any, Literal

import msgspec

from retinue.definitions.reader import is_skill_file, read_definition
from retinue.definitions.record import Definition, Kind
from retinue.errors import ConfigError

log = logging.getLogger("retinue")

MAX_DEPTH = 10
SKIPPED = {".git", "node_modules", "__pycache__", ".venv", "venv", ".tox", "site-packages"}
NOT_AGENTS = {"readme", "changelog", "license", "contributing", "agents", "claude", "gemini"}
MANIFEST = os.path.join(".claude-plugin", "plugin.json")

Holds = Literal["skills", "agents", "commands", "anything"]
PROJECT_FOLDERS: dict[Holds, tuple[str, ...]] = {
    "skills": (
        "skills", ".agents/skills", ".claude/skills", ".github/skills", ".gemini/skills",
        ".codex/skills", ".opencode/skills", ".opencode/skill",
    ),
    "commands": (".claude/commands",),
    "agents": (
        "agents", ".claude/agents", ".github/agents", ".gemini/agents", ".codex/agents",
        ".opencode/agents", ".opencode/agent",
    ),
}  # fmt: skip
HOME_FOLDERS: dict[Holds, tuple[str, ...]] = {
    "skills": (
        ".agents/skills", ".claude/skills", ".copilot/skills", ".gemini/skills", ".codex/skills",
        ".config/opencode/skills",
    ),
    "commands": (".claude/commands",),
    "agents": (
        ".claude/agents", ".copilot/agents", ".gemini/agents", ".codex/agents",
        ".config/opencode/agents", ".config/opencode/agent",
    ),
}  # fmt: skip

_unpacked = ExitStack()
atexit.register(_unpacked.close)


def locate(source: str, base: str = "") -> str:
    """The folder that a path or a `package:name/folder` names. A zipped package is unpacked."""
    if not source.startswith("package:"):
        path = os.path.abspath(os.path.join(base, os.path.expanduser(source)))
        if not os.path.exists(path):
            raise ConfigError(f"{path} does not exist. Check the path.")
        return path
    package, _, inner = source.removeprefix("package:").partition("/")
    try:
        place = resources.files(package).joinpath(inner) if inner else resources.files(package)
    except ImportError, TypeError, ValueError:
        raise ConfigError(f"{source}: no package {package!r} is installed. Install it.") from None
    if not place.is_dir():
        raise ConfigError(f"{source}: the package has no folder {inner!r}. Check the path.")
    if isinstance(place, os.PathLike):
        return str(place)
    import tempfile

    folder = os.path.join(_unpacked.enter_context(tempfile.TemporaryDirectory()), place.name)
    _unpack(place, folder)
    return folder


def _unpack(place: resources.abc.Traversable, folder: str) -> None:
    os.mkdir(folder)
    for entry in place.iterdir():
        if entry.is_dir():
            _unpack(entry, os.path.join(folder, entry.name))
        else:
            with open(os.path.join(folder, entry.name), "wb") as file:
                file.write(entry.read_bytes())


def is_inside(path: str, folder: str) -> bool:
    """Whether a path is a folder or lies below it. Both must have their links resolved."""
    return path == folder or path.startswith(folder.rstrip(os.sep) + os.sep)


def up_to_git_root(folder: str) -> list[str]:
    """The folder and its parents within its repository, nearest first; else the folder alone."""
    chain = [folder]
    while not os.path.exists(os.path.join(chain[-1], ".git")):
        if (parent := os.path.dirname(chain[-1])) == chain[-1]:
            return [folder]
        chain.append(parent)
    return chain


def warn_of_unusable(found: Sequence[Definition]) -> None:
    """Log one line for the broken files, and one for the shadowed, however many there are."""
    broken = [definition for definition in found if definition.error]
    if broken and (error := broken[0].error):
        log.warning(
            f"Left out {broken[0].path}:{error.line}{_and_more(broken)}: {error.cause} "
            "`retinue check` shows the mend."
        )
    if shadowed := [definition for definition in found if definition.shadowed]:
        log.warning(
            f"Shadowed by a file of the same name: {shadowed[0].path}{_and_more(shadowed)}."
        )


def _and_more(files: Sequence[Definition]) -> str:
    return f" (and {len(files) - 1} more)" if len(files) > 1 else ""


@dataclass
class Finder:
    """Collects definitions. Of two with one name, the first found counts."""

    found: list[Definition] = field(default_factory=list)
    confined_to: str | None = None
    """A folder out of which links are not followed. Such links are noted in `escapes`."""
    escapes: list[str] = field(default_factory=list)
    scope: Literal["project", "user", "built-in"] = "project"
    plugins: dict[str, str] = field(default_factory=dict)
    """The folders of the plugins, each with its scope."""
    _seen: set[str] = field(default_factory=set)
    _named: dict[tuple[str, str], Definition] = field(default_factory=dict)

    def named(self, kind: Kind) -> dict[str, Definition]:
        return {name: found for (of, name), found in self._named.items() if of == kind}

    def add_usual(self, root: str, folders: dict[Holds, tuple[str, ...]]) -> None:
        for holds, names in folders.items():
            for name in names:
                self.add(os.path.join(root, name), holds)

    def add_path(self, path: str) -> None:
        """Add the definitions in a file, a plugin, or a folder that may hold anything."""
        if os.path.isfile(os.path.join(path, MANIFEST)):
            self.add_plugin(path)
        self.add(path, "anything")

    def add(self, path: str, holds: Holds) -> None:
        for definition in self._read(path, holds):
            self._register(definition)

    def add_plugin(self, folder: str) -> None:
        manifest = read_manifest(folder)
        self.plugins[folder] = self.scope
        namespace = str(manifest.get("name") or os.path.basename(folder))
        kinds: tuple[Holds, ...] = ("skills", "commands", "agents")
        for holds in kinds:
            listed = manifest.get(holds) or []
            paths = [listed] if isinstance(listed, str) else listed
            paths = [path for path in paths if isinstance(path, str)]
            for relative in [holds, *paths] if holds == "skills" or not paths else paths:
                root = os.path.normpath(os.path.join(folder, relative))
                for definition in self._read(root, holds) if is_inside(root, folder) else ():
                    inner = os.path.relpath(os.path.dirname(definition.path), root)
                    nested = holds != "skills" and not inner.startswith(".")
                    parts = [namespace, *(inner.split(os.sep) if nested else ()), definition.name]
                    if not definition.name.startswith(f"{namespace}:"):
                        definition.name = ":".join(parts)
                    definition.plugin = folder
                    self._register(definition)

    def _register(self, definition: Definition) -> None:
        definition.scope = self.scope
        first = self._named.setdefault((definition.kind, definition.name), definition)
        if first is not definition and self.scope == "built-in":  # It is there to be replaced.
            return
        self.found.append(definition)
        if first is not definition:
            definition.shadowed = True
            cause = f"It is shadowed by {first.path}, which has the same name."
            definition.report("warning", "name", cause, "Rename or remove one.")

    def _read(self, path: str, holds: Holds) -> Iterable[Definition]:
        real = os.path.realpath(path)
        if not os.path.exists(real) or not self._may_visit(path, real):
            return ()
        if os.path.isdir(real):
            return self._walk(path, real, holds, 0)
        self._seen.add(real)
        return [read_definition(path, "skill" if holds == "commands" else None)]

    def _may_visit(self, path: str, real: str) -> bool:
        if self.confined_to and not is_inside(real, self.confined_to):
            self.escapes.append(path)
            return False
        return real not in self._seen

    def _walk(self, folder: str, real: str, holds: Holds, depth: int) -> Iterator[Definition]:
        if (visit := f"{real}\0{holds}") in self._seen:
            return
        self._seen.add(visit)
        try:
            with os.scandir(folder) as scan:
                entries = sorted(scan, key=lambda entry: entry.name)
        except OSError:
            return
        if any(is_skill_file(entry.name) for entry in entries) and holds != "commands":
            if holds == "agents":
                return
            holds = "skills"  # The other files in a skill's folder are its resources.
        elif holds == "anything" and os.path.basename(folder) in ("agents", "agent"):
            holds = "agents"
        for entry in entries:
            name = entry.name
            linked = entry.is_symlink()
            target = os.path.realpath(entry.path) if linked else f"{real}/{name}"
            if os.path.isdir(target) if linked else entry.is_dir():
                if (
                    name not in SKIPPED
                    and depth < MAX_DEPTH
                    and self._may_visit(entry.path, target)
                ):
                    yield from self._walk(entry.path, target, holds, depth + 1)
            elif (
                _may_define(name, holds)
                and (os.path.isfile(target) if linked else entry.is_file())
                and self._may_visit(entry.path, target)
            ):
                definition = read_definition(entry.path, "skill" if holds == "commands" else None)
                if _is_definition(definition, holds, depth):
                    self._seen.add(target)
                    yield definition


def _may_define(name: str, holds: Holds) -> bool:
    if holds == "skills":
        return is_skill_file(name)
    lower = name.lower()
    is_text = lower.endswith(".md") or (holds != "commands" and lower.endswith(".toml"))
    return is_text and not name.startswith(".")


def _is_definition(definition: Definition, holds: Holds, depth: int) -> bool:
    """Tells an agent from the documents that lie beside agents."""
    if holds == "skills":
        return True
    file = os.path.basename(definition.path).lower()
    if holds == "anything":
        fields = definition.fields
        described = "description" in fields and ("name" in fields or "tools" in fields)
        if not depth and file.endswith(".md") and file.partition(".")[0] not in NOT_AGENTS:
            described = "description" in fields or bool(definition.error)
        return definition.kind == "skill" or described or file.endswith(".agent.md")
    return "description" in definition.fields or file.partition(".")[0] not in NOT_AGENTS


def read_manifest(plugin: str) -> dict[str, Any]:
    path = os.path.join(plugin, MANIFEST)
    return read_json(path) if os.path.isfile(path) else {}


def read_json(path: str) -> dict[str, Any]:
    try:
        with open(path, encoding="utf-8-sig", errors="replace") as file:
            return msgspec.json.decode(file.read(2**22).strip() or "{}", type=dict[str, Any])
    except (OSError, msgspec.DecodeError, RecursionError) as error:
        raise ConfigError(f"{path} is not a JSON object: {error}. Mend or remove it.") from None
