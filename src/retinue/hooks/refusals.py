"""Going on without what a provider refuses, so that no message can fail every later turn."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from retinue.errors import ModelError
from retinue.events import ContentDropped
from retinue.messages import Message, Reply, ToolMessage, UserMessage
from retinue.models import ModelRequest
from retinue.runtime.background import GO_ON
from retinue.runtime.context import Context
from retinue.runtime.history.transcript import with_texts
from retinue.runtime.hooks import Hook, NextRequest
from retinue.runtime.masking import masked
from retinue.runtime.model_call import reply_or_raise, try_request

_NAMES_MEDIA = re.compile(r"(?i)image|\bpdf\b|document|media|attachment|audio")


class Refusals(Hook):
    """Tries a refused request again without its likely cause. If that helps, the cause stays out.

    The present message is never touched: an answer made without part of it would mislead.
    """

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        if request.aside:
            return await proceed(ctx, request)
        reply, error = await try_request(ctx, request, proceed)
        if error and _is_about_content(error):
            messages = tuple(ctx.thread.messages)
            for texts in _reductions(ctx, messages, error):
                reduced = replace(request, messages=tuple(with_texts(messages, texts)))
                second, again = await try_request(ctx, reduced, proceed)
                if again and _is_about_content(again):
                    continue
                is_compacted = ctx.thread.messages[0] is not messages[0]
                if not (again or is_compacted):
                    ctx.run.record(ContentDropped(texts, path=ctx.path))
                return reply_or_raise(second, again)
        return reply_or_raise(reply, error)


def _is_about_content(error: ModelError) -> bool:
    if error.status in (401, 402, 403, 404, 429):
        return False
    # Local servers answer an image that they cannot read with a 500.
    return not error.retryable or (error.status == 500 and bool(_NAMES_MEDIA.search(str(error))))


def _reductions(
    ctx: Context, messages: Sequence[Message], error: ModelError
) -> Iterator[dict[int, str]]:
    """New texts for some messages, the smallest loss first."""
    present = place_of_request(ctx, messages)
    replies = {place: one for place, one in enumerate(messages) if isinstance(one, Reply)}
    from_models = [place for place, reply in replies.items() if reply.model]  # Not from hooks.
    unanswered = max(from_models or replies, default=-1) + 1
    why = masked(str(error))[:300]
    attached = {
        place: f"{message.text}\n[What was attached here is left out, as the provider refused "
        f"it: {why}]"
        for place, message in enumerate(messages)
        if message.media and place != present
    }
    fresh = {place: text for place, text in attached.items() if place >= unanswered}
    if fresh:
        yield fresh
    if len(attached) > len(fresh):
        yield attached
    gone = f"[This is left out, as the provider refused it: {why}]"
    if not (failed := _failed_requests(ctx, messages, unanswered, present)):
        return
    # An earlier turn was refused too. Its message is the first suspect, and then what came before.
    texts = fresh | dict.fromkeys(failed, gone)
    yield texts
    reach, end = 2, min(failed)
    while True:
        suspects = range(max(end - reach, 0), max(end, present or 0))
        older = {place: _stub(messages[place], gone) for place in suspects if place != present}
        yield older | attached | texts
        if reach >= end:
            return
        reach *= 4


def _failed_requests(
    ctx: Context, messages: Sequence[Message], unanswered: int, present: int | None
) -> list[int]:
    """The places of other turns' messages, and of reminders of them, that got no reply."""
    briefs = {turn.brief for turn in ctx.run.history.turns.values() if turn is not ctx.record}
    return [
        place
        for place in range(unanswered, len(messages) - 1)
        if place != present
        and (messages[place].text in briefs or messages[place].text.startswith(GO_ON))
    ]


def _stub(message: Message, gone: str) -> str:
    """What stands for a message. A result keeps the word on how its call ended."""
    if isinstance(message, ToolMessage):
        return f"The call {'failed' if message.failed else 'has returned'}. {gone}"
    opening = re.search(r"<task_result [^>]*>", message.text)
    return f"{opening[0]}{gone}</task_result>" if opening else gone


def place_of_request(ctx: Context, messages: Sequence[Message]) -> int | None:
    """Where the message that the agent is working on stands; or the summary that carries it."""
    for place in reversed(range(len(messages))):
        if isinstance(message := messages[place], UserMessage) and message.text == ctx.record.brief:
            return place
    media = ctx.record.turn.message.media
    return 0 if media and messages and messages[0].media == media else None
