"""Attachments and long results, which are stored once, beside the events that name them."""

from collections.abc import Iterable, Mapping
from hashlib import sha256

from msgspec.json import decode, encode
from msgspec.structs import force_setattr, replace

from retinue.events import (
    CallFinished,
    CallStalled,
    Event,
    MessageQueued,
    Outcome,
    TurnFinished,
    TurnStarted,
)
from retinue.messages import Media, as_text

LARGE_MEDIA = 4096
"""Bytes from which an attachment is a blob."""
LARGE_RESULT = 2**17
"""Bytes of JSON from which a call's result is a blob."""

Blobs = dict[str, bytes]
"""The contents of blobs, by their digests."""


def detached(event: Event, blobs: Blobs) -> Event:
    """The event as it is stored. What it then only names is added to `blobs`."""
    if isinstance(event, TurnStarted | MessageQueued):
        return replace(event, media=_named(event.media, blobs))
    if isinstance(event, CallFinished | CallStalled | TurnFinished):
        outcome = replace(event.outcome, media=_named(event.outcome.media, blobs))
        # A model's call is read whole from the conversation, unless it was cut.
        is_from_code = "@" in event.path.rpartition("/")[2]
        if isinstance(event, CallFinished) and (outcome.shown or is_from_code):
            outcome = _with_named_value(outcome, blobs)
        return replace(event, outcome=outcome)
    return event


def parts_of(event: Event) -> list[Media | Outcome]:
    """The parts of an event that may name a blob."""
    if isinstance(event, TurnStarted | MessageQueued):
        return [*event.media]
    if isinstance(event, CallFinished | CallStalled | TurnFinished):
        return [event.outcome, *event.outcome.media]
    return []


def names_blob(event: Event) -> bool:
    return any(part.blob for part in parts_of(event))


def unloaded(parts: Iterable[Media | Outcome]) -> list[Media | Outcome]:
    return [part for part in parts if part.blob and not (isinstance(part, Media) and part.data)]


def fill(part: Media | Outcome, blobs: Mapping[str, bytes], *, keep_name: bool) -> None:
    """Load a blob into the part that names it. A kept name spares a snapshot the content."""
    if isinstance(part, Media):
        force_setattr(part, "data", blobs[part.blob])
    else:
        force_setattr(part, "value", decode(blobs[part.blob]))
    if not keep_name:
        force_setattr(part, "blob", "")


def _named(media: tuple[Media, ...], blobs: Blobs) -> tuple[Media, ...]:
    return tuple(
        Media(one.mime, b"", _add(one.data, blobs)) if len(one.data) >= LARGE_MEDIA else one
        for one in media
    )


def _with_named_value(outcome: Outcome, blobs: Blobs) -> Outcome:
    """Move a large result into a blob. What a model is shown of it stays in the event."""
    data = encode(outcome.value)
    if len(data) < max(LARGE_RESULT, 2 * outcome.shown):
        return outcome
    start = as_text(outcome.value)[: outcome.shown]
    return replace(outcome, value=start, blob=_add(data, blobs))


def _add(data: bytes, blobs: Blobs) -> str:
    digest = sha256(data).hexdigest()
    blobs[digest] = bytes(data)
    return digest
