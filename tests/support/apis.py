"""The server's side of each wire format."""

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
    path: str = ""
    headers: dict = field(default_factory=dict)

    def __post_init__(self):
        assert all(map(LEGAL.fullmatch, self.tools)), f"illegal tool name in {self.tools}"
        assert len(set(self.tools)) == len(self.tools), "two tools have one name"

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
                events += [delta(content=word) for word in re.findall(r"\s*\S+", part)]
            else:
                function = {"name": part.name, "arguments": part.arguments}
                call = {"index": index, "id": f"c{seen.replies}_{index}", "function": function}
                events.append(delta(tool_calls=[call]))
        usage = {"prompt_tokens": len(seen.text) // 4, "completion_tokens": 5}
        return sse(*events, delta("stop"), {"choices": [], "usage": usage}, "[DONE]")


def for_path(path):
    return Chat


def environment(url):
    return {"OPENAI_BASE_URL": f"{url}/v1", "RETINUE_MODEL": "openai-chat:test"}
