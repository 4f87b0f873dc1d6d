import asyncio
import json
import os
import shutil
import socket
import sys
from pathlib import Path

import httpx2
import pytest
import uvicorn
from mcp import Client, MCPError, StdioServerParameters, types
from mcp.client.streamable_http import streamable_http_client
from mcp.server.lowlevel import Server
from starlette.responses import Response
from support.agents import echo, results, scripted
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
from support.listeners import listening
from support.server import Raw

from retinue import Permissions, Session, Store
from retinue.errors import InvalidAnswer
from retinue.protocols.mcp import Mcp
from retinue.testing import call

PEER = {"command": sys.executable, "args": [str(Path(__file__).parents[1] / "support/mcp_peer.py")]}


@pytest.fixture
def connect():
    made = []
    yield lambda servers, **options: made.append(Mcp(servers, **options)) or made[-1]
    for one in made:
        one.close()


@pytest.fixture
def everything():
    if not (program := shutil.which("mcp-server-everything")) and not os.environ.get("CI"):
        pytest.skip("@modelcontextprotocol/server-everything is not on PATH")
    return {"command": program, "args": ["stdio"]}


def allowed(agent, **options):
    return Session(agent, hooks=[Permissions(allow="mcp__all mcp__peer__*")], **options)


def test_servers_from_files_start_only_when_trusted_ask_and_are_gone_at_exit(
    tmp_path, server, monkeypatch
):
    monkeypatch.setenv("OPENAI_API_KEY", "hush")
    monkeypatch.setenv("MINE", "given")
    servers = {"time": {"command": "mcp-server-time"}, "dead": {"command": "false"}}
    inline = json.dumps([{"peer": PEER | {"env": {"GIVEN": "${MINE}"}}}])
    agent = markdown(description="A.", tools="mcp__time__convert_*", mcpServers=inline)
    write(tmp_path, {".mcp.json": json.dumps(servers), "agents/a.md": agent})
    convert = call(
        "mcp__time__convert_time", source_timezone="UTC", time="12:00", target_timezone="Asia/Tokyo"
    )
    server.scripts[""] = [[convert, call("mcp__peer__facts")], lambda seen: "|".join(seen.results)]
    assert "MCP servers" in cli("run", "--agent", "a", "go", cwd=tmp_path).stderr
    assert server.requests[0].tools == []
    flags = ["--agent", "a", "--trust", "--allow", "mcp__time", "--session", "s"]
    assert cli("run", *flags, "go", cwd=tmp_path, status=3).stderr.count("dead is left out") == 1
    converted, facts = cli("approve", "s").stdout.split("|")
    pid, *environment = facts.split()
    assert "T21:00" in converted and environment == ["given", "None"]
    assert not os.path.exists(f"/proc/{pid}")
    assert "mcp__time__get_current_time" not in server.requests[-1].tools


async def test_text_images_structured_results_resources_and_bad_arguments(connect, everything):
    calls = [
        call("mcp__all__get-sum", a=1, b=2),
        call("mcp__all__get-sum", a="x", b=2),
        call("mcp__all__get-tiny-image"),
        call("mcp__all__get-structured-content", location="Chicago"),
        call("mcp__all__read_resource"),
    ]

    def read_one(request):
        return call("mcp__all__read_resource", uri=results(request)[-1].split()[0])

    agent = scripted("main", calls, read_one, "end", tools=[connect({"all": everything})])
    await allowed(agent).send("go")
    request = agent.model.requests[-1]
    total, bad, _, structured, _, resource = results(request)
    assert (
        "is 3" in total and "'x' is not of type" in bad and "temperature" in json.loads(structured)
    )
    assert request.messages[4].media[0].data.startswith(b"\x89PNG") and len(resource) > 100


@pytest.mark.parametrize("restarted", [False, True])
async def test_an_older_servers_question_is_durable(connect, everything, restarted):
    def agent(servers):
        return scripted(
            "main", call("mcp__all__trigger-elicitation-request"), echo, tools=[servers]
        )

    servers = connect({"all": everything})
    (request,) = (await allowed(agent(servers), id="s").send("go")).pending
    assert request.kind == "question" and "calls the tool again" in request.message
    session = allowed(agent(connect({"all": everything}) if restarted else servers), id="s")
    with pytest.raises(InvalidAnswer, match="name"):
        await session.answer(None, '{"name": 1}')
    assert "Blue Team" in (await session.answer(None, "Blue Team")).output


async def test_a_stateless_servers_question_and_a_crash(connect):
    steps = [call(f"mcp__peer__{name}") for name in ("paint", "facts", "crash", "facts")]
    agent = scripted("main", *steps, "end", tools=[connect({"peer": PEER})])
    assert (await allowed(agent, id="s").send("go")).pending[0].message.startswith("Which colour?")
    await allowed(agent, id="s").answer(None, "red")
    painted, before, crashed, after = results(agent.model.requests[-1])
    assert painted == "painted red" and crashed.startswith("Outcome unknown")
    assert before.split()[0] != after.split()[0] and after.split()[0].isdigit()


async def test_under_dont_ask_a_servers_question_is_declined(connect):
    agent = scripted("main", call("mcp__peer__paint"), echo, tools=[connect({"peer": PEER})])
    rules = Permissions(mode="dontAsk", allow="mcp__peer")
    result = await Session(agent, hooks=[rules]).send("go")
    assert (result.status, "Which colour?" in result.denied[0].reason) == ("done", True)


async def test_a_slow_server_costs_a_warning_and_many_tools_are_searched(connect, caplog):
    slow = connect({"slow": {"command": "sleep", "args": ["60"]}}, start_timeout=0.2)
    many = connect({"peer": PEER | {"args": [*PEER["args"], "150"]}})
    steps = [call("search_tools", query="topic77"), call("mcp__peer__extra_77"), echo]
    agent = scripted("main", *steps, tools=[slow, many])
    assert (await allowed(agent).send("go")).output == "extra"
    assert [spec.name for spec in agent.model.requests[0].tools] == ["search_tools"]
    assert "slow is left out: it did not start (no answer in 0.2 s)" in caplog.text


EITHER = {
    "type": "object",
    "oneOf": [
        {"properties": {"by": {"const": by}, by: {"type": "string"}}, "required": ["by", by]}
        for by in ("id", "name")
    ],
}


@pytest.fixture
async def older(connect):
    """A server with sessions, over HTTP. With it comes each session that has found a thing."""

    async def tools(context, params):
        return types.ListToolsResult(tools=[types.Tool(name="find", input_schema=EITHER)])

    async def find(context, params):
        if params.arguments.get("id") == "busy":
            raise MCPError(-32000, "Try later.")
        found.append(context.request.headers["mcp-session-id"])
        return types.CallToolResult(content=[types.TextContent(text="found")])

    async def resources(context, params):
        name, following = ("b", None) if params and params.cursor else ("a", "next")
        listed = [types.Resource(name=name, uri=f"note://{name}")]
        return types.ListResourcesResult(resources=listed, next_cursor=following)

    async def app(scope, receive, send):
        """It refuses the stateless protocol, and forgets a session once that has found a thing."""
        headers = {key.decode(): value.decode() for key, value in scope.get("headers", ())}
        stateless = headers.get("mcp-protocol-version", "") >= "2026"
        if stateless or headers.get("mcp-session-id") in found:
            return await Response(status_code=404)(scope, receive, send)
        await inner(scope, receive, send)

    peer, found = (
        Server("older", on_list_tools=tools, on_call_tool=find, on_list_resources=resources),
        [],
    )
    inner, listener = peer.streamable_http_app(), socket.create_server(("127.0.0.1", 0))
    server = uvicorn.Server(uvicorn.Config(app, log_level="critical", timeout_graceful_shutdown=1))
    serving = asyncio.create_task(server.serve([listener]))
    ours = connect({"peer": {"url": f"http://127.0.0.1:{listener.getsockname()[1]}/mcp"}})
    await asyncio.to_thread(ours.tools)
    yield ours, found
    await asyncio.to_thread(ours.close)
    server.should_exit = True
    await serving


async def test_a_union_at_the_top_a_servers_own_error_a_lost_session_and_pages(older):
    ours, found = older
    given = [{"by": "id"}, *({"by": "id", "id": one} for one in ("busy", "1", "2"))]
    steps = [*(call("mcp__peer__find", **one) for one in given), call("mcp__peer__read_resource")]
    agent = scripted("main", *steps, "end", tools=[ours])
    await allowed(agent).send("go")
    request = agent.model.requests[-1]
    by, text = {"anyOf": [{"const": "id"}, {"const": "name"}]}, {"type": "string"}
    (offered,) = [spec.parameters for spec in request.tools if spec.name == "mcp__peer__find"]
    assert offered == {"type": "object", "properties": {"by": by, "id": text, "name": text}}
    invalid, busy, *rest = results(request)
    assert "not valid" in invalid and "Try later." in busy
    assert rest == ["found", "found", "note://a a\nnote://b b"] and len(set(found)) == 2


@pytest.fixture
def shop(tmp_path, server):
    server.scripts = dict(PURCHASE)
    return example("purchase", tmp_path)


def over_stdio(shop):
    return StdioServerParameters(
        command="retinue", args=["mcp", "--trust", "-C", str(shop)], env=dict(os.environ)
    )


@pytest.mark.parametrize("mode", ["auto", "legacy"])
async def test_retinue_mcp_passes_approvals_to_the_clients_user(shop, mode):
    asked, progress = [], []

    async def user(context, params):
        asked.append(params.message)
        return types.ElicitResult(action="accept", content={"approve": len(asked) == 2})

    async def on_progress(done, total, message):
        progress.append(message)

    async with Client(over_stdio(shop), mode=mode, elicitation_callback=user) as client:
        assert {tool.name for tool in (await client.list_tools()).tools} == {
            "assistant",
            "marketplace",
            "payment",
        }
        for told in ("denied", "Paid 24.90"):
            result = await client.call_tool(
                "assistant", {"prompt": "Buy"}, progress_callback=on_progress
            )
            assert told in result.content[0].text
    assert PAYMENT["iban"] in asked[0] and "find-product" in progress and ledger(shop) == [PAYMENT]


async def test_over_http_it_needs_the_token_and_a_client_that_cannot_ask_gets_the_command(
    shop, connect
):
    with listening("mcp", cwd=shop) as (token, url):
        url, headers = url.split()[-1], {"Authorization": f"Bearer {token.split()[-1]}"}
        assert url.startswith("http://127.0.0.1:")
        async with httpx2.AsyncClient() as http:
            assert (await http.post(url, json={})).status_code == 401
        async with (
            httpx2.AsyncClient(headers=headers) as http,
            Client(streamable_http_client(url, http_client=http)) as client,
        ):
            paused = await client.call_tool("assistant", {"prompt": "Buy"})
        ours = connect({"peer": {"url": url, "headers": headers}})
        agent = await asyncio.to_thread(
            scripted, "main", call("mcp__peer__marketplace", prompt="lamp"), echo, tools=[ours]
        )
        assert "24.9" in (await allowed(agent).send("go")).output
    assert ledger(shop) == []
    cli(*paused.content[0].text.rpartition(": retinue ")[2].split())
    assert ledger(shop) == [PAYMENT]


async def test_a_client_that_opens_only_urls_gets_the_command(shop):
    async def user(context, params):
        return types.ElicitResult(action="decline")

    modes = types.ElicitationCapability(url=types.UrlElicitationCapability())
    client = Client(over_stdio(shop), elicitation_callback=user, elicitation_capabilities=modes)
    async with client:
        paused = await client.call_tool("assistant", {"prompt": "Buy"})
    assert "retinue approve" in paused.content[0].text


async def test_a_client_that_cancels_cancels_the_turn(shop, server):
    server.scripts = {"": [Raw([], stall=30)]}
    async with Client(over_stdio(shop)) as client:
        calling = asyncio.create_task(client.call_tool("assistant", {"prompt": "Buy"}))
        await asyncio.to_thread(wait_until, lambda: server.requests)
        calling.cancel()
        await asyncio.to_thread(
            wait_until, lambda: cli_json("sessions")[0]["status"] == "cancelled"
        )
    assert len(await Store().sessions(owner="mcp")) == 1


def test_a_bad_entry_costs_a_warning_and_sigterm_ends_the_servers(tmp_path, server):
    stubborn = {"command": "sh", "args": ["-c", "echo $$ >pid; mcp-server-time; sleep 60"]}
    servers = {"bad": {"args": 1}, "off": {"disabled": True}, "ok": stubborn | {"env": {"N": 1}}}
    write(tmp_path, {".mcp.json": json.dumps(servers)})
    with start("serve", "--trust", "--port", 0, cwd=tmp_path) as process:
        assert "bad cannot be read" in process.stderr.readline()
        url = next(line for line in process.stderr if line.startswith("Listening")).split()[-1]
        assert httpx2.get(f"{url}/a2a").status_code == 401
        process.terminate()
    assert not os.path.exists(f"/proc/{(tmp_path / 'pid').read_text().strip()}")


async def test_only_an_earlier_calls_session_goes_on(shop, server):
    server.scripts = {"": ["one", "two"]}
    async with Client(over_stdio(shop)) as client:
        assert (await client.call_tool("assistant", {"prompt": "a", "session": "typo"})).is_error
        first = await client.call_tool("assistant", {"prompt": "a", "session": ""})
        session = first.content[1].text.split()[-1]
        second = await client.call_tool("assistant", {"prompt": "b", "session": session})
    assert second.content[0].text == "two"


async def test_a_session_goes_on_only_in_its_own_folder(shop, tmp_path_factory, server):
    server.scripts = {"": ["one", "two"]}
    other = example("purchase", tmp_path_factory.mktemp("other"))
    async with Client(over_stdio(shop)) as ours, Client(over_stdio(other)) as theirs:
        first = await ours.call_tool("assistant", {"prompt": "Hello"})
        again = {"prompt": "More", "session": first.structured_content["session"]}
        assert "There is no session" in (await theirs.call_tool("assistant", again)).content[0].text
        assert (await ours.call_tool("assistant", again)).content[0].text == "two"


async def test_a_parameter_rule_stops_only_the_calls_that_it_names(older):
    calls = [call("mcp__peer__find", by="id", id=one) for one in ("1", "2")]
    agent = scripted("main", *calls, "end", tools=[older[0]])
    rules = Permissions(allow="mcp__peer", deny="mcp__peer__find(id:1)")
    await Session(agent, hooks=[rules]).send("go")
    denied, allowed = results(agent.model.requests[-1])
    assert "denies it" in denied and allowed == "found"
