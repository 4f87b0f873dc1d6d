"""The session's state while it runs: one dict that all calls share.

A change belongs to the code that last used its key, and is stored when that code saves.
"""

import asyncio
import threading
from collections import defaultdict
from collections.abc import Callable
from contextlib import suppress
from contextvars import ContextVar
from typing import TYPE_CHECKING

from msgspec.json import decode

from retinue.errors import ToolError
from retinue.events import Edit, StateChanged
from retinue.messages import Json, is_too_deep
from retinue.runtime.history import History
from retinue.runtime.history.edits import edits_between
from retinue.runtime.history.records import CallRecord, Change
from retinue.runtime.state.key_locks import KeyLocks
from retinue.runtime.state.merging import (
    Use,
    by_key,
    encoded,
    merged,
    net_effect,
    put,
    shifted,
    value_of,
)

if TYPE_CHECKING:
    from retinue.runtime.state.kept import Kept


class Author:
    """One run of some code that uses the state, such as a call's hooks or its body.

    `stage` names that code within its call. It is empty for code that never runs again.
    """

    def __init__(self, state: State, record: CallRecord, stage: str) -> None:
        self.state = state
        self.record = record
        self.stage = stage
        self.keys: dict[str, None] = {}
        """The keys that it has used."""
        self.changes: list[Change] = []
        """Its own changes, since it was last taken back."""
        self.unfit: list[object] = []
        """The keys under which it left something that JSON cannot hold."""
        self.clash: ToolError | None = None
        """Why a change to an object that it keeps could not be merged."""

    def values(self) -> Json:
        """The dict that its code works on."""
        current_author.set(self)
        self.state.asker = self
        return self.state.values

    def write_back(self, key: str) -> None:
        """Bring its change under a key into the state.

        Only an author with a copy has any to bring.
        """

    def save(self) -> None:
        """Store its changes. A value that JSON cannot hold raises `ToolError`."""
        self.state.save(self)
        if clash := self.clash:
            self.clash = None
            raise clash
        if self.unfit:
            key = self.unfit[0]
            self.unfit = []
            raise ToolError(
                f"It ran to its end, but the state under {key!r} was not kept: state holds "
                "JSON data under string keys."
            )

    def take_back(self) -> None:
        """Undo what it has done so far, since that was a repeat or has been refused."""
        self.state.take_back(self)


current_author: ContextVar[Author | None] = ContextVar("author", default=None)
"""Whose code this task or thread is running, so that a list which it holds can tell."""


class State:
    """The live values, and the changes to them that are not yet stored."""

    def __init__(self, history: History, record: Callable[[StateChanged], None]) -> None:
        from retinue.runtime.state.watched import Values

        self._history = history
        self._record = record
        self.values = Values(history.state_values())
        self.values.on_key = self._note_use
        self.seen = dict(history.state)
        """The values as JSON, when they were last compared."""
        self.asker: Author | None = None
        """The last author to ask for the dict."""
        self.lock = threading.RLock()  # Sync tools use the state from their threads.
        self._key_locks = KeyLocks(self.lock)
        self._users: defaultdict[str, set[Author]] = defaultdict(set)
        """The authors that have used each key since they last saved."""
        self._holders: dict[str, Author] = {}
        """The author that last used each key, until that author next awaits something."""
        self._last: dict[str, Author] = {}
        """The author that last used each key."""
        self._kept: dict[str, Kept[Author]] = {}
        self._unsaved: list[tuple[Author, Change]] = []

    def hold(self, key: str, author: Author) -> bool:
        """Credit the coming changes under a key to an author. False if nothing there is new."""
        with self.lock:
            self._key_locks.take(key)
            has_news = self._align(key)
            if self._holders.get(key) is author:
                return has_news
            self._take_over(key, author)
            self._holders[key] = self._last[key] = author
            self._users[key].add(author)
            author.keys[key] = None
        with suppress(RuntimeError):  # A sync tool's thread has no loop, and never awaits.
            asyncio.get_running_loop().call_soon(self._let_go, key, author)
        return True

    def save(self, author: Author) -> None:
        with self.lock:
            self._collect(author)
            self._store({one.key for by, one in self._unsaved if self._is_due(one, by, author)})
            for key in author.keys:
                self._leave(key, author)

    def take_back(self, author: Author) -> None:
        with self.lock:
            self._collect(author)
            for key, changes in by_key(author.changes).items():
                self.hold(key, author)
                start = value_of(changes[0].before)
                current = value_of(self.seen.get(key))
                put(self.values, key, merged(net_effect(changes), start, current, shifted))
                self._let_go(key, author)
            author.changes.clear()

    def changes_of(self, record: CallRecord, stage: str) -> list[Change]:
        """What earlier runs of some code have changed."""
        if not stage:
            return []
        with self.lock:
            unsaved = [one for by, one in self._unsaved if (by.record, by.stage) == (record, stage)]
        return (record.changes or {}).get(stage, []) + unsaved

    def note_change(self, key: str) -> None:
        """Release a key once a change has ended, so that another thread may use it."""
        with self.lock:
            self._align(key)
            self._key_locks.release(key)

    def _is_due(self, change: Change, by: Author, saver: Author) -> bool:
        """Whether a save stores a change: its own, or one that need not wait for another save."""
        return by is saver or not by.stage or by not in self._users[change.key]

    def _note_use(self, key: str, use: Use) -> None:
        if use == "changed":
            return self.note_change(key)
        author = current_author.get()
        if author is None or author.state is not self:  # As in a thread that a tool has started.
            author = self._holders.get(key) or self.asker
        if author:
            self.hold(key, author)

    def _take_over(self, key: str, author: Author) -> None:
        """Account for what a key's last author has done, and may still do through a kept value."""
        last = self._last.get(key, author)
        if last is not author and (key in self._kept or not last.record.outcome):
            self._compare(key, last)
            self._adopt(key, last)

    def _adopt(self, key: str, keeper: Author) -> None:
        from retinue.runtime.state.kept import Kept

        if key in self.seen:
            self._kept.setdefault(key, Kept()).adopt(self.values, key, keeper)

    def _align(self, key: str) -> bool:
        """Make kept values and their twins alike. True if a keeper had changed one."""
        kept = self._kept.get(key)
        if kept is None:
            return False
        running = [keeper for keeper in kept.keepers if not keeper.record.outcome]
        if not running:
            del self._kept[key]
            return False
        pairs = kept.pairs.values()
        for pair in pairs:
            pair.update_original(pairs)
        changed = [pair for pair in pairs if pair.has_changed()]
        if changed:
            self._credit(key, self._last[key])
            self._adopt(key, self._last[key])
        for pair in changed:
            keeper = pair.keeper if pair.keeper in running else running[0]
            try:
                pair.update_twin(pairs)
            except ValueError:
                keeper.unfit.append(key)
            except ToolError as error:
                keeper.clash = error
            self._credit(key, keeper)
            self._adopt(key, keeper)
        return bool(changed)

    def _let_go(self, key: str, author: Author) -> None:
        with self.lock:
            if self._holders.get(key) is author:
                self._compare(key, self._holders.pop(key))
                self._key_locks.release(key)

    def _collect(self, author: Author) -> None:
        """Compare each key that an author has used."""
        for key in list(author.keys):
            last = self._last.get(key, author)
            self._compare(key, author if last.record.outcome else last)

    def _leave(self, key: str, author: Author) -> None:
        if self._holders.get(key) is author:
            del self._holders[key]
            self._key_locks.release(key)
        users = self._users[key]
        users.discard(author)
        if key in self.seen and all(user.record.outcome for user in users):
            plain = decode(self.seen[key])  # A date becomes its text, as it would after a resume.
            if plain != dict.get(self.values, key):
                put(self.values, key, plain)

    def _compare(self, key: str, author: Author) -> None:
        """Credit whatever has changed under a key to its last author, or else to its keeper."""
        self._align(key)
        if author in self._users[key]:  # Once it has saved, its copy may be another's.
            author.write_back(key)
        self._credit(key, author)
        self._align(key)

    def _credit(self, key: str, author: Author) -> None:
        before = self.seen.get(key)
        try:
            now = encoded(self.values, key)
            if now and now != before and is_too_deep([decode(now)]):
                raise ValueError(key)
        except ValueError:
            author.unfit.append(key)
            put(self.values, key, value_of(before))
            return
        if now != before:
            change = Change(key, before, now)
            author.changes.append(change)
            self._unsaved.append((author, change))
            if now is None:
                del self.seen[key]
            else:
                self.seen[key] = now

    def _store(self, keys: set[str]) -> None:
        """Store the unsaved changes to these keys, each in the name of its author.

        Others' changes are included, since they are part of the values.
        """
        runs: list[tuple[Author, dict[str, bytes | None]]] = []
        for author, change in self._unsaved:
            if change.key in keys:
                if not runs or runs[-1][0] is not author:
                    runs.append((author, {}))
                runs[-1][1][change.key] = change.after
        self._unsaved = [(author, one) for author, one in self._unsaved if one.key not in keys]
        for author, latest in runs:
            edits: tuple[Edit, ...] = ()
            for key, data in latest.items():
                edits += edits_between(key, self._history.state.get(key), data)
            if edits:
                self._record(StateChanged(edits=edits, stage=author.stage, path=author.record.path))
