"""A session forgets its old turns, and whatever refers to one still works."""

import asyncio
import gc
import json
import os
import pickle
import sqlite3
import tracemalloc
from contextlib import closing

import httpx
import psycopg
import pytest
from support.agents import Latch, payer
from support.folders import cli, cli_json, write

from retinue import Agent, Context, Limits, Media, Model, Reply, Session, Store, Tasks, flow, tool
from retinue.errors import AlreadyAnswered, KeyReused, StoreError
from retinue.events import CallFinished, TurnStarted
from retinue.messages import ToolCall, ToolMessage
from retinue.project import Project
from retinue.runtime.history import snapshots
from retinue.runtime.history.reader import Reader
from retinue.server.api import api
from retinue.server.site import Site
from retinue.session.copy import copy_session

pytestmark = pytest.mark.usefixtures("each_store")
IMAGE = Media("image/png", os.urandom(100_000))


class Obedient(Model):
    """Given `NAME {JSON}` it makes that call, and otherwise repeats what it was last told."""

    name, window = "scripted:obedient", 10**6

    async def reply(self, request, sink):
        self.seen = request.messages
        last = request.messages[-1]
        name, brace, rest = last.text.partition(" {")
        if request.aside:
            return Reply("A summary.", model=self.name)
        if brace and name.isidentifier() and not isinstance(last, ToolMessage):
            return Reply("", (ToolCall("c", name, "{" + rest),), model=self.name)
        return Reply(last.text[:300], model=self.name)


def opener(*tools, **options):
    agent = Agent("main", model=Obedient(), tools=tools)
    return lambda: Session(agent, id="s", **options)


async def age(session, turns=40):
    for _ in range(turns):
        await session().send("hello")
    assert (await Store().reader("s").open()).forgotten >= turns - 20


def sql(statement, *values):
    location = os.environ.get("RETINUE_STORE") or Store().location
    if location.startswith("postgresql"):
        with psycopg.connect(location, autocommit=True, options="-c search_path=retinue") as db:
            found = db.execute(statement.replace("?", "%s"), values)
            return found.fetchall() if found.description else None
    with closing(sqlite3.connect(location, isolation_level=None)) as db:
        return db.execute(statement, values).fetchall()


async def test_a_key_of_a_forgotten_turn_starts_nothing_and_gives_its_result():
    session = opener(payer(log := [], approval=False))
    first = await session().send('pay {"price": 5}', [IMAGE], key="k" * 5000)
    await age(session)
    assert await session().send('pay {"price": 5}', [IMAGE], key="k" * 5000) == first
    with pytest.raises(KeyReused):
        await session().send('pay {"price": 5}', key="k" * 5000)
    assert log == [5]


async def test_such_a_key_starts_nothing_through_the_inbox_either():
    latch = Latch()
    session = opener(payer(log := [], approval=False), latch.tool)
    await session().send('pay {"price": 5}', key="k")
    await age(session)
    running = asyncio.create_task(session().send("hold {}"))
    await latch.reached.wait()
    repeat = asyncio.create_task(session().send('pay {"price": 5}', key="k"))
    await asyncio.sleep(0.2)
    latch.opened.set()
    assert ((await running).output, (await repeat).output, log) == ("held", "paid 5.0", [5])


async def test_a_request_waits_while_the_turns_around_it_are_forgotten():
    session = opener(payer(log := []))
    await session().send('pay {"price": 1}')
    await session().approve()
    await session().send('pay {"price": 2}')
    await age(session)
    with pytest.raises(AlreadyAnswered):
        await session().approve("r1")
    assert [one.id for one in (await session().send('pay {"price": 2}')).pending] == ["r2"]
    assert ((await session().approve("r2")).status, log) == ("done", [1, 2])
    assert [one.id for one in (await session().send('pay {"price": 3}')).pending] == ["r3"]


async def test_an_unknown_outcome_is_not_forgotten():
    latch = Latch(timeout=0.01)
    session = opener(latch.tool)
    await session().send("hold {}")
    await age(session)
    (request,) = (await session().send("hold {}")).pending
    assert (request.kind, latch.runs) == ("unknown-outcome", 1)


async def test_a_forgotten_task_goes_on_with_its_whole_history():
    worker = Agent("worker", model=Obedient())
    session, onlooker = opener(Tasks([worker])), opener()()

    async def task(prompt, resume=""):
        given = f'"prompt": "{prompt}", "subagent_type": "worker", "resume": "{resume}"'
        await session().send(f"Task {{{given}}}")
        return [message.text for message in worker.model.seen[::2]]

    await task("one")
    await age(session)
    await onlooker.result()
    assert await task("two", "t1") == ["one", "two"]
    assert (await onlooker.result()).output.endswith("two")
    await age(session)
    assert await task("three", "t2") == ["one", "two", "three"]
    assert await task("four", "t1") == ["one", "two", "three", "four"]
    assert "no task t9" in (await session().send('TaskOutput {"task_id": "t9"}')).output


async def test_a_long_result_is_stored_once_and_read_on_in_a_later_turn(monkeypatch):
    text = "".join(f"{n:07} " for n in range(50_000))
    session = opener(tool(name="dump")(lambda: text), limits=Limits(result_characters=1000))
    for _ in range(2):
        await session().send("dump {}")
    assert "[Cut at 1000 of 400000 characters." in session().agent.model.seen[-1].text
    await age(session)
    monkeypatch.delattr(Reader, "replay")  # Only its own turn is read.
    result = await session().send('read_output {"call": "turn.1/dump.1", "offset": 399992}')
    assert result.output == "0049999 "
    result = await session().send('read_output {"call": "turn.1/dump.1", "offset": 400000}')
    assert "ends at offset 400000" in result.output
    assert sql("SELECT count(*) FROM blobs") == [(1,)]
    assert sql("SELECT max(length(body)) FROM events")[0][0] < 5000
    finished = next(one for one in await session().events() if isinstance(one, CallFinished))
    assert (finished.outcome.value, finished.outcome.blob) == (text, "")


async def test_a_forgotten_result_is_read_only_from_its_own_conversation():
    dump = tool(name="dump")(lambda: "x" * 2000)
    worker = Agent("worker", model=Obedient(), tools=[dump])
    session = opener(Tasks([worker]), dump, limits=Limits(result_characters=1000))

    def task(prompt, resume=""):
        given = {"prompt": prompt, "subagent_type": "worker", "resume": resume}
        return f"Task {json.dumps(given)}"

    def read(path):
        return f"read_output {json.dumps({'call': path, 'offset': 1998})}"

    await session().send("dump {}")
    await session().send(task("dump {}"))
    mains, workers = "turn.1/dump.1", "turn.2/Task.1/worker@1/dump.1"
    await age(session)
    for prompt in (read(workers), read("turn.999/dump.1"), task(read(mains), "t1")):
        assert "None of your results" in (await session().send(prompt)).output
    for prompt in (read(mains), task(read(workers), "t1")):
        assert (await session().send(prompt)).output.endswith("xx")


async def test_a_flow_gets_a_long_result_again_on_resume():
    rows, seen = [{"n": n} for n in range(30_000)], []

    @flow
    async def job(ctx: Context, task: str) -> None:
        seen.append(await ctx.call(tool(name="rows")(lambda: rows)) == rows)
        await ctx.ask("Go on?")

    await Session(job, id="s").send("go")
    assert ((await Session(job, id="s").answer(None, "yes")).status, seen) == ("done", [True] * 2)


async def test_an_attachment_is_stored_once_and_reaches_models_and_readers(tmp_path):
    session = opener(tool(name="shot")(lambda: IMAGE))
    first = session()
    started, *_ = [event async for event in first.stream(first.send("look", [IMAGE]))]
    await session().send("shot {}")
    await age(session)
    shown = [media.data for message in session().agent.model.seen for media in message.media]
    assert shown == [IMAGE.data] * 2 and started.media[0].data == IMAGE.data
    assert sql("SELECT sum(length(body)) FROM blobs") == [(100_000,)]
    assert sql("SELECT length(body) FROM snapshots")[0][0] < 50_000
    await copy_session("s", Store(), target := Store(tmp_path / "copy.sqlite"))
    assert (await target.events("s"))[0].media[0].data == IMAGE.data
    await Store().delete("s")
    for table in ("blobs", "snapshots", "past_turns"):
        assert sql(f"SELECT count(*) FROM {table}") == [(0,)]


class Hostile:
    def __reduce__(self):
        return os.mkdir, ("made-by-a-snapshot",)


@pytest.mark.parametrize("fault", ["deleted", "cut", "hostile"])
async def test_a_snapshot_is_only_a_cache(fault, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    session = opener(payer(log := [], approval=False))
    first = await session().send('pay {"price": 5}', key="k")
    await age(session)
    await session().send("before")
    before, data = session().agent.model.seen, pickle.dumps(Hostile())
    if fault == "deleted":
        sql("DELETE FROM snapshots")
        sql("DELETE FROM past_turns")
    else:
        cut = bytes(sql("SELECT body FROM snapshots")[0][0])[:-9]
        sql(
            "UPDATE snapshots SET body = ?",
            cut if fault == "cut" else snapshots._checksum(data) + data,
        )
    await session().send("after")
    assert session().agent.model.seen[:-2] == before and not os.listdir(tmp_path)
    assert (await Store().reader("s").open()).forgotten > 30
    assert (await session().send('pay {"price": 5}', key="k"), log) == (first, [5])


async def test_an_event_of_a_later_release_is_not_called_damage():
    session = opener()
    await session().send("hello")
    ((body,),) = sql("SELECT body FROM events ORDER BY length(body) LIMIT 1")
    sql("UPDATE events SET body = ? WHERE body = ?", b'{"type":"Slept","path":"turn.1"}', body)
    with pytest.raises(StoreError, match=r"newer format.*Upgrade retinue"):
        await session().result()


async def test_a_session_that_stays_open_holds_no_more_as_it_ages():
    session, memory = opener(tool(name="look", read_only=True)(lambda n: "x" * 500))(), []
    session.agent.model.window = 2000
    tracemalloc.start()
    try:
        for turn in range(400):
            await session.send(f'look {{"n": {turn}}}')
            if turn in (99, 399):
                gc.collect()
                memory.append(tracemalloc.get_traced_memory()[0])
    finally:
        tracemalloc.stop()
    assert (memory[1] - memory[0]) / 300 < 300  # Bytes a turn. Keeping one takes over 4,000.


async def test_views_give_a_page_of_turns(tmp_path, server):
    server.scripts = {"": lambda seen: f"heard {seen.prompts[-1]}"}
    site = Site(Project(write(tmp_path, {"retinue.toml": ""}), trust=True))
    for number in range(1, 46):
        await site.new("s").send(f"m{number}")
    transport = httpx.ASGITransport(api(site))
    async with httpx.AsyncClient(transport=transport, base_url="http://test") as http:
        for query, earlier, last in [("", 25, 45), ("?before=26", 5, 25), ("?before=6", 0, 5)]:
            view = (await http.get(f"/api/sessions/s{query}")).json()
            prompts = [f"m{number}" for number in range(earlier + 1, last + 1)]
            assert [turn["prompt"] for turn in view["turns"]] == prompts
            assert (view["earlier"], view["output"]) == (earlier, "heard m45")
        call = await http.get("/api/sessions/s/call?path=turn.2")
        assert call.json()["result"] == "heard m2"
        assert (await http.get("/api/sessions/s/call?path=turn.99")).status_code == 404
    assert "25 earlier turns are left out. Add --before 26." in cli("show", "s").stdout
    shown = cli_json("show", "s", "--before", 3, "--turns", 1)["events"]
    assert [one["prompt"] for one in shown if one["type"] == TurnStarted.__name__] == ["m2"]
    assert len(cli_json("show", "s", "--turns", 45)["events"]) == len(await Store().events("s"))
