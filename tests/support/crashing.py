"""A nested, parallel job that is stopped at a chosen append, and an operator who recovers it.

As a program, it is the process that is killed: crashing.py STORE EFFECTS MOMENT.
"""

import asyncio
import os
import signal
import sys
from collections import Counter
from pathlib import Path

from retinue import Context, Session, tool
from retinue.events import ModelReplied
from retinue.journal import Lease
from retinue.testing import call
from support.agents import echo, scripted


def effect_tool(effects, name, **options):
    async def act(ctx: Context, what: str) -> str:
        with open(effects, "a") as file:
            print(ctx.path, file=file)
        await asyncio.sleep(0)
        return what

    return tool(name=name, **options)(act)


def nested_team(effects):
    write, pay = (
        effect_tool(effects, "write"),
        effect_tool(effects, "pay", approval=True, once=True),
    )
    read = tool(name="read", read_only=True)(lambda: "r")
    leaf = scripted(
        "leaf", [call("write", what="w"), call("read")], call("pay", what="p"), "leaf done",
        tools=[write, read, pay],
    )  # fmt: skip
    middle = scripted(
        "middle", [call("leaf", context="x"), call("write", what="m")], echo, tools=[leaf, write]
    )
    calls = [call("middle", context="a"), call("leaf", context="b"), call("write", what="t")]
    return scripted("main", calls, echo, tools=[middle, leaf, write])


def ran(effects):
    return Counter(Path(effects).read_text().split() if Path(effects).exists() else [])


async def operate(session, effects, result):
    """Approves, and looks at the world to settle what is unknown, as a careful operator would."""
    while result.status == "paused":
        request = result.pending[0]
        if request.kind == "unknown-outcome" and ran(effects)[request.path]:
            result = await session.answer(request.id, request.arguments["what"])
        else:
            result = await session.approve(request.id)
    return result


async def run_to_end(session, effects):
    """Begins again only if the message itself was never stored."""
    stored = await session.store.sessions() and await session.events()
    return await operate(
        session, effects, await (session.resume() if stored else session.send("go"))
    )


def replies(events):
    return sum(isinstance(event, ModelReplied) for event in events)


def die_at(moment):
    """Before or after the nth append, or the nth commit."""
    count = 0
    append, commit = Lease.append, Lease.commit

    def tick():
        nonlocal count
        count += 1
        if count == moment:
            os.kill(os.getpid(), signal.SIGKILL)

    def appending(lease, event):
        tick()
        append(lease, event)

    async def committing(lease, **options):
        await commit(lease, **options)
        tick()

    Lease.append, Lease.commit = appending, committing


if __name__ == "__main__":
    store, effects, moment = sys.argv[1:]
    die_at(int(moment))
    asyncio.run(run_to_end(Session(nested_team(effects), id="s", store=store), effects))
