"""What a session stores about its project, and how the folder's path is spelt there."""

import os
from math import inf
from typing import Any, Self

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from retinue.errors import ConfigError
from retinue.journal import SessionInfo
from retinue.permissions import Mode
from retinue.session.pool import Cluster


class LaunchOptions(Struct, frozen=True, omit_defaults=True):
    """What a session stores, so that its id is enough to rebuild its agent."""

    folder: str
    """The project's folder, with its links unresolved, since a deploy may point them elsewhere."""
    agent: str | None = None
    model: str | None = None
    trust: bool = False
    limits: dict[str, Any] = {}
    allow: list[str] = []
    deny: list[str] = []
    mode: Mode | None = None
    sandbox: bool | None = None
    fail_on_denied: bool = False
    cluster: Cluster | None = None
    chosen_model: str | None = None
    """What the main agent ran on, so that another shell's keys do not change the provider."""
    name: str | None = None
    """The team's name, from retinue.toml."""

    @classmethod
    def of(cls, info: SessionInfo) -> Self:
        if not (info.origin.get("folder") or info.origin.get("cluster")):
            raise ConfigError(
                f"Session {info.id} was started by a Python program, so its agent {info.agent!r} "
                f"cannot be rebuilt here. Open it in that program: Session(agent, id={info.id!r})."
            )
        launch = msgspec.convert(info.origin, cls)
        # JSON has no infinity, and stores it as null.
        limits = {name: inf if value is None else value for name, value in launch.limits.items()}
        return replace(launch, limits=limits)


def as_given(folder: str | os.PathLike[str]) -> str:
    """The folder's absolute path, with its links unresolved."""
    path = os.path.expanduser(folder)
    if not os.path.isabs(path):
        path = os.path.join(_working_directory(), path)
    tidy = os.path.normpath(path)
    real = os.path.realpath(path)
    return tidy if os.path.realpath(tidy) == real else real  # `link/..` is not where `link` is.


def is_same_folder(one: str, other: str) -> bool:
    try:
        return os.path.samefile(one, other)
    except OSError:
        return False


def _working_directory() -> str:
    """The working directory as the shell spells it, if the shell's record is up to date."""
    shown = os.environ.get("PWD", "")
    if os.path.isabs(shown) and is_same_folder(shown, "."):
        return shown
    try:
        return os.getcwd()
    except FileNotFoundError:
        raise ConfigError(
            "The working directory no longer exists. Change to the project folder, or give its "
            "full path with -C DIR."
        ) from None
