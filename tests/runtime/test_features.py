"""The API on which features are written, and what readers of events are told."""

import time
from datetime import date

import pytest
from pydantic import BaseModel
from support.agents import echo, payer, scripted

from retinue import Callbacks, Context, Conversation, Hook, Session, Slot, tool
from retinue.events import CallStarted, ModelReplied, TextDelta
from retinue.testing import call
from retinue.tree import CallTree


class Visit(BaseModel):
    day: date


@pytest.mark.parametrize(
    ("scope", "seen"),
    [
        ("conversation", [None, None, "main", "main"]),
        ("turn", [None, "main", "child", None]),
        ("below", [None, None, None, None]),
    ],
)
async def test_who_sees_a_slot(scope, seen):
    slot, found = Slot("last", str, scope), []

    async def note(ctx: Context, n: int) -> None:
        found.append(slot.get(ctx))
        slot.set(ctx, ctx.agent.name)

    child = scripted("child", call("note", n=0), "done", tools=[note])
    steps = [call("note", n=1), call("child", context="go"), call("note", n=2), "one"]
    agent = scripted("main", *steps, call("note", n=3), "two", tools=[note, child])
    for prompt in ("first", "second"):
        await Session(agent, id="s").send(prompt)
    assert found == seen


async def test_a_hook_on_a_sub_agents_call_has_its_callers_conversation():
    slot, below, found = Slot("calls", int), Slot("tenant", object, "below"), []

    def before(ctx, call):
        below.set(ctx, below.get(ctx) or found)

    def after(ctx, call, outcome):
        found.append((ctx.agent.name, slot.keys(ctx), below.get(ctx) is found))
        slot.set(ctx, 1, call.tool.name)

    found.append("start")
    child = scripted("child", call("pay", price=1), "done", tools=[payer([])])
    steps = [call("child", context="a"), call("pay", price=2), "end"]
    hooks = [Callbacks(before_tool=before, after_tool=after)]
    agent = scripted("main", *steps, tools=[child, payer([], approval=False)], hooks=hooks)
    await Session(agent, id="s").send("go")
    await Session(agent, id="s").approve()
    assert found[1:] == [("child", [], True), ("main", [], True), ("main", ["child"], True)]


@pytest.mark.parametrize("is_async", [False, True])
async def test_a_slot_gives_back_its_type_and_refuses_another(is_async):
    visits = Slot("visits", list[Visit])

    def visit(ctx: Context, day: str) -> str:
        visits.set(ctx, [*(visits.get(ctx) or []), {"day": day}])
        Conversation(ctx).pin("visits", "Visits", day)
        return repr(visits.get(ctx)[0].day)

    async def visit_async(ctx: Context, day: str) -> str:
        return visit(ctx, day)

    own = tool(name="visit")(visit_async if is_async else visit)
    steps = [call("visit", day="2020-01-02"), echo, call("visit", day="soon"), echo]
    session = Session(scripted("main", *steps, tools=[own]))
    assert (await session.send("go")).output == "datetime.date(2020, 1, 2)"
    assert "does not fit the slot visits" in (await session.send("again")).output


async def test_sync_tools_may_set_slots_side_by_side():
    slot = Slot("n", int)

    def count(ctx: Context, name: str) -> None:
        for n in range(100):
            slot.set(ctx, n, name)
            time.sleep(0)

    session = Session(
        scripted("main", [call("count", name=n) for n in "abcd"], "end", tools=[count])
    )
    events = [event async for event in session.stream("go")]
    stored = [event.seq for event in events if event.seq]
    assert stored == [event.seq for event in await session.events()] == sorted(set(stored))
    assert len(stored) > 400


async def test_a_turn_hook_can_send_an_answer_back():
    class Shorter(Hook):
        async def turn(self, ctx, prompt, proceed):
            while len((outcome := await proceed(ctx, prompt)).text) > 5:
                Conversation(ctx).tell("Shorter, please.")
            return outcome

    agent = scripted("main", "A long answer", "Short", hooks=[Shorter()])
    assert (await Session(agent).send("go")).output == "Short"
    assert agent.model.requests[-1].messages[-1].text == "Shorter, please."


async def test_a_reply_names_its_calls_and_shares_an_id_with_its_deltas():
    look = tool(name="look", read_only=True)(lambda n: n)
    steps = [["Looking.", call("look", n=1), call("look", n=2)], "Found."]
    events = [event async for event in Session(scripted("main", *steps, tools=[look])).stream("go")]
    replies = [event for event in events if isinstance(event, ModelReplied)]
    texts = {}
    for delta in (event for event in events if isinstance(event, TextDelta)):
        texts[delta.message_id] = texts.get(delta.message_id, "") + delta.text
    assert [texts[reply.message_id] for reply in replies] == ["Looking.", "Found."]
    started = tuple(event.path for event in events if isinstance(event, CallStarted))
    assert replies[0].paths == started == ("turn.1/look.1", "turn.1/look.2")


async def test_a_tree_can_be_built_from_any_event_on():
    child = scripted("child", call("pay", price=1), "done", tools=[payer([])])
    session = Session(scripted("main", call("child", context="a"), "soon", "end", tools=[child]))
    await session.send("go")
    await session.send("any news?")
    await session.approve()
    events = await session.events()
    assert CallTree(events).nodes["turn.1/child.1/pay.1"].outcome.text == "paid 1.0"
    for start in range(len(events)):
        tree = CallTree(events[start:])
        assert {node.status for node in tree.nodes.values()} == {"done"}, start
        assert tree.nodes["turn.1"].outcome.text == "end"


async def test_a_tool_cannot_part_its_call_from_its_result():
    async def meddle(ctx: Context) -> None:
        Conversation(ctx).tell("Hello")

    session = Session(scripted("main", call("meddle"), echo, tools=[meddle]))
    assert "cannot change while its calls run" in (await session.send("go")).output


@pytest.mark.parametrize(
    ("kind", "value"),
    [
        (float, float("inf")),
        (list[float], [1.0, float("nan")]),
        (int, "3"),
        (float | None, float("inf")),
    ],
)
async def test_a_slot_refuses_what_would_not_read_back(kind, value):
    slot, found = Slot("value", kind), []

    async def put(ctx: Context) -> None:
        with pytest.raises(TypeError, match="does not fit the slot value"):
            slot.set(ctx, value)
        found.append(slot.keys(ctx))

    await Session(scripted("main", call("put"), "done", tools=[put])).send("go")
    assert found == [[]]
