"""The server's side of each wire format."""

import base64
import hashlib
import json
import re
from dataclasses import dataclass, field

LEGAL = re.compile(r"[A-Za-z_][A-Za-z0-9_-]{0,63}")


@dataclass
class Seen:
    """A request, in terms common to every API."""

    body: dict
    model: str
    system: str
    tools: list
    prompts: list = field(default_factory=list)
    results: list = field(default_factory=list)
    replies: int = 0
    signed: int = 0
    """How many of its replies came back with their signed reasoning."""
    path: str = ""
    headers: dict = field(default_factory=dict)

    def __post_init__(self):
        assert all(map(LEGAL.fullmatch, self.tools)), f"illegal tool name in {self.tools}"
        assert len(set(self.tools)) == len(self.tools), "two tools have one name"

    @property
    def tokens(self):
        return len(self.text) // 4

    @property
    def text(self):
        return json.dumps(self.body, ensure_ascii=False)


def sse(*events):
    return [f"data: {e if isinstance(e, str) else json.dumps(e)}\n\n" for e in events]


def delta(finish=None, **fields):
    return {"choices": [{"index": 0, "delta": fields, "finish_reason": finish}]}


class Chat:
    @staticmethod
    def read(body):
        messages = body["messages"]
        system = messages[0]["content"] if messages[0]["role"] == "system" else ""
        tools = [tool["function"]["name"] for tool in body.get("tools", ())]
        seen, waiting = Seen(body, body["model"], system, tools), []
        for message in messages:
            if message["role"] == "tool":
                assert waiting.pop(0) == message["tool_call_id"], "a result is out of place"
                seen.results.append(message["content"])
                continue
            assert not waiting, "a call has no result"
            if message["role"] == "user":
                seen.prompts.append(message["content"])
            elif message["role"] == "assistant":
                seen.replies += 1
                for call in message.get("tool_calls", ()):
                    assert isinstance(json.loads(call["function"]["arguments"]), dict)
                    assert call["id"] and call["id"] not in waiting
                    waiting.append(call["id"])
        assert not waiting, "a call has no result"
        return seen

    @staticmethod
    def write(parts, seen):
        events = []
        for index, part in enumerate(parts):
            if isinstance(part, str):
                events += [delta(content=word) for word in words(part)]
            else:
                function = {"name": part.name, "arguments": part.arguments}
                call = {"index": index, "id": f"c{seen.replies}_{index}", "function": function}
                events.append(delta(tool_calls=[call]))
        usage = {"prompt_tokens": seen.tokens, "completion_tokens": 5}
        return sse(*events, delta("stop"), {"choices": [], "usage": usage}, "[DONE]")

    failure = {"error": {"code": 503, "message": "Overloaded"}}


def words(text):
    return re.findall(r"\s*\S+", text)


def signature(seen, earlier):
    """Bound, as Anthropic's is, to the system prompt, the tools and every earlier message."""
    bound = json.dumps([seen.model, seen.system, seen.body.get("tools"), earlier])
    return base64.b64encode(hashlib.sha256(bound.encode()).digest()[:18]).decode()


def typed(*events):
    return [f"event: {event['type']}\ndata: {json.dumps(event)}\n\n" for event in events]


class Messages:
    @staticmethod
    def read(body):
        system = "".join(block["text"] for block in body.get("system", ()))
        tools = [tool["name"] for tool in body.get("tools", ())]
        seen, waiting, messages = Seen(body, body["model"], system, tools), [], body["messages"]
        assert json.dumps(body).count('"cache_control"') in (1, 2, 3, 4)
        for place, message in enumerate(messages):
            assert message["role"] == ("user", "assistant")[place % 2], "roles must alternate"
            seen.replies += place % 2
            for block in message["content"]:
                if block["type"] == "tool_result":
                    assert waiting.pop(0) == block["tool_use_id"], "a result is out of place"
                    seen.results.append(block["content"])
                elif block["type"] == "tool_use":
                    assert re.fullmatch(r"[\w-]+", block["id"])
                    waiting.append(block["id"])
                elif block["type"] == "thinking":
                    assert block["signature"] == signature(seen, messages[:place]), "prefix changed"
                    seen.signed += 1
                elif block["type"] == "text":
                    assert block["text"].strip(), "empty text"
                    if message["role"] == "user":
                        assert not waiting, "results must come first"
                        seen.prompts.append(block["text"])
            assert place % 2 or not waiting, "a call has no result"
        return seen

    @staticmethod
    def write(parts, seen):
        signed = {"type": "signature_delta", "signature": signature(seen, seen.body["messages"])}
        thought = {"type": "thinking_delta", "thinking": "Hm."}
        blocks = [({"type": "thinking", "thinking": "", "signature": ""}, [thought, signed])]
        for index, part in enumerate(parts):
            if isinstance(part, str):
                deltas = [{"type": "text_delta", "text": word} for word in words(part)]
                blocks.append(({"type": "text", "text": ""}, deltas))
            else:
                use = {
                    "type": "tool_use",
                    "id": f"t{seen.replies}_{index}",
                    "name": part.name,
                    "input": {},
                }
                blocks.append((use, [{"type": "input_json_delta", "partial_json": part.arguments}]))
        events = [{"type": "message_start", "message": {"usage": {"input_tokens": seen.tokens}}}]
        for index, (block, deltas) in enumerate(blocks):
            events.append({"type": "content_block_start", "index": index, "content_block": block})
            events += [{"type": "content_block_delta", "index": index, "delta": d} for d in deltas]
            events.append({"type": "content_block_stop", "index": index})
        end = {"delta": {"stop_reason": "end_turn"}, "usage": {"output_tokens": 5}}
        return typed(*events, {"type": "message_delta", **end}, {"type": "message_stop"})

    failure = {"type": "error", "error": {"type": "overloaded_error", "message": "Overloaded"}}


class Responses:
    @staticmethod
    def read(body):
        assert body["store"] is False
        tools = [tool["name"] for tool in body.get("tools", ()) if "name" in tool]
        waiting, items, ours = [], body["input"], False
        system = items[0]["content"] if items[0].get("role") == "system" else ""
        seen = Seen(body, body["model"], system, tools)
        for place, item in enumerate(items):
            kind, was_ours = item.get("type"), ours
            ours = kind in ("reasoning", "function_call") or item.get("role") == "assistant"
            seen.replies += ours and not was_ours
            if kind == "function_call":
                waiting.append(item["call_id"])
            elif kind == "function_call_output":
                assert waiting.pop(0) == item["call_id"], "a result is out of place"
                seen.results.append(item["output"])
            elif kind == "reasoning":
                assert item["encrypted_content"] == signature(seen, items[:place]), "prefix changed"
                assert "id" in items[place + 1], "reasoning without the item that followed it"
                seen.signed += 1
            elif item["role"] == "user":
                assert not waiting, "a call has no result"
                seen.prompts.append(item["content"])
        assert not waiting, "a call has no result"
        return seen

    @staticmethod
    def write(parts, seen):
        sealed = signature(seen, seen.body["input"])
        items = [{"type": "reasoning", "id": "rs_1", "summary": [], "encrypted_content": sealed}]
        events = []
        for index, part in enumerate(parts):
            common = {"id": f"i{seen.replies}_{index}", "status": "completed"}
            if isinstance(part, str):
                events += [{"type": "response.output_text.delta", "delta": w} for w in words(part)]
                content = [{"type": "output_text", "text": part, "annotations": []}]
                items.append({"type": "message", "role": "assistant", "content": content, **common})
            else:
                named = {
                    "call_id": f"c:{common['id']}",
                    "name": part.name,
                    "arguments": part.arguments,
                }
                items.append({"type": "function_call", **named, **common})
        events += [{"type": "response.output_item.done", "item": item} for item in items]
        usage = {"input_tokens": seen.tokens, "output_tokens": 5}
        return typed(*events, {"type": "response.completed", "response": {"usage": usage}})

    failure = {
        "type": "response.failed",
        "response": {"error": {"code": "server_error", "message": "No"}},
    }


class Gemini:
    @staticmethod
    def read(body):
        system = "".join(
            part["text"] for part in body.get("systemInstruction", {}).get("parts", ())
        )
        declared = [
            d for tool in body.get("tools", ()) for d in tool.get("functionDeclarations", ())
        ]
        seen = Seen(body, "", system, [declaration["name"] for declaration in declared])
        waiting, contents = [], body["contents"]
        for place, content in enumerate(contents):
            assert content["role"] == ("user", "model")[place % 2], "roles must alternate"
            seen.replies += place % 2
            for part in content["parts"]:
                sealed = part.get("thoughtSignature")
                if sealed not in (None, "skip_thought_signature_validator"):
                    assert sealed == signature(seen, contents[:place]), "prefix changed"
                    seen.signed += 1
                if call := part.get("functionCall"):
                    assert waiting or sealed, "the first call needs a signature"
                    waiting.append((call["id"], call["name"]))
                elif result := part.get("functionResponse"):
                    assert waiting.pop(0) == (result["id"], result["name"]), "out of place"
                    seen.results += result["response"].values()
                elif "text" in part and content["role"] == "user":
                    seen.prompts.append(part["text"])
            assert place % 2 or not waiting, "a call has no result"
        return seen

    @staticmethod
    def write(parts, seen):
        written = []
        for part in parts:
            if isinstance(part, str):
                written += [{"text": word} for word in words(part)]
            else:
                written.append(
                    {"functionCall": {"name": part.name, "args": json.loads(part.arguments)}}
                )
        first = next((part for part in written if "functionCall" in part), written[-1])
        first["thoughtSignature"] = signature(seen, seen.body["contents"])
        events = [{"candidates": [{"content": {"role": "model", "parts": [p]}}]} for p in written]
        usage = {"promptTokenCount": seen.tokens, "candidatesTokenCount": 5}
        return sse(*events, {"candidates": [{"finishReason": "STOP"}], "usageMetadata": usage})

    failure = {"error": {"code": 503, "message": "Overloaded"}}


def for_path(path):
    if "GenerateContent" in path:
        return Gemini
    return {"messages": Messages, "responses": Responses}.get(path.rpartition("/")[2], Chat)


MODELS = [
    "openai-chat:test",
    "anthropic:claude-sonnet-5-6",
    "openai:gpt-6.2-sol",
    "gemini:gemini-4-hydrogen",
]


def environment(url):
    return {
        "OPENAI_BASE_URL": f"{url}/v1",
        "ANTHROPIC_BASE_URL": url,
        "GOOGLE_GEMINI_BASE_URL": url,
        "OLLAMA_HOST": url,
        "RETINUE_MODEL": MODELS[0],
    }
