"""Stores that 0.1.0 wrote with `support/released.py`, on SQLite and on PostgreSQL."""

import os
import shutil
import signal
import subprocess
import sys
from pathlib import Path

import psycopg
import pytest
from support.released import IMAGE, LIMITS, teams

from retinue import Session, Store

JOURNALS = Path(__file__).parents[1] / "journals"
KILLED_MIGRATION = """
import os, sys
from retinue import Store
from retinue.journal.postgres import schema
from retinue.journal.sqlite import connection

def dying(statements):
    yield from statements[:4]
    os.kill(os.getpid(), 9)

class Script(list):
    def __getitem__(self, part):
        return dying(schema_2.split(";"))

schema_2 = schema.MIGRATIONS[1]
schema.MIGRATIONS = Script(schema.MIGRATIONS)
connection.MIGRATIONS[2] = dying(connection.MIGRATIONS[2])
Store(sys.argv[1])
"""


@pytest.fixture(params=["sqlite", pytest.param("postgres", marks=pytest.mark.cluster)])
def store(request, tmp_path):
    if request.param == "sqlite":
        return shutil.copy(JOURNALS / "format-1-states.sqlite", tmp_path)
    url = request.getfixturevalue("database")
    with psycopg.connect(url) as db:
        db.execute((JOURNALS / "format-1-states.sql").read_text())
    return url


@pytest.mark.parametrize("is_killed", [False, True])
async def test_each_session_goes_on_to_its_end_and_repeats_nothing(store, tmp_path, is_killed):
    if is_killed:
        killed = subprocess.run([sys.executable, "-c", KILLED_MIGRATION, store])
        assert killed.returncode == -signal.SIGKILL
    agents = teams(effects := [], tmp_path)
    sessions = {
        name: Session(agent, id=name, store=store, limits=LIMITS) for name, agent in agents.items()
    }

    assert (await sessions["finished"].send("desk", [IMAGE], key="k")).output == "one"
    assert (await sessions["finished"].send("more")).output == "two"
    assert agents["finished"].model.requests[-1].messages[0].media == (IMAGE,)
    assert await sessions["finished"].state() == {"reserved": ["mug"]}

    (request,) = (await sessions["crashed"].resume()).pending
    assert request.kind == "unknown-outcome"
    assert (await sessions["crashed"].answer(request.id, "it went")).output == "it went"

    assert (await sessions["compacted"].send("more")).output == "noted"
    assert "SUMMARY" in agents["compacted"].model.requests[-1].messages[0].text
    assert (await Store(store).reader("compacted").open()).forgotten
    await sessions["compacted"].send("0 " + "word " * 150, key="k0")
    assert len([one for one in agents["compacted"].model.requests if not one.aside]) == 1

    ends = {
        "paused": "bought",
        "background": "bought",
        "flow": "1 visit, ['desk']",
        "features": "THE REST",
        "loop": "written",
    }
    for name, end in ends.items():
        result = await sessions[name].approve()
        assert result.status == "done" and end in result.output, name
    assert effects == [f"paid {price}.0" for price in (1, 1, 2, 3, 4)]
    shown = agents["features"].model.requests[-1].messages
    assert shown[4].text.endswith(
        '[Cut at 200 of 208 characters. For more, call read_output with call="turn.1/report.1" '
        "and offset=200.]"
    )
    agents["features"].model = agents["compacted"].model
    reopened = Session(agents["features"], id="features", store=store)
    await reopened.send("/compact")
    await reopened.send("more")
    summary = agents["compacted"].model.requests[-1].messages[0].text
    assert "SENTINEL" in summary and "[ ] FINISH" in summary


async def test_an_old_store_that_is_read_only_can_be_read(tmp_path):
    store = shutil.copy(JOURNALS / "format-1-states.sqlite", tmp_path)
    os.chmod(store, 0o400)
    unprivileged = ["unshare", "--map-user=65534"] * (os.geteuid() == 0)
    command = [*unprivileged, sys.executable, "-m", "retinue", "show", "paused", "--store", store]
    assert "retinue approve paused r1" in subprocess.check_output(command, text=True)
