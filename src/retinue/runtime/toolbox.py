"""The tools that an agent is offered, and finding the one that a model has called."""

from collections.abc import Collection, Iterable, Mapping, Sequence
from typing import TYPE_CHECKING, Any
from zlib import crc32

from msgspec.json import encode

from retinue.errors import ConfigError, ToolError
from retinue.events import Outcome
from retinue.messages import Json, json_copy
from retinue.models import ToolSpec
from retinue.runtime.context import Context
from retinue.runtime.extension import Call, Tool
from retinue.runtime.names import choices, legal_name

if TYPE_CHECKING:
    from retinue.runtime.shapes.schema import Shape

Need = tuple[str, str]
"""A slot and a key, which a tool may wait for."""


class Unusable(Tool):
    """A stand-in for a tool that cannot be called.

    With it, the call passes the same guards as any other.
    """

    kind = "read"

    def __init__(self, name: str, reason: str) -> None:
        self.name = name
        self._reason = reason

    @property
    def shape(self) -> Shape:
        raise ToolError(self._reason)

    def validate(self, arguments: Json) -> Any:
        raise ToolError(self._reason)

    async def run(self, ctx: Context, values: Any) -> Outcome:
        raise ToolError(self._reason)


class Toolbox:
    """The tools of one agent: all that it is offered, and all that it can call."""

    def __init__(self, tools: Iterable[Tool], owner: str, met: Sequence[Need] = ()) -> None:
        self._owner = owner
        self.all: dict[str, Tool] = {}
        for tool in tools:
            if self.all.setdefault(tool.name, tool) is not tool:
                raise ConfigError(f"{owner} has two tools named {tool.name!r}. Rename one.")
        self._awaited = {need for tool in self.all.values() for need in tool.requires}
        self._awaited_slots = sorted({slot for slot, _ in self._awaited})
        self._variants: dict[object, Toolbox] = {}
        self.by_name = {name: tool for name, tool in self.all.items() if not tool.requires}
        for need in met:
            self.by_name |= {name: tool for name, tool in self.all.items() if need in tool.requires}
        self.offered: dict[str, Tool] = {}
        for name, tool in self.by_name.items():
            legal = legal_name(name)
            if legal != name and (legal in self.all or legal in self.offered):
                legal = legal_name(name, distinct=True)
            self.offered[legal] = tool
        self.specs = tuple(
            ToolSpec(name, tool.description, tool.parameters) for name, tool in self.offered.items()
        )
        self.digest = crc32(encode(self.specs))

    def given(self, slots: Mapping[str, Collection[str]], extra: tuple[Tool, ...]) -> Toolbox:
        """Return this toolbox plus hooks' tools, and those that a conversation's slots reveal."""
        box = self._variants.get(extra) or self._variant(extra, extra, ())
        if not slots:
            return box
        keys = ((slot, key) for slot in box._awaited_slots for key in slots.get(slot, ()))
        met = tuple(need for need in keys if need in box._awaited)
        return (box._variants.get(met) or box._variant(met, (), met)) if met else box

    def _variant(self, key: object, extra: Sequence[Tool], met: Sequence[Need]) -> Toolbox:
        if len(self._variants) > 100:
            self._variants.clear()
        tools = {tool.name: tool for tool in extra if tool.name not in self.all}
        self._variants[key] = Toolbox([*self.all.values(), *tools.values()], self._owner, met)
        return self._variants[key]

    def call(self, name: str, arguments: Json | None) -> Call:
        tool = self.offered.get(name) or self.by_name.get(name)
        if tool is None:
            tool = Unusable(name, f"You have no tool named {name}. {choices(name, self.offered)}")
        elif arguments is None:
            reason = (
                f"Not run: the arguments for {name} are not a complete JSON object, or the reply "
                "was cut off. Send them again."
            )
            tool = Unusable(tool.name, reason)
        return Call(tool, json_copy(arguments or {}))
