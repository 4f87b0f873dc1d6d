"""Copies of the state for code that runs again on resume, so that its changes count once.

It starts from the values that it first saw, and only what it does differently is a change.
"""

from contextlib import suppress
from typing import Any

from retinue.errors import ToolError
from retinue.events import Edit
from retinue.messages import Json
from retinue.runtime.history.edits import edits_between
from retinue.runtime.history.records import CallRecord
from retinue.runtime.state.merging import (
    Use,
    by_key,
    encoded,
    later_unless_number,
    merged,
    net_effect,
    put,
    shifted,
    value_of,
)
from retinue.runtime.state.shared import Author, State

Seen = dict[str, bytes | None]


def author_for(state: State, record: CallRecord, stage: str, *, is_repeat: bool) -> Author:
    """The author for a call's hooks or its body, which has a copy if it has run before."""
    if not state.changes_of(record, stage):
        return Author(state, record, stage)
    from retinue.runtime.state.watched import Values

    with state.lock:
        copy = Values({key: value_of(data) for key, data in state.seen.items()})
        author = Copier(state, record, stage, copy, dict(state.seen), is_repeat=is_repeat)
    copy.on_key = author.refresh
    copy.on_use = lambda use: author.values()
    return author


class Copier(Author):
    """An author with a copy, in which each key is brought up to date when it is used.

    Args:
        seen: The copy's values as JSON, when they were last exchanged with the state.
        is_repeat: False if it runs again on other input, and must see what others have since done.
    """

    def __init__(
        self,
        state: State,
        record: CallRecord,
        stage: str,
        copy: Json,
        seen: Seen,
        *,
        is_repeat: bool = True,
    ) -> None:
        super().__init__(state, record, stage)
        self._copy = copy
        self._seen = seen
        self._is_repeat = is_repeat
        self._earlier = by_key(state.changes_of(record, stage))
        """What its earlier runs changed, under the keys that this run has not yet used."""
        self._rewound: dict[str, Any] = {}
        """The keys that stand as it first saw them, each with what its earlier runs left."""

    def values(self) -> Json:
        with self.state.lock:
            for key in self.state.seen | self._seen:
                if self.state.seen.get(key) != self._seen.get(key):
                    self.refresh(key)
        return self._copy

    def refresh(self, key: str, use: Use = "use") -> tuple[Edit, ...]:
        """Get a key ready for use, and return what that has changed in the copy."""
        if use == "changed":
            self.state.note_change(key)
            return ()
        with self.state.lock:
            is_stale = self.state.hold(key, self)
            edits = tuple[Edit, ...]()
            if changes := self._earlier.pop(key, None):
                self._rewound[key] = net_effect(changes)
                edits += self._take_in(key, changes[0].before)
            if key in self._rewound:
                # A dict that it had made is left for it to make again, with all its defaults.
                is_unmade = key not in dict.keys(self._copy) and type(self._rewound[key]) is dict
                is_stale = not (self._is_repeat or (is_unmade and use == "probe"))
            if is_stale:
                self._merge(key)
                edits += self._take_in(key, encoded(self.state.values, key))
            return edits

    def write_back(self, key: str) -> None:
        with suppress(ToolError):  # Raised when it saves, and not in others' code.
            self._merge(key)

    def save(self) -> None:
        with self.state.lock:
            for key in list(self._earlier):
                self.refresh(key)
            self._merge_all()
            super().save()

    def take_back(self) -> None:
        with self.state.lock:
            self._earlier.clear()
            for key, earlier in self._rewound.items():  # So that a row which it holds is that row.
                put(self._copy, key, earlier)
            self._merge_all()
            super().take_back()

    def _take_in(self, key: str, data: bytes | None) -> tuple[Edit, ...]:
        if edits := edits_between(key, self._seen.get(key), data):
            take_in(self._copy, self._seen, key, data)
        return edits

    def _merge_all(self) -> None:
        for key in list(self.keys):
            self.state.hold(key, self)
            self._merge(key)

    def _merge(self, key: str) -> None:
        try:
            own = encoded(self._copy, key)
        except ValueError:
            self.unfit.append(key)
            return take_in(self._copy, self._seen, key, self._seen.get(key))
        if key in self._rewound:
            base = self._rewound.pop(key)
            clash = shifted
        elif own != self._seen.get(key):
            base = value_of(self._seen.get(key))
            clash = later_unless_number
        else:
            return
        shared = self.state.values
        put(shared, key, merged(base, value_of(own), value_of(encoded(shared, key)), clash))
        self._seen[key] = own


def take_in(copy: Json, seen: Seen, key: str, data: bytes | None) -> None:
    seen[key] = data
    put(copy, key, value_of(data))
