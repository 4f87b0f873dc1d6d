"""Limits in tokens, dollars and time. They are checked before each model request."""

import asyncio
import time
from math import inf

from retinue.errors import LimitReached
from retinue.messages import Reply
from retinue.models import ModelRequest
from retinue.models.prices import price_of
from retinue.runtime.context import Context
from retinue.runtime.extension import Hook, NextRequest, Pending
from retinue.runtime.frame import Frame, frame_of


class Budget(Hook):
    """Enforces a turn's limits in tokens, dollars and seconds on each model request."""

    def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Pending[Reply]:
        frame = frame_of(ctx)
        limits = frame.run.setup.limits
        turn = frame.record.turn
        if frame.replies:  # A hook is asking again.
            frame.store_usage()
        if limits.tokens < inf:
            used = sum(one.input_tokens + one.output_tokens for one in turn.usage.values())
            if used >= limits.tokens:
                raise LimitReached(f"The turn has used {used} tokens (limit: tokens).", shared=True)
        if limits.dollars < inf and (cost := _cost(frame)) >= limits.dollars:
            raise LimitReached(f"The turn has cost ${cost:.4f} (limit: dollars).", shared=True)
        if limits.seconds == inf:
            return proceed(frame, request)
        return _in_time(frame, request, proceed)


def _cost(frame: Frame) -> float:
    """What the turn has cost so far, in dollars."""
    turn = frame.record.turn
    priced, dollars = frame.run.costs.get(turn, (0, 0.0))
    for _, model, usage in turn.spent[priced:]:
        if (price := price_of(model, usage)) is None:
            raise LimitReached(
                f"The price of {model} is unknown, so use another limit (limit: dollars).",
                shared=True,
            )
        dollars += price
    frame.run.costs[turn] = len(turn.spent), dollars
    return dollars


async def _in_time(frame: Frame, request: ModelRequest, proceed: NextRequest) -> Reply:
    limits = frame.limits
    turn = frame.record.turn
    left = limits.seconds - frame.run.history.seconds_run(turn, time.time())
    try:
        async with asyncio.timeout(left) as timer:
            if left > 0:
                return await proceed(frame, request)
    except TimeoutError:
        if not timer.expired():
            raise
    raise LimitReached(f"The turn has run for {limits.seconds:g} s (limit: seconds).", shared=True)
