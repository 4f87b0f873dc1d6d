"""A nested, parallel job that is stopped at a chosen append, and an operator who recovers it.

As a program, it is the process that is killed: crashing.py STORE EFFECTS MOMENT.
"""

import asyncio
import os
import signal
import sys
from collections import Counter
from pathlib import Path

from retinue import Context, Session, Tasks, loop, parallel, tool
from retinue.errors import StoreError
from retinue.events import MessageQueued, ModelReplied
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


def transfer_and_loop(effects):
    pay = effect_tool(effects, "pay", approval=True)

    def second_round(request):
        return [call("exit_loop")] if "<result" in request.messages[0].text else "again"

    payer = scripted("payer", call("pay", what="in loop"), echo, tools=[pay])
    rounds = loop("rounds", [parallel("both", [payer, scripted("judge", second_round, "enough")])])
    steps = [call("pay", what="own"), call("rounds", task="go"), "reported"]
    expert = scripted("expert", *steps, tools=[pay, rounds], after_turn="report")
    hand_over = call("transfer_to_agent", agent_name="expert")
    return scripted("root", hand_over, lambda r: r.messages[-3].text, transfers=[expert])


def background_tasks(effects):
    def task(name, **more):
        return call("Task", prompt="go", subagent_type=name, run_in_background=True, **more)

    pay = effect_tool(effects, "pay", approval=True)
    leaf = scripted("leaf", call("pay", what="deep"), echo, tools=[pay])
    middle = scripted("middle", task("leaf"), "waiting", "middle done", tools=[Tasks([leaf])])
    steps = [task("middle"), call("pay", what="top"), "waiting", lambda r: r.messages[-1].text]
    return scripted("main", *steps, tools=[Tasks([middle]), pay])


def ran(effects):
    return Counter(Path(effects).read_text().split() if Path(effects).exists() else [])


async def operate(session, effects, result):
    """Approves, and looks at the world to settle what is unknown, as a careful operator would."""
    while result.status == "paused":
        request = min(result.pending, key=lambda request: len(request.path))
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


async def crash_in(session, prompt, latch, queued=None):
    """The store fails for good while the latch's tool runs, perhaps with a message queued."""
    sending = [asyncio.create_task(session.send(prompt))]
    await latch.reached.wait()
    if queued:
        sending.append(asyncio.create_task(session.send(queued)))
        while not any(isinstance(event, MessageQueued) for event in await session.events()):
            await asyncio.sleep(0.01)

    async def dying(writes, sync):
        raise StoreError("crash")

    session.store.journal.write = dying
    latch.opened.set()
    await asyncio.gather(*sending, return_exceptions=True)
    del session.store.journal.write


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
        return append(lease, event)

    async def committing(lease, **options):
        await commit(lease, **options)
        tick()

    Lease.append, Lease.commit = appending, committing


def run_until_killed(store, effects, moment):
    die_at(moment)
    asyncio.run(run_to_end(Session(nested_team(effects), id="s", store=store), effects))


if __name__ == "__main__":
    run_until_killed(sys.argv[1], sys.argv[2], int(sys.argv[3]))
