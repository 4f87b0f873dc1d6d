import asyncio
import itertools
import multiprocessing
import signal

import pytest
from support import crashing
from support.agents import echo, results, scripted
from support.crashing import ran, replies, run_to_end

from retinue import Hook, Session, tool
from retinue.errors import InvalidAnswer, StoreError
from retinue.journal import Lease
from retinue.journal.sqlite.journal import SqliteJournal
from retinue.testing import call


class Requests(Hook):
    count = 0

    async def model(self, ctx, request, proceed):
        reply = await proceed(ctx, request)
        self.count += 1
        return reply


async def recover_and_compare(team, store, effects, clean):
    """It ends as a clean run does, with each effect once and no stored reply asked for again."""
    requests = Requests()
    session = Session(team(effects), id="s", store=store, hooks=[requests])
    stored = replies(await session.events()) if await session.store.sessions() else 0
    result = await run_to_end(session, effects)
    expected, effect_count = clean
    assert (result.status, result.output) == ("done", expected.output)
    assert sorted(ran(effects).values()) == [1] * effect_count
    assert requests.count == expected.usage.requests - stored


async def clean_run(team, folder):
    session = Session(team(folder / "clean"), id="s", store=folder / "clean.sqlite")
    result = await run_to_end(session, folder / "clean")
    return (result, len(ran(folder / "clean"))), len(await session.events())


TEAMS = [crashing.nested_team, crashing.transfer_and_loop, crashing.background_tasks]


@pytest.mark.parametrize("team", TEAMS)
async def test_a_crash_at_every_append(team, tmp_path, monkeypatch):
    clean, length = await clean_run(team, tmp_path)
    assert length > 30
    write = SqliteJournal.write
    for last in range(length):

        async def dying(journal, writes, sync, last=last):
            """Stores the events up to `last` and nothing after, wherever commits would fall."""
            (one,) = writes
            if one.first + len(one.bodies) - 1 <= last:
                return await write(journal, writes, sync)
            one.bodies, one.release = one.bodies[: max(last - one.first + 1, 0)], None
            await write(journal, writes, sync)
            raise StoreError("crash")

        store, effects = tmp_path / f"{last}.sqlite", tmp_path / f"{last}"
        with monkeypatch.context() as patch, pytest.raises(StoreError):
            patch.setattr(SqliteJournal, "write", dying)
            await run_to_end(Session(team(effects), id="s", store=store), effects)
        await recover_and_compare(team, store, effects, clean)


@pytest.mark.timeout(400)
async def test_a_real_kill_at_every_append_and_commit(tmp_path):
    clean, length = await clean_run(crashing.nested_team, tmp_path)
    processes = multiprocessing.get_context("forkserver")
    processes.set_forkserver_preload(["support.crashing", "retinue.runtime.shapes.schema"])
    for moment in itertools.count(1):
        store, effects = tmp_path / f"{moment}.sqlite", tmp_path / f"{moment}"
        process = processes.Process(target=crashing.run_until_killed, args=(store, effects, moment))
        process.start()
        process.join()
        if process.exitcode == 0:
            break
        assert process.exitcode == -signal.SIGKILL
        await recover_and_compare(crashing.nested_team, store, effects, clean)
    assert moment > length


async def crashed_in_third_tool(monkeypatch, **options):
    log = []

    @tool(**options)
    def send(n: int) -> str:
        log.append(n)
        if log == [1, 2, 3]:
            monkeypatch.setattr(Lease, "append", crash)
        return "sent"

    def crash(*_):
        monkeypatch.setattr(Lease, "append", append)
        raise StoreError("crash")

    append = Lease.append
    agent = scripted("main", *(call("send", n=n) for n in (1, 2, 3)), echo, tools=[send])
    with pytest.raises(StoreError):
        await Session(agent, id="s").send("go")
    return Session(agent, id="s"), log


@pytest.mark.usefixtures("each_store")
@pytest.mark.parametrize(
    ("settle", "runs", "told"),
    [
        (lambda session: session.approve(), [1, 2, 3, 3], "sent"),
        (lambda session: session.answer(None, "it went"), [1, 2, 3], "it went"),
        (lambda session: session.deny(reason="leave it"), [1, 2, 3], "may have taken effect"),
    ],
)
async def test_an_unknown_outcome_is_the_operators_to_settle(monkeypatch, settle, runs, told):
    session, log = await crashed_in_third_tool(monkeypatch)
    assert (await session.store.info("s")).status == "interrupted"
    (request,) = (await session.resume()).pending
    assert (request.kind, request.arguments, log) == ("unknown-outcome", {"n": 3}, [1, 2, 3])
    with pytest.raises(InvalidAnswer):
        await session.approve(arguments={"n": 4})
    assert told in (await settle(session)).output
    assert log == runs


@pytest.mark.usefixtures("each_store")
@pytest.mark.parametrize("promise", ["read_only", "idempotent"])
async def test_a_safe_tool_runs_again_unasked(monkeypatch, promise):
    session, log = await crashed_in_third_tool(monkeypatch, **{promise: True})
    assert ((await session.resume()).status, log) == ("done", [1, 2, 3, 3])


@pytest.mark.usefixtures("each_store")
async def test_a_message_after_a_crash_is_answered_and_the_started_call_asked_about(monkeypatch):
    session, log = await crashed_in_third_tool(monkeypatch)
    result = await session.send("what happened?")
    assert [request.kind for request in result.pending] == ["unknown-outcome"]
    assert "took effect, which is unknown" in results(session.agent.model.requests[-1])[-1]
    assert (result.output, log) == ("", [1, 2, 3])


async def test_an_effect_is_synced_before_its_body_runs(monkeypatch):
    order, write = [], SqliteJournal.write

    async def watching(journal, writes, sync):
        await asyncio.sleep(0.01)
        receipts = await write(journal, writes, sync)
        if any(b"CallStarted" in body for body in writes[0].bodies):
            order.append(f"stored, sync={sync}")
        return receipts

    monkeypatch.setattr(SqliteJournal, "write", watching)
    act = tool(name="act")(lambda: order.append("ran"))
    await Session(scripted("main", call("act"), "end", tools=[act])).send("go")
    assert order == ["stored, sync=True", "ran"]
