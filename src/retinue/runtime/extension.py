"""What features are made of: tools, toolsets and hooks."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Coroutine, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal

from retinue.errors import ToolError
from retinue.events import Outcome
from retinue.messages import Json, Reply
from retinue.models import ModelRequest
from retinue.runtime.context import Context

if TYPE_CHECKING:
    from retinue.runtime.shapes.schema import Shape


class Tool(ABC):
    """A name, a schema, a body, and whether it is safe to run again."""

    name: str
    description: str = ""
    kind: Literal["read", "effect", "agent", "flow"] = "effect"
    """`read` and `effect` are leaves, and only an `effect` is unsafe to run again."""
    has_thread: bool = False
    """Each call of it has a conversation of its own."""
    read_only: bool = False
    approval: bool | Callable[..., Any] = False
    once: bool = False
    polling: bool = False
    timeout: float | None = None
    changes: bool = False
    """It is a flow, and plan mode is to take it for an effect all the same."""
    relayed: bool = False
    """It carries out its caller's own call, which rules and hooks have already asked about."""
    companion: Toolset | None = None
    """Whatever agent has the tool has this too."""
    requires: frozenset[tuple[str, str]] = frozenset()
    """If given, it is offered only once the conversation has one of these, from `Slot.at`."""
    is_shown_whole: bool = False
    """A model is given its result uncut, however long that is."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The type of its arguments."""

    @property
    def parameters(self) -> Json:
        return self.shape.schema

    def validate(self, arguments: Json) -> Any:
        """The arguments as the body wants them. Raises `ToolError`."""
        try:
            return self.shape.load(arguments)
        except ToolError as error:
            raise ToolError(f"The arguments do not fit {self.name}: {error}.") from None

    @abstractmethod
    async def run(self, ctx: Context, values: Any) -> Outcome: ...

    def read_result(self, text: str) -> Outcome:
        """The outcome that an operator has typed in, for a caller that needs its value.

        Raises `ToolError` if the tool could not have given it.
        """
        return Outcome(text)

    def narrowed(self, specifiers: Sequence[str]) -> Tool | None:
        """The tool as `Name(specifier)` in a file limits it; None if it has no such notion."""
        return None

    def __repr__(self) -> str:
        return f"<{type(self).__name__} {self.name}>"


class Toolset(ABC):
    """Tools that come with text for the system prompt, and with hooks. It goes in `tools`."""

    name: str = ""
    """If set, a file's tool list takes or leaves it whole, by this name."""

    @abstractmethod
    def tools(self) -> Sequence[Tool]: ...

    def guidance(self) -> str:
        return ""

    def hooks(self) -> Sequence[Hook]:
        return ()

    def task_tool(self, name: str) -> Tool | None:
        """The tool of a background call that it made, with which to start that again."""
        return None

    def narrowed(self, specifiers: Sequence[str]) -> Toolset | None:
        return None


@dataclass(slots=True)
class Call:
    """What a tool hook is given. To rewrite it, pass on a new one."""

    tool: Tool
    arguments: Json
    advice: Literal["", "allow", "ask"] = ""
    """A hook's word on approval. `allow` lifts no deny rule, ask rule or `approval=True`."""
    _values: Any = field(default=None, init=False, repr=False, compare=False)

    @property
    def values(self) -> Any:
        """The validated arguments. Raises `ToolError` if they do not fit."""
        if self._values is None:
            self._values = self.tool.validate(self.arguments)
        return self._values


type Pending[T] = Coroutine[Any, Any, T]
"""What `proceed` gives. A default hook with nothing to do afterwards returns it unawaited, which
spares each step a coroutine."""
NextTurn = Callable[[Context, str], Pending[Outcome]]
NextRequest = Callable[[Context, ModelRequest], Pending[Reply]]
NextCall = Callable[[Context, Call], Pending[Outcome]]


class Hook:
    """Override the points that you need. A hook reaches every sub-agent below where it is set.

    When a session resumes, the hooks of each unfinished call are entered again from the top.
    """

    unattended: bool = False
    """Nobody is there to answer below it, so each question is declined at once."""
    may_hand_over: bool = True
    """Its `turn` may name the next speaker. Checking for that costs a little in every turn."""
    extra_tools: Sequence[Tool] = ()
    """Tools for every agent below it. An agent's own tool of the same name comes first."""
    follows_thread: bool = False
    """It acts on what a conversation has gained, so it stays whoever is handed that."""

    async def turn(self, ctx: Context, prompt: str, proceed: NextTurn) -> Outcome:
        return await proceed(ctx, prompt)

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        return await proceed(ctx, request)

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        return await proceed(ctx, call)

    def show_outcome(self, ctx: Context, tool: Tool, outcome: Outcome) -> Outcome:
        """The last word on an outcome that a model will read, also on one that is an error."""
        return outcome
