"""Tools from plain functions."""

import asyncio
import contextvars
import inspect
import threading
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import suppress
from functools import cached_property, partial, update_wrapper
from typing import (
    TYPE_CHECKING,
    Any,
    overload,
)

from msgspec import DecodeError
from msgspec.json import decode

from retinue.errors import ConfigError, ToolError
from retinue.events import Outcome
from retinue.messages import Media, as_text, well_formed
from retinue.runtime.context import Context
from retinue.runtime.extension import Tool, Toolset
from retinue.runtime.signatures import read_docstring, read_signature, return_type

if TYPE_CHECKING:
    from retinue.runtime.shapes.schema import Shape

ToolLike = Tool | Toolset | Callable[..., Any]


class FunctionTool[**P, R](Tool):
    """A function as a tool. It can still be called as the function."""

    def __init__(
        self,
        function: Callable[P, R],
        *,
        name: str | None = None,
        description: str | None = None,
        read_only: bool = False,
        idempotent: bool = False,
        approval: bool | Callable[..., Any] = False,
        once: bool = False,
        polling: bool = False,
        timeout: float | None = None,
    ) -> None:
        if not callable(function):
            raise ConfigError(
                f"{function!r} is not a tool. Give a function or an Agent; or, for a skill, "
                "`skill.as_agent()` or `Skills([skill])`."
            )
        self.function = function
        self._source: Any = function.func if isinstance(function, partial) else function
        update_wrapper(self, self._source, updated=())
        self.name = name or getattr(self._source, "__name__", type(function).__name__)
        summary, self._notes = read_docstring(self._source)
        self.description = summary if description is None else description
        self.kind = "read" if read_only or idempotent else "effect"
        self.read_only = read_only
        self.approval = approval
        self.once = once
        self.polling = polling
        self.timeout = timeout
        self._blocks = not is_async(function)
        self._context_name: str | None = None

    def __call__(self, *args: P.args, **kwargs: P.kwargs) -> R:
        return self.function(*args, **kwargs)

    def __get__(self, instance: object, owner: type) -> Any:
        """Bind a decorated method to its instance, giving a tool of the bound method."""
        if instance is None:
            return self
        bound = object.__new__(type(self))
        bound.__dict__ = self.__dict__ | {"function": self._source.__get__(instance, owner)}
        return bound

    @cached_property
    def shape(self) -> Shape:
        from retinue.runtime.shapes.schema import Signature

        owner = f"The tool {self.name}"
        parameters, self._context_name = read_signature(self.function, self._notes, owner)
        return Signature(parameters, owner)

    @cached_property
    def returns(self) -> Shape | None:
        """The type of its result, if that is annotated and JSON can hold it."""
        from retinue.runtime.shapes.schema import Shape

        with suppress(ConfigError):
            if (annotation := return_type(self.function, self.name, Any)) is not Any:
                return Shape(annotation, self.name)
        return None

    def read_result(self, text: str) -> Outcome:
        shape = self.returns
        kind = shape.schema.get("type") if shape else None
        if kind == "null":
            return Outcome(None, note=text)
        readings: list[Any] = [text]
        if kind != "string":
            with suppress(DecodeError, RecursionError):
                readings.insert(0, decode(text))
        problems = []
        for value in readings:
            try:
                if shape:
                    shape.load(value)
                return Outcome(value)
            except ToolError as error:
                problems.append(error)
        assert shape
        raise ToolError(
            f"That is not a result of {self.name}: {problems[0]}. Give JSON that fits "
            f"{as_text(shape.schema)}."
        )

    async def run(self, ctx: Context, values: Any) -> Outcome:
        if self._context_name:
            values = values | {self._context_name: ctx}
        function: Callable[..., Any] = self.function
        result = (
            await in_thread(partial(function, **values)) if self._blocks else function(**values)
        )
        if inspect.isawaitable(result):
            result = await result
        return outcome_of(result, self.name)


@overload
def tool[**P, R](function: Callable[P, R], /) -> FunctionTool[P, R]: ...
@overload
def tool[**P, R](
    *,
    name: str | None = None,
    description: str | None = None,
    read_only: bool = False,
    idempotent: bool = False,
    approval: bool | Callable[..., Any] = False,
    once: bool = False,
    polling: bool = False,
    timeout: float | None = None,
) -> Callable[[Callable[P, R]], FunctionTool[P, R]]: ...
def tool(function: Callable[..., Any] | None = None, /, **options: Any) -> Any:
    """Make a function a tool. Its annotations give the schema, and its docstring the description.

    Args:
        read_only: It changes nothing, so it runs again unasked after a crash.
        idempotent: Running it twice does no more than running it once; likewise.
        approval: True to ask the operator before every call; or a predicate, whose parameters
            are named after the arguments that it needs.
        once: An identical call in the same user turn gets the first one's outcome.
        polling: It is meant to be called again and again, so the guard against repeats skips it.
        timeout: Seconds. The default is the session's `tool_timeout` limit.
    """
    return (
        partial(FunctionTool, **options) if function is None else FunctionTool(function, **options)
    )


def as_tool(candidate: Tool | Callable[..., Any]) -> Tool:
    return candidate if isinstance(candidate, Tool) else FunctionTool(candidate)


def outcome_of(result: Any, source: str) -> Outcome:
    if type(result) is str:
        return Outcome(well_formed(result))
    if isinstance(result, Outcome):
        return result
    parts = result if isinstance(result, list | tuple) else [result]
    if media := tuple(part for part in parts if isinstance(part, Media)):
        rest = [outcome_of(part, source).text for part in parts if not isinstance(part, Media)]
        return Outcome("\n".join(rest) or "See the attachment.", media=media)
    from retinue.runtime.shapes.schema import to_json

    try:
        return Outcome(to_json(result))
    except ValueError as error:
        return Outcome(
            status="failed",
            note=f"{source} ran to its end, but JSON cannot hold what it returned: {error}.",
        )


def is_async(function: Callable[..., Any]) -> bool:
    return any(map(inspect.iscoroutinefunction, (function, type(function).__call__)))


def in_thread[R](work: Callable[[], R]) -> asyncio.Future[R]:
    """Run a function in a daemon thread of its own.

    A hung tool then holds up neither other calls nor the exit.
    """
    done: Future[R] = Future()

    def target() -> None:
        if done.set_running_or_notify_cancel():
            try:
                done.set_result(work())
            except (StopIteration, SystemExit) as error:  # A future cannot carry these.
                done.set_exception(RuntimeError(repr(error)))
            except BaseException as error:
                done.set_exception(error)

    threading.Thread(target=contextvars.copy_context().run, args=(target,), daemon=True).start()
    return asyncio.wrap_future(done)
