"""A tool that says what each call would touch."""

from collections.abc import Sequence
from copy import copy
from typing import Any, Self

from retinue.permissions.rules import Access, Rule
from retinue.runtime.context import Context
from retinue.runtime.extension import Hook, Tool


class HasRoot(Hook):
    """Tells tools from outside a workspace to which folder path rules are relative."""

    root: str


class DeclaresAccess(Tool):
    """A tool that tells the permission rules what each call would touch."""

    confined_to: Sequence[Rule] = ()
    """Rules of which each access must match one, if any are set.

    `Bash(git diff:*)` in a tool list asks for this.
    """

    def accesses(self, ctx: Context, values: Any) -> Sequence[Access]:
        return [Access("tool", free=True)]

    def preview(self, ctx: Context, values: Any) -> str:
        """What the operator should see before approving. May raise `ToolError`."""
        return ""

    def narrowed(self, specifiers: Sequence[str]) -> Self:
        other = copy(self)
        other.confined_to = [Rule.parse(f"{self.name}({text})", False) for text in specifiers]
        return other
