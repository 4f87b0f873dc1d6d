"""Google's Gemini API, through generateContent."""

from itertools import groupby
from typing import Any
from urllib.parse import quote

from msgspec.json import decode

from retinue.errors import ModelError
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
from retinue.models.attachments import full_text, is_text, text_of
from retinue.models.base import ModelRequest, Sink, ToolSpec, new_call_id
from retinue.models.failures import error_text, failure_of, is_transient
from retinue.models.http.model import HttpModel, Reader, Vendor, encode

UNSIGNED = "skip_thought_signature_validator"
"""The documented stand-in signature, for a call that has none which still holds."""
_OPENINGS = (b'{"role":"user","parts":[', b'{"role":"model","parts":[')
_LEVELS = {"none": "LOW", "minimal": "LOW", "xhigh": "HIGH", "max": "HIGH"}
_WITH_XHIGH = ("gemini-4-hydrogen", "gemini-4-neon", "gemini-helium")
_BUDGETS = {"LOW": 1024, "MEDIUM": 8192, "HIGH": 24576}
_WORTH_RETRYING = (
    None, "MALFORMED_FUNCTION_CALL", "MALFORMED_RESPONSE", "UNEXPECTED_TOOL_CALL", "OTHER",
)  # fmt: skip
_CUT = ("MAX_TOKENS", "CONTINUATION", "TOO_MANY_TOOL_CALLS")


class GeminiModel(HttpModel):
    """A model behind Google's Gemini API."""

    vendor = Vendor(
        "gemini",
        "https://generativelanguage.googleapis.com",
        "GOOGLE_GEMINI_BASE_URL",
        ("GOOGLE_API_KEY", "GEMINI_API_KEY"),
    )
    at_vendor = searches = True

    @property
    def _is_old(self) -> bool:
        return self.model.startswith(("gemini-1", "gemini-2"))

    def path(self) -> str:
        version = "" if self.base_url.endswith(("/v1", "/v1beta")) else "/v1beta"
        model = quote(self.model.removeprefix("models/"), safe="")
        return f"{version}/models/{model}:streamGenerateContent?alt=sse"

    def headers(self) -> dict[str, str]:
        return {"x-goog-api-key": self._key} if self._key else {}

    def body(self, request: ModelRequest) -> bytes:
        config: Json = {}
        thinking: Json = {} if self._is_old else {"includeThoughts": True}
        if request.effort:
            level = _LEVELS.get(request.effort, request.effort.upper())
            if request.effort in ("xhigh", "max") and self.model.startswith(_WITH_XHIGH):
                level = "XHIGH"
            depth = (
                {"thinkingBudget": _BUDGETS.get(level, -1)}
                if self._is_old
                else {"thinkingLevel": level}
            )
            thinking = {"includeThoughts": True, **depth}
        if thinking:
            config["thinkingConfig"] = thinking
        if request.output and not (self._is_old and request.tools):
            config |= {
                "responseMimeType": "application/json",
                "responseJsonSchema": _plain(request.output),
            }
        fields: Json = {"generationConfig": config}
        if request.system:
            fields["systemInstruction"] = {"parts": [{"text": request.system}]}
        tools = [b'{"googleSearch":{}}'] if request.web_search else []
        if request.tools:
            tools.append(
                b'{"functionDeclarations":[%b]}' % b",".join(self.encoded(request.tools, _tool))
            )
            if request.answer_only:
                fields["toolConfig"] = {"functionCallingConfig": {"mode": "NONE"}}
        declared = b',"tools":[%b]' % b",".join(tools) if tools else b""
        contents = self.grouped(request.messages, self._parts, *_OPENINGS)
        return b"".join((self.head(fields), declared, b',"contents":[', contents, b"]}"))

    def reader(self, sink: Sink) -> Reader:
        return _Reader(self.name, sink)

    def _parts(self, message: Message) -> list[Json]:
        if isinstance(message, UserMessage):
            return [{"text": message.text}, *map(_attachment, message.media)]
        if not isinstance(message, Reply):
            # A result's own parts cannot be text.
            attached = [_attachment(media) for media in message.media if not is_text(media)]
            response: Json = {"id": message.call.id, "name": message.call.name}
            response["response"] = {"error" if message.failed else "output": full_text(message)}
            if attached and not self._is_old:
                return [{"functionResponse": response | {"parts": attached}}]
            return [{"functionResponse": response}, *attached]
        if message.opaque and message.model == self.name:
            return list(message.opaque)
        calls: list[Json] = [
            {"functionCall": {"id": c.id, "name": c.name, "args": json_object(c.arguments) or {}}}
            for c in message.calls
        ]
        if calls and not self._is_old:
            calls[0]["thoughtSignature"] = UNSIGNED
        return [{"text": message.text or "(empty)"}, *calls] if message.text or not calls else calls


def _attachment(media: Media) -> Json:
    if is_text(media):
        return {"text": text_of(media)}
    return {"inlineData": {"mimeType": media.mime, "data": media.base64}}


def _tool(tool: ToolSpec) -> list[Json]:
    schema = _plain(tool.parameters)
    return [{"name": tool.name, "description": tool.description, "parametersJsonSchema": schema}]


def _plain(schema: Any) -> Any:
    """Return a schema without the keywords that Gemini refuses."""
    if isinstance(schema, list):
        return list(map(_plain, schema))
    if not isinstance(schema, dict):
        return schema
    plain: Json = {}
    for key, value in schema.items():
        if key in ("properties", "$defs"):
            plain[key] = {name: _plain(inner) for name, inner in value.items()}
        elif key == "const":
            plain["enum"] = [value]
        elif key not in ("$schema", "title", "examples", "discriminator"):
            plain[key] = value if key in ("default", "enum") else _plain(value)
    return plain


class _Reader(Reader):
    """Builds a reply from the chunks of the Gemini API."""

    def __init__(self, model: str, sink: Sink) -> None:
        super().__init__(model, sink)
        self._parts: list[Json] = []
        self._sources: list[str] = []
        self._counts: Json = {}
        self._usage = Usage(1)
        self._context = 0
        self._finish: str | None = None
        self._token: str | None = None

    def event(self, data: bytes) -> None:
        event = decode(data)
        if error := event.get("error"):
            status = error.get("code") or 0
            raise failure_of(error_text(error), is_transient(status or 500), status)
        self._counts = event.get("usageMetadata") or self._counts
        if "promptFeedback" in event and event["promptFeedback"].get("blockReason"):
            self._finish = "SAFETY"
        for candidate in event.get("candidates", ())[:1]:
            for part in candidate.get("content", {}).get("parts", ()):
                if text := part.get("text"):
                    (self._sink.reasoning if part.get("thought") else self._sink.text)(text)
                elif call := part.get("functionCall"):
                    call["id"] = call.get("id") or new_call_id()
                self._parts.append(part)
            self._finish = candidate.get("finishReason") or self._finish
            self._token = candidate.get("continuationToken") or self._token
            if grounding := candidate.get("groundingMetadata"):
                chunks = grounding.get("groundingChunks", ())
                self._sources += [chunk["web"]["uri"] for chunk in chunks if "web" in chunk]

    def sequel(self, body: bytes) -> bytes | None:
        counts = self._counts
        self._counts = {}
        thought = counts.get("thoughtsTokenCount", 0)
        cached = counts.get("cachedContentTokenCount", 0)
        read = counts.get("promptTokenCount", 0) + counts.get("toolUsePromptTokenCount", 0)
        written = counts.get("candidatesTokenCount", 0) + thought
        self._context = read + written if self._usage.input_tokens else 0
        self._usage += Usage(0, read, written, cached, 0, thought)
        if self._finish != "CONTINUATION" or not self._token:
            return None
        token = self._token
        self._token = None
        self._finish = None
        return b'%b,"continuationToken":%b}' % (body[:-1], encode(token))

    def reply(self) -> Reply:
        finish = self._finish
        parts = _joined(self._parts)
        if finish in _WORTH_RETRYING or finish == "MISSING_THOUGHT_SIGNATURE":
            raise ModelError(
                f"its reply broke off ({finish or 'no end'})", retryable=finish in _WORTH_RETRYING
            )
        refused = finish != "STOP" and finish not in _CUT
        calls = [part["functionCall"] for part in parts if "functionCall" in part and not refused]
        signed = not refused and any("thoughtSignature" in part for part in parts)
        return Reply(
            "".join(part.get("text", "") for part in parts if not part.get("thought")),
            tuple(
                ToolCall(call["id"], call["name"], as_text(call.get("args") or {}))
                for call in calls
            ),
            "refusal" if refused else "length" if finish in _CUT else "end",
            self._usage,
            self._model,
            "".join(part.get("text", "") for part in parts if part.get("thought")),
            opaque=parts if signed else None,
            sources=tuple(dict.fromkeys(self._sources)),
            context=self._context,
        )


def _joined(parts: list[Json]) -> list[Json]:
    """Join each run of unsigned text into one part. A signed part stays exactly as it came."""
    joined: list[Json] = []
    for kind, run in groupby(parts, key=sorted):
        if kind not in (["text"], ["text", "thought"]):
            joined += run
        elif text := "".join(part["text"] for part in run):
            joined.append({"text": text, "thought": True} if "thought" in kind else {"text": text})
    return joined
