"""Declarative services: typed, bodiless methods that become model calls."""

import dis
import inspect
import os
from collections.abc import Callable, Iterable
from copy import copy
from functools import wraps
from types import MethodType
from typing import Any, overload

from retinue.definitions.discovery import PROJECT_FOLDERS
from retinue.errors import ConfigError, RetinueError, ToolError
from retinue.messages import Json
from retinue.models import Model
from retinue.runtime.agent import Agent
from retinue.runtime.functions import ToolLike
from retinue.runtime.shapes.parameter import Parameter
from retinue.runtime.shapes.schema import to_json
from retinue.runtime.signatures import (
    read_docstring,
    read_signature,
    return_type,
    signature_of,
)
from retinue.session.result import Result
from retinue.session.session import Session
from retinue.session.sync import wait_for
from retinue.skills import Skills

__all__ = ["Paused", "Service", "Unfinished", "agent_of", "service", "skills"]


_EMPTY_BODY = (
    "RESUME", "NOP", "POP_TOP", "RETURN_", "LOAD_CONST", "RAISE_VARARGS", "RERAISE",
    "CALL_INTRINSIC_1", "LOAD_COMMON_CONSTANT",
)  # fmt: skip


class Unfinished(RetinueError):
    """A method's turn did not end with an answer."""

    def __init__(self, session: Session[Any], result: Result[Any]) -> None:
        waiting = ", ".join(f"{request.kind} of {request.tool}" for request in result.pending)
        why = result.error or f"It waits on: {waiting}."
        super().__init__(f"{session.agent.name} is {result.status} (session {session.id}). {why}")
        self.session = session
        self.result = result

    async def resume(self) -> Any:
        """Resume the session, and return the method's value.

        Like the other ways of going on, it raises if it stops again.
        """
        return _value(self.session, await self.session.resume())


class Paused(Unfinished):
    """A method's turn waits on the operator.

    In another process, open `Session(agent_of(method), id=...)`.
    """

    async def approve(self, request: str | None = None, arguments: Json | None = None) -> Any:
        return _value(self.session, await self.session.approve(request, arguments))

    async def deny(self, request: str | None = None, reason: str = "") -> Any:
        return _value(self.session, await self.session.deny(request, reason))

    async def answer(self, request: str | None, text: str) -> Any:
        return _value(self.session, await self.session.answer(request, text))


def _value(session: Session[Any], result: Result[Any]) -> Any:
    if result.status == "done":
        return result.output
    raise (Paused if result.status == "paused" else Unfinished)(session, result)


class Service:
    """An optional base class that gives an instance options of its own: those of `Session`."""

    def __init__(self, **options: Any) -> None:
        self._session_options = options


def skills[T](*names: str) -> Callable[[T], T]:
    """Offer these skills, or with no names all of them. On a method it overrides the class."""
    if not all(isinstance(name, str) for name in names):
        raise ConfigError("Write @skills() with its parentheses, and any names inside them.")

    def mark(target: T) -> T:
        setattr(target, "__skills__", names)  # noqa: B010
        if build := vars(target).get("__build_agents__"):  # It was put above @service.
            build()
        return target

    return mark


@overload
def service[C: type](cls: C, /) -> C: ...
@overload
def service[C: type](
    *,
    model: str | Model | None = None,
    tools: Iterable[ToolLike] = (),
    library: Skills | None = None,
) -> Callable[[C], C]: ...
def service[C: type](
    cls: C | None = None,
    /,
    *,
    model: str | Model | None = None,
    tools: Iterable[ToolLike] = (),
    library: Skills | None = None,
) -> Any:
    """Make each bodiless method a model call, in a session of its own.

    The class's and the method's docstrings are the instructions, the arguments are the message, and
    the return annotation is the type of the result.

    Args:
        library: What `@skills` chooses from. The default is the skill folders beside the module.
    """
    tools = tuple(tools)

    def decorate(cls: C) -> C:
        declared = {name: member for name, member in vars(cls).items() if _is_bodiless(member)}
        if not declared:
            raise ConfigError(f"{cls.__name__} has no bodiless method. End one with `...`.")

        def build() -> None:
            available = library
            for name, method in declared.items():
                offered = list(tools)
                names = getattr(method, "__skills__", getattr(cls, "__skills__", None))
                if names is not None:
                    available = _beside(method) if available is None else available
                    offered.append(available.only(*names) if names else available)
                setattr(cls, name, _model_call(method, _agent(cls, method, model, offered)))

        build()
        setattr(cls, "__build_agents__", build)  # noqa: B010
        return cls

    return decorate(cls) if cls else decorate


def agent_of(method: Callable[..., Any], *, output_key: str | None = None) -> Agent[Any]:
    """A service's method as an agent. With `output_key`, its result is saved in the state."""
    if not isinstance(agent := getattr(method, "__agent__", None), Agent):
        raise ConfigError(f"{method!r} is not a bodiless method of a @service.")
    agent = copy(agent)
    agent.output_key = output_key
    return agent


def _is_bodiless(member: object) -> bool:
    if not inspect.isfunction(member) or member.__name__.startswith("_"):
        return False
    return all(
        step.argval == "NotImplementedError"
        or (
            step.opname.startswith(_EMPTY_BODY)
            and ("_CONST" not in step.opname or step.argval is None)
        )
        for step in dis.get_instructions(member)
    )


def _beside(method: Callable[..., Any]) -> Skills:
    home = os.path.dirname(os.path.abspath(method.__globals__.get("__file__", "notebook")))
    folders = [os.path.join(home, name) for name in PROJECT_FOLDERS["skills"]]
    if not (found := list(filter(os.path.isdir, folders))):
        raise ConfigError(f"{home} has no skills folder. Add one, or give @service a `library`.")
    return Skills.load(*found)


def _agent(
    cls: type, method: Callable[..., Any], model: str | Model | None, tools: list[ToolLike]
) -> Agent[Any]:
    name = f"{cls.__name__}.{method.__name__}"
    summary, notes = read_docstring(method)
    inputs: dict[str, Parameter] = read_signature(MethodType(method, cls), notes, name)[0]
    returned = return_type(method, name, str)
    return Agent(
        method.__name__,
        "\n\n".join(inspect.cleandoc(doc) for doc in (cls.__doc__, method.__doc__) if doc),
        description=summary,
        model=model,
        tools=tools,
        inputs=inputs,
        output=None if returned is type(None) else returned,
    )


def _model_call(method: Callable[..., Any], agent: Agent[Any]) -> Callable[..., Any]:
    signature = signature_of(method)

    async def call(self: object, *args: Any, **kwargs: Any) -> Any:
        _, *given = signature.bind(self, *args, **kwargs).arguments.items()
        try:
            values = agent.validate(to_json(dict(given)))
        except (ToolError, ValueError) as error:
            raise TypeError(str(error)) from None
        session = Session(agent, **getattr(self, "_session_options", {}))
        value = _value(session, await session.send(agent.brief(values) or "Begin."))
        return None if signature.return_annotation in (None, "None") else value

    def blocking(self: object, *args: Any, **kwargs: Any) -> Any:
        return wait_for(lambda: call(self, *args, **kwargs))

    wrapper = wraps(method)(call if inspect.iscoroutinefunction(method) else blocking)
    setattr(wrapper, "__agent__", agent)  # noqa: B010
    return wrapper
