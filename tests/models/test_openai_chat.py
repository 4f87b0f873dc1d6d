import json
import random
import socket
import time

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support.agents import payer
from support.apis import delta, sse
from support.server import Raw

from retinue import Agent, Session, TextDelta
from retinue.errors import ConfigError
from retinue.events import Retrying
from retinue.models import resolve
from retinue.models.http import model as http
from retinue.models.http.sse import EventSplitter
from retinue.models.openai_chat import ChatModel
from retinue.testing import call


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(http, "FIRST_DELAY", 0.001)


def say(text: str) -> str:
    return text


def piece(arguments, name=None, **fields):
    return delta(tool_calls=[{"function": {"name": name, "arguments": arguments}, **fields}])


def error(status, message="no", **headers):
    return Raw([json.dumps({"error": {"message": message}})], status, "application/json", headers)


HEADS, TAILS = ['{"text":'] * 3, ['"a"}', '"b"}', '"c"}']
WHOLE = [head + tail for head, tail in zip(HEADS, TAILS, strict=True)]
QUIRKS = {
    "interleaved": [
        *(piece(HEADS[i], "say", index=i, id=f"i{i}") for i in range(3)),
        *(piece(TAILS[i], index=i) for i in (2, 0, 1)),
    ],
    "always index 0": [
        part for i in range(3)
        for part in (piece(HEADS[i], "say", index=0, id=f"i{i}"), piece(TAILS[i], index=0))
    ],
    "index 0, interleaved by id": [
        *(piece(HEADS[i], "say", index=0, id=f"i{i}") for i in range(3)),
        *(piece(TAILS[i], index=0, id=f"i{i}") for i in range(3)),
    ],
    "no index": [
        part for i in range(3) for part in (piece(HEADS[i], "say", id=f"i{i}"), piece(TAILS[i]))
    ],
    "no index or id": [piece(whole, "say", id="") for whole in WHOLE],
    "one id for all": [piece(whole, "say", index=i, id="x") for i, whole in enumerate(WHOLE)],
    "name in every piece": [
        piece(part, "say", index=i) for i in range(3) for part in (HEADS[i], TAILS[i])
    ],
    "objects": [piece(json.loads(whole), "say", index=i) for i, whole in enumerate(WHOLE)],
}  # fmt: skip


@pytest.mark.parametrize("quirk", QUIRKS)
async def test_three_streamed_calls_stay_three(server, quirk):
    server.scripts[""] = [Raw(sse(*QUIRKS[quirk], "[DONE]")), lambda seen: "".join(seen.results)]
    assert (await Session(Agent("main", tools=[say])).send("go")).output == "abc"


async def test_broken_arguments_do_not_spoil_the_history(server):
    server.scripts[""] = [Raw(sse(piece('{"te', "say"), delta("length"))), lambda s: s.results[0]]
    assert "complete JSON" in (await Session(Agent("main", tools=[say])).send("go")).output


@pytest.mark.parametrize(
    "failure",
    [
        error(429),
        error(500),
        error(400, **{"x-should-retry": "true"}),
        Raw(["<html>Bad gateway</html>"], 502, "text/html"),
        Raw(sse(delta(content="void")), broken=True),
        Raw([*sse(delta(content="void")), 'data: {"choi']),
        Raw(sse(piece('{"text":', "say"), {"error": {"code": 503, "message": "busy"}})),
        Raw(sse(delta(content="void")), stall=6),
        Raw([], stall=6, gap=6),
    ],
)
async def test_a_failure_is_retried_without_doubled_text(server, failure):
    server.scripts[""], server.queue = ["all good"], [failure]
    model = ChatModel("m", timeout=failure.stall / 2 or 60)
    session, shown = Session(Agent("main", model=model)), ""
    async for event in session.stream("go"):
        if isinstance(event, TextDelta | Retrying):
            shown = shown + event.text if isinstance(event, TextDelta) else ""
    assert shown == (await session.result()).output == "all good"
    assert len(server.requests) == 2


async def test_the_timeout_is_for_silence_and_not_for_the_whole_reply(server):
    words = [delta(content="word ") for _ in range(30)]
    server.queue = [Raw(sse(*words, "[DONE]"), gap=0.1)]
    model = ChatModel("m", timeout=2, retries=0)
    assert (await Session(Agent("main", model=model)).send("go")).output == "word " * 30


async def test_retry_after_is_honoured(server):
    server.scripts[""], server.queue = ["ok"], [error(429, **{"Retry-After": "0.2"})]
    started = time.monotonic()
    assert (await Session(Agent("main")).send("go")).output == "ok"
    assert time.monotonic() - started >= 0.2


@pytest.mark.parametrize(
    ("failure", "tries", "told"),
    [
        (error(401, "Bad key sk-0123456789"), 1, "Bad key [key]. Check OPENAI_API_KEY"),
        (error(404), 1, "Check the model's name"),
        (error(429, "insufficient_quota"), 1, "insufficient_quota"),
        (error(429, "project_spend_limit_exceeded"), 1, "spend_limit"),
        (error(429, "contract_spend_limit_reached"), 1, "spend_limit"),
        (error(429, "credit_balance_exhausted"), 1, "credit_balance"),
        (error(429, **{"Retry-After": "3600"}), 1, "HTTP 429"),
        (error(307, Location="/elsewhere"), 1, "HTTP 307"),
        (error(503), 8, "tried 8 times"),
    ],
)
async def test_a_hopeless_request_fails_with_its_cause(server, monkeypatch, failure, tries, told):
    monkeypatch.setenv("OPENAI_API_KEY", " sk-0123456789\n")
    server.scripts[""] = [failure]
    session = Session(Agent("main"))
    result = await session.send("go")
    assert (result.status, len(server.requests)) == ("failed", tries)
    assert "openai-chat:test" in result.error and told in result.error
    assert server.requests[0].headers["Authorization"] == "Bearer sk-0123456789"
    assert "sk-0123" not in repr(await session.events())


async def test_a_server_that_is_off_is_named():
    with socket.socket() as ours:
        ours.bind(("127.0.0.1", 0))
        model = ChatModel("m", base_url=f"http://127.0.0.1:{ours.getsockname()[1]}")
        result = await Session(Agent("main", model=model)).send("go")
    assert "that the server is up" in result.error


async def test_the_environments_proxy_is_used(server, monkeypatch):
    server.scripts[""] = ["ok"]
    monkeypatch.setenv("http_proxy", server.url)
    await Session(Agent("main")).send("go")
    monkeypatch.setenv("no_proxy", "")
    monkeypatch.delenv("NO_PROXY", raising=False)
    await Session(Agent("main")).send("go")
    direct, proxied = (seen.path for seen in server.requests)
    assert (direct, proxied) == ("/v1/chat/completions", f"{server.url}/v1/chat/completions")


async def test_the_vendors_key_does_not_follow_a_url_from_code(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "sk-vendor")
    server.scripts[""] = ["ok"]
    await Session(Agent("main", model=ChatModel("m", base_url=server.url))).send("go")
    assert "Authorization" not in server.requests[0].headers


async def test_reasoning_goes_back_after_a_restart_to_its_own_model_only(server):
    details = [
        {"type": "reasoning.text", "index": 0} | p for p in ({"text": "a"}, {"signature": "s"})
    ]
    first = sse(
        *(delta(reasoning_content="hm", reasoning_details=[part]) for part in details),
        piece('{"price":1}', "pay", extra_content={"signature": "g"}),
        "[DONE]",
    )
    server.scripts[""] = [Raw(first), "paid", "other"]
    agent = Agent("main", tools=[payer([])])
    await Session(agent, id="s").send("go")
    await Session(agent, id="s").approve()
    await Session(agent, id="s", model="openai-chat:other").send("more")
    own, foreign = (seen.body["messages"][1] for seen in server.requests[1:])
    assert own["reasoning_content"] == "hmhm"
    assert own["reasoning_details"] == [details[0] | details[1]]
    assert own["tool_calls"][0]["extra_content"] == {"signature": "g"}
    assert "hm" not in str(foreign) and "signature" not in str(foreign)


async def test_a_history_of_many_megabytes_is_sent_whole(server, recwarn):
    server.scripts[""] = [call("big"), lambda seen: str(len(seen.results[0]))]

    def big() -> str:
        return "é" * 20_000

    assert (await Session(Agent("main", "x" * 3_000_000, tools=[big])).send("go")).output == "20000"
    assert not recwarn.list


@settings(derandomize=True, deadline=None)
@given(
    st.lists(st.text("ab: é", min_size=1).map(str.encode)),
    st.sampled_from([b"\n", b"\r\n"]),
    st.integers(),
)
def test_events_survive_any_cut(payloads, end, seed):
    stream = b"".join(b": ping%bevent: x%bdata: %b%b%b" % (end, end, p, end, end) for p in payloads)
    splitter, found, chance = EventSplitter(), [], random.Random(seed)
    while stream:
        size = chance.randint(1, 9)
        found += splitter.feed(stream[:size])
        stream = stream[size:]
    assert found + splitter.finish() == payloads


def test_presets(monkeypatch):
    for host, url in [("", "127.0.0.1:11434"), ("box", "box:11434"), ("http://box:1/", "box:1")]:
        monkeypatch.setenv("OLLAMA_HOST", host)
        assert resolve.build("ollama:x").base_url == f"http://{url}/v1"
    assert resolve.build("ollama:llama3:8b").name == "ollama:llama3:8b"
    with pytest.raises(ConfigError, match="OPENROUTER_API_KEY"):
        resolve.build("openrouter:x/y")


def test_with_no_model_named_the_choice_is_printed_or_explained(monkeypatch, caplog):
    assert resolve.unconfigured_choice() == "local"
    monkeypatch.setattr(resolve, "find_spec", lambda _: None)
    with pytest.raises(ConfigError, match=r"OPENAI_API_KEY.*\.\[local\]"):
        resolve.unconfigured_choice()
    monkeypatch.setenv("OPENROUTER_API_KEY", "k")
    assert f"using {resolve.unconfigured_choice()}, since OPENROUTER_API_KEY" in caplog.text
