"""A thread's messages: how a call's result becomes one, and how earlier ones are rewritten."""

from collections.abc import Mapping, Sequence

from msgspec.structs import replace

from retinue.messages import Message, Reply, ToolMessage
from retinue.runtime.history.records import CallRecord


def result_message(record: CallRecord) -> ToolMessage:
    assert record.call
    if record.placeholder:
        return ToolMessage(record.call, record.placeholder)
    outcome = record.outcome
    assert outcome
    return ToolMessage(record.call, first_page(record), outcome.status != "done", outcome.media)


def first_page(record: CallRecord) -> str:
    outcome = record.outcome
    assert outcome
    return f"{outcome.text[: outcome.shown]}\n{outcome.footer}" if outcome.shown else outcome.text


def unsigned(messages: Sequence[Message], agent: str = "") -> list[Message]:
    """Return the messages without the signed reasoning of one agent, or of all.

    It is bound to all that came before it, and is void once that changes.
    """
    return [
        replace(message, opaque=None)
        if isinstance(message, Reply) and message.opaque and agent in ("", message.agent)
        else message
        for message in messages
    ]


def with_texts(messages: Sequence[Message], texts: Mapping[int, str]) -> list[Message]:
    """The messages, with those at some places reduced to the given text."""
    first = min(texts)
    changed = [*messages[:first], *unsigned(messages[first:])]
    for place, text in texts.items():
        message = changed[place]
        if isinstance(message, Reply):
            changed[place] = replace(message, text=text, reasoning="", reasoning_field="")
        else:
            changed[place] = replace(message, text=text, media=())
    return changed
