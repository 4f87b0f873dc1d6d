"""What the calls of a session share while this process holds its lease."""

import asyncio
import time
from collections.abc import Awaitable, Callable
from dataclasses import dataclass
from typing import Any

from retinue.events import CallFinished, Event, Outcome, TurnFinished
from retinue.journal import Lease
from retinue.models import Models
from retinue.runtime.history import History
from retinue.runtime.hooks import Chain
from retinue.runtime.limits import Limits
from retinue.runtime.records import CallRecord

Listener = Callable[[Event], None]


@dataclass(frozen=True, slots=True)
class Setup:
    """What a session gives every call in it. None of it is stored."""

    session: str
    store: str
    deps: Any
    limits: Limits
    hooks: Chain
    models: Models
    listeners: list[Listener]
    call: Callable[..., Awaitable[Any]]
    """What `Context.call` does, which is built on the kernel."""


_at_cancel: dict[str, dict[Callable[[], None], str]] = {}
"""By session: how to end what a call left running in this process, and that call's path."""


def at_cancel(session: str, path: str, end: Callable[[], None]) -> Callable[[], None]:
    """Have `end` called if the session or a call above `path` is cancelled. Returns the undoing."""
    _at_cancel.setdefault(session, {})[end] = path

    def forget() -> None:
        ends = _at_cancel.get(session, {})
        ends.pop(end, None)
        if not ends:
            _at_cancel.pop(session, None)

    return forget


def end_leftovers(session: str, below: str = "") -> None:
    for end, path in list(_at_cancel.get(session, {}).items()):
        if path.startswith(below):
            end()


class Strand:
    """A tree of calls under one task: a turn, or a background call."""

    task: "asyncio.Task[None]"

    def __init__(self, run: "Run") -> None:
        self._run = run
        self.busy = 1
        """How many of its calls can go on."""

    def idle(self) -> None:
        self.busy -= 1
        if not self.busy:
            self._run.notify()


class Run:
    def __init__(self, setup: Setup, lease: Lease, history: History) -> None:
        self.setup, self.lease, self.history = setup, lease, history
        self.request_slots = asyncio.Semaphore(setup.limits.concurrent_requests)
        self.tool_slots = asyncio.Semaphore(setup.limits.concurrent_tools)
        self.requests_in_flight = 0
        self.effects_in_flight = 0
        self.suspending = False
        self.strands: dict[CallRecord, Strand] = {}
        self.stopped: list[asyncio.Task[None]] = []
        self.failure: BaseException | None = None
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

    def start(self, record: CallRecord, work: Callable[[Strand], Awaitable[object]]) -> None:
        """Run a call in a strand of its own."""
        strand = self.strands[record] = Strand(self)

        async def follow() -> None:
            try:
                await work(strand)
            except BaseException as error:
                if record in self.strands and not self.suspending:
                    self.failure = error
            finally:
                self.strands.pop(record, None)
                self.notify()

        strand.task = asyncio.create_task(follow())

    def stop(self, record: CallRecord, why: str, outcome: Outcome | None = None) -> None:
        """End a turn or a background call from outside."""
        if strand := self.strands.pop(record, None):
            strand.task.cancel()
            self.stopped.append(strand.task)
        if outcome:
            self.finish(record, outcome)
        elif record.outcome is None:
            self.close(record, why)
        if record.parent:
            end_leftovers(self.setup.session, f"{record.path}/")

    def finish(self, record: CallRecord, outcome: Outcome, *, resumable: bool = False) -> None:
        """End a call, and any below it that are still open, so that every call has a result."""
        if record.open_calls:
            for child in list(record.open_calls.values()):
                self.close(child, "the call that made it ended")
        if record.parent:
            for task in list(record.thread.tasks.values()) if record.thread else ():
                if task.outcome is None:  # Only the main thread lasts to take a task's result.
                    self.stop(task, "the agent that started it ended")
            self.record(CallFinished(record.tool, outcome, path=record.path))
        else:
            self.record(TurnFinished(outcome, resumable, path=record.path))
        if self._sleepers:
            self.wake(record.path)
            if record.background:
                self.wake("background")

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
