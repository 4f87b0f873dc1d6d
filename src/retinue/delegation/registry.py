"""The sub-agents that can be given a task."""

from collections.abc import Callable
from copy import copy
from functools import cache
from typing import TYPE_CHECKING, Any, Protocol

from msgspec import Struct

from retinue.events import Outcome
from retinue.messages import Json
from retinue.permissions.delegates import Delegating
from retinue.runtime.agent import Agent
from retinue.runtime.context import Context
from retinue.runtime.frame import Frame, frame_of
from retinue.runtime.functions import outcome_of
from retinue.runtime.shapes.fields import shape_of
from retinue.runtime.shapes.parameter import Parameter

if TYPE_CHECKING:
    from retinue.runtime.shapes.schema import Shape


class SubAgent(Protocol):
    """A sub-agent that is not an `Agent`. Its task is an effect, so it never runs twice unasked.

    With `resumable = True` it is instead entered again after a pause or a crash, like a flow, and
    may use `ctx.call` and `ctx.ask`.
    """

    name: str
    description: str

    async def run_task(self, frame: Frame, prompt: str) -> Any: ...


class LazyAgent(Struct, frozen=True):
    """A sub-agent that is built only when it is used."""

    name: str
    description: str
    get: Callable[[], Agent[Any] | SubAgent]
    background: bool = False


class TaskCall(Delegating):
    """A sub-agent as a tool that takes a prompt, whatever inputs it has of its own."""

    def __init__(self, assignee: Agent[Any] | SubAgent, relayed: bool = False) -> None:
        self.name = assignee.name
        self.assignee = assignee
        self.relayed = relayed
        if isinstance(assignee, Agent):
            self.has_thread = True
            self.kind = assignee.kind
            self.once = assignee.once
            self.approval = bool(assignee.approval)
        else:
            self.kind = "agent" if getattr(assignee, "resumable", False) else "effect"

    @property
    def shape(self) -> Shape:
        return _shape()

    def delegate(self, arguments: Json) -> object:
        return self.assignee

    async def run(self, ctx: Context, values: Any) -> Outcome:
        frame = frame_of(ctx)
        agent = self.assignee
        if not isinstance(agent, Agent):
            return outcome_of(await agent.run_task(frame, values["prompt"]), self.name)
        if values["model"]:
            agent = copy(agent)
            agent.model = values["model"]
        return await agent.work_on(frame, values["prompt"], frame.depth + (agent.kind == "agent"))


@cache
def _shape() -> Shape:
    return shape_of({"prompt": str, "model": Parameter(str, "", "")}, "A task")
