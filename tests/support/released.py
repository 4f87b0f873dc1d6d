"""Sessions in each kind of state, as a release writes them, and the teams that go on with them.

To write a store, run this file with that release installed: `python released.py STORE`.
"""

import asyncio
import os
import subprocess
import sys
from pathlib import Path

from retinue import (
    Agent,
    Context,
    Limits,
    Media,
    Session,
    Skill,
    Skills,
    Tasks,
    Workspace,
    flow,
    loop,
    tool,
)
from retinue.messages import Reply
from retinue.testing import ScriptedModel, call

IMAGE = Media("image/png", bytes(range(256)) * 20)
LIMITS = Limits(result_characters=200)


def last(request):
    return request.messages[-1].text


class Forgetful(ScriptedModel):
    """Its window is small, and it answers each message by calling nothing."""

    window = 1000

    async def reply(self, request, sink):
        self.requests.append(request)
        return Reply("SUMMARY" if request.aside else "noted", model=self.name)


def teams(effects, folder, *, crashes=False):
    @tool
    def reserve(ctx: Context, item: str) -> str:
        effects.append(f"reserved {item}")
        ctx.state.setdefault("reserved", []).append(item)
        return "reserved"

    @tool(approval=True)
    def pay(price: float) -> str:
        effects.append(f"paid {price}")
        return "paid"

    @tool
    def charge() -> str:
        if crashes:
            os._exit(9)
        effects.append("charged")
        return "charged"

    @tool(once=True)
    def ship(weight: float) -> str:
        effects.append("shipped")
        return "shipped"

    @tool(read_only=True)
    def report() -> str:
        return "a" * 200 + "THE REST"

    @flow
    async def checkout(ctx: Context, item: str) -> str:
        ctx.state["visits"] = ctx.state.get("visits", 0) + 1
        await ctx.parallel(ctx.call(reserve, item=item), ctx.call(pay, price=2))
        return f"{ctx.state['visits']} visit, {ctx.state['reserved']}"

    def agent(name, *steps, **options):
        return Agent(name, model=ScriptedModel(*steps), **options)

    buying = [call("reserve", item="lamp"), call("pay", price=1), "bought"]
    buyer = agent("buyer", *buying, tools=[reserve, pay])
    manager = agent("manager", call("buyer", context="a lamp"), last, tools=[buyer])
    task = call("Task", prompt="a lamp", subagent_type="buyer", run_in_background=True)
    todo = call("TodoWrite", todos=[{"content": "FINISH", "status": "pending"}])
    workspace, skills = Workspace(folder), Skills([Skill("style", "House style.", "SENTINEL")])
    features = [
        [call("activate_skill", skill_name="style"), todo, call("report"), call("ship", weight=2)],
        call("pay", price=3),
        [call("ship", weight=2), call("read_output", call="turn.1/report.1", offset=200)],
        last,
    ]
    writer = agent("writer", call("exit_loop"), call("pay", price=4), "written", tools=[pay])
    return {
        "finished": agent("main", call("reserve", item="mug"), "one", "two", tools=[reserve]),
        "paused": agent("main", call("manager", context="a lamp"), last, tools=[manager]),
        "crashed": agent("main", call("charge"), last, tools=[charge]),
        "compacted": Agent("main", model=Forgetful()),
        "background": agent("main", task, "begun", last, tools=[Tasks([buyer])]),
        "flow": checkout,
        "features": agent(
            "main", *features, tools=[skills, workspace["TodoWrite"], report, ship, pay]
        ),
        "loop": loop("main", [writer], max_rounds=3),
    }


async def write(store):
    for name, agent in teams([], Path.cwd()).items():
        session = Session(agent, id=name, store=store, limits=LIMITS)
        if name == "crashed":
            assert subprocess.run([sys.executable, __file__, store, name]).returncode == 9
        elif name == "compacted":
            for number in range(12):
                await session.send(f"{number} " + "word " * 150, key=f"k{number}")
        else:
            await session.send("desk", [IMAGE] if name == "finished" else [], key="k")


if __name__ == "__main__":
    if sys.argv[2:]:
        crashing = teams([], Path.cwd(), crashes=True)["crashed"]
        asyncio.run(Session(crashing, id="crashed", store=sys.argv[1]).send("go"))
    asyncio.run(write(sys.argv[1]))
