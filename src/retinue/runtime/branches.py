"""Branches, which keep the place of Python code that runs again from the top on resume."""

from collections import Counter
from collections.abc import Sequence
from contextvars import ContextVar

from msgspec import Struct

from retinue.errors import Diverged
from retinue.events import Edit, StateRead
from retinue.runtime.history.edits import edited, edits_between, edits_in
from retinue.runtime.history.folds import flow_stage
from retinue.runtime.history.records import CallRecord
from retinue.runtime.replay import Replay
from retinue.runtime.run import Activity, Run
from retinue.runtime.state.copies import Copier, Seen, take_in
from retinue.runtime.state.merging import Use, encoded


class Branch(Struct, eq=False):
    """One line of control in one entry of a call. Positions in it never depend on timing."""

    record: CallRecord
    replay: Replay
    label: str = ""
    activity: Activity | None = None
    """The activity of a branch of `ctx.parallel`, which goes on while its siblings wait."""
    counts: dict[str, int] = {}
    stalled: list[CallRecord] = []
    """Its calls that have stalled. If it goes on without them, they have failed."""
    tentative: StateRead | None = None
    """A state read made while a call had stalled. It is stored only if the branch goes on."""
    state: FlowState | None = None

    def position(self, what: str) -> str:
        count = self.counts[what] = self.counts.get(what, 0) + 1
        return f"{self.label}{count}"

    def give_up_stalled(self, run: Run) -> None:
        if self.tentative:
            run.record(self.tentative)
            self.tentative = None
        while self.stalled:
            run.close(self.stalled.pop(), "its caller went on without it")


class FlowState:
    """A branch's copy of the state. What it reads is stored, so that a replay sees the same.

    It is exchanged with the state at each call. In between, a key is refreshed when it is used.
    """

    def __init__(self, run: Run, branch: Branch) -> None:
        from retinue.runtime.state.watched import Values

        self._run = run
        self._branch = branch
        self.values = Values()
        self.values.on_key = self._note_use
        self._seen: Seen = {}
        self._used: dict[str, None] = {}
        self._is_closed = False
        self._advance()
        self.exchange()

    def exchange(self) -> None:
        """Store this branch's changes and take in the others'; or replay having done so."""
        run = self._run
        branch = self._branch
        read = self._replayed
        if read is None:
            self.store_changes()
            own = self._seen
            shared = run.history.state
            edits: tuple[Edit, ...] = ()
            for key in own | shared:
                edits += edits_between(key, own.get(key), shared.get(key))
            read = StateRead(self._position, edits=edits, news=self._news, path=branch.record.path)
            if branch.stalled:
                branch.tentative = read
            else:
                run.record(read)
        self._take_in(edits_in(read))
        self._advance()

    def store_changes(self) -> None:
        author = self._begin()
        author.keys.update(self._used)  # It may have kept a list from before this stretch.
        author.save()

    def close(self) -> None:
        """Stop tracking uses once the branch has ended.

        Any values that it gave away are now only data.
        """
        self._is_closed = True

    def _advance(self) -> None:
        """Begin the stretch of code that leads to the next exchange."""
        self._position = self._branch.position("state")
        self._replayed = self._run.history.reads.get((self._branch.record.path, self._position))
        self._author: Copier | None = None
        self._uses: Counter[str] = Counter()
        self._news: dict[str, tuple[Edit, ...]] = {}

    def _begin(self) -> Copier:
        if self._author is None:
            # What it notes about a stall is kept, though a resume may not meet that stall.
            stage = "" if self._branch.stalled else flow_stage(self._position)
            record = self._branch.record
            self._author = Copier(self._run.state, record, stage, self.values, self._seen)
        return self._author

    def _note_use(self, key: str, use: Use) -> None:
        if self._is_closed:
            return
        if use == "changed":
            return self._run.state.note_change(key)
        self._used[key] = None
        self._uses[key] += 1
        place = f"{self._uses[key]} {key}"
        if self._replayed:
            if place in self._replayed.news:
                self._take_in(self._replayed.news[place])
        elif edits := self._begin().refresh(key):
            self._news[place] = edits

    def _take_in(self, edits: Sequence[Edit]) -> None:
        if self._replayed:  # The changes that it has made again are already stored.
            self._seen.update({key: encoded(self.values, key) for key in self._used})
        try:
            changed = edited(self._seen, edits)
        except LookupError, ValueError:
            raise Diverged(
                f"{self._branch.record.tool} took another course when it ran again: it put other "
                "values in the state. Get times and random values through a tool."
            ) from None
        for key, data in changed.items():
            take_in(self.values, self._seen, key, data)


current_branch: ContextVar[Branch | None] = ContextVar("branch", default=None)
