"""OpenTelemetry spans by the GenAI conventions. This is imported only once OpenTelemetry is."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

from opentelemetry import trace

from retinue.events import Outcome
from retinue.messages import Message, Reply, ToolMessage, as_text
from retinue.models import ModelRequest
from retinue.runtime.context import Context
from retinue.runtime.extension import Call, Hook, NextCall, NextRequest, NextTurn

_PROVIDERS = {"openai-chat": "openai", "gemini": "gcp.gemini"}


def is_on() -> bool:
    return not isinstance(trace.get_tracer_provider(), trace.ProxyTracerProvider)


class Tracing(Hook):
    """Opens an OpenTelemetry span for each turn, model request and tool call."""

    async def turn(self, ctx: Context, prompt: str, proceed: NextTurn) -> Outcome:
        operation = "invoke_agent" if ctx.agent.kind == "agent" else "invoke_workflow"
        with _span(ctx, operation, ctx.agent.name) as span:
            return _noted(span, await proceed(ctx, prompt))

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        provider, _, name = ctx.model.name.partition(":")
        with _span(ctx, "chat", name, trace.SpanKind.CLIENT) as span:
            _set(span, {"provider.name": _PROVIDERS.get(provider, provider), "request.model": name})
            reply = await proceed(ctx, request)
            facts = {
                "response.model": reply.model.partition(":")[2],
                "response.finish_reasons": ["tool_call" if reply.calls else reply.stop],
                "usage.input_tokens": reply.usage.input_tokens,
                "usage.output_tokens": reply.usage.output_tokens,
                "usage.cache_read.input_tokens": reply.usage.cache_read_tokens,
            }
            if _with_content():
                facts["system_instructions"] = as_text(
                    [{"type": "text", "content": request.system}]
                )
                facts["input.messages"] = as_text(list(map(_content, request.messages)))
                facts["output.messages"] = as_text([_content(reply)])
            _set(span, facts)
            return reply

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        with _span(ctx, "execute_tool", call.tool.name) as span:
            _set(span, {"tool.name": call.tool.name, "tool.call.id": ctx.path})
            outcome = await proceed(ctx, call)
            if _with_content():
                given = as_text(call.arguments)
                _set(span, {"tool.call.arguments": given, "tool.call.result": outcome.text})
            return _noted(span, outcome)


def _with_content() -> bool:
    asked = os.environ.get("OTEL_INSTRUMENTATION_GENAI_CAPTURE_MESSAGE_CONTENT", "")
    return asked.lower() in ("true", "span_only", "span_and_event")


@contextmanager
def _span(
    ctx: Context, operation: str, subject: str, kind: trace.SpanKind = trace.SpanKind.INTERNAL
) -> Iterator[trace.Span]:
    """Open a span for an operation.

    An exception's text may quote the conversation, so only its type is kept.
    """
    with trace.get_tracer("retinue").start_as_current_span(
        f"{operation} {subject}", kind=kind, record_exception=False, set_status_on_exception=False
    ) as span:
        facts = {"operation.name": operation, "agent.name": ctx.agent.name}
        _set(span, facts | {"conversation.id": ctx.session})
        try:
            yield span
        except Exception as error:
            _fail(span, type(error).__name__)
            raise


def _set(span: trace.Span, facts: dict[str, Any]) -> None:
    span.set_attributes({f"gen_ai.{key}": value for key, value in facts.items()})


def _noted(span: trace.Span, outcome: Outcome) -> Outcome:
    if outcome.status != "done":
        _fail(span, outcome.status)
    return outcome


def _fail(span: trace.Span, kind: str) -> None:
    span.set_attribute("error.type", kind)
    span.set_status(trace.StatusCode.ERROR)


def _content(message: Message) -> dict[str, Any]:
    if isinstance(message, ToolMessage):
        part = {"type": "tool_call_response", "id": message.call.id, "response": message.text}
        return {"role": "tool", "parts": [part]}
    parts = [{"type": "text", "content": message.text}]
    for call in message.calls if isinstance(message, Reply) else ():
        parts.append(
            {"type": "tool_call", "id": call.id, "name": call.name, "arguments": call.arguments}
        )
    return {"role": "assistant" if isinstance(message, Reply) else "user", "parts": parts}
