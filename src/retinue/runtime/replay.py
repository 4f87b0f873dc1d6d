"""Checking that Python code which runs again makes the calls that it made before."""

from itertools import count

from retinue.errors import Diverged
from retinue.messages import Json, as_text
from retinue.runtime.history.records import CallRecord
from retinue.runtime.run import Run

ADVICE = (
    "If its code has changed, put the old version back until this run has ended. Otherwise, get "
    "times and random values through a tool, and use ctx.parallel in place of asyncio.gather."
)


class Replay:
    """The stored calls that one entry of a call has yet to reach. Its branches share it.

    A position such as `2-1-3` is the third call in the first branch of the code's second step.
    """

    def __init__(self, run: Run, record: CallRecord) -> None:
        self._run = run
        self._record = record
        self._unreached = dict(record.made or {})
        self._difference = ""
        self.wake_key = f"replay {record.path}"
        """The key that is woken whenever a stored call has been reached, or never will be."""

    def reach(self, position: str, tool: str, arguments: Json) -> CallRecord | None:
        """The call that is stored at a position, or None if it is new. Raises `Diverged`."""
        self.check()
        now = f"{tool} {as_text(arguments)[:200]}" if self._unreached else ""
        if earlier := (self._record.made or {}).get(position):
            if (earlier.tool, earlier.arguments) != (tool, arguments):
                self._diverge(f"call {position} was {_described(earlier)}, and is now {now}")
            self._unreached.pop(position, None)
            self._run.wake(self.wake_key)
            return earlier
        for other, skipped in self._unreached.items():
            if not _are_side_by_side(position, other):
                self._diverge(f"it calls {now}, where it called {_described(skipped)}")
        return None

    def has_unreached(self, tool: str, arguments: Json) -> bool:
        """Whether another branch has yet to reach such a call, which may have moved to this one."""
        self.check()
        stored = self._unreached.values()
        return any((call.tool, call.arguments) == (tool, arguments) for call in stored)

    def begin_branches(self, position: str, number: int) -> None:
        """Check that the `ctx.parallel` at this position has a branch for each stored call."""
        labels = tuple(f"{position}-{n}-" for n in range(1, number + 1))
        for other, call in self._unreached.items():
            if f"{other}-".startswith(f"{position}-") and not other.startswith(labels):
                self._diverge(f"it no longer calls {_described(call)} at step {other}")

    def end_branch(self, label: str, *, has_failed: bool) -> None:
        """Check that a branch which has ended reached all its calls.

        It raises only if the branch has not failed.
        """
        for position, call in self._unreached.items():
            if position.startswith(label):
                self._note(f"it made fewer calls, and left out {_described(call)}")
                break
        if not has_failed:
            self.check()

    def check(self) -> None:
        """Raise `Diverged` if any branch has taken another course, so no other makes a call."""
        if self._difference:
            name = self._record.tool
            raise Diverged(
                f"{name} took another course when it ran again: {self._difference}. {ADVICE}"
            )

    def _diverge(self, difference: str) -> None:
        self._note(difference)
        self.check()

    def _note(self, difference: str) -> None:
        self._difference = self._difference or difference
        self._run.wake(self.wake_key)


def _described(call: CallRecord) -> str:
    return f"{call.tool} {as_text(call.arguments)[:200]}"


def _are_side_by_side(one: str, other: str) -> bool:
    """Whether two positions first differ in their branch, which every second number names."""
    for place, left, right in zip(count(), one.split("-"), other.split("-")):
        if left != right:
            return place % 2 == 1
    return False
