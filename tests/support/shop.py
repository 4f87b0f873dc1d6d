"""A team that uses every feature at once, and the world that it acts on.

Each message names an order and a route to it. The models are eager: they repeat a call that waits
or whose outcome is unknown, so only the runtime stands between them and a second payment.
"""

import asyncio
import json
import random
import re
from collections import Counter
from dataclasses import dataclass, field
from datetime import date

from retinue import Agent, Callbacks, Context, Hook, Tasks, flow, parallel, sequence, tool
from retinue.callbacks import refuse
from retinue.errors import ModelError
from retinue.messages import Reply, ToolCall, ToolMessage, Usage, UserMessage
from retinue.models import Model
from retinue.testing import _check_pairing, call

CAP = 500
DEEDS = ("pay", "charge", "hang", "note", "both")
ROUTES = ("direct", "clerk", "task", "background", "checkout", "pipeline", "expert", "cut")
_ORDER = re.compile(r"^(\w+) (pay|charge|hang|note|both) (o\d+) #(\d+)")


@dataclass
class World:
    chance: random.Random
    ran: Counter = field(default_factory=Counter)
    """How often each effect's body began, by tool and order."""
    prices: list = field(default_factory=list)
    begun: set = field(default_factory=set)
    """The messages on which a model has acted."""
    repeated: Counter = field(default_factory=Counter)
    down: set = field(default_factory=set)
    """The agents whose provider has an outage."""
    refused: set = field(default_factory=set)
    calm: bool = False
    faults: list = field(default_factory=list)

    async def dawdle(self):
        for _ in range(self.chance.randrange(4)):
            await asyncio.sleep(self.chance.choice([0, 0, 0.001]))


def deed_calls(deed, order):
    if deed == "both":
        notes = [call("note", order=order), call("note", order=f"{order}b")]
        return [*deed_calls("pay", order), *deed_calls("charge", order), *notes]
    return [call(deed, order=order, **({"price": 100} if deed == "pay" else {}))]


class Improviser(Model):
    name = "scripted:improviser"

    def __init__(self, world, role):
        self._world, self._role = world, role
        self.window = 2500 if role in ("root", "expert") else 10**6

    async def reply(self, request, sink):
        world, messages = self._world, request.messages
        _check_pairing(messages)
        if isinstance(messages[-1], Reply):
            world.faults.append(f"{self._role} was asked to reply to a reply")
        if any(text in message.text for message in messages for text in world.refused):
            world.faults.append("a refused answer was sent to a model")
        await world.dawdle()
        if self._role in world.down:
            raise ModelError("HTTP 503", retryable=True)
        if request.aside:
            return Reply("A summary.", model=self.name)
        moves = [] if request.answer_only else getattr(self, f"_as_{self._role}")(messages)
        calls = tuple(
            ToolCall(f"c{world.chance.randrange(10**9)}", one.name, one.arguments) for one in moves
        )
        text = "" if calls else f"{self._role} has answered"
        if text and self._role == "root" and not world.calm and world.chance.random() < 0.1:
            text = f"SECRET {world.chance.random()}"
        stop = "length" if calls and not calls[-1].arguments else "end"
        return Reply(text, calls, stop, Usage(1, request.size(), 5), self.name)

    def _as_writer(self, messages):
        return []

    def _as_clerk(self, messages):
        found = _ORDER.match(messages[0].text)
        if found and len(messages) == 1:
            return deed_calls(found[2], found[3])
        return self._repeats(messages)

    def _as_expert(self, messages):
        return self._fresh(messages, ("expert",)) or self._repeats(messages)

    def _as_root(self, messages):
        if messages[-1].text.startswith("never mind"):
            ids = re.findall(r"task_id: (t\d+)", " ".join(message.text for message in messages))
            return [call("TaskStop", task_id=task_id) for task_id in ids[-1:]]
        return self._fresh(messages, ROUTES) or self._repeats(messages)

    def _fresh(self, messages, routes):
        asked = [_ORDER.match(one.text) for one in messages[-6:] if isinstance(one, UserMessage)]
        for found in filter(None, reversed(asked)):
            route, deed, order, number = found.groups()
            if route in routes and (self._role, number) not in self._world.begun:
                self._world.begun.add((self._role, number))
                return self._calls_for(route, deed, order, found[0])
        return []

    def _calls_for(self, route, deed, order, text):
        if route == "direct" or self._role == "expert":
            return deed_calls(deed, order)
        task = {"prompt": text, "subagent_type": "clerk"}
        return {
            "clerk": [call("clerk", context=text)],
            "task": [call("Task", **task)],
            "background": [call("Task", **task, run_in_background=True)],
            "checkout": [call("checkout", order=order)],
            "pipeline": [call("pipeline", task=text)],
            "expert": [call("transfer_to_agent", agent_name="expert")],
            "cut": [ToolCall("", "purge", "")],
        }[route]

    def _repeats(self, messages):
        """The calls whose latest result is that they wait, or that their outcome is unknown."""
        latest = {
            (one.call.name, one.call.arguments): one
            for one in messages
            if isinstance(one, ToolMessage)
        }
        said = " ".join(message.text for message in messages)
        for key, result in latest.items():
            waits = re.match(r"task_id: (t\d+)\nNo result yet", result.text)
            has_ended = waits and (f'task_id="{waits[1]}"' in said or f"Task {waits[1]} is" in said)
            is_open = (waits and not has_ended) or result.text.startswith("Outcome unknown")
            if is_open and not self._world.repeated[key] and self._world.chance.random() < 0.7:
                self._world.repeated[key] += 1
                return [result.call]
        return []


class Tally(Hook):
    """Counts each call of pay once, and holds it to the cap."""

    async def tool(self, ctx, call, proceed):
        if call.tool.name == "pay":
            ctx.state["calls"] = ctx.state.get("calls", 0) + 1
            ctx.state.setdefault("paths", []).append(ctx.path)
            if call.values["price"] > CAP:
                return refuse("over the cap")
        return await proceed(ctx, call)


def tools_on(world):
    async def act(name, order):
        world.ran[name, order] += 1
        await world.dawdle()
        return {"order": order}

    @tool(approval=True, once=True)
    async def pay(order: str, price: float) -> dict:
        world.prices.append(price)
        return await act("pay", order)

    async def charge(order: str) -> dict:
        return await act("charge", order)

    @tool(timeout=0.005)
    async def hang(order: str) -> dict:
        await act("hang", order)
        await asyncio.sleep(60)

    async def purge(order: str = "*") -> dict:
        world.faults.append("a call that was cut off has run")

    @tool(idempotent=True)
    async def note(ctx: Context, order: str) -> None:
        notes = ctx.state["notes"] = ctx.state.get("notes", [])
        await world.dawdle()
        notes.append([ctx.path, date(2020, 1, 1)])
        await world.dawdle()

    return pay, charge, hang, purge, note


def team(world, kind):
    """New objects each time, as in a new process. `kind` is "agent" or "flow"."""
    tools = pay, charge, _, _, note = tools_on(world)
    clerk = Agent("clerk", model=Improviser(world, "clerk"), tools=tools)
    writer = Agent("writer", model=Improviser(world, "writer"))
    pipeline = sequence("pipeline", [clerk, parallel("reports", [writer])])
    if kind == "flow":
        return pipeline

    @tool(read_only=True)
    def basket():
        return {"total": 100}

    @flow
    async def checkout(ctx: Context, order: str) -> str:
        cart = await ctx.call(basket)
        cart["total"] += 10
        ctx.state.setdefault("carts", []).append(ctx.path)
        await ctx.ask("Where to?")

        async def later():
            await asyncio.sleep(0.002)
            return await ctx.call(charge, order=order)

        paying = ctx.call(pay, order=order, price=cart["total"])
        paid, *_ = await ctx.parallel(paying, later(), ctx.call(note, order=order))
        return json.dumps(paid["order"])

    def review(ctx, prompt, outcome):
        if outcome.status == "done" and outcome.text.startswith("SECRET"):
            world.refused.add(outcome.text)
            return refuse("it may not be shown")

    return Agent(
        "root",
        model=Improviser(world, "root"),
        tools=[*tools, clerk, checkout, pipeline, Tasks([clerk])],
        transfers=[Agent("expert", model=Improviser(world, "expert"), tools=tools)],
        output_key="answer",
        hooks=[Callbacks(after_turn=review)],
    )
