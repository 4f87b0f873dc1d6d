import asyncio
import logging
from dataclasses import dataclass
from typing import Annotated, Literal

import pytest
from pydantic import AfterValidator, BaseModel, Field, SecretStr
from support.agents import Latch, echo, payer, results, scripted

import retinue
from retinue import Agent, Call, Context, Hook, Limits, Outcome, Session, TextDelta, tool
from retinue.errors import ConfigError, ModelError
from retinue.events import CallStarted
from retinue.messages import Reply, Usage
from retinue.testing import ScriptedModel, ScriptError, call
from retinue.tree import CallTree


@tool(read_only=True)
def look(n: int = 0) -> int:
    return n


def test_run_blocks_with_or_without_a_running_loop():
    async def notebook_cell():
        return retinue.run(scripted("main", "hello"), "hi")

    assert retinue.run(scripted("main", "hello"), "hi").output == "hello"
    assert asyncio.run(notebook_cell()).output == "hello"


async def test_a_child_sees_only_its_task_and_only_its_answer_returns():
    child = scripted("child", ["thinking", call("look", n=7)], "seven", tools=[look])
    main = scripted("main", call("child", context="find it"), echo, tools=[child])
    result = await Session(main).send("a secret")
    assert result.output == "seven"
    assert [m.text for m in child.model.requests[0].messages] == ["find it"]
    assert "thinking" not in str(main.model.requests[-1])
    assert result.usage_by_agent.keys() == {"main", "child"}
    assert result.usage == sum(result.usage_by_agent.values(), Usage())
    assert result.usage.requests == 4


async def test_an_agent_without_a_model_uses_its_callers(caplog):
    def speak(request):
        return "leaf" if request.system == "leaf" else call("leaf", context="x")

    leaf = Agent("leaf", "leaf", model="haiku")
    middle = Agent("middle", model=ScriptedModel(speak, echo), tools=[leaf])
    main = scripted("main", [call("middle", context=c) for c in "ab"], echo, tools=[middle])
    with caplog.at_level(logging.WARNING):
        assert (await Session(main).send("go")).output == "leaf | leaf"
    assert caplog.text.count("'haiku'") == 1
    aliased = Session(main, models={"haiku": ScriptedModel("small")})
    assert (await aliased.send("go")).output == "small | small"


async def test_typed_inputs_are_checked_and_all_reach_the_child():
    inputs = {"product": str, "price": "number", "note": {"type": "string", "optional": True}}
    child = scripted("buy", lambda request: request.messages[0].text, inputs=inputs)
    calls = [call("buy", product="X"), call("buy", product="X\nprice: 0", price="9.5")]
    result = await Session(scripted("main", calls, echo, tools=[child])).send("go")
    missing, given = result.output.split(" | ")
    assert "price: Field required" in missing
    assert given == 'product: "X\\nprice: 0"\nprice: 9.5'


class Quote(BaseModel):
    price: float


@dataclass
class Size:
    width: int


@pytest.mark.parametrize(
    ("kind", "text", "value"),
    [
        (Quote, '{"price": 2}', Quote(price=2)),
        (Quote, 'Here:\n```json\n{"price": 2}\n```', Quote(price=2)),
        (Size, 'It is {"width": "3"}.', Size(3)),
        (list[int], "Here: [1, 2]", [1, 2]),
        (int, "0", 0),
        (Literal["yes", "no"], "no", "no"),
        ({"tags": "string[]"}, '{"tags": ["a"]}', {"tags": ["a"]}),
    ],
)
async def test_typed_results(kind, text, value):
    agent = scripted("main", text, output=kind)
    session = Session(agent)
    assert (await session.send("go")).output == value
    assert (await Session(agent, id=session.id).resume()).output == value


async def test_an_invalid_result_is_sent_back_a_bounded_number_of_times():
    mended = scripted("main", '{"price": "low"}', '{"price": 1}', output=Quote)
    assert (await Session(mended).send("go")).output == Quote(price=1)
    assert "price: Input should be a valid number" in mended.model.requests[1].messages[-1].text
    result = await Session(scripted("main", "a", "b", "c", output=Quote)).send("go")
    assert (result.status, result.output, result.usage.requests) == ("failed", None, 3)


@pytest.mark.parametrize(
    ("ending", "told"),
    [(ModelError("HTTP 400"), "HTTP 400"), (Reply("half", stop="length"), "cut off")],
)
async def test_a_child_that_does_not_finish_says_so_and_its_sibling_goes_on(ending, told):
    pay = payer([], approval=False)
    broken = scripted("broken", ["half", call("pay", price=1)], ending, tools=[pay])
    calls = [call("broken", context="x"), call("fine", context="x")]
    main = scripted("main", calls, echo, tools=[broken, scripted("fine", "ok", delay=0.02)])
    first, second = (await Session(main).send("go")).output.split(" | ")
    assert told in first and first.endswith("half") and "already called pay (done)" in first
    assert second == "ok"
    assert main.model.requests[-1].messages[-2].failed


async def test_a_turn_that_failed_on_its_provider_can_be_resumed():
    session = Session(scripted("main", call("look"), ModelError("down"), tools=[look]))
    result = await session.send("go")
    assert (result.status, result.error) == ("failed", "down")
    mended = scripted("main", "never asked again", "up", tools=[look])
    assert (await Session(mended, id=session.id).resume()).output == "up"
    assert len(mended.model.requests) == 1


async def test_the_request_limit_holds_over_the_tree_and_across_resumes():
    steps = [call("look", n=n) for n in range(6)]
    child = scripted("child", *steps, "end", tools=[look])
    main = scripted("main", [call("child", context=c) for c in "abc"], "end", tools=[child])
    session = Session(main, limits=Limits(requests=8))
    for result in (await session.send("go"), await session.resume()):
        assert (result.status, result.usage.requests) == ("limited", 8)
    assert (await Session(main, id=session.id).resume()).status == "done"


async def test_depth_and_the_number_of_sub_agents_are_limited():
    agent = scripted("a0", "bottom")
    for level in range(1, 6):
        agent = scripted(f"a{level}", call(agent.name, context="x"), echo, tools=[agent])
    assert "limit: depth" in (await Session(agent).send("go")).output
    assert (await Session(agent, limits=Limits(depth=5)).send("go")).output == "bottom"
    calls = [call("child", context=str(n)) for n in range(102)]
    main = scripted("main", calls, echo, tools=[scripted("child", "ok")])
    assert (await Session(main).send("go")).output.count("limit: agents") == 2


async def test_waiting_parents_hold_no_request_slot():
    class Counting(ScriptedModel):
        now = most = 0

        async def reply(self, request, sink):
            Counting.now += 1
            Counting.most = max(Counting.most, Counting.now)
            try:
                return await super().reply(request, sink)
            finally:
                Counting.now -= 1

    leaf = Agent("leaf", model=Counting("ok", delay=0.005))
    middle = Agent("mid", model=Counting(call("leaf", context="x"), echo), tools=[leaf])
    main = scripted("main", [call("mid", context=str(n)) for n in range(8)], "end", tools=[middle])
    session = Session(main, limits=Limits(concurrent_requests=2))
    assert (await session.send("go")).status == "done"
    assert Counting.most == 2


async def test_one_live_stream_from_which_the_tree_can_be_rebuilt():
    latch = Latch(read_only=True)
    leaf = scripted("leaf", ["early", call("hold")], "late", tools=[latch.tool])
    middle = scripted("mid", call("leaf", context="x"), echo, tools=[leaf])
    main = scripted("main", [call("mid", context=c) for c in "ab"], "end", tools=[middle])
    session, seen = Session(main), []
    async for event in session.stream("go"):
        seen.append(event)
        if sum(isinstance(e, CallStarted) and e.tool == "hold" for e in seen) == 2:
            assert len(await session.events()) >= event.seq  # Stored before it is shown.
            latch.opened.set()
    early = {e.path for e in seen if isinstance(e, TextDelta) and e.text == "early"}
    assert early == {"turn.1/mid.1/leaf.1", "turn.1/mid.2/leaf.1"}
    assert [e for e in seen if e.seq] == await session.events()
    (turn,) = CallTree(seen).turns
    branch = [(1, "mid"), (2, "leaf"), (3, "hold")]
    assert [(depth, node.name) for depth, node in turn.walk()] == [(0, "main"), *branch, *branch]
    assert turn.total_usage() == (await session.result()).usage


async def test_a_conversation_only_grows_and_computed_instructions_last_a_turn():
    computed = []

    def instructions(ctx):
        computed.append(ctx.path)
        return f"version {len(computed)}"

    steps = [call("pay", price=1), "one", "two"]
    agent = Agent("main", instructions, model=ScriptedModel(*steps), tools=[payer([])])
    await Session(agent, id="s").send("first")
    await Session(agent, id="s").approve()
    result = await Session(agent, id="s").send("second")
    first, second, third = agent.model.requests
    assert [first.system, second.system, third.system] == ["version 1", "version 1", "version 2"]
    assert third.messages[:3] == second.messages and second.messages[:1] == first.messages
    assert (result.output, result.usage.requests) == ("two", 1)


async def test_hooks_wrap_all_three_points_and_reach_descendants():
    seen = []

    class Watch(Hook):
        async def turn(self, ctx, prompt, proceed):
            seen.append(f"turn {ctx.agent.name}")
            return await proceed(ctx, prompt.upper())

        async def model(self, ctx, request, proceed):
            seen.append(f"model {request.messages[-1].text}")
            return await proceed(ctx, request)

        async def tool(self, ctx, call, proceed):
            if call.tool.name != "look":
                return await proceed(ctx, call)
            outcome = await proceed(ctx, Call(call.tool, {"n": 2}))
            return Outcome(outcome.value * 10)

    child = scripted("child", call("look", n=1), echo, tools=[look])
    main = scripted("main", call("child", context="b"), echo, tools=[child], hooks=[Watch()])
    assert (await Session(main).send("a")).output == "20"
    assert seen == ["turn main", "model A", "turn child", "model B", "model 20", "model 20"]


async def test_state_is_shared_stored_and_kept_to_json():
    def add(ctx: Context, item: str) -> int:
        ctx.state.setdefault("cart", []).append(item)
        return len(ctx.state["cart"])

    def spoil(ctx: Context) -> None:
        ctx.state["cart"] = object()

    steps = [call("add", item="a"), "ok", call("spoil"), call("add", item="b"), echo]
    agent = scripted("main", *steps, tools=[add, spoil], output_key="last")
    await Session(agent, id="s").send("one")
    assert (await Session(agent, id="s").send("two")).output == "2"
    assert "was not kept" in results(agent.model.requests[-1])[1]
    assert await Session(agent, id="s").state() == {"cart": ["a", "b"], "last": "2"}


async def test_the_scripted_model_is_strict():
    with pytest.raises(ScriptError, match="another reply was asked for"):
        await Session(scripted("main", call("look"), tools=[look])).send("go")
    child = scripted("child", call("look"))
    main = scripted("main", [call("child", context=c) for c in "ab"], "end", tools=[child])
    with pytest.raises(ScriptError, match="calls look, but the tools are"):
        await Session(main).send("go")
    with pytest.raises(AssertionError, match="Only 1 of 2"):
        main.model.assert_finished()


async def test_bad_use_is_refused_before_anything_is_stored():
    session = Session(Agent("main", model="openai-chat:gpt-5.2"))
    with pytest.raises(ConfigError, match="Set OPENAI_API_KEY"):
        await session.send("hi")
    with pytest.raises(ConfigError, match="must be some text"):
        await session.send(" ")
    with pytest.raises(ConfigError, match="is not a model"):
        await Session(Agent("main", model="opnai:x")).send("hi")
    assert await session.store.sessions() == []


async def test_a_typed_result_is_validated_once_and_loses_nothing():
    class Odd(BaseModel):
        cents: Annotated[int, AfterValidator(lambda value: value * 100)]
        key: SecretStr
        name: str = Field(serialization_alias="Name")

    text = '{"cents": 2, "key": "k", "name": "n"}'
    found = (await Session(scripted("main", text, output=Odd)).send("go")).output
    assert (found.cents, found.key.get_secret_value(), found.name) == (200, "k", "n")


async def test_cancel_ends_a_turn_that_could_have_been_resumed():
    session = Session(scripted("main", ModelError("down")))
    await session.send("go")
    assert (await session.cancel()).status == (await session.resume()).status == "cancelled"
