"""`retinue chat`."""

import asyncio
from argparse import Namespace

from retinue.cli.chat.conversation import Chat
from retinue.cli.opening import enter_project, launch_from_flags
from retinue.cli.terminal import at_terminal, complain
from retinue.errors import ConfigError
from retinue.journal import SessionInfo
from retinue.project import Project
from retinue.project.listing import latest_sessions
from retinue.session.store import Store


def chat(options: Namespace) -> int:
    if not at_terminal():
        raise ConfigError("A chat needs a terminal. In a script, use: retinue run --session ID")
    store = Store(options.store)
    if options.last:
        here = Project.reopen(launch_from_flags(options, store))
        options.session = _latest(store, here)
        options.folder = here.launch.folder
    launch = launch_from_flags(options, store)
    talk = Chat(enter_project(launch, may_ask=True), launch, options.session, store)
    asyncio.run(talk.run())
    if talk.view.tree.turns:
        complain("To go on: retinue chat --continue")
    return 0


def _latest(store: Store, project: Project) -> str:
    def is_ours(info: SessionInfo) -> bool:
        return info.owner is None and project.owns(info)

    if found := asyncio.run(latest_sessions(store, is_ours, limit=1)):
        return found[0].id
    hint = (
        ", or add --trust for its team's trusted ones"
        if project.name and not project.trusted
        else ""
    )
    raise ConfigError(
        f"There is no session in {project.launch.folder}. Leave out --continue{hint}."
    )
