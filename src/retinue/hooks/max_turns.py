"""An agent's `max_turns`."""

from msgspec.structs import replace

from retinue.events import Outcome
from retinue.messages import Reply
from retinue.models import ModelRequest
from retinue.runtime.context import Context
from retinue.runtime.hooks import Hook, NextRequest, NextTurn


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
