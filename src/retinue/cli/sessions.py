"""Looking at stored sessions, and deleting them."""

import asyncio
import shlex
import time
from argparse import Namespace
from datetime import timedelta

import msgspec

from retinue.cli.drawing import commands_for, describe, dollars, plain_line, tokens, tree_lines
from retinue.cli.terminal import complain, output_reserved, print_json, print_table, say
from retinue.errors import ConfigError, StoreError, UnknownSession
from retinue.session.pages import read_page
from retinue.session.result import result_of
from retinue.session.store import Store
from retinue.tree import CallTree


def show(options: Namespace) -> int:
    store = Store(options.store)
    info = asyncio.run(store.info(options.session))
    if options.folder:
        from retinue.cli.finding import check_folder  # Slow to import, and seldom needed here.

        check_folder(info, options)
    if min(options.turns, options.before or 1) < 1:
        raise ConfigError("--turns and --before take a number from 1.")
    reader = store.reader(options.session)
    page = asyncio.run(read_page(reader, options.before, options.turns))
    result = result_of(info.id, page.history)
    if options.json:
        events = asyncio.run(reader.whole(page.events))
        stored = {"info": info, "earlier": page.earlier, "events": events, "status": info.status}
        print_json(result.to_json() | msgspec.to_builtins(stored))
        return 0
    folder = f" in {info.origin['folder']}" if info.origin.get("folder") else ""
    lines = [f"Session {info.id}: {info.status}, {info.agent}{folder}"]
    if page.earlier:
        lines.append(f"{page.earlier} earlier turns are left out. Add --before {page.earlier + 1}.")
    for turn in CallTree(page.events).turns:
        lines += ["", f"> {turn.arguments['prompt']}"]
        lines += [plain_line(*row) for row in tree_lines(turn)]
        if turn.outcome and turn.outcome.status == "done":
            lines.append(turn.outcome.text)
        usage = turn.total_usage()
        cost = dollars(turn.cost(below=True))
        lines.append(f"({usage.requests} model requests; tokens: {tokens(usage)}; {cost})")
    for request in result.pending:
        lines += [
            "",
            describe(request),
            commands_for(request, info.id, options.store and store.location),
        ]
    if info.status == "interrupted":
        lines += ["", f"To go on: retinue resume {shlex.quote(info.id)}"]
    say("\n".join(lines))
    return 0


def manage(options: Namespace) -> int:
    if options.action != "copy" and bool(options.ids) != (options.action == "delete"):
        raise ConfigError("Ids go with delete or copy, as in: retinue sessions delete ID")
    if bool(options.to) != (options.action == "copy"):
        raise ConfigError("--to goes with copy, as in: retinue sessions copy --to STORE")
    if options.action != "list" and options.status:
        raise ConfigError("--status only goes with listing.")
    if options.action not in ("list", "delete") and options.owner:
        raise ConfigError("--owner only goes with listing and delete.")
    store = Store(options.store)
    if options.action == "list":
        return _list(store, options)
    if options.action == "copy":
        return asyncio.run(_copy(store, Store(options.to), options))
    for session in options.ids:
        asyncio.run(store.delete(session, owner=options.owner))
    deleted = len(options.ids)
    if options.action == "prune":
        if not 0 <= options.days < 1e6:
            raise ConfigError("--days must be zero or more.")
        deleted = asyncio.run(store.prune(timedelta(days=options.days)))
    if options.json:
        print_json({"deleted": deleted})
    else:
        say(f"Sessions deleted: {deleted}.")
    return 0


async def _copy(source: Store, target: Store, options: Namespace) -> int:
    from retinue.session.copy import copy_session

    if source.journal is target.journal:
        raise ConfigError("--to names the store that is being read. Give another.")
    counts = {"copied": 0, "present": 0, "failed": 0}
    for session in options.ids or [info.id for info in await source.sessions(limit=10**9)]:
        try:
            counts["copied" if await copy_session(session, source, target) else "present"] += 1
        except (StoreError, UnknownSession) as error:
            complain(f"error: {error}")
            counts["failed"] += 1
    if options.json:
        print_json(counts)
    else:
        say(
            "Copied: {copied}. Already there: {present}. Failed: {failed}. Unfinished sessions go "
            "on in the new store, and are cancelled in the old.".format(**counts)
        )
    return 1 if counts["failed"] else 0


def _list(store: Store, options: Namespace) -> int:
    found = asyncio.run(store.sessions(owner=options.owner, status=options.status, limit=options.n))
    if options.json:
        print_json([{"session": info.id} | msgspec.to_builtins(info) for info in found])
    elif not found:
        say("No sessions.")
    else:
        rows = [
            (i.id, i.status, time.strftime("%F %H:%M", time.localtime(i.updated)), i.agent, i.title)
            for i in found
        ]
        print_table([("ID", "STATUS", "UPDATED", "AGENT", "FIRST MESSAGE"), *rows])
    return 0


def graph(options: Namespace) -> int:
    from retinue.graph import draw
    from retinue.project import Project

    if options.session:
        say(
            draw(
                CallTree(asyncio.run(Store(options.store).events(options.session))), options.format
            )
        )
        return 0
    with output_reserved():
        project = Project(options.folder or ".", trust=options.trust)
        agent = project.agent(options.agent)
    say(draw(agent, options.format, project.permissions(agent.name)))
    return 0
