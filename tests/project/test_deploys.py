"""Stored sessions are found again: after a deploy, under any id, and in a crowded store."""

import json
import shutil
import sqlite3
import subprocess
from contextlib import closing, contextmanager
from hashlib import sha256
from urllib.parse import quote

import httpx
import pexpect
import pytest
from fastapi import FastAPI
from mcp import Client
from support.folders import cli, cli_json, start, write
from support.listeners import BEARER, TOKEN

from retinue.project import Project
from retinue.server.api import api
from retinue.server.mcp import McpService
from retinue.server.site import Site
from retinue.session.store import Store
from retinue.testing import call

TOOLS = """
    from pathlib import Path
    from retinue import tool

    HERE = Path(__file__).parent
    (HERE / "imported").touch()

    @tool(approval=True)
    def pay() -> str:
        return f"paid in {HERE.name}"
"""


@pytest.fixture(autouse=True)
def model(server, monkeypatch):
    def step(seen):
        if seen.prompts[-1] != "Pay":
            return f"heard {' '.join(seen.prompts)}"
        return seen.results[-1] if seen.results else call("pay")

    monkeypatch.setenv("RETINUE_TOKEN", TOKEN)
    server.scripts[""] = step


@pytest.fixture
def release(tmp_path):
    def make(folder, name=None):
        settings = {"retinue.toml": f'name = "{name}"'} if name else {}
        return write(tmp_path / folder, {"tools.py": TOOLS} | settings)

    return make


def link_to(folder):
    link = folder.with_name("current")
    link.unlink(missing_ok=True)
    link.symlink_to(folder)
    return link


def pause(folder, session="s", *flags):
    cli("run", "-C", folder, "--trust", "--session", session, *flags, "Pay", status=3)


def origin(session="s"):
    return cli_json("show", session)["info"]["origin"]


@contextmanager
def serving(folder, *flags):
    with start("serve", "-C", folder, "--port", 0, *flags) as process:
        try:
            url = next(line for line in process.stderr if line.startswith("Listening")).split()[-1]
            with httpx.Client(base_url=url, headers=BEARER, timeout=30) as http:
                yield http
        finally:
            process.kill()


def listed(http):
    return [row["id"] for row in http.get("/api/sessions").json()]


def approve(http, session="s"):
    return http.post(f"/api/sessions/{session}/requests/r1/approve?wait=true", json={})


def begin(http, prompt="Hi"):
    headers = {"Idempotency-Key": "k"}
    response = http.post("/api/sessions?wait=true", json={"prompt": prompt}, headers=headers)
    return response.json()["session"]


@contextmanager
def continued_chat(folder, *flags):
    words = ["chat", "--continue", *flags]
    with pexpect.spawn("retinue", words, cwd=folder, encoding="utf-8", timeout=30) as terminal:
        yield terminal


def test_a_session_follows_the_link_to_the_next_release(release):
    current = link_to(old := release("r1"))
    pause(current, "by-command")
    pause(current, "by-server", "--deny", "Bash")
    link_to(release("r2"))
    shutil.rmtree(old)
    assert cli("approve", "by-command").stdout == "paid in r2\n"
    with serving(current, "--trust") as http:
        assert [row["session"] for row in http.get("/api/requests").json()] == ["by-server"]
        assert approve(http, "by-server").json()["output"] == "paid in r2"
        http.post("/api/sessions/by-server/messages?wait=true", json={"prompt": "Thanks"})
    assert origin("by-server")["folder"] == str(current)


def test_the_working_directory_is_kept_as_the_shell_spells_it(release, tmp_path, monkeypatch):
    current = link_to(real := release("releases/r1"))
    (real / "sub").mkdir()
    (deep := tmp_path / "deep").symlink_to(real / "sub")
    for shown, cwd, flags, kept in [
        (current, current, [], current),
        (current, current, ["-C", "sub/"], current / "sub"),
        (tmp_path, current, [], real),
        (".", current, [], real),
        (deep, deep, ["-C", ".."], real),
    ]:
        monkeypatch.setenv("PWD", str(shown))
        assert origin(cli_json("run", *flags, "Hi", cwd=cwd)["session"])["folder"] == str(kept)


def test_a_shell_left_in_the_removed_release_can_still_go_on(release):
    pause(link_to(old := release("r1")))
    link_to(release("r2"))
    script = 'rm -r "$0"; retinue approve s; retinue run --session s Hi; retinue run Hi'
    done = subprocess.run(["sh", "-c", script, old], cwd=old, capture_output=True, text=True)
    assert done.stdout == "paid in r2\nheard Pay Hi\n"
    assert done.returncode == 2 and "-C" in done.stderr


@pytest.mark.parametrize(
    ("words", "status", "said"),
    [
        (["approve", "s"], 0, "paid in r2"),
        (["deny", "s", "--reason", "too dear"], 0, "too dear"),
        (["answer", "s", "yes"], 2, "approv"),
        (["resume", "s"], 3, "wants to call pay"),
        (["cancel", "s"], 1, "cancelled"),
        (["show", "s"], 0, "paused"),
        (["run", "--session", "s", "Hi"], None, "heard Pay"),
    ],
    ids=lambda value: value[0] if isinstance(value, list) else "",
)
def test_a_later_command_takes_any_folder_but_another_teams(release, words, status, said):
    pause(old := release("r1", "shop"))
    shutil.rmtree(old)
    refused = cli(*words, "-C", other := release("other", "bank"), "--trust", status=2).stderr
    assert "'shop'" in refused and "'bank'" in refused and not (other / "imported").exists()
    done = cli(*words, "-C", release("r2"), status=status)
    assert said in done.stdout + done.stderr and "unrecognized" not in done.stderr


def test_a_link_that_now_leads_to_another_team_is_refused(release):
    pause(current := link_to(release("r1", "shop")))
    link_to(other := release("r2", "bank"))
    assert "'bank'" in cli("approve", "s", status=2).stderr
    assert not (other / "imported").exists()
    with serving(current, "--trust") as http:
        assert listed(http) == [] and approve(http).status_code == 404


def test_a_new_turn_leaves_a_folder_that_exists_only_for_the_same_team(release):
    cli("run", "-C", release("r1", "shop"), "--trust", "--session", "s", "a")
    again = ["run", "--session", "s", "b", "-C"]
    assert "belongs to" in cli(*again, release("unnamed"), "--trust", status=2).stderr
    assert "--trust" in cli(*again, new := release("r2", "shop"), status=2).stderr
    assert not (new / "imported").exists()
    assert cli(*again, new, "--trust").stdout == "heard a b\n"
    assert origin()["folder"] == str(new)


def test_the_working_directory_stands_in_for_a_lost_folder_of_its_name(release):
    pause(old := release("r1", "shop"))
    cli("run", "-C", old, "--session", "untrusted", "a")
    shutil.rmtree(old)
    new, broken = release("r2", "shop"), release("broken", '"')
    for cwd in ("/", release("unnamed"), release("other", "bank"), broken):
        assert "-C DIR" in cli("approve", "s", "--trust", cwd=cwd, status=2).stderr
    for words in (["approve", "s"], ["run", "--session", "s", "Hi"]):
        refused = cli(*words, cwd=new, status=2).stderr
        assert "-C DIR" in refused and "--trust" in refused
    assert cli("run", "--session", "untrusted", "b", cwd=new).stdout == "heard a b\n"
    assert not (new / "imported").exists()
    assert cli("approve", "s", "--trust", cwd=new).stdout == "paid in r2\n"


def test_a_named_team_is_served_from_anywhere_but_a_claim_earns_no_trust(release):
    with serving(old := release("r1", "shop"), "--trust") as http:
        session = begin(http, "Pay")
    shutil.rmtree(old)
    with serving(claimant := release("claimant", "shop")) as http:
        assert listed(http) == http.get("/api/requests").json() == []
        assert approve(http, session).status_code == 404
        assert begin(http) != session
    assert not (claimant / "imported").exists()
    with serving(release("r2", "shop"), "--trust") as http:
        assert begin(http, "Pay") == session
        assert approve(http, session).json()["output"] == "paid in r2"


def test_a_key_starts_one_session_across_a_deploy(release):
    with serving(current := link_to(release("r1"))) as http:
        session = begin(http)
    link_to(release("r2"))
    with serving(current) as http:
        assert [begin(http)] == listed(http) == [session]


def test_what_was_stored_under_a_resolved_path_is_found_through_a_link_and_a_new_name(release):
    with serving(folder := release("r1"), "--trust") as http:
        session = begin(http, "Pay")
    assert session == sha256(f"{folder} k".encode()).hexdigest()[:16]
    with serving(link_to(release("r1", "shop")), "--trust") as http:
        assert listed(http) == [session] == [begin(http, "Pay")]
        assert approve(http, session).json()["output"] == "paid in r1"


async def test_mcp_goes_on_with_its_teams_session_only(release):
    async def send(folder, **arguments):
        write(folder, {"agents/helper.md": "---\ndescription: Helps.\n---\nHelp."})
        async with Client(McpService(Project(folder), Store()).server) as client:
            return await client.call_tool("helper", arguments)

    session = (await send(release("r1", "shop"), prompt="a")).structured_content["session"]
    assert (await send(release("other", "bank"), prompt="x", session=session)).is_error
    moved = await send(release("r2", "shop"), prompt="b", session=session)
    assert moved.content[0].text == "heard a b"


def test_a_chat_continues_in_the_folder_where_it_is_opened(release):
    cli("run", "-C", old := release("r1", "shop"), "--trust", "--session", "mine", "Hi")
    (old / "imported").unlink()
    with continued_chat(new := release("r2", "shop")) as terminal:
        terminal.expect("Leave out --continue")
    with continued_chat(new, "--trust") as terminal:
        terminal.expect("in session mine")
    assert (new / "imported").exists() and not (old / "imported").exists()


@pytest.mark.parametrize("value", ['""', '" shop"', '"shop\\u00a0"', '"sh\\u200bop"', "7"])
def test_a_name_that_would_be_mistaken_is_refused(tmp_path, value):
    write(tmp_path, {"retinue.toml": f"name = {value}"})
    assert "`name`" in cli("run", "Hi", cwd=tmp_path, status=2).stderr


def test_a_name_is_the_same_however_its_accents_are_encoded(release):
    cli("run", "-C", release("r1", "caf\u00e9"), "--session", "s", "a")
    moved = release("r2", "cafe\u0301")
    assert cli("run", "-C", moved, "--session", "s", "b").stdout == "heard a b\n"


def test_the_users_own_settings_name_no_team(release, private_home):
    write(private_home, {".config/retinue/retinue.toml": 'name = "shop"'})
    assert "`name`" in cli("run", "--session", "s", "Hi", cwd=release("r1")).stderr
    assert "name" not in origin()


def test_a_limit_of_infinity_lasts(release):
    names = ("seconds", "tokens", "dollars", "tool_timeout")
    folder = write(release("r1"), {"retinue.toml": "[limits]\ntokens = 1\ntool_timeout = 1e-9"})
    for session in ("s", "served"):
        pause(folder, session, *(f"--limit={name}=inf" for name in names))
    assert origin()["limits"] == dict.fromkeys(names)
    assert cli("approve", "s").stdout == "paid in r1\n"
    assert cli("run", "--session", "s", "Hi").stdout == "heard Pay Hi\n"
    with serving(folder, "--trust") as http:
        assert approve(http, "served").json()["output"] == "paid in r1"
    write(folder, {"retinue.toml": "[limits]\n" + "".join(f"{name} = inf\n" for name in names)})
    pause(folder, "from-file")
    assert cli("approve", "from-file").stdout == "paid in r1\n"


IDS = ["team/42", "a", "a/events", "a/call", "a/b", "a%2Fb", "a b?#", "/é//x/", "a/../b", "100%"]


@pytest.mark.parametrize("prefix", ["", "/agents/v 1"])
async def test_every_route_takes_every_id(release, prefix):
    site = Site(Project(release("r1"), trust=True))
    app = outer = api(site)
    if prefix:
        (outer := FastAPI()).mount(prefix, app)
    spellings = [(id, quote(id, safe="")) for id in IDS] + [
        ("x/y/1", "x/y/1"),
        ("x/y/2", "x/y%2f2"),
    ]
    async with (
        site.host,
        httpx.AsyncClient(transport=httpx.ASGITransport(outer), base_url="http://test") as http,
    ):
        for id, spelt in spellings:
            await site.new(id).send("Pay")
            url = f"{prefix}/api/sessions/{spelt}"
            assert (await http.get(url)).json().get("session") == id
            assert (await http.get(f"{url}/call?path=turn.1")).status_code == 200
            for route, body, status in [
                ("resume", None, 200),
                ("requests/r1/approve", {}, 200),
                ("requests/r1/deny", {}, 409),
                ("requests/r1/answer", {"text": "x"}, 409),
                ("messages", {"prompt": "Hi"}, 200),
                ("cancel", None, 200),
            ]:
                response = await http.post(f"{url}/{route}?wait=true", json=body)
                assert response.status_code == status, (id, route, response.text)
                assert status == 409 or response.json()["session"] == id


def test_an_encoded_slash_tells_a_session_from_anothers_stream(release):
    for session in ("a", "a/events"):
        cli("run", "-C", folder := release("r1"), "--session", session, f"I am {session}")
    with serving(folder) as http:
        assert http.get("/api/sessions/a%2Fevents").json()["output"] == "heard I am a/events"
        for spelt, session in [("a", "a"), ("a%2Fevents", "a/events"), ("a/events", "a/events")]:
            with http.stream("GET", f"/api/sessions/{spelt}/events") as stream:
                first = next(line for line in stream.iter_lines() if line.startswith("data: "))
            assert json.loads(first[6:])["prompt"] == f"I am {session}"
        assert "/api/sessions/{id}/events" in http.get("/openapi.json").json()["paths"]


def bury_under_copies_of(session):
    with closing(sqlite3.connect(Store().location)) as db, db:
        db.row_factory = sqlite3.Row
        row = dict(db.execute("SELECT * FROM sessions WHERE id = ?", [session]).fetchone())
        copies = (row | {"key": None, "id": f"copy-{number}"} for number in range(10_001))
        db.executemany(f"INSERT INTO sessions VALUES (:{', :'.join(row)})", copies)


def test_other_projects_sessions_hide_none_of_ours(release):
    def a2a(http, method, **params):
        body = {"jsonrpc": "2.0", "id": 1, "method": method, "params": params}
        return http.post("/a2a", json=body, headers={"A2A-Version": "1.0"}).json()["result"]

    def send(http, context):
        message = {"messageId": context, "role": "ROLE_USER", "parts": [{"text": "Hi"}]}
        a2a(http, "SendMessage", message=message | {"contextId": context})

    cli("run", "-C", ours := release("ours"), "--trust", "--session", "mine", "Hi")
    with serving(ours, "--trust") as http, serving(release("theirs")) as theirs:
        send(http, "task")
        send(theirs, "foreign")
        bury_under_copies_of("foreign")
        assert listed(http) == ["task", "mine"]
        assert len(http.get("/api/sessions?limit=1&status=done").json()) == 1
        assert [task["id"] for task in a2a(http, "ListTasks")["tasks"]] == ["task"]
    with continued_chat(ours) as terminal:
        terminal.expect("in session mine")
