"""What the calls of a session share while this process holds its lease."""

import asyncio
import time
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

from retinue.events import CallFinished, Event, Outcome, TurnFinished
from retinue.journal import Lease
from retinue.models import Models
from retinue.runtime.history import CallRecord, History
from retinue.runtime.hooks import Chain
from retinue.runtime.limits import Limits

Listener = Callable[[Event], None]


@dataclass(frozen=True, slots=True)
class Setup:
    """What a session gives every call in it. None of it is stored."""

    session: str
    deps: Any
    limits: Limits
    hooks: Chain
    models: Models
    listeners: list[Listener]


class Run:
    def __init__(self, setup: Setup, lease: Lease, history: History) -> None:
        self.setup, self.lease, self.history = setup, lease, history
        self.request_slots = asyncio.Semaphore(setup.limits.concurrent_requests)
        self.tool_slots = asyncio.Semaphore(setup.limits.concurrent_tools)
        self.requests_in_flight = 0
        self.effects_in_flight = 0
        self.suspending = False
        self._sleepers: dict[str, list[Callable[[], None]]] = {}
        self._change: asyncio.Future[None] | None = None
        lease.on_change = self.notify

    def record(self, event: Event) -> None:
        """Append an event and fold it. It is stored at the next commit."""
        event.time = time.time()
        self.lease.append(event)
        self.history.apply(event)
        for listener in self.setup.listeners:
            listener(event)

    def finish(self, record: CallRecord, outcome: Outcome, *, resumable: bool = False) -> None:
        """End a call, and any below it that are still open, so that every call has a result."""
        if record.open_calls:
            for child in list(record.open_calls.values()):
                self.close(child, "the call that made it ended")
        if record.parent:
            self.record(CallFinished(record.tool, outcome, path=record.path))
        else:
            self.record(TurnFinished(outcome, resumable, path=record.path))
        if self._sleepers:
            self.wake(record.path)

    def close(self, record: CallRecord, why: str) -> None:
        """End a call that will not be entered again, saying truly how far it got."""
        for child in list((record.open_calls or {}).values()):
            self.close(child, why)
        if record.kind == "effect":
            note = f"Outcome unknown: it had started when {why}. It may have taken effect."
            self.finish(record, Outcome(status="unknown", note=note))
        elif record.kind is None:
            self.finish(record, Outcome(status="cancelled", note=f"Not run: {why}."))
        else:
            self.finish(record, record.cut_short("cancelled", f"Stopped before its end: {why}."))

    def sleep_until(self, key: str, wake: Callable[[], None]) -> None:
        self._sleepers.setdefault(key, []).append(wake)

    def wake(self, key: str) -> None:
        """A request was answered, or a call finished."""
        for wake in self._sleepers.pop(key, ()):
            wake()

    def changed(self) -> "asyncio.Future[None]":
        """For the driver: done when there may be something for it to do."""
        self._change = asyncio.get_running_loop().create_future()
        return self._change

    def notify(self) -> None:
        if self._change and not self._change.done():
            self._change.set_result(None)
