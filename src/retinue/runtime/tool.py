"""A tool, a call of one, and the set that an agent is offered."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Sequence
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any, Literal
from zlib import crc32

from msgspec.json import encode

from retinue.errors import ConfigError, ToolError
from retinue.events import Outcome
from retinue.messages import Json, json_copy
from retinue.models import ToolSpec
from retinue.models.base import Stakes
from retinue.runtime.names import choices, legal_name

if TYPE_CHECKING:
    from retinue.runtime.context import Context
    from retinue.runtime.hooks import Hook
    from retinue.runtime.schema import Shape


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
    requires: frozenset[str] = frozenset()
    """If set, it is offered only on a thread that has one of these marks."""

    @property
    @abstractmethod
    def shape(self) -> Shape:
        """The type of its arguments."""

    @property
    def parameters(self) -> Json:
        return self.shape.schema

    @property
    def stakes(self) -> Stakes:
        return "none" if self.read_only else "high" if self.approval else "unknown"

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


class Unusable(Tool):
    """Stands in when a call cannot be made, so that it passes the same guards as any other."""

    kind = "read"

    def __init__(self, name: str, reason: str) -> None:
        self.name, self._reason = name, reason

    @property
    def shape(self) -> Shape:
        raise ToolError(self._reason)

    def validate(self, arguments: Json) -> Any:
        raise ToolError(self._reason)

    async def run(self, ctx: Context, values: Any) -> Outcome:
        raise ToolError(self._reason)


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


class Toolbox:
    """The tools of one agent: all that it is offered, and all that it can call."""

    def __init__(self, tools: Iterable[Tool], owner: str, marks: Sequence[str] = ()) -> None:
        self._owner = owner
        self.all: dict[str, Tool] = {}
        for tool in tools:
            if self.all.setdefault(tool.name, tool) is not tool:
                raise ConfigError(f"{owner} has two tools named {tool.name!r}. Rename one.")
        self._awaited = {mark for tool in self.all.values() for mark in tool.requires}
        self._unlocked: dict[tuple[str, ...], Toolbox] = {}
        self.by_name = {name: tool for name, tool in self.all.items() if not tool.requires}
        for mark in marks:
            self.by_name |= {name: tool for name, tool in self.all.items() if mark in tool.requires}
        self._offered: dict[str, Tool] = {}
        for name, tool in self.by_name.items():
            legal = legal_name(name)
            if legal != name and (legal in self.all or legal in self._offered):
                legal = legal_name(name, distinct=True)
            self._offered[legal] = tool
        self.specs = tuple(
            ToolSpec(name, tool.description, tool.parameters)
            for name, tool in self._offered.items()
        )
        self.digest = crc32(encode(self.specs))
        self.stakes = {name: tool.stakes for name, tool in self._offered.items()}
        self.agents = frozenset(n for n, tool in self._offered.items() if tool.kind == "agent")

    def given(self, marks: Collection[str]) -> Toolbox:
        """With the tools that a thread's marks reveal."""
        if not (self._awaited and marks):
            return self
        key = tuple(mark for mark in marks if mark in self._awaited)
        if key not in self._unlocked:
            if len(self._unlocked) > 100:
                self._unlocked.clear()
            self._unlocked[key] = Toolbox(self.all.values(), self._owner, key)
        return self._unlocked[key]

    def call(self, name: str, arguments: Json | None) -> Call:
        tool = self._offered.get(name) or self.by_name.get(name)
        if tool is None:
            tool = Unusable(name, f"You have no tool named {name}. {choices(name, self._offered)}")
        elif arguments is None:
            reason = (
                f"Not run: the arguments for {name} are not a complete JSON object, or the reply "
                "was cut off. Send them again."
            )
            tool = Unusable(tool.name, reason)
        return Call(tool, json_copy(arguments or {}))
