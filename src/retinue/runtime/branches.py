"""Python that makes calls runs again from the top on resume. A branch keeps its place."""

from contextvars import ContextVar
from dataclasses import dataclass, field

from msgspec.json import decode, encode

from retinue.events import StateRead
from retinue.messages import Json
from retinue.runtime.run import Run
from retinue.runtime.state import save_state


@dataclass(slots=True, eq=False)
class Branch:
    """One line of control in one entry of a call. Positions in it never depend on timing."""

    path: str
    label: str = ""
    counts: dict[str, int] = field(default_factory=dict)
    state: Json | None = None
    """A flow's own copy of the session's state."""
    seen: dict[str, bytes] = field(default_factory=dict)

    def position(self, what: str) -> str:
        count = self.counts[what] = self.counts.get(what, 0) + 1
        return f"{self.label}{count}"

    def exchange_state(self, run: Run) -> Json:
        """Store this branch's changes and take in the others'; or replay having done so."""
        from retinue.runtime.schema import to_json

        history, position = run.history, self.position("state")
        state = self.state = {} if self.state is None else self.state
        own = {key: encode(to_json(value)) for key, value in state.items()}
        if (self.path, position) not in history.reads:
            for key in self.seen.keys() - own.keys():
                history.state.pop(key, None)
            history.state |= {
                key: decode(own[key]) for key in own if own[key] != self.seen.get(key)
            }
            save_state(run, self.path)
            shared = history.stored_state
            values = {key: decode(shared[key]) for key in shared if shared[key] != own.get(key)}
            removed = tuple(key for key in own if key not in shared)
            run.record(StateRead(position, values, removed, path=self.path))
        read = history.reads[self.path, position]
        for key in read.removed:
            state.pop(key, None)
            own.pop(key, None)
        for key, value in read.values.items():
            own[key] = encode(value)
            state[key] = decode(own[key])
        self.seen = own
        return state


current_branch: ContextVar[Branch | None] = ContextVar("branch", default=None)
