"""A hostile machine: each fault gets a clear error or simply works, and nothing stored is lost."""

import os
import signal
import sqlite3
import subprocess
import sys
import threading
from contextlib import closing

import pytest
from support.agents import echo, payer, scripted
from support.folders import PURCHASE, cli, cli_json, example, ledger, start, write

from retinue import Session, tool
from retinue.errors import StoreError
from retinue.testing import call


@pytest.fixture
def shop(tmp_path, server, monkeypatch):
    """A purchase that waits for approval."""
    server.scripts = dict(PURCHASE)
    folder = example("purchase", tmp_path)
    (folder / "state").mkdir()
    monkeypatch.setenv("RETINUE_STORE", str(folder / "state/s"))
    cli("run", "--trust", "--session", "s", "Buy a desk lamp", cwd=folder, status=3)
    return folder


def inside(script, *words):
    """Run a shell script as the root of a mount namespace of its own."""
    if subprocess.run(["unshare", "-Urm", "true"], capture_output=True).returncode:
        (pytest.fail if os.environ.get("CI") else pytest.skip)("there are no user namespaces")
    command = ["unshare", "-Urm", "sh", "-c", script, "sh", *map(str, words)]
    done = subprocess.run(command, capture_output=True, text=True)
    assert "Traceback" not in done.stderr, done.stderr
    return done


def test_a_full_disk_starts_no_effect_and_the_run_goes_on_once_there_is_room(shop):
    done = inside(
        """cd "$1"; cp -r state kept; mount -t tmpfs -o size=1m none state; cp kept/* state
        cat /dev/zero > state/filler 2>/dev/null
        retinue approve s; echo "status $?"; cat ledger.jsonl
        rm state/filler; retinue approve s""",
        shop,
    )
    assert done.stdout.startswith("status 1\nResult: Paid") and "space" in done.stderr
    assert len(ledger(shop)) == 1


def test_a_read_only_store_is_named_and_unharmed(shop):
    done = inside('mount --bind -o ro "$1" "$1" && retinue approve s', shop / "state")
    assert done.returncode == 1 and "writable" in done.stderr and ledger(shop) == []
    cli("approve", "s")


async def test_a_store_that_stays_locked_is_named(tmp_path, monkeypatch):
    monkeypatch.setattr("retinue.journal.sqlite.connection.BUSY_SECONDS", 1)
    agent = scripted("main", call("pay", price=1), "end", tools=[payer(log := [])])
    await (session := Session(agent, store=tmp_path / "s")).send("go")
    with closing(sqlite3.connect(tmp_path / "s", isolation_level=None)) as db:
        db.execute("BEGIN IMMEDIATE")
        with pytest.raises(StoreError, match="keeps it locked"):
            await session.approve()
    assert ((await session.approve()).output, log) == ("end", [1])


@pytest.mark.parametrize(
    "damage",
    [
        "DELETE FROM events WHERE place = (SELECT min(place) + 3 FROM events)",
        "UPDATE events SET body = x'00' WHERE place = (SELECT max(place) FROM events)",
        "UPDATE events SET body = CAST(replace(body, 'payment.1', 'paymenu.1') AS BLOB) "
        "WHERE place = (SELECT max(place) - 1 FROM events)",
        "UPDATE sessions SET profile = '{'",
        None,
    ],
)
def test_a_damaged_store_is_named_and_runs_nothing(shop, damage):
    with closing(sqlite3.connect(shop / "state/s", isolation_level=None)) as db:
        db.execute(damage or "PRAGMA wal_checkpoint(TRUNCATE)")
    if not damage:
        data = (shop / "state/s").read_bytes()
        (shop / "state/s").write_bytes(data[:4096] + b"\xff" * (len(data) - 4096))
    for command in ("approve", "show"):
        assert "backup" in cli(command, "s", status=1).stderr
    assert ledger(shop) == []


def test_eight_processes_share_one_new_file(tmp_path):
    program = """
import asyncio, sys
from retinue import Agent, Session, tool
from retinue.testing import ScriptedModel, call
act = tool(name="act")(lambda: "ok")
agent = Agent("a", model=ScriptedModel(*[call("act"), "end"] * 8), tools=[act])
async def main():
    sessions = [Session(agent, store=sys.argv[1], id=id) for id in ["shared", *[None] * 24]]
    assert {r.output for r in await asyncio.gather(*(s.send("go") for s in sessions))} == {"end"}
asyncio.run(main())
"""
    racers = [subprocess.Popen([sys.executable, "-c", program, tmp_path / "s"]) for _ in range(8)]
    assert [racer.wait() for racer in racers] == [0] * 8
    stored = cli_json("sessions", "--store", tmp_path / "s", "-n", 999)
    assert [info["status"] for info in stored] == ["done"] * (8 * 24 + 1)


def test_a_tool_that_hangs_holds_up_neither_the_run_nor_the_exit(tmp_path, server):
    code = """
        import asyncio, time
        from retinue import tool

        @tool(timeout=0.1)
        def stuck():
            time.sleep(600)

        @tool(timeout=0.1)
        async def waiting():
            await asyncio.Future()
    """
    server.scripts = {"": [[call("stuck"), call("waiting")], lambda seen: " ".join(seen.results)]}
    done = cli("run", "--trust", "go", cwd=write(tmp_path, {"tools.py": code}), timeout=30)
    assert done.stdout.count("timed out") == 2


def _circle():
    (circle := []).append(circle)
    return circle


def _deep():
    nested = []
    for _ in range(5000):
        nested = [nested]
    return nested


@pytest.mark.parametrize(
    "make",
    [
        *(object, threading.Lock, _circle, _deep),
        *(lambda: b"\xff", lambda: "\udc80", lambda: {"\udc80": ["\udc80"]}, lambda: {(1, 2): 3}),
        *(lambda: float("nan"), lambda: 10**5000, lambda: 2**70, lambda: (n for n in (1, 2))),
    ],
)
async def test_a_result_that_json_cannot_hold_ends_its_call_and_stays_readable(make):
    odd = tool(name="odd")(lambda: make())
    session = Session(scripted("main", call("odd"), echo, tools=[odd]))
    result = await session.send("go")
    assert result.status == "done" and result.output
    assert (await Session(session.agent, id=session.id).result()).output == result.output


@pytest.mark.parametrize("command", [("approve", "s"), ("show", "s", "--json"), ("sessions",)])
def test_a_closed_output_pipe_is_quiet_and_loses_nothing(shop, command):
    with start(*command) as process:
        process.stdout.close()
        assert (process.stderr.read(), process.wait()) == ("", 128 + signal.SIGPIPE)
    assert cli_json("show", "s")["status"] == ("done" if "approve" in command else "paused")


def test_output_to_a_full_disk_or_to_nowhere_is_no_traceback(shop):
    full = subprocess.run("retinue show s > /dev/full", shell=True, capture_output=True, text=True)
    assert (full.returncode, "Traceback" in full.stderr, "space" in full.stderr) == (1, False, True)
    subprocess.run("retinue approve s >&- 2>&- <&-", shell=True)
    assert (cli_json("show", "s")["status"], len(ledger(shop))) == ("done", 1)
