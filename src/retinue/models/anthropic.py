"""Anthropic's Messages API."""

import re
from typing import Any

from msgspec.json import decode

from retinue.errors import ContextOverflow, ModelError
from retinue.messages import (
    Json,
    Media,
    Message,
    Reply,
    ToolCall,
    Usage,
    UserMessage,
    as_text,
    json_object,
)
from retinue.models.attachments import is_text, text_of
from retinue.models.base import ModelRequest, Sink, ToolSpec
from retinue.models.endings import stop_of
from retinue.models.failures import error_text, failure_of
from retinue.models.http.model import HttpModel, Reader, Vendor, encode
from retinue.models.http.schemas import strict_schema

MAX_TOKENS = 32_000
MOST_UNIONS = 16
"""The most unions in an output schema. Most models refuse more, and each optional field is one."""
_CACHE = {"type": "ephemeral"}
_NO_EFFORT = re.compile(r"claude-(3|(haiku|sonnet)-4-5|\w+-4(-[01])?(-\d{8})?$)")
_ALWAYS_THINKS = re.compile(r"claude-\w+-[5-9]")
_TRANSIENT = ("overloaded_error", "api_error", "rate_limit_error", "timeout_error")
_OPENINGS = (b'{"role":"user","content":[', b'{"role":"assistant","content":[')


class AnthropicModel(HttpModel):
    """A model behind Anthropic's Messages API."""

    vendor = Vendor(
        "anthropic",
        "https://api.anthropic.com",
        "ANTHROPIC_BASE_URL",
        ("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN"),
    )
    at_vendor = searches = True

    def path(self) -> str:
        return "/messages" if self.base_url.endswith("/v1") else "/v1/messages"

    def headers(self) -> dict[str, str]:
        bearer = self._key_variable == "ANTHROPIC_AUTH_TOKEN" or not self._key
        key = super().headers() if bearer else {"x-api-key": self._key}
        return {"anthropic-version": "2023-06-01", **key}

    def body(self, request: ModelRequest) -> bytes:
        # One breakpoint follows the conversation's end. The other, after the tools and the system
        # prompt, is shared by every thread of the agent.
        fields: Json = {"model": self.model, "max_tokens": MAX_TOKENS, "stream": True}
        fields["cache_control"] = _CACHE
        if request.system.strip():
            fields["system"] = [{"type": "text", "text": request.system, "cache_control": _CACHE}]
        if request.tools and request.answer_only:
            fields["tool_choice"] = {"type": "none"}
        config: Json = {}
        if request.effort and not _NO_EFFORT.match(self.model):
            config["effort"] = self._effort(request.effort)
        if _ALWAYS_THINKS.match(self.model) or (config and "opus-4-5" not in self.model):
            fields["thinking"] = {"type": "adaptive", "display": "summarized"}
        schema = request.output and strict_schema(request.output)
        if schema and encode(schema).count(b'"anyOf":') <= MOST_UNIONS:
            config["format"] = {"type": "json_schema", "schema": schema}
        if config:
            fields["output_config"] = config
        tools = self.encoded(request.tools, _tool)
        if request.web_search:
            tools.append(b'{"type":"web_search_20250305","name":"web_search","max_uses":5}')
        declared = b',"tools":[%b]' % b",".join(tools) if tools else b""
        messages = self.grouped(request.messages, self._blocks, *_OPENINGS)
        return b"".join((self.head(fields), declared, b',"messages":[', messages, b"]}"))

    def reader(self, sink: Sink) -> Reader:
        return _Reader(self.name, sink)

    def _effort(self, effort: str) -> str:
        lacking = {"xhigh": "-4-[56]", "max": "-4-5"}.get(effort)
        if lacking and re.search(lacking, self.model):
            return "high"
        return "low" if effort in ("none", "minimal") else effort

    def _blocks(self, message: Message) -> list[Json]:
        if isinstance(message, UserMessage):
            return [*map(_attachment, message.media), _text(message.text)]
        if not isinstance(message, Reply):
            parts = [_text(message.text), *map(_attachment, message.media)]
            content = parts if message.media else message.text
            result = {
                "tool_use_id": _id(message.call),
                "content": content,
                "is_error": message.failed,
            }
            return [{"type": "tool_result", **result}]
        if message.opaque and message.model == self.name:
            return list(message.opaque)
        calls = [
            {
                "type": "tool_use",
                "id": _id(c),
                "name": c.name,
                "input": json_object(c.arguments) or {},
            }
            for c in message.calls
        ]
        return [_text(message.text), *calls] if message.text.strip() or not calls else calls


def _id(call: ToolCall) -> str:
    """Return a call's id in characters that Anthropic accepts.

    Another provider's may hold others.
    """
    return re.sub(r"[^\w-]", "_", call.id, flags=re.ASCII)


def _text(text: str) -> Json:
    return {"type": "text", "text": text if text.strip() else "(empty)"}


def _attachment(media: Media) -> Json:
    if is_text(media):
        return _text(text_of(media))
    source = {"type": "base64", "media_type": media.mime, "data": media.base64}
    return {"type": "image" if media.mime.startswith("image/") else "document", "source": source}


def _tool(tool: ToolSpec) -> list[Json]:
    return [{"name": tool.name, "description": tool.description, "input_schema": tool.parameters}]


class _Reader(Reader):
    """Builds a reply from the events of the Messages API."""

    def __init__(self, model: str, sink: Sink) -> None:
        super().__init__(model, sink)
        self._blocks: list[Json] = []
        self._open: dict[int, tuple[Json, list[str]]] = {}
        self._written: dict[str, str] = {}
        """Each call's arguments as they were streamed, which may be cut off."""
        self._counts: Json = {}
        self._usage = Usage(1)
        self._context = 0
        self._stop: str | None = None

    def event(self, data: bytes) -> None:
        event = decode(data)
        match event.get("type"):
            case "content_block_delta":
                self._delta(*self._open[event["index"]], event["delta"])
            case "content_block_start":
                self._blocks.append(block := event["content_block"])
                self._open[event["index"]] = block, []
            case "message_start":
                self._counts = event["message"].get("usage") or {}
            case "message_delta":
                counts = event.get("usage") or {}
                self._counts |= {key: value for key, value in counts.items() if value is not None}
                self._end(event["delta"].get("stop_reason"))
            case "message":
                self._blocks += event["content"]
                self._counts = event.get("usage") or {}
                self._sink.text("".join(block.get("text", "") for block in event["content"]))
                self._end(event.get("stop_reason"))
            case "error":
                raise failure_of(error_text(event), event["error"].get("type") in _TRANSIENT)

    def sequel(self, body: bytes) -> bytes | None:
        if self._stop != "pause_turn":
            return None
        self._stop = None
        return b"%b,%b]}" % (body[:-2], encode({"role": "assistant", "content": self._blocks}))

    def reply(self) -> Reply:
        if self._stop in (None, "schema_enforcement_failed"):
            raise ModelError(f"its reply broke off ({self._stop or 'no end'})", retryable=True)
        if self._stop == "model_context_window_exceeded":
            self._sink.retrying("The context window is full.", 0)
            raise ContextOverflow("its context window filled up as it wrote")
        refused = stop_of(self._stop) == "refusal"
        blocks = [b for b in self._blocks if b["type"] != "text" or b["text"].strip()]
        calls = tuple(
            ToolCall(b["id"], b["name"], self._written.get(b["id"]) or as_text(b["input"]))
            for b in blocks
            if b["type"] == "tool_use" and not refused
        )
        cited = (citation for block in blocks for citation in block.get("citations") or ())
        whole = not refused and all(b.get("signature") for b in blocks if b["type"] == "thinking")
        return Reply(
            "".join(block["text"] for block in self._blocks if block["type"] == "text"),
            calls,
            stop_of(self._stop, calls),
            self._usage,
            self._model,
            "".join(block.get("thinking", "") for block in blocks),
            opaque=blocks if whole and {b["type"] for b in blocks} - {"text", "tool_use"} else None,
            sources=tuple(
                dict.fromkeys(citation["url"] for citation in cited if "url" in citation)
            ),
            context=self._context,
        )

    def _delta(self, block: Json, pieces: list[str], delta: Any) -> None:
        match delta["type"]:
            case "text_delta":
                pieces.append(delta["text"])
                self._sink.text(delta["text"])
            case "thinking_delta":
                pieces.append(delta["thinking"])
                self._sink.reasoning(delta["thinking"])
            case "input_json_delta":
                pieces.append(delta["partial_json"])
            case "signature_delta":
                block["signature"] = block.get("signature", "") + delta["signature"]
            case "citations_delta":
                block["citations"] = [*(block.get("citations") or ()), delta["citation"]]

    def _end(self, stop: str | None) -> None:
        if stop is None:
            return
        for block, pieces in self._open.values():
            if block["type"] in ("text", "thinking"):
                block[block["type"]] = block.get(block["type"], "") + "".join(pieces)
            elif written := "".join(pieces):
                self._written[block["id"]] = written
                block["input"] = json_object(written) or {}
            elif block["type"] == "tool_use":
                block.setdefault("input", {})
        counts = self._counts
        self._open = {}
        self._stop = stop
        read = counts.get("cache_read_input_tokens") or 0
        kept = counts.get("cache_creation_input_tokens") or 0
        thought = (counts.get("output_tokens_details") or {}).get("thinking_tokens") or 0
        fresh = counts.get("input_tokens") or 0
        output = counts.get("output_tokens") or 0
        self._context = fresh + read + kept + output if self._usage.input_tokens else 0
        self._usage += Usage(0, fresh + read + kept, output, read, kept, thought)
