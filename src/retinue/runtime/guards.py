"""Guards against a model that repeats itself or does not stop."""

from msgspec.structs import replace

from retinue.errors import LimitReached
from retinue.events import Outcome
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
        record = ctx.record
        is_new = record.call and not (record.kind or record.background)
        if call.tool.polling or not is_new or not _is_stuck(ctx):
            return await proceed(ctx, call)
        return Outcome(
            status="refused",
            note=f"Not run: this same call has given the same result {SAME_RESULTS} times running. "
            "Give your answer now, from what you have.",
        )

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        steps = ctx.progress.steps
        if steps and not request.aside and _all_refused(steps[-1]):
            if len(steps) >= REFUSALS and all(map(_all_refused, steps[-REFUSALS:])):
                raise LimitReached(f"{ctx.agent.name} kept repeating a call and gave no answer.")
            request = replace(request, answer_only=True)
        return await proceed(ctx, request)


class MaxTurns(Hook):
    """An agent that has used its `max_turns` is asked for its answer, and said to be cut off."""

    may_hand_over = False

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
    return len(ctx.progress.steps) + ctx.progress.forgotten_steps


def _used_up(ctx: Context) -> str:
    return f"{ctx.agent.name} used its {ctx.agent.max_turns} turns, so this may be incomplete."


def _all_refused(step: list[CallRecord]) -> bool:
    return all(call.outcome and call.outcome.status == "refused" for call in step)


def _is_stuck(ctx: Context) -> bool:
    record, steps = ctx.record, ctx.progress.steps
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
