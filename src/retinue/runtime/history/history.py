"""A session's state, as a fold over its events. Live runs and recovery use the same fold."""

from collections.abc import Iterable

from retinue import events
from retinue.events import Event
from retinue.journal.codec import damaged
from retinue.runtime.history.folds import FOLDS
from retinue.runtime.history.tables import Tables

_AFTER_REST = {events.TurnStarted, events.TurnReopened, events.Answered, events.CallDeferred}
"""The events with which a session that was at rest goes on."""


class History(Tables):
    """All that is known of a session, but for old turns that it has forgotten."""

    def apply(self, event: Event) -> None:
        self._count_time(event)
        self.length = event.seq
        self.time = event.time
        FOLDS[type(event)](self, event)

    def extend(self, stored: Iterable[Event]) -> None:
        for event in stored:
            try:
                self.apply(event)
            except LookupError, AssertionError, ValueError:
                raise damaged(
                    "This session", f"event {event.seq} does not fit the others"
                ) from None

    def _count_time(self, event: Event) -> None:
        kind = type(event)
        if kind in _AFTER_REST:
            self.woke = event.time
        elif kind is not events.MessageQueued:
            record = self.calls[event.path.partition("/")[0]]
            turn = record.turn
            is_back = kind is events.MessageAdded and event.path == record.path and record.brief
            if not (is_back and self.main.writer is not record):  # It had waited for the thread.
                turn.seconds = self.seconds_run(turn, event.time)
            turn.clock = event.time
