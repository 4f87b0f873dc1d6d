"""Cutting a result that is too long for a model. The journal keeps it all, to be read in pages."""

from msgspec.structs import replace

from retinue.errors import ToolError
from retinue.events import Outcome
from retinue.runtime.context import Context
from retinue.runtime.conversation import Conversation
from retinue.runtime.extension import Hook, Tool
from retinue.runtime.functions import FunctionTool
from retinue.runtime.slots import Slot

NAMES = ("read_output", "read_cut_output")
"""Names for the tool that reads on. An agent gets the first that none of its own tools has."""
OFFERED = Slot("paging", bool)
"""Whether the conversation has needed that tool, by the tool's name."""


async def read_output(ctx: Context, call: str, offset: int) -> str:
    """Read on in a result that was cut."""
    outcome = await Conversation(ctx).outcome_of(call)
    if not (outcome and outcome.shown):
        raise ToolError("None of your results was cut under that name.")
    text = outcome.text
    start = max(offset, 0)
    if start >= len(text):
        raise ToolError(f"That result ends at offset {len(text)}.")
    end = start + outcome.shown
    return text[start:end] + (f"\n[Read on with offset={end}.]" if text[end:] else "")


def _reader(name: str) -> Tool:
    reader = FunctionTool(read_output, name=name, read_only=True)
    reader.requires = frozenset([OFFERED.at(name)])
    reader.is_shown_whole = True
    return reader


class Paging(Hook):
    """Shows a model the first page of a long result, and gives it a tool with which to read on."""

    extra_tools = tuple(map(_reader, NAMES))

    def show_outcome(self, ctx: Context, tool: Tool, outcome: Outcome) -> Outcome:
        limit = ctx.limits.result_characters
        length = len(outcome.text)
        if length <= limit or tool.is_shown_whole:
            return outcome
        name = NAMES[NAMES[0] in Conversation(ctx).tools]
        OFFERED.set(ctx, True, name)
        footer = (
            f"[Cut at {limit} of {length} characters. "
            f'For more, call {name} with call="{ctx.path}" and offset={limit}.]'
        )
        return replace(outcome, shown=limit, footer=footer)
