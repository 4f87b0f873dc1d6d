"""A result that is too long for a model is cut. The journal keeps it all, to be read in pages."""

from functools import cached_property
from typing import TYPE_CHECKING, Any

from msgspec.structs import replace

from retinue.errors import ToolError
from retinue.events import Marked, Outcome
from retinue.runtime.context import Context
from retinue.runtime.fields import shape_of
from retinue.runtime.history.records import CallRecord
from retinue.runtime.tool import Tool

if TYPE_CHECKING:
    from retinue.runtime.schema import Shape

MARK = "overflow"


def fit(ctx: Context, outcome: Outcome) -> Outcome:
    record, limit = ctx.record, ctx.run.setup.limits.result_characters
    if (
        not (record.call or record.background)
        or len(outcome.text) <= limit
        or record.tool in _WHOLE
    ):
        return outcome
    assert record.parent
    if MARK not in record.parent.nearest_thread().marks:
        ctx.run.record(Marked(MARK, path=record.parent.path))
    return replace(outcome, shown=limit)


class _ReadOutput(Tool):
    name, kind, read_only = "read_output", "read", True
    description = "Read on in a result that was cut."
    requires = frozenset([MARK])

    @cached_property
    def shape(self) -> Shape:
        return shape_of({"call": str, "offset": int}, self.name)

    async def run(self, ctx: Context, values: Any) -> Outcome:
        record = await _own_call(ctx, values["call"])
        if not (record and record.outcome and record.outcome.shown):
            raise ToolError("None of your results was cut under that name.")
        text, start = (await ctx.run.outcome_of(record)).text, max(values["offset"], 0)
        end = start + record.outcome.shown
        return Outcome(text[start:end] + (f"\n[Read on with offset={end}.]" if text[end:] else ""))


async def _own_call(ctx: Context, path: str) -> CallRecord | None:
    """A call that was made from this conversation, in however old a turn."""
    history, own = ctx.run.history, ctx.record
    if path not in history.calls and history.forgotten:
        await ctx.run.lease.commit()
        history = await ctx.run.reader.replay()
        own = history.calls[ctx.path]
    record = history.calls.get(path)
    is_ours = record and record.parent and record.parent.nearest_thread() is own.nearest_thread()
    return record if is_ours else None


READ_OUTPUT = _ReadOutput()
_WHOLE = (READ_OUTPUT.name, "activate_skill")
