"""What a command may see and write. `confining` has the operating system enforce it."""

import os
import pwd
import sys
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from itertools import islice

from retinue.definitions.discovery import is_inside, up_to_git_root
from retinue.errors import ConfigError
from retinue.permissions.rules import Access, Rule
from retinue.permissions.secrets import SECRET_ENDINGS, SECRET_NAME
from retinue.workspace.places import GIT_CONTROLS, PROTECTED_NAMES, Places

EMPTIED = ("/tmp", "/var/tmp", "/run", "/home", "/root")
_TOOLCHAINS = (
    ".gitconfig", ".config/git/config", ".config/git/ignore", ".local/lib", ".rustup",
    ".local/share/uv/python", ".local/share/uv/tools", ".local/share/pipx", ".local/share/mise",
)  # fmt: skip
_BESIDE_BIN = ("lib", "lib64", "libexec", "include", "share", "pkg", "pyvenv.cfg", "conda-meta")
_NOT_SEARCHED = {"node_modules", "site-packages", "__pycache__"}


@dataclass(frozen=True)
class Sandbox:
    """What commands may reach besides the workspace."""

    enabled: bool = True
    network: bool = False
    env: Sequence[str] = ()
    """Variables to pass on. This also holds when the sandbox is off."""

    def __post_init__(self) -> None:
        if not (isinstance(self.enabled, bool) and isinstance(self.network, bool)):
            raise ConfigError("A sandbox's `enabled` and `network` are True or False.")


@dataclass
class Plan:
    """The paths of one command's sandbox."""

    writable: list[str]
    readable: list[str]
    read_only: list[str] = field(default_factory=list)
    hidden: list[str] = field(default_factory=list)


def plan_for(places: Places, rules: Sequence[Rule]) -> Plan:
    """Work out what a command may see and write.

    `rules` are the deny and ask rules on paths, which bind commands too.
    """

    def restricted(path: str) -> str:
        """Return which access to a path the rules withhold: `read`, `edit` or none."""
        for kind in ("read", "edit"):
            access = Access(kind, path, root=places.root)
            if any(rule.matches(None, "Bash", access) for rule in rules):
                return kind
        return ""

    found = set(_toolchains())
    # A link such as a virtual environment's lib64 comes with its folder, and cannot be mounted on.
    toolchains = {p for p in found if not (os.path.islink(p) and _within(p, found - {p}))}
    plan = Plan([places.root, *places.writable], [*places.readable, *sorted(toolchains)])
    plan.hidden += [places.store + ending for ending in ("", "-wal", "-shm", "-leases")]
    plan.hidden += [os.path.expanduser(f"~/.cargo/credentials{end}") for end in ("", ".toml")]
    plan.read_only += [*places.guarded, *(f"{places.root}/{name}" for name in PROTECTED_NAMES)]
    plan.read_only += places.agent_files()
    if not os.path.lexists(f"{places.root}/.git"):  # A new one could bring hooks.
        plan.read_only.append(f"{places.root}/.git")
    repository = {up_to_git_root(places.root)[-1]} - home_folders()
    plan.readable += repository
    folders = {*plan.writable, *places.readable, *repository}
    for folder in folders:
        if "/.git" in folder or not any(is_inside(folder, f) for f in folders - {folder}):
            _survey(folder, plan, restricted if rules else None)
    emptied = {*EMPTIED, *home_folders()}
    for folder in toolchains:
        if _within(folder, emptied) and not _within(folder, folders):
            with suppress(OSError), os.scandir(folder) as entries:
                plan.hidden += [entry.path for entry in entries if _is_secret(entry)]
    named = {path for rule in rules if rule.name == "Read" for path in rule.paths(places.root)}
    outside = [path for path in named if not _within(path, [*folders, "/proc", "/dev"])]
    plan.hidden += outside
    plan.readable = [path for path in plan.readable if not _within(path, outside)]
    plan.read_only = [p for p in plan.read_only if any(is_inside(p, w) for w in plan.writable)]
    return plan


def _within(path: str, folders: Iterable[str]) -> bool:
    return any(is_inside(path, folder) for folder in folders)


def _is_secret(entry: os.DirEntry[str]) -> bool:
    return bool(SECRET_NAME.fullmatch(entry.name)) or entry.path.endswith(SECRET_ENDINGS)


def _survey(folder: str, plan: Plan, restricted: Callable[[str], str] | None) -> None:
    if os.path.basename(folder) == ".git" or "/.git/worktrees/" in folder:
        plan.read_only += [f"{folder}/{name}" for name in GIT_CONTROLS]
        return
    with suppress(OSError), os.scandir(folder) as entries:
        for entry in entries:
            name = entry.name
            is_folder = entry.is_dir(follow_symlinks=False)
            withheld = restricted(entry.path) if restricted else ""
            if withheld == "read" or _is_secret(entry):
                _hide(entry.path, plan)
                continue
            if (
                withheld
                or name in PROTECTED_NAMES
                or name == "SKILL.md"
                or (name == ".git" and not is_folder)
            ):
                plan.read_only.append(entry.path)
            if is_folder and name not in _NOT_SEARCHED:
                _survey(entry.path, plan, restricted)


def _hide(path: str, plan: Plan) -> None:
    """Hide a path, file by file if it is a small folder.

    Git would take the files of an emptied folder for deleted.
    """
    files = list(islice((f"{at}/{name}" for at, _, names in os.walk(path) for name in names), 201))
    if len(files) > 200:
        plan.read_only += [f"{folder}/.git" for folder in plan.writable]
    plan.hidden += files if 0 < len(files) <= 200 and not os.path.islink(path) else [path]


def home_folders() -> set[str]:
    homes = {os.path.expanduser("~")}
    with suppress(KeyError):
        homes.add(pwd.getpwuid(os.getuid()).pw_dir)
    return {os.path.realpath(home) for home in homes} - {"/"}


def _toolchains() -> Iterator[str]:
    """Yield the paths of installed programs, to be put back once home folders are emptied."""
    homes = home_folders()
    too_wide = {*homes, *(f"{home}/.local" for home in homes), *EMPTIED, "/"}
    yield from (f"{home}/{name}" for home in homes for name in _TOOLCHAINS)
    yield from {sys.prefix, sys.base_prefix} - too_wide
    for entry in filter(os.path.isabs, os.environ.get("PATH", "").split(os.pathsep)):
        parent, name = os.path.split(entry := os.path.normpath(entry))
        if entry in too_wide:
            continue
        if name not in ("bin", "shims") or parent in too_wide:
            yield entry
        elif name == "shims" or any(parent.startswith(f"{home}/.") for home in homes):
            yield parent  # An installer's own, as ~/.cargo is.
        else:  # It may be a project, with much else in it.
            yield from filter(os.path.exists, (f"{parent}/{one}" for one in (name, *_BESIDE_BIN)))
