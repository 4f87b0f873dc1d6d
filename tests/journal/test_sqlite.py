"""What is particular to SQLite."""

import asyncio
import gc
import os
import sqlite3
import stat
from contextlib import closing

import pytest
from support.agents import Latch, payer, scripted

from retinue import Session, Store
from retinue.errors import (
    LeaseLost,
    StoreError,
)
from retinue.testing import call


async def test_a_stale_holder_stores_and_starts_nothing(tmp_path):
    latch, log = Latch(read_only=True), []
    tools = [latch.tool, payer(log, approval=False)]
    session = Session(
        scripted("main", call("hold"), call("pay", price=1), tools=tools), store=tmp_path / "s"
    )
    running = asyncio.create_task(session.send("go"))
    await latch.reached.wait()
    before = await session.events()
    with closing(sqlite3.connect(tmp_path / "s", isolation_level=None)) as db:
        db.execute("UPDATE sessions SET epoch = epoch + 1")
    latch.opened.set()
    with pytest.raises(LeaseLost):
        await running
    assert (log, await session.events()) == ([], before)


async def test_the_default_store_is_private(private_home):
    session = Session(scripted("main", "hi"))
    await session.send("hi")
    folder = os.path.dirname(session.store.location)
    assert folder.startswith(str(private_home))
    for path in [folder, *(entry.path for entry in os.scandir(folder))]:
        assert not stat.S_IMODE(os.stat(path).st_mode) & 0o077


def test_a_file_that_is_not_our_store_is_refused_and_left_alone(tmp_path):
    (tmp_path / "text").write_text("notes " * 100)
    with closing(sqlite3.connect(tmp_path / "other")) as db:
        db.execute("CREATE TABLE theirs (x)")
    Store(tmp_path / "new")
    with closing(sqlite3.connect(tmp_path / "new")) as db:
        db.execute(f"VACUUM INTO '{tmp_path / 'newer'}'")
    with closing(sqlite3.connect(tmp_path / "newer")) as db:
        db.execute("PRAGMA user_version = 99")
    for name, told in [
        ("text", "not a retinue"),
        ("other", "another program"),
        ("newer", "Upgrade"),
    ]:
        before = (tmp_path / name).read_bytes()
        with pytest.raises(StoreError, match=told):
            Store(tmp_path / name)
        assert (tmp_path / name).read_bytes() == before


async def test_a_locked_store_is_waited_for_without_stalling_the_loop(tmp_path):
    session = Session(scripted("main", "hi"), store=tmp_path / "s")
    with closing(sqlite3.connect(tmp_path / "s", isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        asyncio.get_running_loop().call_later(0.1, db.rollback)
        assert (await session.send("hi")).status == "done"


async def test_stores_that_are_no_longer_used_hold_no_descriptors(tmp_path):
    async def use(numbers):
        for number in numbers:
            await Session(scripted("main", "hi"), store=tmp_path / f"{number}").send("hi")
        gc.collect()
        return len(os.listdir("/dev/fd"))

    assert await use(range(10)) >= await use(range(10, 30))
