import asyncio
import json
import random
import re
import time

import pytest
from pydantic import BaseModel, Field
from pydantic_ai import exceptions
from pydantic_ai.models.function import FunctionModel
from support import apis, sdk_types
from support.agents import payer
from support.apis import MODELS, delta, sse, typed
from support.folders import PAYMENT, PURCHASE, example, ledger
from support.server import Raw
from support.teams import CONTENT, REVIEW, transfer

from retinue import Agent, Limits, Media, Permissions, Session, Workspace, tool
from retinue.errors import ContextOverflow
from retinue.messages import ToolMessage, UserMessage
from retinue.models import ModelRequest, resolve
from retinue.models.base import ToolSpec
from retinue.models.fallback import Fallback
from retinue.models.http import model as http
from retinue.models.pydantic_ai import Bridge
from retinue.project import Project
from retinue.testing import call

CHAT, ANTHROPIC, OPENAI, GEMINI = MODELS
every_api = pytest.mark.parametrize("model", MODELS)


@pytest.fixture(autouse=True)
def quick_retries(monkeypatch):
    monkeypatch.setattr(http, "FIRST_DELAY", 0.001)
    monkeypatch.setattr(http, "_held_until", {})


class Heard:
    said = thought = ""

    def text(self, text):
        self.said += text

    def reasoning(self, text):
        self.thought += text

    def retrying(self, reason, delay):
        self.said = self.thought = ""


def failure(status, message="no", **headers):
    return Raw([json.dumps({"error": {"message": message}})], status, "application/json", headers)


@pytest.mark.parametrize("api", [apis.Chat, apis.Messages, apis.Responses, apis.Gemini])
def test_the_check_against_sdk_types_can_fail(api):
    entry = {"role": "user", "content": [{"type": "text", "txet": "x"}]}
    bodies = {
        apis.Gemini: {"contents": [{"parts": [{"txet": "x"}]}]},
        apis.Responses: {"stream": True, "input": [entry]},
    }
    body = bodies.get(api) or {"model": "m", "max_tokens": 1, "stream": True, "messages": [entry]}
    with pytest.raises(ValueError, match="txet"):
        sdk_types.check(api, body)


@every_api
async def test_the_examples_pass_with_a_pause_and_a_restart(tmp_path, server, model):
    def reopened(folder):
        hooks = [Permissions(ask="Task(test-reviewer) searcher")]
        return Project(folder, trust=True).session(id=folder.name, model=model, hooks=hooks)

    async def run(name, scripts, *prompts):
        server.scripts, folder, pauses = scripts, example(name, tmp_path), 0
        for prompt in prompts:
            result = await reopened(folder).send(prompt)
            while result.pending:
                result, pauses = await reopened(folder).approve(result.pending[0].id), pauses + 1
        assert pauses and result.status == "done", result
        return result.output

    assert "Paid 24.90" in await run("purchase", PURCHASE, "Buy a lamp")
    assert ledger(tmp_path / "purchase") == [PAYMENT]
    assert (await run("review", REVIEW, "Review it")).count("retinue.toml") == 3
    assert await run("content", CONTENT, "Research", "Post") == "Post, informed: True"
    assert all(seen.signed == seen.replies * (model != CHAT) for seen in server.requests)


async def test_a_conversation_moves_between_providers_and_signatures_stay_at_home(server):
    server.scripts[""] = lambda seen: (
        f"turn {len(seen.prompts)}" if seen.replies % 2 else call("pay", price=seen.replies)
    )
    agent = Agent("main", "Go.", tools=[payer([], approval=False)])
    for number, model in enumerate([*MODELS, *MODELS], 1):
        assert (await Session(agent, id="s", model=model).send("more")).output == f"turn {number}"
    assert [seen.signed for seen in server.requests[-6::2]] == [2, 2, 2]
    server.scripts = {"Go": [transfer("other")], "Other": ["there"]}
    root = Agent("root", "Go.", model=ANTHROPIC, transfers=[Agent("other", "Other.", model=GEMINI)])
    assert (await Session(root).send("hi")).output == "there"


@every_api
async def test_an_edited_prompt_voids_older_signed_reasoning(server, model):
    server.scripts[""] = [call("pay", price=1), "paid"]
    await Session(Agent("main", "Old.", tools=[payer([])]), id="s", model=model).send("go")
    result = await Session(Agent("main", "New.", tools=[payer([])]), id="s", model=model).approve()
    assert (result.output, server.requests[-1].signed) == ("paid", 0)


class Size(BaseModel):
    width: int = Field(gt=0)
    unit: str | None = None


@every_api
async def test_media_typed_output_effort_and_settings_reach_the_wire(server, model):
    image, pdf = Media("image/png", b"PNG"), Media("application/pdf", b"PDF")
    look = tool(name="look")(
        lambda: ["Here.", Media("image/png", b"GNP"), Media("application/pdf", b"FDP")]
    )
    server.scripts[""] = [[call("look"), call("look")], '{"width": 2}']
    extra = {"generationConfig": {"seed": 7}} if model == GEMINI else {"service_tier": "auto"}
    agent = Agent(
        "main", model={"model": model, "settings": extra}, tools=[look], output=Size, effort="high"
    )
    assert (await Session(agent).send("See", [image, pdf])).output == Size(width=2)
    sent = server.requests[-1].text
    assert [sent.count(data) for data in (image.base64, pdf.base64, "R05Q", "RkRQ")] == [1, 1, 2, 2]
    assert '"high"' in sent.lower() and ('"seed": 7' in sent or '"service_tier"' in sent)
    assert model == CHAT or '"json_schema"' in sent or "responseJsonSchema" in sent


def body_at_vendor(monkeypatch, spec, **request):
    """It is built and never sent."""
    for variable in apis.environment(""):
        monkeypatch.delenv(variable, raising=False)
    model = resolve.build(spec, api_key="k")
    return json.loads(model.body(ModelRequest("Go.", (UserMessage("hi"),), **request)))


@pytest.mark.parametrize(
    ("spec", "wanted", "has_tools", "sent"),
    [
        (OPENAI, "none", True, ["low"]),
        (OPENAI, "max", True, ["max"]),
        ("openai:gpt-6-luna", "none", True, ["none"]),
        ("openai:gpt-6-luna", "minimal", True, ["low"]),
        ("openai:gpt-5.5", "max", True, ["xhigh"]),
        ("openai:gpt-5.5-pro", "low", True, ["medium"]),
        ("openai:gpt-4.1", "high", True, []),
        ("openai:other", "minimal", True, ["minimal"]),
        ("openai-chat:gpt-6-luna", None, True, ["none"]),
        ("openai-chat:gpt-6-luna", None, False, []),
        ("openai-chat:gpt-6-luna", "max", False, ["xhigh"]),
        ("anthropic:claude-opus-4-6", "max", True, ["max"]),
        ("anthropic:claude-opus-4-6", "xhigh", True, ["high"]),
        ("anthropic:claude-opus-4-5", "max", True, ["high"]),
        (GEMINI, "max", True, ["XHIGH"]),
        ("gemini:gemini-4-argon", "max", True, ["HIGH"]),
    ],
)
def test_an_effort_becomes_one_that_the_model_accepts(monkeypatch, spec, wanted, has_tools, sent):
    tools = (ToolSpec("t", "", {"type": "object"}),) * has_tools
    body = body_at_vendor(monkeypatch, spec, effort=wanted, tools=tools)
    assert values(body, "effort", "reasoning_effort", "thinkingLevel") == sent


@pytest.mark.parametrize(("count", "held"), [(16, True), (17, False)])
def test_anthropic_is_not_held_to_more_unions_than_it_takes(monkeypatch, count, held):
    optional = {"anyOf": [{"type": "string"}, {"type": "null"}]}
    output = {"type": "object", "properties": {f"f{n}": optional for n in range(count)}}
    body = body_at_vendor(monkeypatch, "anthropic:claude-haiku-5-5", output=output)
    assert ("output_config" in body) == held


def test_openai_gets_the_system_prompt_where_it_is_cached(monkeypatch):
    body = body_at_vendor(monkeypatch, OPENAI)
    assert body["input"][0] == {"role": "system", "content": "Go."} and "instructions" not in body


async def test_groqs_words_for_a_full_window(server):
    server.queue = [failure(400, "Please reduce the length of the messages or completion.")]
    with pytest.raises(ContextOverflow):
        await resolve.build(CHAT).reply(ModelRequest("", (UserMessage("go"),)), Heard())


@pytest.mark.parametrize(
    ("error", "expected"),
    [
        (exceptions.ModelContextWindowExceededError("m", "Input is too long"), ContextOverflow),
        (exceptions.ModelHTTPError(429, "m", "Too many tokens, please wait"), http.ModelError),
    ],
)
async def test_the_bridge_tells_a_full_window_from_throttling(error, expected):
    async def stream(messages, info):
        assert info.model_request_parameters.thinking is False
        raise error
        yield

    bridge = Bridge(FunctionModel(stream_function=stream, profile={"supports_thinking": True}))
    with pytest.raises(http.ModelError) as raised:
        await bridge.reply(ModelRequest("", (UserMessage("go"),), effort="none"), Heard())
    assert raised.type is expected


def anthropic_end(reason, *blocks):
    events = [
        {"type": "content_block_start", "index": n, "content_block": b}
        for n, b in enumerate(blocks)
    ]
    return Raw(
        typed(
            *events,
            {
                "type": "message_delta",
                "delta": {"stop_reason": reason},
                "usage": {"output_tokens": 1},
            },
        )
    )


def gemini_end(reason, **more):
    return Raw(
        sse(
            {
                "candidates": [
                    {"content": {"parts": [{"text": "a"}]}, "finishReason": reason, **more}
                ]
            }
        )
    )


def openai_end(reason):
    return Raw(
        typed(
            {"type": "response.incomplete", "response": {"incomplete_details": {"reason": reason}}}
        )
    )


CHECKPOINT = sse({"candidates": [{"continuationToken": "t"}]})
TEXT, USE = (
    {"type": "text", "text": "a"},
    {"type": "tool_use", "id": "1", "name": "pay", "input": {"price": 1}},
)


@pytest.mark.parametrize(
    ("model", "first", "status", "output"),
    [
        (ANTHROPIC, anthropic_end("max_tokens", TEXT), "limited", "a"),
        (ANTHROPIC, anthropic_end("refusal", USE), "failed", None),
        (ANTHROPIC, anthropic_end("stop_sequence", TEXT), "done", "a"),
        (ANTHROPIC, anthropic_end("pause_turn", TEXT), "done", "ab"),
        (ANTHROPIC, anthropic_end("schema_enforcement_failed", USE), "done", "b"),
        (ANTHROPIC, anthropic_end("model_context_window_exceeded", TEXT), "failed", None),
        (GEMINI, gemini_end("MAX_TOKENS"), "limited", "a"),
        (GEMINI, gemini_end("SAFETY"), "failed", "a"),
        (GEMINI, gemini_end("MALFORMED_FUNCTION_CALL"), "done", "b"),
        (GEMINI, gemini_end("CONTINUATION", continuationToken="t"), "done", "ab"),
        (GEMINI, Raw(CHECKPOINT + gemini_end("CONTINUATION").pieces), "done", "ab"),
        (OPENAI, openai_end("max_output_tokens"), "limited", None),
        (OPENAI, openai_end("content_filter"), "failed", None),
        (CHAT, Raw(sse(delta("content_filter"))), "failed", None),
    ],
)
async def test_stop_reasons(server, model, first, status, output):
    server.queue, server.scripts[""] = [first], lambda _: "b"
    result = await Session(
        Agent("main", tools=[payer(log := [], approval=False)]), model=model
    ).send("go")
    assert (result.status, result.output, log) == (status, output, [])


SOURCE = "https://example.com/a"
CITED = {
    ANTHROPIC: anthropic_end("end_turn", TEXT | {"citations": [{"url": SOURCE}]}),
    GEMINI: gemini_end("STOP", groundingMetadata={"groundingChunks": [{"web": {"uri": SOURCE}}]}),
    OPENAI: Raw(
        [
            json.dumps(
                {
                    "output": [
                        {"type": "message", "content": [TEXT | {"annotations": [{"url": SOURCE}]}]}
                    ]
                }
            )
        ],
        content_type="application/json",
    ),
}


@pytest.mark.parametrize("model", CITED)
async def test_web_search_falls_to_the_providers_own(tmp_path, server, model):
    server.scripts = {
        "Search the web": [CITED[model]],
        "": [call("WebSearch", query="q"), lambda s: s.results[0]],
    }
    result = await Session(
        Agent("main", tools=[Workspace(tmp_path, allow="WebSearch")]), model=model
    ).send("go")
    assert (result.output, result.usage.requests) == (f"a\n\nSources:\n{SOURCE}", 3)
    (only_tool,) = server.requests[1].body["tools"]
    assert "search" in json.dumps(only_tool).lower()


@pytest.mark.timeout(300)
async def test_200_runs_finish_right_though_a_third_of_requests_fail(server):
    chance, log = random.Random(1), []

    def fault(seen, pieces):
        half = pieces[: len(pieces) // 2]
        faults = [
            *map(failure, (429, 500, 529)),
            Raw(half, broken=True),
            Raw(half, stall=5),
            Raw([*half, *sse(seen.api.failure)]),
        ]
        return chance.choice(faults) if chance.random() < 1 / 3 else None

    server.fault = fault
    server.scripts[""] = [
        lambda s: ["Paying now.", call("pay", price=int(s.prompts[0]))],
        lambda s: f"I have {s.results[0]} now.",
    ]
    agent = Agent("main", tools=[payer(log, approval=False)])
    models = [resolve.build(spec, timeout=1, retries=14) for spec in MODELS]
    slots = asyncio.Semaphore(20)

    async def run(number):
        async with slots:
            return (await Session(agent, model=models[number % 4]).send(str(number))).output

    assert await asyncio.gather(*map(run, range(200))) == [
        f"I have paid {n}.0 now." for n in range(200)
    ]
    assert sorted(log) == list(range(200)) and len(server.requests) > 550


async def test_one_429_slows_every_request_to_that_provider(server):
    server.queue, server.scripts[""] = [failure(429, **{"Retry-After": "0.4"})], ["ok"]
    started, first = time.monotonic(), Session(Agent("main"))
    async for event in first.stream("go"):
        if type(event).__name__ == "Retrying":
            await Session(Agent("main"), model="openai-chat:other").send("go")
            assert time.monotonic() - started >= 0.4


async def ask(model):
    return await model.reply(ModelRequest("", (UserMessage("go"),)), Heard())


@pytest.mark.parametrize(
    ("other", "waits"),
    [
        ({"api_key": "secret-a", "headers": {"x-tenant": "a"}}, True),
        ({"api_key": "secret-b", "headers": {"X-Tenant": "a"}}, False),
        ({"api_key": "secret-a", "headers": {"X-Tenant": "b"}}, False),
    ],
)
async def test_a_429_holds_only_those_with_the_same_credentials(server, other, waits):
    server.queue, server.scripts[""] = [failure(429, **{"Retry-After": "60"})], ["ok"]
    first, sink = resolve.build(CHAT, api_key="secret-a", headers={"X-Tenant": "a"}), Heard()
    held = asyncio.Event()
    sink.retrying = lambda *_: held.set()
    limited = asyncio.create_task(first.reply(ModelRequest("", (UserMessage("go"),)), sink))
    await held.wait()
    second = asyncio.create_task(ask(resolve.build(CHAT, **other)))
    done, _ = await asyncio.wait([second], timeout=0.5 if waits else 10)
    limited.cancel(), second.cancel()
    assert bool(done) != waits and "secret" not in repr(http._held_until)


async def test_holds_that_have_ended_are_forgotten(server):
    server.scripts[""] = ["ok"]
    for number in range(5):
        server.queue = [failure(429)]
        await ask(resolve.build(CHAT, api_key=f"key-{number}"))
    assert len(http._held_until) == 1


@pytest.mark.parametrize(
    ("model", "failures", "status", "retryable"),
    [
        (CHAT, [failure(415)], 415, False),
        (CHAT, [failure(413)], 413, False),
        (OPENAI, [failure(503)], 503, True),
        (CHAT, [Raw(sse({"error": {"code": 400, "message": "no"}}))], 400, False),
        (GEMINI, [Raw(sse(apis.Gemini.failure))], 503, True),
        ("pydantic-ai:openai-chat:test", [failure(400)], 400, False),
        ([CHAT, GEMINI], [failure(503), failure(401)], 503, True),
        ([CHAT, GEMINI], [failure(401), failure(400)], 400, False),
    ],
)
async def test_a_failure_keeps_its_status(server, monkeypatch, model, failures, status, retryable):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    server.queue = list(failures)
    if isinstance(model, list):
        built = Fallback(*(resolve.build(spec, retries=0) for spec in model))
    else:
        built = resolve.build(model, **({"retries": 0} if model in MODELS else {}))
    with pytest.raises(http.ModelError) as raised:
        await ask(built)
    assert (raised.value.status, raised.value.retryable) == (status, retryable)


async def test_a_fallback_list(server):
    server.queue, server.scripts[""] = [failure(401)], ["ok"]
    session = Session(Agent("main"), model=f"{ANTHROPIC}, {GEMINI}")
    assert (await session.send("go")).output == "ok"
    assert [seen.api for seen in server.requests] == [apis.Messages, apis.Gemini]


@pytest.mark.parametrize(
    ("main", "named", "expected"),
    [
        (ANTHROPIC, "haiku", "anthropic:claude-haiku-5-5"),
        (ANTHROPIC, "Claude Opus 4.7 (copilot)", "anthropic:claude-opus-4-7"),
        (ANTHROPIC, "claude-sonnet-4-20250514", ANTHROPIC),
        (ANTHROPIC, "GPT-5.4", ANTHROPIC),
        (OPENAI, "GPT-5.4", "openai:gpt-5.4"),
        (GEMINI, "haiku", "gemini:gemini-3.8-flash"),
        (CHAT, "opus", CHAT),
        (CHAT, "inherit", CHAT),
        (CHAT, "google/gemini-4-argon", "gemini:gemini-4-argon"),
        (CHAT, "openrouter/no/key", CHAT),
        (CHAT, "mine", OPENAI),
    ],
)
def test_rule_11_routes_names_only_to_providers_that_the_user_chose(server, main, named, expected):
    models = resolve.Models({"mine": OPENAI}, main, None)
    assert models.resolve(named, lambda: models.main).name == expected


async def test_cost_for_each_agent_and_limits_that_hold_across_resumes(server):
    server.scripts = {
        "Child": ["found"],
        "": [call("child", context="x"), call("pay", price=1), "end"],
    }
    agent = Agent(
        "main", tools=[Agent("child", "Child.", model="haiku"), payer([], approval=False)]
    )
    session = Session(agent, id="s", model=ANTHROPIC, limits=Limits(dollars=1e-6))
    result = await session.send("go")
    assert (result.status, result.usage.requests, "limit: dollars" in result.error) == (
        "limited",
        1,
        True,
    )
    assert result.cost == pytest.approx((result.usage.input_tokens * 2 + 5 * 10) / 1e6)
    assert (
        "limit: tokens"
        in (await Session(agent, id="s", model=ANTHROPIC, limits=Limits(tokens=9)).resume()).error
    )
    assert (await Session(agent, id="s", model=ANTHROPIC).resume()).status == "done"
    whole = await Session(agent, model=ANTHROPIC).send("go")
    assert 0 < whole.cost_by_agent["child"] < whole.cost == sum(whole.cost_by_agent.values())
    assert (await Session(agent).send("go")).cost is None
    assert "unknown" in (await Session(agent, limits=Limits(dollars=1)).send("go")).error


async def test_the_time_limit_leaves_out_pauses_and_stops_a_slow_request(server):
    server.scripts[""] = [call("pay", price=1), call("pay", price=2), Raw([], stall=30)]
    session = Session(Agent("main", tools=[payer([])]), limits=Limits(seconds=2))
    await session.send("go")
    await asyncio.sleep(2)
    assert (await session.approve()).status == "paused"
    assert "limit: seconds" in (await session.approve()).error


async def test_ollama_is_never_sent_more_than_its_window(server):
    server.pages["/api/ps"] = {"models": [{"name": "m:latest", "context_length": 4096}]}
    server.scripts[""] = ["ok"]
    result = await Session(Agent("main"), model="ollama:m").send("word " * 5000)
    assert "OLLAMA_CONTEXT_LENGTH" in result.error and not server.requests
    server.pages["/api/ps"]["models"][0]["context_length"] = 32768
    assert (await Session(Agent("main"), model="ollama:m").send("word " * 5000)).output == "ok"


async def test_the_bridge_carries_calls_and_signed_reasoning_across_a_restart(server, monkeypatch):
    monkeypatch.setenv("GOOGLE_API_KEY", "k")
    server.scripts[""] = [["Paying.", call("pay", price=1)], lambda seen: f"signed {seen.signed}"]
    server.typed = False  # These requests are pydantic-ai's.
    agent = Agent("main", "Go.", tools=[payer(log := [])])
    for action in (lambda session: session.send("go"), lambda session: session.approve()):
        result = await action(Session(agent, id="s", model=Bridge("google:gemini-4-hydrogen")))
    assert (result.output, log, result.usage.output_tokens) == ("signed 1", [1], 10)


def recorded_facts(response):
    """The events of a recorded response, parsed without any of our adapters."""
    lines = [
        line[5:] for line in response.get("text", "").splitlines() if re.match("data: ?{", line)
    ]
    return list(map(json.loads, lines)) or [response.get("json") or json.loads(response["text"])]


def values(data, *keys):
    if isinstance(data, list):
        return [found for inner in data for found in values(inner, *keys)]
    if not isinstance(data, dict):
        return []
    return [v for k, v in data.items() if k in keys and v] + values(list(data.values()), *keys)


def expected_of(api, events):
    """The text, the calls' names and the output tokens."""
    if api == "anthropic":
        blocks = [*values(events, "content_block", "delta"), *events[0].get("content", ())]
        names = [block["name"] for block in blocks if block.get("type") == "tool_use"]
        used = [event["usage"] for event in events if "usage" in event][-1]
        return "".join(block.get("text", "") for block in blocks), names, used["output_tokens"]
    if api == "responses":
        whole = events[-1].get("response", events[-1])
        names = [item["name"] for item in whole["output"] if item["type"] == "function_call"]
        said = values([item for item in whole["output"] if item["type"] == "message"], "text")
        return "".join(said), names, whole["usage"]["output_tokens"]
    if api == "gemini":
        parts = [part for listed in values(events, "parts") for part in listed]
        used = events[-1]["usageMetadata"]
        text = "".join(part.get("text", "") for part in parts if not part.get("thought"))
        names = [call["name"] for call in values(parts, "functionCall")]
        return text, names, used.get("candidatesTokenCount", 0) + used.get("thoughtsTokenCount", 0)
    said = values(events, "delta", "message")
    names = values(values(said, "function"), "name")
    return "".join(values(said, "content")), names, values(events, "completion_tokens")[-1]


@pytest.mark.parametrize("cut", [False, True])
async def test_every_recording_replays_and_the_follow_up_echoes_what_it_must(shared, server, cut):
    specs = {"chat": CHAT, "anthropic": ANTHROPIC, "responses": OPENAI, "gemini": GEMINI}
    server.strict, chance, files = False, random.Random(3), sorted((shared / "wire").glob("*.json"))
    assert len(files) >= 30
    for file in files:
        api, exchanges = file.name.partition("__")[0], json.loads(file.read_text())["exchanges"]
        model, messages = resolve.build(specs[api], retries=0), [UserMessage("go")]
        for number, exchange in enumerate(exchanges):
            response = exchange["response"]
            data = (response.get("text") or json.dumps(response["json"])).encode()
            cuts = sorted(chance.sample(range(len(data)), min(len(data), 200))) * cut
            pieces = [data[a:b] for a, b in zip([0, *cuts], [*cuts, None], strict=True)]
            server.queue = [Raw(pieces, response["status"], response["content_type"])]
            events, heard = recorded_facts(response), Heard()
            errors = [error for error in values(events, "error") if isinstance(error, dict)]
            if errors and errors[0].get("code") != "tool_use_failed":
                with pytest.raises(http.ModelError) as raised:
                    await model.reply(ModelRequest("", tuple(messages)), heard)
                assert errors[0]["message"][:50].rstrip(".") in str(raised.value), file.name
                continue
            reply = await model.reply(ModelRequest("", tuple(messages)), heard)
            if number and "error" not in file.name:
                keys = (
                    "signature",
                    "thoughtSignature",
                    "encrypted_content",
                    "reasoning_content",
                    "phase",
                    "tool_use_id",
                )
                theirs = values(exchange["request"]["json"], *keys)
                earlier = json.dumps([recorded_facts(e["response"]) for e in exchanges[:number]])
                for value in (
                    v.replace("-", "+").replace("_", "/") if api == "gemini" else v for v in theirs
                ):
                    if json.dumps(value)[1:-1] in earlier:
                        assert value in values(server.requests[-1].body, *keys), file.name
            if not errors:
                found = reply.text, [call.name for call in reply.calls], reply.usage.output_tokens
                assert found == expected_of(api, events), file.name
                assert heard.said == reply.text and reply.usage.input_tokens
            assert all(isinstance(json.loads(call.arguments), dict) for call in reply.calls)
            following = [ToolMessage(call, "result") for call in reply.calls] or [
                UserMessage("more")
            ]
            messages += [reply, *following]
