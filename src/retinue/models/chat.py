"""Chat Completions, as OpenAI and the many compatible servers speak it."""

import os
from collections.abc import Mapping
from typing import Any

import msgspec
from msgspec import Struct

from retinue.errors import ConfigError, ModelError
from retinue.messages import (
    Json,
    Message,
    Reply,
    ToolCall,
    Usage,
    UserMessage,
    as_text,
    json_object,
)
from retinue.models.base import ModelRequest, Sink, ToolSpec, new_call_id
from retinue.models.http import HttpModel, encode, error_text, is_transient

PRESETS = {
    "openai-chat": ("OPENAI_BASE_URL", "https://api.openai.com/v1", "OPENAI_API_KEY"),
    "openrouter": ("OPENROUTER_BASE_URL", "https://openrouter.ai/api/v1", "OPENROUTER_API_KEY"),
    "ollama": ("OLLAMA_BASE_URL", "", "OLLAMA_API_KEY"),
}


def ollama_url() -> str:
    """OLLAMA_HOST may leave out the scheme or, with no scheme, the port."""
    host = os.environ.get("OLLAMA_HOST", "").strip().rstrip("/") or "127.0.0.1"
    if "://" not in host:
        host = f"http://{host}" if host.rpartition(":")[2].isdigit() else f"http://{host}:11434"
    return f"{host}/v1"


class ChatModel(HttpModel):
    """Any Chat Completions server.

    Args:
        model: The model's name at the server.
        provider: The preset that supplies what is not given: `openai-chat`, `openrouter`, `ollama`.
        timeout: The longest silence from the server, in seconds.
        settings: More fields for every request, such as `temperature`.
    """

    def __init__(
        self,
        model: str,
        *,
        provider: str = "openai-chat",
        base_url: str | None = None,
        api_key: str | None = None,
        headers: Mapping[str, str] | None = None,
        timeout: float = 300,
        retries: int = 6,
        settings: Json | None = None,
    ) -> None:
        url_variable, vendor_url, key_variable = PRESETS[provider]
        if api_key is None:  # The vendor's key does not follow a URL that the program chose.
            api_key = os.environ.get(key_variable, "") if base_url in (None, vendor_url) else ""
        key = api_key.strip()
        url = base_url or os.environ.get(url_variable, "").strip() or vendor_url or ollama_url()
        self.at_vendor = url.rstrip("/") == vendor_url
        if self.at_vendor and not key:
            raise ConfigError(f"{provider}:{model} needs a key. Set {key_variable}.")
        super().__init__(
            f"{provider}:{model}",
            f"{url.rstrip('/')}/chat/completions",
            {**({"Authorization": f"Bearer {key}"} if key else {}), **(headers or {})},
            key=key,
            key_variable=key_variable,
            timeout=timeout,
            retries=retries,
        )
        fields = {"model": model, "stream": True, "stream_options": {"include_usage": True}}
        self._head = encode(fields | (settings or {}))[:-1]

    def body(self, request: ModelRequest) -> bytes:
        messages = self.encoded(request.messages, self._message)
        if request.system:
            messages.insert(0, encode({"role": "system", "content": request.system}))
        head = self._head
        if request.tools:
            head += b',"tools":[%b]' % b",".join(self.encoded(request.tools, _tool))
            if request.answer_only:
                head += b',"tool_choice":"none"'
        if request.effort:
            head += b',"reasoning_effort":%b' % encode(request.effort)
        # Joined this way, a long history is copied once.
        messages[0] = b'%b,"messages":[%b' % (head, messages[0])
        messages[-1] += b"]}"
        return b",".join(messages)

    def reader(self, sink: Sink) -> "_Reader":
        return _Reader(self.name, sink)

    def _message(self, message: Message) -> Json:
        if isinstance(message, UserMessage):
            return {"role": "user", "content": message.text}
        if not isinstance(message, Reply):
            return {"role": "tool", "tool_call_id": message.call.id, "content": message.text}
        if not message.calls:
            return {"role": "assistant", "content": message.text}
        calls = [_call(call) for call in message.calls]
        wire: Json = {"role": "assistant", "content": message.text or None, "tool_calls": calls}
        if message.model == self.name:
            if message.reasoning_field:
                wire[message.reasoning_field] = message.reasoning
            if message.opaque:
                wire |= message.opaque["message"]
                for call, extra in zip(calls, message.opaque["calls"], strict=False):
                    call |= extra
        return wire


def _tool(tool: ToolSpec) -> Json:
    return {"type": "function", "function": tool}


def _call(call: ToolCall) -> Json:
    # Servers parse the arguments that they are sent back, and refuse a history with broken ones.
    arguments = call.arguments if json_object(call.arguments) else "{}"
    function = {"name": call.name, "arguments": arguments}
    return {"id": call.id, "type": "function", "function": function}


class _Function(Struct, gc=False):
    name: str | None = None
    arguments: Any = None


class _CallDelta(Struct, gc=False):
    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Delta(Struct, gc=False):
    content: str | list[Json] | None = None
    tool_calls: list[_CallDelta] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    extra_content: Any = None


class _Choice(Struct, gc=False):
    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None


class _Details(Struct, gc=False):
    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct, gc=False):
    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(Struct, gc=False):
    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode
_NO_DETAILS = _Details()


class _Draft(Struct):
    index: int | None
    id: str
    name: str = ""
    arguments: list[str] = []
    extra: Json = {}


class _Reader:
    def __init__(self, model: str, sink: Sink) -> None:
        self._model, self._sink = model, sink
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field = ""
        self._calls: list[_Draft] = []
        self._echo: Json = {}
        self._usage = _Usage()
        self._finish: str | None = None
        self._refused = False

    def event(self, data: bytes) -> None:
        if data == b"[DONE]":
            self._finish = self._finish or "stop"
            return
        chunk = _decode(data)
        if chunk.error:
            self._error(chunk.error)
        if chunk.usage:
            self._usage = chunk.usage
        for choice in chunk.choices or ():
            if choice.finish_reason or choice.message:
                self._finish = choice.finish_reason or "stop"
            delta = choice.delta or choice.message
            if delta is None:
                continue
            if delta.reasoning or delta.reasoning_content is not None:
                self._think(delta)
            if text := delta.content or delta.refusal:
                if not isinstance(text, str):
                    text = "".join(part["text"] for part in text if part.get("type") == "text")
                self._refused = bool(delta.refusal)
                self._text.append(text)
                self._sink.text(text)
            if delta.tool_calls:
                for call in delta.tool_calls:
                    self._extend(call, whole=choice.delta is None)
            if delta.reasoning_details:
                _merge_details(self._echo.setdefault("reasoning_details", []), delta)
            if delta.extra_content:
                self._echo["extra_content"] = delta.extra_content

    def reply(self) -> Reply:
        if self._finish in (None, "error"):
            raise ModelError("its reply broke off", retryable=True)
        calls: dict[str, ToolCall] = {}
        for draft in self._calls:
            call_id = draft.id if draft.id and draft.id not in calls else new_call_id()
            calls[call_id] = ToolCall(call_id, draft.name or "unnamed", "".join(draft.arguments))
        extras = [draft.extra for draft in self._calls]
        read = self._usage.prompt_tokens_details or _NO_DETAILS
        written = self._usage.completion_tokens_details or _NO_DETAILS
        refused = self._refused or self._finish == "content_filter"
        return Reply(
            "".join(self._text),
            tuple(calls.values()),
            "refusal" if refused else "length" if self._finish == "length" else "end",
            Usage(
                1,
                self._usage.prompt_tokens or 0,
                self._usage.completion_tokens or 0,
                read.cached_tokens or 0,
                read.cache_write_tokens or 0,
                written.reasoning_tokens or 0,
            ),
            self._model,
            "".join(self._reasoning),
            self._reasoning_field,
            {"message": self._echo, "calls": extras} if self._echo or any(extras) else None,
        )

    def _think(self, delta: _Delta) -> None:
        self._reasoning_field = "reasoning" if delta.reasoning else "reasoning_content"
        if text := delta.reasoning or delta.reasoning_content:
            self._reasoning.append(text)
            self._sink.reasoning(text)

    def _extend(self, delta: _CallDelta, whole: bool) -> None:
        function = delta.function or _Function()
        draft = None if whole else self._continued(delta, function)
        if draft is None:
            self._calls.append(draft := _Draft(delta.index, ""))
        draft.id = draft.id or delta.id or ""
        draft.name = draft.name or function.name or ""
        if function.arguments is not None:
            draft.arguments.append(as_text(function.arguments))
        if delta.extra_content:
            draft.extra["extra_content"] = delta.extra_content

    def _continued(self, delta: _CallDelta, function: _Function) -> _Draft | None:
        """The call that a delta belongs to. Servers omit or reuse both the index and the id."""
        for draft in reversed(self._calls):
            if delta.index in (None, draft.index) and (not delta.id or draft.id in ("", delta.id)):
                starts_another = (function.name and draft.name) and (
                    function.name != draft.name
                    or (function.arguments and _is_complete("".join(draft.arguments)))
                )
                return None if starts_another else draft
        return None

    def _error(self, error: Any) -> None:
        match error:
            # Groq checks calls itself. Passed on, the bad call gets an error that can be acted on.
            case {"code": "tool_use_failed", "failed_generation": str(written)}:
                call = json_object(written) or {}
                arguments = as_text(call.get("arguments", written))
                self._calls.append(_Draft(None, "", str(call.get("name", "")), [arguments]))
                self._finish = "tool_calls"
            case {"status_code": int(status)} | {"code": int(status)}:
                raise ModelError(error_text(error), retryable=is_transient(status))
            case _:
                raise ModelError(error_text(error), retryable="invalid_request" not in str(error))


def _is_complete(arguments: str) -> bool:
    return arguments.rstrip().endswith("}") and json_object(arguments) is not None


def _merge_details(details: list[Json], delta: _Delta) -> None:
    """OpenRouter streams each reasoning block in pieces, and wants it back whole."""
    for piece in delta.reasoning_details or ():
        last = details[-1] if details else {}
        same = all(last.get(key) == piece.get(key) for key in ("type", "index"))
        if not same or "data" in piece:
            details.append(piece)
            continue
        for key, value in piece.items():
            if value:
                last[key] = (last.get(key) or "") + value if key in ("text", "summary") else value
