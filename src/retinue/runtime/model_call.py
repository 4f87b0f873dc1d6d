"""One model request: within the limits, streamed to listeners, and stored before it is acted on."""

import time

from msgspec.structs import replace

from retinue.errors import LimitReached, ModelError
from retinue.events import Event, ModelReplied, ReasoningDelta, Retrying, TextDelta
from retinue.messages import Reply, Usage
from retinue.models import ModelRequest
from retinue.runtime.calls import hold_if_stopping
from retinue.runtime.context import Context
from retinue.runtime.frame import Frame, frame_of
from retinue.runtime.history.folds import MODEL_STAGE


async def ask_model(frame: Frame, request: ModelRequest) -> None:
    run = frame.run
    before = frame.begin_stage(MODEL_STAGE)
    frame.has_paid = False
    try:
        reply = await frame.hooks.model(frame, request)
        frame.refuse_if_stopped()
        if not isinstance(reply, Reply):
            raise TypeError(f"a model or hook returned {type(reply).__name__}, not a Reply")
        frame.checkpoint(is_repeat=False)
        if reply.stop == "refusal" and reply.calls:
            reply = replace(reply, calls=(), opaque=None)
        paid = frame.replies[-1] if frame.replies else reply  # Whatever hooks have made of it.
        usage = Usage() if frame.has_paid and not frame.replies else paid.usage
        reply = replace(reply, agent=frame.agent.name, usage=usage, model=paid.model)
        record = frame.record
        paths = record.paths_for(reply)
        run.record(ModelReplied(reply, record.next_message_id, paths, path=record.path))
        if frame.replies:
            frame.replies = frame.replies[:-1]
            run.uncounted[frame.record.turn] -= 1
    finally:
        if frame.replies or frame.in_flight:
            _count_rest(frame)
        frame.return_to(before)
    await frame.commit()


async def ask_aside(frame: Frame, request: ModelRequest) -> Reply:
    """Make a request that is not part of the conversation. It still counts against the limits."""
    try:
        return await frame.hooks.model(frame, replace(request, aside=True))
    finally:
        _count_rest(frame)


async def call_model(ctx: Context, request: ModelRequest) -> Reply:
    """Send a request to the model.

    This is the innermost model hook, so every request counts, however many a hook makes.
    """
    frame = frame_of(ctx)
    run = frame.run
    turn = frame.record.turn
    limit = frame.run.setup.limits.requests
    async with run.model_slots:
        await hold_if_stopping(frame)
        if turn.model_requests + run.uncounted[turn] >= limit:
            used = f"The turn has used its {limit} model requests (limit: requests)."
            raise LimitReached(used, shared=True)
        run.uncounted[turn] += 1
        frame.in_flight += (token := object(),)
        try:
            reply = await frame.model.reply(request, _Deltas(frame, not request.aside))
            if not isinstance(reply, Reply):
                raise TypeError(f"a model returned {type(reply).__name__}, not a Reply")
        except Exception as error:
            if _land(frame, token):
                run.uncounted[turn] -= 1
            if isinstance(error, ModelError) and not request.aside:
                frame.refusal = error
            raise
        if _land(frame, token):
            frame.replies += (reply,)
        if not request.aside:
            frame.has_paid = True
            frame.refusal = None
        return reply


def _land(frame: Frame, token: object) -> bool:
    """Note that a request has ended. False if it has already been counted as abandoned."""
    before = frame.in_flight
    if before == (token,):
        frame.in_flight = ()
    else:
        frame.in_flight = tuple(other for other in before if other is not token)
    return token in before


def _count_rest(frame: Frame) -> None:
    """Count the replies that were not used, and the requests that were cancelled or left behind."""
    abandoned = len(frame.in_flight)
    frame.in_flight = ()
    if frame.group.is_left:
        frame.run.uncounted[frame.record.turn] -= abandoned
    elif abandoned:
        frame.replies += (Reply(model=frame.model.name),) * abandoned
    if frame.run.lease.held:
        frame.store_usage()


class _Deltas:
    """Passes a reply's text, reasoning and retries to the session's listeners as they come."""

    __slots__ = ("_id", "_listeners", "_path")

    def __init__(self, frame: Frame, shown: bool) -> None:
        self._listeners = frame.run.setup.listeners if shown else []
        self._path = frame.path
        self._id = frame.record.next_message_id

    def text(self, text: str) -> None:
        if self._listeners:
            self._publish(TextDelta(text, self._id, path=self._path, time=time.time()))

    def reasoning(self, text: str) -> None:
        if self._listeners:
            self._publish(ReasoningDelta(text, self._id, path=self._path, time=time.time()))

    def retrying(self, reason: str, delay: float) -> None:
        self._publish(Retrying(reason, delay, path=self._path, time=time.time()))

    def _publish(self, event: Event) -> None:
        for listener in self._listeners:
            listener(event)
