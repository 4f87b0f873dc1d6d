"""An operator's edit is a new call to every hook and rule."""

import pytest
from support.agents import echo, payer, scripted

from retinue import Call, Callbacks, Context, Hook, Session, Workspace, tool
from retinue.callbacks import refuse
from retinue.errors import InvalidAnswer
from retinue.testing import call


def budget(ctx: Context, call: Call):
    total = ctx.state.get("total", 0) + call.values["price"]
    if total > 500:
        return refuse("over the cap")
    ctx.state["total"] = total
    ctx.state["most"] = max(ctx.state.get("most", 0), call.values["price"])


def shop(log, *prices, hook=budget):
    calls = [call("pay", price=price) for price in prices]
    agent = scripted("main", calls, echo, echo, echo, tools=[payer(log)])
    return Session(agent, id="s", hooks=[Callbacks(before_tool=hook)])


async def test_an_edit_that_a_hook_refuses_leaves_the_request_open():
    session = shop(log := [], 300)
    (request,) = (await session.send("go")).pending
    for price, told in [(9000, "over the cap"), (True, "not true"), ("x", "valid number")]:
        request.arguments["price"] = price
        with pytest.raises(InvalidAnswer, match=told):
            await session.approve(request.id, request.arguments)
        assert (await session.state())["total"] == 300
    assert (await session.approve()).status == "done"
    assert (log, (await session.state())["total"]) == ([300], 300)


@pytest.mark.parametrize(("edit", "total"), [(None, 450), (100, 300), (300, 500)])
@pytest.mark.parametrize("message", [False, True])
async def test_what_a_hook_stores_for_a_call_is_stored_once(edit, total, message):
    log = []
    dear, cheap = (await shop(log, 250, 200, 100).send("go")).pending
    if message:
        await shop(log).send("any news?")
    await shop(log).approve(cheap.id)
    await shop(log).approve(dear.id, edit and {"price": edit})
    state = await shop(log).state()
    assert (sum(log), state["total"]) == (total, total)
    assert edit or state["most"] == 250


async def test_a_greatest_value_survives_the_resume_of_a_smaller_one():
    log = []
    cheap, dear = (await shop(log, 100, 300).send("go")).pending
    await shop(log).approve(dear.id)
    await shop(log).approve(cheap.id)
    assert await shop(log).state() == {"total": 400, "most": 300}


async def test_an_edit_that_a_hook_rewrites_is_shown_again():
    def clamp(ctx, call):
        return Call(call.tool, {"price": min(call.values["price"], 500)})

    session = shop(log := [], 300, hook=clamp)
    await session.send("go")
    (again,) = (await session.approve(arguments={"price": 9000})).pending
    assert (again.arguments, log) == ({"price": 500}, [])
    assert ((await session.approve()).status, log) == ("done", [500])


async def test_an_edit_of_a_call_that_a_hook_sent_to_another_tool():
    other = payer(log := [], name="pay_abroad")
    redirect = Callbacks(before_tool=lambda ctx, call: Call(other, call.arguments))
    agent = scripted("main", call("pay", price=1), echo, tools=[payer([])], hooks=[redirect])
    await Session(agent, id="s").send("go")
    assert (await Session(agent, id="s").approve(arguments={"price": 2})).status == "done"
    assert log == [2]


async def test_a_hook_asks_again_about_an_edited_call():
    class Confirm(Hook):
        async def tool(self, ctx, call, proceed):
            is_sure = await ctx.ask("Sure?") == "yes"
            return await proceed(ctx, call) if is_sure else refuse("not sure")

    agent = scripted("main", call("pay", price=1), echo, tools=[payer(log := [])])
    session = Session(agent, hooks=[Confirm()])
    await session.send("go")
    await session.answer(None, "yes")
    assert (await session.approve(arguments={"price": 2})).pending[0].kind == "question"
    assert ((await session.answer(None, "yes")).status, log) == ("done", [2])


async def test_an_edited_delegation_keeps_its_arguments_across_a_later_pause():
    child = scripted(
        "child",
        call("pay", price=1),
        lambda r: r.messages[0].text,
        tools=[payer([])],
        approval=True,
    )
    agent = scripted("main", call("child", context="old"), echo, tools=[child])
    await Session(agent, id="s").send("go")
    await Session(agent, id="s").approve(arguments={"context": "new"})
    assert (await Session(agent, id="s").approve()).output.endswith("new")


async def test_always_after_an_edit_grants_the_command_that_ran(tmp_path):
    steps = [call("Bash", command=text) for text in ("rm -f a", "touch b", "rm -f a")]
    session = Session(scripted("main", *steps, tools=[Workspace(tmp_path, sandbox=False)]))
    await session.send("go")
    result = await session.approve(arguments={"command": "touch b"}, always=True)
    assert [request.path for request in result.pending] == ["turn.1/Bash.3"]


async def test_always_is_refused_for_an_edit_that_always_asks():
    runs = []
    pay = tool(name="pay", approval=True)(lambda price: runs.append(price))
    session = Session(scripted("main", call("pay", price=1), tools=[pay]))
    await session.send("go")
    with pytest.raises(InvalidAnswer, match="always asks"):
        await session.approve(arguments={"price": 2}, always=True)
    assert (len(await session.pending()), runs) == (1, [])
