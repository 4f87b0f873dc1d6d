import asyncio
from datetime import timedelta

import pytest
from support.agents import Latch, echo, payer, results, scripted

from retinue import Session, Store
from retinue.errors import (
    ConfigError,
    UnknownSession,
)
from retinue.events import CallStarted
from retinue.testing import call

pytestmark = pytest.mark.usefixtures("each_store")


async def held(*later, **options):
    """A session in the middle of a sub-agent's effect."""
    latch = Latch()
    child = scripted("child", ["so far", call("hold")], echo, tools=[latch.tool])
    agent = scripted("main", call("child", context="x"), *later, tools=[child])
    session = Session(agent, **options)
    running = asyncio.create_task(session.send("go"))
    await latch.reached.wait()
    return session, latch, running


async def test_cancel_reaches_every_call_and_the_conversation_goes_on():
    session, _, running = await held("next")
    assert (await Session(session.agent, id=session.id).cancel()).status == "cancelled"
    assert (await running).status == (await session.resume()).status == "cancelled"
    assert (await session.send("again")).output == "next"
    (told,) = results(session.agent.model.requests[-1])
    assert "cancelled" in told and "hold (outcome unknown)" in told and "so far" in told


async def test_a_tool_that_swallows_cancellation_starts_nothing_more():
    reached, log = asyncio.Event(), []

    async def stubborn() -> None:
        reached.set()
        try:
            await asyncio.sleep(30)
        except asyncio.CancelledError:
            return

    steps = [call("stubborn"), call("pay", price=1)]
    session = Session(scripted("main", *steps, tools=[stubborn, payer(log, approval=False)]))
    running = asyncio.create_task(session.send("go"))
    await reached.wait()
    await session.cancel()
    assert ((await running).status, log, len(session.agent.model.requests)) == ("cancelled", [], 1)


async def test_messages_queue_behind_a_running_turn():
    session, latch, running = await held("one", "two", "three")
    second = asyncio.create_task(Session(session.agent, id=session.id).send("b"))
    third = asyncio.create_task(session.send("c"))
    await asyncio.sleep(0.1)
    latch.opened.set()
    assert [r.output for r in await asyncio.gather(running, second, third)] == [
        "one",
        "two",
        "three",
    ]


async def test_cancel_drops_queued_messages():
    session, _, running = await held()
    queued = asyncio.create_task(session.send("b"))
    await asyncio.sleep(0.01)
    await session.cancel()
    assert {r.status for r in await asyncio.gather(running, queued)} == {"cancelled"}


async def test_suspend_lets_the_effect_finish_and_starts_nothing():
    session, latch, running = await held(echo)
    suspending = asyncio.create_task(session.suspend())
    await asyncio.sleep(0.05)
    assert not suspending.done()
    latch.opened.set()
    assert (await suspending).status == (await running).status == "paused"
    assert (await session.result()).usage.requests == 2
    assert (await session.store.info(session.id)).status == "interrupted"
    assert ((await session.resume()).output, latch.runs) == ("held", 1)


async def test_cancelling_the_callers_task_suspends():
    session, latch, running = await held(echo)
    running.cancel()
    asyncio.get_running_loop().call_later(0.05, latch.opened.set)
    with pytest.raises(asyncio.CancelledError):
        await running
    assert ((await session.resume()).output, latch.runs) == ("held", 1)


async def test_leaving_a_stream_suspends():
    pay = payer(log := [], approval=False)
    session = Session(scripted("main", call("pay", price=1), echo, tools=[pay], delay=0.02))
    stream = session.stream("go")
    async for event in stream:
        if isinstance(event, CallStarted):
            break
    await stream.aclose()
    assert (await session.result()).status == "paused"
    assert ((await session.resume()).status, log) == ("done", [1])


async def test_a_turn_is_not_resumed_with_another_agent():
    await Session(scripted("main", call("pay", price=1), tools=[payer([])]), id="s").send("go")
    with pytest.raises(ConfigError, match="turn of the agent 'main'"):
        await Session(scripted("other", "x"), id="s").approve()
    assert len(await Store().pending("s")) == 1


async def test_an_application_reads_its_users_sessions_without_running_them():
    agent = scripted("main", call("pay", price=1), "end", tools=[payer([])])
    for name, owner in [("a", "u1"), ("b", "u1"), ("c", "u2")]:
        await Session(agent, id=name, owner=owner, metadata={"n": name}, deps="sk-secret").send(
            "hi"
        )
    await Session(agent, id="b").approve()
    store = Store()
    assert [info.id for info in await store.sessions(owner="u1")] == ["b", "a"]
    (info,) = await store.sessions(owner="u1", status="paused")
    assert (info.id, info.metadata, info.title, info.agent) == ("a", {"n": "a"}, "hi", "main")
    assert [request.tool for request in await store.pending("a")] == ["pay"]
    events = await store.events("a")
    assert await store.events("a", after=2) == events[2:]
    assert "sk-secret" not in repr([info, events])
    for action in (Session(agent, id="a", owner="u2").approve, Session(agent, id="z").resume):
        with pytest.raises(UnknownSession):
            await action()
    with pytest.raises(UnknownSession):
        await Session(agent, id="a", owner="u2").send("mine now")
    assert await store.prune(timedelta(days=1)) == 0
    assert await store.prune(timedelta()) == 1
    await store.delete("c")
    assert [info.id for info in await store.sessions()] == ["a"]


async def test_a_running_session_is_cancelled_and_deleted_by_its_owner_alone():
    session, _, running = await held(echo, owner=7)
    with pytest.raises(UnknownSession):
        await session.store.delete(session.id, owner="another")
    assert not running.done()
    await session.store.delete(session.id, owner=7)
    assert ((await running).status, await session.store.sessions()) == ("cancelled", [])
