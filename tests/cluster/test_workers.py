"""Real workers, on a real PostgreSQL and Temporal."""

import asyncio
import json
import logging
import random
import signal
import subprocess
from collections import Counter

import aiohttp
import grpc
import pytest
import services
import trustme
from services import free_port
from support.folders import cli, cli_json, markdown, write
from support.listeners import BEARER, TOKEN, listening
from support.pool import Pool, until

from retinue import Agent, Cluster, Session, Store
from retinue.errors import AlreadyAnswered, ConfigError, KeyReused
from retinue.events import CallStarted, Send, TurnReopened
from retinue.journal import Cursor, Profile

pytestmark = pytest.mark.cluster


@pytest.fixture
def pool(tmp_path, database, temporal, monkeypatch):
    monkeypatch.setenv("RETINUE_STORE", database)
    with Pool(tmp_path / "team", database, temporal.address) as started:
        yield started


async def history_of(pool, session):
    client = await pool.cluster.connect()
    handle = client.get_workflow_handle(pool.cluster.workflow_id(session))
    await handle.result()
    return await handle.fetch_history()


async def test_a_nested_run_pauses_without_a_slot_and_temporal_sees_only_its_id(pool):
    worker = pool.worker("--concurrency", 1)
    first, second = pool.session(), pool.session()
    paused = await asyncio.gather(first.send("a secret"), second.send("b"))
    assert [(r.status, r.pending[0].tool) for r in paused] == [("paused", "pay")] * 2
    history = await history_of(pool, first.id)
    recorded = b"".join(event.SerializeToString() for event in history.events)
    assert first.id.encode() in recorded and b"secret" not in recorded and b"paid" not in recorded
    racing = (pool.session(id=first.id).approve(paused[0].pending[0].id) for _ in range(2))
    ends = await asyncio.gather(*racing, return_exceptions=True)
    assert {getattr(end, "output", type(end)) for end in ends} == {"all done", AlreadyAnswered}
    assert (await first.send("more")).output == (await first.resume()).output == "again"
    assert (await second.cancel()).status == "cancelled"
    assert [pid for _, pid in pool.effects()] == [str(worker.pid)] * 5


def test_the_commands_submit_to_the_pool_from_another_folder(pool, tmp_path):
    worker = pool.worker()
    files = {name: (pool.folder / name).read_bytes() for name in ("tools.py", "retinue.toml")}
    laptop = write(tmp_path / "laptop", files)
    for session in ("s", "t"):
        ran = cli_json("run", "--trust", "--session", session, "go", cwd=laptop, status=3)
        assert ran["pending"][0]["agent"] == "leaf"
    (laptop / "tools.py").unlink()
    assert cli_json("approve", "s")["output"] == "all done"
    assert cli_json("cancel", "t", status=1)["status"] == "cancelled"
    assert {pid for _, pid in pool.effects()} == {str(worker.pid)}


async def test_live_text_reaches_the_submitter_and_a_server_that_only_watches(pool, monkeypatch):
    monkeypatch.setenv("RETINUE_TOKEN", TOKEN)
    whole = "first " + "é\0" * 5000

    async def text_from(http, session):
        text = ""
        async with http.get(f"/api/sessions/{session}/events") as response:
            async for line in response.content:
                event = json.loads(line[6:]) if line.startswith(b"data: ") else {}
                text += event["text"] if event.get("type") == "TextDelta" else ""
                if text:
                    heard.add(id(http))
                if event.get("type") == "TurnFinished":
                    return text

    heard = set()
    words = ("serve", "--agent", "talker")
    with listening(*words, cwd=pool.folder) as one, listening(*words, cwd=pool.folder) as other:
        async with (
            aiohttp.ClientSession(one[-1].split()[-1], headers=BEARER) as submitter,
            aiohttp.ClientSession(other[-1].split()[-1], headers=BEARER) as watcher,
        ):
            accepted = await submitter.post("/api/sessions", json={"prompt": "go"})
            session = (await accepted.json())["session"]
            assert (accepted.status, (await Store().info(session)).status) == (202, "queued")
            readers = asyncio.gather(text_from(submitter, session), text_from(watcher, session))
            pool.worker()
            await until(lambda: len(heard) == 2)  # While the model is still writing.
            pool.open_gate()
            assert await readers == [whole, whole]


async def test_a_worker_goes_by_its_own_trust_and_a_python_senders_run_is_settled_by_id(
    pool, tmp_path
):
    pool.worker()
    flags = ("--queue", pool.cluster.queue, "--temporal", pool.cluster.address, "--agent", "slow")
    laptop = write(tmp_path / "laptop", {"agents/slow.md": markdown(description="A stand-in.")})
    assert cli_json("run", *flags, "go", cwd=laptop)["output"] == "x"
    paused = await pool.session().send("go")
    assert cli_json("approve", paused.session)["output"] == "all done"


async def test_servers_in_two_folders_agree_on_what_is_queued(pool, tmp_path, monkeypatch):
    monkeypatch.setenv("RETINUE_TOKEN", TOKEN)
    files = {name: (pool.folder / name).read_bytes() for name in ("tools.py", "retinue.toml")}
    message = {"messageId": "m", "role": "ROLE_USER", "parts": [{"text": "go"}]}
    params = {"message": message, "configuration": {"returnImmediately": True}}
    asked = {"jsonrpc": "2.0", "id": 1, "method": "SendMessage", "params": params}
    headers, seen = BEARER | {"Idempotency-Key": "k", "A2A-Version": "1.0"}, set()
    for folder in (pool.folder, write(tmp_path / "other", files)):
        with listening("serve", cwd=folder) as lines:
            async with aiohttp.ClientSession(lines[-1].split()[-1], headers=headers) as http:
                sent = await (await http.post("/api/sessions", json={"prompt": "go"})).json()
                task = (await (await http.post("/a2a", json=asked)).json())["result"]["task"]
                seen.add((sent["session"], task["id"], task["status"]["state"]))
    assert [state for *_, state in seen] == ["TASK_STATE_WORKING"]
    assert len(await Store().sessions(status="queued")) == 2


async def test_a_lost_signal_and_an_unreachable_temporal_are_made_good(pool, caplog):
    await Store().journal.submit(
        "lost", Profile("nested"), Cursor(), Send("t", "go"), pool.cluster.queue
    )
    pool.worker()
    astray = Cluster(pool.cluster.queue, f"127.0.0.1:{free_port()}")
    assert (await Session(Agent("nested"), cluster=astray).send("go")).status == "paused"
    assert "is stored, and waits" in caplog.text
    while (await Store().info("lost")).status != "paused":
        await asyncio.sleep(0.1)


async def test_a_drain_ends_the_effect_and_another_worker_goes_on(pool):
    first, session = pool.worker("--port", port := free_port()), pool.session("slow")
    running = asyncio.create_task(session.send("go"))
    await until(pool.effects)
    async with aiohttp.ClientSession(f"http://127.0.0.1:{port}") as http:
        report = await (await http.get("/health")).json()
        assert report == {"status": "ok", "sessions": 1, "concurrency": 100}
        first.terminate()
        await asyncio.sleep(0.2)
        assert (await http.get("/health")).status == 503
    second = pool.worker()
    assert ((await running).output, first.wait(10)) == ("x", 0)
    assert [int(pid) for _, pid in pool.effects()] == [first.pid, second.pid]


@pytest.mark.parametrize("blow", [signal.SIGKILL, signal.SIGSTOP])
async def test_a_lost_workers_session_is_taken_over_and_it_does_nothing_more(pool, blow):
    first, session = pool.worker(), pool.session("gated")
    running = asyncio.create_task(session.send("go"))
    await until(pool.at_gate)
    second = pool.worker()
    first.send_signal(blow)
    await until(lambda: pool.at_gate() == second.pid)
    pool.open_gate()
    assert (await running).output == "w"
    stored = await session.events()
    first.send_signal(signal.SIGCONT)
    await asyncio.sleep(1)
    assert await session.events() == stored
    assert [int(pid) for _, pid in pool.effects()] == [second.pid] * 2


async def test_a_waiting_sender_is_told_why_and_can_cancel(pool, caplog, monkeypatch):
    monkeypatch.setattr("retinue.session.runner.EXPLAIN", 0.1)
    session = pool.session("missing")
    running = asyncio.create_task(session.send("go"))
    await until(lambda: "No worker serves" in caplog.text)
    worker = pool.worker(stderr=subprocess.PIPE, text=True)
    await until(lambda: "could not run it (ConfigError)" in caplog.text)
    assert next(line for line in worker.stderr if "missing" in line)
    assert (await session.cancel()).status == (await running).status == "cancelled"


async def test_a_busy_workflow_continues_as_new(pool):
    pool.worker()
    session = pool.session("gated")
    running = asyncio.create_task(session.send("go"))
    await until(pool.at_gate)
    for _ in range(200):
        await pool.cluster.wake(session.id)
    pool.open_gate()
    await running
    events = (await history_of(pool, session.id)).events
    assert events[0].workflow_execution_started_event_attributes.continued_execution_run_id
    assert len(events) < 30


async def test_tls_and_an_api_key_reach_temporal(pool, temporal, tmp_path, monkeypatch):
    authority, keys = trustme.CA(), set()
    ours, theirs = authority.issue_cert("127.0.0.1"), authority.issue_cert("client.test")

    class Front(grpc.GenericRpcHandler):
        def service(self, called):
            keys.add(dict(called.invocation_metadata).get("authorization"))

            async def forward(request, context):
                try:
                    send = behind.unary_unary(called.method)
                    return await send(request, timeout=context.time_remaining())
                except grpc.aio.AioRpcError as error:
                    await context.abort(error.code(), error.details())

            return grpc.unary_unary_rpc_method_handler(forward)

    front = grpc.aio.server(handlers=[Front()])
    pair = ours.private_key_pem.bytes(), ours.cert_chain_pems[0].bytes()
    port = front.add_secure_port(
        "127.0.0.1:0", grpc.ssl_server_credentials([pair], authority.cert_pem.bytes(), True)
    )
    for name, pem in [
        ("SERVER_CA_CERT", authority.cert_pem),
        ("CLIENT_CERT", theirs.cert_chain_pems[0]),
        ("CLIENT_KEY", theirs.private_key_pem),
    ]:
        pem.write_to_path(tmp_path / name)
        monkeypatch.setenv(f"TEMPORAL_TLS_{name}_PATH", str(tmp_path / name))
    monkeypatch.setenv("TEMPORAL_API_KEY", "a-key")
    async with grpc.aio.insecure_channel(temporal.address) as behind:
        await front.start()
        pool.cluster = Cluster(pool.cluster.queue, f"127.0.0.1:{port}")
        worker = pool.worker("--queue", pool.cluster.queue, "--temporal", pool.cluster.address)
        assert (await pool.session().send("go")).status == "paused"
        worker.kill()
        await front.stop(0)
    assert keys == {"Bearer a-key"}


def test_mistakes_in_the_set_up_are_named(pool, tmp_path):
    with pytest.raises(ConfigError, match="postgresql:// URL"):
        Session(Agent("a"), store=tmp_path / "s", cluster=pool.cluster)
    assert "--trust" in cli("worker", "--queue", "q", cwd=pool.folder, status=2).stderr
    assert "needs a queue" in cli("worker", cwd=tmp_path, status=2).stderr
    astray = ("--queue", "q", "--temporal", f"127.0.0.1:{free_port()}")
    assert "cannot be used" in cli("worker", *astray, cwd=tmp_path, status=1).stderr
    write(pool.folder, {"retinue.toml": "[cluster]\naddress = 'x'"})
    assert "`queue`" in cli("worker", "--trust", cwd=pool.folder, status=2).stderr


async def test_a_key_is_checked_while_its_message_is_still_queued(pool):
    first = asyncio.create_task(pool.session(id="s").send("go", key="k"))
    while not await Store(pool.store).sessions(status="queued"):
        await asyncio.sleep(0.02)
    with pytest.raises(KeyReused):
        await pool.session(id="s").send("another", key="k")
    pool.worker()
    (request,) = (await first).pending
    assert (await pool.session(id="s").approve(request.id)).status == "done"


@pytest.mark.timeout(400)
async def test_200_sessions_while_workers_and_both_servers_fail(tmp_path, postgres, temporal):
    logging.getLogger("psycopg").setLevel(logging.ERROR)
    dice, acknowledged = random.Random(1), {}

    async def user(number):
        await asyncio.sleep(number * 0.15)
        session, heard = pool.session(id=f"s{number}"), acknowledged.setdefault(f"s{number}", [])
        action = session.send("go")
        while True:
            heard += [event async for event in session.stream(action) if event.seq]
            result = await session.result()
            if not (approvals := [r for r in result.pending if r.kind == "approval"]):
                return result
            action = session.approve(approvals[0].id)

    async def havoc():
        for blow in ("kill", "freeze", database, "kill", scheduler, "freeze", "kill"):
            await asyncio.sleep(dice.uniform(2, 5))
            if isinstance(blow, services.Service):
                blow.stop(signal.SIGQUIT if blow is database else signal.SIGKILL)
                await asyncio.to_thread(blow.start)
                continue
            victim = workers.pop(dice.randrange(3))
            victim.send_signal(signal.SIGKILL if blow == "kill" else signal.SIGSTOP)
            asyncio.get_running_loop().call_later(12, victim.send_signal, signal.SIGCONT)
            workers.append(pool.worker())

    with (
        services.Postgres() as database,
        services.Temporal() as scheduler,
        Pool(tmp_path, database.new_database(), scheduler.address) as pool,
    ):
        workers = [pool.worker() for _ in range(3)]
        _, *results = await asyncio.gather(havoc(), *map(user, range(200)))
        stored = {session: await Store(pool.store).events(session) for session in acknowledged}
    ran = Counter(key for key, _ in pool.effects())
    assert set(ran.values()) == {1}
    started, waits = set(), []
    for result, (session, events) in zip(results, stored.items(), strict=True):
        assert acknowledged[session] == events
        effects = {e.path for e in events if isinstance(e, CallStarted) and e.kind == "effect"}
        started |= {f"{session}/{path}" for path in effects}
        if result.status == "done":
            assert len(effects) == 3 and all(ran[f"{session}/{path}"] for path in effects)
        else:
            assert result.status == "paused" and result.pending
            assert all(r.kind == "unknown-outcome" and r.path in effects for r in result.pending)
        waits += [
            event.time - events[event.seq - 2].time
            for event in events
            if isinstance(event, TurnReopened)
        ]
    assert waits and ran.keys() <= started
    print(Counter(r.status for r in results), f"{len(waits)} takeovers, {max(waits):.1f} s at most")
