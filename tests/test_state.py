"""Each change to the state counts once, and a flow's values are its own."""

import asyncio
import time
from datetime import date

import pytest
from support.agents import Latch, echo, payer, scripted

from retinue import Callbacks, Context, Hook, Session, flow, tool
from retinue.testing import call

DAY = date(2020, 1, 2)


async def add_later(ctx: Context, n: int) -> None:
    items = ctx.state.setdefault("items", [])
    await asyncio.sleep(0.005 * n)
    items.append({"n": n, "day": DAY})


def add_in_thread(ctx: Context, n: int) -> None:
    items = ctx.state.setdefault("items", [])
    time.sleep(0.005 * n)
    items.append({"n": n, "day": DAY})


@flow
async def add_in_flow(ctx: Context, n: int) -> None:
    await add_later(ctx, n)


@pytest.mark.parametrize("add", [tool(add_later), tool(add_in_thread), add_in_flow])
async def test_parallel_appends_are_all_kept(add):
    session = Session(scripted("main", [call(add.name, n=n) for n in range(5)], "end", tools=[add]))
    await session.send("go")
    items = sorted((await session.state())["items"], key=lambda item: item["n"])
    assert items == [{"n": n, "day": "2020-01-02"} for n in range(5)]


async def test_a_flows_branches_add_to_one_count_and_overwrite_one_value():
    @flow
    async def job(ctx: Context, task: str) -> None:
        async def branch(n):
            ctx.state["count"] = ctx.state.get("count", 0) + 1
            ctx.state["last"] = n
            await asyncio.sleep(0.005 * n)

        await ctx.parallel(*map(branch, range(1, 6)))

    await (session := Session(job)).send("go")
    assert await session.state() == {"count": 5, "last": 5}


@pytest.mark.parametrize(("key", "meanwhile", "end"), [("other", None, 1), ("n", 11, 11)])
async def test_an_unfinished_change_counts_once_whatever_a_sibling_saves(key, meanwhile, end):
    latch, saved = Latch(), asyncio.Event()

    @tool(idempotent=True)
    async def slow(ctx: Context) -> None:
        ctx.state["n"] = ctx.state.get("n", 0) + 1
        await latch.tool()

    async def quick(ctx: Context) -> None:
        await latch.reached.wait()
        ctx.state[key] = ctx.state.get(key, 0) + 10
        saved.set()

    session = Session(scripted("main", [call("slow"), call("quick")], "end", tools=[slow, quick]))
    sending = asyncio.create_task(session.send("go"))
    await saved.wait()
    await session.suspend()
    await sending
    assert (await session.state()).get("n") == meanwhile
    latch.opened.set()
    await session.resume()
    assert ((await session.state())["n"], latch.runs) == (end, 2)


async def test_a_turn_hooks_changes_are_not_made_again_on_resume():
    def begin(ctx, prompt):
        ctx.state["turns"] = ctx.state.get("turns", 0) + 1
        ctx.state["cart"] = []

    def add(ctx: Context) -> None:
        ctx.state["cart"].append("lamp")

    steps = [call("add"), call("pay", price=1), "end"]
    agent = scripted("main", *steps, tools=[add, payer([])], hooks=[Callbacks(before_turn=begin)])
    await Session(agent, id="s").send("go")
    await Session(agent, id="s").approve()
    assert await Session(agent, id="s").state() == {"turns": 1, "cart": ["lamp"]}


async def test_a_hook_may_hold_a_list_across_the_call():
    class Diary(Hook):
        async def tool(self, ctx, call, proceed):
            lines = ctx.state.setdefault("lines", [])
            lines.append("before")
            outcome = await proceed(ctx, call)
            lines.append("after")
            return outcome

    agent = scripted("main", call("pay", price=1), "end", tools=[payer([])], hooks=[Diary()])
    await Session(agent, id="s").send("go")
    await Session(agent, id="s").approve()
    assert await Session(agent, id="s").state() == {"lines": ["before", "after"]}


async def test_a_value_that_a_flow_changes_in_place_is_its_own():
    pay = payer(log := [], approval=False)
    basket = tool(name="basket", read_only=True)(lambda: {"total": 100, "items": ["a", "b"]})

    @flow
    async def buy(ctx: Context, task: str):
        order = await ctx.call(basket)
        order["total"] += 10
        await ctx.ask(f"Where does {order['items'].pop()} go?")
        await ctx.call(pay, price=order["total"])
        return order

    session = Session(buy)
    await session.send("go")
    (await session.answer(None, "home")).output["total"] = 0
    assert (log, (await session.result()).output["total"]) == ([110], 110)


async def test_a_branch_that_sleeps_goes_on_when_its_sibling_pauses():
    notify, pay = payer(log := [], name="notify", approval=False), payer([])

    @flow
    async def both(ctx: Context, task: str) -> None:
        async def later():
            await asyncio.sleep(0.05)
            await ctx.call(notify, price=1)

        await ctx.parallel(ctx.call(pay, price=1), later())

    assert ((await Session(both).send("go")).status, log) == ("paused", [1])


async def test_a_later_tool_reads_a_date_as_it_would_after_a_resume():
    def read(ctx: Context) -> str:
        return repr(ctx.state["items"][0]["day"])

    agent = scripted("main", call("add_later", n=0), call("read"), echo, tools=[add_later, read])
    assert (await Session(agent).send("go")).output == "'2020-01-02'"


async def test_a_change_through_a_list_that_was_held_is_its_holders():
    latch = Latch()

    async def buy(ctx: Context) -> None:
        ctx.state.setdefault("orders", []).append(await asyncio.sleep(0.03, "lamp"))

    @tool(read_only=True)
    async def look(ctx: Context) -> None:
        await asyncio.sleep(0.01, ctx.state.get("city"))
        ctx.state.get("orders")
        await latch.tool()

    session = Session(scripted("main", [call("buy"), call("look")], "end", tools=[buy, look]))
    sending = asyncio.create_task(session.send("go"))
    await latch.reached.wait()
    await asyncio.gather(session.suspend(), sending)
    latch.opened.set()
    await session.resume()
    assert await session.state() == {"orders": ["lamp"]}


async def test_numbers_that_branches_assign_are_not_added_up():
    @flow
    async def job(ctx: Context, task: str) -> None:
        async def quote(price):
            best = ctx.state.get("best", 0)
            await asyncio.sleep(0.002 * price)
            ctx.state["best"] = max(best, price)
            ctx.state.setdefault("limit", 100)
            ctx.state.update(prices={"lamp": 20})

        await ctx.parallel(*map(quote, (1, 5, 9)))

    await (session := Session(job)).send("go")
    assert await session.state() == {"best": 9, "limit": 100, "prices": {"lamp": 20}}


async def test_a_task_group_whose_child_fails_is_no_cancellation():
    async def fail():
        await asyncio.sleep(0)
        raise ValueError("404")

    async def fetch(ctx: Context) -> None:
        ctx.state["tried"] = True
        async with asyncio.TaskGroup() as group:
            group.create_task(fail())

    session = Session(scripted("main", call("fetch"), echo, tools=[fetch]))
    assert (await session.send("go")).output.startswith("ExceptionGroup")
    assert await session.state() == {"tried": True}


async def test_a_sibling_that_ends_in_the_next_instant_does_not_take_a_change_for_its_own():
    latch = Latch()

    @tool(idempotent=True)
    async def count(ctx: Context, waits: bool) -> None:
        ctx.state["n"] = ctx.state.get("n", 0) + 1
        await (latch.tool() if waits else asyncio.sleep(0))

    calls = [call("count", waits=False), call("count", waits=True)]
    session = Session(scripted("main", calls, "end", tools=[count]))
    sending = asyncio.create_task(session.send("go"))
    await latch.reached.wait()
    await asyncio.sleep(0.01)
    await asyncio.gather(session.suspend(), sending)
    latch.opened.set()
    await session.resume()
    assert await session.state() == {"n": 2}
