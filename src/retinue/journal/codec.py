"""What a journal stores, as bytes and back. Whatever is written can be read."""

import re
from collections.abc import Sequence
from contextlib import suppress
from typing import Any, NamedTuple

import msgspec
from msgspec import inspect

from retinue.errors import StoreError, ToolError, UnknownSession
from retinue.events import Asked, CallFinished, Command, Event, StoredEvent
from retinue.journal.blobs import LARGE_MEDIA, Blobs, detached, parts_of
from retinue.journal.format1 import upgraded
from retinue.messages import MAX_DEPTH, as_text, is_too_deep

EVENT_DEPTH = MAX_DEPTH + 60
"""An event wraps a value in a few levels of its own."""
_BRACKETS = re.compile(rb'"(?:[^"\\]|\\.)*"|[\[\]{}]')

encode = msgspec.json.Encoder().encode
_decode_event = msgspec.json.Decoder(StoredEvent).decode


class Cursor(NamedTuple):
    """The last event that a reader has."""

    seq: int = 0
    time: float | None = None
    """That event's time. If given, it tells the session from a later one with the same id."""

    def rows(self, limit: int) -> int:
        """How many rows to fetch for at most `limit` new events."""
        return limit + (self.time is not None)

    def least(self, length: int, limit: int) -> int:
        """The event that a read of at most `limit` must reach, in a journal of that length."""
        return min(length, self.seq + limit)

    @property
    def start(self) -> int:
        """The first event to fetch."""
        return self.seq if self.time is not None else self.seq + 1


def damaged(what: str, how: str) -> StoreError:
    return StoreError(
        f"{what} is damaged: {how}. Restore the store from a backup, or delete the session."
    )


def round_trip(event: Event, blobs: Blobs | None = None) -> tuple[bytes, Event]:
    """An event's bytes, and the copy that a later reader gets. Raises `ToolError`.

    Given `blobs`, the event's large parts go there.
    """
    try:
        body = encode(event)
        copy: Event = _decode_event(body)
    except (TypeError, ValueError, RecursionError, msgspec.MsgspecError) as error:
        raise ToolError(f"A {type(event).__name__} event cannot be stored: {error}.") from None
    if _is_too_deep(body, copy):
        raise ToolError(f"A value that is nested over {MAX_DEPTH} deep cannot be stored.")
    if blobs is not None and len(body) > LARGE_MEDIA and parts_of(copy):
        copy = detached(copy, blobs)
        return encode(copy), copy
    return body, copy


def _is_too_deep(body: bytes, event: Event) -> bool:
    if type(event) is CallFinished and type(event.outcome.value) is str:  # The longest, and flat.
        return False
    return (
        len(body) > 2 * EVENT_DEPTH
        and body.count(b"[") + body.count(b"{") > EVENT_DEPTH
        and is_too_deep(msgspec.to_builtins(event), EVENT_DEPTH)
    )


def decode_events(session: str, bodies: Sequence[bytes], after: Cursor, least: int) -> list[Event]:
    """The events after a cursor, from the bodies at its `start`. A journal with gaps is refused.

    `least` is the event that they must reach.
    """
    try:
        events = [upgraded(_read_event(body)) for body in bodies]
    except msgspec.DecodeError as error:
        if str(error).endswith("- at `$.type`"):
            raise StoreError(
                f"Session {session} has an event of a newer format ({error}). Upgrade retinue."
            ) from None
        raise damaged(f"Session {session}", f"an event is unreadable ({error})") from None
    if after.time is not None and not (events and events.pop(0).time == after.time):
        raise UnknownSession(
            f"Session {session} was deleted, and its id now names another. Open that one anew."
        )
    end = after.seq + len(events)
    if end < least or (events and events[-1].seq != end):
        raise damaged(f"Session {session}", "some of its events are gone")
    return events


def decode_post(body: bytes) -> Command:
    post: Command = decode_leniently(body, Command)
    return post


def _read_event(body: bytes) -> Event:
    with suppress(msgspec.ValidationError, RecursionError):
        event: Event = _decode_event(body)
        if type(event) is not Asked or not _is_too_deep(body, event):
            return event
    repaired: Event = decode_leniently(_shallow(body), StoredEvent)
    return repaired


# Format 1 stored users' values unchecked, such as a number for a key. The rest reads those rows.


def decode_leniently(body: str | bytes, kind: Any) -> Any:
    """Decode a struct, converting each field of the wrong type. Raises `msgspec.DecodeError`."""
    try:
        return msgspec.json.decode(body, type=kind)
    except msgspec.ValidationError:
        value = _converted(msgspec.json.decode(body), inspect.type_info(kind))
    return msgspec.convert(value, kind)


def _converted(value: Any, kind: inspect.Type) -> Any:
    match kind, value:
        case inspect.UnionType(types=members), _ if value is not None:
            tag = value.get("type") if isinstance(value, dict) else None
            tagged = (one for one in members if tag and getattr(one, "tag", None) == tag)
            return _converted(value, next(tagged, members[0]))
        case inspect.StructType(fields=fields), dict():
            known = (field for field in fields if field.name in value)
            return value | {one.name: _converted(value[one.name], one.type) for one in known}
        case inspect.VarTupleType(item_type=inspect.StructType(cls=cls) as item), _:
            items = [_converted(one, item) for one in value] if isinstance(value, list) else []
            return [one for one in items if _fits(one, cls)]
        case inspect.StrType(), _:
            return "" if value is None else as_text(value)
        case inspect.IntType(), float() | None:
            return int(value or 0)
        case inspect.LiteralType(values=choices), _ if value not in choices:
            return next((choice for choice in ("failed", "end") if choice in choices), value)
    return value


def _fits(value: Any, kind: type) -> bool:
    try:
        msgspec.convert(value, kind)
    except msgspec.ValidationError:
        return False
    return True


def _shallow(body: bytes) -> bytes:
    """The same JSON, with null for whatever is nested too deep."""
    kept = []
    depth = 0
    start = 0
    for token in _BRACKETS.finditer(body):
        if token[0] in (b"[", b"{"):
            depth += 1
            if depth == EVENT_DEPTH:
                kept += [body[start : token.start()], b"null"]
        elif token[0] in (b"]", b"}"):
            if depth == EVENT_DEPTH:
                start = token.end()
            depth -= 1
    return b"".join([*kept, body[start:]])
