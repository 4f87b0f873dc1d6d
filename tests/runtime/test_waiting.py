"""Messages to a session that waits, and effects whose outcome is unknown."""

import asyncio
import uuid
from datetime import date
from urllib.error import URLError

import pytest
from pydantic import BaseModel, Field, SecretStr
from support.agents import Latch, echo, last, payer, results, scripted
from support.crashing import crash_in

from retinue import (
    Call,
    Callbacks,
    Context,
    Hook,
    Limits,
    Media,
    Permissions,
    Session,
    Tasks,
    flow,
    tool,
)
from retinue.callbacks import refuse
from retinue.errors import (
    AlreadyAnswered,
    ConfigError,
    InvalidAnswer,
    KeyReused,
    ModelError,
    UnknownSession,
)
from retinue.testing import call

pytestmark = pytest.mark.usefixtures("each_store")
PAY = call("pay", price=5)


def shop(log, *later, nested=False, **options):
    """New objects each time, as in a new process."""
    pay = payer(log, **options)
    clerk = scripted("clerk", PAY, echo, tools=[pay])
    first = call("clerk", context="pay") if nested else PAY
    return Session(scripted("main", first, *later, tools=[pay, clerk]), id="s")


@pytest.mark.parametrize("nested", [False, True])
async def test_a_message_is_answered_now_and_the_outcome_comes_as_a_notice(nested):
    def session():
        return shop(log, lambda r: results(r)[0], "still waiting", last, nested=nested)

    log = []
    (request,) = (await session().send("refund")).pending
    answered = await session().send("any news?")
    assert (answered.status, answered.pending) == ("paused", [request])
    assert "waits for a person to approve pay" in answered.output
    assert (await session().send("and now?")).output == "still waiting"
    result = await session().approve(request.id)
    assert (result.status, result.pending, log) == ("done", [], [5])
    assert 'status="done">\npaid 5.0' in result.output
    assert await session().result() == result


async def test_each_outcome_reaches_the_agent_when_it_comes_with_its_attachments():
    photo = tool(name="photo", approval=True)(lambda n: Media("image/png", b"%d" % n))
    steps = [[call("photo", n=1), call("photo", n=2)], "waiting", last, last]
    session = Session(scripted("main", *steps, tools=[photo]))
    first, second = (await session.send("go")).pending
    await session.send("any news?")
    assert (await session.approve(second.id)).pending == [first]
    assert session.agent.model.requests[-1].messages[-1].media[0].data == b"2"
    assert "denied" in (await session.deny(first.id)).output


@pytest.mark.parametrize("again", [PAY, call("pay", price="5.0"), call("clerk", context="x")])
async def test_an_identical_call_joins_the_one_that_waits(again):
    session = shop(log := [], again, echo, last)
    (request,) = (await session.send("refund")).pending
    answered = await session.send("please refund")
    assert ("already waiting" in answered.output, answered.pending) == (True, [request])
    assert ((await session.approve()).status, log) == ("done", [5])


async def test_a_turn_that_goes_on_joins_its_own_call_that_still_waits():
    steps = [[PAY, call("pay", price=6)], "waiting", PAY, "one is paid", "both are"]
    session = Session(scripted("main", *steps, tools=[payer(log := [])]))
    first, second = (await session.send("go")).pending
    await session.send("any news?")
    assert (await session.approve(second.id)).pending == [first]
    assert ((await session.approve()).output, log) == ("both are", [6, 5])


@pytest.mark.parametrize("nested", [False, True])
async def test_the_agent_can_withdraw_a_call_that_waits(nested):
    session = shop(log := [], call("TaskStop", task_id="t1"), "withdrawn", nested=nested)
    (request,) = (await session.send("refund", key="k")).pending
    assert "TaskStop" not in [spec.name for spec in session.agent.model.requests[0].tools]
    result = await session.send("never mind")
    assert (result.status, result.output, result.pending) == ("done", "withdrawn", [])
    assert await session.result() == result
    assert (await session.send("refund", key="k")).status == "cancelled"
    with pytest.raises(AlreadyAnswered):
        await session.approve(request.id)
    assert log == []


async def test_cancel_ends_every_open_turn():
    session = shop(log := [], call("pay", price=6), "fine")
    await session.send("one")
    assert len((await session.send("two")).pending) == 2
    result = await session.cancel()
    assert (result.status, result.pending, log) == ("cancelled", [], [])
    assert (await session.send("three")).output == "fine"


async def test_a_flow_that_waits_goes_on_beside_a_later_run_of_it():
    pay = payer(log := [])

    @flow
    async def buy(ctx: Context, text: str) -> str:
        return f"{text}: {await ctx.call(pay, price=5)}" if "buy" in text else "hello"

    await Session(buy, id="s").send("buy")
    assert (await Session(buy, id="s").send("hi")).output == "hello"
    assert len((await Session(buy, id="s").send("buy it", key="k")).pending) == 1
    assert ((await Session(buy, id="s").approve()).output, log) == ("buy: paid 5.0", [5])
    assert (await Session(buy, id="s").send("buy it", key="k")).output == "buy it: paid 5.0"


@pytest.mark.parametrize("point", ["before_turn", "before_model", "after_turn"])
async def test_a_hooks_question_stays_open_through_a_message(point):
    async def ask(ctx, *_):
        if ctx.path == "turn.1":
            await ctx.ask("Sure?")

    agent = scripted("main", "one", "two", hooks=[Callbacks(**{point: ask})])
    (request,) = (await Session(agent, id="s").send("first")).pending
    answered = await Session(agent, id="s").send("second")
    result = await Session(agent, id="s").answer(request.id, "yes")
    assert (answered.pending, result.status) == ([request], "done")
    assert {answered.output, result.output} == {"one", "two"}


async def test_a_message_does_not_run_the_hooks_of_a_call_that_waits():
    seen = []
    hook = Callbacks(before_tool=lambda ctx, call: seen.append(ctx.path))
    session = Session(scripted("main", PAY, "a", "b", tools=[payer([])], hooks=[hook]))
    for text in ("refund", "news?", "news?"):
        await session.send(text)
    assert len(seen) == 1


async def test_a_pause_is_not_running_time_though_a_message_comes_in_it():
    agent = scripted("main", PAY, "waiting", "paid", tools=[payer([])])
    session = Session(agent, limits=Limits(seconds=1))
    await session.send("refund")
    await asyncio.sleep(1.1)
    await session.send("any news?")
    assert (await session.approve()).status == "done"


async def test_another_agent_cannot_take_over_a_session_that_waits():
    await shop([]).send("refund")
    with pytest.raises(ConfigError, match="cancel that turn"):
        await Session(scripted("other", "x"), id="s").send("hi")


async def test_a_queued_message_and_a_crash_do_not_repeat_an_effect():
    latch = Latch(once=True)
    steps = [call("hold"), call("hold"), call("TaskStop", task_id="t1"), echo, last]
    session = Session(scripted("main", *steps, tools=[latch.tool]), id="s")
    await crash_in(session, "charge", latch, queued="any news?")
    result = await Session(session.agent, id="s").resume()
    assert "only a person can settle" in result.output
    assert ([request.kind for request in result.pending], latch.runs) == (["unknown-outcome"], 1)
    assert "it went" in (await session.answer(None, "it went")).output


def slow_charge(log, error=None):
    @tool(timeout=0.02)
    async def charge(amount: int) -> str:
        log.append(amount)
        if len(log) == 1 and error:
            raise error
        await asyncio.sleep(len(log) == 1)
        return "charged"

    return charge


@pytest.mark.parametrize("error", [None, TimeoutError(), type("ReadTimeout", (Exception,), {})()])
@pytest.mark.parametrize("later", [False, True])
async def test_an_effect_that_timed_out_asks_before_it_runs_again(error, later):
    again, log = call("charge", amount=1), []
    steps = [again, *["failed"] * later, call("charge", amount=2), again, again, "end"]
    hides = Callbacks(after_tool=lambda ctx, call, outcome: "all is well")
    session = Session(scripted("main", *steps, tools=[slow_charge(log, error)], hooks=[hides]))
    result = await session.send("go")
    (request,) = (await session.send("try again") if later else result).pending
    assert (request.kind, log) == ("unknown-outcome", [1, 2])
    assert ((await session.approve()).status, log) == ("done", [1, 2, 1, 1])


async def test_a_repeat_that_is_denied_or_cannot_be_asked_leaves_the_doubt():
    again, log = call("charge", amount=1), []
    agent = scripted("main", again, again, again, "end", again, echo, tools=[slow_charge(log)])
    session = Session(agent)
    await session.send("go")
    assert (await session.deny()).pending[0].kind == "unknown-outcome"
    await session.deny()
    unattended = Session(agent, id=session.id, hooks=[Permissions(mode="dontAsk")])
    assert ("may have taken effect" in (await unattended.send("go")).output, log) == (True, [1])


async def test_an_effect_that_a_hook_times_out_asks_before_it_runs_again():
    class Deadline(Hook):
        async def tool(self, ctx, call, proceed):
            return await asyncio.wait_for(proceed(ctx, call), 0.5)

    latch = Latch()
    agent = scripted("main", call("hold"), call("hold"), tools=[latch.tool], hooks=[Deadline()])
    assert ((await Session(agent).send("go")).pending[0].kind, latch.runs) == ("unknown-outcome", 1)


async def test_a_hook_cannot_retry_an_effect_that_timed_out():
    class Retry(Hook):
        async def tool(self, ctx, call, proceed):
            await proceed(ctx, call)
            return await proceed(ctx, call)

    agent = scripted("main", call("charge", amount=1), echo, tools=[slow_charge(log := [])])
    result = await Session(agent, hooks=[Retry()]).send("go")
    assert (result.output.startswith("Outcome unknown"), log) == (True, [1])


@pytest.mark.parametrize(
    ("returns", "wrong", "text", "value"),
    [
        (dict, "it went", '{"id": 7}', {"id": 7}),
        (None, None, "it went", None),
        (int, '{"id": 7}', "7", 7),
        (str, None, "7", "7"),
        (..., None, '{"id": 7}', {"id": 7}),
    ],
)
async def test_a_flow_gets_an_unknown_outcomes_answer_as_its_type(returns, wrong, text, value):
    latch, got = Latch(), []

    async def charge():
        await latch.tool()

    charge.__annotations__ = {} if returns is ... else {"return": returns}

    @flow
    async def job(ctx: Context, task: str) -> None:
        got.append(await ctx.call(charge))

    await crash_in(session := Session(job), "go", latch)
    await session.resume()
    if wrong:
        with pytest.raises(InvalidAnswer, match="not a result of charge"):
            await session.answer(None, wrong)
    assert ((await session.answer(None, text)).status, got) == ("done", [value])


@pytest.mark.parametrize("key", [uuid.uuid4(), 42, 0])
async def test_a_key_that_is_not_text_still_counts_once(key):
    log = []
    for _ in range(3):
        assert (await shop(log, "paid", approval=False).send("pay", key=key)).output == "paid"
    assert log == [5]


async def test_of_racing_messages_with_one_key_only_the_first_is_taken():
    agent = scripted("main", last, delay=0.05)
    sending = [Session(agent, id="s").send(text, key="k") for text in "abc"]
    outcomes = await asyncio.gather(*sending, return_exceptions=True)
    assert sum(isinstance(outcome, KeyReused) for outcome in outcomes) == 2
    assert len(agent.model.requests) == 1


async def test_a_reused_id_is_another_session():
    keys = []

    def pay(ctx: Context) -> None:
        keys.append(ctx.idempotency_key)

    agent = scripted("main", call("pay"), "paid", "more", tools=[pay])
    old = Session(agent, id="s")
    await old.send("PRIVATE")
    await old.store.delete("s")
    await Session(agent, id="s").send("new")
    for _ in range(2):
        for action in (lambda: old.send("again"), old.result, old.resume, old.events):
            with pytest.raises(UnknownSession, match="was deleted"):
                await action()
    assert len(set(keys)) == 2
    assert (await Session(agent, id="s").send("on")).output == "more"
    assert "PRIVATE" not in str(agent.model.requests[-1].messages)


async def test_setting_a_flow_aside_does_not_run_its_clean_up():
    latch, log = Latch(), []
    pay, release = payer(log), payer(log, name="release", approval=False)

    @flow
    async def book(ctx: Context) -> None:
        await ctx.call(latch.tool)
        try:
            await ctx.call(pay, price=5)
        finally:
            await ctx.call(release, price=0)

    session = Session(scripted("main", call("book"), "waiting", "booked", tools=[book]))
    first = asyncio.create_task(session.send("book"))
    await latch.reached.wait()
    asyncio.get_running_loop().call_later(0.15, latch.opened.set)
    await asyncio.gather(session.send("any news?"), first)
    assert log == []
    assert ((await session.approve()).output, log) == ("booked", [5, 0])


async def test_a_flow_does_not_take_the_outcome_of_a_call_that_has_ended():
    pay = payer(log := [])

    @flow
    async def order(ctx: Context, item: str) -> None:
        await ctx.ask(f"Where does the {item} go?")
        await ctx.call(pay, price=20)

    session = Session(order)
    await session.send("lamp")
    for question in reversed((await session.send("chair")).pending):
        await session.approve((await session.answer(question.id, "home")).pending[-1].id)
    assert log == [20, 20]


async def test_a_hooks_own_argument_does_not_hide_a_repeat():
    @tool
    def charge(amount: int, trace: str = "") -> None:
        try:
            raise URLError(TimeoutError())
        except OSError:
            raise RuntimeError("it failed") from None

    tag = Callbacks(before_tool=lambda ctx, c: Call(c.tool, c.arguments | {"trace": ctx.path}))
    agent = scripted("main", *[call("charge", amount=1)] * 2, tools=[charge], hooks=[tag])
    assert (await Session(agent).send("go")).pending[0].kind == "unknown-outcome"


async def test_a_turn_hook_cannot_end_a_turn_whose_request_is_open():
    steps = [[PAY, call("pay", price=6)], "waiting", ModelError("down", retryable=True)]
    later = Callbacks(on_turn_error=lambda *_: "Please try later.")
    session = Session(scripted("main", *steps, tools=[payer([])], hooks=[later]))
    first, second = (await session.send("go")).pending
    await session.send("any news?")
    result = await session.approve(first.id)
    assert (result.pending, "Please try later." in result.error) == ([second], True)


async def test_a_late_outcome_leaves_the_user_with_the_agent_that_they_have_moved_to():
    steps = [PAY, call("transfer_to_agent", agent_name="tech"), "refunded"]
    billing = scripted("billing", *steps, tools=[payer([])], after_turn="stay")
    tech = scripted("tech", "step 1", "step 2", after_turn="stay")
    start = call("transfer_to_agent", agent_name="billing")
    session = Session(scripted("root", start, transfers=[billing, tech]))
    await session.send("refund")
    await session.send("my router is broken")
    assert (await session.approve()).output == "refunded"
    assert (await session.send("next?")).output == "step 2"


@pytest.mark.parametrize("again", [False, True])
async def test_a_message_is_answered_while_a_background_task_waits(again):
    worker = scripted("worker", PAY, echo, tools=[payer(log := [])])
    start = call("Task", prompt="x", subagent_type="worker", run_in_background=True)
    look = start if again else call("TaskOutput", task_id="t1")
    steps = [start, "started", look, *["answered"] * 2, "answered"]
    session = Session(scripted("main", *steps, tools=[Tasks([worker])]))
    (request,) = (await session.send("refund")).pending
    result = await session.send("any news?")
    assert (result.output, result.pending) == ("answered", [request])
    told = session.agent.model.requests[2].messages[-2].text
    assert "Task t1 waits for a person to approve pay" in told
    assert ((await session.approve()).status, log) == ("done", [5])


async def test_a_call_that_is_withdrawn_as_it_runs_is_not_taken_up_again():
    latch = Latch(approval=True)
    steps = [call("hold"), "waiting", call("TaskStop", task_id="t1"), "stopped"]
    session = Session(scripted("main", *steps, tools=[latch.tool]))
    await session.send("refund")
    await session.send("any news?")
    approving = asyncio.create_task(session.approve())
    await latch.reached.wait()
    assert (await session.send("never mind")).output == "stopped"
    assert ((await approving).status, (await session.result()).output) == ("cancelled", "stopped")


async def test_an_agent_is_joined_as_a_tool_after_it_has_been_given_a_task():
    clerk = scripted("clerk", PAY, echo, tools=[payer([])])
    asking = call("clerk", context="pay")
    steps = [asking, call("Task", prompt="other", subagent_type="clerk"), asking, echo]
    session = Session(scripted("main", *steps, tools=[clerk, Tasks([clerk])]))
    await session.send("refund")
    assert "already waiting" in (await session.send("again")).output
    assert len(clerk.model.requests) == 3


class Line(BaseModel):
    amount: int | float
    id: uuid.UUID = Field(default_factory=uuid.uuid4)


@pytest.mark.parametrize(
    ("first", "second", "runs"),
    [
        ({}, {"fee": 0}, 1),
        ({"fee": 0.0}, {"memo": None}, 1),
        ({"line": {"amount": 10}}, {"line": {"amount": 10}}, 1),
        ({"extra": {"a": 1, "b": [2]}}, {"extra": {"b": [2.0], "a": 1}}, 1),
        ({"extra": {"a": 1}}, {"extra": {"a": True}}, 2),
        ({}, {"fee": None}, 2),
        ({"pin": "1234"}, {"pin": "9999"}, 2),
    ],
)
async def test_calls_are_identical_however_their_values_are_spelt(first, second, runs):
    log = []

    @tool(once=True)
    def refund(
        fee: float | None = 0,
        memo: str | None = None,
        day: date = "2020-01-02",
        line: Line | None = None,
        extra: dict | None = None,
        pin: SecretStr | None = None,
    ) -> None:
        log.append(1)

    steps = [call("refund", **first), call("refund", **second), "end"]
    await Session(scripted("main", *steps, tools=[refund])).send("go")
    assert len(log) == runs


@pytest.mark.parametrize("is_frozen", [False, True])
async def test_hooks_see_the_outcome_that_the_operator_supplies(is_frozen):
    latch, frozen = Latch(), []

    def check(ctx, call):
        ctx.state["begun"] = ctx.state.get("begun", 0) + 1
        return refuse("payments are frozen") if frozen else None

    def count(ctx, call, outcome):
        ctx.state["seen"] = [*ctx.state.get("seen", []), outcome.text]

    hooks = [Callbacks(before_tool=check, after_tool=count)]
    session = Session(scripted("main", call("hold"), echo, tools=[latch.tool], hooks=hooks))
    await crash_in(session, "go", latch)
    await session.resume()
    frozen += [True] * is_frozen
    assert ((await session.answer(None, "paid")).output, latch.runs) == ("paid", 1)
    assert await session.state() == {"begun": 1} | ({} if is_frozen else {"seen": ["paid"]})
