"""One model request: within the limits, streamed to listeners, and stored before it is acted on."""

import time

from msgspec.structs import replace

from retinue.errors import LimitReached
from retinue.events import Event, ModelReplied, ReasoningDelta, Retrying, Spent, TextDelta
from retinue.messages import Reply
from retinue.models import ModelRequest
from retinue.runtime.calls import hold_if_stopping
from retinue.runtime.context import Context


async def ask_model(ctx: Context, request: ModelRequest) -> None:
    run = ctx.run
    reply = await ctx.hooks.model(ctx, request)
    if ctx.record.outcome:
        await hold_if_stopping(ctx)
    if not isinstance(reply, Reply):
        raise TypeError(f"a model or hook returned {type(reply).__name__}, not a Reply")
    ctx.save_state()
    run.record(ModelReplied(replace(reply, agent=ctx.agent.name), path=ctx.path))
    await run.lease.commit()


async def ask_aside(ctx: Context, request: ModelRequest) -> Reply:
    """A request that is not part of the conversation. It counts against the limits all the same."""
    reply = await ctx.hooks.model(ctx, replace(request, aside=True))
    ctx.run.record(Spent(ctx.agent.name, reply.model, reply.usage, path=ctx.path))
    return reply


async def send(ctx: Context, request: ModelRequest) -> Reply:
    """The innermost model hook."""
    run, turn, limit = ctx.run, ctx.record.turn, ctx.run.setup.limits.requests
    async with run.request_slots:
        await hold_if_stopping(ctx)
        if turn.requests + run.requests_in_flight >= limit:
            raise LimitReached(f"The turn has used its {limit} model requests (limit: requests).")
        run.requests_in_flight += 1
        try:
            return await ctx.model.reply(request, _Deltas(ctx, not request.aside))
        finally:
            run.requests_in_flight -= 1


class _Deltas:
    __slots__ = ("_listeners", "_path")

    def __init__(self, ctx: Context, shown: bool) -> None:
        self._listeners, self._path = ctx.run.setup.listeners if shown else [], ctx.path

    def text(self, text: str) -> None:
        if self._listeners:
            self._publish(TextDelta(text, path=self._path, time=time.time()))

    def reasoning(self, text: str) -> None:
        if self._listeners:
            self._publish(ReasoningDelta(text, path=self._path, time=time.time()))

    def retrying(self, reason: str, delay: float) -> None:
        self._publish(Retrying(reason, delay, path=self._path, time=time.time()))

    def _publish(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)
