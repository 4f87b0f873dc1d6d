import asyncio
import socket
import uuid

import httpx
import pytest
import uvicorn
from a2a import types
from a2a.client import ClientConfig, create_client
from a2a.server.agent_execution import AgentExecutor
from a2a.server.request_handlers import DefaultRequestHandler
from a2a.server.routes import create_agent_card_routes, create_jsonrpc_routes
from a2a.server.tasks import InMemoryTaskStore, TaskUpdater
from a2a.utils.errors import InvalidParamsError, TaskNotFoundError
from services import free_port
from starlette.applications import Starlette
from support.agents import echo, scripted
from support.folders import (
    PAYMENT,
    PURCHASE,
    cli,
    cli_json,
    example,
    ledger,
    markdown,
    start,
    wait_until,
    write,
)
from support.listeners import BEARER, TOKEN, listening
from support.server import Raw

from retinue import Session, Tasks, TextDelta
from retinue.protocols.a2a import RemoteAgent, State
from retinue.testing import call


@pytest.fixture(autouse=True)
def token(private_home, monkeypatch):
    monkeypatch.setenv("RETINUE_TOKEN", TOKEN)


def message(text, **ids):
    sent = types.Message(
        message_id=uuid.uuid4().hex, role=types.Role.ROLE_USER, parts=[types.Part(text=text)], **ids
    )
    return types.SendMessageRequest(message=sent)


async def test_the_sdk_client_against_our_server(tmp_path, server):
    shop = example("purchase", tmp_path)
    server.scripts = PURCHASE | {"purchase assistant": [*PURCHASE["purchase assistant"], "Welcome"]}
    with listening("serve", cwd=shop) as lines:
        url = lines[-1].split()[-1]
        async with httpx.AsyncClient(headers=BEARER) as http:
            assert (
                await http.get(f"{url}/.well-known/agent-card.json", headers={"Authorization": ""})
            ).status_code == 401
            client = await create_client(url, ClientConfig(httpx_client=http))
            first = message("Buy")
            events = [event async for event in client.send_message(first)]
            task_id, last = events[0].task.id, events[-1]
            states = (last.task.status.state, last.status_update.status.state)
            assert State.TASK_STATE_AUTH_REQUIRED in states
            for again in (first, message("I approve", task_id=task_id)):
                (event,) = [event async for event in client.send_message(again)]
                assert (event.task.id, ledger(shop)) == (task_id, [])
            await asyncio.to_thread(cli, "approve", task_id)
            done = await client.get_task(types.GetTaskRequest(id=task_id))
            assert "Paid 24.90" in done.artifacts[0].parts[0].text and ledger(shop) == [PAYMENT]
            with pytest.raises(TaskNotFoundError):
                await client.get_task(types.GetTaskRequest(id="other"))
            old = {
                "kind": "message",
                "messageId": "m",
                "role": "user",
                "contextId": task_id,
                "parts": [{"kind": "text", "text": "Thanks"}],
            }
            body = {"jsonrpc": "2.0", "id": 1, "method": "message/send", "params": {"message": old}}
            async with httpx.AsyncClient(headers=BEARER) as plain:  # With no version header.
                reply = (await plain.post(f"{url}/a2a", json=body)).json()
            assert (answer := reply.get("result")), reply
            assert (answer["status"]["state"], answer["artifacts"][0]["parts"][0]["text"]) == (
                "completed",
                "Welcome",
            )
            assert len((await client.list_tasks(types.ListTasksRequest())).tasks) == 1


class Painter(AgentExecutor):
    """Asks for a colour, then paints in two pieces; or, given `wait`, goes on until cancelled."""

    def __init__(self):
        self.heard, self.cancelled = [], asyncio.Event()

    async def execute(self, context, queue):
        self.heard.append(text := context.get_user_input())
        updater = TaskUpdater(queue, context.task_id, context.context_id)
        if not context.current_task:
            status = types.TaskStatus(state=State.TASK_STATE_SUBMITTED)
            await queue.enqueue_event(
                types.Task(id=context.task_id, context_id=context.context_id, status=status)
            )
            if text == "spill":
                photo = types.Part(raw=b"\xff", filename="a.png", media_type="image/png")
                await updater.add_artifact([types.Part(raw=b"half "), photo])
                return await updater.failed(updater.new_agent_message([types.Part(text="Spilt.")]))
            await asyncio.sleep(30 * (text == "wait"))
            return await updater.requires_input(
                updater.new_agent_message([types.Part(text="Colour?")])
            )
        await updater.start_work()
        for piece in ("painted ", text):
            await asyncio.sleep(0.5)
            await updater.add_artifact(
                [types.Part(text=piece)], artifact_id="a", append=piece == text
            )
        await updater.complete()

    async def cancel(self, context, queue):
        self.cancelled.set()
        await TaskUpdater(queue, context.task_id, context.context_id).cancel()


@pytest.fixture
async def painter():
    listener, executor = socket.create_server(("127.0.0.1", 0)), Painter()
    url = f"http://127.0.0.1:{listener.getsockname()[1]}"
    interface = types.AgentInterface(
        url=f"{url}/rpc", protocol_binding="JSONRPC", protocol_version="1.0"
    )
    unused = types.AgentInterface(url="127.0.0.1:0", protocol_binding="GRPC")
    card = types.AgentCard(
        name="p",
        supported_interfaces=[interface, unused],
        capabilities=types.AgentCapabilities(streaming=True),
    )
    handler = DefaultRequestHandler(executor, InMemoryTaskStore(), card)
    app = Starlette(
        routes=[*create_agent_card_routes(card), *create_jsonrpc_routes(handler, "/rpc")]
    )
    server = uvicorn.Server(uvicorn.Config(app, log_level="error", timeout_graceful_shutdown=1))
    serving = asyncio.create_task(server.serve([listener]))
    yield RemoteAgent("painter", url, headers=BEARER), executor
    server.should_exit = True
    await serving


@pytest.mark.parametrize("background", [False, True])
async def test_an_sdk_server_as_our_remote_agent(painter, background):
    remote, executor = painter
    task = call("Task", prompt="paint", subagent_type="painter", run_in_background=True)
    steps = [task, "started"] if background else [call("painter", context="paint")]
    main = scripted(
        "main", *steps, lambda request: request.messages[-1].text, tools=[remote, Tasks([remote])]
    )
    assert (await Session(main, id="s").send("go")).pending[0].message == "Colour?"
    session = Session(main, id="s")
    events = [event async for event in session.stream(session.answer(None, "red"))]
    assert "painted red" in (await session.result()).output and executor.heard == ["paint", "red"]
    assert "red" in [
        event.text for event in events if isinstance(event, TextDelta) and event.parent
    ]


async def test_a_failed_task_gives_its_files_and_its_reason(painter):
    main = scripted("main", call("painter", context="spill"), echo, tools=[painter[0]])
    assert "half [a.png: image/png]\n\nSpilt." in (await Session(main).send("go")).output


async def test_a_cancel_reaches_the_remote_task(painter):
    remote, executor = painter
    session = Session(scripted("main", call("painter", context="wait"), echo, tools=[remote]))
    async for event in session.stream("go"):
        if getattr(event, "tool", "") == "a2a_follow":
            await session.cancel()
    assert executor.cancelled.is_set()


def test_two_processes_are_killed_and_the_answer_completes_the_task_once(tmp_path, server):
    port = free_port()
    effect = "from retinue import tool\n@tool\ndef paint(colour: str):\n"
    effect += "    open('effects', 'a').write(colour)"
    far = write(
        tmp_path / "far",
        {
            "tools.py": effect,
            "agents/p.md": markdown("FAR", description="P.", tools="AskUserQuestion, paint"),
        },
    )
    card = f"http://127.0.0.1:{port}/.well-known/agent-card.json"
    remote = markdown(
        "",
        description="Paints.",
        kind="remote",
        agent_card_url=card,
        auth="{type: http, token: $RETINUE_TOKEN}",
    )
    near = write(tmp_path / "near", {"agents/painter.md": remote})
    server.scripts = {
        "FAR": [
            lambda _: (
                Raw([], stall=30)
                if len(server.seen_by("FAR")) == 1
                else call("AskUserQuestion", questions=[{"question": "Colour?"}])
            ),
            lambda seen: call("paint", colour=seen.results[0].split()[-1]),
            "PAINTED",
        ],
        "": [call("Task", prompt="paint", subagent_type="painter"), lambda seen: seen.results[0]],
    }
    with (
        listening("serve", "--agent", "p", cwd=far, port=port),
        start("run", "--trust", "--session", "s", "go", cwd=near) as process,
    ):
        wait_until(lambda: server.seen_by("FAR") and "a2a_follow" in cli("show", "s").stdout)
        process.kill()
    with listening("serve", "--agent", "p", cwd=far, port=port):
        assert cli_json("resume", "s", status=3)["pending"][0]["message"] == "Colour?"
    with listening("serve", "--agent", "p", cwd=far, port=port):
        assert "PAINTED" in cli("answer", "s", "red").stdout
    assert (far / "effects").read_text() == "red" and len(
        cli_json("sessions", "--owner", "a2a")
    ) == 1


async def test_a_message_that_is_sent_twice_counts_once(tmp_path, server):
    ask = call("AskUserQuestion", questions=[{"question": "Which?"}])
    server.scripts[""] = ["first", ask, ask, "second"]
    with listening("serve", cwd=tmp_path) as lines:
        async with httpx.AsyncClient(headers=BEARER) as http:
            config = ClientConfig(streaming=False, httpx_client=http)
            client = await create_client(lines[-1].split()[-1], config)

            async def twice(request):
                return [e.task for _ in "12" async for e in client.send_message(request)]

            assert [t.id for t in await twice(message("a", context_id="c"))] == ["c", "c"]
            assert [t.id for t in await twice(message("b", context_id="c"))] == ["c~2", "c~2"]
            _, task = await twice(message("blue", task_id="c~2"))
    assert task.status.state == State.TASK_STATE_INPUT_REQUIRED and len(server.requests) == 3


async def test_tasks_are_listed_in_pages_and_keep_to_their_context(tmp_path, server):
    server.scripts[""] = ["done"]
    with listening("serve", cwd=tmp_path) as lines:
        async with httpx.AsyncClient(headers=BEARER) as http:
            config = ClientConfig(streaming=False, httpx_client=http)
            client = await create_client(lines[-1].split()[-1], config)

            async def listed(**asked):
                page = await client.list_tasks(types.ListTasksRequest(page_size=2, **asked))
                found = [task.id + "+" * len(task.artifacts) for task in page.tasks]
                return found, page.next_page_token, page.total_size

            for context in "abc":
                await anext(client.send_message(message("go", context_id=context)))
            assert await listed() == (["c", "b"], "2", 3)
            assert await listed(page_token="2") == (["a"], "", 3)
            assert await listed(context_id="a", include_artifacts=True) == (["a+"], "", 1)
            assert await listed(status=State.TASK_STATE_WORKING) == ([], "", 0)
            with pytest.raises(InvalidParamsError):
                await listed(page_token="x")
            with pytest.raises(InvalidParamsError, match="another context"):
                await anext(client.send_message(message("go", task_id="a", context_id="b")))


async def test_keys_stay_out_of_errors_and_a_wait_for_the_far_operator_is_told(
    tmp_path, server, caplog
):
    shop, server.scripts = example("purchase", tmp_path), dict(PURCHASE)

    def asking(url, token):
        remote = RemoteAgent("far", url, headers={"Authorization": f"Bearer {token}\n"})
        return Session(scripted("main", call("far", context="Buy"), echo, tools=[remote])).send(
            "go"
        )

    with listening("serve", cwd=shop) as lines:
        url = f"{lines[-1].split()[-1]}?key=hush"
        refused = (await asking(url, "hush")).output
        assert "HTTP 401" in refused and "hush" not in refused
        buying = asyncio.create_task(asking(url, TOKEN))
        await asyncio.to_thread(wait_until, lambda: "retinue approve" in caplog.text)
        await asyncio.to_thread(cli, "approve", cli_json("sessions", "--owner", "a2a")[0]["id"])
        assert "Paid 24.90" in (await buying).output
