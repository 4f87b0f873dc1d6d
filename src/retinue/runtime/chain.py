"""Hooks, composed around an agent's turn, a model request and a tool call."""

from collections.abc import Callable, Sequence
from functools import Placeholder, partial
from typing import Any, NamedTuple

from retinue.runtime.extension import Hook, NextCall, NextRequest, NextTurn


class Ends(NamedTuple):
    """What a chain does once its hooks have let a turn, a request or a call through."""

    turn: NextTurn
    model: NextRequest
    tool: NextCall
    turn_layer: Callable[..., Any]
    """The function that calls a turn hook which may name the next speaker."""


class Chain:
    """Hooks, composed once. The guards stay innermost, so they judge what will really run."""

    __slots__ = ("_ends", "_guards", "_hooks", "memo", "model", "showing", "tool", "tools", "turn")

    def __init__(
        self,
        hooks: Sequence[Hook],
        guards: Sequence[Hook],
        ends: Ends,
    ) -> None:
        self._hooks = hooks
        self._guards = guards
        self._ends = ends
        self.memo: dict[type, Any] = {}
        """A cache for what a guard works out from these hooks."""
        layers = [*hooks, *guards]
        self.tools = tuple(tool for hook in layers for tool in hook.extra_tools)
        self.showing = [hook for hook in layers if type(hook).show_outcome is not Hook.show_outcome]
        self.turn: NextTurn = _compose(layers, "turn", ends)
        self.model: NextRequest = _compose(layers, "model", ends)
        self.tool: NextCall = _compose(layers, "tool", ends)

    def of[H: Hook](self, kind: type[H]) -> list[H]:
        """The hooks of a class, outermost first."""
        return [hook for hook in self._hooks if isinstance(hook, kind)]

    def plus(self, hooks: Sequence[Hook]) -> Chain:
        known = set(map(id, self._hooks))  # By identity: a dataclass may not hash, or be equal.
        added = list({id(hook): hook for hook in hooks if id(hook) not in known}.values())
        return Chain([*self._hooks, *added], self._guards, self._ends) if added else self


def _compose(hooks: Sequence[Hook], point: str, ends: Ends) -> Any:
    proceed = getattr(ends, point)
    for hook in reversed(hooks):
        if getattr(type(hook), point) is not getattr(Hook, point):
            wrapper = getattr(hook, point)
            if point == "turn" and hook.may_hand_over:
                proceed = partial(ends.turn_layer, wrapper, proceed)
            else:
                proceed = partial(wrapper, Placeholder, Placeholder, proceed)
    return proceed
