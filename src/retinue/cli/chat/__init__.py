"""`retinue chat`."""

import asyncio
from argparse import Namespace

from retinue.cli.chat.conversation import Chat
from retinue.cli.opening import enter_project, launch_from_flags
from retinue.cli.terminal import at_terminal, complain
from retinue.errors import ConfigError
from retinue.store import Store


def chat(options: Namespace) -> int:
    if not at_terminal():
        raise ConfigError("A chat needs a terminal. In a script, use: retinue run --session ID")
    store = Store(options.store)
    if options.last:
        options.session = _latest(store, launch_from_flags(options, store).folder)
    launch = launch_from_flags(options, store)
    talk = Chat(enter_project(launch, may_ask=True), launch, options.session, store)
    asyncio.run(talk.run())
    if talk.view.tree.turns:
        complain("To go on: retinue chat --continue")
    return 0


def _latest(store: Store, folder: str) -> str:
    for info in asyncio.run(store.sessions(limit=10_000)):
        if info.owner is None and info.origin.get("folder") == folder:
            return info.id
    raise ConfigError(f"There is no recent session in {folder}. Leave out --continue.")
