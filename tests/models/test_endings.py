"""How each wire reports the end of a reply, above all one cut just after a tool's name."""

import json
from unittest.mock import Mock

import pytest
from support.apis import MODELS, delta, sse, typed
from support.server import Raw

from retinue import Agent, Session
from retinue.messages import UserMessage
from retinue.models import ModelRequest, resolve

CHAT, ANTHROPIC, OPENAI, GEMINI = MODELS
BRIDGE = "pydantic-ai:openai-chat:test"


@pytest.fixture
def reply_to(server, monkeypatch):
    monkeypatch.setenv("OPENAI_API_KEY", "k")
    server.typed = False

    async def reply(model, pieces):
        server.queue = [Raw(pieces)]
        return await resolve.build(model).reply(ModelRequest("", (UserMessage("go"),)), Mock())

    return reply


def chat(*reasons, arguments=""):
    function = {"name": "wipe", "arguments": arguments}
    named = delta(tool_calls=[{"index": 0, "id": "1", "type": "function", "function": function}])
    head = {"id": "r", "object": "chat.completion.chunk", "created": 1, "model": "test"}
    return sse(*(head | event for event in (named, *map(delta, reasons))), "[DONE]")


def anthropic(reason):
    use = {"type": "tool_use", "id": "1", "name": "wipe", "input": {}}
    return typed(
        {"type": "content_block_start", "index": 0, "content_block": use},
        {"type": "message_delta", "delta": {"stop_reason": reason}},
    )


def responses(state, end="completed", step="done", **response):
    item = {"type": "function_call", "call_id": "1", "name": "wipe", "arguments": ""}
    return typed(
        {"type": f"response.output_item.{step}", "item": item | {"status": state}},
        {"type": f"response.{end}", "response": response},
    )


def gemini(reason):
    content = {"parts": [{"functionCall": {"name": "wipe"}}]}
    return sse({"candidates": [{"content": content, "finishReason": reason}]})


def groq(written):
    return sse({"error": {"code": "tool_use_failed", "failed_generation": written}})


REASONS = {
    "end": "stop tool_calls function_call eos eos_token end_turn COMPLETE",
    "length": "length max_tokens MAX_TOKENS model_length abort insufficient_system_resource new",
    "refusal": "content_filter sensitive SAFETY guardrail_intervened",
}


@pytest.mark.parametrize("model", [CHAT, "ollama:m", BRIDGE])
@pytest.mark.parametrize("stop", REASONS)
async def test_the_finish_reasons_of_chat_servers(reply_to, model, stop):
    for reason in REASONS[stop].split():
        assert (reason, (await reply_to(model, chat(reason))).stop) == (reason, stop)


ENDINGS = {
    "chat, no reason": (CHAT, chat(), "length"),
    "chat, no reason, half the arguments": (CHAT, chat(arguments='{"a'), "length"),
    "chat, no reason, whole arguments": (CHAT, chat(arguments="{}"), "end"),
    "chat, no reason, text": (CHAT, sse(delta(content="Hi"), "[DONE]"), "end"),
    "chat, null as a word": (CHAT, chat("null", "tool_calls"), "end"),
    "chat, a gateway's stop after the cut": (CHAT, chat("length", "stop"), "length"),
    "groq, cut": (CHAT, groq('{"name": "wipe", '), "length"),
    "groq, only a name": (CHAT, groq('{"name": "wipe"}'), "length"),
    "groq, blank arguments": (CHAT, groq('{"name": "wipe", "arguments": ""}'), "length"),
    "groq, whole": (CHAT, groq('{"name": "wipe", "arguments": {}}'), "end"),
    "anthropic, whole": (ANTHROPIC, anthropic("tool_use"), "end"),
    "anthropic, cut": (ANTHROPIC, anthropic("max_tokens"), "length"),
    "anthropic, a gateway's word": (ANTHROPIC, anthropic("length"), "length"),
    "anthropic, a gateway's filter": (ANTHROPIC, anthropic("sensitive"), "refusal"),
    "responses, whole": (OPENAI, responses("completed"), "end"),
    "responses, incomplete item": (OPENAI, responses("incomplete"), "length"),
    "responses, item in progress": (OPENAI, responses("in_progress"), "length"),
    "responses, item never done": (OPENAI, responses("in_progress", step="added"), "length"),
    "responses, no details": (OPENAI, responses("completed", "incomplete"), "length"),
    "responses, cancelled": (OPENAI, responses("completed", status="cancelled"), "length"),
    "gemini, whole": (GEMINI, gemini("STOP"), "end"),
    "gemini, cut": (GEMINI, gemini("MAX_TOKENS"), "length"),
    "gemini, filtered": (GEMINI, gemini("SAFETY"), "refusal"),
    "bridge, no reason": (BRIDGE, chat(), "length"),
    "bridge, no reason, whole arguments": (BRIDGE, chat(arguments="{}"), "end"),
    "bridge, no end": ("pydantic-ai:google:gemini-4-hydrogen", gemini(None), "length"),
}


@pytest.mark.parametrize("case", ENDINGS)
async def test_a_reply_says_how_it_ended(reply_to, monkeypatch, case):
    monkeypatch.setenv("GOOGLE_API_KEY", "k")
    model, pieces, stop = ENDINGS[case]
    assert (await reply_to(model, pieces)).stop == stop


@pytest.mark.parametrize("arguments", ["", '{"folder": "a'])
async def test_the_bridge_does_not_make_unfinished_arguments_look_whole(reply_to, arguments):
    (call,) = (await reply_to(BRIDGE, chat("length", arguments=arguments))).calls
    assert call.arguments == arguments


async def test_groqs_name_for_a_tool_is_not_taken_for_an_argument(reply_to):
    (call,) = (await reply_to(CHAT, groq(json.dumps({"name": "wipe"})))).calls
    assert (call.name, call.arguments) == ("wipe", "")


@pytest.mark.parametrize(
    ("model", "pieces"),
    [
        (CHAT, chat("tool_calls")),
        (ANTHROPIC, anthropic("tool_use")),
        (OPENAI, responses("completed")),
        (GEMINI, gemini("STOP")),
    ],
    ids=MODELS,
)
async def test_a_finished_call_with_no_arguments_runs(server, model, pieces):
    def wipe() -> str:
        return "wiped"

    server.queue, server.scripts[""] = [Raw(pieces)], lambda seen: seen.results[0]
    assert (await Session(Agent("main", tools=[wipe]), model=model).send("go")).output == "wiped"
