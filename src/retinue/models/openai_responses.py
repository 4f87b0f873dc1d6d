"""OpenAI's Responses API, with nothing stored at the provider."""

from msgspec.json import decode

from retinue.errors import ModelError
from retinue.messages import Json, Media, Message, Reply, ToolCall, Usage, UserMessage
from retinue.models.attachments import file_name, is_text, text_of
from retinue.models.base import ModelRequest, Sink, ToolSpec
from retinue.models.catalogue import openai_effort
from retinue.models.endings import Stop, is_whole, stop_of
from retinue.models.failures import error_text, failure_of
from retinue.models.http.model import HttpModel, Reader, Vendor, encode
from retinue.models.http.schemas import strict_schema

_TRANSIENT = (None, "server_error", "rate_limit_exceeded", "server_is_overloaded", "slow_down")


class ResponsesModel(HttpModel):
    """A model behind OpenAI's Responses API."""

    vendor = Vendor("openai", "https://api.openai.com/v1", "OPENAI_BASE_URL", ("OPENAI_API_KEY",))
    at_vendor = searches = True

    def path(self) -> str:
        return "/responses"

    def body(self, request: ModelRequest) -> bytes:
        fields: Json = {"model": self.model, "stream": True, "store": False}
        if request.tools and request.answer_only:
            fields["tool_choice"] = "none"
        if request.effort and (effort := openai_effort(self.model, request.effort)):
            fields["reasoning"] = {"effort": effort, "summary": "auto"}
        if request.output and (schema := strict_schema(request.output)):
            held = {"type": "json_schema", "name": "result", "schema": schema, "strict": True}
            fields["text"] = {"format": held}
        tools = self.encoded(request.tools, _tool)
        if request.web_search:
            tools.append(b'{"type":"web_search"}')
        declared = b',"tools":[%b]' % b",".join(tools) if tools else b""
        items = self.encoded(request.messages, self._items)
        if request.system:  # Newer models put `instructions` last, where it is never cached.
            items.insert(0, encode({"role": "system", "content": request.system}))
        items[0] = b'%b%b,"input":[%b' % (self.head(fields), declared, items[0])
        items[-1] += b"]}"
        return b",".join(items)

    def reader(self, sink: Sink) -> Reader:
        return _Reader(self.name, sink)

    def _items(self, message: Message) -> list[Json]:
        if not isinstance(message, Reply):
            parts = [{"type": "input_text", "text": message.text}, *map(_attachment, message.media)]
            content = parts if message.media else message.text
            if isinstance(message, UserMessage):
                return [{"role": "user", "content": content}]
            return [{"type": "function_call_output", "call_id": message.call.id, "output": content}]
        if message.opaque and message.model == self.name:
            return list(message.opaque)
        calls = [
            {"type": "function_call", "call_id": c.id, "name": c.name, "arguments": c.arguments}
            for c in message.calls
        ]
        said = {"role": "assistant", "content": message.text}
        return [said, *calls] if message.text or not calls else calls


def _attachment(media: Media) -> Json:
    if is_text(media):
        return {"type": "input_text", "text": text_of(media)}
    if media.mime.startswith("image/"):
        return {"type": "input_image", "image_url": media.url, "detail": "auto"}
    return {"type": "input_file", "filename": file_name(media), "file_data": media.url}


def _tool(tool: ToolSpec) -> list[Json]:
    named = {"name": tool.name, "description": tool.description, "parameters": tool.parameters}
    return [{"type": "function", **named, "strict": False}]


class _Reader(Reader):
    """Builds a reply from the events of the Responses API."""

    def __init__(self, model: str, sink: Sink) -> None:
        super().__init__(model, sink)
        self._items: list[Json] = []
        self._calls_begun = 0
        self._response: Json | None = None

    def event(self, data: bytes) -> None:
        if data == b"[DONE]":
            return
        event = decode(data)
        match event.get("type"):
            case "response.output_text.delta" | "response.refusal.delta":
                self._sink.text(event["delta"])
            case "response.reasoning_summary_text.delta" | "response.reasoning_text.delta":
                self._sink.reasoning(event["delta"])
            case "response.output_item.added":
                self._calls_begun += event["item"]["type"] == "function_call"
            case "response.output_item.done":  # The earlier copy's reasoning may be partial.
                self._items.append(event["item"])
            case "response.completed":
                self._response = event["response"]
            case "response.incomplete" | "response.failed":
                self._response = event["response"] | {"status": "incomplete"}
            case "error":
                self._response = {"error": event.get("error") or event}
            case None:
                self._response = event
                self._sink.text(self.reply().text)

    def reply(self) -> Reply:
        if (response := self._response) is None:
            raise ModelError("its reply broke off", retryable=True)
        if error := response.get("error"):
            raise failure_of(
                f"{error_text(error)} ({error.get('code')})", error.get("code") in _TRANSIENT
            )
        items = self._items or response.get("output") or []
        parts = [part for item in items if item["type"] == "message" for part in item["content"]]
        thoughts = [
            part.get("text", "")
            for item in items
            if item["type"] == "reasoning"
            for part in (*(item.get("summary") or ()), *(item.get("content") or ()))
        ]
        refused = any(part["type"] == "refusal" for part in parts)
        counts = response.get("usage") or {}
        read, written = (counts.get(f"{side}_tokens_details") or {} for side in ("input", "output"))
        cited = (note for part in parts for note in part.get("annotations") or ())
        return Reply(
            "".join(part.get("text") or part.get("refusal") or "" for part in parts),
            tuple(
                ToolCall(item["call_id"], item["name"], item.get("arguments") or "")
                for item in items
                if item["type"] == "function_call"
            ),
            "refusal" if refused else self._stop(response, items),
            Usage(
                1,
                counts.get("input_tokens") or 0,
                counts.get("output_tokens") or 0,
                read.get("cached_tokens") or 0,
                read.get("cache_write_tokens") or 0,
                written.get("reasoning_tokens") or 0,
            ),
            self._model,
            "\n\n".join(thoughts),
            opaque=_to_echo(items),
            sources=tuple(dict.fromkeys(note["url"] for note in cited if "url" in note)),
        )

    def _stop(self, response: Json, items: list[Json]) -> Stop:
        """Work out how a response ended.

        Some servers call it completed though one of its items is not.
        """
        reason = (response.get("incomplete_details") or {}).get("reason")
        if (stop := stop_of(reason or response.get("status"))) != "end":
            return stop
        ended = sum(item["type"] == "function_call" for item in items)
        cut = ended < self._calls_begun or any(map(_is_cut, items))
        return "length" if cut else "end"


def _is_cut(item: Json) -> bool:
    if item["type"] == "function_call" and item.get("status") == "in_progress":
        return not is_whole(item.get("arguments") or "")
    return item["type"] in ("function_call", "message") and item.get("status") == "incomplete"


def _to_echo(items: list[Json]) -> list[Json] | None:
    """Return the items to send back in later requests, or None if that is of no use.

    Reasoning is refused without the item that followed it, or with nothing but an id.
    """
    while items and items[-1]["type"] == "reasoning":
        items = items[:-1]
    reasoning = [item for item in items if item["type"] == "reasoning"]
    if not all(item.get("encrypted_content") or item.get("content") for item in reasoning):
        return None
    if not reasoning and not any(item.get("phase") for item in items):
        return None
    return [
        {"summary": []} | kept if item["type"] == "reasoning" else kept
        for item in items
        if (kept := {key: value for key, value in item.items() if value is not None})
    ]
