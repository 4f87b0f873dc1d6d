"""Slots: typed data that a feature keeps for a conversation, a turn or the calls below one."""

import reprlib
from functools import cached_property
from typing import TYPE_CHECKING, Any, Literal, cast

from retinue.errors import ConfigError, ToolError
from retinue.messages import well_formed
from retinue.runtime.context import Context
from retinue.runtime.frame import frame_of

if TYPE_CHECKING:
    from retinue.runtime.shapes.schema import Shape

Scope = Literal["conversation", "turn", "below"]


class Slot[T]:
    """A feature's own data: one value of a type, or one for each of several keys.

    A value is stored as soon as it is set. To change it, set it again.

    Args:
        name: Names it in the journal, so it must be unique and must not change.
        kind: Any type that a tool could take as an argument.
        scope: `conversation` gives each agent's conversation its own values, and `turn` each user
            message. With `below`, a value reaches the calls under the one that set it. That kind
            is not stored, so set it in a hook, which runs again on resume.
    """

    def __init__(self, name: str, kind: type[T], scope: Scope = "conversation") -> None:
        if scope not in ("conversation", "turn", "below"):
            raise ConfigError(f"A slot's scope is conversation, turn or below, not {scope!r}.")
        self.name = name
        self._kind = kind
        self._scope = scope
        self._is_plain = scope == "below" or kind in (str, int, bool)

    def get(self, ctx: Context, key: str = "") -> T | None:
        """The value, or None if it has not been set."""
        stored = self._stored(ctx).get(well_formed(key))
        if stored is None or self._is_plain:
            return cast(T | None, stored)
        return cast(T, self._shape.load(stored))

    def keys(self, ctx: Context) -> list[str]:
        """The keys that have a value, in the order in which they first got one."""
        return list(self._stored(ctx))

    def set(self, ctx: Context, value: T, key: str = "") -> None:
        frame = frame_of(ctx)
        if self._scope == "below":
            frame.inherited = {**frame.inherited, self: {**self._stored(ctx), key: value}}
        else:
            frame.set_slot(self.name, well_formed(key), self._as_json(value), self._scope)

    def at(self, key: str = "") -> tuple[str, str]:
        """Return a reference to one of its values, for a tool's `requires`."""
        return self.name, key

    def _stored(self, ctx: Context) -> dict[str, Any]:
        frame = frame_of(ctx)
        if self._scope == "below":
            return frame.inherited.get(self, {})
        holder = frame.record.turn if self._scope == "turn" else frame.thread
        return holder.slots.get(self.name, {})

    def _as_json(self, value: T) -> Any:
        """Validate a value and convert it to JSON data.

        It is checked now, since a value that does not fit could never be read back.
        """
        if self._is_plain and type(value) is self._kind:
            return value
        from retinue.runtime.shapes.schema import to_json

        try:
            written = to_json(value)
            stored = self._shape.dump(self._shape.load(written))
            read = self._shape.load(stored)
            if read != value and to_json(read) != written:
                raise ValueError(f"it would read back as {reprlib.repr(read)}")
        except (ToolError, ValueError) as error:
            raise TypeError(f"That does not fit the slot {self.name}: {error}.") from None
        return stored

    @cached_property
    def _shape(self) -> Shape:
        from retinue.runtime.shapes.schema import Shape

        return Shape(self._kind, f"The slot {self.name}")
