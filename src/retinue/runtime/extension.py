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
    """What sort of call it makes.

    `read` and `effect` are leaves, and only an `effect` is unsafe to run again.
    """
    has_thread: bool = False
    """Whether each call of it has a conversation of its own."""
    read_only: bool = False
    approval: bool | Callable[..., Any] = False
    once: bool = False
    polling: bool = False
    timeout: float | None = None
    changes: bool = False
    """Whether plan mode treats it as an effect, although it is a flow."""
    relayed: bool = False
    """Whether it carries out its caller's own call.

    Rules and hooks have already asked about that.
    """
    companion: Toolset | None = None
    """A toolset that every agent with this tool also gets."""
    requires: frozenset[tuple[str, str]] = frozenset()
    """Slot values, from `Slot.at`, that unlock the tool.

    If any are given, it is offered only once the conversation has one of them.
    """
    is_shown_whole: bool = False
    """Whether a model is given its result uncut, however long that is."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The type of its arguments."""

    @property
    def parameters(self) -> Json:
        return self.shape.schema

    def validate(self, arguments: Json) -> Any:
        """Validate the arguments, and return them as the body wants them. Raises `ToolError`."""
        try:
            return self.shape.load(arguments)
        except ToolError as error:
            raise ToolError(f"The arguments do not fit {self.name}: {error}.") from None

    @abstractmethod
    async def run(self, ctx: Context, values: Any) -> Outcome: ...

    def read_result(self, text: str) -> Outcome:
        """Parse a result that an operator has typed in, for a caller that needs its value.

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
    """The name, if any, by which a file's tool list takes or leaves the whole toolset."""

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
    """A hook's advice on approval. `allow` lifts no deny rule, ask rule or `approval=True`."""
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
    """Code that wraps turns, model requests and tool calls. Override the points that you need.

    A hook reaches every sub-agent below where it is set. When a session resumes, the hooks of each
    unfinished call are entered again from the top.
    """

    unattended: bool = False
    """Whether nobody is there to answer below it, so that each question is declined at once."""
    may_hand_over: bool = True
    """Whether its `turn` may name the next speaker.

    Checking for that costs a little in every turn.
    """
    extra_tools: Sequence[Tool] = ()
    """Tools for every agent below it. An agent's own tool of the same name comes first."""
    follows_thread: bool = False
    """Whether it stays through a handover, since it acts on what the conversation has gained."""

    async def turn(self, ctx: Context, prompt: str, proceed: NextTurn) -> Outcome:
        return await proceed(ctx, prompt)

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        return await proceed(ctx, request)

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        return await proceed(ctx, call)

    def show_outcome(self, ctx: Context, tool: Tool, outcome: Outcome) -> Outcome:
        """Make the last change to an outcome that a model will read, even one that is an error."""
        return outcome
