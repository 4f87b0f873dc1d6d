"""Python that makes calls runs again from the top on resume. A branch keeps its place."""

import asyncio
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from msgspec.json import decode, encode

from retinue.events import StateRead
from retinue.messages import Json
from retinue.runtime.merging import merged, overwritten, put, shifted, value_of
from retinue.runtime.records import CallRecord
from retinue.runtime.run import Activity, Run
from retinue.runtime.state import Author


class _Copy(dict[str, Any]):
    """A flow's copy of the state. It tells `+=` from `=`, for when others have changed that key."""

    def __init__(self, *values: Any) -> None:
        super().__init__(*values)
        self.sums: set[str] = set()
        """The keys that were set straight after being read as a number."""
        self._last_read: str | None = None

    def __getitem__(self, key: str) -> Any:
        return self._noted(key, super().__getitem__(key))

    def get(self, key: str, default: Any = None) -> Any:
        return self._noted(key, super().get(key, default))

    def __setitem__(self, key: str, value: Any) -> None:
        if key == self._last_read:
            self.sums.add(key)
        else:
            self.sums.discard(key)
        self._last_read = None
        super().__setitem__(key, value)

    def _noted(self, key: str, value: Any) -> Any:
        if type(value) in (int, float) and key != self._last_read:
            self._last_read = key
            with suppress(RuntimeError):  # It was taken to a thread.
                asyncio.get_running_loop().call_soon(setattr, self, "_last_read", None)
        return value


@dataclass(slots=True, eq=False)
class Branch:
    """One line of control in one entry of a call. Positions in it never depend on timing."""

    record: CallRecord
    label: str = ""
    activity: Activity | None = None
    """Set for a branch of `ctx.parallel`, which goes on while its siblings wait."""
    counts: dict[str, int] = field(default_factory=dict)
    stalled: list[CallRecord] = field(default_factory=list)
    """Its calls that have stalled. If it goes on without them, they have failed."""
    tentative: StateRead | None = None
    """A read made while one had stalled. It is stored only if the branch goes on."""
    state: _Copy | None = None
    seen: dict[str, bytes] = field(default_factory=dict)

    def position(self, what: str) -> str:
        count = self.counts[what] = self.counts.get(what, 0) + 1
        return f"{self.label}{count}"

    def give_up_stalled(self, run: Run) -> None:
        if self.tentative:
            run.record(self.tentative)
            self.tentative = None
        while self.stalled:
            run.close(self.stalled.pop(), "its caller went on without it")

    def exchange_state(self, run: Run) -> Json:
        """Store this branch's changes and take in the others'; or replay having done so."""
        history, path, position = run.history, self.record.path, self.position("state")
        state = self.state = _Copy() if self.state is None else self.state
        own = self._encoded()
        read = history.reads.get((path, position))
        if read is None:
            self.store_changes(run)
            shared = history.state
            values = {key: decode(shared[key]) for key in shared if shared[key] != own.get(key)}
            removed = tuple(key for key in own if key not in shared)
            read = StateRead(position, values, removed, path=path)
            if self.stalled:
                self.tentative = read
            else:
                run.record(read)
        for key in read.removed:
            state.pop(key, None)
            own.pop(key, None)
        for key, value in read.values.items():
            own[key] = encode(value)
            put(state, key, decode(own[key]))
        self.seen = own
        state.sums.clear()
        return state

    def store_changes(self, run: Run) -> None:
        own = self._encoded()
        changed = [key for key in self.seen | own if own.get(key) != self.seen.get(key)]
        if self.state is None or not changed:
            return
        author = Author(self.record, "")
        shared = run.state.use(author)
        for key in changed:
            value = value_of(own.get(key))
            if key in shared and key in own:
                clash = shifted if key in self.state.sums else overwritten
                value = merged(value_of(self.seen.get(key)), value, shared[key], clash)
            put(shared, key, value)
        run.state.save(author)

    def _encoded(self) -> dict[str, bytes]:
        from retinue.runtime.schema import to_json

        return {key: encode(to_json(value)) for key, value in (self.state or {}).items()}


current_branch: ContextVar[Branch | None] = ContextVar("branch", default=None)
