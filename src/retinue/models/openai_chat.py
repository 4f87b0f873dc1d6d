"""Chat Completions, as OpenAI and the many compatible servers speak it."""

from collections.abc import Sequence
from operator import attrgetter

from retinue.messages import (
    Json,
    Media,
    Message,
    Reply,
    ToolCall,
    ToolMessage,
    UserMessage,
    json_object,
)
from retinue.models.attachments import file_name, is_text, text_of
from retinue.models.base import ModelRequest, Sink, ToolSpec
from retinue.models.catalogue import openai_effort
from retinue.models.http.model import HttpModel, Reader, Vendor, encode
from retinue.models.http.schemas import strict_schema
from retinue.models.openai_chat_reader import ChatReader


class ChatModel(HttpModel):
    """Any Chat Completions server."""

    vendor = Vendor(
        "openai-chat", "https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",)
    )

    @property
    def at_vendor(self) -> bool:  # type: ignore[override]
        return self.base_url == self.vendor.url

    def path(self) -> str:
        return "/chat/completions"

    async def find_window(self) -> int | None:
        """Look the window up. vLLM, llama.cpp, Groq and others say it in their list of models."""
        if self.at_vendor:
            return await super().find_window()
        match await self.look_up(f"{self.base_url}/models"):
            case {"data": [*listed]}:
                for entry in listed:
                    if isinstance(entry, dict) and (
                        entry.get("id") == self.model or not listed[1:]
                    ):
                        facts = entry | (entry.get("meta") or {})
                        keys = ("max_model_len", "n_ctx", "context_length", "context_window")
                        return next((facts[key] for key in keys if facts.get(key)), None)
        return None

    def body(self, request: ModelRequest) -> bytes:
        fields: Json = {
            "model": self.model,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        if request.tools and request.answer_only:
            fields["tool_choice"] = "none"
        at_openai = self.base_url == ChatModel.vendor.url
        if effort := self._openai_effort(request) if at_openai else request.effort:
            fields["reasoning_effort"] = effort
        if request.output and at_openai and (schema := strict_schema(request.output)):
            named = {"name": "result", "schema": schema, "strict": True}
            fields["response_format"] = {"type": "json_schema", "json_schema": named}
        head = self.head(fields)
        if request.tools:
            head += b',"tools":[%b]' % b",".join(self.encoded(request.tools, _tool))
        has_media = any(map(_media_of, request.messages))
        given = _with_attachments(request.messages) if has_media else request.messages
        messages = self.encoded(given, self._message)
        if request.system:
            messages.insert(0, encode({"role": "system", "content": request.system}))
        # Joined this way, a long history is copied once.
        messages[0] = b'%b,"messages":[%b' % (head, messages[0])
        messages[-1] += b"]}"
        return b",".join(messages)

    def reader(self, sink: Sink) -> Reader:
        return ChatReader(self.name, sink)

    def _openai_effort(self, request: ModelRequest) -> str | None:
        """Choose the effort to send to OpenAI.

        In this API it has no `max`, and refuses tools while a model reasons, even by default.
        """
        if request.tools:
            return "none" if openai_effort(self.model, "none") == "none" else None
        return openai_effort(self.model, "xhigh" if request.effort == "max" else request.effort)

    def _message(self, message: Message) -> list[Json]:
        if isinstance(message, UserMessage):
            parts = [{"type": "text", "text": message.text}, *map(_attachment, message.media)]
            return [{"role": "user", "content": parts if message.media else message.text}]
        if not isinstance(message, Reply):
            return [{"role": "tool", "tool_call_id": message.call.id, "content": message.text}]
        if not message.calls:
            return [{"role": "assistant", "content": message.text}]
        calls = [_call(call) for call in message.calls]
        wire: Json = {"role": "assistant", "content": message.text or None, "tool_calls": calls}
        if message.model == self.name:
            if message.reasoning_field:
                wire[message.reasoning_field] = message.reasoning
            if message.opaque:
                wire |= message.opaque["message"]
                for call, extra in zip(calls, message.opaque["calls"], strict=False):
                    call |= extra
        return [wire]


class OpenRouterModel(ChatModel):
    """A model behind OpenRouter's Chat Completions API."""

    vendor = Vendor(
        "openrouter", "https://openrouter.ai/api/v1", "OPENROUTER_BASE_URL", ("OPENROUTER_API_KEY",)
    )

    def head(self, fields: Json) -> bytes:
        """Start a body, asking Anthropic's models to cache. They do so only when asked."""
        cached = {"cache_control": {"type": "ephemeral"}} if "anthropic/" in self.model else {}
        return super().head(fields | cached)


_media_of = attrgetter("media")


def _with_attachments(messages: Sequence[Message]) -> list[Message]:
    """Add results' media as user messages after the last result, since a result holds only text."""
    arranged = list[Message]()
    waiting = list[Message]()
    for message in messages:
        if not isinstance(message, ToolMessage):
            arranged += waiting
            waiting = []
        elif message.media:
            told = UserMessage(f"Attached to the result of {message.call.name}:", message.media)
            waiting.append(message.__dict__.setdefault("attachments", told))
        arranged.append(message)
    return arranged + waiting


def _attachment(media: Media) -> Json:
    if is_text(media):
        return {"type": "text", "text": text_of(media)}
    if media.mime.startswith("image/"):
        return {"type": "image_url", "image_url": {"url": media.url}}
    return {"type": "file", "file": {"filename": file_name(media), "file_data": media.url}}


def _tool(tool: ToolSpec) -> list[Json]:
    return [{"type": "function", "function": tool}]


def _call(call: ToolCall) -> Json:
    # Servers parse the arguments that they are sent back, and refuse a history with broken ones.
    arguments = call.arguments if json_object(call.arguments) else "{}"
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}
