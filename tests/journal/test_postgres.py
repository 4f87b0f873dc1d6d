"""What is particular to PostgreSQL. The contract's tests run on it through `each_store`."""

import asyncio
import os
import signal
import sqlite3
import subprocess
import sys
from contextlib import closing
from pathlib import Path

import psycopg
import pytest
import services
from journal.test_stored_journals import JOURNALS, team
from support import crashing
from support.agents import Latch, echo, payer, scripted
from support.folders import PURCHASE, cli, cli_json, example, ledger

from retinue import Session, Store, TextDelta
from retinue.errors import AlreadyAnswered, LeaseLost, StoreError, UnknownSession
from retinue.events import Cancel
from retinue.journal import Cursor, Profile
from retinue.journal.postgres import schema
from retinue.session.copy import copy_session
from retinue.testing import call

pytestmark = pytest.mark.cluster


def sql(url, statement):
    with psycopg.connect(url, autocommit=True) as db:
        found = db.execute(statement)
        return found.fetchall() if found.description else None


def test_processes_that_start_at_once_create_the_tables_once(database):
    program = (
        "import sys, retinue.session.store, retinue.journal.postgres; print(flush=True); "
        "sys.stdin.read(); retinue.Store(sys.argv[1])"
    )
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    racers = [
        subprocess.Popen([sys.executable, "-c", program, database], **pipes) for _ in range(6)
    ]
    for racer in racers:
        racer.stdout.readline()
    for racer in racers:
        racer.stdin.close()
    assert [racer.wait() for racer in racers] == [0] * 6
    assert sql(database, "SELECT * FROM retinue.format") == [(2,)]


async def test_a_database_of_format_1_is_upgraded_and_its_paused_run_finishes(database):
    with closing(
        sqlite3.connect(f"file:{JOURNALS / 'format-1.sqlite'}?immutable=1", uri=True)
    ) as db:
        bodies = [body for (body,) in db.execute("SELECT body FROM events ORDER BY place")]
        ((profile,),) = db.execute("SELECT profile FROM sessions")
    with psycopg.connect(database) as db:
        db.execute(f"CREATE SCHEMA retinue; {schema.MIGRATIONS[0]}")
        db.execute("UPDATE retinue.format SET version = 1")
        db.execute(
            "INSERT INTO retinue.sessions (id, status, length, title, profile, created, updated) "
            "VALUES ('s', 'paused', %s, 'hi', %s, now(), now())",
            (len(bodies), profile.encode()),
        )
        db.cursor().executemany(
            "INSERT INTO retinue.events VALUES (1, %s, %s)", enumerate(bodies, 1)
        )
    result = await Session(team(effects := []), id="s", store=database).approve()
    assert (result.output, effects) == ("done", ["paid 24.9"])


async def test_a_migration_keeps_sessions_and_an_older_program_refuses_it(database, monkeypatch):
    await Session(scripted("main", "hi"), id="s", store=database).send("go")
    with monkeypatch.context() as patch:
        step = "ALTER TABLE retinue.sessions ADD COLUMN added int"
        patch.setattr(schema, "MIGRATIONS", [*schema.MIGRATIONS, step])
        assert (await Store(f"{database}?keepalives=1").info("s")).status == "done"
    with pytest.raises(StoreError, match=r"has format 3.*Upgrade"):
        Store(f"{database}?keepalives=0")


async def test_a_lapsed_holder_stores_nothing_and_starts_not_even_a_read(database):
    latch, log = Latch(read_only=True), []
    tools = [latch.tool, payer(log, approval=False, read_only=True)]
    session = Session(
        scripted("main", call("hold"), call("pay", price=1), tools=tools), store=database
    )
    running = asyncio.create_task(session.send("go"))
    await latch.reached.wait()
    before = await session.events()
    assert type(before[-1]).__name__ == "CallStarted"
    sql(database, "UPDATE retinue.sessions SET epoch = epoch + 1")
    latch.opened.set()
    with pytest.raises(LeaseLost):
        await running
    assert (log, await session.events()) == ([], before)


async def test_a_killed_holders_lease_is_free_at_once(database, tmp_path):
    command = [sys.executable, "-m", "support.crashing", database, tmp_path / "effects", "20"]
    killed = subprocess.run(
        command, env=os.environ | {"PYTHONPATH": str(Path(__file__).parents[1])}
    )
    assert killed.returncode == -signal.SIGKILL
    await asyncio.sleep(0.2)
    assert (await Store(database).info("s")).status == "interrupted"
    session = Session(crashing.nested_team(tmp_path / "effects"), id="s", store=database)
    assert (await crashing.run_to_end(session, tmp_path / "effects")).status == "done"
    assert set(crashing.ran(tmp_path / "effects").values()) == {1}


async def test_a_run_keeps_its_lease_through_a_crash_of_the_server(postgres):
    with services.Postgres() as server:
        latch, store = Latch(), server.new_database()
        session = Session(scripted("main", call("hold"), echo, tools=[latch.tool]), store=store)
        running = asyncio.create_task(session.send("go"))
        await latch.reached.wait()
        server.stop(signal.SIGQUIT)
        await asyncio.to_thread(server.start)
        assert (await session.store.info(session.id)).status == "running"
        latch.opened.set()
        assert ((await running).output, latch.runs) == ("held", 1)


@pytest.mark.usefixtures("each_store")
async def test_a_follower_hears_the_whole_text_once():
    latch = Latch()
    agent = scripted("main", call("hold"), "one", "two", tools=[latch.tool])
    running = asyncio.create_task(Session(agent, id="s").send("a"))
    await latch.reached.wait()
    asyncio.get_running_loop().call_later(0.2, latch.opened.set)
    heard = [event async for event in Session(agent, id="s").stream("b")]
    assert [event.text for event in heard if isinstance(event, TextDelta)] == ["one", "two"]
    await running


async def test_odd_text_is_stored_and_odd_ids_are_unknown(database):
    await Session(scripted("main", "\0"), id="'%s", store=database, metadata={"\0": 1}).send("a\0")
    (info,) = await Store(database).sessions()
    assert (info.id, info.title, info.metadata) == ("'%s", "a\0", {"\0": 1})
    with pytest.raises(UnknownSession):
        await Store(database).info("\0")


def test_the_password_is_never_shown(postgres, database, server, tmp_path):
    server.scripts = PURCHASE
    folder = example("purchase", tmp_path)
    said = [
        cli("run", "--trust", "--store", database, "Buy a desk lamp", cwd=folder, status=3),
        cli("show", "none", "--store", database, status=2),
        cli("sessions", "--store", f"{postgres.url}/missing", status=1),
        cli("sessions", "--store", f"{database}?password={postgres.password}&bad", status=2),
        cli(
            "show",
            "x",
            "--store",
            f"{database}?application_name=a@b&password={postgres.password}",
            status=2,
        ),
        cli("sessions", "--store", database.replace("retinue:", "retinue:a@"), status=2),
        cli("sessions", "--store", database.replace("retinue:", "retinue:1/"), status=2),
        cli("sessions", "--store", database.replace("@", "%zz@"), status=2),
    ]
    assert "retinue approve" in said[0].stderr and "does not exist" in said[2].stderr
    assert not [done for done in said if postgres.password in done.stderr + done.stdout]


def test_a_paused_run_moves_from_sqlite_and_can_be_approved_only_there(database, server, tmp_path):
    server.scripts = PURCHASE
    folder = example("purchase", tmp_path)
    for session in ("paid", "waits"):
        cli("run", "--trust", "--session", session, "Buy a desk lamp", cwd=folder, status=3)
    cli("approve", "paid")
    before = {session: cli_json("show", session) for session in ("paid", "waits")}
    assert cli_json("sessions", "copy", "--to", database)["copied"] == 2
    for session, shown in before.items():
        copy = cli_json("show", session, "--store", database)
        for time in ("created", "updated"):
            assert copy["info"].pop(time) == pytest.approx(shown["info"].pop(time), abs=1e-5)
        assert copy == shown
    cli("approve", "waits", status=2)
    cli("approve", "waits", "--store", database)
    assert len(ledger(folder)) == 2
    assert cli_json("sessions", "copy", "--to", database) == {
        "copied": 0,
        "present": 2,
        "failed": 0,
    }
    back = tmp_path / "back.sqlite"
    assert cli_json("sessions", "copy", "waits", "--store", database, "--to", back)["copied"] == 1
    assert cli_json("show", "waits", "--store", back)["status"] == "done"


async def test_a_copy_that_is_refused_changes_nothing(database, tmp_path):
    agent = scripted("main", call("pay", price=1), "end", tools=[payer(log := [])])
    source, target = Store(tmp_path / "s"), Store(database)
    for store in (source, target):
        await Session(agent, id="s", store=store).send("go")
    with pytest.raises(StoreError, match="another session s"):
        await copy_session("s", source, target)
    assert (await source.info("s")).status == "paused"
    await target.delete("s")
    assert await copy_session("s", source, target)
    with pytest.raises(AlreadyAnswered):
        await Session(agent, id="s", store=source).approve()
    assert ((await Session(agent, id="s", store=target).approve()).output, log) == ("end", [1])


async def test_a_grant_whose_commit_was_lost_is_not_used(database, monkeypatch):
    """One process freezes inside `acquire`, until the server ends its transaction."""
    agent = scripted("main", call("pay", price=1), "end", tools=[payer([])])
    await Session(agent, id="s", store=database).send("go")
    ours, theirs = Store(database).journal, Store(f"{database}?keepalives=1").journal
    commit, loop, taken = psycopg.Transaction.__exit__, asyncio.get_running_loop(), []

    def lose(transaction, *_):
        monkeypatch.setattr(psycopg.Transaction, "__exit__", commit)
        commit(transaction, psycopg.Rollback, psycopg.Rollback(), None)
        taking = theirs.acquire("s", Profile("main"), Cursor(), None)
        taken.append(asyncio.run_coroutine_threadsafe(taking, loop).result()[0])
        raise psycopg.OperationalError("the connection was lost")

    monkeypatch.setattr(psycopg.Transaction, "__exit__", lose)
    grant, _, _ = await ours.acquire("s", Profile("main"), Cursor(), Cancel())
    assert grant is None and taken[0]
    assert [post for _, post in (await theirs.inbox(taken))[taken[0].key]] == [Cancel()]


async def test_a_copy_to_the_same_store_by_another_name_cancels_nothing(database):
    await Session(
        scripted("m", call("pay", price=1), tools=[payer([])]), store=database, id="s"
    ).send("go")
    with pytest.raises(StoreError, match="same store"):
        await copy_session("s", Store(database), Store(f"{database}?keepalives=1"))
    assert (await Store(database).info("s")).status == "paused"
