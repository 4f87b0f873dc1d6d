"""Any pydantic-ai model: Bedrock, Vertex, Azure, Mistral and the rest."""

from typing import Any

from retinue.errors import ConfigError, ContextOverflow, ModelError, needs
from retinue.messages import Json, Message, Reply, ToolCall, Usage, UserMessage, as_text
from retinue.models.attachments import is_text, text_of
from retinue.models.base import Model, ModelRequest, Sink
from retinue.models.endings import stop_of
from retinue.models.failures import is_transient, with_status

with needs("providers"):
    from pydantic_ai import direct, exceptions, messages, models, tools


class Bridge(Model):
    """A pydantic-ai model as a `Model`.

    `model` is such a model, or its name. Retries are left to the vendor's own SDK.
    """

    at_vendor = True

    def __init__(
        self,
        model: str | models.Model,
        *,
        window: int | None = None,
        settings: Json | None = None,
    ) -> None:
        try:
            self._model = models.infer_model(model)
        except (ImportError, ValueError, exceptions.UserError) as error:
            raise ConfigError(f"pydantic-ai cannot use {model}: {error}") from None
        spec = model if isinstance(model, str) else f"{model.system}:{model.model_name}"
        self.name = f"pydantic-ai:{spec}"
        self.window = window
        self._settings: Json = settings or {}

    async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
        history = [
            message.__dict__.get(self.name)
            or message.__dict__.setdefault(self.name, self._theirs(message))
            for message in request.messages
        ]
        if request.system:
            history.insert(0, messages.ModelRequest([messages.SystemPromptPart(request.system)]))
        offered = [
            tools.ToolDefinition(
                name=t.name, description=t.description, parameters_json_schema=t.parameters
            )
            for t in request.tools
        ]
        settings: Any = {}
        if request.effort:
            settings["thinking"] = False if request.effort == "none" else request.effort
        settings |= {"tool_choice": "none"} if request.answer_only and offered else {}
        try:
            async with direct.model_request_stream(
                self._model,
                history,
                model_settings=settings | self._settings,
                model_request_parameters=models.ModelRequestParameters(function_tools=offered),
            ) as stream:
                async for event in stream:
                    match getattr(event, "delta", None) or (
                        isinstance(event, messages.PartStartEvent) and event.part
                    ):
                        case (
                            messages.TextPart(content=text)
                            | messages.TextPartDelta(content_delta=text)
                        ):
                            sink.text(text)
                        case (
                            messages.ThinkingPart(content=text)
                            | messages.ThinkingPartDelta(content_delta=str(text))
                        ):
                            sink.reasoning(text)
                return self._ours(stream.get())
        except exceptions.AgentRunError as error:
            raise self._failure(error) from None

    def _failure(self, error: Exception) -> ModelError:
        told = f"{self.name} failed: {error}"
        status = error.status_code if isinstance(error, exceptions.ModelHTTPError) else 0
        if isinstance(error, exceptions.ModelContextWindowExceededError):
            return with_status(ContextOverflow(told), status)
        retryable = is_transient(status) or isinstance(error, exceptions.ModelConnectionError)
        return with_status(ModelError(told, retryable=retryable), status)

    def _theirs(self, message: Message) -> Any:
        media = [
            text_of(one) if is_text(one) else messages.BinaryContent(one.data, media_type=one.mime)
            for one in message.media
        ]
        content: Any = [message.text, *media] if media else message.text
        if isinstance(message, UserMessage):
            return messages.ModelRequest([messages.UserPromptPart(content)])
        if not isinstance(message, Reply):
            return messages.ModelRequest(
                [messages.ToolReturnPart(message.call.name, content, message.call.id)]
            )
        if message.opaque and message.model == self.name:
            return messages.ModelMessagesTypeAdapter.validate_json(message.opaque)[0]
        calls = [
            messages.ToolCallPart(call.name, call.arguments, call.id) for call in message.calls
        ]
        said = [messages.TextPart(message.text)] if message.text else []
        return messages.ModelResponse([*said, *calls])

    def _ours(self, response: messages.ModelResponse) -> Reply:
        used = response.usage
        calls = tuple(
            ToolCall(c.tool_call_id, c.tool_name, "" if c.args is None else as_text(c.args))
            for c in response.tool_calls
        )
        signed = any(getattr(p, "signature", None) or p.provider_details for p in response.parts)
        return Reply(
            response.text or "",
            calls,
            stop_of(_finish_reason(response), calls),
            Usage(
                1,
                used.input_tokens,
                used.output_tokens,
                used.cache_read_tokens,
                used.cache_write_tokens,
            ),
            self.name,
            response.thinking or "",
            opaque=messages.ModelMessagesTypeAdapter.dump_json([response]).decode()
            if signed
            else None,
        )


def _finish_reason(response: messages.ModelResponse) -> str | None:
    """Return pydantic-ai's finish reason, or the server's own if pydantic-ai does not know it."""
    reason = response.finish_reason
    servers = (response.provider_details or {}).get("finish_reason")
    if response.state != "complete" and reason != "content_filter":
        return response.state
    if reason == "stop" and response.provider_url and not servers:
        return None  # It says "stop" for a server that said nothing.
    return reason or servers
