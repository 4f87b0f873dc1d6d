"""What the calls of a session share while this process holds its lease."""

import asyncio
import threading
import time
from collections import defaultdict
from collections.abc import Awaitable, Callable
from typing import Any

from msgspec import Struct
from msgspec.structs import replace

from retinue.errors import CallFailed
from retinue.events import AnswerRejected, CallFinished, Event, Outcome, TurnFinished
from retinue.journal import Lease
from retinue.journal.blobs import unloaded
from retinue.messages import json_copy
from retinue.models import Models
from retinue.runtime.chain import Chain
from retinue.runtime.history import History
from retinue.runtime.history.reader import Reader
from retinue.runtime.history.records import CallRecord, Thread, Turn
from retinue.runtime.limits import Limits
from retinue.runtime.state.shared import State

Listener = Callable[[Event], None]


class Setup(Struct, frozen=True):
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


_making_state = threading.Lock()
_at_cancel: dict[str, dict[Callable[[], None], str]] = {}
"""By session: how to end what a call left running in this process, and that call's path."""


def at_cancel(session: str, path: str, end: Callable[[], None]) -> Callable[[], None]:
    """Have `end` called if the session or a call above `path` is cancelled.

    Returns a function that undoes this.
    """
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


class CallGroup:
    """A tree of calls under one task: a turn, or a background call."""

    task: asyncio.Task[None]

    def __init__(self, run: Run) -> None:
        self._run = run
        self.busy = 1
        """How many of its calls can go on."""
        self.is_left = False
        """Whether it is being cancelled, so that its clean-up code may start and store nothing."""

    def leave(self) -> None:
        self.is_left = True
        self.task.cancel()

    def idle(self) -> None:
        self.busy -= 1
        if not self.busy:
            self._run.notify()


class Activity:
    """Code that keeps its group busy, except while it waits for a child or an answer."""

    __slots__ = ("_blockers", "_waiter", "group")

    def __init__(self, group: CallGroup, waiter: Activity | None = None) -> None:
        self.group = group
        self._waiter = waiter
        self._blockers = 0
        if waiter:
            group.busy += 1
            waiter.block()

    def close(self) -> None:
        if self._waiter:
            self._waiter.unblock()
        self.group.idle()

    def block(self) -> None:
        self._blockers += 1
        if self._blockers == 1:
            self.group.idle()

    def unblock(self) -> None:
        self._blockers -= 1
        if not self._blockers:
            self.group.busy += 1


class Stalled(CallFailed):
    """Raised when a call stops for a cause that may pass.

    It stays open, as do the calls above it.
    """

    def __init__(self, outcome: Outcome, cause: str) -> None:
        super().__init__(outcome.text, outcome.status)
        self.outcome = outcome
        self.cause = cause


class Run:
    """What a session's calls share during one holding of its lease."""

    def __init__(self, setup: Setup, lease: Lease, history: History) -> None:
        self.setup = setup
        self.lease = lease
        self.history = history
        self.loop = asyncio.get_running_loop()
        self.thread = threading.get_ident()
        self.reader = Reader(lease.journal, setup.session)
        self.model_slots = asyncio.Semaphore(setup.limits.concurrent_requests)
        self.tool_slots = asyncio.Semaphore(setup.limits.concurrent_tools)
        self.uncounted: defaultdict[Turn, int] = defaultdict(int)
        """Model requests that have begun, and whose usage is not yet stored."""
        self.costs: dict[Turn, tuple[int, float]] = {}
        """A cache for the limit in dollars: how many requests have been priced, and their cost."""
        self.effects_in_flight = 0
        self.suspending = False
        self.groups: dict[CallRecord, CallGroup] = {}
        self.speaker = history.main.writer
        """The turn that may add to the main thread."""
        self.next_speakers: list[CallRecord] = []
        self.resting: set[CallRecord] = set()
        """Open turns that are not entered, since nothing has happened that they could act on."""
        self.untaken: set[str] = set()
        """The requests whose answers have come, and have not yet reached their calls."""
        self.identities: dict[tuple[CallRecord, object, int], set[str]] = {}
        """A cache of the identities that `twins` has worked out for earlier calls."""
        self.stopped: list[asyncio.Task[None]] = []
        self.failure: BaseException | None = None
        self._state: State | None = None
        self._sleepers: dict[str, list[Callable[[], None]]] = {}
        self._change: asyncio.Future[None] | None = None
        lease.on_change = self.notify

    @property
    def state(self) -> State:
        with _making_state:  # Sync tools may be the first to ask, from several threads.
            self._state = self._state or State(self.history, self.record)
        return self._state

    def record(self, event: Event) -> None:
        """Append an event and fold it. It is stored at the next commit."""
        event.time = time.time()
        self.history.apply(self.lease.append(event))
        for listener in self.setup.listeners:
            listener(event)

    async def outcome_of(self, record: CallRecord) -> Outcome:
        """A finished call's whole outcome, as a copy whose value its taker may change."""
        outcome = record.outcome
        assert outcome
        if outcome.blob or outcome.media:
            await self.lease.commit()
            return await self.reader.outcome(outcome)
        return replace(outcome, value=json_copy(outcome.value))

    async def load_media(self, thread: Thread) -> None:
        """Load the attachments of a conversation, before a model or a hook reads it."""
        if missing := unloaded(one for message in thread.messages for one in message.media):
            await self.lease.commit()
            await self.reader.load(missing, keep_names=True)

    def start(self, record: CallRecord, work: Callable[[CallGroup], Awaitable[object]]) -> None:
        """Run a call in a group of its own."""
        group = self.groups[record] = CallGroup(self)

        async def follow() -> None:
            try:
                await work(group)
            except Stalled:
                if self.groups.get(record) is group and record.parent is None:
                    self.resting.add(record)
            except BaseException as error:
                if self.groups.get(record) is group and not self.suspending:
                    self.failure = error
            finally:
                if self.groups.get(record) is group:
                    del self.groups[record]
                self.notify()

        group.task = asyncio.create_task(follow())

    def leave(self, record: CallRecord) -> None:
        """Drop a group, and store nothing. Its call is entered again by ordinary recovery."""
        if group := self.groups.pop(record, None):
            group.leave()
            self.stopped = [task for task in self.stopped if not task.done()] + [group.task]

    def stop(self, record: CallRecord, why: str) -> None:
        """End a turn or a background call from outside."""
        self.leave(record)
        if record.outcome is None:
            self.close(record, why)
        if record.parent:
            end_leftovers(self.setup.session, f"{record.path}/")

    def finish(self, record: CallRecord, outcome: Outcome, *, unknown: bool = False) -> None:
        """End a call, and any below it that are still open, so that every call has a result."""
        if record.open_calls or self.history.background:
            self.close_below(record, "the call that made it ended")
        if record.parent:
            self.record(CallFinished(record.tool, outcome, unknown, path=record.path))
        else:
            self.record(TurnFinished(outcome, path=record.path))
        if self._sleepers:
            self.wake(record.path)
            if record.background:
                self.wake("background")

    def close(self, record: CallRecord, why: str) -> None:
        """End a call that will not be entered again, saying truly how far it got."""
        self.close_below(record, why)
        if record.kind == "effect":
            note = f"Outcome unknown: it had started when {why}. It may have taken effect."
            self.finish(record, Outcome(status="unknown", note=note))
        elif record.parent and record in self.history.stalls:
            self.finish(record, self.history.stalls[record])
        elif record.kind is None:
            self.finish(record, Outcome(status="cancelled", note=f"Not run: {why}."))
        else:
            self.finish(record, record.cut_short("cancelled", f"Stopped before its end: {why}."))

    def close_below(self, record: CallRecord, why: str) -> None:
        for child in self.history.unfinished_in(record):
            if child.background:
                self.stop(child, why)
            else:
                self.close(child, why)

    def rouse(self, turn: CallRecord) -> None:
        """Let a resting turn be entered again, with any that may be waiting on it."""
        self.resting = {
            other
            for other in self.resting
            if other is not turn and self.history.pending_in(other) and not other.turn.has_joined
        }
        self.notify()

    def reject(self, request: str, reason: str) -> None:
        """Open a request again, since its answer cannot be acted on."""
        self.untaken.discard(request)
        path = self.history.requests[request].request.path
        self.record(AnswerRejected(request, reason, path=path))

    def sleep_until(self, key: str, wake: Callable[[], None]) -> None:
        self._sleepers.setdefault(key, []).append(wake)

    def wake(self, key: str) -> None:
        """Wake whatever waits on a key, as when a request is answered or a call finishes."""
        for wake in self._sleepers.pop(key, ()):
            wake()

    def changed(self) -> asyncio.Future[None]:
        """Return a future that is done when the driver may have something to do."""
        self._change = asyncio.get_running_loop().create_future()
        return self._change

    def notify(self) -> None:
        if self._change and not self._change.done():
            self._change.set_result(None)
