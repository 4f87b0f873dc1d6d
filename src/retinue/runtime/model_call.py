"""One model request: within the limits, streamed to listeners, and stored before it is acted on."""

import time
from typing import cast

from msgspec.structs import replace

from retinue.errors import LimitReached, ModelError
from retinue.events import Event, ModelReplied, ReasoningDelta, Retrying, TextDelta
from retinue.messages import Reply, Usage
from retinue.models import ModelRequest
from retinue.runtime.calls import hold_if_stopping
from retinue.runtime.context import Context
from retinue.runtime.history.folds import REQUEST_STAGE
from retinue.runtime.hooks import NextRequest


async def ask_model(ctx: Context, request: ModelRequest) -> None:
    run, before = ctx.run, ctx.begin_stage(REQUEST_STAGE)
    ctx.has_paid = False
    try:
        reply = await ctx.hooks.model(ctx, request)
        ctx.refuse_if_stopped()
        if not isinstance(reply, Reply):
            raise TypeError(f"a model or hook returned {type(reply).__name__}, not a Reply")
        ctx.checkpoint(is_repeat=False)
        if reply.stop == "refusal" and reply.calls:
            reply = replace(reply, calls=(), opaque=None)
        paid = ctx.replies[-1] if ctx.replies else reply  # Whatever hooks have made of it.
        usage = Usage() if ctx.has_paid and not ctx.replies else paid.usage
        reply = replace(reply, agent=ctx.agent.name, usage=usage, model=paid.model)
        run.record(ModelReplied(reply, path=ctx.path))
        if ctx.replies:
            ctx.replies = ctx.replies[:-1]
            run.uncounted[ctx.record.turn] -= 1
    finally:
        if ctx.replies or ctx.in_flight:
            _count_rest(ctx)
        ctx.return_to(before)
    await run.lease.commit()


async def ask_aside(ctx: Context, request: ModelRequest) -> Reply:
    """A request that is not part of the conversation. It counts against the limits all the same."""
    try:
        return await ctx.hooks.model(ctx, replace(request, aside=True))
    finally:
        _count_rest(ctx)


async def try_request(
    ctx: Context, request: ModelRequest, proceed: NextRequest
) -> tuple[Reply | None, ModelError | None]:
    """For a model hook that mends requests: the reply, the provider's error, or both."""
    ctx.refusal = None
    try:
        return await proceed(ctx, request), ctx.refusal
    except ModelError as error:
        return None, error


def reply_or_raise(reply: Reply | None, error: ModelError | None) -> Reply:
    if reply is None and error:
        raise error
    return cast(Reply, reply)


async def send(ctx: Context, request: ModelRequest) -> Reply:
    """The innermost model hook. Every request counts, however many a hook makes."""
    run, turn, limit = ctx.run, ctx.record.turn, ctx.run.setup.limits.requests
    async with run.request_slots:
        await hold_if_stopping(ctx)
        if turn.requests + run.uncounted[turn] >= limit:
            used = f"The turn has used its {limit} model requests (limit: requests)."
            raise LimitReached(used, shared=True)
        run.uncounted[turn] += 1
        ctx.in_flight += (token := object(),)
        try:
            reply = await ctx.model.reply(request, _Deltas(ctx, not request.aside))
            if not isinstance(reply, Reply):
                raise TypeError(f"a model returned {type(reply).__name__}, not a Reply")
        except Exception as error:
            if _land(ctx, token):
                run.uncounted[turn] -= 1
            if isinstance(error, ModelError) and not request.aside:
                ctx.refusal = error
            raise
        if _land(ctx, token):
            ctx.replies += (reply,)
        if not request.aside:
            ctx.has_paid = True
            ctx.refusal = None
        return reply


def _land(ctx: Context, token: object) -> bool:
    """Note that a request has ended. False if it has already been counted as abandoned."""
    before = ctx.in_flight
    if before == (token,):
        ctx.in_flight = ()
    else:
        ctx.in_flight = tuple(other for other in before if other is not token)
    return token in before


def _count_rest(ctx: Context) -> None:
    """Count the replies that were not used, and the requests that were cancelled or left behind."""
    abandoned, ctx.in_flight = len(ctx.in_flight), ()
    if ctx.strand.is_left:
        ctx.run.uncounted[ctx.record.turn] -= abandoned
    elif abandoned:
        ctx.replies += (Reply(model=ctx.model.name),) * abandoned
    if ctx.run.lease.held:
        ctx.store_usage()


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
