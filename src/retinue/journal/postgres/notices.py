"""Telling other processes that a session has changed, and what its models are writing."""

import asyncio
from collections.abc import Iterator, Sequence
from contextlib import contextmanager, suppress
from itertools import groupby

import msgspec

from retinue.events import Event, ReasoningDelta, Retrying, TextDelta
from retinue.journal.base import Watcher
from retinue.journal.codec import encode

CHANNEL = "retinue"
PAYLOAD = 7999
"""The most bytes that NOTIFY takes."""

_decode = msgspec.json.Decoder(TextDelta | ReasoningDelta | Retrying).decode


def notices(session: str, deltas: Sequence[Event]) -> Iterator[str]:
    """Yield the NOTIFY payloads for a write.

    Each is the session's id, then a line break, then at most one delta.
    """
    if not deltas:
        yield session
    for (kind, *_), group in groupby(deltas, _source):
        run = list(group)
        field = "reason" if kind is Retrying else "text"
        empty = msgspec.structs.replace(run[0], **{field: ""})
        room = (PAYLOAD - len(encode([session, empty]))) // 6  # An escape takes six bytes.
        text = "".join(getattr(delta, field) for delta in run)
        for start in range(0, len(text), room) if room > 0 else ():
            piece = msgspec.structs.replace(empty, **{field: text[start : start + room]})
            yield f"{session}\n{encode(piece).decode()}"


def _source(delta: Event) -> tuple[type[Event], str, str]:
    return type(delta), delta.path, getattr(delta, "message_id", "")


class Watchers:
    """The callbacks that watch sessions.

    Notices come in the listener's thread, and each callback runs in its own event loop.
    """

    def __init__(self) -> None:
        self._by_session: dict[str, list[tuple[asyncio.AbstractEventLoop, Watcher]]] = {}

    @contextmanager
    def watch(self, session: str, hear: Watcher) -> Iterator[None]:
        watcher = asyncio.get_running_loop(), hear
        self._by_session.setdefault(session, []).append(watcher)
        try:
            yield
        finally:
            self._by_session[session].remove(watcher)
            if not self._by_session[session]:
                del self._by_session[session]

    def tell(self, payload: str) -> None:
        session, _, delta = payload.partition("\n")
        for loop, hear in tuple(self._by_session.get(session, ())):
            with suppress(RuntimeError, msgspec.DecodeError):  # A closed loop; a newer version.
                loop.call_soon_threadsafe(hear, _decode(delta) if delta else None)
