"""Guards against a model that repeats itself or does not stop."""

from hashlib import blake2b

import msgspec
from msgspec.structs import replace

from retinue.errors import LimitReached, ToolError
from retinue.events import Claimed, Outcome
from retinue.messages import Reply
from retinue.models import ModelRequest
from retinue.runtime.context import Context
from retinue.runtime.hooks import Hook, NextCall, NextRequest, NextTurn
from retinue.runtime.records import CallRecord
from retinue.runtime.tool import Call

SAME_RESULTS = 3
REFUSALS = 3


class Repeats(Hook):
    """Refuses a call that gave the same result three times running, and asks for the answer."""

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        if call.tool.polling or ctx.record.kind or not _is_stuck(ctx):
            return await proceed(ctx, call)
        return Outcome(
            status="refused",
            note=f"Not run: this same call has given the same result {SAME_RESULTS} times running. "
            "Give your answer now, from what you have.",
        )

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        steps = ctx.thread.steps
        if steps and not request.aside and _all_refused(steps[-1]):
            if len(steps) >= REFUSALS and all(map(_all_refused, steps[-REFUSALS:])):
                raise LimitReached(f"{ctx.agent.name} kept repeating a call and gave no answer.")
            request = replace(request, answer_only=True)
        return await proceed(ctx, request)


class MaxTurns(Hook):
    """An agent that has used its `max_turns` is asked for its answer, and said to be cut off."""

    async def turn(self, ctx: Context, prompt: str, proceed: NextTurn) -> Outcome:
        outcome, most = await proceed(ctx, prompt), ctx.agent.max_turns
        if most and _steps(ctx) >= most and outcome.status == "done":
            return replace(outcome, status="limited", note=_used_up(ctx))
        return outcome

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        most = ctx.agent.max_turns
        if not most or request.aside or _steps(ctx) < most:
            return await proceed(ctx, request)
        reply = await proceed(ctx, replace(request, answer_only=True))
        return replace(reply, calls=(), opaque=None) if reply.calls else reply


def _steps(ctx: Context) -> int:
    return len(ctx.thread.steps) + ctx.thread.forgotten_steps


def _used_up(ctx: Context) -> str:
    return f"{ctx.agent.name} used its {ctx.agent.max_turns} turns, so this may be incomplete."


def _all_refused(step: list[CallRecord]) -> bool:
    return all(call.outcome and call.outcome.status == "refused" for call in step)


def _is_stuck(ctx: Context) -> bool:
    record, steps = ctx.record, ctx.thread.steps
    results: list[Outcome] = []
    for back in range(len(steps) - 2, -1, -1):
        same = [
            earlier.outcome
            for earlier in steps[back]
            if earlier.arguments == record.arguments and earlier.tool == record.tool
            if earlier.outcome
        ]
        results += reversed(same)
        if not same or len(results) >= SAME_RESULTS:
            break
    if not results or results[0].status == "refused":
        return bool(results)
    return results[:SAME_RESULTS].count(results[0]) == SAME_RESULTS


class Once(Hook):
    """An identical call in the same user turn waits for the first, and shares its outcome."""

    async def tool(self, ctx: Context, call: Call, proceed: NextCall) -> Outcome:
        first = claim(ctx, call) if call.tool.once else ctx.record
        if first is ctx.record:
            return await proceed(ctx, call)
        if ctx.path.startswith(f"{first.path}/"):
            raise ToolError(f"Not run: you are inside this same call of {call.tool.name}.")
        while first.outcome is None:
            await ctx.wait(first.path)
        note = "This exact call was already made in this turn, so it was not repeated. Its outcome:"
        return replace(first.outcome, note=f"{note} {first.outcome.note}".strip())


def claim(ctx: Context, call: Call) -> CallRecord:
    """The turn's first call with these values. Stored, since a resume may run in any order."""
    key, claims = _identity(call), ctx.record.turn.claims
    if key not in claims:
        ctx.run.record(Claimed(key, path=ctx.path))
    return ctx.run.history.calls[claims[key]]


def would_repeat(ctx: Context, call: Call) -> bool:
    """Whether another call of this turn has run with these values, or still may."""
    key = _identity(call)
    first = ctx.run.history.calls.get(ctx.record.turn.claims.get(key, ""))
    if first is None or first is ctx.record:
        return False
    if first.started_with is None:
        return first.outcome is None
    return _identity(Call(call.tool, first.started_with)) == key


def _identity(call: Call) -> str:
    values = call.tool.shape.canonical(call.values, call.arguments)
    data = msgspec.json.encode([call.tool.name, values], order="sorted")
    return blake2b(data, digest_size=12).hexdigest()
