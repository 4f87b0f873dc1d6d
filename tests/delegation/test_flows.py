import asyncio
from contextlib import suppress
from dataclasses import dataclass

import pytest
from support.agents import echo, payer, scripted
from support.folders import cli, cli_json, example, markdown, write

from retinue import Context, Session, Tasks, flow, loop, parallel, sequence, tool
from retinue.errors import CallFailed, InvalidAnswer
from retinue.testing import call


@dataclass
class Item:
    price: float


def heard(request):
    return request.messages[0].text


@pytest.mark.parametrize("role", ["root", "tool", "task", "background"])
async def test_a_flow_pauses_and_goes_on_in_every_role(role):
    log, looked = [], []
    pay, judge = payer(log), scripted("judge", "3", output=int)

    def find(name: str) -> Item:
        looked.append(name)
        return Item(2)

    @flow
    async def buy(ctx: Context, name: str) -> str:
        item = await ctx.call(find, name=name)
        count = await ctx.call(judge, "How many?")
        return await ctx.call(pay, price=item.price * count + int(await ctx.ask("Tip?")))

    start = call("Task", prompt="lamp", subagent_type="buy", run_in_background=role == "background")
    agent = {
        "root": buy,
        "tool": scripted("main", call("buy", name="lamp"), echo, tools=[buy]),
    }.get(role) or scripted(
        "main", start, echo, lambda r: r.messages[-1].text, tools=[Tasks([buy])]
    )
    await Session(agent, id="s").send("lamp")
    await Session(agent, id="s").answer(None, "1")
    assert "paid 7.0" in (await Session(agent, id="s").approve()).output
    assert (log, looked, len(judge.model.requests)) == ([7], ["lamp"], 1)


async def test_paths_do_not_depend_on_timing_and_state_reads_are_replayed():
    delays, log = [0.03, 0], []
    pay = payer(log)

    async def bump(ctx: Context, n: int) -> int:
        ctx.state["count"] = ctx.state.get("count", 0) + 1
        return n

    @flow
    async def job(ctx: Context, task: str) -> list[int]:
        async def branch(n):
            await asyncio.sleep(delays[n])
            return await ctx.call(bump, n=await ctx.call(bump, n=n) + 10)

        before = ctx.state.get("count", 0)
        ctx.state.setdefault("log", []).append("begun")
        both = await ctx.parallel(branch(0), branch(1))
        try:
            await ctx.call(pay, price=ctx.state["count"])
        except CallFailed as failure:
            ctx.state["log"].append(failure.status)
        return [before, *both]

    assert (await Session(job, id="s").send("go")).pending[0].arguments == {"price": 4}
    delays.reverse()
    assert (await Session(job, id="s").deny()).output == [0, 10, 11]
    assert await Session(job, id="s").state() == {"count": 4, "log": ["begun", "denied"]}


@pytest.mark.parametrize("second", [2, None])
async def test_a_flow_that_takes_another_course_stops_with_a_clear_error(second):
    prices, pay = [second, 1], payer(log := [])

    @flow
    async def job(ctx: Context, task: str) -> None:
        if price := prices.pop():
            try:
                await ctx.call(pay, price=price)
            except Exception:
                await ctx.call(pay, price=99)

    await Session(job, id="s").send("go")
    with pytest.raises(InvalidAnswer, match="took another course"):
        await Session(job, id="s").approve()
    assert (len(await Session(job, id="s").pending()), log) == (1, [])


async def test_a_leaf_cannot_call_or_ask():
    async def leaf(ctx: Context) -> str:
        return await ctx.ask("Really?")

    agent = scripted("main", call("leaf"), echo, tools=[leaf])
    assert "Make it a @flow" in (await Session(agent).send("go")).output


async def test_sequence_and_parallel_pass_results_on():
    both = parallel("both", [scripted("a", "A"), scripted("b", "2", output=int)])
    result = await Session(sequence("all", [both, scripted("c", heard)])).send("task")
    assert result.output == 'task\n\n<result of="both">\n{"a":"A","b":2}\n</result>'
    broken = parallel("both", [scripted("a", "A"), scripted("b", ValueError("bad"))])
    result = await Session(sequence("all", [broken, scripted("never")])).send("task")
    assert result.status == "failed" and result.output["a"] == "A"
    assert result.error == "These steps did not finish: b. b did not finish. ValueError: bad"


@pytest.mark.parametrize(("content_at", "expected"), [("v2", "v2"), ("never", "v3")])
async def test_a_loop_ends_at_an_exit_or_at_its_bound(content_at, expected):
    writer = scripted(
        "writer", lambda r: "v3" if "v2" in heard(r) else "v2" if "v1" in heard(r) else "v1"
    )
    critic = scripted(
        "critic", lambda r: call("exit_loop") if content_at in heard(r) else "more", "fine"
    )
    refine = loop("refine", [writer, sequence("review", [critic])], max_rounds=3)
    assert (await Session(refine).send("write")).output == expected


async def test_a_thousand_steps_resume_without_running_again():
    runs, pay = [], payer([])
    step = tool(name="step", read_only=True)(lambda n: runs.append(n))

    @flow
    async def job(ctx: Context, task: str) -> str:
        for n in range(1000):
            await ctx.call(step, n=n)
        return await ctx.call(pay, price=1)

    await Session(job, id="s").send("go")
    assert ((await Session(job, id="s").approve()).status, len(runs)) == ("done", 1000)


def test_the_refine_example_and_typed_results_in_files(tmp_path, server):
    folder = example("refine", tmp_path)
    server.scripts = {
        "the writer": [lambda seen: "second" if "shorter" in seen.text else "first"],
        "the critic": [
            lambda seen: call("exit_loop") if "second" in seen.text else "shorter",
            "ok",
        ],
        "TYPED": ['{"n": "x"}', '{"n": "4"}'],
    }
    assert cli("run", "A slogan", cwd=folder).stdout == "second\n"
    write(
        folder,
        {"agents/typed.md": markdown("TYPED", description="T.", tools="[]", output="{n: integer}")},
    )
    assert cli_json("run", "--agent", "typed", "go", cwd=folder)["output"] == {"n": 4}


def both(ctx, charge, ship):
    return ctx.parallel(ctx.call(charge, price=1), ctx.call(ship, price=2))


async def step_added(ctx, look, charge, ship):
    await ctx.call(look)
    await both(ctx, charge, ship)


async def in_sequence(ctx, look, charge, ship):
    await ctx.call(charge, price=1)
    await ctx.call(ship, price=2)


async def branch_added(ctx, look, charge, ship):
    await ctx.parallel(asyncio.sleep(0.01), ctx.call(ship, price=2), ctx.call(charge, price=1))


async def branch_removed(ctx, look, charge, ship):
    await ctx.parallel(ctx.call(charge, price=1))
    await ctx.call(charge, price=1)


async def call_moved(ctx, look, charge, ship):
    async def late():
        await asyncio.sleep(0.01)
        await ctx.call(look)

    await ctx.parallel(late(), asyncio.sleep(0), ctx.call(charge, price=1))


async def nested(ctx, look, charge, ship):
    await ctx.parallel(both(ctx, charge, ship), ctx.call(look))


@pytest.mark.parametrize(
    "changed", [step_added, in_sequence, branch_added, branch_removed, call_moved, nested]
)
async def test_a_changed_flow_repeats_no_effect_and_goes_on_once_it_is_put_back(changed):
    look = tool(name="look", read_only=True)(lambda: None)
    charge, ship = payer(log := [], name="charge", approval=False), payer(log, name="ship")

    def release(body):
        @flow
        async def job(ctx: Context, task: str) -> None:
            await (body(ctx, look, charge, ship) if body else both(ctx, charge, ship))

        return Session(job, id="s")

    await release(None).send("go")
    with suppress(InvalidAnswer):
        await release(changed).approve("r1")
    result = await release(None).result()
    assert "took another course" in result.error and log.count(1) == 1
    result = await (release(None).approve() if result.pending else release(None).resume())
    assert (result.status, log) == ("done", [1, 2])


async def test_a_branch_may_repeat_a_call_that_another_is_slow_to_replay():
    charge = payer(log := [], approval=False)

    @flow
    async def job(ctx: Context, task: str) -> None:
        async def slow():
            await asyncio.sleep(0.02)
            await ctx.call(charge, price=1)

        async def asking():
            await ctx.ask("Go on?")
            await ctx.call(charge, price=1)

        await ctx.parallel(slow(), asking())

    await Session(job, id="s").send("go")
    assert ((await Session(job, id="s").answer(None, "yes")).status, log) == ("done", [1, 1])
