"""From flags, or from what a session stored, to a project and a session."""

import asyncio
import os
from argparse import Namespace
from contextlib import suppress
from dataclasses import fields
from typing import Any

from msgspec.structs import replace

from retinue.cli.finding import check_folder, relocated
from retinue.cli.terminal import ask, at_terminal
from retinue.errors import ConfigError, UnknownSession
from retinue.journal import SessionInfo
from retinue.project import LaunchOptions, Project
from retinue.project.launch import as_given
from retinue.project.trust import remember_trust
from retinue.runtime.agent import Agent
from retinue.runtime.limits import Limits
from retinue.runtime.names import choices
from retinue.session.pool import Cluster
from retinue.session.session import Session
from retinue.session.store import Store


def launch_from_flags(options: Namespace, store: Store) -> LaunchOptions:
    """Build the launch options from flags.

    A session that is continued keeps what it was started with, but for the flags given.
    """
    try:
        info = asyncio.run(store.info(options.session)) if options.session else None
    except UnknownSession:
        info = None
    if info:
        launch = relocated(info, options, new_turn=True)
    else:
        launch = LaunchOptions(as_given(options.folder or "."), trust=options.trust)
    return replace(
        launch,
        agent=options.agent or launch.agent,
        model=options.model or launch.model,
        limits=launch.limits | limit_flags(options),
        allow=list(dict.fromkeys([*launch.allow, *options.allow])),
        deny=list(dict.fromkeys([*launch.deny, *options.deny])),
        mode=options.permission_mode or launch.mode,
        sandbox=options.sandbox == "on" if options.sandbox else launch.sandbox,
        fail_on_denied=options.fail_on_denied or launch.fail_on_denied,
        cluster=cluster_flags(options) or launch.cluster,
    )


def cluster_flags(options: Namespace) -> Cluster | None:
    if not options.queue and (options.temporal or options.namespace):
        raise ConfigError("--temporal and --namespace go with --queue NAME.")
    return Cluster(options.queue, options.temporal, options.namespace) if options.queue else None


def stored_launch(options: Namespace, info: SessionInfo) -> LaunchOptions:
    launch = LaunchOptions.of(info)
    if launch.cluster:  # Its workers have the folder.
        check_folder(info, options)
    else:
        launch = relocated(info, options, new_turn=False)
    return replace(launch, limits=launch.limits | limit_flags(options))


def limit_flags(options: Namespace) -> dict[str, Any]:
    limits = {}
    known = [field.name for field in fields(Limits)]
    for flag in getattr(options, "limit", ()):
        name, _, value = flag.partition("=")
        if name not in known:
            raise ConfigError(f"--limit {flag}: no such limit. {choices(name, known)}")
        try:
            limits[name] = int(value) if value.isdigit() else float(value)
        except ValueError:
            raise ConfigError(f"--limit {flag}: write a number, as in {name}=100.") from None
    return limits


def open_project(launch: LaunchOptions, *, may_ask: bool) -> Project:
    project = Project.reopen(launch)
    if may_ask and not project.trusted and project.files and project.ignored:
        listed = "".join(f"  {item}\n" for item in project.ignored[:10])
        with suppress(EOFError):
            question = (
                f"{project.base} wants to use:\n{listed}Trust this folder from now on? [y/N] "
            )
            if ask(question).lower() in ("y", "yes"):
                remember_trust(project.base)
                return Project.reopen(launch)
    return project


def open_session(
    launch: LaunchOptions, session: str | None, store: Store, *, may_ask: bool = False
) -> Session[Any]:
    return session_in(enter_project(launch, may_ask=may_ask), launch, session, store)


def without_agent(info: SessionInfo, store: Store) -> Session[Any]:
    """Open a session with a placeholder agent, where its folder is not at hand.

    That is enough to cancel it, or to follow it on a pool.
    """
    cluster = LaunchOptions.of(info).cluster if info.origin else None
    return Session(Agent(info.agent), id=info.id, store=store, cluster=cluster)


def enter_project(launch: LaunchOptions, *, may_ask: bool) -> Project:
    project = open_project(launch, may_ask=may_ask and at_terminal())
    os.chdir(project.folder)  # Tools then see the same folder, whichever command runs them.
    return project


def session_in(
    project: Project, launch: LaunchOptions, session: str | None, store: Store
) -> Session[Any]:
    return project.session(
        id=session,
        store=store,
        agent=launch.agent,
        model=launch.model,
        default_model=launch.chosen_model,
    )
