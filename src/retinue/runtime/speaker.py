"""What the scheduler needs to know of an agent."""

from abc import abstractmethod
from collections.abc import Awaitable, Callable, Sequence
from typing import TYPE_CHECKING, Any

from retinue.events import Outcome
from retinue.runtime.context import Context
from retinue.runtime.extension import Hook, Tool, Toolset
from retinue.runtime.toolbox import Toolbox

if TYPE_CHECKING:
    from retinue.runtime.shapes.schema import Shape

Instructions = str | Callable[[Context], str | Awaitable[str]]


class Speaker(Tool):
    """A tool that holds a conversation. `Agent` is the one kind, and documents these fields."""

    instructions: Instructions
    guidance: list[str]
    tools: tuple[Tool | Toolset, ...]
    toolbox: Toolbox
    own_hooks: tuple[Hook, ...]
    transfers: Sequence[Any]
    output: Shape | None
    output_key: str | None
    effort: str | None
    max_turns: int | None

    @abstractmethod
    async def converse(self, ctx: Context, prompt: str) -> Outcome:
        """Work on a task, from wherever its conversation stands."""
