"""The session's state while it runs: one plain dict, whose changes are found by comparing.

A change belongs to the code that has just asked for the dict, and is stored when that saves. Code
that runs again on resume first has its earlier changes undone, so they count once.
"""

import asyncio
import threading
import types
from collections.abc import Awaitable, Callable, Generator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Any, cast

from msgspec.json import decode, encode

from retinue.errors import ToolError
from retinue.events import StateChanged
from retinue.messages import Json, is_too_deep
from retinue.runtime.history import History
from retinue.runtime.merging import merged, put, shifted, value_of
from retinue.runtime.records import CallRecord, Change


@dataclass(slots=True, eq=False)
class Author:
    """One run of some code that uses the state, such as a call's hooks or its body."""

    record: CallRecord
    stage: str
    """Names that code within its call. Empty for code that never runs again."""
    has_begun: bool = False
    changes: list[Change] = field(default_factory=list)
    """Its own, since it was last taken back."""
    unfit: list[object] = field(default_factory=list)
    """The keys under which it left something that JSON cannot hold."""


class State:
    """The live values, and the changes to them that are not yet stored."""

    def __init__(self, history: History, record: Callable[[StateChanged], None]) -> None:
        self._history, self._record = history, record
        self._values = history.state_values()
        self._seen = dict(history.state)
        """The values as JSON, when they were last compared."""
        self._users: set[Author] = set()
        """Those that have asked for the dict since they last saved."""
        self._active: Author | None = None
        """The one that asked last, until it next awaits something."""
        self._unsaved: list[tuple[Author, Change]] = []
        self._lock = threading.RLock()  # Sync tools ask for the dict from their threads.

    def use(self, author: Author) -> Json:
        with self._lock:
            if self._active is not author:
                if self._users:
                    self._compare(self._active or self._likely_author(author))
                self._users.add(author)
                self._active = author
                with suppress(RuntimeError):  # A sync tool's thread has no loop, and never awaits.
                    asyncio.get_running_loop().call_soon(self.note_pause, author)
            if not author.has_begun:
                author.has_begun = True
                self._undo(self._earlier_changes(author))
            return self._values

    def save(self, author: Author) -> None:
        """Store an author's changes. A value that JSON cannot hold raises `ToolError`."""
        with self._lock:
            self._compare(author)  # It has just run, and may have held on to a list.
            self._users.discard(author)
            if self._active is author:
                self._active = None
            self._store({one.key for by, one in self._unsaved if by is author or not by.stage})
            if not self._users:
                self._make_plain()
        if author.unfit:
            key, author.unfit = author.unfit[0], []
            raise ToolError(
                f"It ran to its end, but the state under {key!r} was not kept: state holds "
                "JSON data under string keys."
            )

    def note_pause(self, author: Author) -> None:
        """An author awaits something, so whatever changes from here on may be another's."""
        with self._lock:
            if self._active is author:
                self._compare(author)
                self._active = None

    def take_back(self, author: Author) -> None:
        """Undo what an author has done so far, since that was a repeat or has been refused."""
        with self._lock:
            self.use(author)
            self._compare(author)
            self._undo(author.changes)
            self._compare(author)
            author.changes = []

    def _earlier_changes(self, author: Author) -> list[Change]:
        if not author.stage:
            return []
        stored = (author.record.changes or {}).get(author.stage, [])
        return stored + [
            change
            for other, change in self._unsaved
            if other.record is author.record and other.stage == author.stage
        ]

    def _undo(self, changes: Sequence[Change]) -> None:
        for key, before, after in reversed(changes):
            current = value_of(self._encoded(key))
            put(self._values, key, merged(value_of(after), value_of(before), current, shifted))

    def _likely_author(self, asker: Author) -> Author:
        """Of a change through a list that was held across an await. In doubt it is never undone."""
        if len(self._users) == 1:
            return next(iter(self._users))
        return Author(asker.record, "")

    def _compare(self, author: Author) -> None:
        for key in self._seen | self._values:
            try:
                now = self._encoded(key)
            except ValueError:
                author.unfit.append(key)
                put(self._values, key, value_of(self._seen.get(key)))
                continue
            if now != self._seen.get(key):
                change = Change(key, self._seen.get(key), now)
                author.changes.append(change)
                self._unsaved.append((author, change))
                if now is None:
                    del self._seen[key]
                else:
                    self._seen[key] = now

    def _encoded(self, key: object) -> bytes | None:
        from retinue.runtime.schema import to_json

        if not isinstance(key, str):
            raise ValueError(key)
        if key not in self._values:
            return None
        plain = to_json({key: self._values[key]})
        data = encode(plain[key])
        if data != self._seen.get(key) and is_too_deep(plain):
            raise ValueError(key)
        return data

    def _store(self, keys: set[str]) -> None:
        """Others' changes to these keys are part of the values, and are stored in their names."""
        runs: list[tuple[Author, dict[str, bytes | None]]] = []
        for author, change in self._unsaved:
            if change.key in keys:
                if not runs or runs[-1][0] is not author:
                    runs.append((author, {}))
                runs[-1][1][change.key] = change.after
        self._unsaved = [(author, one) for author, one in self._unsaved if one.key not in keys]
        for author, latest in runs:
            fresh = {k: data for k, data in latest.items() if data != self._history.state.get(k)}
            values = {key: decode(data) for key, data in fresh.items() if data is not None}
            removed = tuple(key for key, data in fresh.items() if data is None)
            if fresh:
                self._record(StateChanged(values, removed, author.stage, path=author.record.path))

    def _make_plain(self) -> None:
        """A date becomes its text, as it would after a resume."""
        for key, data in self._seen.items():
            if (plain := decode(data)) != self._values.get(key):
                put(self._values, key, plain)


@types.coroutine
def with_pauses[T](work: Awaitable[T], on_pause: Callable[[], None]) -> Generator[Any, Any, T]:
    """Await some work, and call a function each time that it pauses, before any other task runs."""
    steps = work.__await__()
    advance: Callable[[Any], Any] = steps.send
    given: Any = None
    while True:
        try:
            awaited = advance(given)
        except StopIteration as end:
            return cast(T, end.value)
        on_pause()
        try:
            advance, given = steps.send, (yield awaited)
        except BaseException as error:
            advance, given = steps.throw, error
