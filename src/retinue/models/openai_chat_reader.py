"""A Chat Completions reply, from any of the ways in which compatible servers send one."""

from typing import Any

import msgspec
from msgspec import Struct

from retinue.errors import ModelError
from retinue.messages import (
    Json,
    Reply,
    ToolCall,
    Usage,
    as_text,
    json_object,
)
from retinue.models.base import Sink, new_call_id
from retinue.models.endings import is_whole, stop_of
from retinue.models.failures import error_text, failure_of, is_transient
from retinue.models.http.model import Reader


class _Function(Struct, gc=False):
    """A piece of a call's name and arguments."""

    name: str | None = None
    arguments: Any = None


class _CallDelta(Struct, gc=False):
    """A piece of one tool call."""

    index: int | None = None
    id: str | None = None
    function: _Function | None = None
    extra_content: Any = None


class _Delta(Struct, gc=False):
    """A piece of a streamed message, or the whole of one that was not streamed."""

    content: str | list[Json] | None = None
    tool_calls: list[_CallDelta] | None = None
    refusal: str | None = None
    reasoning: str | None = None
    reasoning_content: str | None = None
    reasoning_details: list[Json] | None = None
    extra_content: Any = None


class _Choice(Struct, gc=False):
    """One choice in a chunk, with the reason why it finished."""

    delta: _Delta | None = None
    message: _Delta | None = None
    finish_reason: str | None = None


class _Details(Struct, gc=False):
    """The breakdown of a count of tokens."""

    cached_tokens: int | None = None
    cache_write_tokens: int | None = None
    reasoning_tokens: int | None = None


class _Usage(Struct, gc=False):
    """The server's counts of tokens."""

    prompt_tokens: int | None = None
    completion_tokens: int | None = None
    prompt_tokens_details: _Details | None = None
    completion_tokens_details: _Details | None = None


class _Chunk(Struct, gc=False):
    """One event of a stream, or a whole response."""

    choices: list[_Choice] | None = None
    usage: _Usage | None = None
    error: Any = None


_decode = msgspec.json.Decoder(_Chunk).decode
_NO_DETAILS = _Details()


class _Draft(Struct):
    """A tool call that is being put together from its pieces."""

    index: int | None
    id: str
    name: str = ""
    arguments: list[str] = []
    extra: Json = {}


class ChatReader(Reader):
    """Builds a reply from the chunks of a Chat Completions response."""

    def __init__(self, model: str, sink: Sink) -> None:
        super().__init__(model, sink)
        self._text: list[str] = []
        self._reasoning: list[str] = []
        self._reasoning_field = ""
        self._calls: list[_Draft] = []
        self._echo: Json = {}
        self._usage = _Usage()
        self._finish: str | None = None
        """The finish reason. It is empty if the reply ended and the server gave none."""
        self._refused = False

    def event(self, data: bytes) -> None:
        if data == b"[DONE]":
            self._finish = self._finish or ""
            return
        chunk = _decode(data)
        if chunk.error:
            self._error(chunk.error)
        if chunk.usage:
            self._usage = chunk.usage
        for choice in chunk.choices or ():
            # A gateway may add a "stop" of its own after the server's word for a cut.
            if (choice.finish_reason or choice.message) and stop_of(self._finish) == "end":
                self._finish = choice.finish_reason or self._finish or ""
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
        made = tuple(calls.values())
        return Reply(
            "".join(self._text),
            made,
            "refusal" if self._refused else stop_of(self._finish, made),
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
                    or (function.arguments and is_whole("".join(draft.arguments)))
                )
                return None if starts_another else draft
        return None

    def _error(self, error: Any) -> None:
        match error:
            # Groq checks calls itself. Passed on, the bad call gets an error that can be acted on.
            case {"code": "tool_use_failed", "failed_generation": str(written)}:
                call = json_object(written) or {}
                arguments = as_text(call.get("arguments", "" if "name" in call else written))
                self._calls.append(_Draft(None, "", str(call.get("name", "")), [arguments]))
                self._finish = self._finish or ""
            case {"status_code": int(status)} | {"code": int(status)}:
                raise failure_of(error_text(error), is_transient(status), status)
            case _:
                raise failure_of(error_text(error), "invalid_request" not in str(error))


def _merge_details(details: list[Json], delta: _Delta) -> None:
    """Merge a delta's reasoning blocks into `details`.

    OpenRouter streams each block in pieces, and wants it back whole.
    """
    for piece in delta.reasoning_details or ():
        last = details[-1] if details else {}
        same = all(last.get(key) == piece.get(key) for key in ("type", "index"))
        if not same or "data" in piece:
            details.append(piece)
            continue
        for key, value in piece.items():
            if value:
                last[key] = (last.get(key) or "") + value if key in ("text", "summary") else value
