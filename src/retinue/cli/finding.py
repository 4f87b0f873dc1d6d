"""The folder in which a stored session goes on. A deploy may have moved it."""

import os
from argparse import Namespace
from contextlib import suppress

from msgspec.structs import replace

from retinue.errors import ConfigError
from retinue.journal import SessionInfo
from retinue.project import LaunchOptions, Project


def relocated(info: SessionInfo, options: Namespace, *, new_turn: bool) -> LaunchOptions:
    """A session's launch, in the folder of -C, else its own, else its team's working directory."""
    launch = LaunchOptions.of(info)
    is_gone = not os.path.isdir(launch.folder)
    if options.folder or not is_gone:
        project = Project(options.folder or launch.folder, trust=options.trust)
        _refuse_other_team(info, project)
        # `run` also starts sessions, so there an id may have been reused by mistake.
        if new_turn and not (is_gone or launch.cluster or project.owns(info)):
            raise ConfigError(
                f"Session {info.id} belongs to {launch.folder}. Drop -C, or use another id."
                + _trust_hint(info, project)
            )
        return replace(launch, folder=project.launch.folder, trust=launch.trust or options.trust)
    if launch.cluster:  # It may have begun on another machine. Its workers have their own trust.
        project = Project(trust=options.trust)
        _refuse_other_team(info, project)
    else:
        project = _stand_in(info, options.trust)
    return replace(launch, folder=project.launch.folder, trust=project.trusted)


def check_folder(info: SessionInfo, options: Namespace) -> None:
    """Refuse a given folder that is another team's, for a command that needs no folder."""
    if options.folder:
        _refuse_other_team(info, Project(options.folder))


def _stand_in(info: SessionInfo, trust: bool) -> Project:
    hint = ""
    with suppress(ConfigError):  # A broken working directory is not the session's trouble.
        here = Project(trust=trust)
        if here.owns(info):
            return here
        hint = _trust_hint(info, here)
    raise ConfigError(
        f"Session {info.id} ran in {info.origin['folder']}, which does not exist. "
        f"Give the team's new folder with -C DIR.{hint}"
    )


def _refuse_other_team(info: SessionInfo, project: Project) -> None:
    if project.is_other_team(info):
        raise ConfigError(
            f"Session {info.id} belongs to the team {info.origin['name']!r}, but the retinue.toml "
            f"in {project.base} names {project.name!r}. Give that team's folder with -C DIR."
        )


def _trust_hint(info: SessionInfo, project: Project) -> str:
    """What to add when a folder that has the session's name is refused."""
    if project.name and project.name == info.origin.get("name"):
        return f" {project.base} has the team's name, but is not trusted. To use it, add --trust."
    return ""
