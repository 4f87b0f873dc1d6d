"""Each change to the state counts once, and a flow's values are its own."""

import asyncio
import copy
import heapq
import json
import pickle
import random
import subprocess
import sys
import threading
import time
import uuid
from collections import Counter, defaultdict
from dataclasses import asdict, dataclass, make_dataclass
from datetime import date
from types import SimpleNamespace

import pytest
import yaml
from hypothesis import given, settings
from hypothesis import strategies as st
from msgspec.json import decode, encode
from support.agents import Latch, echo, payer, scripted

from retinue import Callbacks, Context, Hook, Session, flow, tool
from retinue.callbacks import refuse
from retinue.errors import InvalidAnswer
from retinue.events import CallFinished, Edit
from retinue.runtime.history.edits import edited, edits_between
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


def stepped(name, steps, in_thread):
    """An idempotent tool that runs a generator, and waits for each event that this yields."""

    def blocking(ctx: Context, name: str) -> None:
        for event in steps(ctx, name):
            event.wait(10)

    async def awaiting(ctx: Context, name: str) -> None:
        for event in steps(ctx, name):
            while not event.is_set():
                await asyncio.sleep(0.001)

    return tool(name=name, idempotent=True)(blocking if in_thread else awaiting)


async def suspend_at_first_result(session, action="go"):
    async for event in session.stream(action):
        if isinstance(event, CallFinished):
            await session.suspend()


def by_default(ctx):
    return ctx.state.setdefault("pages", [])


def by_assignment(ctx):
    if "pages" not in ctx.state:
        ctx.state["pages"] = []
    return ctx.state["pages"]


def by_keeping(ctx):
    pages = ctx.state.get("pages", [])
    ctx.state["pages"] = pages
    return pages


def by_keeping_a_part(ctx):
    if "crawl" in ctx.state:
        return ctx.state["crawl"]["pages"]
    ctx.state["crawl"] = {"pages": (pages := [])}
    return pages


def nested(ctx):
    return ctx.state.setdefault("crawl", {"sites": [{"pages": []}]})["sites"][0]["pages"]


@pytest.mark.parametrize("in_thread", [False, True])
@pytest.mark.parametrize(
    "reach", [by_default, by_assignment, by_keeping, by_keeping_a_part, nested]
)
async def test_a_change_through_a_held_list_counts_once_after_a_resume(reach, in_thread):
    """The slow call holds the list, adds to it while the quick one holds it too, and is cut off."""
    reached, shared, added, ended, go_on = (threading.Event() for _ in range(5))

    def steps(ctx, name):
        if name == "quick":
            yield reached
        pages = reach(ctx)
        (reached if name == "slow" else shared).set()
        yield shared if name == "slow" else added
        pages.append(name)
        (added if name == "slow" else ended).set()
        if name == "slow":
            yield go_on

    calls = [call("crawl", name="slow"), call("crawl", name="quick")]
    session = Session(scripted("main", calls, "end", tools=[stepped("crawl", steps, in_thread)]))
    await suspend_at_first_result(session)
    go_on.set()
    assert (await session.resume()).status == "done"
    assert sorted(reach(SimpleNamespace(state=await session.state()))) == ["quick", "slow"]


@pytest.mark.parametrize(("pick", "end"), [(max, 400), (lambda old, new: old + new, 705)])
async def test_a_number_that_a_sibling_has_built_on_is_right_after_a_resume(pick, end):
    latch = Latch()

    @tool(idempotent=True)
    async def bid(ctx: Context, price: int) -> None:
        ctx.state["top"] = pick(ctx.state["top"], price)
        if price == 300:
            await latch.tool()

    def begin(ctx: Context) -> None:
        ctx.state["top"] = 5

    calls = [call("bid", price=300), call("bid", price=400)]
    session = Session(scripted("main", call("begin"), calls, "end", tools=[begin, bid]))
    async for event in session.stream("go"):
        if isinstance(event, CallFinished) and event.tool == "bid":
            await session.suspend()
    latch.opened.set()
    await session.resume()
    assert (await session.state(), latch.runs) == ({"top": end}, 2)


async def test_branches_see_each_others_changes_at_once_and_again_on_resume():
    pay = payer(log := [], approval=False)

    @flow
    async def job(ctx: Context, task: str) -> None:
        async def quote(price):
            state, totals = ctx.state, ctx.state.setdefault("totals", {})
            await asyncio.sleep(0.002 * (price if log else 10 - price))
            state["best"] = max(state.get("best", 0), price)
            totals["least"] = min(totals.get("least", 99), price)
            totals["sum"] = totals.get("sum", 0) + price
            await ctx.call(pay, price=totals["sum"])

        await ctx.parallel(*map(quote, (1, 5, 9)))
        await ctx.ask("Go on?")

    await Session(job, id="s").send("go")
    assert (await Session(job, id="s").answer(None, "yes")).status == "done"
    assert await Session(job, id="s").state() == {"best": 9, "totals": {"least": 1, "sum": 15}}
    assert log == [9, 14, 15]


async def test_a_branchs_unfinished_change_counts_once_after_a_resume():
    latch, other = Latch(), tool(name="other", read_only=True)(lambda: None)

    @flow
    async def job(ctx: Context, task: str) -> None:
        async def count(step):
            ctx.state["n"] = ctx.state.get("n", 0) + step
            await (latch.tool() if step == 1 else ctx.call(other))

        await ctx.parallel(count(1), count(10))

    session = Session(job)
    async for event in session.stream("go"):
        if isinstance(event, CallFinished):
            await session.suspend()
    latch.opened.set()
    await session.resume()
    assert (await session.state(), latch.runs) == ({"n": 11}, 2)


async def test_a_flow_that_changes_a_number_it_could_not_see_change_is_told():
    @flow
    async def job(ctx: Context, task: str) -> None:
        async def count(delay):
            if (totals := ctx.state.get("totals")) is None:
                totals = ctx.state["totals"] = {"n": 0}
            await asyncio.sleep(delay)
            totals["n"] += 1

        await ctx.parallel(count(0.02), count(0))

    result = await Session(job).send("go")
    assert result.status == "failed" and "ctx.state.setdefault" in result.error


async def test_a_list_that_is_put_in_the_state_stays_the_same_list():
    async def fill(ctx: Context) -> bool:
        ctx.state["cart"] = cart = {"items": (items := [])}
        ctx.state["cart"]["items"].append("lamp")
        await asyncio.sleep(0)
        items.append("mug")
        heapq.heappush(ctx.state.setdefault("queue", []), 3)
        return ctx.state["cart"] is cart and items == ["lamp", "mug"]

    session = Session(scripted("main", call("fill"), echo, tools=[fill]))
    assert (await session.send("go")).output == "true"
    assert await session.state() == {"cart": {"items": ["lamp", "mug"]}, "queue": [3]}


@pytest.mark.parametrize(
    "write",
    [
        json.dumps,
        yaml.safe_dump,
        yaml.dump,
        str,
        lambda value: repr(pickle.loads(pickle.dumps(value))),
        lambda value: type(copy.deepcopy(value)["cart"]["items"]).__name__,
        lambda value: repr(asdict(make_dataclass("Holder", ["value"])(value))),
    ],
)
async def test_the_state_is_written_out_as_plain_data_is(write):
    def show(ctx: Context) -> str:
        ctx.state.setdefault("cart", {}).setdefault("items", []).append("lamp")
        return write(ctx.state)

    result = await Session(scripted("main", call("show"), echo, tools=[show])).send("go")
    assert result.output == write({"cart": {"items": ["lamp"]}})


@pytest.mark.parametrize("edit", [None, 350])
async def test_a_hooks_defaults_and_totals_survive_its_second_run(edit):
    def cap(ctx, call):
        totals = ctx.state.setdefault("totals", {"limit": 500, "EUR": 0, "NOK": 0})
        totals[call.values["currency"]] += call.values["price"]
        if totals["EUR"] + totals["NOK"] > totals["limit"]:
            return refuse("over the limit")

    calls = [call("pay", price=300), call("pay", price=100, currency="NOK")]
    agent = scripted(
        "main", calls, "end", tools=[payer(log := [])], hooks=[Callbacks(before_tool=cap)]
    )
    first, second = (await Session(agent, id="s").send("go")).pending
    with pytest.raises(InvalidAnswer, match="over the limit"):
        await Session(agent, id="s").approve(first.id, {"price": 450})
    await Session(agent, id="s").approve(first.id, edit and {"price": edit})
    await Session(agent, id="s").approve(second.id)
    totals = {"limit": 500, "EUR": edit or 300, "NOK": 100}
    assert (await Session(agent, id="s").state(), log) == ({"totals": totals}, [edit or 300, 100])


@dataclass
class Log:
    lines: list


@pytest.mark.parametrize("make", [lambda lines: lines, Log])
async def test_calls_that_each_keep_a_part_of_one_value_count_once_after_a_resume(make):
    go_on = asyncio.Event()

    @tool(idempotent=True)
    async def work(ctx: Context, name: str) -> None:
        lines = []
        ctx.state.setdefault("logs", {})[name] = log = make(lines)
        await asyncio.sleep(0.01)
        if name == "slow":
            lines.append("one")
            await go_on.wait()
        await asyncio.sleep(0.01)
        del log

    calls = [call("work", name="slow"), call("work", name="quick")]
    session = Session(scripted("main", calls, "end", tools=[work]))
    await suspend_at_first_result(session)
    go_on.set()
    await session.resume()
    expected = {"slow": make(["one"]), "quick": make([])}
    assert await session.state() == {"logs": decode(encode(expected))}


@pytest.mark.parametrize("in_thread", [False, True])
async def test_a_siblings_count_survives_beside_a_kept_counter(in_thread):
    made, seen, added, go_on = (threading.Event() for _ in range(4))

    def steps(ctx, name):
        if name == "quick":
            yield made
        counts = ctx.state["counts"] = ctx.state.get("counts", Counter(n=0))
        (made if name == "slow" else seen).set()
        yield seen if name == "slow" else added
        counts["n"] += 1
        if name == "slow":
            added.set()
            yield go_on

    calls = [call("count", name="slow"), call("count", name="quick")]
    session = Session(scripted("main", calls, "end", tools=[stepped("count", steps, in_thread)]))
    await suspend_at_first_result(session)
    go_on.set()
    await session.resume()
    assert await session.state() == {"counts": {"n": 2}}


async def test_a_number_changed_at_once_in_a_kept_object_and_in_the_state_is_an_error():
    async def count(ctx: Context) -> None:
        counts = ctx.state["counts"] = ctx.state.get("counts", defaultdict(int, n=0))
        await asyncio.sleep(0.01 if isinstance(counts, defaultdict) else 0)
        counts["n"] += 1

    agent = scripted("main", [call("count"), call("count")], "end", tools=[count])
    await Session(agent).send("go")
    first, second = agent.model.requests[-1].messages[-2:]
    assert first.failed and "plain list or dict" in first.text and not second.failed


@pytest.mark.parametrize("default", [Counter(), defaultdict(list), set(), Log([])])
async def test_a_default_that_would_come_back_as_another_type_is_refused(default):
    def count(ctx: Context) -> None:
        ctx.state.setdefault("counts", default)

    session = Session(scripted("main", call("count"), echo, tools=[count]))
    assert f"cannot keep a {type(default).__name__}" in (await session.send("go")).output
    assert await session.state() == {}


@pytest.mark.parametrize("meddle", [list.reverse, lambda rows: rows.insert(0, {"n": 9}), list.pop])
async def test_a_row_that_a_flow_holds_stays_that_row_when_others_move(meddle):
    def tidy(ctx: Context) -> None:
        meddle(ctx.state["rows"])

    async def work(ctx: Context, prompt: str) -> None:
        ctx.state["rows"] = [row := {"n": 1}, {"n": 2}]
        await ctx.call(tidy)
        await ctx.ask("Go on?")
        row["seen"] = True

    session = Session(flow(work))
    await session.send("go")
    await session.answer(None, "yes")
    meddle(expected := [{"n": 1, "seen": True}, {"n": 2}])
    assert await session.state() == {"rows": expected}


async def test_a_hook_updates_the_rows_that_it_made_before_calls_that_waited():
    class Audit(Hook):
        async def tool(self, ctx, call, proceed):
            row = {"price": call.values["price"], "at": time.time()}
            ctx.state.setdefault("log", []).insert(0, row)
            outcome = await proceed(ctx, call)
            row["status"] = outcome.status
            return outcome

    calls = [call("pay", price=price) for price in (1, 2, 3)]
    session = Session(scripted("main", calls, "end", tools=[payer([])], hooks=[Audit()]))
    first, second, third = (await session.send("go")).pending
    await session.deny(second.id)
    await session.approve(third.id)
    await session.approve(first.id)
    log = (await session.state())["log"]
    statuses = sorted((row["price"], row["status"]) for row in log)
    assert statuses == [(1, "done"), (2, "denied"), (3, "done")]


def keep_new_list(state, held, n):
    state["list"] = held["list"] = [n]


def keep_list(state, held, n):
    held["list"] = state.get("list", [])
    state["list"] = held["list"]


def keep_map(state, held, n):
    held["map"] = state.get("map", {"n": 0, "rows": []})
    state["map"] = held["map"]


def keep_row(state, held, n):
    held["row"] = {"n": n}
    state.setdefault("map", {"n": 0, "rows": []})["rows"].append(held["row"])


def change_rows(state, held, n):
    for row in held["map"]["rows"]:
        row["n"] += 1


USES = [
    keep_new_list,
    keep_list,
    keep_map,
    keep_row,
    change_rows,
    lambda state, held, n: held["list"].append(n),
    lambda state, held, n: held["list"].pop(0) if held["list"] else None,
    lambda state, held, n: held["row"].update(n=True),
    lambda state, held, n: held["map"].update(n=held["map"]["n"] + 1),
    lambda state, held, n: state.setdefault("list", []).insert(0, n),
    lambda state, held, n: state.get("list", []).sort(),
    lambda state, held, n: state.get("map", {}).update(last=n),
    lambda state, held, n: state.get("map", {}).pop("last", None),
    lambda state, held, n: json.dumps(state, sort_keys=True),
    lambda state, held, n: json.dumps(held, sort_keys=True),
]


def nothing_held():
    return {"list": [], "map": {"n": 0, "rows": []}, "row": {}}


def as_text(state):
    return json.dumps(state, sort_keys=True)


@pytest.mark.parametrize("seed", range(100))
async def test_calls_that_keep_what_they_store_see_what_plain_python_would_show(seed):
    chance = random.Random(seed)
    done, all_done = [], asyncio.Barrier(3)

    async def work(ctx: Context, number: int) -> None:
        held = nothing_held()
        for use in chance.choices(USES, k=12):
            done.append((number, use, use(ctx.state, held, len(done))))
            for _ in range(chance.randrange(3)):
                await asyncio.sleep(0)
        await all_done.wait()

    calls = [call("work", number=number) for number in range(3)]
    session = Session(scripted("main", calls, "end", tools=[work]))
    await session.send("go")
    state, held = {}, [nothing_held() for _ in calls]
    for n, (number, use, result) in enumerate(done):
        assert result == use(state, held[number], n)
    assert as_text(await session.state()) == as_text(state)


@pytest.mark.parametrize("kind", ["flow", "hook"])
@pytest.mark.parametrize("seed", range(40))
async def test_what_is_kept_across_calls_and_pauses_is_stored_as_plain_python_would(seed, kind):
    chance = random.Random(seed)
    plan = [(use, chance.choice(["", "call", "ask"])) for use in chance.choices(USES, k=10)]

    @tool(read_only=True)
    def look(ctx: Context) -> str:
        return as_text(ctx.state)

    async def work(ctx: Context, prompt: str) -> None:
        held = nothing_held()
        for n, (use, then) in enumerate(plan):
            use(ctx.state, held, n)
            if then:
                await (ctx.call(look) if then == "call" else ctx.ask(f"Step {n}?"))

    hooks = [Callbacks(before_turn=work)]
    session = Session(flow(work) if kind == "flow" else scripted("main", "end", hooks=hooks))
    result = await session.send("go")
    while result.pending:
        result = await session.answer(None, "yes")
    state, held = {}, nothing_held()
    for n, (use, _) in enumerate(plan):
        use(state, held, n)
    assert (result.status, as_text(await session.state())) == ("done", as_text(state))


def add_to_list(state, item):
    state["items"] = [*state.get("items", []), item]


def add_to_group(state, item):
    if "groups" not in state:
        state["groups"] = {"all": []}
    state["groups"]["all"].append(item)


def add_to_count(state, item):
    state.setdefault("counts", {"kind": "calls", "n": 0})["n"] += 1


def add_to_map(state, item):
    state.setdefault("seen", {})[item] = True


async def state_after_cuts(work, chance):
    """Run `work` five times at once, as a tool or a flow, and suspend at each result."""
    tools = [tool(name="leaf", idempotent=True)(work), flow(name="job")(work)]
    calls = [call(chance.choice(tools).name, number=number) for number in range(5)]
    session = Session(scripted("main", calls, "end", tools=tools))
    action = "go"
    for _ in range(6):
        await suspend_at_first_result(session, action)
        action = session.resume()
    assert (await action).status == "done"
    return await session.state()


@pytest.mark.parametrize("seed", range(60))
async def test_changes_count_once_wherever_calls_are_cut_off(seed):
    chance, ways = random.Random(seed), [add_to_list, add_to_group, add_to_count, add_to_map]
    plans = [chance.choices(ways, k=4) for _ in range(5)]

    async def work(ctx: Context, number: int) -> None:
        state = ctx.state
        for step, way in enumerate(plans[number]):
            way(state, f"{number}.{step}")
            for _ in range(chance.randrange(8)):
                await asyncio.sleep(0)

    state = await state_after_cuts(work, chance)
    expected = {}
    for number, plan in enumerate(plans):
        for step, way in enumerate(plan):
            way(expected, f"{number}.{step}")
    for values in (state, expected):
        values.get("items", []).sort()
        values.get("groups", {"all": []})["all"].sort()
    assert state == expected


@pytest.mark.parametrize("seed", range(30))
async def test_kept_rows_and_lists_count_once_wherever_calls_are_cut_off(seed):
    chance = random.Random(seed)

    async def dawdle():
        for _ in range(chance.randrange(8)):
            await asyncio.sleep(0)

    async def work(ctx: Context, number: int) -> None:
        names = ctx.state["names"] = ctx.state.get("names", [])
        row = {"number": number, "steps": 0}
        ctx.state.setdefault("rows", []).insert(number % 2 * 99, row)
        for step in range(3):
            await dawdle()
            row["steps"] += 1
            names.append(f"{number}.{step}")

    state = await state_after_cuts(work, chance)
    assert sorted(state["names"]) == [f"{n}.{step}" for n in range(5) for step in range(3)]
    rows = sorted((row["number"], row["steps"]) for row in state["rows"])
    assert rows == [(number, 3) for number in range(5)]


JSON = st.recursive(
    st.none() | st.booleans() | st.integers(0, 3) | st.sampled_from(["", 'a"\\', "é" * 120]),
    lambda inner: st.lists(inner, max_size=5) | st.dictionaries(st.sampled_from("abc"), inner),
)


@given(st.lists(JSON, min_size=2, max_size=5), st.data())
@settings(max_examples=300, derandomize=True, deadline=None)
def test_edits_turn_any_value_into_any_other(parts, data):
    def variant():
        items = data.draw(st.lists(st.sampled_from(parts), max_size=6))
        text = "x" * 300 + data.draw(st.sampled_from(["", "\\", '"', "é"]))
        return encode({"pad": text, "items": [text, *items], "queue": [*items, text]})

    before, after = variant(), variant()
    edits = decode(encode(edits_between("k", before, after)), type=list[Edit])
    assert edited({"k": before}, edits).get("k", before) == after


@pytest.mark.parametrize("in_flow", [False, True])
async def test_adding_to_a_list_does_not_store_the_list_again(in_flow):
    @tool(idempotent=True)
    async def add(ctx: Context, n: int) -> None:
        log = ctx.state.setdefault("log", {"count": 0, "lines": []})
        log["count"] += 1
        log["lines"].append({"n": n, "text": "x" * 100})

    @flow
    async def job(ctx: Context, task: str) -> int:
        ctx.state.get("log")
        for n in range(200):
            await ctx.call(add, n=n)
        await ctx.ask("Go on?")
        return len(ctx.state["log"]["lines"])

    agent = scripted("main", *(call("add", n=n) for n in range(200)), "end", tools=[add])
    await Session(job if in_flow else agent, id="s").send("go")
    session = Session(job if in_flow else agent, id="s")
    assert not in_flow or (await session.answer(None, "yes")).output == 200
    assert [line["n"] for line in (await session.state())["log"]["lines"]] == list(range(200))
    assert len(encode(await session.events())) < 200 * 1500


@pytest.mark.parametrize("nested", [False, True])
async def test_an_edit_is_judged_on_what_has_since_been_spent(nested):
    def cap(ctx, call):
        totals = ctx.state.get("totals", {}) if nested else ctx.state
        if (total := totals.get("total", 0) + call.values["price"]) > 100:
            return refuse("over the cap")
        ctx.state.update({"totals": {"total": total}} if nested else {"total": total})

    calls, hooks = [call("pay", price=60), call("pay", price=30)], [Callbacks(before_tool=cap)]
    session = Session(scripted("main", calls, "end", tools=[payer(log := [])], hooks=hooks))
    first, second = (await session.send("go")).pending
    await session.approve(second.id)
    with pytest.raises(InvalidAnswer, match="over the cap"):
        await session.approve(first.id, {"price": 95})
    await session.approve(first.id, {"price": 70})
    state = await session.state()
    assert (log, state.get("totals", state)) == ([30, 70], {"total": 100})


@pytest.mark.parametrize("key", [42, DAY, uuid.UUID(int=1), 1.5])
async def test_a_key_that_is_not_a_string_finds_what_it_stored(key):
    def count(ctx: Context, n: int) -> bool:
        counts = ctx.state.setdefault("counts", {})
        was_there = key in counts
        counts[key] = counts.get(key, 0) + 1
        return was_there

    steps = [call("count", n=n) for n in range(3)]
    session = Session(scripted("main", *steps, echo, tools=[count]))
    assert (await session.send("go")).output == "true"
    assert await session.state() == {"counts": {str(key): 3}}


THREADS = """
import sys, retinue
from retinue.runtime.state import key_locks
from retinue.testing import ScriptedModel, call

def note(ctx: retinue.Context, n: int) -> None:
    for step in range(300):
        ctx.state["count"] = ctx.state.get("count", 0) + 1
        ctx.state.setdefault("totals", {"n": 0})["n"] += 1
    ctx.state["notes"] = ctx.state.get("notes", []) + [n]

def report(ctx: retinue.Context) -> None:
    print(ctx.state["count"], ctx.state["totals"]["n"], sorted(ctx.state["notes"]))

sys.setswitchinterval(1e-4)
key_locks.PATIENCE = 1e-5  # As in a process so busy that a thread waits long for its turn.
model = ScriptedModel([call("note", n=n) for n in range(5)], call("report"), "end")
retinue.run(retinue.Agent("main", model=model, tools=[note, report]), "go")
"""


def test_sync_tools_that_start_together_in_a_new_process_lose_no_update():
    done = subprocess.run([sys.executable, "-c", THREADS], capture_output=True, text=True)
    assert done.stdout == "1500 1500 [0, 1, 2, 3, 4]\n", done.stderr
