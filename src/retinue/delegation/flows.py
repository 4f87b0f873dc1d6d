"""Flows: Python that calls agents and tools, and that pauses and recovers like an agent."""

import inspect
from collections.abc import Awaitable, Callable
from contextlib import suppress
from typing import Any, overload

from retinue.delegation.registry import TaskCall
from retinue.errors import CallFailed, ConfigError, ToolError
from retinue.events import Outcome
from retinue.messages import Json, as_text, json_object
from retinue.runtime.agent import Agent
from retinue.runtime.calls import enter, place_call
from retinue.runtime.context import Context
from retinue.runtime.extension import Call, Tool
from retinue.runtime.frame import Frame, frame_of
from retinue.runtime.functions import as_tool, outcome_of
from retinue.runtime.signatures import read_docstring, read_signature, return_type


class Flow[Output = str](Agent[Output]):
    """An async function as an agent.

    On resume it runs again from the top, with finished calls served from the journal.
    """

    kind = "flow"

    def __init__(
        self, function: Callable[..., Awaitable[Output]], name: str | None = None, **options: Any
    ) -> None:
        name = name or function.__name__
        summary, notes = read_docstring(function)
        self._parameters, context = read_signature(function, notes, f"The flow {name}")
        if context is None or not inspect.iscoroutinefunction(function):
            raise ConfigError(f"The flow {name} must be async, and take a `ctx: Context`.")
        returned = return_type(function, name, Any)
        options = {
            "description": summary,
            "output": None if returned in (type(None), Any) else returned,
        } | options
        super().__init__(name, inputs=self._parameters, **options)
        self.function = function
        self._context_parameter = context
        self.steps: list[Tool] = _named_in(function)
        """What it is known to call, for drawing."""

    def brief(self, values: Any) -> str:
        name = self._text_parameter
        return str(values[name]) if name else as_text(self.shape.dump(values))

    async def converse(self, ctx: Context, prompt: str) -> Outcome:
        """Run the function on a prompt.

        As the main agent or a task it is given text: its one parameter, or JSON for several.
        """
        frame = frame_of(ctx)
        name = self._text_parameter
        given = {name: prompt} if name else json_object(prompt) if self._parameters else {}
        if given is None:
            raise ToolError(f"{self.name} takes a JSON object with {', '.join(self._parameters)}.")
        frame.in_flow = True
        try:
            values = self.validate(given) | {self._context_parameter: frame}
            result = await frame.run_branch(self.function(**values))
        finally:
            frame.in_flow = False
        return outcome_of(result, self.name)

    @property
    def _text_parameter(self) -> str | None:
        texts = [name for name, one in self._parameters.items() if one.annotation in (str, Any)]
        return texts[0] if texts and len(self._parameters) == 1 else None


@overload
def flow[T](function: Callable[..., Awaitable[T]], /) -> Flow[T]: ...
@overload
def flow[T](**options: Any) -> Callable[[Callable[..., Awaitable[T]]], Flow[T]]: ...
def flow(function: Any = None, /, **options: Any) -> Any:
    """Make an async function a flow. It takes `name`, `description`, `output_key` and `hooks`.

    It must have effects only through `ctx.call`, and take the same course from the same results.
    """
    return Flow(function, **options) if function else lambda function: Flow(function, **options)


def _named_in(function: Callable[..., Any]) -> list[Tool]:
    with suppress(ValueError):  # A name in its closure is not bound yet.
        found = inspect.getclosurevars(function)
        return [
            v for v in (*found.nonlocals.values(), *found.globals.values()) if isinstance(v, Tool)
        ]
    return []


async def call_for_value(frame: Frame, target: Any, prompt: str | None, arguments: Json) -> Any:
    """Call a tool or an agent for `Context.call`, and return its value.

    The value is the same whether it is fresh or comes from the journal.
    """
    tool = as_tool(target)
    outcome = await call_for_outcome(frame, tool, prompt, arguments)
    if outcome.status != "done":
        raise CallFailed(outcome.text, outcome.status)
    shape = tool.output if isinstance(tool, Agent) else getattr(tool, "returns", None)
    return shape.load(outcome.value) if shape else outcome.value


async def call_for_outcome(
    frame: Frame, tool: Tool, prompt: str | None, arguments: Json
) -> Outcome:
    from retinue.runtime.shapes.schema import to_json

    if prompt is not None:
        if arguments or not isinstance(tool, Agent):
            raise TypeError("Give an agent one prompt, or give named arguments.")
        tool = TaskCall(tool)
        arguments = {"prompt": prompt}
    arguments = to_json(arguments)
    frame.save_flow_state()
    record = await place_call(frame, tool, arguments)
    outcome = await enter(frame, record, Call(tool, arguments))
    frame.save_state()
    return outcome
