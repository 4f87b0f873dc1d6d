"""Every request is held against the vendor SDK's own types, with unknown keys refused."""

from collections.abc import Iterator
from functools import cache

from pydantic import TypeAdapter

from support import apis

COMPATIBLE = ("reasoning", "reasoning_content", "reasoning_details", "extra_content")
"""What other vendors' Chat servers add to a message, and want back."""


@cache
def adapter(api):
    if api is apis.Messages:
        from anthropic.types.message_create_params import MessageCreateParamsStreaming as Params
    elif api is apis.Responses:
        from openai.types.responses.response_create_params import (
            ResponseCreateParamsStreaming as Params,
        )
    else:
        from openai.types.chat.completion_create_params import (
            CompletionCreateParamsStreaming as Params,
        )
    return TypeAdapter(Params)


def without(value, keys):
    if isinstance(value, dict):
        return {key: without(inner, keys) for key, inner in value.items() if key not in keys}
    return [without(inner, keys) for inner in value] if isinstance(value, list) else value


def walk(value):
    """pydantic checks an Iterable only as it is read."""
    if isinstance(value, dict | list | Iterator):
        for inner in value.values() if isinstance(value, dict) else value:
            walk(inner)


def check(api, body):
    if api is apis.Gemini:
        from google.genai import types

        kinds = {
            "contents": list[types.Content],
            "tools": list[types.Tool],
            "systemInstruction": types.Content,
            "toolConfig": types.ToolConfig,
            "generationConfig": types.GenerationConfig,
            "continuationToken": str,
        }
        for key, value in body.items():
            TypeAdapter(kinds[key]).validate_python(value)
        return
    if api is apis.Chat:
        body = body | {"messages": without(body["messages"], COMPATIBLE)}
    walk(adapter(api).validate_python(body, extra="forbid"))
