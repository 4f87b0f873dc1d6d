"""Folding only some of a session's events, such as one turn's, or those since a reader joined."""

import re

from msgspec.structs import replace

from retinue import events
from retinue.events import Event, Send
from retinue.runtime.history.folds import FOLDS
from retinue.runtime.history.records import CallRecord, Thread, Turn
from retinue.runtime.history.tables import Tables

_OF_CALLS = (
    events.TurnStarted,
    events.TurnFinished,
    events.TurnReopened,
    events.ModelReplied,
    events.AnswerReplaced,
    events.Spent,
    events.Transferred,
    events.CallMade,
    events.CallDeferred,
    events.CallStarted,
    events.CallStalled,
    events.CallFinished,
    events.Asked,
    events.Answered,
    events.AnswerRejected,
)
"""The events that say how calls went. The others need the whole conversation or the state."""


class PartialHistory(Tables):
    """A history folded from only some of a session's events.

    It has each call that those events name, and each call's own replies for a thread.
    """

    def apply(self, event: Event) -> None:
        if not isinstance(event, _OF_CALLS) or self._lacks_start(event):
            return
        if isinstance(event, events.TurnStarted):
            self.main = Thread()
        elif isinstance(event, events.CallMade):
            event = replace(event, thread="")
            self._record_at(event.parent, event.time)
        else:
            self._record_at(event.path, event.time)
        FOLDS[type(event)](self, event)

    def _lacks_start(self, event: Event) -> bool:
        """Whether an event only adds to something that came before the first event."""
        match event:
            case events.Answered():
                return event.answer.request not in self.pending
            case events.AnswerRejected():
                return event.request not in self.requests
            case events.AnswerReplaced():
                record = self.calls.get(event.path)
                return not (record and record.progress and record.progress.answer)
        return False

    def _record_at(self, path: str, time: float) -> CallRecord:
        """Return the call at a path.

        One that began before the first event is made up from its path.
        """
        if path in self.calls:
            return self.calls[path]
        above, _, last = path.rpartition("/")
        parent = self._record_at(above, time) if above else None
        turn = parent.turn if parent else Turn(Send("", ""), "", 0)
        record = CallRecord(path, parent, turn, re.sub(r"[.@][\d-]+$", "", last), None)
        record.started_at = time
        record.open_calls = {}
        self.progress_of(record)
        self.calls[path] = record
        if parent:
            parent.open_calls = (parent.open_calls or {}) | {path: record}
        else:
            self.open_turns.append(record)
        return record
