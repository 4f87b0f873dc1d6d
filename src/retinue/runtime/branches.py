"""Python that makes calls runs again from the top on resume. A branch keeps its place."""

from contextvars import ContextVar
from dataclasses import dataclass, field
from typing import Any

from msgspec.json import decode, encode

from retinue.events import StateRead
from retinue.messages import Json
from retinue.runtime.merging import merged, put, value_of
from retinue.runtime.records import CallRecord
from retinue.runtime.run import Activity, Run
from retinue.runtime.state import Author


class _Copy(dict[str, Any]):
    """A flow's copy of the state. A value that is set without being read replaces others'."""

    def __init__(self, *values: Any) -> None:
        super().__init__(*values)
        self.overwritten: set[str] = set()
        self.read: set[str] = set()

    def __getitem__(self, key: str) -> Any:
        self.read.add(key)
        return super().__getitem__(key)

    def get(self, key: str, default: Any = None) -> Any:
        self.read.add(key)
        return super().get(key, default)

    def __setitem__(self, key: str, value: Any) -> None:
        if key not in self.read:
            self.overwritten.add(key)
        super().__setitem__(key, value)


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
    state: _Copy | None = None
    seen: dict[str, bytes] = field(default_factory=dict)

    def position(self, what: str) -> str:
        count = self.counts[what] = self.counts.get(what, 0) + 1
        return f"{self.label}{count}"

    def give_up_stalled(self, run: Run) -> None:
        while self.stalled:
            run.close(self.stalled.pop(), "its caller went on without it")

    @property
    def has_changed_state(self) -> bool:
        return self.state is not None and self._encoded() != self.seen

    def exchange_state(self, run: Run) -> Json:
        """Store this branch's changes and take in the others'; or replay having done so."""
        history, path, position = run.history, self.record.path, self.position("state")
        state = self.state = _Copy() if self.state is None else self.state
        own = self._encoded()
        if (path, position) not in history.reads:
            self._store(run, own, state.overwritten)
            shared = history.state
            values = {key: decode(shared[key]) for key in shared if shared[key] != own.get(key)}
            removed = tuple(key for key in own if key not in shared)
            run.record(StateRead(position, values, removed, path=path))
        read = history.reads[path, position]
        for key in read.removed:
            state.pop(key, None)
            own.pop(key, None)
        for key, value in read.values.items():
            own[key] = encode(value)
            put(state, key, decode(own[key]))
        self.seen = own
        state.read.clear()
        state.overwritten.clear()
        return state

    def _encoded(self) -> dict[str, bytes]:
        from retinue.runtime.schema import to_json

        return {key: encode(to_json(value)) for key, value in (self.state or {}).items()}

    def _store(self, run: Run, own: dict[str, bytes], overwritten: set[str]) -> None:
        changed = [key for key in self.seen | own if own.get(key) != self.seen.get(key)]
        if not changed:
            return
        author = Author(self.record, "")
        shared = run.state.use(author)
        for key in changed:
            value = value_of(own.get(key))
            if key in shared and key in own and key not in overwritten:
                value = merged(value_of(self.seen.get(key)), value, shared[key])
            put(shared, key, value)
        run.state.save(author)


current_branch: ContextVar[Branch | None] = ContextVar("branch", default=None)
