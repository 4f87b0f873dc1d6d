"""Going on without what a provider refuses, so that no message can fail every later turn."""

import re
from collections.abc import Iterator, Sequence

from msgspec.structs import replace

from retinue.errors import ModelError
from retinue.events import ContentDropped
from retinue.messages import Message, Reply, ToolMessage
from retinue.models import ModelRequest
from retinue.runtime.background import GO_ON
from retinue.runtime.context import Context
from retinue.runtime.conversation import Conversation
from retinue.runtime.extension import Hook, NextRequest
from retinue.runtime.frame import Frame, frame_of
from retinue.runtime.history.transcript import with_texts
from retinue.runtime.masking import masked

_NAMES_MEDIA = re.compile(r"(?i)image|\bpdf\b|document|media|attachment|audio")


class Refusals(Hook):
    """Tries a refused request again without its likely cause. If that helps, the cause stays out.

    The present message is never touched: an answer made without part of it would mislead.
    """

    async def model(self, ctx: Context, request: ModelRequest, proceed: NextRequest) -> Reply:
        frame = frame_of(ctx)
        if request.aside:
            return await proceed(frame, request)
        conversation = Conversation(ctx)
        first = await conversation.attempt(request, proceed)
        if first.error and _is_about_content(first.error):
            messages = conversation.messages
            for texts in _reductions(frame, messages, first.error):
                reduced = replace(request, messages=tuple(with_texts(messages, texts)))
                again = await conversation.attempt(reduced, proceed)
                if again.error and _is_about_content(again.error):
                    continue
                is_compacted = frame.thread.messages[0] is not messages[0]
                if not (again.error or is_compacted):
                    frame.run.record(ContentDropped(texts, path=frame.path))
                return again.result()
        return first.result()


def _is_about_content(error: ModelError) -> bool:
    if error.status in (401, 402, 403, 404, 429):
        return False
    # Local servers answer an image that they cannot read with a 500.
    return not error.retryable or (error.status == 500 and bool(_NAMES_MEDIA.search(str(error))))


def _reductions(
    frame: Frame, messages: Sequence[Message], error: ModelError
) -> Iterator[dict[int, str]]:
    """New texts for some messages, the smallest loss first."""
    present = Conversation(frame).task_place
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
    if not (failed := _failed_requests(frame, messages, unanswered, present)):
        return
    # An earlier turn was refused too. Its message is the first suspect, and then what came before.
    texts = fresh | dict.fromkeys(failed, gone)
    yield texts
    reach = 2
    end = min(failed)
    while True:
        suspects = range(max(end - reach, 0), max(end, present or 0))
        older = {place: _stub(messages[place], gone) for place in suspects if place != present}
        yield older | attached | texts
        if reach >= end:
            return
        reach *= 4


def _failed_requests(
    frame: Frame, messages: Sequence[Message], unanswered: int, present: int | None
) -> list[int]:
    """The places of other turns' messages, and of reminders of them, that got no reply."""
    briefs = {turn.brief for turn in frame.run.history.turns.values() if turn is not frame.record}
    return [
        place
        for place in range(unanswered, len(messages) - 1)
        if place != present
        and (messages[place].text in briefs or messages[place].text.startswith(GO_ON))
    ]


def _stub(message: Message, gone: str) -> str:
    """Return the text that replaces a dropped message. A result still says how its call ended."""
    if isinstance(message, ToolMessage):
        return f"The call {'failed' if message.failed else 'has returned'}. {gone}"
    opening = re.search(r"<task_result [^>]*>", message.text)
    return f"{opening[0]}{gone}</task_result>" if opening else gone
