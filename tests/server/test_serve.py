"""The HTTP API of `retinue serve`, and a service of one's own."""

import asyncio
import json
import shutil
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager, suppress

import httpx
import pytest
import uvicorn
from services import free_port
from support.folders import (
    PAYMENT,
    PURCHASE,
    cli,
    cli_json,
    example,
    ledger,
    start,
    wait_until,
    write,
)
from support.listeners import BEARER, TOKEN, listening
from support.server import Raw

from retinue.project import Project
from retinue.server.api import api
from retinue.server.site import Site
from retinue.testing import call


@pytest.fixture
def shop(tmp_path, server, monkeypatch):
    monkeypatch.setenv("RETINUE_TOKEN", TOKEN)
    monkeypatch.setenv("RETINUE_A2A_TOKEN", "for-agents")
    server.scripts = dict(PURCHASE)
    return example("purchase", tmp_path)


@contextmanager
def serving(folder):
    with (
        listening("serve", cwd=folder) as lines,
        httpx.Client(base_url=lines[-1].split()[-1], headers=BEARER, timeout=30) as http,
    ):
        yield http


def events_until(http, session, last_type, after=0):
    found, headers = [], {"Last-Event-ID": str(after)}
    with http.stream("GET", f"/api/sessions/{session}/events", headers=headers) as response:
        for line in response.iter_lines():
            if line.startswith("data: "):
                found.append(json.loads(line[6:]))
                if found[-1]["type"] == last_type:
                    return found


def test_repeats_start_nothing_twice_and_a_stream_resumes(shop):
    with serving(shop) as http, ThreadPoolExecutor() as pool:

        def twice(path, **options):
            return list(pool.map(lambda _: http.post(path, **options), "12"))

        started = twice("/api/sessions", json={"prompt": "Buy"}, headers={"Idempotency-Key": "k"})
        (session,) = {response.json()["session"] for response in started}
        before = events_until(http, session, "Asked")
        (request,) = http.get("/api/requests").json()
        approve = f"/api/sessions/{session}/requests/{request['id']}/approve"
        unfit = http.post(approve, json={"arguments": PAYMENT | {"price": "abc"}})
        assert unfit.status_code == 422 and "price" in unfit.text
        approvals = twice(approve, json={})
        assert sorted(response.status_code for response in approvals) == [202, 409]
        after = events_until(http, session, "TurnFinished", before[-1]["seq"])
        places = [event["seq"] for event in before + after if "seq" in event]
        assert places == list(range(1, len(places) + 1))
        (turn,) = http.get(f"/api/sessions/{session}").json()["turns"]
        assert "Paid 24.90" in turn["html"][-1] and ledger(shop) == [PAYMENT]


def test_only_the_shell_answers_without_the_operators_token(shop):
    with serving(shop) as http:
        paths = http.get("/openapi.json").json()["paths"]
        routes = [(method, path) for path in paths for method in paths[path] if path != "/health"]
        assert len(routes) > 10
        for given in ("", "Bearer wrong", "Bearer for-agents"):
            for method, path in [*routes, ("get", "/openapi.json"), ("get", "/console/x")]:
                response = http.request(method, path, headers={"Authorization": given})
                assert response.status_code == 401, path
        card = "/.well-known/agent-card.json"
        assert http.get(card, headers={"Authorization": "Bearer for-agents"}).is_success
        for path in ("/", "/health", "/console/main.js"):
            response = http.get(path, headers={"Authorization": ""})
            assert response.is_success
            assert "default-src 'self'" in response.headers["content-security-policy"]
        assert http.get("/", headers={"Host": "other.example"}).status_code == 421
        assert http.get("/api/team", headers={"Origin": "http://other.example"}).status_code == 403
        assert http.post("/api/sessions", json={"prompt": "x" * 2**22}).status_code == 413


def test_a_killed_servers_sessions_go_on_under_their_own_rules(shop, server, tmp_path):
    cli(
        "run", "--trust", "--deny", "find-product", "--session", "strict", "Buy", cwd=shop, status=3
    )
    other = example("purchase", write(tmp_path / "other", {"x": ""}))
    cli("run", "--trust", "--session", "foreign", "Buy", cwd=other, status=3)
    server.scripts, asked = {"": [Raw([], stall=30)]}, len(server.requests)
    with serving(shop) as http:
        session = http.post("/api/sessions", json={"prompt": "Buy"}).json()["session"]
        wait_until(lambda: len(server.requests) > asked)
    server.scripts = PURCHASE | {"purchase assistant": PURCHASE["purchase assistant"] * 2}
    with serving(shop) as http:
        wait_until(lambda: http.get(f"/api/sessions/{session}").json()["status"] == "paused")
        assert {row["id"] for row in http.get("/api/sessions").json()} == {session, "strict"}
        assert http.post("/api/sessions/foreign/cancel").status_code == 404
        server.scripts["purchase assistant"] = lambda seen: (
            "end" if seen.replies > 2 else call("marketplace", product="lamp")
        )
        again = http.post("/api/sessions/strict/messages?wait=true", json={"prompt": "Again"})
        assert again.json()["output"] == "end"
    assert (
        "find-product" not in server.seen_by("Look the product up")[-1].tools
        or again.json()["denied"]
    )


CHARGE = """
    import time
    from retinue import tool

    @tool(once=True)
    def charge() -> str:
        with open("charges", "a") as file:
            file.write("x")
        time.sleep(60)
"""


def test_a_kill_during_an_effect_with_a_message_queued_charges_once(shop, server, tmp_path):
    folder = write(tmp_path / "till", {"tools.py": CHARGE})
    server.scripts = {"": [call("charge"), call("charge"), "It is being looked into."]}
    with serving(folder) as http:
        session = http.post("/api/sessions", json={"prompt": "Charge"}).json()["session"]
        wait_until((folder / "charges").exists)
        assert http.post(f"/api/sessions/{session}/messages", json={"prompt": "Well?"}).is_success
    with serving(folder) as http:
        wait_until(lambda: http.get(f"/api/sessions/{session}").json()["status"] == "paused")
        assert http.get(f"/api/sessions/{session}").json()["output"] == "It is being looked into."
        assert [row["kind"] for row in http.get("/api/requests").json()] == ["unknown-outcome"]
    assert (folder / "charges").read_text() == "x"


def test_a_server_whose_folder_is_removed_uses_no_approval_up(shop):
    with serving(shop) as http:
        paused = http.post("/api/sessions?wait=true", json={"prompt": "Buy"}).json()
        shutil.rmtree(shop)
        refused = http.post(f"/api/sessions/{paused['session']}/requests/r1/approve", json={})
        assert refused.status_code == 422 and "Restart" in refused.text
        assert (len(http.get("/api/requests").json()), http.get("/health").status_code) == (1, 503)


def test_of_racing_requests_with_one_key_and_different_prompts_one_is_taken(shop, server):
    server.scripts = {"": [lambda seen: seen.prompts[0]]}
    with serving(shop) as http, ThreadPoolExecutor() as pool:

        def post(key, prompt):
            headers = {"Idempotency-Key": key}
            return http.post("/api/sessions", json={"prompt": prompt}, headers=headers).status_code

        for key in "abcdefgh":
            assert sorted(pool.map(post, key * 3, "xyz")) == [202, 409, 409]


def test_a_quiet_session_answers_a_repeat_and_a_stop_is_clean(shop, server):
    server.scripts = {"": [Raw([], stall=60)]}
    with start("serve", "--trust", "--port", 0, cwd=shop) as process:
        url = next(line for line in process.stderr if line.startswith("Listening")).split()[-1]
        with httpx.Client(
            base_url=url, headers=BEARER | {"Idempotency-Key": "k"}, timeout=20
        ) as http:
            sent = [http.post("/api/sessions", json={"prompt": word}) for word in "aab"]
            with http.stream("GET", f"/api/sessions/{sent[0].json()['session']}/events") as stream:
                process.terminate()
                assert b"TurnStarted" in stream.read()
        assert "Traceback" not in process.stderr.read()
    assert [response.status_code for response in sent] == [202, 202, 409]
    assert cli_json("sessions")[0]["status"] == "interrupted"


def test_a_project_builds_deps(tmp_path, server):
    code = "from retinue import Context, tool\nDEPS = lambda owner: f'deps of {owner}'\n"
    code += "@tool\ndef mine(ctx: Context):\n    return ctx.deps"
    server.scripts[""] = [call("mine"), lambda seen: seen.results[0]]
    folder = write(tmp_path, {"tools.py": code})
    assert cli("run", "--trust", "go", cwd=folder).stdout == "deps of None\n"
    write(folder, {"tools.py": "import retinue\nDEPS = lambda owner: 1 / 0"})
    assert (
        "DEPS raised ZeroDivisionError" in cli("run", "--trust", "go", cwd=folder, status=1).stderr
    )


def test_schemathesis_finds_no_server_error(shop, tmp_path):
    with serving(shop) as http:
        flags = "--checks not_a_server_error --max-examples 10 --seed 1 --phases fuzzing"
        command = ["schemathesis", "run", str(http.base_url.join("openapi.json")), *flags.split()]
        command += ["-H", f"Authorization: Bearer {TOKEN}", "--exclude-path-regex", "/events$"]
        done = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:]


@contextmanager
def webapp(folder):
    port = free_port()
    command = [sys.executable, "-m", "uvicorn", "app:app", "--port", str(port)]
    with (
        subprocess.Popen(command, cwd=folder) as process,
        httpx.Client(base_url=f"http://127.0.0.1:{port}") as http,
    ):

        def is_up():
            with suppress(httpx.TransportError):
                return http.get("/inbox")

        try:
            wait_until(is_up)
            yield http
        finally:
            process.terminate()


def test_the_webapp_keeps_two_users_apart_over_two_processes(tmp_path, server, monkeypatch):
    users = {name: {"name": name, "iban": f"IBAN-{name}"} for name in "ab"}
    monkeypatch.setenv("SHOP_USERS", json.dumps(users))
    server.scripts[""] = [call("pay", product="desk lamp"), lambda seen: seen.results[0]]
    folder = example("webapp", tmp_path)
    a, b = ({"Authorization": f"Bearer {name}", "Idempotency-Key": "1"} for name in "ab")
    with webapp(folder) as one, webapp(folder) as two, ThreadPoolExecutor() as pool:
        for http, user in ((one, a), (two, a), (one, b)):
            assert http.post("/orders", json={"prompt": "Buy"}, headers=user).status_code == 202
        (waiting,) = wait_until(lambda: two.get("/inbox", headers=a).json())
        path = f"/orders/{waiting['order']}"
        approve = f"{path}/approve/{waiting['request']}"
        assert one.post(approve, headers=b).status_code == 404
        clicks = pool.map(lambda http: http.post(approve, headers=a).status_code, (one, two))
        assert sorted(clicks) == [202, 409]
        wait_until(lambda: one.get(path, headers=a).json()["output"])
        assert len(wait_until(lambda: two.get("/inbox", headers=b).json())) == 1
    assert ledger(folder) == [{"product": "desk lamp", "iban": "IBAN-a"}]


async def test_a_quiet_stream_is_kept_alive(shop, monkeypatch):
    monkeypatch.setattr("retinue.server.api.KEEP_ALIVE", 0.05)
    site = Site(Project(shop, trust=True))
    await site.new("s").send("Buy")
    with socket.create_server(("127.0.0.1", 0)) as listener:
        server = uvicorn.Server(uvicorn.Config(api(site), log_level="error"))
        serving = asyncio.create_task(server.serve([listener]))
        url = f"http://127.0.0.1:{listener.getsockname()[1]}/api/sessions/s/events"
        async with asyncio.timeout(10), httpx.AsyncClient() as http, http.stream("GET", url) as got:
            async for line in got.aiter_lines():
                if line.startswith(": ping"):
                    break
        server.should_exit = True
        await serving
    assert line.startswith(": ping")
