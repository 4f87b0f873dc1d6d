"""`Host`: taking sessions over, the inbox, and the log."""

import asyncio
import logging

import pytest
from support.agents import Latch, echo, last, payer, scripted

from retinue import Session, Store
from retinue.errors import InvalidAnswer, KeyReused, ModelError
from retinue.host import Host
from retinue.testing import call


def host_of(agent):
    return Host(lambda info: Session(agent, id=info.id))


@pytest.mark.usefixtures("each_store")
async def test_a_living_host_takes_over_what_another_has_left():
    latch = Latch(read_only=True)
    agent = scripted("main", call("hold"), echo, tools=[latch.tool])
    async with host_of(agent):
        async with host_of(agent) as leaving:
            session = Session(agent)
            await leaving.start(session, session.send("go"))
            await latch.reached.wait()
        latch.opened.set()
        async with asyncio.timeout(10):
            while (await session.result()).status != "done":
                await asyncio.sleep(0.05)
    assert latch.runs == 2


async def test_the_inbox_has_every_request_whatever_else_the_store_holds():
    agent = scripted("main", call("pay", price=1), tools=[payer([])])
    for name, count in (("ours", 3), ("theirs", 1050)):
        await asyncio.gather(*(Session(agent, owner=name).send("go") for _ in range(count)))
    host = host_of(agent)
    assert len(await host.requests()) == 1053
    assert len(await host.requests(where=lambda info: info.owner == "ours")) == 3


async def test_the_inbox_has_the_request_of_a_session_that_was_interrupted():
    latch = Latch(read_only=True)
    agent = scripted("main", [call("pay", price=1), call("hold")], tools=[payer([]), latch.tool])
    session = Session(agent)
    sending = asyncio.create_task(session.send("go"))
    await latch.reached.wait()
    await session.suspend()
    await sending
    assert (await Store().info(session.id)).status == "interrupted"
    assert [request.tool for _, request in await host_of(agent).requests()] == ["pay"]


async def test_failures_are_logged_as_warnings_with_their_session(caplog):
    def crash():
        raise KeyError("sku")

    agent = scripted("main", call("crash"), ModelError("HTTP 401"), tools=[crash])
    async with host_of(agent) as host:
        session = Session(agent, id="order-7")
        await (await host.start(session, session.send("go")))
    crashed, refused = (record for record in caplog.records if record.levelno >= logging.WARNING)
    assert "order-7" in crashed.message and "in crash" in crashed.exc_text
    assert "order-7" in refused.message and "HTTP 401" in refused.message


@pytest.mark.usefixtures("each_store")
@pytest.mark.parametrize("busy", [False, True])
async def test_of_racing_starts_with_one_key_only_one_is_said_to_be_stored(busy):
    agent = scripted("main", last, last, delay=0.2)
    async with host_of(agent) as host:

        def start(text, key):
            session = Session(agent, id="s")
            return host.start(session, session.send(text, key=key))

        if busy:
            await start("first", "other")
        racing = await asyncio.gather(*(start(text, "k") for text in "abc"), return_exceptions=True)
    assert sum(isinstance(outcome, KeyReused) for outcome in racing) == 2


async def test_an_edit_that_is_refused_is_not_said_to_be_stored():
    agent = scripted("main", call("pay", price=1), tools=[payer([])])
    await Session(agent, id="s").send("go")
    async with host_of(agent) as host:
        session = await host.open("s")
        with pytest.raises(InvalidAnswer):
            await host.start(session, session.approve(arguments={"price": True}))


async def test_a_session_that_cannot_be_run_is_left_as_it_is(caplog):
    latch = Latch(read_only=True)
    session = Session(scripted("main", call("hold"), tools=[latch.tool]))
    sending = asyncio.create_task(session.send("go"))
    await latch.reached.wait()
    await asyncio.gather(session.suspend(), sending)
    before = await session.events()
    async with host_of(scripted("renamed")):
        await asyncio.sleep(2.2)
    assert (await session.events(), caplog.text.count("was not resumed")) == (before, 1)
