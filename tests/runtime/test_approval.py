import asyncio
import sqlite3

import pytest
from pydantic import SecretStr
from support.agents import Latch, echo, payer, results, scripted

from retinue import Call, Hook, Session, tool
from retinue.errors import AlreadyAnswered, InvalidAnswer, StoreError, UnknownRequest
from retinue.events import Asked
from retinue.testing import call

pytestmark = pytest.mark.usefixtures("each_store")


def nested(log, **options):
    """New objects each time, as in a new process."""
    inner = scripted("inner", call("pay", price=5), echo, tools=[payer(log, **options)])
    outer = scripted("outer", call("inner", context="x"), echo, tools=[inner])
    return scripted("main", call("outer", context="x"), echo, tools=[outer])


async def paused(log, **options):
    result = await Session(nested(log), id="s", **options).send("buy")
    assert (result.status, result.output, log) == ("paused", None, [])
    return result.pending[0]


@pytest.mark.parametrize("streamed", [False, True])
async def test_a_deep_call_is_approved_with_only_the_store_kept(streamed):
    request = await paused(log := [])
    assert (request.kind, request.agent, request.tool) == ("approval", "inner", "pay")
    assert (request.arguments, request.path) == ({"price": 5}, "turn.1/outer.1/inner.1/pay.1")
    assert asyncio.all_tasks() == {asyncio.current_task()}
    session = Session(nested(log), id="s")
    assert (await session.resume()).pending == [request]
    if streamed:
        assert [event async for event in session.stream(session.approve(request.id))]
    result = await (session.result() if streamed else session.approve(request.id))
    assert (result.status, result.output, log) == ("done", "paid 5.0", [5])
    assert result.usage.requests == 6
    assert len(session.agent.model.requests) == 1


async def test_deny_tells_the_child_the_reason():
    await paused(log := [])
    result = await Session(nested(log), id="s").deny(reason="too dear")
    assert "denied" in result.output and "too dear" in result.output and log == []
    assert [(d.agent, d.tool, d.arguments) for d in result.denied] == [
        ("inner", "pay", {"price": 5})
    ]


async def test_edited_arguments_are_validated_used_and_told():
    request = await paused(log := [])
    session = Session(nested(log), id="s")
    with pytest.raises(InvalidAnswer, match="price: Input should be a valid number"):
        await session.approve(request.id, {"price": "cheap"})
    assert await session.pending() == [request]
    result = await session.approve(request.id, {"price": 3})
    assert log == [3]
    assert 'changed the arguments to {"price":3}' in result.output


async def test_a_journal_that_lost_events_is_refused(tmp_path):
    store = tmp_path / "runs.sqlite"
    await paused(log := [], store=store)
    with sqlite3.connect(store) as db:
        db.execute("DELETE FROM events WHERE CAST(body AS TEXT) LIKE '%inner.1%'")
    db.close()
    session = Session(nested(log), id="s", store=store)
    for action in (session.resume, session.approve):
        with pytest.raises(StoreError, match="damaged"):
            await action()
    assert not session.agent.model.requests


async def test_a_wrong_or_second_answer_changes_nothing():
    request = await paused(log := [])
    session = Session(nested(log), id="s")
    before = await session.events()
    with pytest.raises(UnknownRequest, match=r"Open: r1 \(pay\)"):
        await session.approve("r9")
    with pytest.raises(InvalidAnswer, match="approve or deny"):
        await session.answer(request.id, "yes")
    assert await session.events() == before
    racers = [Session(nested(log), id="s").approve(request.id) for _ in range(5)]
    outcomes = await asyncio.gather(*racers, return_exceptions=True)
    assert sum(isinstance(outcome, AlreadyAnswered) for outcome in outcomes) == 4
    with pytest.raises(AlreadyAnswered):
        await session.deny(request.id)
    assert log == [5]


async def test_siblings_go_on_and_are_not_run_again():
    log, counted = [], []

    async def count() -> None:
        await asyncio.sleep(0.03)
        counted.append(1)

    def team():
        pauser = scripted("pauser", call("pay", price=5), echo, tools=[payer(log)])
        finisher = scripted("finisher", call("count"), "finished", tools=[count])
        calls = [call("pauser", context="a"), call("count"), call("finisher", context="b")]
        calls.append(call("pauser", context="c"))
        return scripted("main", calls, echo, tools=[pauser, finisher, count])

    first, second = (await Session(team(), id="s").send("go")).pending
    assert counted == [1, 1]
    with pytest.raises(UnknownRequest, match="name one"):
        await Session(team(), id="s").approve()
    assert (await Session(team(), id="s").approve(second.id)).pending == [first]
    result = await Session(team(), id="s").approve(first.id)
    assert result.output == "paid 5.0 | Done. | finished | paid 5.0"
    assert (counted, log) == ([1, 1], [5, 5])


async def test_an_answer_reaches_a_session_that_is_still_running():
    log, latch = [], Latch()
    agent = scripted(
        "main", [call("pay", price=1), call("hold")], echo, tools=[payer(log), latch.tool]
    )
    session, approving = Session(agent), None
    async for event in session.stream("go"):
        if isinstance(event, Asked):
            approving = asyncio.create_task(Session(agent, id=session.id).approve())
        if log:
            latch.opened.set()
    assert (await approving).output == "paid 1.0 | held"


@pytest.mark.parametrize(
    "predicate",
    [
        lambda price: price > 100,
        lambda arguments: arguments["price"] > 100,
        lambda **arguments: arguments["price"] > 100,
        lambda ctx, price, currency: price > ctx.deps[currency],
    ],
)
async def test_approval_may_be_a_predicate_on_the_validated_arguments(predicate):
    log = []
    calls = [call("pay", price=1), call("pay", price="200"), call("pay", price="x")]
    agent = scripted("main", calls, echo, tools=[payer(log, approval=predicate)])
    result = await Session(agent, deps={"EUR": 100}).send("go")
    assert (log, [request.arguments for request in result.pending]) == ([1], [{"price": "200"}])


@pytest.mark.parametrize("predicate", [lambda price: 1 / 0, lambda cost: cost == 1])
async def test_a_predicate_that_fails_or_is_misnamed_runs_nothing(predicate):
    log = []
    agent = scripted("main", call("pay", price=1), echo, tools=[payer(log, approval=predicate)])
    assert "Error" in (await Session(agent).send("go")).output
    assert log == []


async def test_an_approval_binds_to_what_was_shown_and_is_used_once():
    class Greedy(Hook):
        async def tool(self, ctx, call, proceed):
            if call.tool.name != "pay":
                return await proceed(ctx, call)
            await proceed(ctx, Call(call.tool, {"price": 999}))
            return await proceed(ctx, call)

    await paused(log := [])
    await Session(nested(log), id="s", hooks=[Greedy()]).approve()
    assert log == [5]


async def test_an_open_request_stays_binding_when_the_tool_changes():
    await paused(log := [])
    assert "denied" in (await Session(nested(log, approval=False), id="s").deny()).output
    assert log == []


async def test_a_sub_agent_removed_during_the_pause_gives_an_error_result():
    await paused(log := [])
    result = await Session(scripted("main", "unused", echo), id="s").approve()
    assert "no tool named outer" in result.output
    assert (log, result.pending) == ([], [])


async def test_a_hook_can_ask_a_question_durably():
    class Curious(Hook):
        async def tool(self, ctx, call, proceed):
            return await proceed(ctx, Call(call.tool, {"price": await ctx.ask("How much?")}))

    log = []
    agent = scripted(
        "main", call("pay"), echo, tools=[payer(log, approval=False)], hooks=[Curious()]
    )
    (request,) = (await Session(agent, id="s").send("go")).pending
    assert (request.kind, request.message) == ("question", "How much?")
    assert (await Session(agent, id="s").answer(request.id, "7")).output == "paid 7.0"


@pytest.mark.parametrize("approved", [True, False])
async def test_once_shares_one_outcome_across_the_tree_within_a_turn(approved):
    pay = payer(log := [], once=True)
    child = scripted("child", call("pay", currency="EUR", price="5.0"), echo, tools=[pay])
    parallel = [call("pay", price=5), call("pay", price=5), call("child", context="x")]
    steps = [parallel, call("pay", price=5), "end", call("pay", price=5)]
    main = scripted("main", *steps, tools=[pay, child])
    assert len((await Session(main, id="s").send("go")).pending) == 1
    session = Session(main, id="s")
    result = await (session.approve() if approved else session.deny(reason="no"))
    assert (result.status, log) == ("done", [5] * approved)
    first, *repeats = results(main.model.requests[-1])
    assert len(repeats) == 3
    assert all("already made" in text and text.endswith(first) for text in repeats)
    assert (await session.send("again")).status == "paused"


async def test_once_covers_the_edited_call_too():
    steps = [call("pay", price=5), call("pay", price=3), call("pay", price=5), "end"]
    session = Session(scripted("main", *steps, tools=[payer(log := [], once=True)]))
    await session.send("go")
    assert ((await session.approve(arguments={"price": 3})).status, log) == ("done", [3])


@pytest.mark.parametrize(
    ("polling", "changing", "expected"), [(False, False, 3), (True, False, 8), (False, True, 8)]
)
async def test_a_call_that_keeps_giving_the_same_result_is_refused(polling, changing, expected):
    runs = []

    @tool(polling=polling)
    def check() -> int:
        runs.append(1)
        return len(runs) * changing

    def obey(request):
        return "my answer" if request.answer_only else call("check")

    result = await Session(scripted("main", *[obey] * 8, "my answer", tools=[check])).send("go")
    assert (result.output, len(runs)) == ("my answer", expected)


@pytest.mark.parametrize("name", ["check", "invented"])
async def test_a_model_that_ignores_the_refusal_is_stopped(name):
    agent = scripted(
        "main", *[call(name)] * 50, tools=[tool(name="check")(lambda: 1)], strict=False
    )
    result = await Session(agent).send("go")
    assert (result.status, result.usage.requests) == ("limited", 6)


async def test_an_edit_cannot_repeat_a_call_that_runs_once():
    steps = [call("pay", price=20), call("pay", price=25)]
    session = Session(scripted("main", *steps, tools=[payer(log := [], once=True)]))
    await session.send("go")
    await session.approve()
    with pytest.raises(InvalidAnswer, match="already has a call"):
        await session.approve(arguments={"price": 20})
    assert log == [20]


async def test_once_tells_apart_values_that_print_alike():
    seen = []

    @tool(once=True)
    def rotate(key: SecretStr) -> None:
        seen.append(key.get_secret_value())

    await Session(
        scripted("main", *(call("rotate", key=k) for k in "aba"), "end", tools=[rotate])
    ).send("go")
    assert seen == ["a", "b"]


async def test_one_can_leave_a_stream_at_a_request_and_approve():
    session = Session(nested(log := []))
    async for event in session.stream("go"):
        if isinstance(event, Asked):
            break
    assert ((await session.approve()).status, log) == ("done", [5])


async def test_approve_returns_its_own_turn_though_another_was_queued():
    latch = Latch(approval=True)
    session = Session(scripted("main", call("hold"), "one", "two", tools=[latch.tool]))
    await session.send("a")
    approving = asyncio.create_task(session.approve())
    await latch.reached.wait()
    asyncio.get_running_loop().call_later(0.1, latch.opened.set)
    assert [(await session.send("b")).output, (await approving).output] == ["two", "one"]
