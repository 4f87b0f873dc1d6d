"""A strict scripted model, for testing teams without a provider."""

import asyncio
from collections.abc import Callable, Sequence
from typing import Any

from retinue.messages import Message, Reply, ToolCall, ToolMessage, Usage, UserMessage, as_text
from retinue.models import Model, ModelRequest, Sink

__all__ = ["ScriptError", "ScriptedModel", "call"]

Move = str | ToolCall | Sequence[str | ToolCall] | Reply | Exception
Step = Move | Callable[[ModelRequest], Move]


class ScriptError(BaseException):
    """The run left the script. It is no `Exception`, so it is never turned into an error result."""


def call(tool: str, /, **arguments: Any) -> ToolCall:
    return ToolCall("", tool, as_text(arguments))


class ScriptedModel(Model):
    """A model that gives the nth step of a script to a conversation that holds n replies.

    So one script serves parallel runs of an agent, and goes on rightly in a new process. A step is
    an answer, a `call`, a list of them, an exception to raise, or a function of the request that
    gives one of those.

    It raises `ScriptError` past the script's end, for a call with no result, and, if `strict`, for
    a scripted call to a tool that was not offered.
    """

    name = "scripted:model"

    def __init__(self, *steps: Step, delay: float = 0, strict: bool = True) -> None:
        self._steps = steps
        self._delay = delay
        self._strict = strict
        self._reached = 0
        self.requests: list[ModelRequest] = []

    async def reply(self, request: ModelRequest, sink: Sink) -> Reply:
        self.requests.append(request)
        _check_pairing(request.messages)
        number = sum(isinstance(message, Reply) for message in request.messages)
        if number >= len(self._steps):
            raise ScriptError(
                f"The script has {len(self._steps)} steps, and another reply was asked for after: "
                f"{request.messages[-1].text!r}"
            )
        self._reached = max(self._reached, number + 1)
        await asyncio.sleep(self._delay)
        step = self._steps[number]
        reply = self._reply(step(request) if callable(step) else step, request, number)
        if reply.text:
            sink.text(reply.text)
        return reply

    def assert_finished(self) -> None:
        if self._reached < len(self._steps):
            raise AssertionError(f"Only {self._reached} of {len(self._steps)} steps were used.")

    def _reply(self, move: Move, request: ModelRequest, number: int) -> Reply:
        if isinstance(move, Exception):
            raise move
        if isinstance(move, Reply):
            return move
        parts = [move] if isinstance(move, str | ToolCall) else move
        text = "".join(part for part in parts if isinstance(part, str))
        calls = tuple(
            ToolCall(part.id or f"call_{number}_{place}", part.name, part.arguments)
            for place, part in enumerate(parts)
            if isinstance(part, ToolCall)
        )
        offered = [tool.name for tool in request.tools]
        if self._strict and (missing := [c.name for c in calls if c.name not in offered]):
            raise ScriptError(f"The script calls {missing[0]}, but the tools are {offered}.")
        read = len(request.system) + sum(len(message.text) for message in request.messages)
        written = len(text) + sum(len(call.arguments) for call in calls)
        return Reply(text, calls, usage=Usage(1, read // 4 + 1, written // 4 + 1), model=self.name)


def _check_pairing(messages: Sequence[Message]) -> None:
    """Check, as providers do, that each call is followed by exactly one result, in order."""
    waiting: list[str] = []
    for message in (*messages, UserMessage("")):
        if isinstance(message, ToolMessage):
            if not waiting or waiting.pop(0) != message.call.id:
                raise ScriptError(f"The result for {message.call.id} is out of place.")
        elif waiting:
            raise ScriptError(f"The calls {waiting} have no result.")
        elif isinstance(message, Reply):
            waiting = [call.id for call in message.calls]
