"""To whom a call hands work, for `Task(name)` and `Skill(name)` rules."""

from abc import abstractmethod
from typing import Any

from retinue.messages import Json
from retinue.runtime.agent import Agent
from retinue.runtime.extension import Call, Tool


class SkillAgent(Agent[Any]):
    """A skill that runs as an agent."""


class Delegating(Tool):
    """A tool that stands for an agent."""

    @abstractmethod
    def delegate(self, arguments: Json) -> object: ...


def delegates_to(family: str, call: Call) -> bool:
    """Whether it goes to one of that family. `Task` has every agent, flow and remote agent."""
    tool = call.tool
    if family == "Skill":
        target = tool.delegate(call.arguments) if isinstance(tool, Delegating) else tool
        return isinstance(target, SkillAgent)
    return family == "Task" and isinstance(tool, Agent | Delegating)
