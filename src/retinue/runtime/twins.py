"""Calls that are identical to one which runs once, which waits, or which may have run."""

from collections.abc import Iterator
from contextlib import suppress
from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from retinue.errors import ToolError
from retinue.events import Claimed, Outcome
from retinue.messages import Json
from retinue.runtime.calls import own_copy
from retinue.runtime.context import Context
from retinue.runtime.hooks import Hook, NextCall
from retinue.runtime.records import CallRecord
from retinue.runtime.tool import Call


class Once(Hook):
    """An identical call in the same user turn waits for the first, and shares its outcome."""

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        if not call.tool.once:
            return await proceed(ctx, call)
        if ctx.edit:  # It is claimed only once it has been accepted.
            if _would_repeat(ctx, call):
                raise ToolError(
                    f"{call.tool.name} already has a call with those arguments in this turn."
                )
            return await proceed(ctx, call)
        first = claim(ctx, call)
        if first is ctx.record:
            return await proceed(ctx, call)
        if ctx.path.startswith(f"{first.path}/"):
            raise ToolError(f"Not run: you are inside this same call of {call.tool.name}.")
        note = "This exact call was already made in this turn, so it was not repeated."
        return await _share(ctx, first, note)


class Joins(Hook):
    """A call that repeats one which waits, in another turn or in the background, joins that one.

    It is outermost, so that users' hooks see the two as one call.
    """

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        first = _waiting_twin(ctx, call) if call.tool.name in ctx.run.history.waited else None
        if first is None:
            return await proceed(ctx, call)
        if ctx.record.call and first.outcome is None:  # So that the message is answered now.
            note = "Not run again: this exact call is already waiting. Its outcome will come as a "
            return Outcome(status="cancelled", note=f"{note}notice.")
        return await _share(ctx, first, "This exact call was already waiting, and is not repeated.")


async def _share(ctx: Context, first: CallRecord, note: str) -> Outcome:
    while first.outcome is None:
        await ctx.wait(first.path)
    return replace(
        own_copy(first.outcome), note=f"{note} Its outcome: {first.outcome.note}".strip()
    )


def _waiting_twin(ctx: Context, call: Call) -> CallRecord | None:
    history, record = ctx.run.history, ctx.record
    if record.kind or call.tool.polling or ctx.path in history.asked:
        return None
    for other in history.waited[call.tool.name]:
        if other.outcome and other.outcome.status in ("cancelled", "unknown"):
            continue
        if _is_out_of_sight(record, other) and _is_twin(ctx, call, other):
            return other
    return None


def _is_out_of_sight(record: CallRecord, other: CallRecord) -> bool:
    """Whether a call was decided on without the other's outcome, and not as a sibling of it."""
    if other.turn is not record.turn:
        return other.outcome is None or other.ended > record.turn.began
    task = _task_around(other)
    if task is None or task.owner is None or _task_around(record):
        return False
    return f"result:{task.task_id}" not in task.owner.nearest_thread().marks


def _task_around(record: CallRecord) -> CallRecord | None:
    """The outermost background call that it is part of."""
    above = _task_around(record.parent) if record.parent else None
    return above or (record if record.background else None)


def unknown_twins(ctx: Context, call: Call) -> list[CallRecord]:
    """The identical effects of which nobody knows whether they happened."""
    history = ctx.run.history
    if call.tool.kind != "effect" or not (history.unknown or history.pending):
        return []
    asked = (history.calls[r.path] for r in history.pending.values() if r.kind == "unknown-outcome")
    return [
        other
        for other in (*history.unknown.get(call.tool.name, ()), *asked)
        if other.tool == call.tool.name and other.started_with is not None
        if _is_same(call, other.started_with)
    ]


def _is_twin(ctx: Context, call: Call, other: CallRecord) -> bool:
    return any(_is_same(call, arguments) for arguments in _spellings(ctx, other))


def _spellings(ctx: Context, record: CallRecord) -> Iterator[Json]:
    """A call's arguments as they were written, as they were shown, and as they were run."""
    askings = ctx.run.history.asked.get(record.path, {}).values()
    shown = (asking.request.arguments for asking in askings if asking.request.kind == "approval")
    return (one for one in (record.arguments, *shown, record.started_with) if one is not None)


def _is_same(call: Call, arguments: Json) -> bool:
    with suppress(ToolError):
        return _identity(Call(call.tool, arguments)) == _identity(call)
    return False


def claim(ctx: Context, call: Call) -> CallRecord:
    """The turn's first call with these values. Stored, since a resume may run in any order."""
    key, claims = _identity(call), ctx.record.turn.claims
    if key not in claims:
        ctx.run.record(Claimed(key, path=ctx.path))
    return ctx.run.history.calls[claims[key]]


def _would_repeat(ctx: Context, call: Call) -> bool:
    """Whether another call of this turn has run with these values, or still may."""
    first = ctx.run.history.calls.get(ctx.record.turn.claims.get(_identity(call), ""))
    if first is None or first is ctx.record:
        return False
    if first.started_with is None:
        return first.outcome is None
    return _is_same(call, first.started_with)


def _identity(call: Call) -> str:
    values = call.tool.shape.canonical(call.values, call.arguments)
    data = msgspec.json.encode([call.tool.name, values], order="sorted")
    return blake2b(data, digest_size=12).hexdigest()
